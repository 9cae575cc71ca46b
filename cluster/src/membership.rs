//! The leader's side of every change of members or of leader.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use futures::future::join_all;
use openraft::{BasicNode, ChangeMembers, RaftMetrics, async_runtime::WatchReceiver};
use pombal_proto::archive as pb;
use pombal_store::Store;
use tokio::sync::Mutex;
use tonic::Status;

use crate::{
    addresses::Addresses,
    id::Id,
    peer::{call::unavailable, dialler::Dialler},
    presence::Presence,
    raft::Types,
    raft_node::RaftNode,
};

/// A learner may vote once it is within this many log entries of the leader.
const CAUGHT_UP_ENTRIES: u64 = 64;
const TRANSFER_TIMEOUT: Duration = Duration::from_secs(3);

pub struct MembershipChanger {
    node: RaftNode,
    store: Arc<Store>,
    dialler: Arc<Dialler>,
    presence: Arc<Presence>,
    /// Raft takes one change at a time.
    one_at_a_time: Mutex<()>,
}

/// What this member knows as the leader.
struct LeaderView(RaftMetrics<Types>);

impl LeaderView {
    fn of(node: &RaftNode) -> Result<LeaderView, Status> {
        let metrics = node.raft.metrics().borrow_watched().clone();
        metrics.replication.is_some().then_some(LeaderView(metrics)).ok_or_else(|| unavailable("it is not the leader"))
    }

    fn voters(&self) -> BTreeSet<u64> {
        self.0.membership_config.voter_ids().collect()
    }

    fn node(&self, id: u64) -> Result<&BasicNode, Status> {
        let node = self.0.membership_config.get_node(&id);
        node.ok_or_else(|| refusal(format!("there is no member {}; see `pombal member list`", Id(id))))
    }

    fn matched(&self, id: u64) -> Option<u64> {
        Some(self.0.replication.as_ref()?.get(&id)?.as_ref()?.index)
    }

    /// Asks afresh: a change that counts on a member that has just stopped would leave the cluster without a quorum.
    async fn answering(&self, dialler: &Dialler, addresses: &Addresses, ids: impl Iterator<Item = u64>) -> Vec<u64> {
        let ask = async |id: u64| {
            if id != self.0.id {
                let hello = dialler.hello_from(id, &addresses.of(id, &self.node(id).ok()?.addr)).await;
                hello.filter(|hello| hello.trouble() != pb::Trouble::Merging)?;
            }
            Some(id)
        };
        join_all(ids.map(ask).collect::<Vec<_>>()).await.into_iter().flatten().collect()
    }

    fn has_caught_up(&self, id: u64) -> bool {
        self.matched(id).is_some_and(|matched| matched + CAUGHT_UP_ENTRIES >= self.0.last_log_index.unwrap_or(0))
    }
}

fn refusal(text: impl Into<String>) -> Status {
    Status::failed_precondition(text)
}

impl MembershipChanger {
    pub fn new(node: RaftNode, store: Arc<Store>, dialler: Arc<Dialler>, presence: Arc<Presence>) -> MembershipChanger {
        MembershipChanger { node, store, dialler, presence, one_at_a_time: Mutex::default() }
    }

    /// Spawned, so that a caller that hangs up cannot leave the membership half changed.
    async fn change(
        self: &Arc<Self>,
        plan: impl FnOnce(&Self, LeaderView) -> Result<Option<ChangeMembers<u64, BasicNode>>, Status> + Send + 'static,
    ) -> Result<(), Status> {
        let changer = self.clone();
        let changing = tokio::spawn(async move {
            let _one_at_a_time =
                changer.one_at_a_time.try_lock().map_err(|_| unavailable("another change is under way"))?;
            let Some(change) = plan(&changer, LeaderView::of(&changer.node)?)? else { return Ok(()) };
            changer.node.raft.change_membership(change, false).await.map(drop).map_err(unavailable)
        });
        changing.await.map_err(unavailable)?
    }

    fn is_retired(&self, id: u64) -> bool {
        self.store.progress(|progress| progress.retired.contains(&id))
    }

    /// Moves `joiner` one step towards its place. It asks again until it is there.
    pub async fn admit(self: &Arc<Self>, joiner: pb::Member, voter: bool) -> Result<(), Status> {
        self.change(move |changer, view| {
            if changer.is_retired(joiner.id) {
                return Err(refusal("it has been removed"));
            }
            let node = BTreeMap::from([(joiner.id, BasicNode::new(&joiner.address))]);
            Ok(match view.node(joiner.id) {
                Err(_) => Some(ChangeMembers::AddNodes(node)),
                // Safe, because every call names the id that it is for.
                Ok(known) if known.addr != joiner.address => Some(ChangeMembers::SetNodes(node)),
                Ok(_) if !view.has_caught_up(joiner.id) => None,
                Ok(_) => Some(changer.take_place(&view, &joiner, voter)),
            })
        })
        .await
    }

