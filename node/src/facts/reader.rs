//! One reading of a stream's state, and what is kept of it.

use std::{collections::HashMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use pombal_chain::{Priority, Registry, Unreachable};
use pombal_proto::{StreamId, archive::StreamFacts};
use tokio::time::Instant;

use crate::{policy::metadata::Metadata, streams::Streams};

/// In rising order of what follows from them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reason {
    /// Nothing says that it has changed. If the stream is new to us, it is learned only if it is assigned.
    Check,
    /// An event has named it. Its facts get the new block even if they are the same, which retires the cached answers
    /// about its publishers and readers on every member.
    Event,
}

pub struct FactReader {
    pub(super) registry: Arc<dyn Registry>,
    pub(super) streams: Streams,
    /// For streams in `streams` only.
    confirmed: Mutex<HashMap<StreamId, Confirmation>>,
}

#[derive(Clone, Copy)]
struct Confirmation {
    asked_at: Instant,
    block: u64,
}

impl FactReader {
    pub fn new(registry: Arc<dyn Registry>, streams: Streams) -> FactReader {
        FactReader { registry, streams, confirmed: Mutex::default() }
    }

    /// Returns the block that was read.
    pub async fn refresh(&self, id: &StreamId, reason: Reason, priority: Priority) -> Result<u64, Unreachable> {
        let asked_at = Instant::now();
        let facts = read(&*self.registry, id, priority).await?;
        let block = facts.block;

        let mut confirmed = self.confirmed.lock();
        let held = self.streams.facts(id.as_str());
        if held.is_none() && !facts.assigned && reason == Reason::Check {
            return Ok(block);
        }
        let last = confirmed.entry(id.clone()).or_insert(Confirmation { asked_at, block });
        // A node that lags must not bring back what a newer block has shown to be over.
        if block < last.block {
            return Ok(block);
        }
        *last = Confirmation { asked_at: asked_at.max(last.asked_at), block };
        let has_changed = held.is_none_or(|held| StreamFacts { block, ..held } != facts);
        if has_changed || reason == Reason::Event {
            self.streams.learn(id.clone(), facts);
        }
        Ok(block)
    }

    /// `None` if this member has not read the stream since it started.
    pub(super) fn time_since_confirmed(&self, id: &str) -> Option<Duration> {
        Some(self.confirmed.lock().get(id)?.asked_at.elapsed())
    }
}

/// A stream's gate is its own, or else that of the stream it links to: one hop, and no further.
pub async fn read(registry: &dyn Registry, id: &StreamId, priority: Priority) -> Result<StreamFacts, Unreachable> {
    let reading = registry.stream(id, priority).await?;
    let Some(state) = reading.state else { return Ok(StreamFacts { block: reading.block, ..StreamFacts::default() }) };
    let mut facts = StreamFacts {
        block: reading.block,
        exists: true,
        assigned: state.assigned,
        public_publish_until: state.public_publish_until,
        public_subscribe_until: state.public_subscribe_until,
        // Metadata that cannot be read may name a gate, so such a stream is served to nobody.
        link_missing: state.metadata.is_none(),
        ..StreamFacts::default()
    };
    let Some(metadata) = state.metadata else { return Ok(facts) };
    let Metadata { partitions, storage_days, mut gate, link } = Metadata::parse(&metadata);
    if let Some(link) = link.filter(|link| gate.is_none() && link != id) {
        let linked = registry.stream(&link, priority).await?;
        let metadata = linked.state.and_then(|state| state.metadata);
        gate = metadata.as_deref().and_then(|text| Metadata::parse(text).gate);
        // The two may come from different nodes, and the facts are only as new as the older one.
        facts.block = facts.block.min(linked.block);
        (facts.link, facts.link_missing) = (link.to_string(), metadata.is_none());
    }
    let gate = gate.map(|gate| gate.0.to_vec().into()).unwrap_or_default();
    Ok(StreamFacts { partitions, storage_days, gate, ..facts })
}
