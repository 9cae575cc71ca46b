//! Reads the state of stale streams, many at once. Streams that new events have named do not wait for the backlog.

use std::{sync::Arc, time::Duration};

use backon::{BackoffBuilder, ExponentialBuilder};
use futures::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};
use pombal_chain::Priority;
use pombal_cluster::worker::{WorkError, Worked, Worker};
use pombal_proto::StreamId;
use tokio::time::{Instant, sleep};

use super::{
    follower::Follower,
    stale::{Mark, StaleStreams},
};

/// As many as one call through Multicall3 reads.
const READINGS_AT_ONCE: usize = 100;
const RETRY: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(250))
    .with_max_delay(Duration::from_secs(15))
    .with_jitter()
    .without_max_times();
const OUTAGE_POLL: Duration = Duration::from_millis(250);
/// How long a node that lacks an event's block is waited for. A reorganisation may have taken that block away.
const LAG_TIMEOUT: Duration = Duration::from_secs(60);

type Readings = FuturesUnordered<BoxFuture<'static, ()>>;

pub struct RefreshStale {
    follower: Arc<Follower>,
    urgent: Readings,
    backlog: Readings,
}

impl RefreshStale {
    pub fn new(follower: Arc<Follower>) -> RefreshStale {
        RefreshStale { follower, urgent: Readings::new(), backlog: Readings::new() }
    }

    /// `queue` picks the queue that the stream came from.
    fn reading(
        &self,
        (id, mark): (StreamId, Mark),
        priority: Priority,
        queue: fn(&Follower) -> &StaleStreams,
    ) -> BoxFuture<'static, ()> {
        let follower = self.follower.clone();
        async move {
            follower.refresh(&id, mark, priority).await;
            queue(&follower).finish(mark);
        }
        .boxed()
    }
}

impl Worker for RefreshStale {
    const NAME: &'static str = "read stale streams";

    /// Starts readings as streams are marked, and resolves when one has ended.
    async fn wait(&mut self) {
        loop {
            let has_urgent_room = self.urgent.len() < READINGS_AT_ONCE;
            let has_backlog_room = self.backlog.len() < READINGS_AT_ONCE;
            tokio::select! {
                biased;
                stale = self.follower.urgent.next(), if has_urgent_room => {
                    self.urgent.push(self.reading(stale, Priority::Known, |follower| &follower.urgent));
                }
                stale = self.follower.backlog.next(), if has_backlog_room => {
                    self.backlog.push(self.reading(stale, Priority::Background, |follower| &follower.backlog));
                }
                Some(()) = self.urgent.next() => return,
                Some(()) = self.backlog.next() => return,
            }
        }
    }

    /// A reading ends only when it succeeds. While calls fail, the worker that follows the head shows why.
    async fn work(&mut self) -> Result<Worked, WorkError> {
        Ok(Worked::Done)
    }
}

impl Follower {
    /// Tries until it succeeds.
    async fn refresh(&self, id: &StreamId, mark: Mark, priority: Priority) {
        let started = Instant::now();
        for pause in RETRY.build() {
            while self.registry.outage().is_some() {
                sleep(OUTAGE_POLL).await;
            }
            let outcome = self.reader.refresh(id, mark.reason, priority).await;
            // The fault may be this stream's alone. If a plain call fails too, other members have to take over.
            let calls_failure = if outcome.is_ok() { None } else { self.registry.is_registered().await.err() };
            self.state.lock().calls_failure = calls_failure;
            match outcome {
                Ok(block) if block >= mark.block || started.elapsed() > LAG_TIMEOUT => return,
                Ok(_) => {}
                Err(cause) => tracing::debug!(stream = ?id.as_str(), "cannot read a stream's state: {cause}"),
            }
            sleep(pause).await;
        }
    }
}
