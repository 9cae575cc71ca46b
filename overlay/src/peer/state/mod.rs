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

use std::{
    collections::VecDeque,
    time::{Duration, Instant, SystemTime},
};

use pombal_proto::overlay::dht::Time;
use rand::{Rng, rngs::StdRng};

pub use self::{
    ids::{CallId, Name, RoundId},
    jobs::{Announcer, Explorer, Gateway, Round, Router, Surveyor},
    links::{Dial, Holding, Link, Links, Opening, Role, Socket, SocketId},
    partition::{Announcement, Neighbor, Partition, Survey},
    pending::{Asker, Call, Found, Lookup, Lookups, Mode, Motive, Purpose, Retry},
    queue::Urgency,
};
use crate::{
    address::{Contact, Endpoint, EntryPoint, NodeId},
    dedup::Recent,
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
    pub endpoint: Endpoint,
    pub entry_points: Vec<EntryPoint>,
    pub serve_as_entry_point: bool,
}

pub enum Timer {
    Greeting(SocketId),
    Opening(NodeId),
    Call(CallId),
    EntryPoint(NodeId),
    Explore,
    Sweep,
    Briefing,
    Lookup(CallId),
    Refresh(Name),
    Survey(Name),
    Patience(Name),
    Seek(Name),
    Tend(Name),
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
    pub(super) gateways: Vec<Gateway>,
    pub(super) explorer: Explorer,
    pub(super) lookups: Lookups,
    /// New links that may have to be given some of the entries that we hold.
    pub(super) unbriefed: VecDeque<NodeId>,

    pub(super) announcer: Announcer,
    pub(super) surveyor: Surveyor,
    pub(super) partitions: HashMap<Name, Partition>,
    /// The other members of our cluster.
    pub(super) fellows: Vec<NodeId>,
    pub(super) seen_messages: Recent,
    pub(super) replay_budget: ReplayBudget,
}

impl Peer {
    /// Unpredictable, because a node that could guess our next id could have it dropped as a duplicate.
    pub(super) fn fresh_id(&mut self) -> String {
        CallId::draw(&mut self.rng).to_string()
    }

    /// About `period` from now, so that timers set together drift apart.
    pub(super) fn in_about(&mut self, period: Duration) -> Instant {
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
