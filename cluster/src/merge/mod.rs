//! Gives the cluster what another copy of its history knows: that of a member that has left, or the bucket's backup.
//!
//! Such a copy may be the only holder of rows that were served, or of erasures that were promised. Rows, tombstones and
//! blocks only ever add up, so they are committed as an import would commit them.

mod own_history;
mod steps;
#[cfg(test)]
mod tests;

pub use self::{
    own_history::{MergeHistory, Merging},
    steps::{Destination, Merge, Merged},
};
