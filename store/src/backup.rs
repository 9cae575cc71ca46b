//! Backups: checkpoints of the rows with their payload files, which share the files that they have in common.
//!
//! [`crate::backup_storage`] has their layout. A manifest is "pombal-backup\n", a `BackupManifest`, and the CRC-32 of that.
//! It is written last, so a backup that is interrupted leaves the earlier ones as they were. Everything here blocks.

use std::{
    collections::{HashMap, HashSet},
    fs::{self, File},
    io::{self, Read, Write},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use pombal_proto::archive::{BackupFile, BackupManifest, FORMAT};
use prost::Message;
use ring::digest::{Context, SHA256};

use crate::{
    backup_storage::Storage,
    bucket::{Bucket, BucketError},
    checkpoint::Checkpoint,
    database::Database,
    files::place_in,
    payload_files::{cold_file_object, is_payload_file},
};

/// Part of the format.
const BLOCK_BYTES: u64 = 1 << 20;
const MAGIC: &[u8] = b"pombal-backup\n";

#[derive(Debug, thiserror::Error)]
pub enum BackupError {
    #[error("cannot use {path:?}: {cause}")]
    Unusable { path: PathBuf, cause: io::Error },
    #[error(transparent)]
    Bucket(#[from] BucketError),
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

/// A folder of backups, on a disk or in a bucket.
pub struct BackupDir(Storage);

/// What a new backup need not copy.
#[derive(Default)]
pub struct Held {
    pub hashes: Vec<Bytes>,
    /// By name.
    pub payload_files: HashMap<String, BackupFile>,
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
pub fn read_block(file: &mut impl Read) -> io::Result<Vec<u8>> {
    let mut block = Vec::with_capacity(BLOCK_BYTES as usize);
    file.take(BLOCK_BYTES).read_to_end(&mut block)?;
    Ok(block)
}

/// Reads the file through, and hands each block to `copy`.
fn describe_while(mut file: impl Read, mut copy: impl FnMut(&[u8]) -> io::Result<()>) -> io::Result<BackupFile> {
    let mut hash = Context::new(&SHA256);
    let mut found = BackupFile::default();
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
    let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
    Ok(BackupFile { name, ..describe_while(File::open(path)?, |_| Ok(()))? })
}

/// Fails, with the place, unless the file is as `expected` says.
fn compare(path: &Path, found: &BackupFile, expected: &BackupFile) -> Result<(), BackupError> {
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

fn first_taken_at(manifest: &BackupManifest) -> u64 {
    if manifest.first_taken_at == 0 { manifest.taken_at } else { manifest.first_taken_at }
}

fn failed(path: &Path, cause: io::Error) -> BackupError {
    match BucketError::of(&cause) {
        Some(error) => error.clone().into(),
        None => BackupError::Unusable { path: path.into(), cause },
    }
}

impl BackupDir {
    /// For writing. The folder must be new, empty, or one of backups.
    pub fn create(path: &Path) -> Result<BackupDir, BackupError> {
        Storage::create_folder(path).map(BackupDir).map_err(|cause| failed(path, cause))
    }

    /// For reading, which changes nothing in the folder.
    pub fn open(path: &Path) -> Result<BackupDir, BackupError> {
        Storage::open_folder(path).map(BackupDir).ok_or_else(|| BackupError::BeingWritten(path.into()))?.unless_empty()
    }

    /// For either. Its calls must then be made on a thread that may wait for the current runtime.
    pub fn in_bucket(bucket: Arc<Bucket>) -> Result<BackupDir, BackupError> {
        let url = bucket.url.to_string();
        Storage::open_bucket(bucket).map(BackupDir).map_err(|cause| failed(url.as_ref(), cause))
    }

    pub fn unless_empty(self) -> Result<BackupDir, BackupError> {
        if self.names()?.is_empty() { Err(BackupError::Empty(self.0.root())) } else { Ok(self) }
    }

    /// Oldest first.
    pub fn names(&self) -> Result<Vec<String>, BackupError> {
        let mut names = self.0.manifest_names().map_err(|cause| self.failed(cause))?;
        names.sort();
        Ok(names)
    }

    /// Reads a file through, hands each block to `copy`, and fails, with the place, unless it is as described.
    fn check_file(&self, file: &BackupFile, copy: impl FnMut(&[u8]) -> io::Result<()>) -> Result<(), BackupError> {
        let path = self.0.file_path(&file.sha256);
        let found = self.0.open_file(file).and_then(|reader| describe_while(reader, copy));
        compare(&path, &found.map_err(|cause| failed(&path, cause))?, file)
    }

    /// Nothing checks what it gives.
    pub fn open_file(&self, file: &BackupFile) -> io::Result<Box<dyn Read + Send>> {
        self.0.open_file(file)
    }

    pub fn manifest(&self, name: &str) -> Result<BackupManifest, BackupError> {
        let path = self.0.manifest_path(name);
        let bytes = self.0.read_manifest(name).map_err(|cause| failed(&path, cause))?;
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
                self.check_file(file, |_| Ok(()))?;
                checked.insert(file.sha256.clone());
            }
        }
        Ok(manifest)
    }

    fn copy_file(&self, file: &BackupFile, folder: &Path) -> io::Result<()> {
        let mut copy = File::create_new(place_in(folder, &file.name)?)?;
        self.check_file(file, |block| copy.write_all(block)).map_err(io::Error::other)?;
        copy.sync_all()
    }

    /// Copies a backup's files into an empty checkpoint, and checks them again on the way. Those of cold payloads are left
    /// out, since they may not fit the disk.
    pub fn copy_to(&self, manifest: &BackupManifest, checkpoint: &Checkpoint) -> io::Result<()> {
        fs::create_dir(&checkpoint.path)?;
        let mut files = manifest.files.iter().filter(|file| cold_file_object(&file.name).is_none());
        files.try_for_each(|file| self.copy_file(file, &checkpoint.path))
    }

    /// Opens a backup's rows, without their large payloads, through links or copies that it makes in the empty `folder`.
    pub fn open_to_read(&self, manifest: &BackupManifest, folder: &Path) -> io::Result<Database> {
        for file in manifest.files.iter().filter(|file| !is_payload_file(&file.name)) {
            match self.0 {
                Storage::Folder { .. } => {
                    let original = std::path::absolute(self.0.file_path(&file.sha256))?;
                    std::os::unix::fs::symlink(original, place_in(folder, &file.name)?)?;
                }
                Storage::Bucket { .. } => self.copy_file(file, folder)?,
            }
        }
        Database::open_to_read(folder)
    }

    /// On a disk each file is read, or a new backup would inherit an old one's damage. In a bucket, where that is billed, a
    /// file counts if it is listed and a finished backup names it.
    pub fn held(&self) -> Result<Held, BackupError> {
        let manifests = self.names()?.into_iter().flat_map(|name| self.manifest(&name));
        let named: Vec<_> = manifests.flat_map(|manifest| manifest.files).collect();
        let finished: HashSet<_> = named.iter().map(|file| file.sha256.clone()).collect();
        let names = self.0.file_names().map_err(|cause| self.failed(cause))?;
        let is_sound = |hash: &Bytes| match self.0 {
            Storage::Folder { .. } => describe_file(&self.0.file_path(hash)).is_ok_and(|file| file.sha256 == hash),
            Storage::Bucket { .. } => finished.contains(hash),
        };
        let mut hashes: HashSet<_> = names.iter().filter_map(|name| Storage::hash_in(name)).filter(is_sound).collect();
        let payload_files =
            named.into_iter().filter(|file| is_payload_file(&file.name) && hashes.contains(&file.sha256));
        let payload_files: HashMap<_, _> = payload_files.map(|file| (file.name.clone(), file)).collect();
        payload_files.values().for_each(|file| _ = hashes.remove(&file.sha256));
        Ok(Held { hashes: hashes.into_iter().collect(), payload_files })
    }

    pub fn new_draft(&self) -> Result<File, BackupError> {
        File::create(self.0.draft_path()).map_err(|cause| self.failed(cause))
    }

    pub fn failed(&self, cause: io::Error) -> BackupError {
        failed(&self.0.root(), cause)
    }

    /// Reads the draft back, and returns its description. `expected` is the sender's, if it has given one.
    pub fn keep_draft(&self, draft: File, expected: Option<&BackupFile>) -> Result<BackupFile, BackupError> {
        let path = self.0.draft_path();
        let found = describe_file(&path).map_err(|cause| failed(&path, cause))?;
        expected.map(|expected| compare(&path, &found, expected)).transpose()?;
        self.0.keep_draft(draft, &found.sha256).map(|()| found).map_err(|cause| self.failed(cause))
    }

    pub fn add(&self, name: &str, manifest: &BackupManifest) -> Result<(), BackupError> {
        let earlier = self.names()?.into_iter().flat_map(|name| self.manifest(&name));
        let times = earlier.filter(|it| it.cluster_id == manifest.cluster_id).map(|it| first_taken_at(&it));
        let body = BackupManifest { first_taken_at: times.min().unwrap_or(0), ..manifest.clone() }.encode_to_vec();
        let framed = [MAGIC, &body, &crc32fast::hash(&body).to_be_bytes()].concat();
        self.0.write_manifest(name, &framed).map_err(|cause| self.failed(cause))
    }

    /// Removes the backups that `keep` does not cover, and the files that none needs. Another provider's always stay.
    pub fn prune(&self, keep: KeepPolicy, latest: &str) -> Result<OtherBackups, BackupError> {
        let mut names = self.names()?;
        let newest = self.manifest(latest)?;
        let keeps_others =
            Duration::from_millis(newest.taken_at.saturating_sub(first_taken_at(&newest))) < keep.others_for;
        let mut others = OtherBackups::default();
        // `latest` counts as the newest, even if a wrong clock gave another a later name.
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
                needed.extend(manifest.files.iter().map(|file| file.sha256.clone()));
            }
        }
        let remove = || {
            let mut files = self.0.file_names()?;
            files.retain(|name| Storage::hash_in(name).is_none_or(|hash| !needed.contains(&hash)));
            self.0.remove(&old, files)
        };
        remove().map(|()| others).map_err(|cause| self.failed(cause))
    }
}
