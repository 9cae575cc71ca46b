//! Sockets. Nothing here looks inside a frame.

pub mod address_rule;
pub mod buffers;
pub mod dial;
pub mod socket;
