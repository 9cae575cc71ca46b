//! How long some attempts took, and how many failed.

use std::{fmt, time::Duration};

#[derive(Default)]
pub struct Samples {
    times: Vec<Duration>,
    failures: usize,
}

impl Samples {
    pub fn record(&mut self, time: Duration, has_succeeded: bool) {
        match has_succeeded {
            true => self.times.insert(self.times.partition_point(|&other| other < time), time),
            false => self.failures += 1,
        }
    }

    pub fn merge(&mut self, other: Samples) {
        self.times.extend(other.times);
        self.times.sort();
        self.failures += other.failures;
    }

    pub fn count(&self) -> usize {
        self.times.len()
    }

    /// Of the attempts that succeeded, in milliseconds.
    pub fn percentile(&self, percent: usize) -> f64 {
        let rank = (self.times.len() * percent).div_ceil(100).saturating_sub(1);
        self.times.get(rank).map_or(f64::NAN, |time| time.as_secs_f64() * 1e3)
    }
}

impl fmt::Display for Samples {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (median, tail, all) = (self.percentile(50), self.percentile(95), self.times.len() + self.failures);
        write!(f, "{} of {all}, median {median:.0} ms, p95 {tail:.0} ms", self.times.len())
    }
}
