//! The machine's time.

use std::time::UNIX_EPOCH;

/// Since the epoch.
pub fn now_millis() -> u64 {
    UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64
}
