//! How members become a cluster, with no operator in the loop.
//!
//! An empty member asks everyone in `cluster.peers`. If any of them is in a cluster, it joins that one: as a learner,
//! and once it has caught up as a voter, in place of any older id at its address. Only the peer whose address sorts
//! first founds a cluster, and only when all the others say that they are empty and have the same list. So a wiped
//! first member can never found a second cluster beside a live one. A new cluster opens once all its peers vote.
//!
//! Nor is one founded while the bucket has the provider's history: it would serve as empty what a restore can bring back.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use futures::future::join_all;
use openraft::BasicNode;
use pombal_proto::archive::{self as pb, HelloResponse, command::Kind};
use pombal_store::{Bucket, files::blocking};

use crate::{
    error::Fault,
    folder::Folder,
    id::Id,
    leader::LeaderClient,
    limits::BULK_CALL_TIMEOUT,
    membership::MembershipChanger,
    peer::{
        call::{cause, within},
        dialler::{Dialler, Traffic},
        route::Router,
    },
    raft_node::RaftNode,
    succession, upgrade,
};

const INTERVAL: Duration = Duration::from_millis(200);
/// Each look at the bucket is billed.
const BUCKET_INTERVAL: Duration = Duration::from_secs(2);

/// One listed peer's address, and its answer or why there was none.
type Answer = (String, Result<HelloResponse, String>);

#[derive(Debug, PartialEq)]
enum Decision {
    Found,
    Join(Id),
    Wait(String),
}

fn hellos(answers: &[Answer]) -> impl Iterator<Item = (&String, &HelloResponse)> {
    answers.iter().filter_map(|(peer, answer)| Some((peer, answer.as_ref().ok()?)))
}

fn cluster_of(answer: &Answer) -> Option<Id> {
    succession::cluster_of(answer.1.as_ref().ok()?)
}

/// Whether so many voters' addresses have passed to other members that the rest are no majority.
fn has_lost_majority(address: &str, id: u64, answers: &[Answer]) -> bool {
    let others = hellos(answers).filter_map(|(peer, hello)| Some((peer.as_str(), hello.identity.as_ref()?.member_id)));
    let occupants: BTreeMap<&str, u64> = others.chain([(address, id)]).collect();
    // A member that is behind may not have heard that they were replaced.
    let furthest =
        hellos(answers).map(|(_, hello)| hello).filter(|hello| hello.has_log).max_by_key(|hello| hello.applied);
    furthest.and_then(|hello| hello.membership.as_ref()).is_some_and(|membership| {
        let is_lost = |it: &&pb::Member| {
            occupants.contains_key(it.address.as_str()) && occupants.values().all(|&present| present != it.id)
        };
        let lost =
            |voters: &[u64]| membership.members.iter().filter(is_lost).filter(|it| voters.contains(&it.id)).count();
        membership.voter_sets.iter().any(|voters| lost(&voters.ids) * 2 >= voters.ids.len())
    })
}

/// What an empty member at `address` does, given what the other listed peers said.
fn decide(address: &str, listed: &[String], answers: &[Answer]) -> Decision {
    let is_replaced = |id: &Id| hellos(answers).any(|(_, hello)| hello.predecessors.contains(&id.0));
    let clusters: BTreeSet<Id> = answers.iter().filter_map(cluster_of).filter(|id| !is_replaced(id)).collect();
    match Vec::from_iter(clusters)[..] {
        [] => {}
        [cluster] => return Decision::Join(cluster),
        _ => return Decision::Wait("the peers belong to different clusters; correct cluster.peers".into()),
    }
    for (peer, answer) in answers {
        match answer {
            Err(cause) => return Decision::Wait(format!("{peer} does not answer: {cause}")),
            Ok(hello) if hello.peers != listed => {
                return Decision::Wait(format!(
                    "{peer} lists other peers, {:?}; make cluster.peers equal",
                    hello.peers
                ));
            }
            Ok(_) => {}
        }
    }
    match listed.first() {
        Some(first) if first != address => Decision::Wait(format!("{first} is to found the cluster")),
        _ => Decision::Found,
    }
}

pub struct Formation {
    /// Empty for a single member.
    pub address: String,
    /// `cluster.peers`, sorted. Empty for a single member.
    pub listed_peers: Vec<String>,
    pub node: RaftNode,
    pub folder: Arc<Folder>,
    pub dialler: Arc<Dialler>,
    pub router: Arc<Router>,
    pub leader: Arc<LeaderClient>,
    pub membership: Arc<MembershipChanger>,
    pub bucket: Option<Arc<Bucket>>,
}

