//! The server: one member of a storage provider for the Streamr Network.
//!
//! ```text
//! Streamr peers ─▶ overlay ─▶ ingest ─▶ cluster ◀─ api ◀─ browsers
//!                               └─▶ access ◀──────┘
//!                                    │  └─▶ policy
//!                     workers ─▶ streams, facts ◀─ pombal-chain
//! ```
//!
//! [`policy`] holds the product's rules, as pure functions of facts and a time. Everything else fetches facts or carries
//! out decisions. [`Server`] wires the parts together, and stops them in an order that loses nothing.
//!
//! Two rules run through the crate. An outage of the chain must not lose history, so ingest then stores a message and marks
//! it as unverified. An outage must not leak history either, so a private read is then refused.
//!
//! The crate knows nothing of RocksDB, openraft or terminals. Its public modules are those that the commands share with it.

pub mod access;
pub mod admin;
pub mod agreed;
mod api;
pub mod certificates;
pub mod clock;
pub mod config;
mod deferred;
pub mod facts;
mod fair_shares;
mod ingest;
pub mod observations;
pub mod policy;
mod ports;
mod quota_guard;
mod server;
mod single_flight;
pub mod streams;
pub mod telemetry;
pub mod text;
pub mod tls;
pub mod usage;
mod workers;

#[cfg(fuzzing)]
pub use self::api::fuzzing;
pub use self::{ports::bind, server::Server, workers::acknowledge::json_draft};
