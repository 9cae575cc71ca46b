//! Finds out which streams are assigned to the provider, and keeps their facts in step with the chain.
//!
//! Nothing that is read here is believed. An event, the subgraph's list or the passing of time only marks a stream as
//! *stale*, and its state is then read afresh. So the order of events does not matter, and an event that a reorganisation
//! takes back is one more reason to look. The parts run side by side:
//!
//! - [`head`] reads the newest blocks' events, and reads them again later in case the RPC left some out;
//! - [`search`] looks for assignments in the blocks that were skipped, and asks the subgraph;
//! - [`stale`] queues the streams that those two have marked, and reads their state;
//! - [`share`] commits what has been learned, and takes over what other members have.
//!
//! The leader does this for all. Another member does it only while it has no leader, or the leader's RPC fails.

mod head;
mod search;
mod share;
mod stale;
#[cfg(test)]
mod tests;

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use pombal_chain::Registry;
use pombal_cluster::Cluster;
use pombal_proto::archive::{BlockRange, ChainSearch, Observations};

use self::stale::StaleStreams;
use crate::{facts::FactReader, observations::OwnObservations, streams::Streams};

pub struct Follower {
    registry: Arc<dyn Registry>,
    streams: Streams,
    reader: Arc<FactReader>,
    poll_interval: Duration,
    /// Streams that new events have named. They do not wait for the backlog.
    urgent: StaleStreams,
    backlog: StaleStreams,
    state: Mutex<State>,
}

/// What this member has to do at present.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Duty {
    /// The leader does it all.
    #[default]
    None,
    /// The leader follows the head, but its search is held up. Our RPCs may have what its own lack.
    HelpSearch,
    Follow,
}

#[derive(Default)]
struct State {
    duty: Duty,
    /// The last poll of the head was made by this member, and succeeded.
    is_following: bool,
    /// The newest block that this member has seen.
    head: Option<u64>,
    /// The blocks whose assignments have been marked as stale.
    scanned: ChainSearch,
    /// The blocks whose assignments are in `streams`: `scanned`, as of the last time that no new stream was waiting.
    searched: ChainSearch,
    /// The newest block that we have only on the catalog's word, until the blocks before it have been read again.
    inherited: Option<u64>,
    /// `None` if it has to be asked. While the provider is not registered, no stream is assigned to it.
    is_registered: Option<bool>,
    /// A registration that may be the first, with its block and transaction.
    registration: Option<(u64, [u8; 32])>,
    /// Events may have been missed, so every stream should be read again soon.
    wants_comparison: bool,
    logs_obstacle: Option<String>,
    subgraph_obstacle: Option<String>,
}

impl Follower {
    pub fn new(
        registry: Arc<dyn Registry>,
        streams: Streams,
        reader: Arc<FactReader>,
        poll_interval: Duration,
    ) -> Follower {
        let (urgent, backlog) = (StaleStreams::default(), StaleStreams::default());
        Follower { registry, streams, reader, poll_interval, urgent, backlog, state: Mutex::default() }
    }

    /// Takes over the catalog, and returns the task that goes on from there.
    pub fn start(self, cluster: Cluster, observations: OwnObservations) -> impl Future<Output = ()> {
        cluster.with_catalog(|catalog| self.take_over(catalog));
        self.report(&cluster, &observations);
        async move {
            tokio::join!(self.read_chain(), self.share(&cluster, &observations));
        }
    }

    async fn read_chain(&self) {
        tokio::join!(
            self.follow_head(),
            self.read_again(),
            self.search_logs(),
            self.ask_subgraph(),
            self.compare_catalog(),
            self.refresh_stale(),
        );
    }

    /// The blocks that have yet to be scanned, oldest first. `None` if no block has been seen yet.
    fn gaps(&self, state: &State) -> Option<Vec<BlockRange>> {
        let last = state.head.max(state.scanned.newest())?;
        Some(state.scanned.gaps(BlockRange { first: self.registry.first_block(), last }))
    }

    /// How far this member's own search has got.
    fn progress(&self) -> Observations {
        let state = self.state.lock();
        let gaps = if state.is_registered == Some(false) { Some(Vec::new()) } else { self.gaps(&state) };
        let obstacles = [&state.logs_obstacle, &state.subgraph_obstacle].map(Option::as_deref);
        let is_held_up = state.logs_obstacle.is_some() && gaps.as_ref().is_some_and(|gaps| !gaps.is_empty());
        let obstacles: Vec<_> = obstacles.into_iter().flatten().filter(|_| is_held_up).collect();
        Observations {
            is_following: state.is_following,
            is_search_complete: gaps.as_ref().is_some_and(Vec::is_empty) && self.backlog.new_streams() == 0,
            unsearched_blocks: gaps.iter().flatten().map(|gap| gap.blocks()).sum(),
            newest_gap: gaps.and_then(|gaps| gaps.last().copied()),
            search_obstacle: obstacles.join(", and "),
            clock_error: 0,
        }
    }
}
