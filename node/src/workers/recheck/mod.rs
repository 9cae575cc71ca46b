//! On the leader: settles the rows that were stored while the chain was unreachable. [`hindsight`] has the rules.
//!
//! Streams take turns, a page of rows each, and one that cannot be judged is left alone for a while. So no stream's rows
//! delay another's. A verdict names the row as it was judged, and is passed over if another copy has replaced that.

mod blocks;
mod changes;
mod hindsight;
mod progress;

use std::{collections::HashMap, sync::Arc, time::Duration};

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use pombal_chain::{Head, Registry, Unreachable};
use pombal_cluster::{
    Cluster,
    worker::{WorkError, Worked, Worker},
};
use pombal_proto::{
    Message, StreamId,
    archive::{RowIndex, RowVerdict, Ruling},
    signature,
};
use tokio::{sync::Mutex, time::sleep};

use self::{
    blocks::BlockTimes,
    changes::PermissionChanges,
    hindsight::{GRACE_MILLIS, PastAccessCheck, StoredRow},
    progress::{Progress, Tally},
};
use crate::{
    access::{AccessChecker, Authorship},
    clock,
    streams::Streams,
};

const INTERVAL: Duration = Duration::from_secs(1);
const STREAMS_AT_ONCE: usize = 8;
/// Each may be as large as a frame.
const MESSAGES_AT_ONCE: usize = 2;

pub struct RecheckRows {
    rechecker: Rechecker,
    progress: HashMap<StreamId, Progress>,
}

struct Rechecker {
    cluster: Cluster,
    registry: Arc<dyn Registry>,
    streams: Streams,
    /// How far behind the present a head may be and still be believed.
    head_lag: Duration,
    times: BlockTimes,
    changes: Mutex<PermissionChanges>,
}

/// The head that a round of pages is judged by.
#[derive(Clone, Copy)]
struct Present {
    head: Head,
    /// The time, in milliseconds, up to which that head shows the chain.
    seen_until: u64,
}

impl RecheckRows {
    pub fn new(cluster: Cluster, registry: Arc<dyn Registry>, streams: Streams, head_lag: Duration) -> RecheckRows {
        let rechecker =
            Rechecker { cluster, registry, streams, head_lag, times: BlockTimes::default(), changes: Mutex::default() };
        RecheckRows { rechecker, progress: HashMap::new() }
    }
}

impl Worker for RecheckRows {
    const NAME: &'static str = "recheck rows";

    async fn wait(&mut self) {
        sleep(INTERVAL).await;
    }

    async fn work(&mut self) -> Result<Worked, WorkError> {
        let RecheckRows { rechecker, progress } = self;
        let (total, unverified) = rechecker.cluster.with_catalog(|catalog| {
            let streams = catalog.unverified().map(|(id, count)| (id.clone(), count.waiting > 0));
            (catalog.unverified_total(), streams.collect::<HashMap<_, _>>())
        });
        metrics::gauge!("pombal_unverified_rows", "state" => "waiting").set(total.waiting as f64);
        metrics::gauge!("pombal_unverified_rows", "state" => "undecidable").set(total.undecidable as f64);

        let is_ours = rechecker.cluster.is_leader();
        progress.retain(|id, _| is_ours && unverified.contains_key(id));
        unverified.keys().filter(|_| is_ours).for_each(|id| _ = progress.entry(id.clone()).or_default());
        if total.waiting == 0 && progress.values().all(|it| it.next_page.is_empty()) {
            *rechecker.changes.lock().await = PermissionChanges::default();
        }

        let due: Vec<_> = progress.iter_mut().filter(|(id, it)| it.is_due(unverified[*id])).collect();
        if due.is_empty() {
            return Ok(Worked::Nothing);
        }
        let present = rechecker.present().await?;
        let turns: Vec<_> = due.into_iter().map(|(id, progress)| rechecker.take_turn(id, progress, present)).collect();
        let outcomes: Vec<_> = stream::iter(turns).buffer_unordered(STREAMS_AT_ONCE).collect().await;
        // One stream's failure must not slow the others down.
        if outcomes.iter().all(Result::is_err) {
            outcomes.into_iter().collect::<anyhow::Result<()>>()?;
        }
        Ok(Worked::More)
    }
}

impl Rechecker {
    async fn present(&self) -> Result<Present, Unreachable> {
        // Taken before the call, and kept for the round: the head gets no newer while pages wait for their turn.
        let now = clock::now_millis();
        let head = self.registry.head().await?;
        // An RPC that is catching up would judge a new member's row by a block from before they joined.
        let oldest_head = now.saturating_sub(self.head_lag.as_millis() as u64);
        Ok(Present { head, seen_until: now.min(head.timestamp.saturating_mul(1000).max(oldest_head)) })
    }

