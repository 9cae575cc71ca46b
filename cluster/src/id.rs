//! The random id of a member or a cluster.

use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Id(pub u64);

impl Id {
    pub(crate) fn random() -> Id {
        Id(rand::random_range(1..=u64::MAX))
    }

    /// On disk and on the wire, zero stands for no id.
    pub(crate) fn known(id: u64) -> Option<Id> {
        (id != 0).then_some(Id(id))
    }
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}
