//! Decides whether rows were allowed when they arrived, with whatever the RPCs still have.
//!
//! - If an RPC has the state of that time, the question is put to it.
//! - Otherwise a publisher who is accepted today keeps the row, since they could send it again.
//! - One who lacks the permission today loses it, unless that permission has changed since the row arrived.
//! - What is left is *undecidable*, and stays. That includes a gate's no: its answers depend on tokens and on the time,
//!   and no event of the registry tells of those.

use futures::future::join_all;
use pombal_chain::{At, Head, Registry, Unreachable};
use pombal_proto::archive::{BlockRange, Ruling};
use tokio::sync::Mutex;

use super::{blocks::BlockTimes, changes::PermissionChanges};
use crate::{
    access::{AccessChecker, Authorship},
    policy::ingest::{Refusal, Verdict},
    streams::Streams,
};

/// A grant that is mined this soon after the message still counts, as it would have at ingest.
pub const GRACE_MILLIS: u64 = 5000;
/// Blocks are dated in whole seconds, so the one before a row's second counts too.
const ROUNDING_MILLIS: u64 = 1000;
/// The newest blocks' logs are the likeliest to be short. So "today" is the oldest of these that still has its state.
const REFERENCE_DEPTHS: [u64; 4] = [64, 16, 4, 0];

pub struct StoredRow {
    pub author: Authorship,
    pub stored_at: u64,
}

pub struct PastAccessCheck<'a> {
    pub registry: &'a dyn Registry,
    pub streams: &'a Streams,
    /// It has cached no answer from before the outage.
    pub checker: AccessChecker,
    pub head: Head,
    pub times: &'a BlockTimes,
    pub changes: &'a Mutex<PermissionChanges>,
    /// A row whose events cannot be read is called undecidable. Otherwise it is left for another attempt.
    pub is_last_attempt: bool,
}

impl PastAccessCheck<'_> {
    /// The rows are in order of arrival. `None` is a row that the chain has given no answer on.
    pub async fn judge(&self, rows: &[StoredRow]) -> Result<Vec<Option<Ruling>>, Unreachable> {
        let (older, newer) = rows.split_at(self.count_without_state(rows).await?);
        // The newer ones first, since their states are being pruned meanwhile.
        let by_state = self.judge_by_state(newer).await?;
        Ok([self.judge_by_events(older).await?, by_state].concat())
    }

    async fn block_at(&self, millis: u64) -> Result<u64, Unreachable> {
        self.times.newest_by(self.registry, millis / 1000, self.head).await
    }

    /// RPCs prune from the oldest block on, so those rows come first.
    async fn count_without_state(&self, rows: &[StoredRow]) -> Result<usize, Unreachable> {
        let mut low = 0;
        let mut high = rows.len();
        while low < high {
            // After a short outage all have it, and one look at the oldest shows that.
            let middle = if low == 0 { 0 } else { low.midpoint(high) };
            let block = self.block_at(rows[middle].stored_at.saturating_sub(ROUNDING_MILLIS)).await?;
            if self.registry.has_state(block).await? { high = middle } else { low = middle + 1 }
        }
        Ok(low)
    }

    async fn judge_by_state(&self, rows: &[StoredRow]) -> Result<Vec<Option<Ruling>>, Unreachable> {
        let mut blocks = Vec::new();
        for &StoredRow { stored_at, .. } in rows {
            let mut own = Vec::new();
            for time in [stored_at, stored_at.saturating_add(GRACE_MILLIS), stored_at.saturating_sub(ROUNDING_MILLIS)] {
                let block = self.block_at(time).await?;
                own.extend(Some(block).filter(|block| !own.contains(block)));
            }
            blocks.push(own);
        }
        let judge = async |(row, blocks): (&StoredRow, Vec<u64>)| {
            for block in blocks {
                match self.checker.judge_stored(&row.author, At::Block(block), row.stored_at).await {
                    Verdict::Store => return Some(Ruling::Confirmed),
                    Verdict::StoreUnverified => return None,
                    Verdict::Refuse(_) => {}
                }
            }
            Some(Ruling::Refused)
        };
        Ok(join_all(rows.iter().zip(blocks).map(judge)).await)
    }

    async fn judge_by_events(&self, rows: &[StoredRow]) -> Result<Vec<Option<Ruling>>, Unreachable> {
        let Some(oldest) = rows.first() else { return Ok(Vec::new()) };
        let reference = self.reference_block().await?;
        let reference_time = self.times.time_of(self.registry, reference).await?;
        let ask = async |row: &StoredRow| {
            // Nodes behind one URL can disagree on what they have. Events after the reference block are not read.
            if row.stored_at.saturating_sub(ROUNDING_MILLIS) / 1000 > reference_time {
                return Verdict::StoreUnverified;
            }
            let today = self.checker.judge_stored(&row.author, At::Latest, row.stored_at).await;
            let Verdict::Refuse(_) = today else { return today };
            self.checker.judge_stored(&row.author, At::Block(reference), row.stored_at).await
        };
        let verdicts = join_all(rows.iter().map(ask)).await;

        let mut changes = self.changes.lock().await;
        let mut has_events = false;
        if verdicts.contains(&Verdict::Refuse(Refusal::MissingPermission)) {
            let first = self.block_at(oldest.stored_at.saturating_sub(ROUNDING_MILLIS)).await?.min(reference);
            let outcome = changes.cover(self.registry, self.streams, BlockRange { first, last: reference }).await;
            has_events =
                outcome.inspect_err(|cause| tracing::debug!("cannot read the permission events: {cause}")).is_ok();
        }
        let mut rulings = Vec::new();
        for (row, verdict) in rows.iter().zip(verdicts) {
            rulings.push(match verdict {
                Verdict::Store => Some(Ruling::Confirmed),
                Verdict::StoreUnverified => None,
                Verdict::Refuse(Refusal::MissingPermission) if has_events => {
                    let changed_at = match changes.last_change(&row.author.stream, &row.author.publisher) {
                        Some(block) => self.times.time_of(self.registry, block).await?,
                        None => 0,
                    };
                    let has_changed_since = changed_at > row.stored_at.saturating_sub(ROUNDING_MILLIS) / 1000;
                    Some(if has_changed_since { Ruling::Undecidable } else { Ruling::Refused })
                }
                Verdict::Refuse(Refusal::MissingPermission) if !self.is_last_attempt => None,
                Verdict::Refuse(_) => Some(Ruling::Undecidable),
            });
        }
        Ok(rulings)
    }

    async fn reference_block(&self) -> Result<u64, Unreachable> {
        for block in REFERENCE_DEPTHS.map(|depth| self.head.number.saturating_sub(depth)) {
            if self.registry.has_state(block).await? {
                return Ok(block);
            }
        }
        Err(Unreachable("no RPC has the state of any recent block".into()))
    }
}
