//! The time that this member goes by. It is the machine's, unless [`crate::workers::agree_on_time`] has found that wrong.
//!
//! The agreed time is kept as a distance from the monotonic clock. So when the machine's clock jumps, the jump is ignored
//! from its first instant, and is followed only once the other members or the chain bear it out.

use std::{
    sync::{
        LazyLock,
        atomic::{AtomicU64, Ordering},
    },
    time::{Duration, Instant, SystemTime, UNIX_EPOCH},
};

/// While the machine's clock is this close to the agreed time, it is the one that is used.
pub const TOLERANCE: Duration = Duration::from_secs(2);

static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);
/// The agreed time at `ORIGIN`, in microseconds since the epoch. Zero until there is one.
static AGREED_AT_ORIGIN: AtomicU64 = AtomicU64::new(0);

/// Milliseconds since the epoch. A time before it reads as zero.
pub fn millis(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as u64
}

pub fn now_millis() -> u64 {
    now().as_millis() as u64
}

pub fn now_seconds() -> u64 {
    now().as_secs()
}

/// What the time was at a past instant.
pub fn millis_at(instant: Instant) -> u64 {
    now().saturating_sub(instant.elapsed()).as_millis() as u64
}

/// Since the epoch, uncorrected.
pub fn machine() -> Duration {
    UNIX_EPOCH.elapsed().unwrap_or_default()
}

/// Since the epoch. `None` until [`agree`] is first called.
pub fn agreed() -> Option<Duration> {
    let at_origin = AGREED_AT_ORIGIN.load(Ordering::Relaxed);
    (at_origin > 0).then(|| Duration::from_micros(at_origin) + ORIGIN.elapsed())
}

/// For the whole process.
pub fn agree(now: Duration) {
    AGREED_AT_ORIGIN.store(now.saturating_sub(ORIGIN.elapsed()).as_micros() as u64, Ordering::Relaxed);
}

fn now() -> Duration {
    let machine = machine();
    agreed().filter(|agreed| agreed.abs_diff(machine) > TOLERANCE).unwrap_or(machine)
}
