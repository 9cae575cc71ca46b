//! Makes a new cluster of one member from a backup.

use std::{
    collections::HashSet,
    fs::{self, File},
    io::{self, Write},
    path::Path,
};

use pombal_proto::{Address, archive::BackupManifest, memory::Memory};

use super::{Shelf, check_file, failed};
use crate::{
    Id, Refused,
    cluster::open_folder,
    error::{Alarm, blocking},
    folder::{is_unused, sync_folder},
    recovery::refound,
    rows::Checkpoint,
};

/// In a data folder, it marks a restore that has not finished.
pub const RESTORING: &str = "restoring";

/// `address` is the member's `cluster.advertise`, or empty for a single member. Returns the new cluster's id.
///
/// Nothing is written until the whole backup has been checked, and nothing is ever written over.
pub async fn restore(
    shelf: Shelf,
    name: String,
    data_dir: &Path,
    provider: Address,
    address: String,
) -> Result<Id, Refused> {
    let unusable = |cause| failed(data_dir, cause);
    if data_dir.exists() && !is_unused(data_dir).map_err(unusable)? {
        return Err(Refused(format!(
            "the data folder {data_dir:?} is not empty; move it away, or set another data_dir"
        )));
    }
    let checking = blocking(move || Ok((shelf.check(&name, &mut HashSet::new()), shelf)));
    let (manifest, shelf) = checking.await.map_err(unusable)?;
    let manifest = manifest?;
    if manifest.provider != provider.0[..] {
        let theirs = hex::encode(&manifest.provider);
        return Err(Refused(format!(
            "the backup is provider 0x{theirs}'s, but the key is {provider}'s; correct provider.key_file"
        )));
    }

    let opened = open_folder(data_dir.to_owned(), provider, Memory::MIN, Alarm::new(data_dir)).await;
    let (folder, log, rows) = opened.map_err(|fault| Refused(fault.to_string()))?;
    let (marker, target) = (data_dir.join(RESTORING), rows.clone());
    let work = async {
        File::create(&marker).and_then(|_| sync_folder(data_dir))?;
        blocking(move || {
            let checkpoint = target.new_checkpoint();
            copy_files(&shelf, &manifest, &checkpoint)?;
            target.install(&checkpoint)
        })
        .await?;
        let id = refound(folder, log, &rows, address).await?.ok_or_else(|| io::Error::other("the backup is empty"))?;
        fs::remove_file(&marker).and_then(|()| sync_folder(data_dir))?;
        Ok(id)
    };
    work.await.map_err(unusable)
}

fn copy_files(shelf: &Shelf, manifest: &BackupManifest, checkpoint: &Checkpoint) -> io::Result<()> {
    fs::create_dir(&checkpoint.path)?;
    for file in &manifest.files {
        if Path::new(&file.name).file_name() != Some(file.name.as_ref()) {
            return Err(io::Error::other(format!("the backup names the file {:?}", file.name)));
        }
        let mut copy = File::create_new(checkpoint.path.join(&file.name))?;
        check_file(&shelf.file_path(file), file, |block| copy.write_all(block)).map_err(io::Error::other)?;
        copy.sync_all()?;
    }
    Ok(())
}
