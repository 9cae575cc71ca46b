//! What the operator can ask of the leader's bucket, and wait for.

use std::{
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use pombal_proto::archive::PayloadTotals;
use tokio::time::{Instant, sleep};

use super::{context::BucketContext, leadership::Leadership, survey::survey};
use crate::{error::Unavailable, worker::WorkError};

const POLL: Duration = Duration::from_millis(100);
/// A problem that lasts this long, while the operator waits, is theirs to hear of.
const PROBLEM_TIMEOUT: Duration = Duration::from_secs(10);

/// While it lasts, changes are shipped at once.
struct Waiting<'a>(&'a BucketContext, Instant);

impl Waiting<'_> {
    fn begin(context: &BucketContext) -> Waiting<'_> {
        context.waiting_operators.fetch_add(1, Ordering::Relaxed);
        Waiting(context, Instant::now())
    }

    async fn until(&self, is_done: impl Fn(&Leadership) -> bool) -> Result<Arc<Leadership>, WorkError> {
        let Waiting(context, began_at) = self;
        loop {
            match (context.state.leadership().filter(|leadership| is_done(leadership)), context.state.problem()) {
                (Some(leadership), _) => return Ok(leadership),
                _ if !context.node.is_leader() => return Err(Unavailable.into()),
                (_, Some((problem, age))) if age.min(began_at.elapsed()) > PROBLEM_TIMEOUT => {
                    return Err(problem.into());
                }
                _ => sleep(POLL).await,
            }
        }
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0.waiting_operators.fetch_sub(1, Ordering::Relaxed);
    }
}

/// Returns once nothing that was erased up to `erased_at` is in the bucket. This member must have scrubbed its own disk.
pub async fn scrub(context: &BucketContext, erased_at: u64) -> Result<(), WorkError> {
    let waiting = Waiting::begin(context);
    let leadership = waiting.until(|leadership| leadership.backup.lock().checkpoint.is_some()).await?;
    survey(context, &leadership).await?;
    waiting.until(|leadership| leadership.backup.lock().scrubbed() >= erased_at).await.map(drop)
}

pub async fn survey_now(context: &BucketContext) -> Result<PayloadTotals, WorkError> {
    let leadership = Waiting::begin(context).until(|_| true).await?;
    survey(context, &leadership).await.map(|_| context.totals())
}
