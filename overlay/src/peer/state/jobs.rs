//! The state of the jobs that serve the whole peer: entry points, discovery, routing, announcements and surveys.

use std::{
    collections::{HashSet, VecDeque},
    time::Instant,
};

use super::{
    ids::{PartitionName, RoundId},
    queue::PriorityQueue,
};
use crate::{
    address::{Contact, EntryPoint, NodeId},
    dedup::DuplicateFilter,
    limits::SEEN_ROUTES_MAX,
    maps::HashMap,
    timers::TimerKey,
};

/// An entry point other than ourselves, and how our attempts on it have gone.
pub struct EntryPointState {
    pub entry_point: EntryPoint,
    pub failures: u32,
    pub linked_at: Option<Instant>,
    pub retry: Option<TimerKey>,
}

#[derive(Default)]
pub struct Discovery {
    /// Whom we have asked about which id in this period.
    pub asked: HashSet<(NodeId, NodeId)>,
    /// Nodes that we have been linked to and could dial, oldest first.
    pub known_nodes: VecDeque<Contact>,
}

pub struct Router {
    pub seen: DuplicateFilter,
    /// For nodes that are still joining: the relay through which they can be answered, and until when.
    pub relays: HashMap<NodeId, (NodeId, Instant)>,
    pub retries: usize,
}

impl Router {
    pub fn new() -> Router {
        Router { seen: DuplicateFilter::new(SEEN_ROUTES_MAX), relays: HashMap::default(), retries: 0 }
    }

    pub fn sweep(&mut self, now: Instant) {
        self.relays.retain(|_, (_, until)| *until > now);
    }
}

#[derive(Default)]
pub struct Announcer {
    pub queue: PriorityQueue,
    /// Those that no holder has answered yet.
    pub rounds: HashMap<RoundId, Round>,
    pub rounds_started: u64,
}

impl Announcer {
    pub fn waiting(&self) -> usize {
        self.queue.len()
    }
}

pub struct Round {
    pub name: PartitionName,
    pub started: Instant,
    pub unanswered: usize,
}

#[derive(Default)]
pub struct Surveyor {
    pub queue: PriorityQueue,
    pub running: usize,
    pub found_ratio: Option<f64>,
}

impl Surveyor {
    pub fn found_ratio(&self) -> Option<f64> {
        self.found_ratio
    }
}
