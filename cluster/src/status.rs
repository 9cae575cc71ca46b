//! The cluster as one member sees it.

use futures::future::join_all;

use crate::{Id, member::Member};

#[derive(Clone, Debug)]
pub struct Status {
    /// `None` until this member has founded or found a cluster.
    pub cluster_id: Option<Id>,
    pub member_id: Id,
    pub leader: Option<Id>,
    /// Sorted by address.
    pub members: Vec<MemberStatus>,
}

#[derive(Clone, Debug)]
pub struct MemberStatus {
    pub id: Id,
    /// Empty for a single member.
    pub address: String,
    pub role: Role,
    /// The last log index that it has applied. `None` if it did not answer.
    pub applied: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Leader,
    Follower,
    Learner,
}

pub async fn gather(member: &Member) -> Status {
    let (membership, leader) = (member.membership(), member.leader_id());
    let members = membership.nodes().map(async |(&id, node)| {
        let applied = if id == member.id {
            Some(member.rows.applied().borrow().index)
        } else {
            let hello = member.peers.hello(&node.addr).await.ok();
            hello
                .filter(|hello| hello.identity.as_ref().is_some_and(|it| it.member_id == id))
                .map(|hello| hello.applied)
        };
        let role = if leader == Some(id) {
            Role::Leader
        } else if membership.voter_ids().any(|voter| voter == id) {
            Role::Follower
        } else {
            Role::Learner
        };
        MemberStatus { id: Id(id), address: node.addr.clone(), role, applied }
    });
    let mut members = join_all(members.collect::<Vec<_>>()).await;
    members.sort_by(|a, b| (&a.address, a.id).cmp(&(&b.address, b.id)));
    Status { cluster_id: member.folder.cluster_id(), member_id: Id(member.id), leader: leader.map(Id), members }
}
