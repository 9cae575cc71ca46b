//! Asks the other members how they are, a few times a second.
//!
//! The answers tell this member who is alive and at which address, and whether it can get anything committed. They also go
//! to the [`MembershipCheck`].

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use futures::future::join_all;
use pombal_proto::archive::{HelloResponse, Trouble};
use tokio::time::{Instant, Interval};
use tonic::Code;

use crate::{
    id::Id,
    membership_check::{Answers, MembershipCheck},
    peer::{call::cause, dialler::Dialler, route::Router},
    presence::{LivePeer, PeerReport, Presence},
    raft_node::RaftNode,
    spool::Spool,
    worker::{WorkError, Worked, Worker, ticks},
};

const INTERVAL: Duration = Duration::from_millis(400);
/// With the interval and a call's time limit, a silent member is given up within 3 s.
const SILENCE_MAX: Duration = Duration::from_millis(1500);
/// A member that applies nothing for this long, while another is further on, has stalled.
const STANDSTILL_MAX: Duration = Duration::from_secs(5);

/// A member's last answer.
struct Heard {
    hello: HelloResponse,
    /// Halfway between the question and the answer.
    at: Instant,
    /// When the round that it belongs to ended.
    round_ended_at: Instant,
}

/// The parts of a member that [`ContactPeers`] uses.
pub struct Contacts {
    /// `cluster.peers`.
    pub listed_peers: Vec<String>,
    pub own_address: String,
    pub presence: Arc<Presence>,
    pub node: RaftNode,
    pub dialler: Arc<Dialler>,
    pub router: Arc<Router>,
    pub spool: Arc<Spool>,
    pub membership_check: MembershipCheck,
}

pub struct ContactPeers {
    parts: Contacts,
    heard: BTreeMap<u64, Heard>,
    /// How much this member had applied when it was first seen to be behind, and when that was.
    behind_since: Option<(u64, Instant)>,
    ticks: Interval,
}

impl ContactPeers {
    pub fn new(parts: Contacts) -> Self {
        ContactPeers { parts, heard: BTreeMap::new(), behind_since: None, ticks: ticks(INTERVAL) }
    }

    /// Asks wherever a member might be.
    async fn ask(&self, members: &[(u64, String)]) -> Answers {
        let Contacts { listed_peers, own_address, node, dialler, .. } = &self.parts;
        let announced =
            node.addresses.announced_by(|id| id == node.id || members.iter().any(|(member, _)| *member == id));
        let known = members.iter().map(|(_, address)| address).chain(listed_peers).chain(&announced);
        let addresses: BTreeSet<String> = known.filter(|address| *address != own_address).cloned().collect();
        // An empty member has yet to learn where its leader is.
        if node.participation.is_placed() {
            dialler.forget_others_than(|address| addresses.contains(address));
        }
        let ask = async |address: String| {
            let asked_at = Instant::now();
            let answer = dialler.hello(&address).await;
            (address, (answer, asked_at + asked_at.elapsed() / 2))
        };
        join_all(addresses.into_iter().map(ask).collect::<Vec<_>>()).await.into_iter().collect()
    }

