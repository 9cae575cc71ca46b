//! Work that a member does in the background for as long as it runs.

pub mod acknowledge;
pub mod agree_on_time;
pub mod follow_chain;
pub mod listen;
pub mod recheck;
pub mod retention;
pub mod room;