impl Formation {
    /// Returns once this member has its place in an open cluster that has a leader.
    pub async fn run(self) -> Result<(), Fault> {
        let mut last_reason = String::new();
        while let Some(reason) = self.step().await? {
            if self.node.participation.has_left() {
                return Ok(());
            }
            if reason != last_reason {
                tracing::info!("waiting for the cluster: {reason}");
                last_reason = reason;
            }
            tokio::time::sleep(INTERVAL).await;
        }
        self.node.participation.set_placed();
        Ok(())
    }

    /// Does what can be done now, and says what is still awaited.
    async fn step(&self) -> Result<Option<String>, Fault> {
        let mut answers = self.ask_peers().await;
        let cluster = match (self.node.has_log(), self.folder.cluster_id()) {
            (true, Some(cluster)) => cluster,
            // A founder that was killed between its two writes.
            (true, None) => Id::random(),
            // Decided afresh until a leader has sent something, so that a member that waits can follow a recovery.
            (false, _)
                if answers.iter().all(|it| it.1.is_ok() && cluster_of(it).is_none())
                    && let Some(reason) = self.bucket_in_use().await =>
            {
                tokio::time::sleep(BUCKET_INTERVAL).await;
                return Ok(Some(reason));
            }
            (false, _) => match decide(&self.address, &self.listed_peers, &answers) {
                Decision::Wait(reason) => return Ok(Some(reason)),
                Decision::Join(cluster) => cluster,
                Decision::Found if self.node.raft.is_initialized().await.map_err(stopped)? => {
                    return Ok(Some("the cluster that this member was joining is gone; empty data_dir".into()));
                }
                Decision::Found => {
                    let alone = BTreeMap::from([(self.node.id, BasicNode::new(&self.address))]);
                    self.node.raft.initialize(alone).await.map_err(stopped)?;
                    Id::random()
                }
            },
        };
        if self.folder.cluster_id() != Some(cluster) {
            let folder = self.folder.clone();
            blocking(move || folder.set_cluster_id(cluster))
                .await
                .map_err(|error| Fault::at_start(&self.folder.path, &error))?;
            return Ok(Some(format!("taking a place in cluster {cluster}")));
        }
        answers.retain(|answer| cluster_of(answer).is_none_or(|theirs| theirs == cluster));

        let stored = self.node.membership();
        let membership = stored.membership();
        let wants_vote = self.listed_peers.is_empty() || self.listed_peers.contains(&self.address);
        let is_voter = |id: u64| membership.voter_ids().any(|voter| voter == id);
        let has_former_self =
            self.node.others().into_iter().any(|(id, address)| address == self.address && !is_voter(id));
        let is_placed = membership.get_node(&self.node.id).is_some_and(|node| node.addr == self.address)
            && membership.get_joint_config().len() == 1
            && (is_voter(self.node.id) || !(wants_vote || has_former_self));
        if !is_placed {
            return Ok(Some(self.ask_to_join(wants_vote, &answers).await));
        }
        if self.node.leader_id().is_none() {
            return Ok(Some("there is no leader yet".into()));
        }
        if self.leader.active_format() > 0 {
            return Ok(None);
        }
        let votes =
            |peer: &String| membership.voter_ids().any(|id| membership.get_node(&id).is_some_and(|n| n.addr == *peer));
        if let Some(absent) = self.listed_peers.iter().find(|peer| !votes(peer)) {
            return Ok(Some(format!("{absent} does not vote yet")));
        }
        let Some(format) = upgrade::common_format(&self.node, &self.dialler).await else {
            return Ok(Some("a member does not answer".into()));
        };
        // On any member but the leader this fails, and the leader's own attempt does the work.
        let opened = self.leader.propose_as_leader(Kind::Open(pb::Open { format })).await;
        Ok(opened.err().map(|_| "the leader has yet to open it".into()))
    }

    /// Why no cluster may be founded on this bucket.
    async fn bucket_in_use(&self) -> Option<String> {
        let bucket = self.bucket.as_ref()?;
        match bucket.owners().await {
            Ok(owners) => owners.current().map(|_| {
                format!(
                    "{} holds this provider's history; stop the members and run `pombal restore --from-bucket` on one, or \
                     set bucket.url to an empty prefix to begin anew",
                    bucket.url
                )
            }),
            Err(error) => Some(error.to_string()),
        }
    }

