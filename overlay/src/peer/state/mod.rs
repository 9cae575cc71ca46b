//! The peer's data: [`Peer`] and the types of its fields.
//!
//! Each file beside this directory adds the methods of one job to `Peer`. The jobs share these types, so the types live
//! here and imports go one way: a job imports `state`, and `state` imports no job.

mod ids;
mod jobs;
mod links;
mod partition;
mod pending;
mod queue;
mod rechecks;
mod relays;

use std::{
    collections::VecDeque,
    time::{Duration, Instant, SystemTime},
};

use pombal_proto::overlay::dht::Time;
use rand::{Rng, rngs::StdRng};

pub use self::{
    ids::{CallId, PartitionName, RoundId},
    jobs::{Announcer, Discovery, EntryPointState, Locating, Round, Router, Samples, Surveyor},
    links::{Dial, Link, Links, PendingLink, Role, Socket, SocketId, StoreHealth},
    partition::{Announcement, Neighbor, Partition, Survey},
    pending::{
        Call, CallPurpose, Duplicate, HandshakeReason, Lookup, LookupResult, Lookups, Requester, RouteMode, RouteRetry,
    },
    queue::Priority,
    rechecks::{RecheckReason, Rechecks},
    relays::{HeldRelay, HeldRelays},
};
use crate::{
    address::{Contact, Endpoint, EntryPoint, NodeId},
    dedup::DuplicateFilter,
    maps::HashMap,
    replay::ReplayBudget,
    store::Store,
    timers::Timers,
};

#[derive(Clone, Copy)]
pub struct Now {
    pub instant: Instant,
    pub wall: SystemTime,
}

#[derive(Clone)]
pub struct Identity {
    pub node_id: NodeId,
    pub endpoint: Option<Endpoint>,
    pub entry_points: Vec<EntryPoint>,
    pub serve_as_entry_point: bool,
}

pub enum Timer {
    CloseSocket(SocketId),
    SlowDial(NodeId),
    PendingLink(NodeId),
    Call(CallId),
    EntryPoint(NodeId),
    Discovery,
    Sweep,
    Handoff,
    Lookup(CallId),
    Refresh(PartitionName),
    Survey(PartitionName, Priority),
    Sample,
    JoinTimeout(PartitionName),
    FindNeighbors(PartitionName),
    Maintenance(PartitionName),
    HeldRelays,
}

pub struct Peer {
    pub(super) me: Contact,
    pub(super) serves_as_entry_point: bool,
    pub(super) now: Instant,
    pub(super) wall: SystemTime,
    pub(super) rng: StdRng,
    pub(super) stopped: bool,
    pub(super) timers: Timers<Timer>,

    pub(super) links: Links,
    pub(super) calls: HashMap<CallId, Call>,
    pub(super) router: Router,
    pub(super) store: Store,
    pub(super) entry_points: Vec<EntryPointState>,
    pub(super) discovery: Discovery,
    pub(super) lookups: Lookups,
    /// Newly linked nodes that wait to be sent the held entries for which they are now holders.
    pub(super) pending_handoffs: VecDeque<NodeId>,

    pub(super) announcer: Announcer,
    pub(super) surveyor: Surveyor,
    pub(super) samples: Samples,
    pub(super) partitions: HashMap<PartitionName, Partition>,
    /// The other servers of our cluster.
    pub(super) cluster_peers: Vec<NodeId>,
    /// Theirs, and the ids that they had before. Oldest first.
    pub(super) cluster_ids: VecDeque<NodeId>,
    pub(super) seen_messages: DuplicateFilter,
    pub(super) replay_budget: ReplayBudget,
    pub(super) held_relays: HeldRelays,
}

impl Peer {
    /// An id for a frame or a request. It must be unpredictable: a node that guessed it could use it first, and ours
    /// would be dropped as a duplicate.
    pub(super) fn random_id(&mut self) -> String {
        CallId::random(&mut self.rng).to_string()
    }

    /// About `period` from now, so that timers set together drift apart.
    pub(super) fn jittered_deadline(&mut self, period: Duration) -> Instant {
        self.now + period.mul_f64(self.jitter())
    }

    pub(super) fn jitter(&mut self) -> f64 {
        self.rng.random_range(0.8..1.2)
    }

    pub(super) fn wall_time(&self) -> Time {
        let since_epoch = self.wall.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        Time { seconds: since_epoch.as_secs() as i64, nanoseconds: since_epoch.subsec_nanos() as i32 }
    }
}
