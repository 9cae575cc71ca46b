//! Restores what `pombal backup` has written.

use std::{collections::HashSet, path::PathBuf, sync::Arc};

use pombal_proto::archive::BackupManifest;
use pombal_store::{BackupDir, BackupError, files::blocking};
use tokio::runtime::Handle;

use super::{
    cold_files,
    erasure_sources::ErasureSource,
    erasures::Erasures,
    target::{RestoreTarget, Restored},
};
use crate::error::OperatorError;

/// A restore that has been checked, and has written nothing yet.
pub struct Restore {
    pub manifest: BackupManifest,
    pub erasures: Erasures,
    backups: Arc<BackupDir>,
    target: RestoreTarget,
}

/// An earlier backup of the same history would only bring back blocks that had been lifted.
fn may_know_more(other: &BackupManifest, chosen: &BackupManifest) -> bool {
    let is_earlier = match other.cluster_id == chosen.cluster_id {
        true => other.log_index <= chosen.log_index && other.taken_at <= chosen.taken_at,
        false => chosen.predecessors.contains(&other.cluster_id) && other.taken_at <= chosen.taken_at,
    };
    other.provider == chosen.provider && !is_earlier
}

impl Restore {
    /// Reads the whole backup, and the erasures in the folder's other backups and in `paths`. This blocks, on a thread
    /// that may wait for the current runtime.
    pub fn prepare(
        backups: BackupDir,
        name: &str,
        paths: &[PathBuf],
        target: RestoreTarget,
    ) -> Result<Restore, OperatorError> {
        target.check_empty()?;
        if let Some(bucket) = &target.bucket
            && Handle::current().block_on(bucket.owners()).map_err(BackupError::from)?.current().is_some()
        {
            return Err(OperatorError::Refused(format!(
                "{} has a backup of its own, which may be newer and may know of later erasures; run `pombal restore \
                 --from-bucket`, or set bucket.url to an empty prefix",
                bucket.url
            )));
        }
        let provider = target.provider;
        let manifest = backups.check(name, &mut HashSet::new())?;
        if manifest.provider != provider.0[..] {
            let theirs = hex::encode(&manifest.provider);
            return Err(OperatorError::Refused(format!(
                "the backup is provider 0x{theirs}'s, but the key is {provider}'s; correct provider.key_file"
            )));
        }
        // The other backups are opened through links there. Without it, each would be passed over as damaged.
        tempfile::tempdir().map_err(|cause| {
            OperatorError::Refused(format!("cannot make a temporary folder: {cause}; check TMPDIR"))
        })?;
        let backups = Arc::new(backups);
        let mut erasures = Erasures::new(provider, manifest.taken_at);
        erasures.predecessors.push(manifest.cluster_id);
        for name in backups.names()?.into_iter().filter(|other| other != name) {
            match backups.manifest(&name) {
                Ok(other) if may_know_more(&other, &manifest) => {
                    let is_related =
                        other.cluster_id == manifest.cluster_id || other.predecessors.contains(&manifest.cluster_id);
                    erasures.predecessors.push(other.cluster_id);
                    erasures.add(ErasureSource::Backup(backups.clone(), name, other), is_related)?;
                }
                Ok(_) => {}
                Err(cause) => erasures.damaged.push(cause.to_string()),
            }
        }
        erasures.add_paths(paths)?;
        Ok(Restore { manifest, erasures, backups, target })
    }

    pub async fn run(self) -> Result<Restored, OperatorError> {
        let Restore { manifest, erasures, backups, target } = self;
        let fill = async |store: &Arc<pombal_store::Store>, cluster_id| {
            let store = store.clone();
            let fill = move || {
                let checkpoint = store.empty_checkpoint();
                backups.copy_to(&manifest, &checkpoint)?;
                store.install(&checkpoint)?;
                cold_files::restore(&store, &backups, &manifest, cluster_id)
            };
            blocking(fill).await
        };
        target.restore(erasures, fill).await
    }
}