    /// Returns why a member did not answer, if one did not.
    fn note_members(&mut self, members: Vec<(u64, String)>, answers: &Answers) -> Result<(), WorkError> {
        let cluster_id = self.parts.router.folder.identity().cluster_id;
        let mut before = std::mem::take(&mut self.heard);
        let mut outcome = Ok(());
        for (id, known_address) in members {
            // The known address first, so that a second copy of a member cannot draw its calls away.
            let mut candidates = answers.get_key_value(&known_address).into_iter().chain(answers);
            let found = candidates.find_map(|(address, (answer, at))| {
                let hello = answer.as_ref().ok()?;
                let identity = hello.identity.as_ref()?;
                ((identity.cluster_id, identity.member_id) == (cluster_id, id)).then_some((address, hello, *at))
            });
            match (found, answers.get(&known_address)) {
                (Some((address, hello, at)), _) => {
                    if *address != known_address {
                        tracing::info!(member = %Id(id), address, "a member has a new address");
                    }
                    self.parts.node.addresses.set_answered(id, address);
                    self.heard.insert(id, Heard { hello: hello.clone(), at, round_ended_at: Instant::now() });
                }
                (None, Some((Err(status), _))) => {
                    // Silence may be a hiccup. A refusal is not.
                    let may_be_alive = |(_, heard): &(u64, Heard)| {
                        status.code() == Code::DeadlineExceeded && heard.round_ended_at.elapsed() < SILENCE_MAX
                    };
                    self.heard.extend(before.remove_entry(&id).filter(may_be_alive));
                    outcome = Err(format!("{known_address}: {}", cause(status)).into());
                }
                (None, _) => outcome = Err(format!("another member answers at {known_address}").into()),
            }
        }
        outcome
    }

    fn publish(&self) {
        let report = |(&id, Heard { hello, at, .. }): (&u64, &Heard)| PeerReport {
            id: Id(id),
            clock: hello.clock.map(|clock| (clock, at.into_std())),
            observations: hello.observations.clone(),
            settings: hello.declarations.iter().find(|it| it.member_id == id).and_then(|it| it.settings.clone()),
            // One that is merging takes no rows, and is about to empty its folder.
            disk_pressure: if hello.trouble() == Trouble::Merging { 0 } else { hello.disk_pressure },
        };
        // One that is merging can only spool, so no partition is left to it.
        let serving = self.heard.iter().filter(|(_, heard)| heard.hello.trouble() != Trouble::Merging);
        let live = serving.map(|(&id, heard)| LivePeer { id: Id(id), note: heard.hello.note.clone() });
        self.parts.presence.set_heard(live.collect(), self.heard.iter().map(report).collect());
    }

    fn judge_own_progress(&mut self) {
        let Contacts { node, router, spool, .. } = &self.parts;
        let applied = router.store.applied().borrow().index;
        let is_behind = self.heard.values().any(|it| it.hello.applied > applied && it.hello.trouble() == Trouble::None);
        let standstill = self.behind_since.filter(|&(then, _)| then == applied).unwrap_or((applied, Instant::now()));
        self.behind_since = is_behind.then_some(standstill);

        let is_sound =
            |id: &u64| *id == node.id || self.heard.get(id).is_some_and(|it| it.hello.trouble() != Trouble::Merging);
        let membership = node.membership();
        let has_majority = |voters: &BTreeSet<u64>| voters.iter().filter(|id| is_sound(id)).count() * 2 > voters.len();
        let leader = node.leader_id();
        let (is_stalled, can_commit) = match leader == Some(node.id) {
            true => {
                let can_commit = membership.membership().get_joint_config().iter().all(has_majority);
                (!can_commit, can_commit)
            }
            false => {
                let is_still = self.behind_since.is_some_and(|(_, since)| since.elapsed() > STANDSTILL_MAX);
                let leader = leader.and_then(|id| self.heard.get(&id));
                (is_still, leader.is_some_and(|it| it.hello.trouble() == Trouble::None))
            }
        };
        node.participation.set_stalled(is_stalled);
        if !can_commit {
            spool.note_no_quorum();
        }
    }
}

impl Worker for ContactPeers {
    const NAME: &'static str = "contact members";

    async fn wait(&mut self) {
        self.ticks.tick().await;
    }

    async fn work(&mut self) -> Result<Worked, WorkError> {
        let members = self.parts.node.others();
        let answers = self.ask(&members).await;
        let outcome = self.note_members(members, &answers);
        self.publish();
        self.judge_own_progress();
        self.parts.membership_check.run(&answers).await;
        outcome.map(|()| if answers.is_empty() { Worked::Nothing } else { Worked::Done })
    }
}
