//! The bucket's part in a schedule: the steps at which the leader is killed, and what must be there in the end.

use std::collections::BTreeSet;

use anyhow::ensure;
use http::Method;
use pombal_proto::SigningKey;

use super::checker::History;
use crate::{
    Member,
    s3::{Contents, Front, Moment, Prefix},
};

/// One seed's prefix, and its way there.
pub struct Bucket {
    pub prefix: Prefix,
    pub front: Front,
}

/// A request of the leader's, in the middle of which it dies.
#[derive(Clone, Debug)]
pub struct Step {
    pub work: Work,
    pub moment: Moment,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Work {
    Upload,
    /// Reading an object that holds an erased message, and writing its successor.
    RewriteRead,
    RewriteWrite,
    Delete,
    Changes,
    CheckpointFile,
    Checkpoint,
    /// Deleting what a checkpoint has made needless.
    Prune,
}

impl Work {
    pub fn request(self) -> (Method, &'static str) {
        match self {
            Work::Upload | Work::RewriteWrite => (Method::PUT, "/objects/"),
            Work::RewriteRead => (Method::GET, "/objects/"),
            Work::Delete => (Method::DELETE, "/objects/"),
            Work::Changes => (Method::PUT, "/changes/"),
            Work::CheckpointFile => (Method::PUT, "/files/"),
            Work::Checkpoint => (Method::PUT, "/checkpoints/"),
            Work::Prune => (Method::DELETE, "/history/"),
        }
    }
}

/// Any twelve even seeds in a row have every step between them.
pub fn steps(seed: u64) -> Vec<Step> {
    use Work::*;
    let works = [Upload, RewriteWrite, Delete, Changes, RewriteRead, CheckpointFile, Checkpoint, Prune];
    let all = [Moment::After, Moment::Late, Moment::Before]
        .into_iter()
        .flat_map(|moment| works.map(|work| Step { work, moment }));
    all.cycle().skip((seed / 2 % 12) as usize * 2).take(2).collect()
}

/// What `pombal status` says of the bucket.
pub async fn figure(member: &Member, name: &str) -> anyhow::Result<u64> {
    let status: serde_json::Value = serde_json::from_slice(&member.admin("/status").await?)?;
    status["bucket"][name].as_u64().ok_or_else(|| anyhow::anyhow!("it has no {name}"))
}

/// The timestamps of the workload's messages in these bytes.
fn dates_in(bytes: &[u8]) -> impl Iterator<Item = u64> {
    const FIELD: &[u8] = b"\"dated\":";
    let date = move |at: usize| str::from_utf8(bytes.get(at + FIELD.len()..)?.get(..13)?).ok()?.parse().ok();
    memchr::memmem::find_iter(bytes, FIELD).filter_map(date)
}

impl Bucket {
    /// For a provider at rest that has been compacted. `served` are the timestamps of its rows.
    pub async fn audit(
        &self,
        member: &Member,
        key: &SigningKey,
        history: &History,
        served: &BTreeSet<u64>,
    ) -> anyhow::Result<()> {
        let contents = Contents::of(&self.prefix, key).await;
        let known = figure(member, "objects").await?;
        ensure!(
            contents.object_count as u64 == known,
            "{} objects are there, and {known} known",
            contents.object_count
        );
        let in_objects: BTreeSet<u64> = contents.payloads.iter().flat_map(|payload| dates_in(payload)).collect();
        let lost: Vec<_> = history.large.intersection(served).filter(|date| !in_objects.contains(date)).collect();
        ensure!(lost.is_empty(), "the large messages {lost:?} are in no object");

        let erased = history.purges.iter().filter(|purge| purge.end.is_some()).map(|purge| purge.row.1);
        let erased: BTreeSet<u64> = erased.filter(|date| !served.contains(date)).collect();
        ensure!(erased.is_disjoint(&in_objects), "objects hold the erased {:?}", erased.intersection(&in_objects));
        for (name, plain) in &contents.others {
            let kept: Vec<_> = dates_in(plain).filter(|date| erased.contains(date)).collect();
            ensure!(kept.is_empty(), "{name} holds the erased {kept:?}");
        }
        let checkpoints = contents.others.iter().filter(|(name, _)| name.contains("/checkpoints/")).count();
        ensure!(checkpoints == 1, "there are {checkpoints} checkpoints");
        Ok(())
    }
}
