//! How members become a cluster, with no operator in the loop.
//!
//! An empty member asks everyone in `cluster.peers`. If any of them is in a cluster, it joins that one: as a learner,
//! and once it has caught up as a voter, in place of any older id at its address. Only the peer whose address sorts
//! first founds a cluster, and only when all the others say that they are empty and have the same list. So a wiped
//! first member can never found a second cluster beside a live one. A new cluster opens once all its peers vote.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use futures::future::join_all;
use openraft::{BasicNode, ChangeMembers, async_runtime::WatchReceiver};
use pombal_proto::archive::{self as pb, FORMAT, HelloResponse, command::Kind};

use crate::{
    Fault, Id,
    error::blocking,
    limits::BULK_CALL_TIMEOUT,
    member::Member,
    peer::{self, Lane, within},
};

const INTERVAL: Duration = Duration::from_millis(200);
/// A learner may vote once it is within this many log entries of the leader.
const CAUGHT_UP_ENTRIES: u64 = 64;

/// One listed peer's address, and its answer or why there was none.
type Answer = (String, Result<HelloResponse, String>);

#[derive(Debug, PartialEq)]
enum Decision {
    Found,
    Join(Id),
    Wait(String),
}

fn cluster_of(answer: &Answer) -> Option<Id> {
    Some(Id(answer.1.as_ref().ok()?.identity.as_ref()?.cluster_id)).filter(|id| id.0 != 0)
}

