//! This member's replica of the rows: Raft's state machine.
//!
//! A snapshot is a RocksDB checkpoint, made when it is asked for and removed when it has been used. Installing one
//! opens it as the next generation of the database; scans that are under way finish on the old one.

mod apply;
mod database;
pub mod key;
mod scan;
#[cfg(test)]
mod tests;
pub mod upkeep;

use std::{
    fs, io,
    path::{Path, PathBuf},
    sync::Arc,
};

use futures::{Stream, TryStreamExt};
use openraft::{
    EntryPayload, RaftSnapshotBuilder,
    storage::{EntryResponder, RaftStateMachine},
    type_config::alias::SnapshotOf,
};
use parking_lot::RwLock;
use pombal_proto::archive::Progress;
use tokio::sync::watch;

pub use self::{
    database::{Catalog, Database, base_options, decode},
    key::Position,
    scan::{Filter, Query, Row, Scan, Selection, Summary, find, summarize},
};
use crate::{
    Id,
    error::blocking,
    folder::sync_folder,
    limits::ENTRIES_BYTES,
    raft::{self, Command, LogId, SnapshotMeta, StoredMembership, Types},
};

const GENERATION_PREFIX: &str = "rows-";
const ENTRIES_PER_WRITE_MAX: usize = 1024;

pub type Snapshot = SnapshotOf<Types, Checkpoint>;

pub struct Rows {
    folder: PathBuf,
    current: RwLock<(u64, Arc<Database>)>,
    applied: watch::Sender<Applied>,
}

/// What readers may rely on having been applied.
#[derive(Clone, Copy, Default)]
pub struct Applied {
    pub index: u64,
    pub is_open: bool,
}

impl From<&Progress> for Applied {
    fn from(progress: &Progress) -> Applied {
        Applied { index: progress.applied.map_or(0, |id| id.index), is_open: progress.active_format != 0 }
    }
}

/// A folder under `scratch/`, removed on drop.
pub struct Checkpoint {
    pub path: PathBuf,
}

impl Checkpoint {
    pub fn into_snapshot(self) -> io::Result<Snapshot> {
        Ok(Snapshot { meta: raft::snapshot_meta(&Database::progress_at(&self.path)?)?, snapshot: self })
    }
}

impl Drop for Checkpoint {
    fn drop(&mut self) {
        let path = std::mem::take(&mut self.path);
        // Whatever is left goes at the next start.
        let remove = move || drop(fs::remove_dir_all(path));
        match tokio::runtime::Handle::try_current() {
            Ok(runtime) => drop(runtime.spawn_blocking(remove)),
            Err(_) => remove(),
        }
    }
}

impl Rows {
    /// The generations in `folder`, oldest first.
    pub fn generations(folder: &Path) -> io::Result<Vec<u64>> {
        let mut found = Vec::new();
        for entry in fs::read_dir(folder)? {
            let name = entry?.file_name();
            found.extend(name.to_str().and_then(|name| name.strip_prefix(GENERATION_PREFIX)?.parse::<u64>().ok()));
        }
        found.sort_unstable();
        Ok(found)
    }

    pub fn open(folder: &Path) -> io::Result<Rows> {
        let mut generations = Rows::generations(folder)?;
        let newest = generations.pop().unwrap_or(1);
        let database = Database::open(&generation_path(folder, newest))?;
        for old in generations {
            fs::remove_dir_all(generation_path(folder, old))?;
        }
        let scratch = folder.join("scratch");
        if scratch.exists() {
            fs::remove_dir_all(&scratch)?;
        }
        fs::create_dir(scratch)?;
        sync_folder(folder)?;
        let applied = watch::Sender::new(Applied::from(&database.catalog.read().progress));
        Ok(Rows { folder: folder.to_owned(), current: RwLock::new((newest, Arc::new(database))), applied })
    }

    pub fn database(&self) -> Arc<Database> {
        self.current.read().1.clone()
    }

    pub fn applied(&self) -> watch::Receiver<Applied> {
        self.applied.subscribe()
    }

