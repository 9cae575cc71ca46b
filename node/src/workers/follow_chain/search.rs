//! Finds the assignments that were made in blocks which no member has read: before the first start, or during a pause.
//!
//! The logs are searched backwards from the newest gap, as far as the first registration. [`super::subgraph`] is the other
//! way to close a gap, and runs beside this.

use std::{sync::Arc, time::Duration};

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use pombal_chain::{LogQuery, Unreachable};
use pombal_cluster::worker::{WorkError, Worked, Worker};
use pombal_proto::archive::BlockRange;
use tokio::time::{Instant, sleep};

use super::follower::{FollowRole, Follower};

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

pub struct SearchLogs {
    follower: Arc<Follower>,
    pauses: ExponentialBackoff,
    last_step_at: Instant,
    /// The gap that the last step failed in, and how long to leave it alone.
    held_up: Option<(BlockRange, Duration)>,
}

impl SearchLogs {
    pub fn new(follower: Arc<Follower>) -> SearchLogs {
        SearchLogs { follower, pauses: LOGS_RETRY.build(), last_step_at: Instant::now(), held_up: None }
    }

    /// `None` if there is nothing to do now.
    fn due_gap(&self) -> Option<BlockRange> {
        let is_unregistered = self.follower.state.lock().is_registered == Some(false);
        let must_wait = (is_unregistered && self.last_step_at.elapsed() < UNREGISTERED_RECHECK)
            || self.follower.backlog.new_streams() >= NEW_STREAMS_MAX
            || self.follower.registry.outage().is_some();
        self.follower.newest_gap().filter(|_| !must_wait)
    }
}

impl Worker for SearchLogs {
    const NAME: &'static str = "search logs";

    async fn wait(&mut self) {
        if let Some((gap, pause)) = self.held_up.take() {
            self.follower.wait_while_newest(gap, pause).await;
        }
        while self.due_gap().is_none() {
            sleep(self.follower.poll_interval).await;
        }
    }

    async fn work(&mut self) -> Result<Worked, WorkError> {
        let Some(gap) = self.due_gap() else { return Ok(Worked::Nothing) };
        let outcome = self.follower.search_step(gap).await;
        self.last_step_at = Instant::now();
        let mut state = self.follower.state.lock();
        let obstacle = outcome.clone().err().map(|Unreachable(cause)| cause);
        let was_held_up = std::mem::replace(&mut state.logs_obstacle, obstacle).is_some();
        let Err(cause) = outcome else {
            self.pauses = LOGS_RETRY.build();
            return Ok(Worked::More);
        };
        if !was_held_up {
            tracing::warn!("cannot search block {} and older for assignments, and will keep trying: {cause}", gap.last);
        }
        let factor = if state.duty == FollowRole::Follow { 1 } else { HELPER_PAUSE_FACTOR };
        self.held_up = Some((gap, self.pauses.next().unwrap_or_default() * factor));
        Err(cause.into())
    }
}

impl Follower {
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
}
