//! The wall clock, as numbers. A time before the epoch reads as zero.

use std::time::{SystemTime, UNIX_EPOCH};

/// Milliseconds since the epoch.
pub fn millis(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as u64
}

pub fn now_millis() -> u64 {
    millis(SystemTime::now())
}

pub fn now_seconds() -> u64 {
    now_millis() / 1000
}
