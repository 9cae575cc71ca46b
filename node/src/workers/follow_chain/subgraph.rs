//! Asks the subgraph for the provider's streams. Its list is good up to its own block, and closes every gap before that.

use std::{sync::Arc, time::Duration};

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use pombal_chain::Listing;
use pombal_cluster::worker::{WorkError, Worked, Worker};
use pombal_proto::archive::BlockRange;
use tokio::time::{Instant, sleep};

use super::{follower::Follower, stale::Mark};
use crate::facts::Reason;

/// The subgraph is metered too.
const SUBGRAPH_RETRY: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_secs(5))
    .with_max_delay(Duration::from_secs(300))
    .without_max_times();
/// Without a gap it is still asked, for assignments whose events no RPC has shown.
const SUBGRAPH_INTERVAL: Duration = Duration::from_secs(30 * 60);

pub struct AskSubgraph {
    follower: Arc<Follower>,
    pauses: ExponentialBackoff,
    /// Between two questions while there is a gap.
    pause: Duration,
    asked_at: Option<Instant>,
    has_subgraph: bool,
}

impl AskSubgraph {
    pub fn new(follower: Arc<Follower>) -> AskSubgraph {
        AskSubgraph {
            follower,
            pauses: SUBGRAPH_RETRY.build(),
            pause: Duration::ZERO,
            asked_at: None,
            has_subgraph: true,
        }
    }

    fn is_due(&mut self) -> bool {
        let has_gap = self.follower.newest_gap().is_some();
        if !has_gap {
            self.pauses = SUBGRAPH_RETRY.build();
            self.pause = self.pauses.next().unwrap_or_default();
        }
        let has_waited = |time| self.asked_at.is_none_or(|at| at.elapsed() >= time);
        let may_ask = self.follower.registry.outage().is_none();
        let state = self.follower.state.lock();
        let is_time = (has_gap && has_waited(self.pause)) || (state.is_following && has_waited(SUBGRAPH_INTERVAL));
        is_time && may_ask && state.is_registered != Some(false)
    }
}

impl Worker for AskSubgraph {
    const NAME: &'static str = "ask subgraph";

    async fn wait(&mut self) {
        if !self.has_subgraph {
            return std::future::pending().await;
        }
        while !self.is_due() {
            sleep(self.follower.poll_interval).await;
        }
    }

    async fn work(&mut self) -> Result<Worked, WorkError> {
        let Some(listing) = self.follower.registry.listing().await else {
            self.follower.state.lock().subgraph_obstacle = Some("chain.graph_url is not set".into());
            self.has_subgraph = false;
            return Ok(Worked::Nothing);
        };
        self.asked_at = Some(Instant::now());
        self.pause = self.pauses.next().unwrap_or_default();
        let (obstacle, outcome) = match listing {
            Ok(listing) => (self.follower.note_listing(listing), Ok(Worked::Done)),
            Err(cause) => {
                tracing::warn!("cannot list the provider's streams: {cause}");
                (cause.0.clone(), Err(cause.into()))
            }
        };
        self.follower.state.lock().subgraph_obstacle = Some(obstacle);
        outcome
    }
}

impl Follower {
    /// Returns why it has not closed a later gap.
    fn note_listing(&self, Listing { streams, block, knows_provider }: Listing) -> String {
        if !knows_provider {
            return format!("the subgraph, at block {block}, does not know this provider");
        }
        for id in streams {
            if !self.streams.facts(id.as_str()).is_some_and(|facts| facts.assigned) {
                self.backlog.add(id, Mark { reason: Reason::Check, block, is_new: true });
            }
        }
        self.state.lock().scanned.add(BlockRange { first: 0, last: block });
        format!("the subgraph has only got to block {block}")
    }
}
