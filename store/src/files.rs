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

#[derive(Clone, Copy, Debug, Default)]
pub struct Space {
    pub free: u64,
    pub size: u64,
}

/// Of the disk under a folder, which need not exist yet. This blocks.
pub fn space(folder: &Path) -> io::Result<Space> {
    let folder = std::path::absolute(folder)?;
    let stat = rustix::fs::statvfs(folder.ancestors().find(|path| path.exists()).unwrap_or(&folder))?;
    Ok(Space { free: stat.f_bavail * stat.f_frsize, size: stat.f_blocks * stat.f_frsize })
}

/// The path in `folder` of a file whose name comes from a backup.
pub(crate) fn place_in(folder: &Path, name: &str) -> io::Result<std::path::PathBuf> {
    match Path::new(name).file_name() == Some(name.as_ref()) {
        true => Ok(folder.join(name)),
        false => Err(io::Error::other(format!("the backup names the file {name:?}"))),
    }
}
