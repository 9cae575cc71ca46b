//! Restores the bucket's continuous backup, and takes the bucket from the cluster that wrote it.

use std::{path::PathBuf, sync::Arc};

use pombal_proto::archive::{ObjectChange, command::Kind, object_change};
use pombal_store::{
    BackupError, Bucket, BucketError, Store,
    bucket::{self, Backup},
    files::blocking,
};
use tokio::task::block_in_place;

use super::{
    erasures::Erasures,
    target::{RestoreTarget, Restored},
};
use crate::{error::OperatorError, id::Id};

/// A restore that has been checked, and has written nothing yet.
pub struct BucketRestore {
    /// When the backup's last change was written, in milliseconds since the epoch.
    pub written_at: u64,
    pub erasures: Erasures,
    bucket: Arc<Bucket>,
    target: RestoreTarget,
}

async fn newest_backup(bucket: &Bucket) -> Result<Backup, BucketError> {
    let backup = bucket.newest_backup(&bucket.history().await?).await?;
    backup.ok_or_else(|| BucketError::NoBackup { url: bucket.url.to_string() })
}

impl BucketRestore {
    /// `paths` may know of later erasures. It needs a runtime with several threads.
    pub async fn prepare(paths: &[PathBuf], target: RestoreTarget) -> Result<BucketRestore, OperatorError> {
        let no_bucket =
            || OperatorError::Refused("the settings have no [bucket]; add it, or name a folder of backups".into());
        let bucket = target.bucket.clone().ok_or_else(no_bucket)?;
        block_in_place(|| target.check_empty())?;
        let owners = bucket.owners().await.map_err(BackupError::from)?;
        let backup = newest_backup(&bucket).await.map_err(BackupError::from)?;
        let mut erasures = Erasures::new(target.provider, backup.written_at);
        erasures.predecessors.extend(owners.0.iter().map(|owner| owner.cluster_id));
        if !backup.stranded.is_empty() {
            erasures.damaged.push(format!(
                "the changes after log index {} are missing from {}, so its newer messages are left out, though their \
                 erasures are applied",
                backup.last(),
                bucket.url
            ));
        }
        block_in_place(|| erasures.add_paths(paths))?;
        Ok(BucketRestore { written_at: backup.written_at, erasures, bucket, target })
    }

    pub async fn run(self) -> Result<Restored, OperatorError> {
        let BucketRestore { erasures, bucket, target, .. } = self;
        let fill = async |store: &Arc<Store>, Id(cluster_id)| {
            let generation = bucket.owners().await?.generation();
            // Before the backup is read, so that the old cluster can no longer delete what this one will name.
            let claim = bucket.claim(generation + 1, cluster_id, generation).await?;
            bucket::load(&bucket, &newest_backup(&bucket).await?, store).await?;
            let store = store.clone();
            let claim = Kind::Objects(ObjectChange { kind: Some(object_change::Kind::Claim(claim)) });
            blocking(move || store.apply_outside_log(claim)).await.map(drop)
        };
        target.restore(erasures, fill).await
    }
}
