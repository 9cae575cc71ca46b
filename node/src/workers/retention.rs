//! On the leader: expires rows, and drops deleted streams.
//!
//! Nothing is removed on the strength of the catalog. A stream's period, or its absence, is read from the chain in the
//! same run, so an outage removes nothing. The periods are the longest that any voter is set to.

use std::{sync::Arc, time::Duration};

use futures::future::join_all;
use pombal_chain::{Head, Priority, Registry, StreamReading};
use pombal_cluster::{
    Cluster,
    worker::{WorkError, Worked, Worker},
};
use pombal_proto::StreamId;
use tokio::time::{sleep, timeout};

use crate::{
    agreed::AgreedSettings,
    clock,
    policy::{metadata::Metadata, retention::cautious_now},
    usage::held_in_catalog,
};

/// The longest wait before a new leader's first run, or before a run that fell short is tried again.
const RETRY_INTERVAL: Duration = Duration::from_secs(60);
const BARRIER_TIMEOUT: Duration = Duration::from_secs(10);
/// For one stream. What is left over goes in the next run.
const STREAM_TIMEOUT: Duration = Duration::from_secs(600);
/// Their questions to the chain share a call.
const STREAMS_AT_ONCE: usize = 64;

fn now(head: Head) -> u64 {
    cautious_now(clock::now_millis(), head.timestamp)
}

pub struct ExpireRows {
    cluster: Cluster,
    registry: Arc<dyn Registry>,
    settings: AgreedSettings,
    interval: Duration,
    was_complete: bool,
}

impl Worker for ExpireRows {
    const NAME: &'static str = "expire rows";

    async fn wait(&mut self) {
        sleep(if self.was_complete { self.interval } else { self.interval.min(RETRY_INTERVAL) }).await;
    }

    async fn work(&mut self) -> Result<Worked, WorkError> {
        self.was_complete = false;
        if !self.cluster.is_leader() {
            return Ok(Worked::Nothing);
        }
        let outcome = self.sweep().await.inspect_err(|cause| tracing::warn!("a retention run fell short: {cause}"));
        let label = if outcome.is_ok() { "complete" } else { "incomplete" };
        metrics::counter!("pombal_retention_runs_total", "outcome" => label).increment(1);
        outcome?;
        self.was_complete = true;
        metrics::gauge!("pombal_retention_last_run_timestamp_seconds").set(clock::now_seconds() as f64);
        Ok(Worked::Done)
    }
}

impl ExpireRows {
    pub fn new(
        cluster: Cluster,
        registry: Arc<dyn Registry>,
        settings: AgreedSettings,
        interval: Duration,
    ) -> ExpireRows {
        ExpireRows { cluster, registry, settings, interval, was_complete: false }
    }

    /// One stream's failure does not stop the others, unless the chain as a whole is gone.
    async fn sweep(&self) -> anyhow::Result<()> {
        self.cluster.barrier(BARRIER_TIMEOUT).await?;
        self.settings.rules_for_removal()?;
        let held = self.cluster.with_catalog(held_in_catalog);
        if held > 0 {
            tracing::warn!("{held} streams seem deleted at once, so their rows are kept; see `pombal drop-deleted`");
        }
        let mut head = self.registry.head().await?;
        let mut outcome = Ok(());
        let ids = self.cluster.with_catalog(|catalog| catalog.ids().cloned().collect::<Vec<_>>());
        for ids in ids.chunks(STREAMS_AT_ONCE) {
            let failures = self.sweep_streams(ids.to_vec(), head, held > 0).await;
            if !failures.is_empty() {
                anyhow::ensure!(self.cluster.is_leader(), "this member no longer leads");
                head = self.registry.head().await?;
                let failed = failures.into_iter().map(|(id, _)| id).collect();
                let failure = self.sweep_streams(failed, head, held > 0).await.pop();
                outcome = outcome.and(failure.map_or(Ok(()), |(_, cause)| Err(cause)));
            }
        }
        outcome
    }

    /// Returns those that have failed. They ask the chain together, and then remove their rows in turn, so that other writes
    /// wait behind one removal at most.
    async fn sweep_streams(&self, ids: Vec<StreamId>, head: Head, is_holding: bool) -> Vec<(StreamId, anyhow::Error)> {
        let readings = join_all(ids.iter().map(|id| self.read_if_due(id, head))).await;
        let mut failures = Vec::new();
        for (reading, id) in readings.into_iter().zip(ids) {
            let remove = async {
                let Some(reading) = reading? else { return Ok(()) };
                timeout(STREAM_TIMEOUT, self.remove_due(&id, reading, head, is_holding)).await?
            };
            if let Err(cause) = remove.await {
                failures.push((id, cause));
            }
        }
        failures
    }

    /// The catalog spares us the calls for a stream with nothing due.
    async fn read_if_due(&self, stream: &StreamId, head: Head) -> anyhow::Result<Option<StreamReading>> {
        let retention = self.settings.rules_for_removal()?.window.retention;
        let facts = self.cluster.with_catalog(|catalog| catalog.facts(stream.as_str()).cloned()).unwrap_or_default();
        let due =
            if facts.exists { retention.cutoff(stream.as_str(), facts.storage_days, now(head)) } else { u64::MAX };
        if !self.cluster.has_older(stream, due).await? {
            return Ok(None);
        }
        Ok(Some(timeout(STREAM_TIMEOUT, self.registry.stream(stream, Priority::Background)).await??))
    }

    async fn remove_due(
        &self,
        stream: &StreamId,
        reading: StreamReading,
        head: Head,
        is_holding: bool,
    ) -> anyhow::Result<()> {
        // A run can be long. A member may have come back with a longer period, or the owner may have set one.
        let retention = self.settings.rules_for_removal()?.window.retention;
        let entry = self.cluster.with_catalog(|catalog| catalog.entry(stream.as_str()).cloned()).unwrap_or_default();
        let known_block = entry.facts.map_or(0, |facts| facts.block);
        anyhow::ensure!(known_block <= reading.block, "the RPC is behind block {known_block}");
        match reading.state.map(|state| state.metadata) {
            Some(metadata) => {
                // Metadata that is too long for the RPC to read may ask for any period.
                let days = metadata.map_or(Some(f64::MAX), |metadata| Metadata::parse(&metadata).storage_days);
                self.cluster.expire(stream, retention.cutoff(stream.as_str(), days, now(head)), now(head)).await?;
            }
            // The later of the two times is the cautious one for the start of a grace period.
            None if entry.missing_since == 0 => {
                let since = clock::now_millis().max(head.timestamp.saturating_mul(1000));
                self.cluster.note_missing(stream, since).await?;
            }
            None if is_holding || !retention.has_grace_ended(entry.missing_since, now(head)) => {}
            // This run may itself have found most of them missing.
            None if self.cluster.with_catalog(held_in_catalog) > 0 => {}
            None => self.cluster.expire(stream, u64::MAX, now(head)).await?,
        }
        Ok(())
    }
}
