//! Which other members answer, and what members tell each other outside the log.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use bytes::Bytes;
use futures::future::join_all;
use parking_lot::Mutex;
use pombal_proto::archive::HelloResponse;
use tokio::{
    sync::watch,
    time::{Instant, Interval},
};
use tonic::Code;

use crate::{
    error::{Fault, FaultLatch},
    folder::Folder,
    id::Id,
    peer::{call::cause, dialler::Dialler},
    raft_node::RaftNode,
    worker::{WorkError, Worked, Worker, ticks},
};

const INTERVAL: Duration = Duration::from_millis(400);
/// With the interval and a call's time limit, a silent member is given up within 3 s.
const SILENCE_MAX: Duration = Duration::from_millis(1500);

/// Another member, which has answered in the last 3 s.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LivePeer {
    pub id: Id,
    /// What it last passed to [`crate::Cluster::set_note`].
    pub note: Bytes,
}

/// The parts of a live peer's last answer that change too often to wake anyone.
#[derive(Clone, Debug)]
pub struct PeerReport {
    pub id: Id,
    /// Its machine's clock in milliseconds since the epoch, and when, by our monotonic clock, it showed that.
    pub clock: Option<(u64, std::time::Instant)>,
    /// What it last passed to [`crate::Cluster::set_observations`].
    pub observations: Bytes,
}

/// What this member tells the others.
#[derive(Clone, Default)]
pub struct OwnReport {
    pub note: Bytes,
    pub observations: Bytes,
    pub disk_pressure: u32,
}

#[derive(Default)]
pub struct Presence {
    own: Mutex<OwnReport>,
    /// `None` until the others have been asked once.
    live_peers: watch::Sender<Option<Vec<LivePeer>>>,
    /// With the highest disk pressure among them.
    reports: Mutex<(Vec<PeerReport>, u32)>,
}

impl Presence {
    pub fn own(&self) -> OwnReport {
        self.own.lock().clone()
    }

    pub fn update_own(&self, change: impl FnOnce(&mut OwnReport)) {
        change(&mut self.own.lock());
    }

    pub fn live_peers(&self) -> watch::Receiver<Option<Vec<LivePeer>>> {
        self.live_peers.subscribe()
    }

    pub fn is_live(&self, id: u64) -> bool {
        self.live_peers.borrow().iter().flatten().any(|peer| peer.id.0 == id)
    }

    pub fn reports(&self) -> Vec<PeerReport> {
        self.reports.lock().0.clone()
    }

    /// The highest among this member and those that answer.
    pub fn disk_pressure(&self) -> u32 {
        let own = self.own.lock().disk_pressure;
        own.max(self.reports.lock().1)
    }
}

/// A member's last answer.
struct Heard {
    hello: HelloResponse,
    /// Halfway between the question and the answer.
    at: Instant,
    /// When the round that it belongs to ended.
    round_ended_at: Instant,
}

pub struct ContactPeers {
    presence: Arc<Presence>,
    node: RaftNode,
    dialler: Arc<Dialler>,
    folder: Arc<Folder>,
    latch: FaultLatch,
    heard: BTreeMap<u64, Heard>,
    ticks: Interval,
}

impl ContactPeers {
    pub fn new(
        presence: Arc<Presence>,
        node: RaftNode,
        dialler: Arc<Dialler>,
        folder: Arc<Folder>,
        latch: FaultLatch,
    ) -> Self {
        ContactPeers { presence, node, dialler, folder, latch, heard: BTreeMap::new(), ticks: ticks(INTERVAL) }
    }

    fn publish(&self) {
        let report = |(&id, Heard { hello, at, .. }): (&u64, &Heard)| PeerReport {
            id: Id(id),
            clock: hello.clock.map(|clock| (clock, at.into_std())),
            observations: hello.observations.clone(),
        };
        let pressure = self.heard.values().map(|heard| heard.hello.disk_pressure).max().unwrap_or(0);
        *self.presence.reports.lock() = (self.heard.iter().map(report).collect(), pressure);
        let live = self.heard.iter().map(|(&id, heard)| LivePeer { id: Id(id), note: heard.hello.note.clone() });
        let live = Some(live.collect());
        self.presence.live_peers.send_if_modified(|known| std::mem::replace(known, live) != *known);
    }
}

impl Worker for ContactPeers {
    const NAME: &'static str = "contact members";

    async fn wait(&mut self) {
        self.ticks.tick().await;
    }

    async fn work(&mut self) -> Result<Worked, WorkError> {
        let cluster_id = self.folder.identity().cluster_id;
        let dialler = &self.dialler;
        let ask = async |(id, address): (u64, String)| {
            let asked_at = Instant::now();
            let answer = dialler.hello(&address).await;
            (id, address, answer, asked_at + asked_at.elapsed() / 2)
        };
        let answers = join_all(self.node.others().into_iter().map(ask).collect::<Vec<_>>()).await;

        let mut before = std::mem::take(&mut self.heard);
        let mut outcome = Ok(if answers.is_empty() { Worked::Nothing } else { Worked::Done });
        for (id, address, answer, at) in answers {
            match answer {
                Ok(hello)
                    if hello.identity.as_ref().is_some_and(|it| (it.cluster_id, it.member_id) == (cluster_id, id)) =>
                {
                    if hello.retired.contains(&self.node.id) {
                        self.latch.raise(Fault::Removed(self.folder.path.clone()));
                    }
                    self.heard.insert(id, Heard { hello, at, round_ended_at: Instant::now() });
                }
                Ok(_) => outcome = Err(format!("another member answers at {address}").into()),
                Err(status) => {
                    // Silence may be a hiccup. A refusal is not.
                    let may_be_alive = |(_, heard): &(u64, Heard)| {
                        status.code() == Code::DeadlineExceeded && heard.round_ended_at.elapsed() < SILENCE_MAX
                    };
                    self.heard.extend(before.remove_entry(&id).filter(may_be_alive));
                    outcome = Err(format!("{address}: {}", cause(&status)).into());
                }
            }
        }
        self.publish();
        outcome
    }
}
