//! What one stream's fetch from one source may cost without getting anywhere.

use std::time::Duration;

const PAGES_MAX: u32 = 2000;
const BYTES_MAX: usize = 64 << 20;
const TIME_MAX: Duration = Duration::from_secs(120);
/// So a source can make us read 64 times what it gives us, and what it can give is bounded by the quotas.
const RENEWING_BYTES: usize = 1 << 20;

/// It is renewed each time that the source has given enough rows that we keep.
#[derive(Default)]
pub struct Allowance {
    pages: u32,
    bytes: usize,
    time: Duration,
    earned_bytes: usize,
    pub was_renewed: bool,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("it takes too {0} for the few valid messages that it gives")]
pub struct UsedUp(&'static str);

impl Allowance {
    /// For one attempt at a page, successful or not.
    pub fn spend(&mut self, bytes: usize, time: Duration) {
        self.pages += 1;
        self.bytes += bytes;
        self.time += time;
    }

    pub fn earn(&mut self, bytes: usize) {
        self.earned_bytes += bytes;
        if self.earned_bytes >= RENEWING_BYTES {
            *self = Allowance { was_renewed: true, ..Allowance::default() };
        }
    }

    pub fn check(&self) -> Result<(), UsedUp> {
        match self {
            _ if self.pages >= PAGES_MAX => Err(UsedUp("many requests")),
            _ if self.bytes >= BYTES_MAX => Err(UsedUp("many bytes")),
            _ if self.time >= TIME_MAX => Err(UsedUp("long")),
            _ => Ok(()),
        }
    }
}

#[test]
fn only_a_source_that_gives_rows_can_go_on() {
    let pages_until_stopped = |bytes, seconds, earned| {
        let mut allowance = Allowance::default();
        (1..10_000).find(|_| {
            allowance.spend(bytes, Duration::from_secs(seconds));
            allowance.earn(earned);
            allowance.check().is_err()
        })
    };
    assert_eq!(pages_until_stopped(0, 0, 0), Some(2000));
    assert_eq!(pages_until_stopped(2 << 20, 0, 1000), Some(32));
    assert_eq!(pages_until_stopped(0, 30, 1000), Some(4));
    assert_eq!(pages_until_stopped(4 << 20, 30, 1 << 20), None);
}
