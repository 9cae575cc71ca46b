//! Keeps [`Streams`] and the replicated catalog in step with the chain, from its logs alone.
//!
//! An event only marks a stream as stale. Its facts are then read afresh at the head, so the order of events does not
//! matter, and an event that a reorganisation takes back is one more reason to look. Three loops run side by side:
//!
//! - `follow` reads the newest blocks, and refreshes stale streams;
//! - `backfill` searches older blocks for assignments, newest first;
//! - `share` takes newer facts from the catalog and, normally on the leader, commits ours together with the cursor.

#[cfg(test)]
mod tests;

use std::{
    collections::{HashSet, VecDeque},
    sync::Arc,
    time::Duration,
};

use futures::{StreamExt, stream};
use parking_lot::Mutex;
use pombal_cluster::{CATALOG_UPDATE_STREAMS_MAX, Catalog, Cluster};
use pombal_proto::{
    StreamId,
    archive::{CatalogUpdate, ChainCursor, StreamFacts, StreamUpdate},
};
use tokio::time::{Instant, sleep, timeout};

use crate::{
    chain::{Event, Head, Registry, Subject, Unreachable},
    policy::metadata::Metadata,
    streams::Streams,
};

const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// These newest blocks are read again and again, for reorganisations and for RPCs whose logs lag their head.
const MARGIN_BLOCKS: u64 = 32;
/// How often they are read again when the head has not moved.
const RESCAN_INTERVAL: Duration = Duration::from_secs(5);
const FOLLOW_BLOCKS_MAX: u64 = 2000;
const BACKFILL_BLOCKS_MAX: u64 = 100_000;
const REFRESHES_PER_POLL_MAX: usize = 64;
const REFRESHES_AT_ONCE: usize = 8;
/// A cursor that has moved with no news is committed this rarely, to keep an idle log quiet.
const CURSOR_COMMIT_INTERVAL: Duration = Duration::from_secs(60);
/// News that the leader has not committed by then is committed by us: its RPC may be down while ours is not.
const LEADER_PATIENCE: Duration = Duration::from_secs(3);
const COMMIT_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Follower {
    registry: Arc<dyn Registry>,
    streams: Streams,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The blocks whose events have been read.
    scanned: Option<ChainCursor>,
    /// The blocks whose events are reflected in `streams`: `scanned`, as of the last time nothing was stale.
    settled: Option<ChainCursor>,
    /// Live events go to the front, so that a new assignment does not wait for a backlog.
    stale: VecDeque<StreamId>,
    /// The same streams.
    marked: HashSet<StreamId>,
    /// The events of the last scan, and its head and time.
    seen: HashSet<Event>,
    last_scan: Option<(Head, Instant)>,
}

impl State {
    fn mark_urgent(&mut self, stream: StreamId) {
        if !self.marked.insert(stream.clone()) {
            self.stale.retain(|other| *other != stream);
        }
        self.stale.push_front(stream);
    }

    fn mark(&mut self, stream: StreamId) {
        if self.marked.insert(stream.clone()) {
            self.stale.push_back(stream);
        }
    }
}

impl Follower {
    /// Goes on from where `catalog` stands.
    pub fn new(registry: Arc<dyn Registry>, streams: Streams, catalog: &Catalog) -> Follower {
        catalog.streams().for_each(|(id, facts)| streams.learn(id.clone(), facts.clone()));
        Follower { registry, streams, state: Mutex::new(State { scanned: catalog.cursor(), ..State::default() }) }
    }

    pub async fn run(self, cluster: Cluster) {
        tokio::join!(self.follow(), self.backfill(), self.share(cluster));
    }

    async fn follow(&self) {
        let mut was_reachable = true;
        loop {
            let outcome = self.poll().await;
            match &outcome {
                Err(cause) if was_reachable => tracing::warn!("the chain is unreachable: {cause}"),
                Ok(_) if !was_reachable => tracing::info!("the chain is reachable again"),
                _ => {}
            }
            was_reachable = outcome.is_ok();
            metrics::gauge!("pombal_chain_reachable").set(u8::from(was_reachable));
            if outcome.unwrap_or(true) {
                sleep(POLL_INTERVAL).await;
            }
        }
    }

