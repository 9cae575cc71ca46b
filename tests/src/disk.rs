//! A member's folder, from outside. Files may vanish while it is looked at.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use crate::{
    eventually, holds,
    process::{Process, command},
};

/// A file system of a fixed size, which outlasts the restarts of the member that uses it.
pub struct SmallDisk {
    folder: PathBuf,
    /// It keeps the mount namespace alive.
    _keeper: Process,
}

impl SmallDisk {
    /// Makes `folder` a link to a new, empty file system.
    pub async fn create(folder: &Path, bytes: u64) -> SmallDisk {
        let mount_point = folder.with_extension("disk");
        fs::create_dir(&mount_point).expect("cannot make the mount point");
        let mut keep = command("unshare");
        let script = format!(r#"mount -t tmpfs -o size={bytes} none "$0" && exec sleep infinity"#);
        keep.args(["--mount", "sh", "-c", &script]).arg(&mount_point);
        let keeper = Process::spawn(keep, &folder.with_extension("disk.log"));
        let is_mounted = async || holds!(fs::read_to_string(format!("/proc/{}/comm", keeper.id()))? == "sleep\n");
        eventually("the disk is mounted", is_mounted).await;
        let seen_from_here = format!("/proc/{}/root{}", keeper.id(), mount_point.display());
        std::os::unix::fs::symlink(seen_from_here, folder).expect("cannot link to the disk");
        SmallDisk { folder: folder.to_owned(), _keeper: keeper }
    }

    pub fn empty(&self) {
        for path in fs::read_dir(&self.folder).expect("cannot read the disk").flatten().map(|entry| entry.path()) {
            if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) }
                .expect("cannot empty the disk");
        }
    }
}

/// Sorted.
pub fn files_under(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    let mut files: Vec<_> =
        entries.flat_map(|path| if path.is_dir() { files_under(&path) } else { vec![path] }).collect();
    files.sort();
    files
}

/// Allocated space, as `du` counts it.
pub fn disk_bytes(folder: &Path) -> u64 {
    files_under(folder).iter().filter_map(|file| file.metadata().ok()).map(|metadata| metadata.blocks() * 512).sum()
}

pub fn files_holding(folder: &Path, bytes: &[u8]) -> Vec<PathBuf> {
    let holds = |file: &PathBuf| fs::read(file).is_ok_and(|all| memchr::memmem::find(&all, bytes).is_some());
    files_under(folder).into_iter().filter(holds).collect()
}
