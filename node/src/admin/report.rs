//! What a member says of itself, to `pombal status` and on the status page.

use pombal_cluster::{MemberStatus, Role, Status};
use serde::{Deserialize, Serialize};

use super::Admin;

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
}

#[derive(Serialize, Deserialize)]
pub struct OverlayReport {
    pub connections: usize,
    pub partitions: usize,
    pub announced: usize,
}

pub fn member_reports(cluster: &Status) -> Vec<MemberReport> {
    let furthest = cluster.members.iter().filter_map(|member| member.applied).max().unwrap_or(0);
    let report = |&MemberStatus { id, ref address, role, applied, spool_bytes }| {
        let role = match (applied, role) {
            (None, _) => "unreachable",
            (_, Role::Leader) => "leader",
            (_, Role::Follower) => "follower",
            (_, Role::Learner) => "learner",
        };
        let lag = applied.map(|applied| furthest - applied);
        MemberReport { id: id.to_string(), address: address.clone(), role: role.into(), applied, lag, spool_bytes }
    };
    cluster.members.iter().map(report).collect()
}

pub async fn gather(admin: &Admin) -> Report {
    let (cluster, overlay) = (admin.cluster.status().await, admin.overlay.status());
    Report {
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