    /// Returns whether it has caught up.
    async fn poll(&self) -> Result<bool, Unreachable> {
        let head = self.registry.head().await?;
        let start = ChainCursor { oldest: head.number, newest: head.number };
        let newest = self.state.lock().scanned.get_or_insert(start).newest;
        if head.number + MARGIN_BLOCKS < newest {
            return Err(Unreachable(format!("the RPC is at block {}, and we have seen block {newest}", head.number)));
        }
        if head.number < newest {
            return Ok(true);
        }
        let to = head.number.min(newest + FOLLOW_BLOCKS_MAX);
        let is_fresh = |(scanned, at): (Head, Instant)| scanned == head && at.elapsed() < RESCAN_INTERVAL;
        if to > newest || !self.state.lock().last_scan.is_some_and(is_fresh) {
            self.scan(newest.saturating_sub(MARGIN_BLOCKS), to).await?;
            self.state.lock().last_scan = Some((head, Instant::now()));
        }
        self.refresh_stale(head.number).await?;

        let mut state = self.state.lock();
        if state.stale.is_empty() {
            state.settled = state.scanned;
        }
        Ok(state.stale.is_empty() && to == head.number)
    }

    async fn scan(&self, from: u64, to: u64) -> Result<(), Unreachable> {
        let events: HashSet<Event> = self.registry.events(from, to).await?.into_iter().collect();
        let mut state = self.state.lock();
        let mut before = std::mem::take(&mut state.seen);
        before.retain(|event| event.block >= from);
        let known = self.streams.all();
        for event in events.symmetric_difference(&before) {
            match &event.subject {
                Subject::Assignment(stream) => state.mark_urgent(stream.clone()),
                Subject::Stream(changed) => known
                    .iter()
                    .filter(|(id, facts)| *id == changed || facts.link == changed.as_str())
                    .for_each(|(id, _)| state.mark_urgent(id.clone())),
                Subject::Registration => known.keys().for_each(|id| state.mark(id.clone())),
            }
        }
        state.seen = events;
        state.scanned = state.scanned.map(|scanned| ChainCursor { newest: scanned.newest.max(to), ..scanned });
        Ok(())
    }

    async fn refresh_stale(&self, block: u64) -> Result<(), Unreachable> {
        let batch: Vec<StreamId> = {
            let State { stale, marked, .. } = &mut *self.state.lock();
            stale.drain(..stale.len().min(REFRESHES_PER_POLL_MAX)).inspect(|stream| _ = marked.remove(stream)).collect()
        };
        let read = |id: StreamId| async move { (self.read_facts(&id, block).await, id) };
        let mut reads = stream::iter(batch).map(read).buffer_unordered(REFRESHES_AT_ONCE);
        let mut outcome = Ok(());
        while let Some((facts, id)) = reads.next().await {
            match facts {
                Ok(facts) => self.streams.learn(id, facts),
                Err(cause) => {
                    self.state.lock().mark(id);
                    outcome = Err(cause);
                }
            }
        }
        outcome
    }

    /// A stream's gate is its own, or else that of the stream it links to: one hop, and no further.
    async fn read_facts(&self, id: &StreamId, block: u64) -> Result<StreamFacts, Unreachable> {
        let Some(state) = self.registry.stream(id, block).await? else {
            return Ok(StreamFacts { block, ..StreamFacts::default() });
        };
        let Metadata { partitions, storage_days, gate, link } = Metadata::parse(&state.metadata);
        let link = link.filter(|link| gate.is_none() && link != id);
        let linked = match &link {
            Some(link) => self.registry.metadata(link, block).await?,
            None => None,
        };
        let gate = gate.or_else(|| Metadata::parse(linked.as_ref()?).gate);
        Ok(StreamFacts {
            block,
            exists: true,
            assigned: state.assigned,
            partitions,
            storage_days,
            public_publish_until: state.public_publish_until,
            public_subscribe_until: state.public_subscribe_until,
            gate: gate.map(|gate| gate.0.to_vec().into()).unwrap_or_default(),
            link_missing: link.is_some() && linked.is_none(),
            link: link.map(|link| link.to_string()).unwrap_or_default(),
        })
    }

