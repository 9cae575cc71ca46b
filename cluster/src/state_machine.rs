//! The store, as Raft's state machine.
//!
//! To openraft, building a snapshot is a flush, which is what lets it purge the log. A checkpoint is made only when a
//! member is there to receive it.

use std::{io, sync::Arc};

use futures::{Stream, TryStreamExt};
use openraft::{
    RaftSnapshotBuilder,
    storage::{EntryResponder, RaftStateMachine},
    type_config::alias::SnapshotOf,
};
use pombal_proto::archive::command::Kind;
use pombal_store::{Checkpoint, Database, Store, files::blocking};

use crate::{
    limits::ENTRIES_BYTES,
    log::Notes,
    raft::{self, LogId, SnapshotMeta, StoredMembership, Types},
};

const ENTRIES_PER_WRITE_MAX: usize = 1024;

pub type Snapshot = SnapshotOf<Types, Source>;

pub enum Source {
    /// These rows, as they will be when they are sent. That may be later than openraft believes, which does no harm:
    /// the receiver goes by what it gets, and passes over entries that it has applied already.
    Live(Arc<Store>),
    Received(Checkpoint),
}

impl Source {
    /// This blocks.
    fn into_checkpoint(self) -> io::Result<Checkpoint> {
        match self {
            Source::Live(store) => store.checkpoint(),
            Source::Received(checkpoint) => Ok(checkpoint),
        }
    }
}

/// This blocks.
pub fn received(checkpoint: Checkpoint) -> io::Result<Snapshot> {
    Ok(Snapshot { meta: raft::snapshot_meta(&checkpoint.progress()?)?, snapshot: Source::Received(checkpoint) })
}

#[derive(Clone)]
pub struct StateMachine {
    pub store: Arc<Store>,
    pub notes: Arc<Notes>,
}

impl StateMachine {
    fn snapshot(&self) -> io::Result<Snapshot> {
        Ok(Snapshot { meta: self.store.progress(raft::snapshot_meta)?, snapshot: Source::Live(self.store.clone()) })
    }

    async fn write(&self, batch: Vec<EntryResponder<Types>>) -> io::Result<()> {
        let (entries, responders): (Vec<_>, Vec<_>) = batch.into_iter().unzip();
        let StateMachine { store, notes } = self.clone();
        let apply = move || {
            let committed = entries.last().map_or(0, |entry| entry.log_id.index);
            let entries: Vec<_> = entries.into_iter().map(raft::entry_to_pb).collect();
            store.sync_payloads(&entries)?;
            // Before anyone can see them. A member that is killed must still know that these were committed, so that it
            // never gives them up for another leader's.
            notes.set_committed(committed)?;
            let erased_at = store.applied().borrow().erased_at;
            let outcomes = store.apply(entries)?;
            if store.applied().borrow().erased_at > erased_at {
                notes.note_erasure()?;
            }
            Ok(outcomes)
        };
        let outcomes = blocking(apply).await?;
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
        let meta = self.store.progress(raft::snapshot_meta)?;
        Ok((meta.last_log_id, meta.last_membership))
    }

    async fn apply<S>(&mut self, mut entries: S) -> io::Result<()>
    where
        S: Stream<Item = io::Result<EntryResponder<Types>>> + Unpin + Send,
    {
        let mut batch = Vec::new();
        let mut bytes = 0;
        while let Some(item) = entries.try_next().await? {
            bytes += raft::weight(&item.0);
            let is_verify = matches!(raft::command_of(&item.0), Some(Kind::Verify(_)));
            batch.push(item);
            // The store keeps a view of its rows after a batch that ends in a verify command.
            if is_verify || bytes >= ENTRIES_BYTES || batch.len() >= ENTRIES_PER_WRITE_MAX {
                self.write(std::mem::take(&mut batch)).await?;
                bytes = 0;
            }
        }
        if batch.is_empty() { Ok(()) } else { self.write(batch).await }
    }

    async fn get_snapshot_builder(&mut self) -> StateMachine {
        self.clone()
    }

    async fn install_snapshot(&mut self, _: &SnapshotMeta, source: Source) -> io::Result<()> {
        let store = self.store.clone();
        self.store.faults().check(blocking(move || store.install(&source.into_checkpoint()?)).await)?;
        metrics::counter!("pombal_cluster_snapshots_received_total").increment(1);
        Ok(())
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
        self.store.with_database(Database::flush).await?;
        Ok(snapshot)
    }
}

#[cfg(test)]
mod tests {
    use openraft::testing::log::{StoreBuilder, Suite};
    use pombal_proto::memory::Memory;
    use tempfile::TempDir;

    use super::*;
    use crate::log::Log;

    struct OnDisk;

    impl StoreBuilder<Types, Log, StateMachine, TempDir> for OnDisk {
        async fn build(&self) -> Result<(TempDir, Log, StateMachine), openraft::StorageError<Types>> {
            let dir = tempfile::tempdir().unwrap();
            let store = Store::open(dir.path(), Memory::DEFAULT, Default::default(), Default::default(), None).unwrap();
            let segments = store.segments().clone();
            let log = Log::open(&dir.path().join("log"), Memory::DEFAULT, segments, Default::default()).unwrap();
            let notes = log.notes.clone();
            Ok((dir, log, StateMachine { store: Arc::new(store), notes }))
        }
    }

    #[tokio::test]
    async fn openrafts_storage_suite_passes() {
        Suite::test_all(OnDisk).await.unwrap();
    }
}
