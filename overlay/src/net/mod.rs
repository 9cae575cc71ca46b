//! Sockets. Nothing here looks inside a frame.

pub mod dial;
pub mod socket;
