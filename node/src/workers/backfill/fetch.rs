//! One stream's pass through one source. The partitions take turns, and their cursors are replicated as they move.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use futures::{StreamExt, stream::FuturesUnordered};
use pombal_client::history::OVERLAP_MILLIS;
use pombal_proto::{
    StreamId,
    archive::{Backfill, SourceProgress, backfill_note::News},
    limits::{TIMESTAMP_MAX, TIMESTAMP_MIN},
};
use tokio::time::{Instant, timeout};

use super::{
    context::{Context, reason},
    partition::Partition,
    provider::Provider,
    questions::Questions,
};
use crate::clock;

const PARTITIONS_AT_ONCE: usize = 4;
const NOTE_INTERVAL: Duration = Duration::from_millis(200);
/// After this long, a fetch that is getting somewhere lets the provider's other streams go first.
const TURN: Duration = Duration::from_secs(30);
/// How far behind a publisher's clock may be.
const MARGIN_MILLIS: u64 = OVERLAP_MILLIS.cast_unsigned();

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fetched {
    /// The round needs no more of this source.
    All,
    /// There is more, for another turn.
    Part,
    /// It is to be tried again later, and the later the more often it has got nowhere.
    Failed { got_somewhere: bool },
}

/// A source's progress, and what the cluster has been told of it.
struct Pass<'a> {
    context: &'a Context,
    stream: &'a StreamId,
    backfill: &'a Backfill,
    progress: SourceProgress,
    noted: SourceProgress,
}

pub async fn fetch(context: Arc<Context>, provider: Arc<Provider>, stream: StreamId) -> Fetched {
    let backfill = context.backfill(&stream);
    let address = provider.address();
    let Some(noted) = backfill.unread().find(|source| source.provider == address.0[..]).cloned() else {
        return Fetched::All;
    };
    let questions = Questions { context: context.clone(), provider, allowance: Default::default() };
    let mut pass = Pass { context: &context, stream: &stream, backfill: &backfill, progress: noted.clone(), noted };
    let outcome = pass.read(&questions).await;
    if let Err(cause) = &outcome {
        pass.progress.failure = reason(cause);
        tracing::debug!(stream = ?stream.as_str(), provider = %address, cause = pass.progress.failure, "a fetch fell short");
    }
    match outcome.and(pass.note().await) {
        Ok(()) if pass.progress.fetched_at >= backfill.round_at => Fetched::All,
        Ok(()) => Fetched::Part,
        Err(_) => Fetched::Failed { got_somewhere: questions.was_renewed() },
    }
}

impl Pass<'_> {
    /// Nothing that is dated earlier is wanted.
    fn floor(&self) -> u64 {
        let stream = self.stream.as_str();
        let entry = self.context.cluster.stale_reader(stream).entry().cloned().unwrap_or_default();
        let days = entry.facts.and_then(|facts| facts.storage_days);
        let cutoff = self.context.rules.rules().window.retention.cutoff(stream, days, clock::now_millis());
        self.progress.fetched_at.saturating_sub(MARGIN_MILLIS).max(cutoff).max(entry.expired_before).max(TIMESTAMP_MIN)
    }

    fn begin(&mut self) {
        let max_ahead = self.context.rules.rules().window.max_ahead.as_millis();
        // No earlier than the round, whatever the clock has done since.
        self.progress.pass_at = clock::now_millis().max(self.backfill.round_at);
        let end = (u128::from(self.progress.pass_at) + max_ahead + 1).min(TIMESTAMP_MAX as u128) as u64;
        self.progress.cursors = vec![end; self.backfill.partitions as usize];
    }

    /// Until the pass has ended, or its turn is over.
    async fn read(&mut self, questions: &Questions) -> anyhow::Result<()> {
        if self.progress.cursors.is_empty() {
            self.begin();
        }
        let floor = self.floor();
        let cursors = (0..self.backfill.partitions).zip(&self.progress.cursors).filter(|(_, cursor)| **cursor > 0);
        let mut waiting: VecDeque<_> =
            cursors.map(|(number, &cursor)| Partition::new(self.stream.part(number), cursor, floor)).collect();
        let mut reading = FuturesUnordered::new();
        let started_at = Instant::now();
        let mut noted_at = started_at;
        loop {
            let is_turn_over = started_at.elapsed() > TURN && questions.was_renewed();
            while !is_turn_over
                && reading.len() < PARTITIONS_AT_ONCE
                && let Some(mut partition) = waiting.pop_front()
            {
                reading.push(async move { partition.read_window(questions).await.map(|()| partition) });
            }
            match timeout(NOTE_INTERVAL, reading.next()).await {
                Ok(Some(partition)) => {
                    let partition = partition?;
                    self.progress.cursors[partition.number()] = partition.cursor;
                    waiting.extend(Some(partition).filter(|partition| partition.cursor > 0));
                }
                Ok(None) => break,
                Err(_) => {}
            }
            // Reads wait again for a source that has failed, so it first has to show that it gives something.
            if questions.was_renewed() {
                self.progress.failure.clear();
            }
            if noted_at.elapsed() >= NOTE_INTERVAL {
                self.note().await?;
                noted_at = Instant::now();
            }
        }
        if waiting.is_empty() {
            let SourceProgress { provider, pass_at, .. } = std::mem::take(&mut self.progress);
            self.progress = SourceProgress { provider, fetched_at: pass_at, ..SourceProgress::default() };
        }
        Ok(())
    }

    async fn note(&mut self) -> anyhow::Result<()> {
        if self.progress != self.noted {
            let news = News::Progress(self.progress.clone());
            self.context.note(self.stream, self.backfill.assigned_in, Some(news)).await?;
            self.noted = self.progress.clone();
        }
        Ok(())
    }
}
