//! The harness of Pombal's system tests.

mod net;

pub use net::require_loopback_only;
