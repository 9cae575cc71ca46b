//! Who may read a stream.

use pombal_proto::{
    Address,
    archive::{RowIndex, StreamFacts},
};

use super::{
    in_force,
    model::{Role, gate_of},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Anyone,
    /// Those whom the gate accepts now. The registry's permissions play no part, not even a public one.
    Gate(Address),
    /// Those who hold SUBSCRIBE themselves, such as an inbox's owner.
    Subscribers,
    /// The registry has no such stream, or not the one whose gate would guard it.
    Gone,
}

/// Who the chain says may read.
pub fn audience(facts: &StreamFacts, now_seconds: u64) -> Access {
    match gate_of(facts) {
        _ if !facts.exists || facts.link_missing => Access::Gone,
        Some(gate) => Access::Gate(gate),
        None if in_force(facts.public_subscribe_until, now_seconds) => Access::Anyone,
        None => Access::Subscribers,
    }
}

/// Who is served history. A channel's admin stream is open to all: it shows a stranger the channel's name and image.
pub fn access(stream: &str, facts: &StreamFacts, signed_reads: bool, now_seconds: u64) -> Access {
    match audience(facts, now_seconds) {
        _ if facts.exists && Role::of(stream) == Some(Role::Admin) => Access::Anyone,
        Access::Gate(_) | Access::Subscribers if !signed_reads => Access::Anyone,
        audience => audience,
    }
}

/// Whether `stored` may tell a user of a row. One's own count, so that a sender can confirm a file in another's inbox.
pub fn may_know_of(row: &RowIndex, user: Address, may_read: bool) -> bool {
    may_read || row.publisher == user.0[..] || row.signer == user.0[..]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn who_may_read() {
        let private = StreamFacts { exists: true, ..Default::default() };
        let public = StreamFacts { public_subscribe_until: 101, ..private.clone() };
        let gated = StreamFacts { gate: vec![1; 20].into(), ..public.clone() };
        for (stream, facts, expected) in [
            ("a/b-1", public.clone(), Access::Anyone),
            ("a/b-1", StreamFacts { public_subscribe_until: 100, ..public.clone() }, Access::Subscribers),
            ("a/b-1", private.clone(), Access::Subscribers),
            ("a/b-1", gated.clone(), Access::Gate(Address([1; 20]))),
            ("a/b-3", gated, Access::Anyone),
            ("a/b-3", private, Access::Anyone),
            ("a/b-5", StreamFacts { link_missing: true, ..public.clone() }, Access::Gone),
            ("a/b-3", StreamFacts { exists: false, ..public }, Access::Gone),
        ] {
            assert_eq!(access(stream, &facts, true, 100), expected, "{stream} {facts:?}");
            let unenforced = if expected == Access::Gone { Access::Gone } else { Access::Anyone };
            assert_eq!(access(stream, &facts, false, 100), unenforced, "{stream} {facts:?}");
        }
    }

    #[test]
    fn who_may_know_of_a_row() {
        let row = RowIndex { publisher: vec![1; 20].into(), signer: vec![2; 20].into(), ..Default::default() };
        assert_eq!([1, 2, 3].map(|user| may_know_of(&row, Address([user; 20]), false)), [true, true, false]);
        assert!(may_know_of(&row, Address([3; 20]), true));
    }
}
