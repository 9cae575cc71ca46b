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

/// An entry point other than ourselves, and the state of our attempts to connect to it.
pub struct EntryPointState {
    pub entry_point: EntryPoint,
    pub failures: u32,
    pub linked_at: Option<Instant>,
    pub retry: Option<TimerKey>,
}

#[derive(Default)]
pub struct Discovery {
    /// The pairs of node and target id that we have queried in this period.
    pub asked: HashSet<(NodeId, NodeId)>,
    /// Nodes that we have dialled successfully, oldest first.
    pub known_nodes: VecDeque<Contact>,
}

pub struct Router {
    /// The ids of recent routed messages.
    pub seen: DuplicateFilter,
    /// For nodes that are still joining: the relay through which they can be answered, and until when.
    pub relays: HashMap<NodeId, (NodeId, Instant)>,
    /// How many routed messages are being kept for a retry.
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
    /// The rounds in which no holder has confirmed the store yet.
    pub rounds: HashMap<RoundId, Round>,
    pub rounds_started: u64,
}

impl Announcer {
    pub fn waiting(&self) -> usize {
        self.queue.len()
    }
}

/// One attempt to store a partition's entry at all its holders.
pub struct Round {
    pub name: PartitionName,
    pub started: Instant,
    pub unanswered: usize,
}

#[derive(Default)]
pub struct Surveyor {
    pub queue: PriorityQueue,
    pub running: usize,
    /// The moving average of how often a survey found our own entry.
    pub found_ratio: Option<f64>,
}

impl Surveyor {
    pub fn found_ratio(&self) -> Option<f64> {
        self.found_ratio
    }
}
