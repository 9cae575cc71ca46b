//! When each stream's unverified rows are next looked at.

use std::time::Duration;

use bytes::Bytes;
use tokio::time::Instant;

/// After a pass over a stream that left rows waiting. It doubles while passes settle nothing.
const FIRST_PAUSE: Duration = Duration::from_secs(2);
const PAUSE_MAX: Duration = Duration::from_secs(600);
/// Events that could not be read in this many passes are taken to be gone.
const FRUITLESS_PASSES_MAX: u32 = 5;
/// Undecidable rows are tried again after this long, and ever more rarely: the operator may have added a better RPC.
const FIRST_RETRY: Duration = Duration::from_secs(300);
const RETRY_MAX: Duration = Duration::from_secs(86_400);

/// Where the work on one stream stands.
pub struct Progress {
    /// The key at which the next page starts. Empty between passes.
    pub next_page: Bytes,
    next_pass: Instant,
    fruitless_passes: u32,
    /// Of the pass under way.
    pub tally: Tally,
    pub with_undecidable: bool,
    next_retry: Instant,
    retry_interval: Duration,
}

#[derive(Default)]
pub struct Tally {
    pub settled: usize,
    pub unanswered: usize,
}

impl Default for Progress {
    fn default() -> Progress {
        let now = Instant::now();
        Progress {
            next_page: Bytes::new(),
            next_pass: now,
            fruitless_passes: 0,
            tally: Tally::default(),
            with_undecidable: false,
            next_retry: now,
            retry_interval: FIRST_RETRY,
        }
    }
}

impl Progress {
    /// Whether a row that the chain gives no answer on in this pass is to be called undecidable.
    pub fn is_last_attempt(&self) -> bool {
        self.fruitless_passes + 1 >= FRUITLESS_PASSES_MAX
    }

    pub fn is_due(&self, has_waiting_rows: bool) -> bool {
        let now = Instant::now();
        !self.next_page.is_empty() || (now >= self.next_pass && (has_waiting_rows || now >= self.next_retry))
    }

    pub fn begin_pass(&mut self) {
        self.with_undecidable = Instant::now() >= self.next_retry;
        if self.with_undecidable {
            self.next_retry = Instant::now() + self.retry_interval;
            self.retry_interval = (self.retry_interval * 2).min(RETRY_MAX);
        }
    }

    pub fn end_pass(&mut self) {
        let Tally { settled, unanswered } = std::mem::take(&mut self.tally);
        self.fruitless_passes = if unanswered > 0 && settled == 0 { self.fruitless_passes + 1 } else { 0 };
        self.next_pass =
            Instant::now() + FIRST_PAUSE.saturating_mul(2u32.saturating_pow(self.fruitless_passes)).min(PAUSE_MAX);
    }
}
