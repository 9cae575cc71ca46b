//! Finds the assignments that were made in blocks which no member has read: before the first start, or during a pause.
//!
//! There are two ways, and they run side by side. The subgraph lists the provider's streams up to its own block, which
//! closes every gap before that. The logs are searched backwards from the newest gap, as far as the first registration.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use pombal_chain::{Listing, LogQuery, Unreachable};
use pombal_proto::archive::BlockRange;
use tokio::time::{Instant, sleep};

use super::{Duty, Follower, stale::Mark};
use crate::facts::Reason;

/// The search waits while this many of the streams that it has found are still to be read.
const NEW_STREAMS_MAX: usize = 1000;
const LOGS_RETRY: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_secs(1))
    .with_max_delay(Duration::from_secs(60))
    .without_max_times();
/// A member that only helps pauses this many times as long.
const HELPER_PAUSE_FACTOR: u32 = 10;
/// The RPC that said so may have been behind, and the registration's event may go missing.
const UNREGISTERED_RECHECK: Duration = Duration::from_secs(15);
/// The subgraph is metered too.
const SUBGRAPH_RETRY: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_secs(5))
    .with_max_delay(Duration::from_secs(300))
    .without_max_times();
/// Without a gap it is still asked, for assignments whose events no RPC has shown.
const SUBGRAPH_INTERVAL: Duration = Duration::from_secs(30 * 60);

impl Follower {
    /// `None` if there is nothing to search, or it is for the leader to do.
    fn newest_gap(&self) -> Option<BlockRange> {
        let state = self.state.lock();
        self.gaps(&state)?.pop().filter(|_| state.duty != Duty::None)
    }

    pub(super) async fn search_logs(&self) {
        let (mut pauses, mut found_unregistered_at) = (LOGS_RETRY.build(), Instant::now());
        loop {
            let is_unregistered = self.state.lock().is_registered == Some(false);
            let must_wait = (is_unregistered && found_unregistered_at.elapsed() < UNREGISTERED_RECHECK)
                || self.backlog.new_streams() >= NEW_STREAMS_MAX
                || self.registry.outage().is_some();
            let Some(gap) = self.newest_gap().filter(|_| !must_wait) else {
                sleep(self.poll_interval).await;
                continue;
            };
            let outcome = self.search_step(gap).await;
            found_unregistered_at = Instant::now();
            let (was_held_up, duty) = {
                let mut state = self.state.lock();
                let obstacle = outcome.clone().err().map(|Unreachable(cause)| cause);
                (std::mem::replace(&mut state.logs_obstacle, obstacle).is_some(), state.duty)
            };
            let Err(cause) = outcome else {
                pauses = LOGS_RETRY.build();
                continue;
            };
            if !was_held_up {
                tracing::warn!(
                    "cannot search block {} and older for assignments, and will keep trying: {cause}",
                    gap.last
                );
            }
            let pause = pauses.next().unwrap_or_default() * if duty == Duty::Follow { 1 } else { HELPER_PAUSE_FACTOR };
            self.wait_while_newest(gap, pause).await;
        }
    }

    /// A gap that lies elsewhere may well be searchable at once.
    async fn wait_while_newest(&self, gap: BlockRange, pause: Duration) {
        let start = Instant::now();
        while start.elapsed() < pause && self.newest_gap().is_some_and(|newest| newest.first == gap.first) {
            sleep(self.poll_interval.min(pause)).await;
        }
        if start.elapsed() < pause {
            self.state.lock().logs_obstacle = None;
        }
    }

    /// Makes one call's worth of progress, or a few calls'.
    async fn search_step(&self, gap: BlockRange) -> Result<(), Unreachable> {
        let (is_registered, registration) = {
            let state = self.state.lock();
            (state.is_registered, state.registration.filter(|_| state.scanned.first_registration.is_none()))
        };
        if let Some((block, transaction)) = registration {
            let is_first = self.registry.is_first_registration(block, transaction).await?;
            let mut state = self.state.lock();
            state.registration.take_if(|it| it.0 == block);
            state.scanned.first_registration = state.scanned.first_registration.or(is_first.then_some(block));
        } else if is_registered != Some(true) {
            let is_registered = self.registry.is_registered().await?;
            self.state.lock().is_registered = Some(is_registered);
        } else {
            let page = self.registry.events(LogQuery::Assignments(gap)).await?;
            page.events.iter().for_each(|event| self.note_old(event));
            self.state.lock().scanned.add(BlockRange { first: page.first, last: gap.last });
        }
        Ok(())
    }

    pub(super) async fn ask_subgraph(&self) {
        let (mut pauses, mut pause, mut asked_at) = (SUBGRAPH_RETRY.build(), Duration::ZERO, None::<Instant>);
        loop {
            let has_gap = self.newest_gap().is_some();
            let (is_following, is_unregistered) = {
                let state = self.state.lock();
                (state.is_following, state.is_registered == Some(false))
            };
            if !has_gap {
                pauses = SUBGRAPH_RETRY.build();
                pause = pauses.next().unwrap_or_default();
            }
            let has_waited = |time| asked_at.is_none_or(|at| at.elapsed() >= time);
            let is_due = (has_gap && has_waited(pause)) || (is_following && has_waited(SUBGRAPH_INTERVAL));
            if !is_due || is_unregistered || self.registry.outage().is_some() {
                sleep(self.poll_interval).await;
                continue;
            }
            let Some(listing) = self.registry.listing().await else {
                self.state.lock().subgraph_obstacle = Some("chain.graph_url is not set".into());
                return;
            };
            (asked_at, pause) = (Some(Instant::now()), pauses.next().unwrap_or_default());
            let obstacle = match listing {
                Ok(listing) => self.note_listing(listing),
                Err(Unreachable(cause)) => {
                    tracing::warn!("cannot list the provider's streams: {cause}");
                    cause
                }
            };
            self.state.lock().subgraph_obstacle = Some(obstacle);
        }
    }

    /// Returns why it has not closed a later gap.
    fn note_listing(&self, Listing { streams, block }: Listing) -> String {
        for id in streams {
            if !self.streams.facts(id.as_str()).is_some_and(|facts| facts.assigned) {
                self.backlog.add(id, Mark { reason: Reason::Check, block, is_new: true });
            }
        }
        self.state.lock().scanned.add(BlockRange { first: 0, last: block });
        format!("the subgraph has only got to block {block}")
    }
}
