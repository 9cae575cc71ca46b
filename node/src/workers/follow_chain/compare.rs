//! Has every stream's state read a few times an hour, and sooner if events may have been missed.

use std::{sync::Arc, time::Duration};

use pombal_cluster::worker::{WorkError, Worked, Worker};
use tokio::time::{Instant, sleep};

use super::{
    follower::{FollowRole, Follower},
    stale::Mark,
};
use crate::facts::Reason;

const COMPARISON_INTERVAL: Duration = Duration::from_secs(20 * 60);
const COMPARISON_INTERVAL_MIN: Duration = Duration::from_secs(60);

pub struct CompareCatalog {
    follower: Arc<Follower>,
    last: Option<Instant>,
}

impl CompareCatalog {
    pub fn new(follower: Arc<Follower>) -> CompareCatalog {
        CompareCatalog { follower, last: None }
    }
}

impl Worker for CompareCatalog {
    const NAME: &'static str = "compare catalog";

    async fn wait(&mut self) {
        sleep(self.follower.poll_interval).await;
    }

    async fn work(&mut self) -> Result<Worked, WorkError> {
        let mut state = self.follower.state.lock();
        let interval = if state.wants_comparison { COMPARISON_INTERVAL_MIN } else { COMPARISON_INTERVAL };
        if state.duty != FollowRole::Follow || self.last.is_some_and(|last| last.elapsed() < interval) {
            return Ok(Worked::Nothing);
        }
        let streams = self.follower.streams.all();
        let mark = Mark { reason: Reason::Check, block: state.head.unwrap_or(0), is_new: false };
        streams.keys().for_each(|id| self.follower.backlog.add(id.clone(), mark));
        state.wants_comparison = false;
        // Nothing has been spent on an empty catalog, so the next comparison need not wait.
        self.last = (!streams.is_empty()).then(Instant::now);
        Ok(Worked::Done)
    }
}
