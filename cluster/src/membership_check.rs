//! Whether this member is still part of the cluster that the others are in.
//!
//! It is not if its cluster has been replaced, if its history has forked from the leader's, or if it has been removed.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use pombal_proto::{
    HistoryMatch,
    archive::{HelloResponse, ReadIndexRequest},
};
use tokio::time::Instant;
use tonic::{Code, Status};

use crate::{
    error::{Fault, FaultLatch},
    id::Id,
    limits::CONTROL_CALL_TIMEOUT,
    peer::{
        call::within,
        dialler::{Dialler, Traffic},
        route::Router,
    },
    raft_node::RaftNode,
    succession::{self, Verdict},
};

/// Four heartbeats.
const LEADER_SILENCE_MAX: Duration = Duration::from_secs(1);

/// What the other members have said, by address, each with the time halfway between the question and the answer.
pub type Answers = BTreeMap<String, (Result<HelloResponse, Status>, Instant)>;

pub struct MembershipCheck {
    pub node: RaftNode,
    pub dialler: Arc<Dialler>,
    pub router: Arc<Router>,
    pub latch: FaultLatch,
}

impl MembershipCheck {
    /// Only a leader with a majority can say, since without one nobody knows which side of a fork is the cluster. It may
    /// be a member that this one has never heard of.
    async fn compare_with_leader(&self, answers: &Answers) -> HistoryMatch {
        let MembershipCheck { node, dialler, router, .. } = self;
        if node.participation.has_heard_leader_within(LEADER_SILENCE_MAX) {
            return HistoryMatch::Unknown;
        }
        let cluster_id = router.folder.identity().cluster_id;
        for (address, (answer, _)) in answers {
            let Ok(HelloResponse { identity: Some(identity), leader, .. }) = answer else { continue };
            if (identity.cluster_id, identity.member_id) != (cluster_id, *leader) {
                continue;
            }
            let Ok(mut client) = dialler.client(address, Traffic::Control) else { continue };
            let request = ReadIndexRequest { route: router.with_all_epochs(*leader), witness: None };
            match within(CONTROL_CALL_TIMEOUT, client.read_index(request)).await {
                Ok(_) => return HistoryMatch::Same,
                Err(status) if status.code() == Code::Aborted => return HistoryMatch::Forked,
                Err(_) => {}
            }
        }
        HistoryMatch::Unknown
    }

    /// Has this member leave or stop, if the answers call for that.
    pub async fn run(&self, answers: &Answers) {
        let MembershipCheck { node, router, latch, .. } = self;
        if node.participation.has_left() || !node.has_log() {
            return;
        }
        let identity = router.folder.identity();
        let predecessors = router.store.progress(|progress| progress.predecessors.clone());
        let hellos: Vec<_> = answers.values().filter_map(|(answer, _)| answer.as_ref().ok()).collect();
        let voters = node.membership().membership().voter_ids().count();
        match succession::judge(&identity, &predecessors, voters, node.listed_voters, &hellos) {
            Verdict::MergeInto(successor) => {
                return node
                    .participation
                    .leave(successor, "this member's cluster has been replaced by a recovery or a restore");
            }
            Verdict::Foreign(theirs) => {
                let (folder, ours) = (router.folder.path.clone(), Id(identity.cluster_id));
                return latch.raise(Fault::OtherCluster { folder, ours, theirs });
            }
            Verdict::Stay => {}
        }
        let has_removed_us = |hello: &&HelloResponse| {
            hello.identity.as_ref().is_some_and(|it| it.cluster_id == identity.cluster_id)
                && hello.retired.contains(&node.id)
        };
        match self.compare_with_leader(answers).await {
            HistoryMatch::Forked => {
                let reason =
                    "this member has committed entries that its leader lacks, as after an old data folder was put back";
                node.participation.leave(Id(identity.cluster_id), reason);
            }
            // Its operator is told to empty the folder, so it must be sure to hold nothing that the cluster lacks.
            HistoryMatch::Same if hellos.iter().any(has_removed_us) => {
                latch.raise(Fault::Removed(router.folder.path.clone()))
            }
            HistoryMatch::Same | HistoryMatch::Unknown => {}
        }
    }
}
