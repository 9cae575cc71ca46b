//! Where backups lie: in a folder, or encrypted in a bucket. Everything here blocks.
//!
//! ```text
//! <time>.backup    a manifest
//! files/<sha256>   a file of one or more checkpoints; in a bucket, its parts
//! files/draft      in a folder, the file or manifest that is being written
//! lock             in a folder, held while it is used
//! ```

use std::{
    fs::{self, File},
    io::{self, Read, Write},
    path::{Path, PathBuf},
    sync::Arc,
};

use bytes::{Buf, Bytes};
use futures::TryStreamExt;
use pombal_proto::archive::BackupFile;
use tempfile::TempDir;
use tokio::runtime::Handle;

use crate::{
    bucket::{Bucket, PartsReader, file_of_part},
    files::sync_folder,
};

const SUFFIX: &str = ".backup";
const FILES: &str = "files";
const DRAFT: &str = "draft";
const LOCK: &str = "lock";
const OTHER_FILES: &str = "it holds other files; name a new or empty folder";

pub enum Storage {
    Folder {
        path: PathBuf,
        _lock: Option<File>,
    },
    /// It is used from threads that may wait for this runtime.
    Bucket {
        bucket: Arc<Bucket>,
        runtime: Handle,
        drafts: TempDir,
    },
}

fn is_hash(name: &str) -> bool {
    hex::decode(name).is_ok_and(|hash| hash.len() == 32)
}

fn file_name(sha256: &[u8]) -> String {
    format!("{FILES}/{}", hex::encode(sha256))
}

fn names_in(folder: &Path) -> io::Result<Vec<String>> {
    fs::read_dir(folder)?.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
}

