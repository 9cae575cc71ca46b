//! Rows that wait on this member's disk.
//!
//! The network never repeats a message. So a row that is not committed in time, or that finds no leader, is synced to a file here, and proposed
//! again, with its original `storedAt`, for as long as it takes. Files are drained oldest first and removed once all their
//! rows are committed. After a crash some are proposed twice, which does no harm.
//!
//! [`held`] is for rows that may not be committed yet, and so wait for something other than a quorum.

mod damage;
mod drain;
mod file;
mod held;
mod queue;

pub use self::{
    drain::{DrainSpool, let_others_drain_first, watch_quorum},
    held::{HeldFile, HeldRows},
    queue::{Appended, Spool},
};