    async fn ask_peers(&self) -> Vec<Answer> {
        let provider = self.folder.identity().provider;
        let ask = async |peer: &String| {
            let answer = match self.dialler.hello(peer).await {
                Ok(hello) => match &hello.identity {
                    Some(identity) if identity.provider != provider => Err("it has another provider key".into()),
                    Some(identity) if identity.member_id == self.node.id => Err("it has this member's id".into()),
                    _ => Ok(hello),
                },
                Err(status) => Err(cause(&status)),
            };
            (peer.clone(), answer)
        };
        join_all(self.listed_peers.iter().filter(|peer| **peer != self.address).map(ask)).await
    }

    async fn ask_to_join(&self, voter: bool, answers: &[Answer]) -> String {
        let joiner = pb::Member { id: self.node.id, address: self.address.clone() };
        if self.node.is_leader() {
            let admitted = self.membership.admit(joiner, voter).await;
            return admitted.map_or_else(|status| cause(&status), |()| "recording this member's address".into());
        }
        if has_lost_majority(&self.address, self.node.id, answers) {
            return "the disks of most voters are gone, so no leader can admit this member; bring them back, or run \
                `pombal member recover` on a member that still has its data"
                .into();
        }
        // The leader need not be in our own list.
        let leaders = hellos(answers).filter_map(|(_, hello)| {
            hello.membership.as_ref()?.members.iter().find(|it| it.id == hello.leader).map(|it| (it.id, &it.address))
        });
        for (id, address) in BTreeSet::from_iter(leaders) {
            let Ok(mut client) = self.dialler.client(address, Traffic::Control) else { continue };
            let request = pb::JoinRequest { route: self.router.to(id), member: Some(joiner.clone()), voter };
            if within(BULK_CALL_TIMEOUT, client.join(request)).await.is_ok() {
                return "catching up with the leader".into();
            }
        }
        "no listed peer knows of a leader that can admit this member".into()
    }
}

fn stopped(error: impl std::fmt::Display) -> Fault {
    Fault::Stopped(error.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn listed() -> Vec<String> {
        ["a:1", "b:1", "c:1"].map(String::from).into()
    }

    fn answer(cluster_id: u64) -> Answer {
        let identity = Some(pb::Identity { cluster_id, ..Default::default() });
        ("peer".into(), Ok(HelloResponse { identity, peers: listed(), has_log: cluster_id != 0, ..Default::default() }))
    }

    #[test]
    fn only_the_first_peer_founds_and_only_when_all_are_empty_and_agree() {
        let silent = || ("peer".to_owned(), Err("refused".to_owned()));
        let other_list = ("peer".to_owned(), Ok(HelloResponse::default()));
        assert_eq!(decide("", &[], &[]), Decision::Found);
        assert_eq!(decide("a:1", &listed(), &[answer(0), answer(0)]), Decision::Found);
        assert_eq!(decide("a:1", &listed(), &[silent(), answer(7)]), Decision::Join(Id(7)));
        for (address, answers) in [
            ("b:1", [answer(0), answer(0)]),
            ("a:1", [answer(0), silent()]),
            ("a:1", [answer(0), other_list]),
            ("a:1", [answer(7), answer(8)]),
        ] {
            assert!(matches!(decide(address, &listed(), &answers), Decision::Wait(_)), "{address} {answers:?}");
        }
    }

    #[test]
    fn a_majority_is_lost_when_most_voters_addresses_have_new_ids() {
        let members = (1..).zip(listed()).map(|(id, address)| pb::Member { id, address }).collect();
        let membership = Some(pb::Membership { voter_sets: vec![pb::VoterSet { ids: vec![1, 2, 3] }], members });
        let at = |peer: &str, member_id, applied| {
            let identity = Some(pb::Identity { member_id, ..Default::default() });
            let membership = membership.clone().filter(|_| applied > 0);
            (
                peer.to_owned(),
                Ok(HelloResponse { identity, membership, applied, has_log: applied > 0, ..Default::default() }),
            )
        };
        assert!(has_lost_majority("a:1", 11, &[at("b:1", 12, 0), at("c:1", 3, 5)]));
        assert!(!has_lost_majority("a:1", 2, &[at("b:1", 3, 5), at("c:1", 1, 5)]), "they have only changed places");
        assert!(!has_lost_majority("a:1", 11, &[at("b:1", 2, 5), at("c:1", 3, 5)]));
        assert!(!has_lost_majority("a:1", 11, &[("b:1".into(), Err("down".into())), at("c:1", 3, 5)]));
    }
}
