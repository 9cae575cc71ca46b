//! Has each member find the cluster's claim in the bucket, with its own settings and credentials.
//!
//! No payload goes cold until they have. A member with wrong credentials could not read it back, and members that each
//! have a folder of their own behind one `file://` URL would leave it on a single disk.

use std::{sync::Arc, time::Duration};

use pombal_store::BucketError;

use super::{job::BucketJob, keeper::Keeper};
use crate::worker::{WorkError, Worked};

pub struct CheckBucket {
    keeper: Arc<Keeper>,
}

impl CheckBucket {
    pub fn new(keeper: Arc<Keeper>) -> CheckBucket {
        CheckBucket { keeper }
    }
}

impl BucketJob for CheckBucket {
    const NAME: &'static str = "check bucket";
    const RETRY_PAUSE: Duration = Duration::from_secs(3);

    async fn step(&mut self) -> Result<Worked, WorkError> {
        let Keeper { bucket, store, state, .. } = &*self.keeper;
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
