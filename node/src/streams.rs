//! What this member knows about the streams that have ever been assigned to its provider.
//!
//! It is the replicated catalog, overlaid with whatever newer this member has read from the chain itself. So a member
//! starts listening to a new stream at once, with or without a quorum.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::{RwLock, RwLockUpgradableReadGuard};
use pombal_proto::{
    StreamId,
    archive::{CatalogEntry, StreamFacts, StreamUpdate},
};
use tokio::sync::watch;

pub type Known = HashMap<StreamId, StreamFacts>;

/// Its lock is held only inside these methods, so callers may hold others, such as the catalog's, in any order.
#[derive(Clone, Default)]
pub struct Streams {
    table: Arc<RwLock<Table>>,
    changes: watch::Sender<()>,
    assignment_changes: watch::Sender<()>,
}

#[derive(Default)]
struct Table {
    known: Arc<Known>,
    /// The streams whose facts this member has read, and the catalog lacks.
    uncommitted: HashSet<StreamId>,
    changed_at: HashMap<StreamId, Instant>,
    /// For each stream that others link to for their gate, those others.
    linked_from: HashMap<String, HashSet<StreamId>>,
}

impl Table {
    /// Returns whether the stream now has another number of assigned partitions.
    fn insert(&mut self, stream: &StreamId, facts: StreamFacts) -> bool {
        let assigned = |facts: &StreamFacts| facts.assigned.then_some(facts.partitions);
        let is_reassigned = self.known.get(stream).and_then(assigned) != assigned(&facts);
        self.changed_at.insert(stream.clone(), Instant::now());
        let link = facts.link.clone();
        if let Some(old) = Arc::make_mut(&mut self.known).insert(stream.clone(), facts)
            && let Some(others) = self.linked_from.get_mut(&old.link)
            && others.remove(stream)
            && others.is_empty()
        {
            self.linked_from.remove(&old.link);
        }
        if !link.is_empty() {
            self.linked_from.entry(link).or_default().insert(stream.clone());
        }
        is_reassigned
    }

    /// Of two readings of one block, which a reorganisation can cause, ours stands until it has been committed.
    fn is_outdated_by(&self, stream: &StreamId, committed: &StreamFacts) -> bool {
        match self.known.get(stream) {
            Some(ours) if ours.block == committed.block => ours != committed && !self.uncommitted.contains(stream),
            ours => ours.is_none_or(|ours| ours.block < committed.block),
        }
    }
}

impl Streams {
    pub fn facts(&self, stream: &str) -> Option<StreamFacts> {
        self.table.read().known.get(stream).cloned()
    }

    /// The newer of this member's facts and those in the stream's entry, which may not have been taken over yet.
    pub fn newest_facts(&self, stream: &str, entry: Option<&CatalogEntry>) -> Option<StreamFacts> {
        let committed = entry.and_then(|entry| entry.facts.clone());
        self.facts(stream).into_iter().chain(committed).max_by_key(|facts| facts.block)
    }

    /// Whether this member has learned new facts about the stream in the last `time`.
    pub fn has_changed_within(&self, stream: &StreamId, time: Duration) -> bool {
        self.time_since_changed(stream).is_some_and(|age| age < time)
    }

    pub fn time_since_changed(&self, stream: &StreamId) -> Option<Duration> {
        self.table.read().changed_at.get(stream).map(Instant::elapsed)
    }

    /// With their partition counts.
    pub fn assigned(&self) -> Vec<(StreamId, u32)> {
        self.all()
            .iter()
            .filter(|(_, facts)| facts.assigned)
            .map(|(id, facts)| (id.clone(), facts.partitions))
            .collect()
    }

    /// A snapshot. Drop it soon: [`Streams::learn`] copies the whole map while one is held.
    pub fn all(&self) -> Arc<Known> {
        self.table.read().known.clone()
    }

    /// The known streams whose facts depend on this one's metadata: itself, and those that link to it.
    pub fn depending_on(&self, stream: &StreamId) -> Vec<StreamId> {
        let table = self.table.read();
        let itself = table.known.contains_key(stream).then_some(stream);
        itself.into_iter().chain(table.linked_from.get(stream.as_str()).into_iter().flatten()).cloned().collect()
    }

