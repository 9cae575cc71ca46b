//! Backups: checkpoints of the rows in a folder, which share the files that they have in common.
//!
//! ```text
//! <time>.backup    a manifest: "pombal-backup\n", a `BackupManifest`, and the CRC-32 of that
//! files/<sha256>   a file of one or more checkpoints
//! files/draft      the file or manifest that is being written
//! lock             held while the folder is used
//! ```
//!
//! A manifest is written last, so a backup that is interrupted leaves the earlier ones as they were. Everything here blocks.

mod restore;

use std::{
    collections::HashSet,
    fs::{self, File},
    io::{self, Read, Write},
    path::{Path, PathBuf},
};

use bytes::Bytes;
use pombal_proto::archive::{BackupFile, BackupManifest, FORMAT};
use prost::Message;
use ring::digest::{Context, SHA256};

pub use self::restore::{RESTORING, restore};
use crate::{Refused, folder::sync_folder};

/// Part of the format.
const BLOCK_BYTES: u64 = 1 << 20;
const MAGIC: &[u8] = b"pombal-backup\n";
const EXTENSION: &str = "backup";
const FILES: &str = "files";
const DRAFT: &str = "draft";
const LOCK: &str = "lock";

/// A folder of backups.
pub struct Shelf {
    path: PathBuf,
    _lock: Option<File>,
}

/// An empty block is the end.
pub fn read_block(file: &mut File) -> io::Result<Vec<u8>> {
    let mut block = Vec::with_capacity(BLOCK_BYTES as usize);
    file.take(BLOCK_BYTES).read_to_end(&mut block)?;
    Ok(block)
}

/// Reads the file through, and hands each block to `copy`.
fn describe_while(path: &Path, mut copy: impl FnMut(&[u8]) -> io::Result<()>) -> io::Result<BackupFile> {
    let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
    let (mut file, mut hash, mut found) =
        (File::open(path)?, Context::new(&SHA256), BackupFile { name, ..Default::default() });
    loop {
        let block = read_block(&mut file)?;
        if block.is_empty() {
            return Ok(BackupFile { sha256: Bytes::copy_from_slice(hash.finish().as_ref()), ..found });
        }
        hash.update(&block);
        found.bytes += block.len() as u64;
        found.blocks.push(crc32fast::hash(&block));
        copy(&block)?;
    }
}

pub fn describe(path: &Path) -> io::Result<BackupFile> {
    describe_while(path, |_| Ok(()))
}

/// Fails, with the place, unless the file is as `expected` says.
fn check_file(path: &Path, expected: &BackupFile, copy: impl FnMut(&[u8]) -> io::Result<()>) -> Result<(), Refused> {
    let found = describe_while(path, copy).map_err(|cause| failed(path, cause))?;
    let sound_blocks =
        found.blocks.iter().zip(&expected.blocks).take_while(|(found, expected)| found == expected).count();
    if found.bytes != expected.bytes {
        Err(Refused(format!("{path:?} ends at byte {}, and should end at byte {}", found.bytes, expected.bytes)))
    } else if found.sha256 != expected.sha256 {
        Err(Refused(format!(
            "{path:?} is damaged in the MiB that starts at byte {}",
            sound_blocks as u64 * BLOCK_BYTES
        )))
    } else {
        Ok(())
    }
}

fn failed(path: &Path, cause: io::Error) -> Refused {
    Refused(format!("cannot use {path:?}: {cause}"))
}

