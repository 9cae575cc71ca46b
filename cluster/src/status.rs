//! The cluster as one member sees it.

use std::time::Duration;

use bytes::Bytes;
use futures::future::join_all;
use pombal_proto::archive::{
    BucketReport, FIRST_FORMAT, HelloResponse, Identity, MemberSettings, PayloadTotals, Trouble,
};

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
    /// The clusters that this one was recovered or restored from.
    pub predecessors: Vec<u64>,
    pub payloads: PayloadTotals,
    /// Listed peers that answer for another cluster. Only the operator's view has them.
    pub outsiders: Vec<(String, Id)>,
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
    pub trouble: Trouble,
    /// How far its free space is into `disk.reserve`. Zero if it is not, or did not answer.
    pub disk_pressure: u32,
    /// As it last declared them. `None` if it never has.
    pub settings: Option<MemberSettings>,
    /// How long the oldest erased message that may still be on its disk has been there.
    pub unscrubbed_for: Duration,
    /// `None` if it has no bucket, or did not answer.
    pub bucket: Option<BucketReport>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Leader,
    Follower,
    Learner,
}

impl Status {
    /// That of the member with the least room, who decides for all.
    pub fn disk_pressure(&self) -> u32 {
        self.members.iter().map(|member| member.disk_pressure).max().unwrap_or(0)
    }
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
        let is_it = |it: &Identity| (it.cluster_id, it.member_id) == (identity.cluster_id, member.id);
        let hello = hello.filter(|hello| hello.identity.as_ref().is_some_and(is_it));
        let declaration = hello.as_ref().unwrap_or(&own).declarations.iter().find(|it| it.member_id == member.id);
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
            trouble: hello.as_ref().map_or(Trouble::None, HelloResponse::trouble),
            disk_pressure: hello.as_ref().map_or(0, |hello| hello.disk_pressure),
            settings: declaration.and_then(|it| it.settings.clone()),
            unscrubbed_for: Duration::from_secs(hello.as_ref().map_or(0, |hello| hello.unscrubbed_seconds)),
            bucket: hello.as_ref().and_then(|hello| hello.bucket.clone()),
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
        payloads: own.payloads.unwrap_or_default(),
        predecessors: own.predecessors,
        outsiders: Vec::new(),
    }
}
