//! Makes a new cluster of one member from a backup.

use std::{
    collections::HashSet,
    fs::{self, File},
    io,
    path::Path,
};

use pombal_proto::{Address, memory::Memory};
use pombal_store::{
    BackupDir, BackupError,
    files::{blocking, sync_folder},
};

use crate::{
    error::{FaultLatch, OperatorError},
    folder::{RESTORING, is_unused},
    id::Id,
    recovery::found_cluster,
    storage::Storage,
};

/// `address` is the member's `cluster.advertise`, or empty for a single member. Returns the new cluster's id.
///
/// Nothing is written until the whole backup has been checked, and nothing is ever written over.
pub async fn restore(
    backups: BackupDir,
    name: String,
    data_dir: &Path,
    provider: Address,
    address: String,
) -> Result<Id, OperatorError> {
    let unusable = |cause| BackupError::Unusable { path: data_dir.to_owned(), cause };
    if data_dir.exists() && !is_unused(data_dir).map_err(unusable)? {
        return Err(OperatorError::Refused(format!(
            "the data folder {data_dir:?} is not empty; move it away, or set another data_dir"
        )));
    }
    let checking = blocking(move || Ok((backups.check(&name, &mut HashSet::new()), backups)));
    let (manifest, backups) = checking.await.map_err(unusable)?;
    let manifest = manifest?;
    if manifest.provider != provider.0[..] {
        let theirs = hex::encode(&manifest.provider);
        return Err(OperatorError::Refused(format!(
            "the backup is provider 0x{theirs}'s, but the key is {provider}'s; correct provider.key_file"
        )));
    }

    let storage = Storage::open(data_dir, provider, Memory::MIN, &FaultLatch::new(data_dir)).await?;
    let marker = data_dir.join(RESTORING);
    let store = storage.store.clone();
    let work = async {
        File::create(&marker).and_then(|_| sync_folder(data_dir))?;
        blocking(move || {
            let checkpoint = store.empty_checkpoint();
            backups.copy_to(&manifest, &checkpoint)?;
            store.install(&checkpoint)
        })
        .await?;
        let id = found_cluster(storage, address).await?.ok_or_else(|| io::Error::other("the backup is empty"))?;
        fs::remove_file(&marker).and_then(|()| sync_folder(data_dir))?;
        Ok(id)
    };
    Ok(work.await.map_err(unusable)?)
}
