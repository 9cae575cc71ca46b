//! Compares this machine's clock with the other members' and with new blocks. [`crate::policy::time`] has the rule.
//!
//! A wrong clock would stamp rows wrongly for good, and make every head look stale, which turns the chain's checks off.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use pombal_chain::{ChainTime, Registry};
use pombal_cluster::{
    Cluster,
    worker::{WorkError, Worked, Worker},
};
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use crate::{
    clock,
    observations::{OwnObservations, describe_clock_error},
    policy::time::{self, Agreement, Source, Witnesses},
};

/// A clock that differs from the chain's by more is compared with it more often.
const CLOCK_ERROR_MAX: Duration = Duration::from_secs(10);
const INTERVAL: Duration = Duration::from_millis(500);
const INTERVAL_UNTIL_SETTLED: Duration = Duration::from_millis(50);
/// How long a member that has just started waits for a second opinion before it goes by its own clock.
const WITNESS_TIMEOUT: Duration = Duration::from_secs(6);
/// By the wrong clock every head was stale. This is how long the RPCs take to be believed again.
const RECOVERY_AFTER_CORRECTION: Duration = Duration::from_secs(2);
/// Two looks this far apart show whether the head advances.
const CHAIN_LOOK_INTERVAL: Duration = Duration::from_secs(2);
const CHAIN_LOOK_INTERVAL_MAX: Duration = Duration::from_secs(10);
/// While the machine's clock disagrees with the chain, each look costs calls.
const CHAIN_LOOK_INTERVAL_WHILE_WRONG: Duration = Duration::from_secs(60);
const CHAIN_TIME_LIFETIME: Duration = Duration::from_secs(120);

/// The chain's time as it was last seen. One worker writes it, and the other reads it.
pub type LatestChainTime = Arc<Mutex<Option<ChainTime>>>;

fn carried_forward(millis: u64, at: std::time::Instant) -> Duration {
    Duration::from_millis(millis) + at.elapsed()
}

/// Only for a chain whose blocks tell the time.
pub struct ReadChainTime {
    registry: Arc<dyn Registry>,
    latest: LatestChainTime,
    misses: u32,
    pause: Duration,
}

impl ReadChainTime {
    pub fn new(registry: Arc<dyn Registry>, latest: LatestChainTime) -> ReadChainTime {
        ReadChainTime { registry, latest, misses: 0, pause: Duration::ZERO }
    }
}

impl Worker for ReadChainTime {
    const NAME: &'static str = "read chain time";

    async fn wait(&mut self) {
        sleep(self.pause).await;
    }

    async fn work(&mut self) -> Result<Worked, WorkError> {
        let Some(time) = self.registry.time().await else {
            self.misses = self.misses.saturating_add(1);
            self.pause = if self.misses < 5 { CHAIN_LOOK_INTERVAL } else { CHAIN_LOOK_INTERVAL_MAX };
            return Ok(Worked::Nothing);
        };
        self.misses = 0;
        *self.latest.lock() = Some(time);
        let is_wrong = carried_forward(time.millis, time.at).abs_diff(clock::machine()) > CLOCK_ERROR_MAX;
        self.pause = if is_wrong { CHAIN_LOOK_INTERVAL_WHILE_WRONG } else { CHAIN_LOOK_INTERVAL };
        Ok(Worked::Done)
    }
}

pub struct CompareClocks {
    cluster: Cluster,
    chain_time: LatestChainTime,
    observations: OwnObservations,
    settled: CancellationToken,
    settles_at: Instant,
    /// By how many milliseconds the machine's clock was fast at the last comparison. Zero if it was used.
    error_millis: i64,
    pause: Duration,
}

impl Worker for CompareClocks {
    const NAME: &'static str = "compare clocks";

    async fn wait(&mut self) {
        sleep(self.pause).await;
    }

    async fn work(&mut self) -> Result<Worked, WorkError> {
        let witnesses = self.witnesses();
        let Agreement { mut time, source, is_borne_out } = time::agree(&witnesses);
        // The chain's time wobbles by a second or so, and stamps should not.
        if source == Source::Chain {
            time = witnesses.previous.filter(|it| it.abs_diff(time) <= clock::TOLERANCE).unwrap_or(time);
        }
        clock::agree(time);

        let is_wrong = witnesses.own.abs_diff(time) > clock::TOLERANCE;
        self.report(if is_wrong { millis_ahead(witnesses.own, time) } else { 0 }, source);
        if is_borne_out {
            let wait = if is_wrong { RECOVERY_AFTER_CORRECTION } else { Duration::ZERO };
            self.settles_at = self.settles_at.min(Instant::now() + wait);
        }
        if Instant::now() >= self.settles_at {
            self.settled.cancel();
        }
        self.pause = if self.settled.is_cancelled() { INTERVAL } else { INTERVAL_UNTIL_SETTLED };
        Ok(Worked::Done)
    }
}

fn millis_ahead(time: Duration, of: Duration) -> i64 {
    time.as_millis() as i64 - of.as_millis() as i64
}

impl CompareClocks {
    /// `has_witnesses` is whether there are other members, or a chain that tells the time.
    pub fn new(
        cluster: Cluster,
        chain_time: LatestChainTime,
        observations: OwnObservations,
        has_witnesses: bool,
    ) -> CompareClocks {
        CompareClocks {
            cluster,
            chain_time,
            observations,
            settled: CancellationToken::new(),
            settles_at: Instant::now() + if has_witnesses { WITNESS_TIMEOUT } else { Duration::ZERO },
            error_millis: 0,
            pause: Duration::ZERO,
        }
    }

    /// Resolves once the time is fit to stamp rows with.
    pub fn settled(&self) -> impl Future<Output = ()> + use<> {
        self.settled.clone().cancelled_owned()
    }

    fn witnesses(&self) -> Witnesses {
        let chain = self.chain_time.lock().filter(|time| time.at.elapsed() < CHAIN_TIME_LIFETIME);
        let reports = self.cluster.peer_reports().into_iter().filter_map(|report| report.clock);
        let own = clock::machine();
        let previous = clock::agreed();
        let jump_millis = previous.map(|previous| millis_ahead(own, previous).abs_diff(self.error_millis));
        Witnesses {
            own,
            members: reports.map(|(millis, at)| carried_forward(millis, at)).collect(),
            chain: chain.map(|time| carried_forward(time.millis, time.at)),
            previous,
            is_own_unchanged: jump_millis.is_some_and(|jump| Duration::from_millis(jump) <= clock::TOLERANCE),
        }
    }

    fn report(&mut self, error_millis: i64, source: Source) {
        let was_wrong = std::mem::replace(&mut self.error_millis, error_millis) != 0;
        match describe_clock_error(error_millis) {
            Some(error) if !was_wrong => {
                let used = if source == Source::Chain { "the chain's" } else { "the other members'" };
                tracing::warn!("this machine's clock is {error}, so {used} time is used; keep the clock with NTP");
            }
            None if was_wrong => tracing::info!("this machine's clock is used again"),
            _ => {}
        }
        metrics::gauge!("pombal_clock_offset_seconds").set(error_millis as f64 / 1000.0);
        self.observations.update(|observations| observations.clock_error = error_millis);
    }
}
