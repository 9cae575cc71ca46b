//! What a member says of itself, to `pombal status` and on the status page.

use pombal_cluster::{Catalog, MemberStatus, Role, Status};
use pombal_proto::archive::Observations;
use prost::Message;
use serde::{Deserialize, Serialize};

use super::Admin;
use crate::observations::{describe_clock_error, describe_gap};

#[derive(Serialize, Deserialize)]
pub struct Report {
    pub provider: String,
    pub cluster_id: Option<String>,
    pub member_id: String,
    pub leader: Option<String>,
    pub members: Vec<MemberReport>,
    /// Streams that are assigned to the provider.
    pub streams: usize,
    pub overlay: OverlayReport,
    /// The format that the cluster uses.
    pub format: u32,
    pub chain: ChainReport,
}

#[derive(Serialize, Deserialize)]
pub struct ChainReport {
    /// What the search for assignments has yet to do. `None` once it is complete.
    pub search_gap: Option<String>,
    pub unsearched_blocks: u64,
    /// Rows that were stored during an outage, and have yet to be judged.
    pub unverified_rows: u64,
    /// Those of which the chain can no longer say whether they were allowed.
    pub undecidable_rows: u64,
}

#[derive(Serialize, Deserialize)]
pub struct MemberReport {
    pub id: String,
    pub address: String,
    pub role: String,
    pub applied: Option<u64>,
    /// Log entries behind the member that is furthest on.
    pub lag: Option<u64>,
    /// Messages that wait on its disk for a quorum.
    pub spool_bytes: Option<u64>,
    /// By how many milliseconds its machine's clock is fast. Zero unless it uses the others' time instead.
    pub clock_error: i64,
}

#[derive(Serialize, Deserialize)]
pub struct OverlayReport {
    pub connections: usize,
    pub partitions: usize,
    pub announced: usize,
}

/// Each member whose clock is wrong, in words.
pub fn wrong_clocks(members: &[MemberReport]) -> Vec<String> {
    let describe =
        |it: &MemberReport| Some(format!("the clock of {} is {}", it.address, describe_clock_error(it.clock_error)?));
    members.iter().filter_map(describe).collect()
}

pub fn member_reports(cluster: &Status) -> Vec<MemberReport> {
    let furthest = cluster.members.iter().filter_map(|member| member.applied).max().unwrap_or(0);
    let report = |&MemberStatus { id, ref address, role, applied, spool_bytes, ref observations, .. }| {
        let role = match (applied, role) {
            (None, _) => "unreachable",
            (_, Role::Leader) => "leader",
            (_, Role::Follower) => "follower",
            (_, Role::Learner) => "learner",
        };
        let lag = applied.map(|applied| furthest - applied);
        let clock_error = Observations::decode(observations.clone()).unwrap_or_default().clock_error;
        let (id, address, role) = (id.to_string(), address.clone(), role.into());
        MemberReport { id, address, role, applied, lag, spool_bytes, clock_error }
    };
    cluster.members.iter().map(report).collect()
}

pub async fn gather(admin: &Admin) -> Report {
    let (cluster, overlay) = (admin.cluster.status().await, admin.overlay.status());
    let (observations, unverified) = (admin.observations.get(), admin.cluster.with_catalog(Catalog::unverified_total));
    Report {
        format: cluster.format,
        chain: ChainReport {
            search_gap: describe_gap(&observations),
            unsearched_blocks: observations.unsearched_blocks,
            unverified_rows: unverified.waiting,
            undecidable_rows: unverified.undecidable,
        },
        provider: admin.provider.to_string(),
        cluster_id: cluster.cluster_id.map(|id| id.to_string()),
        member_id: cluster.member_id.to_string(),
        leader: cluster.leader.map(|id| id.to_string()),
        members: member_reports(&cluster),
        streams: admin.streams.all().values().filter(|facts| facts.assigned).count(),
        overlay: OverlayReport {
            connections: overlay.connections,
            partitions: overlay.partitions,
            announced: overlay.announced,
        },
    }
}
