//! Makes a new cluster of one member from a backup, with every later erasure and block that can be found.

use std::{
    collections::{BTreeSet, HashSet},
    fs::{self, File},
    io,
    path::{Path, PathBuf},
    sync::Arc,
};

use pombal_proto::{
    Address,
    archive::{BackupManifest, Block, Command, LogEntry, Outcome, TombstoneRecord, command::Kind, log_entry::Payload},
    memory::Memory,
};
use pombal_store::{
    BackupDir, BackupError, Headroom, Store,
    files::{blocking, sync_folder},
    limits::PAGE_ROWS_MAX,
};

use crate::{
    erasure_sources::{ErasureSource, Known},
    error::{FaultLatch, OperatorError},
    folder::{RESTORING, is_unused, read_identity},
    id::Id,
    recovery::found_cluster,
    storage::Storage,
    tombstones,
};

/// A restore that has been checked, and has written nothing yet.
pub struct Restore {
    pub manifest: BackupManifest,
    /// It can know of no erasure or block after this time, in milliseconds since the epoch.
    pub known_until: u64,
    /// Each source that could not be read to its end, and why. What could be read of it is applied.
    pub damaged: Vec<String>,
    backups: BackupDir,
    /// With whether each could be read to its end.
    sources: Vec<(ErasureSource, bool)>,
    predecessors: Vec<u64>,
    data_dir: PathBuf,
    provider: Address,
}

pub struct Restored {
    pub cluster_id: Id,
    /// The backup's rows that have been erased since.
    pub erased_rows: u64,
    /// The streams and owners that have been blocked since.
    pub blocked: BTreeSet<String>,
}

impl Restore {
    /// Reads the whole backup, and the erasures in the folder's other backups and in `paths`. This blocks.
    pub fn prepare(
        backups: BackupDir,
        name: &str,
        paths: &[PathBuf],
        data_dir: &Path,
        provider: Address,
    ) -> Result<Restore, OperatorError> {
        if data_dir.exists() && !is_unused(data_dir).map_err(|cause| unusable(data_dir, cause))? {
            return Err(OperatorError::Refused(format!(
                "the data folder {data_dir:?} is not empty; move it away and name it with --erasures, or set another data_dir"
            )));
        }
        let manifest = backups.check(name, &mut HashSet::new())?;
        if manifest.provider != provider.0[..] {
            let theirs = hex::encode(&manifest.provider);
            return Err(OperatorError::Refused(format!(
                "the backup is provider 0x{theirs}'s, but the key is {provider}'s; correct provider.key_file"
            )));
        }
        // The other backups are opened through links there. Without it, each would be passed over as damaged.
        tempfile::tempdir().map_err(|cause| {
            OperatorError::Refused(format!("cannot make a temporary folder: {cause}; check TMPDIR"))
        })?;
        let mut restore = Restore {
            known_until: manifest.taken_at,
            predecessors: vec![manifest.cluster_id],
            manifest,
            damaged: Vec::new(),
            backups,
            sources: Vec::new(),
            data_dir: data_dir.to_owned(),
            provider,
        };
        for other in restore.backups.names()?.into_iter().filter(|other| other != name) {
            match restore.backups.manifest(&other) {
                Ok(manifest) if restore.may_know_more(&manifest) => {
                    restore.predecessors.push(manifest.cluster_id);
                    restore.add(ErasureSource::Backup(other, manifest))?;
                }
                Ok(_) => {}
                Err(cause) => restore.damaged.push(cause.to_string()),
            }
        }
        for path in paths {
            restore.add(ErasureSource::Path(path.clone()))?;
            // So that the other members of that folder's cluster merge into the new one.
            restore
                .predecessors
                .extend(read_identity(path, provider).ok().flatten().map(|it| it.cluster_id).filter(|&id| id != 0));
        }
        Ok(restore)
    }

    /// An earlier backup of the same history would only bring back blocks that had been lifted.
    fn may_know_more(&self, other: &BackupManifest) -> bool {
        let is_earlier = match other.cluster_id == self.manifest.cluster_id {
            true => other.log_index <= self.manifest.log_index && other.taken_at <= self.manifest.taken_at,
            false => self.manifest.predecessors.contains(&other.cluster_id) && other.taken_at <= self.manifest.taken_at,
        };
        other.provider == self.manifest.provider && !is_earlier
    }