impl Storage {
    /// For writing. The folder must be new, empty, or one of backups.
    pub fn create_folder(path: &Path) -> io::Result<Storage> {
        fs::create_dir_all(path)?;
        let is_ours = |name: &String| [FILES, LOCK, "lost+found"].contains(&name.as_str()) || name.ends_with(SUFFIX);
        let files = names_in(&path.join(FILES)).unwrap_or_default();
        if !names_in(path)?.iter().all(is_ours) || !files.iter().all(|name| name == DRAFT || is_hash(name)) {
            return Err(io::Error::other(OTHER_FILES));
        }
        // Private history is in there.
        let mut builder = fs::DirBuilder::new();
        std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o750).recursive(true).create(path.join(FILES))?;
        let lock = File::create(path.join(LOCK))?;
        lock.try_lock().map_err(|_| io::Error::other("another command is using it"))?;
        Ok(Storage::Folder { path: path.to_owned(), _lock: Some(lock) })
    }

    /// For reading. `None` while a backup is being written there.
    pub fn open_folder(path: &Path) -> Option<Storage> {
        let lock = File::open(path.join(LOCK)).ok();
        let is_busy = lock.as_ref().is_some_and(|it| matches!(it.try_lock_shared(), Err(fs::TryLockError::WouldBlock)));
        (!is_busy).then(|| Storage::Folder { path: path.to_owned(), _lock: lock })
    }

    /// The prefix must be empty, or one of backups.
    pub fn open_bucket(bucket: Arc<Bucket>) -> io::Result<Storage> {
        let runtime = Handle::current();
        let is_foreign = |name: &String| {
            let is_part =
                file_of_part(name).strip_prefix(FILES).and_then(|it| it.strip_prefix('/')).is_some_and(is_hash);
            std::future::ready(!is_part && !name.ends_with(SUFFIX))
        };
        if runtime.block_on(bucket.list("").try_filter(is_foreign).try_next())?.is_some() {
            return Err(io::Error::other("it holds other files; name a new or empty prefix"));
        }
        Ok(Storage::Bucket { bucket, runtime, drafts: tempfile::tempdir()? })
    }

    /// For messages. It can be opened only if this is a folder.
    pub fn root(&self) -> PathBuf {
        match self {
            Storage::Folder { path, .. } => path.clone(),
            Storage::Bucket { bucket, .. } => bucket.url.to_string().into(),
        }
    }

    pub fn manifest_path(&self, name: &str) -> PathBuf {
        self.root().join(format!("{name}{SUFFIX}"))
    }

    pub fn file_path(&self, sha256: &[u8]) -> PathBuf {
        self.root().join(file_name(sha256))
    }

    pub fn draft_path(&self) -> PathBuf {
        match self {
            Storage::Folder { path, .. } => path.join(FILES).join(DRAFT),
            Storage::Bucket { drafts, .. } => drafts.path().join(DRAFT),
        }
    }

    pub fn manifest_names(&self) -> io::Result<Vec<String>> {
        let names = match self {
            Storage::Folder { path, .. } => names_in(path)?,
            Storage::Bucket { bucket, runtime, .. } => {
                let manifests = bucket.list("").try_filter(|name| std::future::ready(name.ends_with(SUFFIX)));
                runtime.block_on(manifests.try_collect())?
            }
        };
        Ok(names.iter().filter_map(|name| name.strip_suffix(SUFFIX)).map(str::to_owned).collect())
    }

    pub fn read_manifest(&self, name: &str) -> io::Result<Vec<u8>> {
        match self {
            Storage::Folder { .. } => fs::read(self.manifest_path(name)),
            Storage::Bucket { bucket, runtime, .. } => {
                Ok(runtime.block_on(bucket.get(&format!("{name}{SUFFIX}")))?.into())
            }
        }
    }

    /// Only after all of its files are durable.
    pub fn write_manifest(&self, name: &str, bytes: &[u8]) -> io::Result<()> {
        match self {
            Storage::Folder { path, .. } => {
                let mut draft = File::create(self.draft_path())?;
                draft.write_all(bytes)?;
                draft.sync_all()?;
                sync_folder(&path.join(FILES))?;
                fs::rename(self.draft_path(), self.manifest_path(name))?;
                sync_folder(path)
            }
            Storage::Bucket { bucket, runtime, .. } => {
                Ok(runtime.block_on(bucket.put(&format!("{name}{SUFFIX}"), bytes))?)
            }
        }
    }

    pub fn open_file(&self, file: &BackupFile) -> io::Result<Box<dyn Read + Send>> {
        Ok(match self {
            Storage::Folder { .. } => Box::new(File::open(self.file_path(&file.sha256))?),
            Storage::Bucket { bucket, runtime, .. } => {
                let parts = PartsReader::new(bucket.clone(), file_name(&file.sha256), file.bytes);
                Box::new(BucketFile { parts, runtime: runtime.clone(), part: Bytes::new() })
            }
        })
    }

    pub fn keep_draft(&self, draft: File, sha256: &[u8]) -> io::Result<()> {
        match self {
            Storage::Folder { .. } => {
                draft.sync_all().and_then(|()| fs::rename(self.draft_path(), self.file_path(sha256)))
            }
            Storage::Bucket { bucket, runtime, .. } => {
                runtime.block_on(bucket.put_file(&file_name(sha256), &self.draft_path())).map(drop)
            }
        }
    }

    /// The names of the files, or of their parts, from the root.
    pub fn file_names(&self) -> io::Result<Vec<String>> {
        match self {
            Storage::Folder { path, .. } => {
                Ok(names_in(&path.join(FILES))?.iter().map(|name| format!("{FILES}/{name}")).collect())
            }
            Storage::Bucket { bucket, runtime, .. } => Ok(runtime.block_on(bucket.list(FILES).try_collect())?),
        }
    }

    /// The hash of the file that one of those names belongs to.
    pub fn hash_in(name: &str) -> Option<Bytes> {
        hex::decode(file_of_part(name).strip_prefix(FILES)?.strip_prefix('/')?).ok().map(Bytes::from)
    }

    /// The manifests go first, so that none is left without its files.
    pub fn remove(&self, manifests: &[&String], files: Vec<String>) -> io::Result<()> {
        match self {
            Storage::Folder { path, .. } => {
                manifests.iter().try_for_each(|name| fs::remove_file(self.manifest_path(name)))?;
                sync_folder(path)?;
                files.iter().try_for_each(|name| fs::remove_file(path.join(name)))
            }
            Storage::Bucket { bucket, runtime, .. } => {
                runtime.block_on(bucket.delete(manifests.iter().map(|name| format!("{name}{SUFFIX}")).collect()))?;
                Ok(runtime.block_on(bucket.delete(files))?)
            }
        }
    }
}

struct BucketFile {
    parts: PartsReader,
    runtime: Handle,
    /// What is left of the last one.
    part: Bytes,
}

impl Read for BucketFile {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.part.is_empty() {
            self.part = self.runtime.block_on(self.parts.next())?.unwrap_or_default();
        }
        (&mut self.part).reader().read(buffer)
    }
}
