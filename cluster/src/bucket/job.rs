//! Runs each of the bucket's jobs as a worker, and reports its failures as the bucket's.

use std::{sync::Arc, time::Duration};

use tokio::time::sleep;

use super::report::BucketState;
use crate::worker::{WorkError, Worked, Worker};

/// How often each job looks for work. A look that finds none asks nothing of the bucket.
pub const TICK: Duration = Duration::from_millis(500);

pub trait BucketJob: Send + 'static {
    /// As `pombal status` shows it.
    const NAME: &'static str;
    const RETRY_PAUSE: Duration;

    /// How long the next step has to wait in any case.
    fn pause(&self) -> Duration {
        Duration::ZERO
    }

    fn step(&mut self) -> impl Future<Output = Result<Worked, WorkError>> + Send;
}

pub struct BucketWorker<J> {
    job: J,
    state: Arc<BucketState>,
    has_failed: bool,
}

impl<J> BucketWorker<J> {
    pub fn new(job: J, state: Arc<BucketState>) -> BucketWorker<J> {
        BucketWorker { job, state, has_failed: false }
    }
}

impl<J: BucketJob> Worker for BucketWorker<J> {
    const NAME: &'static str = J::NAME;

    async fn wait(&mut self) {
        sleep(self.job.pause().max(if self.has_failed { J::RETRY_PAUSE } else { TICK })).await;
    }

    async fn work(&mut self) -> Result<Worked, WorkError> {
        let outcome = self.job.step().await;
        self.has_failed = outcome.is_err();
        self.state.note(J::NAME, outcome)
    }
}
