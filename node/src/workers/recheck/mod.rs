//! On the leader: settles the rows that were stored while the chain was unreachable. [`hindsight`] has the rules.
//!
//! Streams take turns, a page of rows each, and one that cannot be judged is left alone for a while. So no stream's rows
//! delay another's. A verdict names the row as it was judged, and is passed over if another copy has replaced that.

mod blocks;
mod changes;
mod hindsight;

use std::{collections::HashMap, sync::Arc, time::Duration};

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use pombal_chain::{Head, Registry};
use pombal_cluster::Cluster;
use pombal_proto::{
    Message, StreamId,
    archive::{Judge, RowIndex, RowVerdict, Ruling, command::Kind},
    signature,
};
use tokio::{
    sync::Mutex,
    time::{Instant, sleep},
};

use self::{
    blocks::BlockTimes,
    changes::PermissionChanges,
    hindsight::{GRACE_MILLIS, Hindsight, StoredRow},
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
/// After a pass over a stream that left rows waiting. It doubles while passes settle nothing.
const FIRST_PAUSE: Duration = Duration::from_secs(2);
const PAUSE_MAX: Duration = Duration::from_secs(600);
/// Events that could not be read in this many passes are taken to be gone.
const FRUITLESS_PASSES_MAX: u32 = 5;
/// Undecidable rows are tried again after this long, and ever more rarely: the operator may have added a better RPC.
const FIRST_RETRY: Duration = Duration::from_secs(300);
const RETRY_MAX: Duration = Duration::from_secs(86_400);

pub struct Rechecker {
    cluster: Cluster,
    registry: Arc<dyn Registry>,
    streams: Streams,
    /// How far behind the present a head may be and still be believed.
    head_lag: Duration,
    times: BlockTimes,
    changes: Mutex<PermissionChanges>,
}

/// Where the work on one stream stands.
struct Progress {
    /// The key at which the next page starts. Empty between passes.
    next_page: Bytes,
    next_pass: Instant,
    fruitless_passes: u32,
    /// Of the pass under way.
    tally: Tally,
    with_undecidable: bool,
    next_retry: Instant,
    retry_interval: Duration,
}

#[derive(Default)]
struct Tally {
    settled: usize,
    unanswered: usize,
}

impl Default for Progress {
    fn default() -> Progress {
        let now = Instant::now();
        Progress {
            next_page: Bytes::new(),
            next_pass: now,
            fruitless_passes: 0,
            tally: Tally::default(),
            with_undecidable: false,
            next_retry: now,
            retry_interval: FIRST_RETRY,
        }
    }
}

impl Progress {
    fn is_due(&self, has_waiting_rows: bool) -> bool {
        let now = Instant::now();
        !self.next_page.is_empty() || (now >= self.next_pass && (has_waiting_rows || now >= self.next_retry))
    }

    fn begin_pass(&mut self) {
        self.with_undecidable = Instant::now() >= self.next_retry;
        if self.with_undecidable {
            self.next_retry = Instant::now() + self.retry_interval;
            self.retry_interval = (self.retry_interval * 2).min(RETRY_MAX);
        }
    }

    fn end_pass(&mut self) {
        let Tally { settled, unanswered } = std::mem::take(&mut self.tally);
        self.fruitless_passes = if unanswered > 0 && settled == 0 { self.fruitless_passes + 1 } else { 0 };
        self.next_pass =
            Instant::now() + FIRST_PAUSE.saturating_mul(2u32.saturating_pow(self.fruitless_passes)).min(PAUSE_MAX);
    }
}

impl Rechecker {
    pub fn new(cluster: Cluster, registry: Arc<dyn Registry>, streams: Streams, head_lag: Duration) -> Rechecker {
        Rechecker { cluster, registry, streams, head_lag, times: BlockTimes::default(), changes: Mutex::default() }
    }

    pub async fn run(self) {
        let mut progress = HashMap::<StreamId, Progress>::new();
        loop {
            let (total, unverified) = self.cluster.with_catalog(|catalog| {
                let streams = catalog.unverified().map(|(id, count)| (id.clone(), count.waiting > 0));
                (catalog.unverified_total(), streams.collect::<HashMap<_, _>>())
            });
            metrics::gauge!("pombal_unverified_rows", "state" => "waiting").set(total.waiting as f64);
            metrics::gauge!("pombal_unverified_rows", "state" => "undecidable").set(total.undecidable as f64);

            let may_judge = self.cluster.active_format() >= Kind::Judge(Judge::default()).format();
            let is_ours = self.cluster.is_leader() && may_judge;
            progress.retain(|id, _| is_ours && unverified.contains_key(id));
            unverified.keys().filter(|_| is_ours).for_each(|id| _ = progress.entry(id.clone()).or_default());
            if total.waiting == 0 && progress.values().all(|it| it.next_page.is_empty()) {
                *self.changes.lock().await = PermissionChanges::default();
            }

            let due: Vec<_> = progress.iter_mut().filter(|(id, it)| it.is_due(unverified[*id])).collect();
            let head = if due.is_empty() { None } else { self.registry.head().await.ok() };
            let Some(head) = head else {
                sleep(INTERVAL).await;
                continue;
            };
            let turns: Vec<_> = due.into_iter().map(|(id, progress)| self.take_turn(id, progress, head)).collect();
            stream::iter(turns).buffer_unordered(STREAMS_AT_ONCE).collect::<()>().await;
        }
    }

    async fn take_turn(&self, id: &StreamId, progress: &mut Progress, head: Head) {
        if progress.next_page.is_empty() {
            progress.begin_pass();
        }
        if let Err(cause) = self.settle_page(id, progress, head).await {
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
    }

    async fn settle_page(&self, id: &StreamId, progress: &mut Progress, head: Head) -> anyhow::Result<()> {
        let page = self.cluster.unverified(id, progress.next_page.clone(), progress.with_undecidable).await?;
        progress.next_page = page.next.unwrap_or_default();
        // An RPC that is catching up would judge a new member's row by a block from before they joined.
        let now = clock::now_millis();
        let oldest_head = now.saturating_sub(self.head_lag.as_millis() as u64);
        let seen_until = now.min(head.timestamp.saturating_mul(1000).max(oldest_head));
        let is_ripe = |stored_at: u64| stored_at.saturating_add(GRACE_MILLIS) <= seen_until;

        let listed =
            page.rows.into_iter().filter(|(_, index)| index.stored_at.is_none_or(|at| is_ripe(at.cast_unsigned())));
        let loads: Vec<_> = listed.map(|(key, index)| self.load(key, index)).collect();
        let loaded: Vec<_> = stream::iter(loads).buffered(MESSAGES_AT_ONCE).try_collect().await?;
        let mut loaded: Vec<_> = loaded.into_iter().flatten().filter(|(_, row)| is_ripe(row.stored_at)).collect();
        loaded.sort_by_key(|(_, row)| row.stored_at);
        let (blanks, rows): (Vec<_>, Vec<_>) = loaded.into_iter().unzip();

        let hindsight = Hindsight {
            registry: &*self.registry,
            streams: &self.streams,
            checker: AccessChecker::new(self.registry.clone(), self.streams.clone(), Duration::ZERO),
            head,
            times: &self.times,
            changes: &self.changes,
            is_last_attempt: progress.fruitless_passes + 1 >= FRUITLESS_PASSES_MAX,
        };
        let rulings = hindsight.judge(&rows).await?;
        let fill_in =
            |(blank, ruling): (RowVerdict, &Option<Ruling>)| Some(RowVerdict { ruling: (*ruling)?.into(), ..blank });
        let verdicts: Vec<_> = blanks.into_iter().zip(&rulings).filter_map(fill_in).collect();
        progress.tally.unanswered += rulings.len() - verdicts.len();
        if verdicts.is_empty() {
            return Ok(());
        }
        progress.tally.settled += verdicts.len();
        let undecidable = || {
            self.cluster.with_catalog(|catalog| catalog.unverified().find(|it| it.0 == id).map(|it| it.1.undecidable))
        };
        let known_undecidable = if progress.with_undecidable { undecidable().unwrap_or(0) } else { 0 };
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