    /// Damage is often the very reason for a restore. But a path that gives nothing at all is more likely a mistake.
    fn add(&mut self, source: ErasureSource) -> Result<(), OperatorError> {
        let mut is_telling = matches!(source, ErasureSource::Backup(..));
        // A cluster that was founded empty knows nothing of what was erased before it.
        let is_unrelated = matches!(&source, ErasureSource::Backup(_, other)
            if other.cluster_id != self.manifest.cluster_id && !other.predecessors.contains(&self.manifest.cluster_id));
        let outcome = source.read(&self.backups, self.provider, &mut |known| {
            is_telling = true;
            if let (Known::Until(time), false) = (known, is_unrelated) {
                self.known_until = self.known_until.max(time);
            }
            Ok(())
        });
        if let Err(cause) = &outcome {
            let problem = format!("cannot read the erasures in {}: {cause}", source.describe());
            if !is_telling {
                return Err(OperatorError::Refused(format!(
                    "{problem}; name an export or a data folder, or leave it out"
                )));
            }
            self.damaged.push(problem);
        }
        self.sources.push((source, outcome.is_ok()));
        Ok(())
    }

    /// `address` is the member's `cluster.advertise`, or empty for a single member. Nothing is ever written over.
    pub async fn run(self, address: String) -> Result<Restored, OperatorError> {
        let (data_dir, predecessors) = (self.data_dir.clone(), self.predecessors.clone());
        let latch = FaultLatch::new(&data_dir);
        let storage = Storage::open(&data_dir, self.provider, Memory::MIN, Headroom::default(), &latch).await?;
        let marker = data_dir.join(RESTORING);
        let store = storage.store.clone();
        let work = async {
            File::create(&marker).and_then(|_| sync_folder(&data_dir))?;
            let Eraser { erased_rows, blocked, .. } = blocking(move || self.fill(store)).await?;
            let founded = found_cluster(storage, address, predecessors).await?;
            let cluster_id = founded.ok_or_else(|| io::Error::other("the backup is empty"))?;
            fs::remove_file(&marker).and_then(|()| sync_folder(&data_dir))?;
            Ok(Restored { cluster_id, erased_rows, blocked })
        };
        Ok(work.await.map_err(|cause| unusable(&data_dir, cause))?)
    }

    fn fill(&self, store: Arc<Store>) -> io::Result<Eraser> {
        let checkpoint = store.empty_checkpoint();
        self.backups.copy_to(&self.manifest, &checkpoint)?;
        store.install(&checkpoint)?;
        let mut eraser = Eraser { store, waiting: Vec::new(), erased_rows: 0, blocked: BTreeSet::new() };
        for (source, was_whole) in &self.sources {
            let mut written = Ok(());
            let read = source.read(&self.backups, self.provider, &mut |known| {
                written = std::mem::replace(&mut written, Ok(())).and_then(|()| eraser.take(known));
                Ok(())
            });
            written?;
            if *was_whole {
                read?;
            }
        }
        eraser.erase_waiting()?;
        Ok(eraser)
    }
}

fn unusable(data_dir: &Path, cause: io::Error) -> BackupError {
    BackupError::Unusable { path: data_dir.to_owned(), cause }
}

/// Applies erasures and blocks to rows that are in no cluster yet.
struct Eraser {
    store: Arc<Store>,
    waiting: Vec<TombstoneRecord>,
    erased_rows: u64,
    blocked: BTreeSet<String>,
}

impl Eraser {
    fn take(&mut self, known: Known) -> io::Result<()> {
        match known {
            Known::Tombstone(tombstone) => self.waiting.push(tombstone),
            Known::Blocked(subject) if !self.store.with_catalog(|catalog| catalog.blocked().contains(&subject)) => {
                self.blocked.insert(subject.clone());
                self.apply(Kind::Block(Block { subject, is_blocked: true }))?;
            }
            Known::Blocked(_) | Known::Until(_) => {}
        }
        if self.waiting.len() < PAGE_ROWS_MAX { Ok(()) } else { self.erase_waiting() }
    }

    fn erase_waiting(&mut self) -> io::Result<()> {
        let mut next = Some(tombstones::erase(std::mem::take(&mut self.waiting)));
        while let Some(erase) = next {
            let outcome = self.apply(Kind::Erase(erase.clone()))?;
            self.erased_rows += outcome.removed_rows;
            next = tombstones::remainder(erase, outcome);
        }
        Ok(())
    }

    /// As part of the backup's last entry, since there is no log yet.
    fn apply(&self, kind: Kind) -> io::Result<Outcome> {
        let id = self.store.progress(|progress| progress.applied);
        let payload = Some(Payload::Command(Command { kind: Some(kind) }));
        Ok(self.store.apply(vec![LogEntry { id, payload, ..LogEntry::default() }])?.remove(0))
    }
}
