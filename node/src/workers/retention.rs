//! On the leader: expires rows, drops deleted streams, and forgets old nonces.
//!
//! Nothing is removed on the strength of the catalog. A stream's period, or its absence, is read from the chain in the
//! same run, so an outage removes nothing. The periods are the longest that any voter is set to.

use std::{sync::Arc, time::Duration};

use pombal_chain::{Head, Priority, Registry};
use pombal_cluster::{
    Cluster,
    worker::{WorkError, Worked, Worker},
};
use pombal_proto::{StreamId, request::AGE_MILLIS_MAX};
use tokio::time::{sleep, timeout};

use crate::{
    agreed::AgreedSettings,
    clock,
    policy::{metadata::Metadata, retention::cautious_now},
    usage::held_in_catalog,
};

/// The longest wait before a new leader's first run, or before a run that fell short is tried again.
const RETRY_INTERVAL: Duration = Duration::from_secs(60);
const NONCE_INTERVAL: Duration = Duration::from_secs(60);
/// Twice the time for which a request is accepted, which leaves room for members' clocks to differ.
const NONCE_MEMORY_MILLIS: u64 = 2 * AGE_MILLIS_MAX;
const BARRIER_TIMEOUT: Duration = Duration::from_secs(10);
/// For one stream. What is left over goes in the next run.
const STREAM_TIMEOUT: Duration = Duration::from_secs(600);

fn now(head: Head) -> u64 {
    cautious_now(clock::now_millis(), head.timestamp)
}

pub struct ForgetNonces {
    pub cluster: Cluster,
    pub registry: Arc<dyn Registry>,
}

impl Worker for ForgetNonces {
    const NAME: &'static str = "forget nonces";

    async fn wait(&mut self) {
        sleep(NONCE_INTERVAL).await;
    }

    async fn work(&mut self) -> Result<Worked, WorkError> {
        // Our own time only says whether the head is worth a call.
        let old = clock::now_millis().saturating_sub(NONCE_MEMORY_MILLIS);
        if !self.cluster.is_leader() || !self.cluster.has_nonces(old).await? {
            return Ok(Worked::Nothing);
        }
        let head = self.registry.head().await?;
        self.cluster.forget_nonces(now(head).saturating_sub(NONCE_MEMORY_MILLIS)).await?;
        Ok(Worked::Done)
    }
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
        for stream in self.cluster.with_catalog(|catalog| catalog.ids().cloned().collect::<Vec<_>>()) {
            let attempt = async |head| timeout(STREAM_TIMEOUT, self.sweep_stream(&stream, head, held > 0)).await?;
            if attempt(head).await.is_err() {
                anyhow::ensure!(self.cluster.is_leader(), "this member no longer leads");
                head = self.registry.head().await?;
                outcome = outcome.and(attempt(head).await);
            }
        }
        outcome
    }

    async fn sweep_stream(&self, stream: &StreamId, head: Head, is_holding: bool) -> anyhow::Result<()> {
        // A run can be long, and a member may have come back with a longer period since it began.
        let retention = self.settings.rules_for_removal()?.window.retention;
        let entry = self.cluster.with_catalog(|catalog| catalog.entry(stream.as_str()).cloned()).unwrap_or_default();
        let facts = entry.facts.unwrap_or_default();
        let cutoff = |days| retention.cutoff(stream.as_str(), days, now(head));
        // The catalog spares us the calls for a stream with nothing due. If it knows a later block, our RPC lags.
        let due = if facts.exists { cutoff(facts.storage_days) } else { u64::MAX };
        if !self.cluster.has_older(stream, due).await? {
            return Ok(());
        }
        let reading = self.registry.stream(stream, Priority::Background).await?;
        anyhow::ensure!(facts.block <= reading.block, "the RPC is behind block {}", facts.block);
        match reading.state.map(|state| state.metadata) {
            Some(None) => anyhow::bail!("the metadata of {:?} is too long for the RPC to read", stream.as_str()),
            Some(Some(metadata)) => {
                self.cluster.expire(stream, cutoff(Metadata::parse(&metadata).storage_days), now(head)).await?
            }
            // The later of the two times is the cautious one for the start of a grace period.
            None if entry.missing_since == 0 => {
                let since = clock::now_millis().max(head.timestamp.saturating_mul(1000));
                self.cluster.note_missing(stream, since).await?;
            }
            // This run may itself have found most of them missing.
            None if is_holding || self.cluster.with_catalog(held_in_catalog) > 0 => {}
            None if retention.has_grace_ended(entry.missing_since, now(head)) => {
                self.cluster.expire(stream, u64::MAX, now(head)).await?;
            }
            None => {}
        }
        Ok(())
    }
}
