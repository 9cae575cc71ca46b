//! The ids by which timers and pending calls refer to the rest of the state.

use std::{fmt, sync::Arc};

use rand::Rng;

/// A partition's id as text, which is how frames name it.
pub type PartitionName = Arc<str>;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct CallId(u128);

impl CallId {
    pub fn random(rng: &mut impl Rng) -> CallId {
        CallId(rng.random())
    }

    pub fn parse(text: &str) -> Option<CallId> {
        u128::from_str_radix(text, 16).ok().map(CallId)
    }
}

impl fmt::Display for CallId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", self.0)
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct RoundId(pub u64);
