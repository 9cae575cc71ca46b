//! Every decision of the peer, as a state machine with no sockets, tasks or clock.
//!
//! # Driving it
//!
//! The driver calls, in this order:
//!
//! 1. [`Peer::set_time`].
//! 2. One input: a `handle_*` method, [`Peer::join`], [`Peer::leave`], [`Peer::publish`] or [`Peer::shut_down`].
//! 3. [`Peer::take_dials`], for the sockets to open.
//! 4. [`Peer::next_deadline`], for when to call [`Peer::handle_timers`].
//!
//! Frames to send appear in each socket's outbox. No method blocks. Time and the random seed are inputs, so a test can
//! replay a run.
//!
//! # Layout
//!
//! `state` defines [`Peer`] and the types of its fields. This file creates the peer and dispatches its timers. Each
//! other file adds the methods of one job. The jobs call each other's methods, but take their types from `state`. From
//! the lowest layer up:
//!
//! | File | Job |
//! |---|---|
//! | `handshake` | One link per node: handshake, tie-break, dial-back, locks |
//! | `eviction` | Closing sockets near the limit on their number |
//! | `calls` | Matching replies to calls, and requests to services |
//! | `routing` | Messages for nodes that we may not be connected to |
//! | `entry_points`, `discovery` | Joining the network, and finding the links that routing needs |
//! | `layer0`, `replication` | Serving the DHT for other nodes |
//! | `lookup` | Reading from the DHT |
//! | `announce`, `survey` | Keeping our entry stored for each partition, and reading its member list |
//! | `explore` | Finding the nodes that should hold our entries |
//! | `sample` | Checking that publishers find those entries |
//! | `partition` | Joining and leaving a partition, and tracking its members |
//! | `neighbors` | Choosing and keeping a partition's neighbours |
//! | `flood` | Sending and receiving stream messages |
//!
//! # What it leaves out
//!
//! Nothing is saved to disk. The caller keeps the [known nodes](Peer::known_nodes) across a restart, and joins each
//! partition again.

mod announce;
mod calls;
mod discovery;
mod entry_points;
mod eviction;
mod explore;
mod flood;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod handshake;
mod layer0;
mod lookup;
mod neighbors;
mod partition;
mod receipts;
mod replication;
mod routing;
mod sample;
mod state;
mod survey;
#[cfg(test)]
mod tests;

use std::{collections::VecDeque, time::Instant};

use pombal_proto::memory::{Memory, Share};
use rand::{SeedableRng, rngs::StdRng};

use self::state::{Announcer, Discovery, HeldRelays, Links, Lookups, PartitionName, Router, Samples, Surveyor, Timer};
pub use self::{
    flood::PublishError,
    state::{Dial, Identity, Now, Peer, Priority, SocketId},
};
use crate::{
    address::{Contact, Endpoint, NodeId},
    dedup::DuplicateFilter,
    limits::{
        CLUSTER_IDS_MAX, DISCOVERY_PERIOD, RECEIPT_TIMEOUT, SAMPLE_PERIOD, SEEN_MESSAGES_MAX, SOCKET_BYTES,
        SWEEP_PERIOD, WITHDRAWALS_AT_SHUTDOWN_MAX,
    },
    maps::HashMap,
    replay::ReplayBudget,
    store::Store,
    timers::Timers,
};

/// The most timers handled in one call, so that the driver can release the lock between batches.
const TIMER_BATCH_MAX: usize = 128;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Status {
    /// Nodes with which a handshake is complete.
    pub connections: usize,
    pub partitions: usize,
    /// Partitions whose entry was stored within its lifetime, so that publishers can find us.
    pub announced: usize,
    /// Partitions whose join is not complete yet.
    pub joining: usize,
    /// Partitions that were joined, and are due another look for members that came first.
    pub rechecking: usize,
    /// Partitions that were joined, but whose entry has not been stored again in time.
    pub lapsed: usize,
    /// Our entries are stored, but too many lookups by other nodes miss them.
    pub is_unfindable: bool,
}

impl Peer {
    pub fn new(identity: Identity, memory: Memory, seed: [u8; 32], now: Now) -> Peer {
        let mut peer = Peer {
            me: Contact::new(identity.node_id, identity.endpoint),
            serves_as_entry_point: identity.serve_as_entry_point,
            now: now.instant,
            wall: now.wall,
            rng: StdRng::from_seed(seed),
            stopped: false,
            timers: Timers::new(),
            links: Links::new(memory.of(Share::Sockets) / SOCKET_BYTES, memory.of(Share::Outboxes)),
            calls: HashMap::default(),
            router: Router::new(),
            store: Store::new(memory.of(Share::HeldEntries)),
            entry_points: Vec::new(),
            discovery: Discovery::default(),
            lookups: Lookups::default(),
            pending_handoffs: VecDeque::new(),
            surveyor: Surveyor::default(),
            samples: Samples::default(),
            announcer: Announcer::default(),
            partitions: HashMap::default(),
            cluster_peers: Vec::new(),
            cluster_ids: VecDeque::new(),
            seen_messages: DuplicateFilter::new(SEEN_MESSAGES_MAX),
            replay_budget: ReplayBudget::new(memory.of(Share::Replay) / 2),
            held_relays: HeldRelays::new(memory.of(Share::Replay) / 2),
        };
        for entry_point in identity.entry_points {
            peer.add_entry_point(entry_point);
        }
        peer.timers.set(peer.now + SWEEP_PERIOD, Timer::Sweep);
        peer.timers.set(peer.now + DISCOVERY_PERIOD, Timer::Discovery);
        peer.timers.set(peer.now + SAMPLE_PERIOD, Timer::Sample);
        peer
    }

