//! This member's replica of the rows: Raft's state machine.
//!
//! To openraft, building a snapshot is a flush, which is what lets it purge the log. A checkpoint is made only when a
//! member is there to receive it. Installing one opens it as the next generation of the database.

mod apply;
mod catalog;
mod checkpoint;
mod copies;
mod database;
mod dump;
pub mod key;
mod scan;
mod scrub;
#[cfg(test)]
mod tests;
mod unverified;
pub mod upkeep;
mod view;

use std::{
    fs, io,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use futures::{Stream, TryStreamExt};
use openraft::{
    EntryPayload, RaftSnapshotBuilder,
    storage::{EntryResponder, RaftStateMachine},
    type_config::alias::SnapshotOf,
};
use parking_lot::{Mutex, RwLock};
use pombal_proto::{
    archive::{Progress, command::Kind},
    memory::Memory,
};
use tokio::sync::watch;

pub use self::{
    apply::apply,
    catalog::{Catalog, UnverifiedCount},
    checkpoint::Checkpoint,
    database::{Database, base_options, decode},
    dump::Dump,
    key::Position,
    scan::{Filter, Query, Row, Scan, Selection, Summary, find, summarize},
    unverified::UnverifiedPage,
    view::Lease,
};
use crate::{
    error::{Alarm, blocking},
    folder::sync_folder,
    limits::ENTRIES_BYTES,
    raft::{self, Command, LogId, SnapshotMeta, StoredMembership, Types},
};

const GENERATION_PREFIX: &str = "rows-";
const ENTRIES_PER_WRITE_MAX: usize = 1024;

const UNCLAIMED_VIEW_LIFE: Duration = Duration::from_secs(60);
const SCRATCH: &str = "scratch";

pub type Snapshot = SnapshotOf<Types, Source>;

pub enum Source {
    /// These rows, as they will be when they are sent. That may be later than openraft believes, which does no harm:
    /// the receiver goes by what it gets, and passes over entries that it has applied already.
    Live(Arc<Rows>),
    Received(Checkpoint),
}

pub struct Rows {
    folder: PathBuf,
    memory: Memory,
    alarm: Alarm,
    current: RwLock<(u64, Arc<Database>)>,
    applied: watch::Sender<Applied>,
    /// The rows as of the last verify command, until they are asked for or too old.
    pub to_verify: Mutex<Option<Arc<Lease>>>,
}

/// What readers may rely on having been applied.
#[derive(Clone, Copy, Default)]
pub struct Applied {
    pub index: u64,
    /// The cluster's active format. Zero until it opens.
    pub format: u32,
    /// Changes whenever a stream's facts, or the search for assignments, may have.
    pub facts_version: u64,
    pub erased_at: u64,
}

impl From<&Catalog> for Applied {
    fn from(catalog: &Catalog) -> Applied {
        let Progress { active_format: format, erased_at, .. } = catalog.progress;
        Applied { index: catalog.log_index(), format, facts_version: catalog.facts_version, erased_at }
    }
}

impl Source {
    /// For damage that is found in it.
    pub(crate) fn alarm(&self) -> Alarm {
        match self {
            Source::Live(rows) => rows.alarm.clone(),
            Source::Received(_) => Alarm::default(),
        }
    }

    /// This blocks.
    pub fn into_checkpoint(self) -> io::Result<Checkpoint> {
        match self {
            Source::Live(rows) => rows.alarm.check(rows.new_checkpoint().fill(&rows.database())),
            Source::Received(checkpoint) => Ok(checkpoint),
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

    pub fn open(folder: &Path, memory: Memory, alarm: Alarm) -> io::Result<Rows> {
        let mut generations = Rows::generations(folder)?;
        let newest = generations.pop().unwrap_or(1);
        let database = Database::open(&generation_path(folder, newest), memory, alarm.clone())?;
        for old in generations {
            fs::remove_dir_all(generation_path(folder, old))?;
        }
        let scratch = folder.join(SCRATCH);
        if scratch.exists() {
            fs::remove_dir_all(&scratch)?;
        }
        fs::create_dir(scratch)?;
        sync_folder(folder)?;
        let applied = watch::Sender::new(Applied::from(&*database.catalog.read()));
        let current = RwLock::new((newest, Arc::new(database)));
        Ok(Rows { folder: folder.to_owned(), memory, alarm, current, applied, to_verify: Mutex::default() })
    }

    /// A view that nobody has come for would keep deleted rows on disk.
    pub fn forget_unclaimed_view(&self) {
        self.to_verify.lock().take_if(|lease| lease.opened_at.elapsed() > UNCLAIMED_VIEW_LIFE);
    }

    pub fn database(&self) -> Arc<Database> {
        self.current.read().1.clone()
    }

    /// Runs `work` off the async threads. Damage that it finds stops the member.
    pub async fn with_database<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Database) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let database = self.database();
        self.alarm.check(blocking(move || work(&database)).await)
    }

    pub fn progress<T>(&self, look: impl FnOnce(&Progress) -> T) -> T {
        look(&self.database().catalog.read().progress)
    }

    pub fn applied(&self) -> watch::Receiver<Applied> {
        self.applied.subscribe()
    }

    /// A place for a checkpoint. The folder itself is not made.
    pub fn new_checkpoint(&self) -> Checkpoint {
        Checkpoint::within(&self.folder.join(SCRATCH))
    }

    pub fn has_checkpoints(&self) -> io::Result<bool> {
        Ok(fs::read_dir(self.folder.join(SCRATCH))?.next().is_some())
    }

    /// The rename is the one step that counts: a crash before it leaves the old rows, and after it the new.
    pub fn install(&self, checkpoint: &Checkpoint) -> io::Result<()> {
        let generation = self.current.read().0 + 1;
        let path = generation_path(&self.folder, generation);
        sync_folder(&checkpoint.path)?;
        fs::rename(&checkpoint.path, &path)?;
        sync_folder(&self.folder)?;
        let database = Arc::new(Database::open(&path, self.memory, self.alarm.clone())?);
        let (_, old) = std::mem::replace(&mut *self.current.write(), (generation, database));
        old.retire();
        metrics::counter!("pombal_cluster_snapshots_received_total").increment(1);
        self.announce();
        Ok(())
    }

    fn announce(&self) {
        let applied = Applied::from(&*self.database().catalog.read());
        self.applied.send_replace(applied);
    }
}

fn generation_path(folder: &Path, generation: u64) -> PathBuf {
    folder.join(format!("{GENERATION_PREFIX}{generation}"))
}

#[derive(Clone)]
pub struct StateMachine(pub Arc<Rows>);

impl StateMachine {
    fn snapshot(&self) -> io::Result<Snapshot> {
        Ok(Snapshot { meta: self.0.progress(raft::snapshot_meta)?, snapshot: Source::Live(self.0.clone()) })
    }

    async fn write(&self, batch: Vec<EntryResponder<Types>>, is_verify: bool) -> io::Result<()> {
        let (entries, responders): (Vec<_>, Vec<_>) = batch.into_iter().unzip();
        let database = self.0.database();
        let outcomes = blocking(move || apply(&database, entries)).await?;
        if is_verify {
            *self.0.to_verify.lock() = Some(Lease::of(self.0.database()));
        }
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
    type SnapshotData = Source;
    type SnapshotBuilder = StateMachine;

    async fn applied_state(&mut self) -> io::Result<(Option<LogId>, StoredMembership)> {
        let meta = self.0.progress(raft::snapshot_meta)?;
        Ok((meta.last_log_id, meta.last_membership))
    }

    async fn apply<S>(&mut self, mut entries: S) -> io::Result<()>
    where
        S: Stream<Item = io::Result<EntryResponder<Types>>> + Unpin + Send,
    {
        let (mut batch, mut bytes) = (Vec::new(), 0);
        while let Some(item) = entries.try_next().await? {
            bytes += raft::weight(&item.0);
            let is_verify = matches!(item.0.payload, EntryPayload::Normal(Command(Kind::Verify(_))));
            batch.push(item);
            if is_verify || bytes >= ENTRIES_BYTES || batch.len() >= ENTRIES_PER_WRITE_MAX {
                self.write(std::mem::take(&mut batch), is_verify).await?;
                bytes = 0;
            }
        }
        if batch.is_empty() { Ok(()) } else { self.write(batch, false).await }
    }

    async fn get_snapshot_builder(&mut self) -> StateMachine {
        self.clone()
    }

    async fn install_snapshot(&mut self, _: &SnapshotMeta, source: Source) -> io::Result<()> {
        let rows = self.0.clone();
        blocking(move || rows.install(&source.into_checkpoint()?)).await
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<Snapshot>> {
        Ok(Some(self.snapshot()?).filter(|snapshot| snapshot.meta.last_log_id.is_some()))
    }
}

impl RaftSnapshotBuilder<Types> for StateMachine {
    type SnapshotData = Source;

    async fn build_snapshot(&mut self) -> io::Result<Snapshot> {
        // In this order, so that it claims no more than is on disk.
        let snapshot = self.snapshot()?;
        self.0.with_database(Database::flush).await?;
        Ok(snapshot)
    }
}