    /// One step, so that the number of voters does not change when a wiped member comes back.
    fn take_place(&self, view: &LeaderView, joiner: &pb::Member, voter: bool) -> ChangeMembers<u64, BasicNode> {
        let others = view.0.membership_config.nodes().filter(|&(&id, _)| id != joiner.id && id != self.node.id);
        // A member that has only moved away is nobody's predecessor.
        let was_there = |&(&id, node): &(&u64, &BasicNode)| self.node.addresses.of(id, &node.addr) == joiner.address;
        let predecessors = others.filter(was_there).map(|(&id, _)| id);
        let (old_voters, old_learners) = predecessors.partition(|id| view.voters().contains(id));
        ChangeMembers::Batch(vec![
            ChangeMembers::AddVoterIds(BTreeSet::from_iter(voter.then_some(joiner.id))),
            ChangeMembers::RemoveVoters(old_voters),
            ChangeMembers::RemoveNodes(old_learners),
        ])
    }

    pub async fn promote(self: &Arc<Self>, id: u64) -> Result<(), Status> {
        let is_up = !LeaderView::of(&self.node)?
            .answering(&self.dialler, &self.node.addresses, [id].into_iter())
            .await
            .is_empty();
        self.change(move |changer, view| {
            let learner = pb::Member { id, address: view.node(id)?.addr.clone() };
            let is_fit = view.voters().contains(&id) || (is_up && view.has_caught_up(id));
            if !is_fit {
                return Err(unavailable(format!(
                    "member {} is down or has not caught up; try again when it has",
                    Id(id)
                )));
            }
            Ok(Some(changer.take_place(&view, &learner, true)))
        })
        .await
    }

    pub async fn remove(self: &Arc<Self>, id: u64) -> Result<(), Status> {
        if self.is_retired(id) {
            return Ok(());
        }
        let view = LeaderView::of(&self.node)?;
        view.node(id)?;
        let rest: Vec<u64> = view.voters().into_iter().filter(|&voter| voter != id).collect();
        if rest.is_empty() {
            return Err(refusal("that is the last voter"));
        }
        let alive = view.answering(&self.dialler, &self.node.addresses, rest.iter().copied()).await.len();
        if alive * 2 <= rest.len() {
            let cure = "start them, or remove a voter that is down first";
            return Err(refusal(format!(
                "only {alive} of the other {} voters answer, which is no majority; {cure}",
                rest.len()
            )));
        }
        if id == self.node.id {
            self.hand_over(None).await?;
            return Err(unavailable("it has handed over the leadership"));
        }
        self.change(move |_, view| {
            let ids = BTreeSet::from([id]);
            Ok(Some(if view.voters().contains(&id) {
                ChangeMembers::RemoveVoters(ids)
            } else {
                ChangeMembers::RemoveNodes(ids)
            }))
        })
        .await
    }

    /// Makes another voter the leader: the one named, or else the one that is furthest on.
    pub async fn hand_over(&self, to: Option<u64>) -> Result<(), Status> {
        let view = LeaderView::of(&self.node)?;
        let voters = view.voters();
        let fit = view
            .answering(
                &self.dialler,
                &self.node.addresses,
                voters.iter().copied().filter(|&id| id != self.node.id && self.presence.is_live(id)),
            )
            .await;
        let fit = fit.into_iter();
        let successor = match to {
            Some(id) if id == self.node.id => return Ok(()),
            Some(id) if !voters.contains(&id) => {
                view.node(id)?;
                return Err(refusal(format!("member {} is a learner; promote it first", Id(id))));
            }
            Some(id) => {
                fit.clone().find(|&it| it == id).ok_or_else(|| refusal(format!("member {} does not answer", Id(id))))?
            }
            None => fit.max_by_key(|&id| view.matched(id)).ok_or_else(|| refusal("no other voter answers"))?,
        };
        self.node.raft.trigger().transfer_leader(successor).await.map_err(unavailable)?;
        let has_passed = |leader: u64| to.map_or(leader != self.node.id, |wanted| leader == wanted);
        let wait = self.node.raft.wait(Some(TRANSFER_TIMEOUT));
        let passed = wait.metrics(|metrics| metrics.current_leader.is_some_and(has_passed), "a new leader").await;
        passed.map(drop).map_err(|_| unavailable(format!("member {} did not take over", Id(successor))))
    }
}
