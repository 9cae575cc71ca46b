//! The cluster as one member sees it.

use bytes::Bytes;
use futures::future::join_all;
use pombal_proto::archive::{FIRST_FORMAT, HelloResponse};

use crate::{id::Id, peer::dialler::Dialler};

#[derive(Clone, Debug)]
pub struct Status {
    /// `None` until this member has founded or found a cluster.
    pub cluster_id: Option<Id>,
    pub member_id: Id,
    pub leader: Option<Id>,
    /// The format that the cluster uses.
    pub format: u32,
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
    /// The newest format that its release knows. `None` if it did not answer.
    pub format_max: Option<u32>,
    /// What it last passed to [`crate::Cluster::set_observations`].
    pub observations: Bytes,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Leader,
    Follower,
    Learner,
}

/// `own` is the hello of the member whose view this is.
pub async fn gather(dialler: &Dialler, own: HelloResponse) -> Status {
    let identity = own.identity.clone().unwrap_or_default();
    let membership = own.membership.clone().unwrap_or_default();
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
        MemberStatus {
            id: Id(member.id),
            address: member.address.clone(),
            role,
            applied: hello.as_ref().map(|hello| hello.applied),
            spool_bytes: hello.as_ref().map(|hello| hello.spool_bytes),
            format_max: hello.as_ref().map(|hello| hello.format_max),
            observations: hello.unwrap_or_default().observations,
        }
    });
    let mut members = join_all(members.collect::<Vec<_>>()).await;
    members.sort_by(|a, b| (&a.address, a.id).cmp(&(&b.address, b.id)));
    Status {
        cluster_id: Id::known(identity.cluster_id),
        member_id: Id(identity.member_id),
        leader: Id::known(own.leader),
        format: own.active_format.max(FIRST_FORMAT),
        members,
    }
}
