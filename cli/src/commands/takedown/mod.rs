//! `erase` and `recheck`: the operator's ways of removing rows.

mod erase;
mod recheck;

pub use self::{erase::Erase, recheck::Recheck};
