//! Who may read a stream.

use pombal_proto::archive::StreamFacts;

use super::in_force;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Anyone,
    /// Only for a reader who proves who they are.
    Private,
    /// The registry has no such stream.
    Gone,
}

pub fn access(stream: &str, facts: &StreamFacts, now_seconds: u64) -> Access {
    if !facts.exists {
        Access::Gone
    } else if stream.ends_with("-3") {
        // A channel's admin stream shows a stranger its name and image.
        Access::Anyone
    } else if facts.link_missing {
        Access::Gone
    } else if facts.gate.is_empty() && in_force(facts.public_subscribe_until, now_seconds) {
        Access::Anyone
    } else {
        Access::Private
    }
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
            ("a/b-1", StreamFacts { public_subscribe_until: 100, ..public.clone() }, Access::Private),
            ("a/b-1", private.clone(), Access::Private),
            ("a/b-1", gated.clone(), Access::Private),
            ("a/b-3", gated, Access::Anyone),
            ("a/b-3", private, Access::Anyone),
            ("a/b-5", StreamFacts { link_missing: true, ..public.clone() }, Access::Gone),
            ("a/b-3", StreamFacts { exists: false, ..public }, Access::Gone),
        ] {
            assert_eq!(access(stream, &facts, 100), expected, "{stream} {facts:?}");
        }
    }
}
