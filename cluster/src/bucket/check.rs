//! Has each member find the cluster's claim in the bucket, with its own settings and credentials.
//!
//! No payload goes cold until they have. A member with wrong credentials could not read it back, and members that each
//! have a folder of their own behind one `file://` URL would leave it on a single disk.

use std::{sync::Arc, time::Duration};

use pombal_store::BucketError;

use super::{context::BucketContext, job::BucketJob};
use crate::worker::{WorkError, Worked};

pub struct CheckBucket {
    context: Arc<BucketContext>,
}

impl CheckBucket {
    pub fn new(context: Arc<BucketContext>) -> CheckBucket {
        CheckBucket { context }
    }
}

impl BucketJob for CheckBucket {
    const NAME: &'static str = "check bucket";
    const RETRY_PAUSE: Duration = Duration::from_secs(3);

    async fn step(&mut self) -> Result<Worked, WorkError> {
        let BucketContext { bucket, store, state, .. } = &*self.context;
        let claim = store.progress(|progress| progress.claim).filter(|claim| claim.id != state.claim_seen());
        let Some(claim) = claim else { return Ok(Worked::Nothing) };
        if bucket.owners().await?.has(claim) {
            state.set_claim_seen(claim.id);
            return Ok(Worked::Done);
        }
        // The move begins once a member with these settings leads.
        match bucket.previous() {
            Some(previous) if previous.owners().await?.has(claim) => Err(BucketError::NotMovedYet.into()),
            _ => Err(BucketError::Elsewhere { url: bucket.url.to_string() }.into()),
        }
    }
}
