//! Waits for a member's gauges, and tells how long that took.

use std::time::{Duration, Instant};

use pombal_tests::Member;
use tokio::time::sleep;

pub struct Wait {
    start: Instant,
    limit: Duration,
}

impl Wait {
    /// Both the limit and the times that are returned count from `start`.
    pub fn since(start: Instant, limit: Duration) -> Wait {
        Wait { start, limit }
    }

    /// Returns the seconds since the start.
    pub async fn until(&self, member: &Member, gauge: &str, is_reached: impl Fn(f64) -> bool) -> f64 {
        while !member.gauge(gauge).await.is_ok_and(&is_reached) {
            assert!(self.start.elapsed() < self.limit, "{gauge} stays at {:?}", member.gauge(gauge).await);
            sleep(Duration::from_millis(250)).await;
        }
        self.start.elapsed().as_secs_f64()
    }

    /// Returns the seconds until at least `partitions` are announced, and until all have been searched for publishers.
    pub async fn until_joined(&self, member: &Member, partitions: usize) -> (f64, f64) {
        let announced = self.until(member, "pombal_overlay_partitions_announced", |it| it >= partitions as f64).await;
        (announced, self.until(member, "pombal_overlay_partitions_joining", |count| count == 0.0).await)
    }
}
