//! On the leader: asks the chain again about rows that were stored while it was unreachable.
//!
//! A row is judged as the chain stood when it arrived, so a member who has since left keeps what they wrote. A yes
//! clears its mark and a no removes it. If the RPC no longer has that block, the row stays as it is.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use bytes::Bytes;
use moka::future::Cache;
use pombal_cluster::{Cluster, Row};
use pombal_proto::{Message, archive::Resolve, signature};
use tokio::time::sleep;

use crate::{
    authority::Authority,
    chain::{Head, Registry, Unreachable},
    clock,
    policy::ingest::Verdict,
};

const INTERVAL: Duration = Duration::from_secs(3);
/// A grant that is mined this soon after the message still counts, as it would have at ingest.
const GRACE_MILLIS: u64 = 5000;
/// A row that could not be judged this many times, though the chain answered otherwise, is left alone for a while.
/// Fewer failures may have been the edge of an outage, or a rate limit.
const ATTEMPTS_MAX: u32 = 4;
const UNDECIDED_PAUSE: Duration = Duration::from_secs(600);
const UNDECIDED_REMEMBERED_MAX: u64 = 50_000;
const BLOCK_TIMES_REMEMBERED_MAX: usize = 4096;

/// `head_lag` is how far behind the present a head may be and still be believed.
pub async fn run(cluster: Cluster, registry: Arc<dyn Registry>, authority: Arc<Authority>, head_lag: Duration) {
    let undecided = Cache::builder().max_capacity(UNDECIDED_REMEMBERED_MAX).time_to_live(UNDECIDED_PAUSE).build();
    let mut job = Job {
        cluster,
        blocks: Blocks { registry, times: BTreeMap::new() },
        authority,
        undecided,
        after: Bytes::new(),
        head_lag,
    };
    loop {
        // Whatever stopped it, the rows keep their marks and are met again.
        if !(job.cluster.is_leader() && job.next_page().await.unwrap_or(false)) {
            sleep(INTERVAL).await;
        }
    }
}

struct Job {
    cluster: Cluster,
    blocks: Blocks,
    authority: Arc<Authority>,
    /// Failed attempts, by row key.
    undecided: Cache<Bytes, u32>,
    /// The key of the last row looked at.
    after: Bytes,
    head_lag: Duration,
}

impl Job {
    /// Returns whether it settled any row.
    async fn next_page(&mut self) -> anyhow::Result<bool> {
        let rows = self.cluster.unverified(self.after.clone()).await?;
        let Some((last, _)) = rows.last().cloned() else {
            self.after.clear();
            return Ok(false);
        };
        let now = clock::now_millis();
        let head = self.blocks.registry.head().await?;
        // An RPC that is catching up would judge a new member's row by a block from before they joined.
        let seen_until =
            now.min(head.timestamp.saturating_mul(1000).max(now.saturating_sub(self.head_lag.as_millis() as u64)));
        let mut verdicts = Resolve::default();
        for (key, row) in rows {
            let stored_at = row.index.stored_at.map_or(row.position.timestamp, i64::cast_unsigned);
            let attempts = self.undecided.get(&key).await.unwrap_or(0);
            if stored_at.saturating_add(GRACE_MILLIS) > seen_until || attempts >= ATTEMPTS_MAX {
                continue;
            }
            match self.judge(row, stored_at, head).await {
                Some(Verdict::Store) => verdicts.confirmed.push(key),
                Some(Verdict::Refuse(_)) => verdicts.refused.push(key),
                // Only if the chain answers otherwise is it this row's block that is missing.
                _ if self.blocks.registry.head().await.is_err() => break,
                _ => {
                    count("undecided", usize::from(attempts + 1 == ATTEMPTS_MAX));
                    self.undecided.insert(key, attempts + 1).await;
                }
            }
        }
        self.after = last;
        let (confirmed, removed) = (verdicts.confirmed.len(), verdicts.refused.len());
        if confirmed + removed > 0 {
            self.cluster.resolve(verdicts).await?;
            count("confirmed", confirmed);
            count("removed", removed);
        }
        Ok(confirmed + removed > 0)
    }

    async fn judge(&mut self, row: Row, stored_at: u64, head: Head) -> Option<Verdict> {
        let verify = move || {
            let message = Message::parse(row.message).ok()?;
            Some((signature::verify(&message).ok()?, message))
        };
        let (signed, message) = tokio::task::spawn_blocking(verify).await.ok()??;
        // Blocks are dated in whole seconds, so the one before that second is tried too.
        let mut verdict = None;
        let mut tried = None;
        for time in [stored_at, stored_at + GRACE_MILLIS, stored_at.saturating_sub(1000)] {
            let block = self.blocks.newest_by(time / 1000, head).await.ok()?;
            if tried.replace(block) != Some(block) {
                verdict = Some(self.authority.judge_in_hindsight(&message, &signed, block, stored_at).await);
            }
            if !matches!(verdict, Some(Verdict::Refuse(_))) {
                break;
            }
        }
        verdict
    }
}

fn count(outcome: &'static str, rows: usize) {
    metrics::counter!("pombal_recheck_rows_total", "outcome" => outcome).increment(rows as u64);
}

/// Finds blocks by time. Rows of one outage lie close together, so their searches share most of their steps.
struct Blocks {
    registry: Arc<dyn Registry>,
    times: BTreeMap<u64, u64>,
}

impl Blocks {
    async fn newest_by(&mut self, seconds: u64, head: Head) -> Result<u64, Unreachable> {
        if head.timestamp <= seconds {
            return Ok(head.number);
        }
        if self.times.len() > BLOCK_TIMES_REMEMBERED_MAX {
            self.times.clear();
        }
        let known = || self.times.range(..head.number);
        let mut late = known().find(|(_, time)| **time > seconds).map_or(head.number, |(block, _)| *block);
        let mut early = known().rfind(|(block, time)| **time <= seconds && **block < late).map(|(block, _)| *block);
        // Backwards in growing steps, and then by halves: an RPC may well lack old blocks.
        let mut step = 1;
        while late > early.map_or(0, |early| early + 1) {
            let block = early.map_or(late.saturating_sub(step), |early| early.midpoint(late));
            let time = self.registry.block_time(block).await?;
            self.times.insert(block, time);
            if time <= seconds {
                early = Some(block);
            } else {
                (late, step) = (block, step * 2);
            }
        }
        early.ok_or_else(|| Unreachable("the chain is younger than the row".into()))
    }
}
