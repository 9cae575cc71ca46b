//! What an account's devices share: its channels, its sent DMs and its settings.
//!
//! The Pombo app keeps the same state, and its snapshots may replace ours and ours its. So the state stays untyped JSON, in
//! the app's shapes, and is changed in place: what we do not understand is passed on as it came. Each top-level field is a *slice*.

mod changes;
mod channels;
mod epoch_keys;
mod merge;
mod restore;
mod sent;
mod slices;
mod synced;
#[cfg(test)]
mod tests;

pub use self::{
    changes::{State, stamp_fields},
    merge::{SENT_MESSAGES_MAX, merge},
    synced::{Mode, Snapshot, Synced},
};
