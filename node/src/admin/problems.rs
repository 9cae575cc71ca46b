//! What needs an operator. `doctor` fails on each of these, and `status` and the status page show them.

use std::time::Duration;

use pombal_cluster::{BucketError, MemberStatus, Status};
use pombal_proto::archive::Trouble;
use serde::{Deserialize, Serialize};

use crate::policy::settings::differences;

/// However short `erasure.within` is, a scrub may take this long without being called late.
const SCRUB_GRACE_MIN: Duration = Duration::from_secs(10);
/// The bucket's turn comes after the disk's.
const BUCKET_SCRUB_GRACE_MIN: Duration = Duration::from_secs(30);
/// It is normally under ten seconds.
const BACKUP_AGE_MAX: Duration = Duration::from_secs(60);

#[derive(Serialize, Deserialize)]
pub struct Problem {
    /// One word for its kind.
    pub check: String,
    pub detail: String,
    pub cure: String,
}

fn problem(check: &str, detail: String, cure: &str) -> Problem {
    Problem { check: check.into(), detail, cure: cure.into() }
}

/// `held_streams` seem deleted, and wait for the operator's word.
pub fn problems(status: &Status, held_streams: usize) -> Vec<Problem> {
    let settings = differing_settings(status).into_iter().map(|detail| {
        problem("settings", detail, "give every member the same value, though all go by the most careful one meanwhile")
    });
    let outsiders = status.outsiders.iter().map(|(address, id)| {
        let detail = format!("{address} is in cluster.peers, but answers for cluster {id}");
        problem("cluster", detail, "see its log, and check its data_dir")
    });
    let held = (held_streams > 0).then(|| {
        let detail = format!("{held_streams} streams seem deleted at once, so their rows are kept");
        problem("deletions", detail, "check the [chain] settings and the RPC, or confirm it with `pombal drop-deleted`")
    });
    // Without a leader every member stalls, which says nothing about any one of them.
    let troubled = status.members.iter().filter(|it| status.leader.is_some() || it.trouble == Trouble::Merging);
    let members = troubled
        .filter_map(trouble)
        .chain(status.members.iter().filter_map(|it| late_scrub(it, erase_within(status)?)));
    members.chain(outsiders).chain(settings).chain(held).chain(bucket_problems(status)).collect()
}

fn bucket_problems(status: &Status) -> Vec<Problem> {
    let mut problems = Vec::new();
    let ago = |seconds| humantime::format_duration(Duration::from_secs(seconds));
    for MemberStatus { address, bucket, applied, .. } in &status.members {
        let member = if address.is_empty() { String::new() } else { format!("on {address}, ") };
        let Some(bucket) = bucket else {
            if applied.is_some() && status.payloads.cold_bytes > 0 {
                problems.push(bucket_problem(&member, &BucketError::NotSet.to_string()));
            }
            continue;
        };
        problems.extend((!bucket.problem.is_empty()).then(|| bucket_problem(&member, &bucket.problem)));
        if bucket.backup_age_seconds > BACKUP_AGE_MAX.as_secs() {
            let detail = format!("a restore from the bucket would miss the last {}", ago(bucket.backup_age_seconds));
            problems.push(problem("backup", detail, "wait if the bucket is new, and otherwise see the leader's log"));
        }
        let limit = erase_within(status).map(|within| (within / 8 * 7).max(BUCKET_SCRUB_GRACE_MIN));
        if limit.is_some_and(|limit| bucket.unscrubbed_seconds > limit.as_secs()) {
            let detail = format!("erased messages have been in the bucket for {}", ago(bucket.unscrubbed_seconds));
            problems.push(problem("erasure", detail, "run `pombal compact`, which says what is in the way"));
        }
    }
    if let count @ 1.. = status.payloads.missing_objects {
        let detail = format!("the bucket lacks {count} objects of cold messages");
        problems.push(problem(
            "bucket",
            detail,
            "put them back and run `pombal verify`, or import or erase their messages",
        ));
    }
    problems
}

/// The text of a bucket's error is a cause, a semicolon and a cure.
fn bucket_problem(member: &str, text: &str) -> Problem {
    let (cause, cure) = text.rsplit_once("; ").unwrap_or((text, "see its log"));
    problem("bucket", format!("{member}{cause}"), cure)
}

pub fn differing_settings(status: &Status) -> Vec<String> {
    let declared = status.members.iter().filter_map(|it| Some((it.address.as_str(), it.settings.as_ref()?)));
    differences(&declared.collect::<Vec<_>>())
}

/// The shortest that a member is set to.
pub fn erase_within(status: &Status) -> Option<Duration> {
    status.members.iter().filter_map(|it| Some(Duration::from_millis(it.settings.as_ref()?.erase_within))).min()
}

fn trouble(MemberStatus { address, trouble, .. }: &MemberStatus) -> Option<Problem> {
    let (state, cure) = match trouble {
        Trouble::None => return None,
        Trouble::Stalled => (
            "answers, but does not keep up with the log",
            "check that every member can reach its cluster.advertise, and see its log",
        ),
        Trouble::Merging => (
            "is merging its history into the cluster's",
            "leave it running and keep its data folder, since it may be the only holder of some rows",
        ),
    };
    Some(problem("cluster", format!("{address} {state}"), cure))
}

/// A scrub begins halfway through `erasure.within`, so at three quarters there is still time to act.
fn late_scrub(MemberStatus { address, unscrubbed_for, .. }: &MemberStatus, within: Duration) -> Option<Problem> {
    (*unscrubbed_for > (within / 4 * 3).max(SCRUB_GRACE_MIN)).then(|| {
        let [age, within] = [*unscrubbed_for, within].map(humantime::format_duration);
        let detail =
            format!("erased messages have been on the disk of {address} for {age}, and erasure.within is {within}");
        problem("erasure", detail, "run `pombal compact`, which says what is in the way")
    })
}
