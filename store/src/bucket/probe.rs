//! Tries what a provider needs of its bucket, on one small object that it then deletes.

use std::{fs, io, path::Path, time::SystemTime};

use futures::TryStreamExt;
use object_store::GetOptions;

use super::{client::Bucket, error::BucketError};

pub(super) const FOLDER: &str = "probes";

impl Bucket {
    /// Writes, lists, reads and deletes, and looks whether the deleted object can still be had.
    pub async fn probe(&self) -> Result<(), BucketError> {
        let name = format!("{FOLDER}/{:016x}", rand::random::<u64>());
        let unusable = |cause: &str| BucketError::Unusable { url: self.url.to_string(), cause: cause.into() };
        let listed = async || self.list(FOLDER).try_collect::<Vec<_>>().await.map(|names| names.contains(&name));
        let written = self.put_sealed(&name, name.clone().into_bytes()).await?;
        let seen = async { Ok((listed().await?, self.get_sealed(&name).await?)) }.await;
        self.delete(vec![name.clone()]).await?;
        if seen? != (true, name.clone().into_bytes()) {
            return Err(unusable("it does not show an object straight after it was written"));
        }
        if listed().await? {
            return Err(unusable("it still lists an object after it was deleted"));
        }
        let Some(version) = written.version else { return Ok(()) };
        match self.get_with(&name, GetOptions { version: Some(version), ..GetOptions::default() }).await {
            Err(BucketError::Missing { .. }) => Ok(()),
            // Reading old versions is a permission of its own, and nobody is refused one that does not exist.
            Ok(_) | Err(BucketError::Denied { .. }) => Err(BucketError::Versioned { url: self.url.to_string() }),
            Err(error) => Err(error),
        }
    }

    /// In a folder, a write that is broken off leaves a file that no listing shows. This blocks.
    pub fn remove_unfinished_writes(&self, begun_before: SystemTime) -> io::Result<()> {
        self.url.folder().map_or(Ok(()), |folder| remove_unfinished(&folder, begun_before))
    }
}

fn remove_unfinished(folder: &Path, begun_before: SystemTime) -> io::Result<()> {
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        // A write under way may rename its file at any time.
        let Ok(metadata) = entry.metadata() else { continue };
        if metadata.is_dir() {
            remove_unfinished(&entry.path(), begun_before)?;
        } else if entry.file_name().to_string_lossy().contains('#') && metadata.modified()? < begun_before {
            fs::remove_file(entry.path())?;
        }
    }
    Ok(())
}
