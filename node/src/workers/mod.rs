//! Work that a member does in the background for as long as it runs. Each job is a [`pombal_cluster::worker::Worker`].

pub mod acknowledge;
pub mod agree_on_time;
pub mod backfill;
pub mod follow_chain;
pub mod forget_nonces;
pub mod known_nodes;
pub mod listen;
pub mod measure_usage;
pub mod recheck;
pub mod retention;
