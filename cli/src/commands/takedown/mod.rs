//! `erase`, `recheck` and `drop-deleted`: the operator's ways of removing rows.

mod deleted;
mod erase;
mod recheck;

pub use self::{deleted::DropDeleted, erase::Erase, recheck::Recheck};
