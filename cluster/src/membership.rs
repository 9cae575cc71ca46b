//! The leader's side of every change of members or of leader.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use futures::future::join_all;
use openraft::{BasicNode, ChangeMembers, RaftMetrics, async_runtime::WatchReceiver};
use pombal_proto::archive as pb;
use tonic::Status;

use crate::{Id, member::Member, peer::unavailable, raft::Types};

/// A learner may vote once it is within this many log entries of the leader.
const CAUGHT_UP_ENTRIES: u64 = 64;
const TRANSFER_PATIENCE: Duration = Duration::from_secs(3);

/// What this member knows as the leader.
struct Leading(RaftMetrics<Types>);

impl Leading {
    fn of(member: &Member) -> Result<Leading, Status> {
        let metrics = member.raft.metrics().borrow_watched().clone();
        metrics.replication.is_some().then_some(Leading(metrics)).ok_or_else(|| unavailable("it is not the leader"))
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
    async fn answering(&self, member: &Member, ids: impl Iterator<Item = u64>) -> Vec<u64> {
        let ask = async |id: u64| {
            if id != member.id {
                let hello = member.peers.dialler.hello(&self.node(id).ok()?.addr).await.ok()?;
                hello.identity.filter(|identity| identity.member_id == id)?;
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

/// Raft takes one change at a time. Spawned, so that a caller that hangs up cannot leave the membership half changed.
async fn change(
    member: &Arc<Member>,
    plan: impl FnOnce(&Member, Leading) -> Result<Option<ChangeMembers<u64, BasicNode>>, Status> + Send + 'static,
) -> Result<(), Status> {
    let member = member.clone();
    let changing = tokio::spawn(async move {
        let _one_at_a_time = member.admission.try_lock().map_err(|_| unavailable("another change is under way"))?;
        let Some(change) = plan(&member, Leading::of(&member)?)? else { return Ok(()) };
        member.raft.change_membership(change, false).await.map(drop).map_err(unavailable)
    });
    changing.await.map_err(unavailable)?
}

fn is_retired(member: &Member, id: u64) -> bool {
    member.rows.progress(|progress| progress.retired.contains(&id))
}

/// Moves `joiner` one step towards its place. It asks again until it is there.
pub async fn admit(member: &Arc<Member>, joiner: pb::Member, voter: bool) -> Result<(), Status> {
    change(member, move |member, leading| {
        if is_retired(member, joiner.id) {
            return Err(refusal("it has been removed"));
        }
        let node = BTreeMap::from([(joiner.id, BasicNode::new(&joiner.address))]);
        Ok(match leading.node(joiner.id) {
            Err(_) => Some(ChangeMembers::AddNodes(node)),
            // Safe, because every call names the id that it is for.
            Ok(known) if known.addr != joiner.address => Some(ChangeMembers::SetNodes(node)),
            Ok(_) if !leading.has_caught_up(joiner.id) => None,
            Ok(_) => Some(take_place(member, &leading, &joiner, voter)),
        })
    })
    .await
}

/// One step, so that the number of voters does not change when a wiped member comes back.
fn take_place(member: &Member, leading: &Leading, joiner: &pb::Member, voter: bool) -> ChangeMembers<u64, BasicNode> {
    let others = leading.0.membership_config.nodes().filter(|&(&id, _)| id != joiner.id && id != member.id);
    let predecessors = others.filter(|(_, node)| node.addr == joiner.address).map(|(&id, _)| id);
    let (old_voters, old_learners) = predecessors.partition(|id| leading.voters().contains(id));
    ChangeMembers::Batch(vec![
        ChangeMembers::AddVoterIds(BTreeSet::from_iter(voter.then_some(joiner.id))),
        ChangeMembers::RemoveVoters(old_voters),
        ChangeMembers::RemoveNodes(old_learners),
    ])
}

pub async fn promote(member: &Arc<Member>, id: u64) -> Result<(), Status> {
    let is_up = !Leading::of(member)?.answering(member, [id].into_iter()).await.is_empty();
    change(member, move |member, leading| {
        let learner = pb::Member { id, address: leading.node(id)?.addr.clone() };
        let is_fit = leading.voters().contains(&id) || (is_up && leading.has_caught_up(id));
        if !is_fit {
            return Err(unavailable(format!("member {} is down or has not caught up; try again when it has", Id(id))));
        }
        Ok(Some(take_place(member, &leading, &learner, true)))
    })
    .await
}

pub async fn remove(member: &Arc<Member>, id: u64) -> Result<(), Status> {
    if is_retired(member, id) {
        return Ok(());
    }
    let leading = Leading::of(member)?;
    leading.node(id)?;
    let rest: Vec<u64> = leading.voters().into_iter().filter(|&voter| voter != id).collect();
    if rest.is_empty() {
        return Err(refusal("that is the last voter"));
    }
    let alive = leading.answering(member, rest.iter().copied()).await.len();
    if alive * 2 <= rest.len() {
        let cure = "start them, or remove a voter that is down first";
        return Err(refusal(format!(
            "only {alive} of the other {} voters answer, which is no majority; {cure}",
            rest.len()
        )));
    }
    if id == member.id {
        hand_over(member, None).await?;
        return Err(unavailable("it has handed over the leadership"));
    }
    change(member, move |_, leading| {
        let ids = BTreeSet::from([id]);
        Ok(Some(if leading.voters().contains(&id) {
            ChangeMembers::RemoveVoters(ids)
        } else {
            ChangeMembers::RemoveNodes(ids)
        }))
    })
    .await
}

/// Makes another voter the leader: the one named, or else the one that is furthest on.
pub async fn hand_over(member: &Member, to: Option<u64>) -> Result<(), Status> {
    let leading = Leading::of(member)?;
    let voters = leading.voters();
    let fit =
        leading.answering(member, voters.iter().copied().filter(|&id| id != member.id && member.reaches(id))).await;
    let fit = fit.into_iter();
    let successor = match to {
        Some(id) if id == member.id => return Ok(()),
        Some(id) if !voters.contains(&id) => {
            leading.node(id)?;
            return Err(refusal(format!("member {} is a learner; promote it first", Id(id))));
        }
        Some(id) => {
            fit.clone().find(|&it| it == id).ok_or_else(|| refusal(format!("member {} does not answer", Id(id))))?
        }
        None => fit.max_by_key(|&id| leading.matched(id)).ok_or_else(|| refusal("no other voter answers"))?,
    };
    member.raft.trigger().transfer_leader(successor).await.map_err(unavailable)?;
    let has_passed = |leader: u64| to.map_or(leader != member.id, |wanted| leader == wanted);
    let wait = member.raft.wait(Some(TRANSFER_PATIENCE));
    let passed = wait.metrics(|metrics| metrics.current_leader.is_some_and(has_passed), "a new leader").await;
    passed.map(drop).map_err(|_| unavailable(format!("member {} did not take over", Id(successor))))
}