    /// A place for a checkpoint. The folder itself is not made.
    pub fn new_checkpoint(&self) -> Checkpoint {
        Checkpoint { path: self.folder.join("scratch").join(Id::random().to_string()) }
    }

    /// Flushes first, which is what allows the log to be purged up to the snapshot.
    fn snapshot(&self) -> io::Result<Snapshot> {
        let (database, checkpoint) = (self.database(), self.new_checkpoint());
        database.flush()?;
        rocksdb::checkpoint::Checkpoint::new(&database.db)
            .and_then(|maker| maker.create_checkpoint(&checkpoint.path))
            .map_err(io::Error::other)?;
        checkpoint.into_snapshot()
    }

    /// The rename is the one step that counts: a crash before it leaves the old rows, and after it the new.
    fn install(&self, checkpoint: &Checkpoint) -> io::Result<()> {
        let generation = self.current.read().0 + 1;
        let path = generation_path(&self.folder, generation);
        sync_folder(&checkpoint.path)?;
        fs::rename(&checkpoint.path, &path)?;
        sync_folder(&self.folder)?;
        let database = Arc::new(Database::open(&path)?);
        let (_, old) = std::mem::replace(&mut *self.current.write(), (generation, database));
        old.retire();
        self.announce();
        Ok(())
    }

    fn announce(&self) {
        self.applied.send_replace(Applied::from(&self.database().catalog.read().progress));
    }
}

fn generation_path(folder: &Path, generation: u64) -> PathBuf {
    folder.join(format!("{GENERATION_PREFIX}{generation}"))
}

#[derive(Clone)]
pub struct StateMachine(pub Arc<Rows>);

impl StateMachine {
    async fn write(&self, batch: Vec<EntryResponder<Types>>) -> io::Result<()> {
        let (entries, responders): (Vec<_>, Vec<_>) = batch.into_iter().unzip();
        let database = self.0.database();
        let outcomes = blocking(move || apply::apply(&database, entries)).await?;
        self.0.announce();
        for (responder, outcome) in responders.into_iter().zip(outcomes) {
            if let Some(responder) = responder {
                responder.send(outcome);
            }
        }
        Ok(())
    }
}

impl RaftStateMachine<Types> for StateMachine {
    type SnapshotData = Checkpoint;
    type SnapshotBuilder = StateMachine;

    async fn applied_state(&mut self) -> io::Result<(Option<LogId>, StoredMembership)> {
        let meta = raft::snapshot_meta(&self.0.database().catalog.read().progress)?;
        Ok((meta.last_log_id, meta.last_membership))
    }

    async fn apply<S>(&mut self, mut entries: S) -> io::Result<()>
    where
        S: Stream<Item = io::Result<EntryResponder<Types>>> + Unpin + Send,
    {
        let (mut batch, mut bytes) = (Vec::new(), 0);
        while let Some(item) = entries.try_next().await? {
            if let EntryPayload::Normal(Command(kind)) = &item.0.payload {
                bytes += kind.encoded_len();
            }
            batch.push(item);
            if bytes >= ENTRIES_BYTES || batch.len() >= ENTRIES_PER_WRITE_MAX {
                self.write(std::mem::take(&mut batch)).await?;
                bytes = 0;
            }
        }
        if batch.is_empty() { Ok(()) } else { self.write(batch).await }
    }

    async fn get_snapshot_builder(&mut self) -> StateMachine {
        self.clone()
    }

    async fn install_snapshot(&mut self, _: &SnapshotMeta, checkpoint: Checkpoint) -> io::Result<()> {
        let rows = self.0.clone();
        blocking(move || rows.install(&checkpoint)).await
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<Snapshot>> {
        match self.applied_state().await? {
            (None, _) => Ok(None),
            (Some(_), _) => self.build_snapshot().await.map(Some),
        }
    }
}

impl RaftSnapshotBuilder<Types> for StateMachine {
    type SnapshotData = Checkpoint;

    async fn build_snapshot(&mut self) -> io::Result<Snapshot> {
        let rows = self.0.clone();
        blocking(move || rows.snapshot()).await
    }
}