    pub fn subscribe(&self) -> watch::Receiver<()> {
        self.changes.subscribe()
    }

    /// Only for changes to which partitions are assigned, or may be stored.
    pub fn subscribe_to_assignments(&self) -> watch::Receiver<()> {
        self.assignment_changes.subscribe()
    }

    /// For a change of the blocks, the tenants or the quotas.
    pub fn note_new_limits(&self) {
        self.assignment_changes.send_replace(());
    }

    fn note_change(&self, is_reassigned: bool) {
        self.changes.send_replace(());
        self.assignment_changes.send_if_modified(|()| is_reassigned);
    }

    /// For facts that this member has read from the chain. Those from an older block than the ones held are ignored.
    pub fn learn(&self, stream: StreamId, facts: StreamFacts) {
        let mut table = self.table.write();
        if table.known.get(&stream).is_none_or(|held| held.block <= facts.block && *held != facts) {
            let is_reassigned = table.insert(&stream, facts);
            table.uncommitted.insert(stream);
            drop(table);
            self.note_change(is_reassigned);
        }
    }

    /// For the catalog's facts. Readers go on while they are compared.
    pub fn take_over<'a>(&self, catalog: impl Iterator<Item = (&'a StreamId, &'a StreamFacts)>) {
        let table = self.table.upgradable_read();
        let newer: Vec<_> = catalog.filter(|(stream, committed)| table.is_outdated_by(stream, committed)).collect();
        if newer.is_empty() {
            return;
        }
        let mut table = RwLockUpgradableReadGuard::upgrade(table);
        let mut is_reassigned = false;
        for (stream, committed) in newer {
            is_reassigned |= table.insert(stream, committed.clone());
            table.uncommitted.remove(stream);
        }
        drop(table);
        self.note_change(is_reassigned);
    }

    /// At most `count` of the facts that the catalog lacks.
    pub fn uncommitted(&self, count: usize) -> Vec<StreamUpdate> {
        let table = self.table.read();
        let update = |id: &StreamId| StreamUpdate { stream_id: id.to_string(), facts: table.known.get(id).cloned() };
        table.uncommitted.iter().take(count).map(update).collect()
    }

    pub fn note_committed(&self, updates: &[StreamUpdate]) {
        let mut table = self.table.write();
        for StreamUpdate { stream_id, facts } in updates {
            if table.known.get(stream_id.as_str()) == facts.as_ref() {
                table.uncommitted.remove(stream_id.as_str());
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::{sync::mpsc, thread, time::Duration};

    use super::*;

    #[test]
    fn the_listener_hears_only_of_changes_to_the_assigned_partitions() {
        let (streams, id) = (Streams::default(), "a/b".parse::<StreamId>().unwrap());
        let steps = [(false, 3, false), (true, 3, true), (true, 3, false), (true, 4, true), (false, 4, true)];
        for (block, (assigned, partitions, is_heard)) in (1..).zip(steps) {
            let facts = StreamFacts { block, assigned, partitions, ..StreamFacts::default() };
            let (changes, assignment_changes) = (streams.subscribe(), streams.subscribe_to_assignments());
            match block % 2 {
                0 => streams.learn(id.clone(), facts),
                _ => streams.take_over([(&id, &facts)].into_iter()),
            }
            assert_eq!((changes.has_changed().unwrap(), assignment_changes.has_changed().unwrap()), (true, is_heard));
        }
    }

    #[test]
    fn a_reader_that_waits_for_another_lock_holds_nobody_up() {
        let (streams, id) = (Streams::default(), format!("0x{}/chat", "ab".repeat(20)).parse::<StreamId>().unwrap());
        let (before, changes) = (streams.all(), streams.subscribe());

        let ((done, learned), learner, learned_id) = (mpsc::channel(), streams.clone(), id.clone());
        thread::spawn(move || {
            learner.learn(learned_id, StreamFacts { assigned: true, partitions: 3, ..StreamFacts::default() });
            done.send(())
        });
        learned.recv_timeout(Duration::from_secs(60)).expect("learning waits for the reader");

        assert!(before.is_empty() && changes.has_changed().unwrap());
        assert_eq!(streams.assigned(), [(id, 3)]);
    }
}
