//! The size of the disk under the data folder.

use std::{io, path::Path};

#[derive(Clone, Copy, Debug, Default)]
pub struct Space {
    pub free: u64,
    pub size: u64,
}

/// The folder need not exist yet. This blocks.
pub fn space(folder: &Path) -> io::Result<Space> {
    let folder = std::path::absolute(folder)?;
    let stat = rustix::fs::statvfs(folder.ancestors().find(|path| path.exists()).unwrap_or(&folder))?;
    Ok(Space { free: stat.f_bavail * stat.f_frsize, size: stat.f_blocks * stat.f_frsize })
}
