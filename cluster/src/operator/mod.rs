//! The operator's handle on a running cluster. It runs outside the members, and talks to them as they do to each other.

mod connection;
mod history;

pub use self::{
    connection::{ByMember, Digest, Operator},
    history::{BackupReport, Inventory, Pages},
};
