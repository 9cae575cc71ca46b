//! Compares this machine's clock with the other members' and with new blocks. [`crate::policy::time`] has the rule.
//!
//! A wrong clock would stamp rows wrongly for good, and make every head look stale, which turns the chain's checks off.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use pombal_chain::{ChainTime, Registry};
use pombal_cluster::Cluster;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use crate::{
    clock,
    observations::{OwnObservations, describe_clock_error},
    policy::time::{self, Agreement, Source, Witnesses},
};

const INTERVAL: Duration = Duration::from_millis(500);
const INTERVAL_UNTIL_SETTLED: Duration = Duration::from_millis(50);
/// How long a member that has just started waits for a second opinion before it goes by its own clock.
const WITNESS_PATIENCE: Duration = Duration::from_secs(6);
/// By the wrong clock every head was stale. This is how long the RPCs take to be believed again.
const RECOVERY_AFTER_CORRECTION: Duration = Duration::from_secs(2);
/// Two looks this far apart show whether the head advances.
const CHAIN_LOOK_INTERVAL: Duration = Duration::from_secs(2);
const CHAIN_LOOK_INTERVAL_MAX: Duration = Duration::from_secs(10);
/// While the machine's clock disagrees with the chain, each look costs calls.
const CHAIN_LOOK_INTERVAL_WHILE_WRONG: Duration = Duration::from_secs(60);
const CHAIN_TIME_LIFETIME: Duration = Duration::from_secs(120);

pub struct TimeKeeper {
    pub cluster: Cluster,
    /// `None` for a chain whose blocks do not tell the time.
    pub chain: Option<Arc<dyn Registry>>,
    pub has_peers: bool,
    pub observations: OwnObservations,
    /// Cancelled once the time is fit to stamp rows with.
    pub settled: CancellationToken,
}

fn carried_forward(millis: u64, at: std::time::Instant) -> Duration {
    Duration::from_millis(millis) + at.elapsed()
}

impl TimeKeeper {
    pub async fn run(self) {
        let chain_time = Mutex::new(None);
        tokio::join!(self.watch_chain(&chain_time), self.vote(&chain_time));
    }

    async fn watch_chain(&self, latest: &Mutex<Option<ChainTime>>) {
        let Some(chain) = &self.chain else { return };
        let mut misses = 0;
        loop {
            let Some(time) = chain.time().await else {
                misses += 1;
                sleep(if misses < 5 { CHAIN_LOOK_INTERVAL } else { CHAIN_LOOK_INTERVAL_MAX }).await;
                continue;
            };
            (*latest.lock(), misses) = (Some(time), 0);
            let is_wrong = carried_forward(time.millis, time.at).abs_diff(clock::machine()) > CHAIN_LOOK_INTERVAL_MAX;
            sleep(if is_wrong { CHAIN_LOOK_INTERVAL_WHILE_WRONG } else { CHAIN_LOOK_INTERVAL }).await;
        }
    }

    async fn vote(&self, chain_time: &Mutex<Option<ChainTime>>) {
        let has_witnesses = self.has_peers || self.chain.is_some();
        let mut settles_at = Instant::now() + if has_witnesses { WITNESS_PATIENCE } else { Duration::ZERO };
        let mut was_wrong = false;
        loop {
            let chain = chain_time.lock().filter(|time| time.at.elapsed() < CHAIN_TIME_LIFETIME);
            let reports = self.cluster.peer_reports().into_iter().filter_map(|report| report.clock);
            let witnesses = Witnesses {
                members: reports.map(|(millis, at)| carried_forward(millis, at)).collect(),
                chain: chain.map(|time| carried_forward(time.millis, time.at)),
                previous: clock::agreed(),
                own: clock::machine(),
            };
            let Agreement { mut time, source, is_borne_out } = time::agree(&witnesses);
            // The chain's time wobbles by a second or so, and stamps should not.
            if source == Source::Chain {
                time = witnesses.previous.filter(|it| it.abs_diff(time) <= clock::TOLERANCE).unwrap_or(time);
            }
            clock::agree(time);

            let error = witnesses.own.as_millis() as i64 - time.as_millis() as i64;
            let error = if witnesses.own.abs_diff(time) > clock::TOLERANCE { error } else { 0 };
            self.report(error, source, std::mem::replace(&mut was_wrong, error != 0));
            if is_borne_out {
                let wait = if error == 0 { Duration::ZERO } else { RECOVERY_AFTER_CORRECTION };
                settles_at = settles_at.min(Instant::now() + wait);
            }
            if Instant::now() >= settles_at {
                self.settled.cancel();
            }
            sleep(if self.settled.is_cancelled() { INTERVAL } else { INTERVAL_UNTIL_SETTLED }).await;
        }
    }

    fn report(&self, error_millis: i64, source: Source, was_wrong: bool) {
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
