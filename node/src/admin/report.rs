//! What a member says of itself, to `pombal status` and on the status page.

use bytesize::ByteSize;
use pombal_cluster::{Catalog, MemberStatus, Role, Status, worker::WorkerStatus};
use pombal_proto::archive::{Observations, PayloadTotals, Trouble};
use prost::Message;
use serde::{Deserialize, Serialize};

use super::{
    problems::{Problem, problems},
    state::Admin,
};
use crate::{
    observations::{describe_clock_error, describe_gap},
    usage::held_in_catalog,
};

#[derive(Serialize, Deserialize)]
pub struct Report {
    pub provider: String,
    pub cluster_id: Option<String>,
    pub member_id: String,
    pub leader: Option<String>,
    pub members: Vec<MemberReport>,
    pub problems: Vec<Problem>,
    /// Streams that are assigned to the provider.
    pub streams: usize,
    pub overlay: OverlayReport,
    /// The format that the cluster uses.
    pub format: u32,
    /// The addresses of the members for whose sake it does not use a newer one.
    pub format_held_back_by: Vec<String>,
    pub chain: ChainReport,
    /// `None` if this member has none.
    pub bucket: Option<BucketSummary>,
    /// This member's background jobs.
    pub workers: Vec<WorkerReport>,
}

#[derive(Serialize, Deserialize)]
pub struct WorkerReport {
    pub name: String,
    /// `failing` if its last attempt failed, and otherwise `busy` or `idle`.
    pub state: String,
    pub last_success_seconds_ago: Option<u64>,
    pub last_error_seconds_ago: Option<u64>,
    pub last_error: Option<String>,
}

impl WorkerReport {
    fn of(WorkerStatus { name, is_busy, is_failing, last_success, last_error }: WorkerStatus) -> WorkerReport {
        let state = match (is_failing, is_busy) {
            (true, _) => "failing",
            (false, true) => "busy",
            (false, false) => "idle",
        };
        let (error_age, last_error) = last_error.unzip();
        WorkerReport {
            name: name.into(),
            state: state.into(),
            last_success_seconds_ago: last_success.map(|age| age.as_secs()),
            last_error_seconds_ago: error_age.map(|age| age.as_secs()),
            last_error,
        }
    }

    /// Its last success and its last error, in words.
    pub fn describe(&self) -> [Option<String>; 2] {
        let ago = |seconds| format!("{} ago", humantime::format_duration(std::time::Duration::from_secs(seconds)));
        let error = self.last_error_seconds_ago.zip(self.last_error.as_ref());
        [self.last_success_seconds_ago.map(ago), error.map(|(seconds, text)| format!("{}: {text}", ago(seconds)))]
    }
}

#[derive(Serialize, Deserialize)]
pub struct BucketSummary {
    pub url: String,
    /// Stored messages that only the bucket holds.
    pub cold_bytes: u64,
    /// Large messages that it does not hold yet.
    pub unshipped_bytes: u64,
    pub objects: u64,
    pub object_bytes: u64,
    /// The age of the oldest change that a restore would miss. `None` without a leader that has the bucket.
    pub backup_age_seconds: Option<u64>,
}

impl BucketSummary {
    fn of(cluster: &Status) -> Option<BucketSummary> {
        let member = |id| cluster.members.iter().find(|member| member.id == id && member.bucket.is_some());
        let PayloadTotals { cold_bytes, unshipped_bytes, objects, object_bytes, .. } = cluster.payloads;
        Some(BucketSummary {
            url: member(cluster.member_id)?.settings.as_ref()?.bucket_url.clone(),
            cold_bytes,
            unshipped_bytes,
            objects,
            object_bytes,
            backup_age_seconds: cluster
                .leader
                .and_then(member)
                .and_then(|it| Some(it.bucket.as_ref()?.backup_age_seconds)),
        })
    }

    pub fn describe(&self) -> String {
        let backup = match self.backup_age_seconds {
            Some(seconds) => format!("its backup is {seconds} s behind"),
            None => "no leader writes its backup".to_owned(),
        };
        format!(
            "{} cold, {} in {} objects, and {backup}",
            ByteSize(self.cold_bytes),
            ByteSize(self.object_bytes),
            self.objects
        )
    }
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
    /// `leader`, `follower` or `learner` for a healthy member, and otherwise `unreachable`, `stalled` or `merging`.
    pub role: String,
    pub applied: Option<u64>,
    /// Log entries behind the member that is furthest on.
    pub lag: Option<u64>,
    /// Messages that wait on its disk for a quorum.
    pub spool_bytes: Option<u64>,
    /// By how many milliseconds its machine's clock is fast. Zero unless it uses the others' time instead.
    pub clock_error: i64,
}

impl MemberReport {
    pub fn is_healthy(&self) -> bool {
        matches!(self.role.as_str(), "leader" | "follower" | "learner")
    }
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

/// The addresses of the members that keep the cluster from a format which another member knows. They run an older
/// release, or do not answer.
pub fn holding_format_back(cluster: &Status) -> Vec<String> {
    let newest = cluster.members.iter().filter_map(|member| member.format_max).max();
    let Some(newest) = newest.filter(|&newest| newest > cluster.format) else { return Vec::new() };
    let behind = cluster.members.iter().filter(|member| member.format_max.is_none_or(|theirs| theirs < newest));
    behind.map(|member| member.address.clone()).collect()
}

pub fn member_reports(cluster: &Status) -> Vec<MemberReport> {
    let furthest = cluster.members.iter().filter_map(|member| member.applied).max().unwrap_or(0);
    let report = |&MemberStatus { id, ref address, role, applied, spool_bytes, ref observations, trouble, .. }| {
        let role = match (applied, role) {
            (None, _) => "unreachable",
            _ if trouble == Trouble::Merging => "merging",
            _ if trouble == Trouble::Stalled => "stalled",
            (_, Role::Leader) => "leader",
            (_, Role::Follower) => "follower",
            (_, Role::Learner) => "learner",
        };
        let lag = applied.map(|applied| furthest - applied);
        let clock_error = Observations::decode(observations.clone()).unwrap_or_default().clock_error;
        let id = id.to_string();
        let address = address.clone();
        let role = role.into();
        MemberReport { id, address, role, applied, lag, spool_bytes, clock_error }
    };
    cluster.members.iter().map(report).collect()
}

pub async fn gather(admin: &Admin) -> Report {
    let cluster = admin.cluster.status().await;
    let overlay = admin.overlay.status();
    let observations = admin.observations.get();
    let unverified = admin.cluster.with_catalog(Catalog::unverified_total);
    Report {
        bucket: BucketSummary::of(&cluster),
        format: cluster.format,
        format_held_back_by: holding_format_back(&cluster),
        workers: admin.cluster.workers().statuses().into_iter().map(WorkerReport::of).collect(),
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
        problems: problems(&cluster, admin.cluster.with_catalog(held_in_catalog)),
        streams: admin.streams.all().values().filter(|facts| facts.assigned).count(),
        overlay: OverlayReport {
            connections: overlay.connections,
            partitions: overlay.partitions,
            announced: overlay.announced,
        },
    }
}