    async fn backfill(&self) {
        let mut has_warned = false;
        // A step that fails is lost whole, so under a rate limit it has to shrink to what one burst allows.
        let mut blocks = BACKFILL_BLOCKS_MAX;
        loop {
            match self.search_older(blocks).await {
                Ok(true) => return,
                Ok(false) => {
                    blocks = (blocks + blocks / 4 + 1).min(BACKFILL_BLOCKS_MAX);
                    sleep(POLL_INTERVAL).await;
                }
                Err(cause) => {
                    blocks = blocks.div_ceil(4);
                    if !std::mem::replace(&mut has_warned, true) {
                        tracing::warn!("cannot search older blocks for assignments, and will keep trying: {cause}");
                    }
                    sleep(RESCAN_INTERVAL).await;
                }
            }
        }
    }

    /// Returns whether it has reached the first block.
    async fn search_older(&self, blocks: u64) -> Result<bool, Unreachable> {
        let first = self.registry.first_block();
        let Some(ChainCursor { oldest, .. }) = self.state.lock().scanned else { return Ok(false) };
        if oldest <= first {
            return Ok(true);
        }
        let from = oldest.saturating_sub(blocks).max(first);
        let events = self.registry.assignments(from, oldest - 1).await?;
        let mut state = self.state.lock();
        for event in events {
            if let Subject::Assignment(stream) = event.subject {
                state.mark(stream);
            }
        }
        state.scanned = state.scanned.map(|scanned| ChainCursor { oldest: scanned.oldest.min(from), ..scanned });
        Ok(false)
    }

    async fn share(&self, cluster: Cluster) {
        let mut changes = self.streams.subscribe();
        let (mut committed_at, mut agreed_at) = (Instant::now(), Instant::now());
        loop {
            let _ = timeout(POLL_INTERVAL, changes.changed()).await;
            let (update, committed) = cluster.with_catalog(|catalog| (self.reconcile(catalog), catalog.cursor()));
            let is_cursor_due = update.cursor.is_some_and(|ours| {
                committed.is_none_or(|theirs| ours.newest > theirs.newest || ours.oldest < theirs.oldest)
                    && (committed.is_none() || committed_at.elapsed() > CURSOR_COMMIT_INTERVAL)
            });
            let has_news = !update.streams.is_empty();
            if !has_news {
                agreed_at = Instant::now();
            }
            let is_our_turn = cluster.is_leader() || agreed_at.elapsed() > LEADER_PATIENCE;
            if is_our_turn
                && (is_cursor_due || has_news)
                && let Ok(Ok(())) = timeout(COMMIT_TIMEOUT, cluster.update_catalog(update)).await
            {
                committed_at = Instant::now();
            }
        }
    }

    /// Takes what is newer in the catalog, and returns what is newer here.
    fn reconcile(&self, catalog: &Catalog) -> CatalogUpdate {
        let mut state = self.state.lock();
        for (id, theirs) in catalog.streams() {
            let ours = self.streams.all().get(id).map(|facts| facts.block);
            if ours.is_none() {
                // We may have passed over its events while it was a stranger to us.
                state.mark(id.clone());
            }
            if ours.is_none_or(|block| block < theirs.block) {
                self.streams.learn(id.clone(), theirs.clone());
            }
        }
        if let (Some(ours), Some(theirs)) = (&mut state.scanned, catalog.cursor())
            && ours.oldest <= theirs.newest + 1
        {
            ours.oldest = ours.oldest.min(theirs.oldest);
            // After a crash we start from an old catalog. What happened since has just been taken over with its facts.
            if theirs.oldest <= ours.newest {
                ours.newest = ours.newest.max(theirs.newest.saturating_sub(MARGIN_BLOCKS));
            }
        }
        let known = self.streams.all();
        let news = known.iter().filter(|(id, ours)| catalog.facts(id.as_str()) != Some(ours));
        let mut streams: Vec<_> =
            news.map(|(id, facts)| StreamUpdate { stream_id: id.to_string(), facts: Some(facts.clone()) }).collect();
        // The cursor vouches for the facts, so it goes only with the last of them.
        let cursor = state.settled.filter(|_| streams.len() <= CATALOG_UPDATE_STREAMS_MAX);
        streams.truncate(CATALOG_UPDATE_STREAMS_MAX);
        CatalogUpdate { streams, cursor }
    }
}
