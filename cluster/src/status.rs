//! The cluster as one member sees it.

use futures::future::join_all;
use pombal_proto::archive::HelloResponse;

use crate::{Id, peer::Dialler};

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
    /// Rows that wait on its disk for a quorum. `None` if it did not answer.
    pub spool_bytes: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Leader,
    Follower,
    Learner,
}

/// `own` is the hello of the member whose view this is.
pub async fn gather(dialler: &Dialler, own: HelloResponse) -> Status {
    let (identity, membership) = (own.identity.clone().unwrap_or_default(), own.membership.clone().unwrap_or_default());
    let members = membership.members.iter().map(async |member| {
        let hello = match member.id == identity.member_id {
            true => Some(own.clone()),
            false => dialler.hello(&member.address).await.ok(),
        };
        let hello = hello.filter(|hello| hello.identity.as_ref().is_some_and(|it| it.member_id == member.id));
        let role = if own.leader == member.id {
            Role::Leader
        } else if membership.voter_sets.iter().any(|voters| voters.ids.contains(&member.id)) {
            Role::Follower
        } else {
            Role::Learner
        };
        let (applied, spool_bytes) = hello.map(|hello| (hello.applied, hello.spool_bytes)).unzip();
        MemberStatus { id: Id(member.id), address: member.address.clone(), role, applied, spool_bytes }
    });
    let mut members = join_all(members.collect::<Vec<_>>()).await;
    members.sort_by(|a, b| (&a.address, a.id).cmp(&(&b.address, b.id)));
    Status {
        cluster_id: Id::known(identity.cluster_id),
        member_id: Id(identity.member_id),
        leader: Id::known(own.leader),
        members,
    }
}
