//! What this member knows about the streams that have ever been assigned to its provider.
//!
//! It is the replicated catalog, overlaid with whatever newer this member has read from the chain itself. So a member
//! starts listening to a new stream at once, with or without a quorum.

use std::{collections::HashMap, sync::Arc};

use parking_lot::RwLock;
use pombal_proto::{StreamId, archive::StreamFacts};
use tokio::sync::watch;

pub type Known = HashMap<StreamId, StreamFacts>;

/// Its lock is held only inside these methods, so callers may hold others, such as the catalog's, in any order.
#[derive(Clone, Default)]
pub struct Streams {
    known: Arc<RwLock<Arc<Known>>>,
    changes: watch::Sender<()>,
}

impl Streams {
    pub fn facts(&self, stream: &str) -> Option<StreamFacts> {
        self.known.read().get(stream).cloned()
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
        self.known.read().clone()
    }

    pub fn subscribe(&self) -> watch::Receiver<()> {
        self.changes.subscribe()
    }

    /// Makes the subscribers look again, because something that they go by has changed.
    pub fn touch(&self) {
        self.changes.send_replace(());
    }

    /// Facts from an older block than those held are ignored.
    pub fn learn(&self, stream: StreamId, facts: StreamFacts) {
        let mut known = self.known.write();
        if known.get(&stream).is_none_or(|held| held.block <= facts.block && *held != facts) {
            Arc::make_mut(&mut known).insert(stream, facts);
            drop(known);
            self.touch();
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
