//! Keeps back the reads of a newly assigned stream that its backfill has yet to cover. A client would believe a short answer.

use std::{
    collections::HashMap,
    pin::pin,
    sync::Arc,
    time::{Duration, Instant},
};

use futures::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use http::request::Parts;
use parking_lot::Mutex;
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
const REMEMBERED_MAX: usize = 4096;

/// Whether a stream has no other provider, and when that was asked.
type IsAlone = (Shared<BoxFuture<'static, bool>>, Instant);

pub struct CoverageCheck {
    cluster: Cluster,
    streams: Streams,
    registry: Arc<dyn Registry>,
    is_enabled: bool,
    alone: Mutex<HashMap<StreamId, IsAlone>>,
}

impl CoverageCheck {
    pub fn new(cluster: Cluster, streams: Streams, registry: Arc<dyn Registry>, is_enabled: bool) -> CoverageCheck {
        CoverageCheck { cluster, streams, registry, is_enabled, alone: Mutex::default() }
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
            let replicated = reader.entry().and_then(|entry| entry.facts.clone());
            let newest = self.streams.facts(&target.stream).into_iter().chain(replicated).max_by_key(|it| it.block);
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
        let answer = {
            let mut alone = self.alone.lock();
            let lifetime = self.streams.time_since_changed(&id).map_or(HOLD_MAX, |age| age.min(HOLD_MAX));
            if alone.get(&id).is_some_and(|(_, asked_at)| asked_at.elapsed() > lifetime) {
                alone.remove(&id);
            } else if alone.len() >= REMEMBERED_MAX {
                alone.clear();
            }
            let (registry, stream) = (self.registry.clone(), id.clone());
            let ask =
                async move { registry.other_providers(&stream, Priority::Known).await.unwrap_or_default().is_empty() };
            let start = || (tokio::spawn(ask).map(|answer| answer.unwrap_or(true)).boxed().shared(), Instant::now());
            alone.entry(id).or_insert_with(start).0.clone()
        };
        answer.await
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
