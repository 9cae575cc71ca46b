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

use std::{
    collections::HashSet,
    fs::{self, File},
    io::{self, Read, Write},
    path::{Path, PathBuf},
    time::Duration,
};

use bytes::Bytes;
use pombal_proto::archive::{BackupFile, BackupManifest, FORMAT};
use prost::Message;
use ring::digest::{Context, SHA256};

use crate::{checkpoint::Checkpoint, database::Database, files::sync_folder};

/// Part of the format.
const BLOCK_BYTES: u64 = 1 << 20;
const MAGIC: &[u8] = b"pombal-backup\n";
const EXTENSION: &str = "backup";
const FILES: &str = "files";
const DRAFT: &str = "draft";
const LOCK: &str = "lock";

#[derive(Debug, thiserror::Error)]
pub enum BackupError {
    #[error("cannot use {path:?}: {cause}")]
    Unusable { path: PathBuf, cause: io::Error },
    #[error("{path:?} ends at byte {found}, and should end at byte {expected}")]
    WrongLength { path: PathBuf, found: u64, expected: u64 },
    #[error("{path:?} is damaged in the MiB that starts at byte {offset}")]
    DamagedFile { path: PathBuf, offset: u64 },
    #[error("{path:?} is cut short or damaged within its {bytes} bytes")]
    DamagedManifest { path: PathBuf, bytes: usize },
    #[error("{path:?} has format {format} and this release knows {FORMAT}; run a newer release")]
    NewerFormat { path: PathBuf, format: u32 },
    #[error("a backup is being written to {0:?}; wait for it")]
    BeingWritten(PathBuf),
    #[error("{0:?} holds no finished backup")]
    Empty(PathBuf),
    #[error("backup {latest} is complete, but no old one was removed: {cause}")]
    NotPruned { latest: String, cause: Box<BackupError> },
}

/// A folder of backups.
pub struct BackupDir {
    path: PathBuf,
    _lock: Option<File>,
}

/// Which backups a folder keeps.
#[derive(Clone, Copy)]
pub struct KeepPolicy {
    /// Of the newest backup's cluster, together with those that it was recovered or restored from.
    pub count: usize,
    /// How long other clusters' backups stay, from the first backup of the newest cluster. After the loss of every disk,
    /// backups of the empty successor must not push them out before anyone has noticed.
    pub others_for: Duration,
}