    /// Lowers the limit that follows from the memory setting.
    pub fn limit_sockets(&mut self, sockets_max: usize) {
        self.links.sockets_max = self.links.sockets_max.min(sockets_max);
    }

    pub fn id(&self) -> NodeId {
        self.me.id
    }

    pub fn set_time(&mut self, now: Now) {
        self.now = now.instant;
        self.wall = now.wall;
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.timers.next_deadline()
    }

    /// Handles some of the timers that are due. If more are, the next deadline is in the past.
    pub fn handle_timers(&mut self) {
        for _ in 0..TIMER_BATCH_MAX {
            let Some(timer) = self.timers.pop_due(self.now) else { return };
            match timer {
                Timer::CloseSocket(socket) => self.close_socket(socket),
                Timer::SlowDial(node) => self.request_dial_back(node),
                Timer::PendingLink(node) => self.fail_pending_link(node, "no answer in time"),
                Timer::Call(call) => self.finish_call(call, None),
                Timer::EntryPoint(node) => self.dial_entry_point(node),
                Timer::Discovery => self.discover_nodes(),
                Timer::Sweep => self.sweep(),
                Timer::Handoff => self.run_next_handoff(),
                Timer::Lookup(id) => self.finish_lookup(id),
                Timer::Refresh(name) => self.announce(&name, Priority::Normal),
                Timer::Survey(name, priority) => self.survey(&name, priority),
                Timer::Sample => self.sample(),
                Timer::JoinTimeout(name) => self.complete_join(&name),
                Timer::FindNeighbors(name) => self.find_neighbors(&name),
                Timer::Maintenance(name) => self.maintain_partition(&name),
                Timer::HeldRelays => self.send_held_relays(self.now),
            }
        }
    }

    pub fn status(&self) -> Status {
        let mut status = Status {
            connections: self.links.count(),
            partitions: self.partitions.len(),
            is_unfindable: self.samples.is_unfindable,
            ..Status::default()
        };
        for partition in self.partitions.values() {
            let is_live = partition.announcement.is_live(self.now);
            status.announced += usize::from(is_live);
            status.joining += usize::from(!partition.is_join_complete);
            status.rechecking += usize::from(partition.is_join_complete && partition.survey.rechecks.follow_a_join());
            status.lapsed += usize::from(partition.is_join_complete && !is_live);
        }
        status
    }

    pub fn set_cluster_peers(&mut self, cluster_peers: Vec<(NodeId, Option<Endpoint>)>) {
        self.cluster_peers = cluster_peers.iter().map(|&(id, _)| id).collect();
        self.cluster_ids.retain(|id| !self.cluster_peers.contains(id));
        self.cluster_ids.extend(&self.cluster_peers);
        self.cluster_ids.drain(..self.cluster_ids.len().saturating_sub(CLUSTER_IDS_MAX));
        let dialable = cluster_peers.into_iter().filter(|(_, endpoint)| endpoint.is_some());
        self.discovery.cluster_contacts = dialable.map(|(id, endpoint)| Contact::new(id, endpoint)).collect();
    }

    /// Queues the leave notices and closes every outbox. Afterwards the peer accepts no connection and joins no
    /// partition.
    pub fn shut_down(&mut self) {
        self.stopped = true;
        self.send_held_relays(self.now + RECEIPT_TIMEOUT);
        let names: Vec<PartitionName> = self.partitions.keys().cloned().collect();
        for (index, name) in names.iter().enumerate() {
            self.remove_partition(name, index < WITHDRAWALS_AT_SHUTDOWN_MAX);
        }
        self.hand_off_all_entries();
        self.close_all_sockets();
        self.calls.clear();
        self.lookups.clear();
        self.timers = Timers::new();
    }

    fn sweep(&mut self) {
        self.timers.set(self.now + SWEEP_PERIOD, Timer::Sweep);
        self.store.sweep(self.now);
        self.links.sweep(self.now);
        self.router.sweep(self.now);
        self.unlock_unneeded();
        self.rejoin_if_isolated();

        let status = self.status();
        metrics::gauge!("pombal_overlay_connections").set(status.connections as f64);
        metrics::gauge!("pombal_overlay_partitions").set(status.partitions as f64);
        metrics::gauge!("pombal_overlay_partitions_announced").set(status.announced as f64);
        metrics::gauge!("pombal_overlay_partitions_joining").set((status.joining + status.rechecking) as f64);
        metrics::gauge!("pombal_overlay_announcements_waiting").set(self.announcer.waiting() as f64);
        metrics::gauge!("pombal_overlay_held_entry_bytes").set(self.store.bytes() as f64);
        if let Some(ratio) = self.samples.found_ratio() {
            metrics::gauge!("pombal_overlay_entries_found_ratio").set(ratio);
        }
    }
}
