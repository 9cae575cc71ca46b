//! The operator's ways of looking at a message, keeping messages out, and removing them.

mod block;
mod deleted;
mod erase;
mod recheck;
mod show;

pub use self::{block::Block, deleted::DropDeleted, erase::Erase, recheck::Recheck, show::Show};
