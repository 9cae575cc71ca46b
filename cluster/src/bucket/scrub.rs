//! What the operator can ask of the leader's bucket, and wait for.

use std::{
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use pombal_proto::archive::PayloadTotals;
use tokio::time::{Instant, sleep};

use super::{keeper::Keeper, survey::survey, tenure::Tenure};
use crate::{error::Unavailable, worker::WorkError};

const POLL: Duration = Duration::from_millis(100);
/// A problem that lasts this long, while the operator waits, is theirs to hear of.
const PROBLEM_TIMEOUT: Duration = Duration::from_secs(10);

/// While it lasts, changes are shipped at once.
struct Waiting<'a>(&'a Keeper, Instant);

impl Waiting<'_> {
    fn begin(keeper: &Keeper) -> Waiting<'_> {
        keeper.waiting_operators.fetch_add(1, Ordering::Relaxed);
        Waiting(keeper, Instant::now())
    }

    async fn until(&self, is_done: impl Fn(&Tenure) -> bool) -> Result<Arc<Tenure>, WorkError> {
        let Waiting(keeper, began_at) = self;
        loop {
            match (keeper.state.tenure().filter(|tenure| is_done(tenure)), keeper.state.problem()) {
                (Some(tenure), _) => return Ok(tenure),
                _ if !keeper.node.is_leader() => return Err(Unavailable.into()),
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
pub async fn scrub(keeper: &Keeper, erased_at: u64) -> Result<(), WorkError> {
    let waiting = Waiting::begin(keeper);
    let tenure = waiting.until(|tenure| tenure.backup.lock().checkpoint.is_some()).await?;
    survey(keeper, &tenure).await?;
    waiting.until(|tenure| tenure.backup.lock().scrubbed() >= erased_at).await.map(drop)
}

pub async fn survey_now(keeper: &Keeper) -> Result<PayloadTotals, WorkError> {
    let tenure = Waiting::begin(keeper).until(|_| true).await?;
    survey(keeper, &tenure).await.map(|_| keeper.totals())
}
