//! The product's rules, as pure functions of facts and a time. Nothing here does I/O or reads a clock.

pub mod backfill;
pub mod continuity;
pub mod deferral;
pub mod erase;
pub mod ingest;
pub mod listeners;
pub mod metadata;
pub mod model;
pub mod quota;
pub mod read;
pub mod retention;
pub mod settings;
pub mod time;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ChainAnswer {
    Yes,
    /// False, a revert, no code at the address, or out of gas.
    No,
    Unreachable,
}

impl ChainAnswer {
    /// One yes settles it, whatever could not be asked.
    pub fn or(self, other: ChainAnswer) -> ChainAnswer {
        match (self, other) {
            (ChainAnswer::Yes, _) | (_, ChainAnswer::Yes) => ChainAnswer::Yes,
            (ChainAnswer::No, ChainAnswer::No) => ChainAnswer::No,
            _ => ChainAnswer::Unreachable,
        }
    }
}

impl From<bool> for ChainAnswer {
    fn from(yes: bool) -> ChainAnswer {
        if yes { ChainAnswer::Yes } else { ChainAnswer::No }
    }
}

/// Whether a permission that lasts `until` that second is in force. The registry writes "forever" as a huge number.
pub fn in_force(until: u64, now_seconds: u64) -> bool {
    until > now_seconds
}

/// Whether someone runs a gated channel. A ban leaves the moderator flag set, but outranks it.
pub fn is_staff(is_owner: bool, moderator: ChainAnswer, banned: ChainAnswer) -> ChainAnswer {
    match (moderator, banned) {
        _ if is_owner => ChainAnswer::Yes,
        (ChainAnswer::No, _) | (_, ChainAnswer::Yes) => ChainAnswer::No,
        (ChainAnswer::Yes, ChainAnswer::No) => ChainAnswer::Yes,
        (ChainAnswer::Unreachable, _) | (_, ChainAnswer::Unreachable) => ChainAnswer::Unreachable,
    }
}

#[cfg(test)]
mod tests {
    use super::{ChainAnswer::*, *};

    #[test]
    fn staff_are_the_owner_and_moderators_who_are_not_banned() {
        for (is_owner, moderator, banned, expected) in [
            (true, No, Yes, Yes),
            (false, Yes, No, Yes),
            (false, Yes, Yes, No),
            (false, No, No, No),
            (false, No, Unreachable, No),
            (false, Unreachable, Yes, No),
            (false, Yes, Unreachable, Unreachable),
            (false, Unreachable, No, Unreachable),
        ] {
            assert_eq!(is_staff(is_owner, moderator, banned), expected, "{is_owner} {moderator:?} {banned:?}");
        }
    }
}
