//! The account's inbox, which takes its DMs and syncs its devices.

mod create;
mod dm;
mod rows;
mod sync;

pub use self::{dm::DmEvents, sync::SyncReport};
