//! What this member knows about the streams that have ever been assigned to its provider.
//!
//! It is the replicated catalog, overlaid with whatever newer this member has read from the chain itself. So a member
//! starts listening to a new stream at once, with or without a quorum.

use std::collections::HashMap;

use pombal_proto::{StreamId, archive::StreamFacts};
use tokio::sync::watch;

pub type Known = HashMap<StreamId, StreamFacts>;

#[derive(Clone, Default)]
pub struct Streams(watch::Sender<Known>);

impl Streams {
    pub fn facts(&self, stream: &str) -> Option<StreamFacts> {
        self.0.borrow().get(stream).cloned()
    }

    /// With their partition counts.
    pub fn assigned(&self) -> Vec<(StreamId, u32)> {
        let known = self.0.borrow();
        known.iter().filter(|(_, facts)| facts.assigned).map(|(id, facts)| (id.clone(), facts.partitions)).collect()
    }

    /// `look` must not touch the catalog, whose lock is taken before this one.
    pub fn with_all<T>(&self, look: impl FnOnce(&Known) -> T) -> T {
        look(&self.0.borrow())
    }

    pub fn subscribe(&self) -> watch::Receiver<Known> {
        self.0.subscribe()
    }

    /// Makes the subscribers look again, because something else that they go by has changed.
    pub fn touch(&self) {
        self.0.send_modify(|_| {});
    }

    /// Facts from an older block than those held are ignored.
    pub fn learn(&self, stream: StreamId, facts: StreamFacts) {
        self.0.send_if_modified(|known| {
            let is_news = known.get(&stream).is_none_or(|held| held.block <= facts.block && *held != facts);
            if is_news {
                known.insert(stream, facts);
            }
            is_news
        });
    }
}
