//! Keeps back the reads of a newly assigned stream that its backfill has yet to cover. A client would believe a short answer.

use std::{pin::pin, sync::Arc, time::Duration};

use futures::FutureExt;
use http::request::Parts;
use moka::future::Cache;
use pombal_chain::{Priority, Registry};
use pombal_client::history::BACKFILL_HEADER;
use pombal_cluster::{Cluster, Position, Reader, Selection};
use pombal_proto::StreamId;
use tokio::time::{sleep, timeout};

use super::{
    error::{ApiError, storage_failed},
    request::Target,
};
use crate::{
    clock,
    policy::backfill::{Coverage, HOLD_MAX, coverage, is_fetchable},
    streams::Streams,
};

const WAIT_MAX: Duration = Duration::from_secs(3);
const POLL_INTERVAL: Duration = Duration::from_millis(25);
const REMEMBERED_MAX: u64 = 4096;

pub struct CoverageCheck {
    cluster: Cluster,
    streams: Streams,
    registry: Arc<dyn Registry>,
    is_enabled: bool,
    /// Whether a stream has no other provider, by its id and the block of its facts.
    alone: Cache<(StreamId, u64), bool>,
}

impl CoverageCheck {
    pub fn new(cluster: Cluster, streams: Streams, registry: Arc<dyn Registry>, is_enabled: bool) -> CoverageCheck {
        let alone = Cache::builder().max_capacity(REMEMBERED_MAX).time_to_live(HOLD_MAX).build();
        CoverageCheck { cluster, streams, registry, is_enabled, alone }
    }

    /// Returns a reader that has all that `selection` asks for, as far as the sources that answer can tell.
    pub async fn pass(
        &self,
        reader: Reader,
        target: &Target,
        selection: &Selection,
        request: &Parts,
    ) -> Result<Reader, ApiError> {
        if !self.is_enabled
            || self.coverage(&reader, target) == Coverage::From(0)
            || request.headers.contains_key(BACKFILL_HEADER)
        {
            return Ok(reader);
        }
        timeout(WAIT_MAX, Box::pin(self.wait(target, selection))).await.map_err(|_| ApiError::Fetching)??;
        Ok(self.cluster.stale_reader(&target.stream))
    }

    fn coverage(&self, reader: &Reader, target: &Target) -> Coverage {
        let now = clock::now_millis();
        let recorded = match reader.entry().filter(|entry| entry.facts.as_ref().is_some_and(|facts| facts.assigned)) {
            Some(entry) => {
                entry.backfill.as_ref().map_or(Coverage::From(0), |it| coverage(it, target.stored_partition(), now))
            }
            // This member may know of an assignment that has yet to be committed.
            None => Coverage::Unknown,
        };
        let is_wanted = || {
            let newest = self.streams.newest_facts(&target.stream, reader.entry());
            newest.is_some_and(|facts| facts.assigned && is_fetchable(&target.stream, &facts, now))
        };
        let is_recent = || {
            target.stream.parse().is_ok_and(|id| self.streams.time_since_changed(&id).is_none_or(|age| age < HOLD_MAX))
        };
        match recorded {
            Coverage::From(0) => recorded,
            _ if !is_wanted() => Coverage::From(0),
            Coverage::Unknown if !is_recent() => Coverage::From(0),
            _ => recorded,
        }
    }

    async fn wait(&self, target: &Target, selection: &Selection) -> Result<(), ApiError> {
        let mut is_alone = pin!(self.is_only_provider(&target.stream).fuse());
        let mut last_checked = None;
        loop {
            let reader = self.cluster.stale_reader(&target.stream);
            let coverage = self.coverage(&reader, target);
            if let Coverage::From(covered) = coverage
                && last_checked.replace(covered) != Some(covered)
                && is_covered(reader, target.stored_partition(), selection, covered).await?
            {
                return Ok(());
            }
            // The leader may have a thousand streams to look up before this one.
            tokio::select! {
                true = &mut is_alone, if coverage == Coverage::Unknown => return Ok(()),
                () = sleep(POLL_INTERVAL) => {}
            }
        }
    }

    /// Without the chain no source can be found, so there is none to wait for.
    ///
    /// It costs a call for each registered provider, which on a metered RPC takes longer than a read waits. So the question
    /// outlives its reader, and its answer holds until the stream changes. Readers that each asked again would keep the RPC
    /// too busy to answer any of them, or the leader.
    async fn is_only_provider(&self, stream: &str) -> bool {
        let Ok(id) = stream.parse::<StreamId>() else { return true };
        let key = (id.clone(), self.streams.facts(stream).map_or(0, |facts| facts.block));
        let (alone, registry) = (self.alone.clone(), self.registry.clone());
        let ask = async move { registry.other_providers(&id, Priority::Known).await.map(|others| others.is_empty()) };
        let answer = tokio::spawn(async move { alone.try_get_with(key, ask).await.unwrap_or(true) });
        answer.await.unwrap_or(true)
    }
}

/// Whether the selection needs no row that is dated before `covered`.
async fn is_covered(reader: Reader, partition: u32, selection: &Selection, covered: u64) -> Result<bool, ApiError> {
    match *selection {
        _ if covered == 0 => Ok(true),
        Selection::Range { from, .. } => Ok(from.timestamp >= covered),
        Selection::Last { count, to } => {
            let from = Position { timestamp: covered, sequence: 0 };
            reader.has_rows(partition, (from, to), count).await.map_err(storage_failed)
        }
    }
}
