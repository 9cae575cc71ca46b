//! The product's rules, as pure functions of facts and a time. Nothing here does I/O or reads a clock.

pub mod ingest;
pub mod metadata;
pub mod read;

/// Whether a permission that lasts `until` that second is in force. The registry writes "forever" as a huge number.
pub fn in_force(until: u64, now_seconds: u64) -> bool {
    until > now_seconds
}