impl Shelf {
    /// For writing. The folder must be new, empty, or one of backups.
    pub fn create(path: &Path) -> Result<Shelf, Refused> {
        let prepare = || {
            fs::create_dir_all(path)?;
            let has_strangers = |folder: &Path, is_ours: fn(&str) -> bool| {
                fs::read_dir(folder)
                    .into_iter()
                    .flatten()
                    .flatten()
                    .any(|it| !it.file_name().to_str().is_some_and(is_ours))
            };
            if has_strangers(path, |name| [FILES, LOCK, "lost+found"].contains(&name) || name.ends_with(".backup"))
                || has_strangers(&path.join(FILES), |name| {
                    name == DRAFT || hex::decode(name).is_ok_and(|it| it.len() == 32)
                })
            {
                return Err(io::Error::other("it holds other files; name a new or empty folder"));
            }
            // Private history is in there.
            let mut builder = fs::DirBuilder::new();
            std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o750).recursive(true).create(path.join(FILES))?;
            let lock = File::create(path.join(LOCK))?;
            lock.try_lock().map_err(|_| io::Error::other("another command is using it"))?;
            Ok(Shelf { path: path.to_owned(), _lock: Some(lock) })
        };
        prepare().map_err(|cause| failed(path, cause))
    }

    /// For reading, which changes nothing in the folder.
    pub fn open(path: &Path) -> Result<Shelf, Refused> {
        let lock = File::open(path.join(LOCK)).ok();
        if lock.as_ref().is_some_and(|lock| matches!(lock.try_lock_shared(), Err(fs::TryLockError::WouldBlock))) {
            return Err(Refused(format!("a backup is being written to {path:?}; wait for it")));
        }
        let shelf = Shelf { path: path.to_owned(), _lock: lock };
        match shelf.names()?.is_empty() {
            true => Err(Refused(format!("{path:?} holds no finished backup"))),
            false => Ok(shelf),
        }
    }

    /// Oldest first.
    pub fn names(&self) -> Result<Vec<String>, Refused> {
        let entries =
            fs::read_dir(&self.path).map_err(|cause| failed(&self.path, cause))?.flatten().map(|it| it.path());
        let manifests = entries.filter(|path| path.extension().is_some_and(|extension| extension == EXTENSION));
        let mut names: Vec<_> = manifests.filter_map(|path| Some(path.file_stem()?.to_str()?.to_owned())).collect();
        names.sort();
        Ok(names)
    }

    fn manifest_path(&self, name: &str) -> PathBuf {
        self.path.join(format!("{name}.{EXTENSION}"))
    }

    fn file_path(&self, file: &BackupFile) -> PathBuf {
        self.path.join(FILES).join(hex::encode(&file.sha256))
    }

    fn draft_path(&self) -> PathBuf {
        self.path.join(FILES).join(DRAFT)
    }

    pub fn manifest(&self, name: &str) -> Result<BackupManifest, Refused> {
        let path = self.manifest_path(name);
        let bytes = fs::read(&path).map_err(|cause| failed(&path, cause))?;
        let framed = bytes.strip_prefix(MAGIC).and_then(<[u8]>::split_last_chunk);
        let body = framed.filter(|(body, checksum)| crc32fast::hash(body).to_be_bytes() == **checksum);
        match body.and_then(|(body, _)| BackupManifest::decode(body).ok()) {
            None => Err(Refused(format!("{path:?} is cut short or damaged within its {} bytes", bytes.len()))),
            Some(BackupManifest { format, .. }) if format > FORMAT => Err(Refused(format!(
                "{path:?} has format {format} and this release knows {FORMAT}; run a newer release"
            ))),
            Some(manifest) => Ok(manifest),
        }
    }

    /// Reads every file of a backup, but for those in `checked`, to which it adds.
    pub fn check(&self, name: &str, checked: &mut HashSet<Bytes>) -> Result<BackupManifest, Refused> {
        let manifest = self.manifest(name)?;
        for file in &manifest.files {
            if !checked.contains(&file.sha256) {
                check_file(&self.file_path(file), file, |_| Ok(()))?;
                checked.insert(file.sha256.clone());
            }
        }
        Ok(manifest)
    }

    /// The hashes of the files that are here and sound. Each is read, or a new backup would inherit an old one's damage.
    pub(crate) fn held(&self) -> Result<Vec<Bytes>, Refused> {
        let entries = fs::read_dir(self.path.join(FILES)).map_err(|cause| failed(&self.path, cause))?;
        let files = entries.flatten().filter_map(|entry| describe(&entry.path()).ok());
        Ok(files.filter(|file| file.name == hex::encode(&file.sha256)).map(|file| file.sha256).collect())
    }

    pub(crate) fn new_draft(&self) -> Result<File, Refused> {
        File::create(self.draft_path()).map_err(|cause| self.failed(cause))
    }

    pub(crate) fn failed(&self, cause: io::Error) -> Refused {
        failed(&self.path, cause)
    }

    pub(crate) fn keep_draft(&self, draft: File, file: &BackupFile) -> Result<(), Refused> {
        let path = self.draft_path();
        check_file(&path, file, |_| Ok(()))?;
        draft.sync_all().and_then(|()| fs::rename(path, self.file_path(file))).map_err(|cause| self.failed(cause))
    }

    pub(crate) fn add(&self, name: &str, manifest: &BackupManifest) -> Result<(), Refused> {
        let (body, mut draft) = (manifest.encode_to_vec(), self.new_draft()?);
        let mut write = || {
            draft.write_all(&[MAGIC, &body, &crc32fast::hash(&body).to_be_bytes()].concat())?;
            draft.sync_all()?;
            sync_folder(&self.path.join(FILES))?;
            fs::rename(self.draft_path(), self.manifest_path(name))?;
            sync_folder(&self.path)
        };
        write().map_err(|cause| self.failed(cause))
    }

    /// Removes all but the newest `keep` backups of the cluster that `latest` is of, and the files that none needs.
    ///
    /// Other clusters' stay: after the loss of every disk, backups of the empty successor must not push them out.
    pub fn prune(&self, keep: usize, latest: &str) -> Result<(), Refused> {
        let (mut names, cluster_id) = (self.names()?, self.manifest(latest)?.cluster_id);
        // Whatever the clock has named the others.
        names.sort_by_key(|name| name == latest);
        let (mut old, mut kept, mut needed) = (Vec::new(), 0, HashSet::new());
        for name in names.iter().rev() {
            // Its files cannot be told from the rest, so none is removed while it stays.
            let manifest = self.manifest(name).map_err(|Refused(cause)| {
                Refused(format!("backup {latest} is complete, but no old one was removed: {cause}"))
            })?;
            kept += usize::from(manifest.cluster_id == cluster_id);
            if manifest.cluster_id == cluster_id && kept > keep {
                old.push(name);
            } else {
                needed.extend(manifest.files.iter().map(|file| self.file_path(file)));
            }
        }
        let remove = || {
            old.iter().try_for_each(|name| fs::remove_file(self.manifest_path(name)))?;
            sync_folder(&self.path)?;
            let files = fs::read_dir(self.path.join(FILES))?.flatten().map(|entry| entry.path());
            files.filter(|path| !needed.contains(path)).try_for_each(fs::remove_file)
        };
        remove().map_err(|cause| self.failed(cause))
    }
}
