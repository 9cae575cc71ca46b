//! The empty data folder that a restore fills.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    io,
    path::PathBuf,
    sync::Arc,
};

use pombal_proto::{
    Address,
    archive::{Audit, AuditRecord, command::Kind},
    memory::Memory,
};
use pombal_store::{
    BackupError, Bucket, BucketError, Headroom, Store,
    files::{blocking, sync_folder},
};

use super::erasures::Erasures;
use crate::{
    error::{Fault, FaultLatch, OperatorError},
    folder::{RESTORING, is_unused, read_identity},
    id::Id,
    recovery::found_cluster,
    storage::Storage,
};

pub struct RestoreTarget {
    pub data_dir: PathBuf,
    pub provider: Address,
    /// The member's `cluster.advertise`, or empty for a single member.
    pub address: String,
    /// The one that the new cluster will use.
    pub bucket: Option<Arc<Bucket>>,
    /// Of the restore itself.
    pub record: AuditRecord,
}

pub struct Restored {
    pub cluster_id: Id,
    /// The backup's rows that have been erased since.
    pub erased_rows: u64,
    /// The subjects that have been blocked since.
    pub blocked: BTreeSet<String>,
}

impl RestoreTarget {
    /// This blocks.
    pub(super) fn check_empty(&self) -> Result<(), OperatorError> {
        let data_dir = &self.data_dir;
        if data_dir.join(RESTORING).exists() {
            return Err(Fault::HalfRestored(data_dir.clone()).into());
        }
        // A member that has only waited for a cluster, or for this restore, has made its folder but stored nothing.
        let has_only_waited =
            read_identity(data_dir, self.provider).ok().flatten().is_some_and(|it| it.cluster_id == 0);
        if data_dir.exists() && !has_only_waited && !is_unused(data_dir).map_err(|cause| self.failed(cause))? {
            return Err(OperatorError::Refused(format!(
                "the data folder {data_dir:?} is not empty; move it away and name it with --erasures, or set another data_dir"
            )));
        }
        Ok(())
    }

    fn failed(&self, cause: io::Error) -> BackupError {
        match BucketError::of(&cause) {
            Some(error) => error.clone().into(),
            None => BackupError::Unusable { path: self.data_dir.clone(), cause },
        }
    }

    /// `fill` is given the empty store and the new cluster's id. Nothing is ever written over.
    pub(super) async fn restore(
        &self,
        erasures: Erasures,
        fill: impl AsyncFnOnce(&Arc<Store>, Id) -> io::Result<()>,
    ) -> Result<Restored, OperatorError> {
        let RestoreTarget { data_dir, provider, address, bucket, record } = self;
        let latch = FaultLatch::new(data_dir);
        let storage =
            Storage::open(data_dir, *provider, Memory::MIN, Headroom::default(), bucket.clone(), &latch).await?;
        let marker = data_dir.join(RESTORING);
        let cluster_id = Id::random();
        let work = async {
            File::create(&marker).and_then(|_| sync_folder(data_dir))?;
            fill(&storage.store, cluster_id).await?;
            let (store, predecessors) = (storage.store.clone(), erasures.predecessors.clone());
            let audit = Kind::Audit(Audit { records: vec![record.clone()] });
            let (erased_rows, blocked) =
                blocking(move || store.apply_outside_log(audit).and_then(|_| erasures.apply(&store))).await?;
            if !found_cluster(storage, cluster_id, address.clone(), predecessors).await? {
                return Err(io::Error::other("the backup is empty"));
            }
            fs::remove_file(&marker).and_then(|()| sync_folder(data_dir))?;
            Ok(Restored { cluster_id, erased_rows, blocked })
        };
        Ok(work.await.map_err(|cause| self.failed(cause))?)
    }
}
