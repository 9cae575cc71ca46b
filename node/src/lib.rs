//! Pombal, a replicated storage provider for the Streamr Network.
//!
//! ```text
//! Streamr peers ─▶ overlay ─▶ ingest ─▶ cluster ◀─ api ◀─ browsers
//!                               └─▶ policy ◀──────┘
//!                                     ▲ facts
//!                         jobs ◀─── pombal-chain
//! ```
//!
//! `policy` decides, from facts and a time. Everything else fetches facts or carries out decisions, and `member` wires
//! it together. The library exists for the binary: only [`cli::main`] is public.

mod access;
mod admin;
mod api;
pub mod cli;
mod client;
mod clock;
mod config;
mod dev;
mod disk;
mod doctor;
mod facts;
mod import;
mod ingest;
mod jobs;
mod member;
mod observations;
mod policy;
mod single_flight;
mod streams;
mod telemetry;
mod tls;
mod usage;

#[cfg(fuzzing)]
pub use api::fuzzing;