/// The names of the provider's backups from an earlier, unrelated cluster.
#[derive(Default)]
pub struct OtherBackups {
    pub kept: Vec<String>,
    pub removed: Vec<String>,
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
    let mut file = File::open(path)?;
    let mut hash = Context::new(&SHA256);
    let mut found = BackupFile { name, ..Default::default() };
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

pub fn describe_file(path: &Path) -> io::Result<BackupFile> {
    describe_while(path, |_| Ok(()))
}

/// Fails, with the place, unless the file is as `expected` says.
fn check_file(
    path: &Path,
    expected: &BackupFile,
    copy: impl FnMut(&[u8]) -> io::Result<()>,
) -> Result<(), BackupError> {
    let found = describe_while(path, copy).map_err(|cause| failed(path, cause))?;
    let sound_blocks =
        found.blocks.iter().zip(&expected.blocks).take_while(|(found, expected)| found == expected).count();
    if found.bytes != expected.bytes {
        Err(BackupError::WrongLength { path: path.into(), found: found.bytes, expected: expected.bytes })
    } else if found.sha256 != expected.sha256 {
        Err(BackupError::DamagedFile { path: path.into(), offset: sound_blocks as u64 * BLOCK_BYTES })
    } else {
        Ok(())
    }
}

fn place_in(folder: &Path, file: &BackupFile) -> io::Result<PathBuf> {
    match Path::new(&file.name).file_name() == Some(file.name.as_ref()) {
        true => Ok(folder.join(&file.name)),
        false => Err(io::Error::other(format!("the backup names the file {:?}", file.name))),
    }
}

fn first_taken_at(manifest: &BackupManifest) -> u64 {
    if manifest.first_taken_at == 0 { manifest.taken_at } else { manifest.first_taken_at }
}

fn failed(path: &Path, cause: io::Error) -> BackupError {
    BackupError::Unusable { path: path.into(), cause }
}

impl BackupDir {
    /// For writing. The folder must be new, empty, or one of backups.
    pub fn create(path: &Path) -> Result<BackupDir, BackupError> {
        let prepare = || {
            fs::create_dir_all(path)?;
            let has_foreign_files = |folder: &Path, is_ours: fn(&str) -> bool| {
                fs::read_dir(folder)
                    .into_iter()
                    .flatten()
                    .flatten()
                    .any(|it| !it.file_name().to_str().is_some_and(is_ours))
            };
            if has_foreign_files(path, |name| [FILES, LOCK, "lost+found"].contains(&name) || name.ends_with(".backup"))
                || has_foreign_files(&path.join(FILES), |name| {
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
            Ok(BackupDir { path: path.to_owned(), _lock: Some(lock) })
        };
        prepare().map_err(|cause| failed(path, cause))
    }

    /// For reading, which changes nothing in the folder.
    pub fn open(path: &Path) -> Result<BackupDir, BackupError> {
        let lock = File::open(path.join(LOCK)).ok();
        if lock.as_ref().is_some_and(|lock| matches!(lock.try_lock_shared(), Err(fs::TryLockError::WouldBlock))) {
            return Err(BackupError::BeingWritten(path.into()));
        }
        let backups = BackupDir { path: path.to_owned(), _lock: lock };
        match backups.names()?.is_empty() {
            true => Err(BackupError::Empty(path.into())),
            false => Ok(backups),
        }
    }

    /// Oldest first.
    pub fn names(&self) -> Result<Vec<String>, BackupError> {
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

    pub fn manifest(&self, name: &str) -> Result<BackupManifest, BackupError> {
        let path = self.manifest_path(name);
        let bytes = fs::read(&path).map_err(|cause| failed(&path, cause))?;
        let framed = bytes.strip_prefix(MAGIC).and_then(<[u8]>::split_last_chunk);
        let body = framed.filter(|(body, checksum)| crc32fast::hash(body).to_be_bytes() == **checksum);
        match body.and_then(|(body, _)| BackupManifest::decode(body).ok()) {
            None => Err(BackupError::DamagedManifest { path, bytes: bytes.len() }),
            Some(BackupManifest { format, .. }) if format > FORMAT => Err(BackupError::NewerFormat { path, format }),
            Some(manifest) => Ok(manifest),
        }
    }

    /// Reads every file of a backup, but for those in `checked`, to which it adds.
    pub fn check(&self, name: &str, checked: &mut HashSet<Bytes>) -> Result<BackupManifest, BackupError> {
        let manifest = self.manifest(name)?;
        for file in &manifest.files {
            if !checked.contains(&file.sha256) {
                check_file(&self.file_path(file), file, |_| Ok(()))?;
                checked.insert(file.sha256.clone());
            }
        }
        Ok(manifest)
    }

    /// Copies a backup's files into an empty checkpoint, and checks them again on the way.
    pub fn copy_to(&self, manifest: &BackupManifest, checkpoint: &Checkpoint) -> io::Result<()> {
        fs::create_dir(&checkpoint.path)?;
        for file in &manifest.files {
            let mut copy = File::create_new(place_in(&checkpoint.path, file)?)?;
            check_file(&self.file_path(file), file, |block| copy.write_all(block)).map_err(io::Error::other)?;
            copy.sync_all()?;
        }
        Ok(())
    }

    /// Opens a backup's rows where they lie, through links that it makes in the empty `folder`.
    pub fn open_to_read(&self, manifest: &BackupManifest, folder: &Path) -> io::Result<Database> {
        for file in &manifest.files {
            std::os::unix::fs::symlink(std::path::absolute(self.file_path(file))?, place_in(folder, file)?)?;
        }
        Database::open_to_read(folder)
    }

    /// The hashes of the files that are here and sound. Each is read, or a new backup would inherit an old one's damage.
    pub fn held(&self) -> Result<Vec<Bytes>, BackupError> {
        let entries = fs::read_dir(self.path.join(FILES)).map_err(|cause| failed(&self.path, cause))?;
        let files = entries.flatten().filter_map(|entry| describe_file(&entry.path()).ok());
        Ok(files.filter(|file| file.name == hex::encode(&file.sha256)).map(|file| file.sha256).collect())
    }

    pub fn new_draft(&self) -> Result<File, BackupError> {
        File::create(self.draft_path()).map_err(|cause| self.failed(cause))
    }

    pub fn failed(&self, cause: io::Error) -> BackupError {
        failed(&self.path, cause)
    }

    pub fn keep_draft(&self, draft: File, file: &BackupFile) -> Result<(), BackupError> {
        let path = self.draft_path();
        check_file(&path, file, |_| Ok(()))?;
        draft.sync_all().and_then(|()| fs::rename(path, self.file_path(file))).map_err(|cause| self.failed(cause))
    }

    pub fn add(&self, name: &str, manifest: &BackupManifest) -> Result<(), BackupError> {
        let earlier = self.names()?.into_iter().flat_map(|name| self.manifest(&name));
        let times = earlier.filter(|it| it.cluster_id == manifest.cluster_id).map(|it| first_taken_at(&it));
        let body = BackupManifest { first_taken_at: times.min().unwrap_or(0), ..manifest.clone() }.encode_to_vec();
        let mut draft = self.new_draft()?;
        let mut write = || {
            draft.write_all(&[MAGIC, &body, &crc32fast::hash(&body).to_be_bytes()].concat())?;
            draft.sync_all()?;
            sync_folder(&self.path.join(FILES))?;
            fs::rename(self.draft_path(), self.manifest_path(name))?;
            sync_folder(&self.path)
        };
        write().map_err(|cause| self.failed(cause))
    }

    /// Removes the backups that `keep` does not cover, and the files that none needs. Another provider's always stay.
    pub fn prune(&self, keep: KeepPolicy, latest: &str) -> Result<OtherBackups, BackupError> {
        let mut names = self.names()?;
        let newest = self.manifest(latest)?;
        let keeps_others =
            Duration::from_millis(newest.taken_at.saturating_sub(first_taken_at(&newest))) < keep.others_for;
        let mut others = OtherBackups::default();
        // Whatever the clock has named the others.
        names.sort_by_key(|name| name == latest);
        let mut old = Vec::new();
        let mut kept = 0;
        let mut needed = HashSet::new();
        for name in names.iter().rev() {
            // Its files cannot be told from the rest, so none is removed while it stays.
            let manifest = self
                .manifest(name)
                .map_err(|cause| BackupError::NotPruned { latest: latest.into(), cause: cause.into() })?;
            let is_ours =
                manifest.cluster_id == newest.cluster_id || newest.predecessors.contains(&manifest.cluster_id);
            kept += usize::from(is_ours);
            let is_earlier_cluster =
                !is_ours && manifest.provider == newest.provider && manifest.taken_at < first_taken_at(&newest);
            if is_earlier_cluster {
                if keeps_others { &mut others.kept } else { &mut others.removed }.push(name.clone());
            }
            if (is_ours && kept > keep.count) || (is_earlier_cluster && !keeps_others) {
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
        remove().map(|()| others).map_err(|cause| self.failed(cause))
    }
}
