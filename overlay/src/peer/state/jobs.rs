//! The state of the jobs that serve the whole peer: entry points, discovery, routing, announcements, surveys and
//! samples.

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
    limits::{SAMPLE_MISSES_MAX, SAMPLE_MISSES_RECOVERED, SAMPLES_KEPT, SEEN_ROUTES_MAX},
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
    /// The other servers of our cluster whose addresses we know.
    pub cluster_contacts: Vec<Contact>,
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
    /// The rounds that are looking for the nearest nodes.
    pub locating: HashMap<RoundId, Locating>,
    /// The rounds in which no holder has confirmed the store yet.
    pub rounds: HashMap<RoundId, Round>,
    pub rounds_started: u64,
}

impl Announcer {
    pub fn waiting(&self) -> usize {
        self.queue.len()
    }

    pub fn running(&self) -> usize {
        self.locating.len() + self.rounds.len()
    }
}

/// The search for the nodes nearest to a partition's key, before its entry is stored.
pub struct Locating {
    pub name: PartitionName,
    pub key: NodeId,
    pub started: Instant,
    pub answered: Vec<NodeId>,
    pub unanswered: Vec<NodeId>,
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
}

/// What the latest samples found.
#[derive(Default)]
pub struct Samples {
    /// Whether each found our entry, oldest first.
    recent: VecDeque<bool>,
    /// So many have missed it that publishers cannot be relied on to find us.
    pub is_unfindable: bool,
}

impl Samples {
    pub fn record(&mut self, is_listed: bool) {
        if self.recent.len() == SAMPLES_KEPT {
            self.recent.pop_front();
        }
        self.recent.push_back(is_listed);
        let allowed = if self.is_unfindable { SAMPLE_MISSES_RECOVERED } else { SAMPLE_MISSES_MAX };
        self.is_unfindable = self.misses() > allowed;
    }

    pub fn found_ratio(&self) -> Option<f64> {
        (!self.recent.is_empty()).then(|| 1.0 - self.misses() as f64 / self.recent.len() as f64)
    }

    fn misses(&self) -> usize {
        self.recent.iter().filter(|&&is_listed| !is_listed).count()
    }
}
