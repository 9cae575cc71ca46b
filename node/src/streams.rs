//! What this member knows about the streams that have ever been assigned to its provider.
//!
//! It is the replicated catalog, overlaid with whatever newer this member has read from the chain itself. So a member
//! starts listening to a new stream at once, with or without a quorum.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::RwLock;
use pombal_proto::{
    StreamId,
    archive::{StreamFacts, StreamUpdate},
};
use tokio::sync::watch;

pub type Known = HashMap<StreamId, StreamFacts>;

/// Its lock is held only inside these methods, so callers may hold others, such as the catalog's, in any order.
#[derive(Clone, Default)]
pub struct Streams {
    table: Arc<RwLock<Table>>,
    changes: watch::Sender<()>,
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
    fn insert(&mut self, stream: &StreamId, facts: StreamFacts) {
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
    }
}

impl Streams {
    pub fn facts(&self, stream: &str) -> Option<StreamFacts> {
        self.table.read().known.get(stream).cloned()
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

    /// As they are now. To learn something while this is kept costs a copy of them all.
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

    /// Makes the subscribers look again, because something that they go by has changed.
    pub fn touch(&self) {
        self.changes.send_replace(());
    }

    /// For facts that this member has read from the chain. Those from an older block than the ones held are ignored.
    pub fn learn(&self, stream: StreamId, facts: StreamFacts) {
        let mut table = self.table.write();
        if table.known.get(&stream).is_none_or(|held| held.block <= facts.block && *held != facts) {
            table.insert(&stream, facts);
            table.uncommitted.insert(stream);
            drop(table);
            self.touch();
        }
    }

    /// For the catalog's facts. Of two readings of one block, which a reorganisation can cause, ours stands until it has
    /// been committed.
    pub fn take_over<'a>(&self, catalog: impl Iterator<Item = (&'a StreamId, &'a StreamFacts)>) {
        let mut has_changed = false;
        let mut table = self.table.write();
        for (stream, theirs) in catalog {
            let is_newer = match table.known.get(stream) {
                Some(ours) if ours == theirs => continue,
                Some(ours) if ours.block == theirs.block => !table.uncommitted.contains(stream),
                ours => ours.is_none_or(|ours| ours.block < theirs.block),
            };
            if is_newer {
                table.insert(stream, theirs.clone());
                table.uncommitted.remove(stream);
                has_changed = true;
            }
        }
        drop(table);
        if has_changed {
            self.touch();
        }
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
