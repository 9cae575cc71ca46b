//! Helpers for work on files.

use std::{fs::File, io, path::Path};

/// Every RocksDB and file call blocks, so async code makes it through here.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> io::Result<T> + Send + 'static) -> io::Result<T> {
    tokio::task::spawn_blocking(work).await?
}

/// Makes the folder's list of files durable.
pub fn sync_folder(path: &Path) -> io::Result<()> {
    File::open(path)?.sync_all()
}
