//! What a new leader makes sure of before it writes to the bucket.

use std::time::SystemTime;

use pombal_proto::{
    HistoryMatch,
    archive::{BucketOwner, Claim, object_change},
};
use pombal_store::{
    BucketError,
    bucket::{Backup, Owners},
};
use tokio::time::Instant;

use super::{
    context::BucketContext,
    leadership::{BackupProgress, Leadership},
    merge::merge,
    survey::survey,
};
use crate::worker::WorkError;

pub async fn take_over(context: &BucketContext) -> Result<Leadership, WorkError> {
    let BucketContext { bucket, store, folder, node, .. } = context;
    let (vote, began_at) = (node.vote(), SystemTime::now());
    context.confirm_leadership().await?;
    let cluster_id = folder.identity().cluster_id;
    let owners = bucket.owners().await?;
    let known = store.progress(|progress| progress.claim);
    let is_new_place = known.is_some_and(|claim| !owners.has(claim));
    check_right(context, &owners, known.filter(|_| is_new_place)).await?;

    let owner = owners.current().copied().unwrap_or_default();
    let is_known = |backup: &Backup| is_new_place || is_known(context, &owner, backup);
    let mut history = bucket.history().await?;
    let mut backup = bucket.newest_backup(&history).await?;
    // A generation is one history. Changes without a checkpoint may be another's, from before an old folder was put back.
    let can_go_on = !history.has_generation(owners.generation())
        || backup.as_ref().is_some_and(|backup| backup.generation == owners.generation() && is_known(backup));
    let claim = match owner.claim.filter(|_| owner.cluster_id == cluster_id && !is_new_place && can_go_on) {
        Some(claim) => claim,
        None => {
            let highest = owners.generation().max(known.map_or(0, |claim| claim.generation));
            let claim =
                bucket.claim(highest + 1, cluster_id, if is_new_place { highest } else { owner.supersedes }).await?;
            tracing::info!(url = %bucket.url, generation = claim.generation, "claimed the bucket");
            // Its last owner may have written more before the claim.
            history = bucket.history().await?;
            backup = bucket.newest_backup(&history).await?;
            claim
        }
    };
    if let Some(backup) = backup.as_ref().filter(|backup| !is_known(backup)) {
        merge(context, backup).await?;
    }
    if known != Some(claim) {
        context.commit(object_change::Kind::Claim(claim)).await?;
    }

    let backup = match backup.filter(|backup| backup.generation == claim.generation && backup.stranded.is_empty()) {
        Some(backup) => BackupProgress {
            whole: backup.whole(),
            count: backup.changes.len(),
            has_leftovers: history.superseded_by(claim.generation, &backup.checkpoint).iter().any(|it| !it.is_empty()),
            checkpoint: Some(backup.checkpoint.clone()),
            ..BackupProgress::starting_at(backup.last())
        },
        None => BackupProgress::starting_at(context.applied().index),
    };
    let leadership = Leadership {
        vote,
        claim,
        began_at,
        backup: backup.into(),
        writing_checkpoint: Default::default(),
        confirmed_at: None.into(),
        next_survey: Instant::now().into(),
    };
    // The first checkpoint in a place must not count on objects that are not there. A move copies them meanwhile.
    if leadership.backup.lock().checkpoint.is_none() && bucket.previous().is_none() {
        survey(context, &leadership).await?;
    }
    Ok(leadership)
}

/// `claimed_elsewhere` is the cluster's last claim, if that is not in this bucket.
async fn check_right(
    context: &BucketContext,
    owners: &Owners,
    claimed_elsewhere: Option<Claim>,
) -> Result<(), BucketError> {
    let url = context.bucket.url.to_string();
    if let Some(&BucketOwner { cluster_id: owner, .. }) = owners.current()
        && owner != context.folder.identity().cluster_id
        && !context.store.progress(|progress| progress.predecessors.contains(&owner))
    {
        return Err(BucketError::OtherCluster { url, owner });
    }
    let Some(claim) = claimed_elsewhere.filter(|_| context.totals().cold_bytes > 0) else { return Ok(()) };
    match context.bucket.previous() {
        Some(previous) if previous.owners().await?.has(claim) => Ok(()),
        _ => Err(BucketError::Elsewhere { url }),
    }
}

/// Whether the cluster has all that the backup has. After `member recover`, or with old folders put back, it may not.
fn is_known(context: &BucketContext, owner: &BucketOwner, backup: &Backup) -> bool {
    backup.generation <= owner.supersedes
        || context.store.with_catalog(|catalog| {
            let ours = catalog.lineage();
            backup.lineage.applied <= ours.applied && ours.kinship(&backup.lineage) == HistoryMatch::Same
        })
}
