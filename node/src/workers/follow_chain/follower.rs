//! What the workers that follow the chain share.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use pombal_chain::{Registry, Unreachable};
use pombal_proto::archive::{BlockRange, ChainSearch, Observations};

use super::stale::StaleStreams;
use crate::{facts::FactReader, streams::Streams};

pub struct Follower {
    pub(super) registry: Arc<dyn Registry>,
    pub(super) streams: Streams,
    pub(super) reader: Arc<FactReader>,
    pub(super) poll_interval: Duration,
    /// Streams that new events have named. They do not wait for the backlog.
    pub(super) urgent: StaleStreams,
    pub(super) backlog: StaleStreams,
    pub(super) state: Mutex<State>,
}

/// What this member has to do at present.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum FollowRole {
    /// The leader does it all.
    #[default]
    None,
    /// The leader follows the head, but its search is held up. Our RPCs may have what its own lack.
    HelpSearch,
    Follow,
}

#[derive(Default)]
pub(super) struct State {
    pub(super) duty: FollowRole,
    /// The last poll of the head was made by this member, and succeeded.
    pub(super) is_following: bool,
    /// Why no stream's state can be read, though blocks and logs may be.
    pub(super) calls_failure: Option<Unreachable>,
    /// This member or its leader has polled the head since the start. Until then, any number of blocks may be unread.
    pub(super) has_seen_head: bool,
    /// The newest block that this member has seen.
    pub(super) head: Option<u64>,
    /// The blocks whose assignments have been marked as stale.
    pub(super) scanned: ChainSearch,
    /// The blocks whose assignments are in `streams`: `scanned`, as of the last time that no new stream was waiting.
    pub(super) searched: ChainSearch,
    /// The newest block that we have only on the catalog's word, until the blocks before it have been read again.
    pub(super) inherited: Option<u64>,
    /// `None` if it has to be asked. While the provider is not registered, no stream is assigned to it.
    pub(super) is_registered: Option<bool>,
    /// A registration that may be the first, with its block and transaction.
    pub(super) registration: Option<(u64, [u8; 32])>,
    /// Events may have been missed, so every stream should be read again soon.
    pub(super) wants_comparison: bool,
    pub(super) logs_obstacle: Option<String>,
    pub(super) subgraph_obstacle: Option<String>,
}

impl Follower {
    pub fn new(
        registry: Arc<dyn Registry>,
        streams: Streams,
        reader: Arc<FactReader>,
        poll_interval: Duration,
    ) -> Follower {
        let urgent = StaleStreams::default();
        let backlog = StaleStreams::default();
        Follower { registry, streams, reader, poll_interval, urgent, backlog, state: Mutex::default() }
    }

    /// `None` if there is nothing to search, or it is for the leader to do.
    pub(super) fn newest_gap(&self) -> Option<BlockRange> {
        let state = self.state.lock();
        self.gaps(&state)?.pop().filter(|_| state.duty != FollowRole::None)
    }

    /// The blocks that have yet to be scanned, oldest first. `None` if no block has been seen yet.
    fn gaps(&self, state: &State) -> Option<Vec<BlockRange>> {
        let last = state.head.max(state.scanned.newest())?;
        Some(state.scanned.gaps(BlockRange { first: self.registry.first_block(), last }))
    }

    /// How far this member's own search has got.
    pub(super) fn progress(&self) -> Observations {
        let state = self.state.lock();
        let gaps = if state.is_registered == Some(false) { Some(Vec::new()) } else { self.gaps(&state) };
        let obstacles = [&state.logs_obstacle, &state.subgraph_obstacle].map(Option::as_deref);
        let is_held_up = state.logs_obstacle.is_some() && gaps.as_ref().is_some_and(|gaps| !gaps.is_empty());
        let obstacles: Vec<_> = obstacles.into_iter().flatten().filter(|_| is_held_up).collect();
        // A new assignment is read within a moment, unless calls fail.
        let unread_streams =
            self.backlog.new_streams() + state.calls_failure.as_ref().map_or(0, |_| self.urgent.new_streams());
        Observations {
            is_following: state.is_following,
            is_search_complete: state.has_seen_head && gaps.as_ref().is_some_and(Vec::is_empty) && unread_streams == 0,
            unsearched_blocks: gaps.iter().flatten().map(|gap| gap.blocks()).sum(),
            newest_gap: gaps.and_then(|gaps| gaps.last().copied()),
            search_obstacle: obstacles.join(", and "),
            ..Observations::default()
        }
    }
}