    async fn take_turn(&self, id: &StreamId, progress: &mut Progress, present: Present) -> anyhow::Result<()> {
        if progress.next_page.is_empty() {
            progress.begin_pass();
        }
        let outcome = self.settle_page(id, progress, present).await;
        if let Err(cause) = &outcome {
            // The rows keep their marks, and the next pass meets them again.
            tracing::debug!(stream = ?id.as_str(), "cannot judge unverified rows: {cause}");
            progress.tally.unanswered += 1;
            progress.next_page.clear();
        }
        if self.registry.outage().is_some() {
            // That is no fault of this stream's.
            progress.tally = Tally::default();
        }
        if progress.next_page.is_empty() {
            progress.end_pass();
        }
        outcome
    }

    async fn settle_page(&self, id: &StreamId, progress: &mut Progress, present: Present) -> anyhow::Result<()> {
        let Present { head, seen_until } = present;
        let page = self.cluster.unverified(id, progress.next_page.clone(), progress.with_undecidable).await?;
        progress.next_page = page.next.unwrap_or_default();
        let is_ripe = |stored_at: u64| stored_at.saturating_add(GRACE_MILLIS) <= seen_until;

        let listed =
            page.rows.into_iter().filter(|(_, index)| index.stored_at.is_none_or(|at| is_ripe(at.cast_unsigned())));
        let loads: Vec<_> = listed.map(|(key, index)| self.load(key, index)).collect();
        let loaded: Vec<_> = stream::iter(loads).buffered(MESSAGES_AT_ONCE).try_collect().await?;
        let mut loaded: Vec<_> = loaded.into_iter().flatten().filter(|(_, row)| is_ripe(row.stored_at)).collect();
        loaded.sort_by_key(|(_, row)| row.stored_at);
        let (blanks, rows): (Vec<_>, Vec<_>) = loaded.into_iter().unzip();

        let hindsight = PastAccessCheck {
            registry: &*self.registry,
            streams: &self.streams,
            checker: AccessChecker::new(self.registry.clone(), self.streams.clone(), None),
            head,
            times: &self.times,
            changes: &self.changes,
            is_last_attempt: progress.is_last_attempt(),
        };
        let mut rulings = hindsight.judge(&rows).await?;
        if !self.cluster.can_note_undecidable() {
            // They keep waiting, and are tried ever more rarely.
            rulings.iter_mut().for_each(|ruling| _ = ruling.take_if(|ruling| *ruling == Ruling::Undecidable));
        }
        let fill_in =
            |(blank, ruling): (RowVerdict, &Option<Ruling>)| Some(RowVerdict { ruling: (*ruling)?.into(), ..blank });
        let verdicts: Vec<_> = blanks.into_iter().zip(&rulings).filter_map(fill_in).collect();
        progress.tally.unanswered += rulings.len() - verdicts.len();
        if verdicts.is_empty() {
            return Ok(());
        }
        progress.tally.settled += verdicts.len();
        let undecidable = || self.cluster.with_catalog(|catalog| catalog.unverified_in(id.as_str()).undecidable);
        let known_undecidable = if progress.with_undecidable { undecidable() } else { 0 };
        self.cluster.judge(verdicts).await?;
        let count = |wanted| rulings.iter().filter(|ruling| **ruling == Some(wanted)).count() as u64;
        for (outcome, rows) in [
            ("confirmed", count(Ruling::Confirmed)),
            ("removed", count(Ruling::Refused)),
            // Those that were undecidable before have been counted then.
            ("undecided", count(Ruling::Undecidable).saturating_sub(known_undecidable)),
        ] {
            metrics::counter!("pombal_recheck_rows_total", "outcome" => outcome).increment(rows);
        }
        Ok(())
    }

    /// What the chain is asked about a row, and a verdict that lacks only its ruling. `None` if the row has gone.
    async fn load(&self, key: Bytes, index: RowIndex) -> anyhow::Result<Option<(RowVerdict, StoredRow)>> {
        let Some(bytes) = self.cluster.message(key.clone()).await? else { return Ok(None) };
        let stored_at = index.stored_at;
        let verify = move || {
            let message = Message::parse(bytes).ok()?;
            let author = Authorship::of(&message, &signature::verify(&message).ok()?);
            // Copied, so that a page of rows does not keep their messages in memory.
            let [publisher, signature] = [&author.publisher, &author.signature].map(|it| Bytes::copy_from_slice(it));
            let stored_at = stored_at.map_or(message.timestamp, i64::cast_unsigned);
            Some(StoredRow { author: Authorship { publisher, signature, ..author }, stored_at })
        };
        let row = tokio::task::spawn_blocking(verify).await?;
        Ok(row.map(|row| (RowVerdict { key, judged: Some(index), ..RowVerdict::default() }, row)))
    }
}
