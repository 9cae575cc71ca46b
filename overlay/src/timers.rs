//! One queue for all deadlines, and the delay between retries. Timers fire in order of deadline, and then in the order
//! in which they were set. A cancelled timer is removed at once.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct TimerKey(Instant, u64);

pub struct Timers<T> {
    queue: BTreeMap<TimerKey, T>,
    count: u64,
}

impl<T> Timers<T> {
    pub fn new() -> Timers<T> {
        Timers { queue: BTreeMap::new(), count: 0 }
    }

    pub fn set(&mut self, at: Instant, timer: T) -> TimerKey {
        self.count += 1;
        let key = TimerKey(at, self.count);
        self.queue.insert(key, timer);
        key
    }

    /// Does nothing to a timer that has fired.
    pub fn cancel(&mut self, key: impl Into<Option<TimerKey>>) {
        if let Some(key) = key.into() {
            self.queue.remove(&key);
        }
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.queue.first_key_value().map(|(key, _)| key.0)
    }

    pub fn pop_due(&mut self, now: Instant) -> Option<T> {
        self.queue.first_entry().filter(|entry| entry.key().0 <= now).map(|entry| entry.remove())
    }
}

/// `min`, doubled for each failure after the first, up to `max`.
pub fn backoff(min: Duration, max: Duration, failures: u32) -> Duration {
    min.saturating_mul(2u32.saturating_pow(failures.saturating_sub(1))).min(max)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn timers_fire_in_order_unless_cancelled() {
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        let mut timers = Timers::new();
        let keys = [(3, 'd'), (1, 'a'), (1, 'b'), (1, 'x'), (2, 'c')].map(|(time, name)| timers.set(at(time), name));
        timers.cancel(keys[3]);
        assert_eq!(std::iter::from_fn(|| timers.pop_due(at(2))).collect::<String>(), "abc");
        assert_eq!(timers.next_deadline(), Some(at(3)));
    }
}