/// What an empty member at `address` does, given what the other listed peers said.
fn decide(address: &str, listed: &[String], answers: &[Answer]) -> Decision {
    let clusters: BTreeSet<Id> = answers.iter().filter_map(cluster_of).collect();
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

/// The cluster that most listed peers are in, if it is not ours.
fn outvoted_by(ours: Id, listed: usize, answers: &[Answer]) -> Option<Id> {
    let clusters = || answers.iter().filter_map(cluster_of);
    clusters().find(|&theirs| theirs != ours && clusters().filter(|&id| id == theirs).count() * 2 > listed)
}

/// Returns once this member has its place in an open cluster that has a leader.
pub async fn run(member: Arc<Member>) -> Result<(), Fault> {
    let mut last_reason = String::new();
    while let Some(reason) = step(&member).await? {
        if reason != last_reason {
            tracing::info!("waiting for the cluster: {reason}");
            last_reason = reason;
        }
        tokio::time::sleep(INTERVAL).await;
    }
    Ok(())
}

/// Does what can be done now, and says what is still awaited.
async fn step(member: &Arc<Member>) -> Result<Option<String>, Fault> {
    let answers = ask_peers(member).await;
    let Some(cluster) = member.folder.cluster_id() else {
        // A founder that was killed between its two writes has a log, and no cluster id yet.
        let has_founded = member.raft.is_initialized().await.map_err(stopped)?;
        let cluster = match decide(&member.address, &member.listed_peers, &answers) {
            _ if has_founded => Id::random(),
            Decision::Wait(reason) => return Ok(Some(reason)),
            Decision::Join(cluster) => cluster,
            Decision::Found => {
                let alone = BTreeMap::from([(member.id, BasicNode::new(&member.address))]);
                member.raft.initialize(alone).await.map_err(stopped)?;
                Id::random()
            }
        };
        let folder = member.folder.clone();
        blocking(move || folder.set_cluster_id(cluster)).await.map_err(stopped)?;
        return Ok(Some(format!("taking a place in cluster {cluster}")));
    };
    if let Some(theirs) = outvoted_by(cluster, member.listed_peers.len(), &answers) {
        return Err(Fault::OtherCluster { folder: member.folder.path.clone(), ours: cluster, theirs });
    }

    let stored = member.membership();
    let membership = stored.membership();
    let wants_vote = member.listed_peers.is_empty() || member.listed_peers.contains(&member.address);
    let is_placed = membership.get_node(&member.id).is_some_and(|node| node.addr == member.address)
        && membership.get_joint_config().len() == 1
        && (!wants_vote || membership.voter_ids().any(|id| id == member.id));
    if !is_placed {
        return Ok(Some(ask_to_join(member, wants_vote, &answers).await));
    }
    if member.leader_id().is_none() {
        return Ok(Some("there is no leader yet".into()));
    }
    if member.rows.applied().borrow().is_open {
        return Ok(None);
    }
    let votes =
        |peer: &String| membership.voter_ids().any(|id| membership.get_node(&id).is_some_and(|n| n.addr == *peer));
    if let Some(absent) = member.listed_peers.iter().find(|peer| !votes(peer)) {
        return Ok(Some(format!("{absent} does not vote yet")));
    }
    // On any member but the leader this fails, and the leader's own attempt does the work.
    let opened = member.propose_as_leader(Kind::Open(pb::Open { format: FORMAT })).await;
    Ok(opened.err().map(|_| "the leader has yet to open it".into()))
}

async fn ask_peers(member: &Member) -> Vec<Answer> {
    let provider = member.folder.identity().provider;
    let ask = async |peer: &String| {
        let answer = match member.peers.hello(peer).await {
            Ok(hello) => match &hello.identity {
                Some(identity) if identity.provider != provider => Err("it has another provider key".into()),
                Some(identity) if identity.member_id == member.id => Err("it has this member's id".into()),
                _ => Ok(hello),
            },
            Err(status) => Err(peer::cause(&status)),
        };
        (peer.clone(), answer)
    };
    join_all(member.listed_peers.iter().filter(|peer| **peer != member.address).map(ask)).await
}

async fn ask_to_join(member: &Arc<Member>, voter: bool, answers: &[Answer]) -> String {
    let joiner = pb::Member { id: member.id, address: member.address.clone() };
    if member.raft.is_leader() {
        return admit(member.clone(), joiner, voter).await.err().unwrap_or("recording this member's address".into());
    }
    for (peer, answer) in answers {
        let Ok(HelloResponse { identity: Some(identity), .. }) = answer else { continue };
        let Ok(mut client) = member.peers.client(peer, Lane::Control) else { continue };
        let request =
            pb::JoinRequest { route: member.peers.route(identity.member_id), member: Some(joiner.clone()), voter };
        if within(BULK_CALL_TIMEOUT, client.join(request)).await.is_ok() {
            return "catching up with the leader".into();
        }
    }
    "no listed peer is a leader that can admit this member".into()
}

/// The leader's side: moves `joiner` one step towards its place. It asks again until it is there.
pub async fn admit(member: Arc<Member>, joiner: pb::Member, voter: bool) -> Result<(), String> {
    let _one_at_a_time = member.admission.try_lock().map_err(|_| "another member is being admitted")?;
    let metrics = member.raft.metrics().borrow_watched().clone();
    let replication = metrics.replication.ok_or("this member is not the leader")?;
    let membership = metrics.membership_config.membership();
    let node = BTreeMap::from([(joiner.id, BasicNode::new(&joiner.address))]);
    let predecessors: BTreeSet<u64> = membership
        .nodes()
        .filter(|&(&id, node)| id != joiner.id && id != member.id && node.addr == joiner.address)
        .map(|(&id, _)| id)
        .collect();
    let change = match membership.get_node(&joiner.id) {
        None => ChangeMembers::AddNodes(node),
        // Safe, because every call names the id that it is for.
        Some(known) if known.addr != joiner.address => ChangeMembers::SetNodes(node),
        Some(_) => {
            let Some(Some(matched)) = replication.get(&joiner.id) else { return Ok(()) };
            if matched.index + CAUGHT_UP_ENTRIES < metrics.last_log_index.unwrap_or(0) {
                return Ok(());
            }
            let (old_voters, old_learners) =
                predecessors.iter().partition(|&&old| membership.voter_ids().any(|id| id == old));
            let promoted = BTreeSet::from_iter(voter.then_some(joiner.id));
            ChangeMembers::Batch(vec![
                ChangeMembers::AddVoterIds(promoted),
                ChangeMembers::RemoveVoters(old_voters),
                ChangeMembers::RemoveNodes(old_learners),
            ])
        }
    };
    member.raft.change_membership(change, false).await.map(drop).map_err(|error| error.to_string())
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
        ("peer".into(), Ok(HelloResponse { identity, peers: listed(), ..Default::default() }))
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
    fn only_a_majority_makes_our_folder_the_foreign_one() {
        assert_eq!(outvoted_by(Id(1), 3, &[answer(2), answer(2)]), Some(Id(2)));
        assert_eq!(outvoted_by(Id(1), 3, &[answer(2), answer(1)]), None);
        assert_eq!(outvoted_by(Id(1), 3, &[answer(0), answer(0)]), None);
    }
}
