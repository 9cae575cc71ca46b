//! The commands of a user rather than an operator: `account`, `channel`, `inbox`, `dm` and `sync`.
//!
//! They are a thin layer over `pombal-client`. Results go to standard output, and everything else to standard error.

pub mod account;
pub mod channel;
mod channel_id;
pub mod dm;
mod export;
mod owner;
mod print;
mod renew;
mod secrets;
pub mod session;
