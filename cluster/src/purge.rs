//! A client's purge, as one command or, where strangers have crowded a position, as several.

use std::{collections::BTreeMap, time::Duration};

use backon::Retryable;
use bytes::Bytes;
use pombal_proto::{
    Address, StreamPart,
    archive::{Blank, Purge, PurgeOutcome, Target, command::Kind, purge::Right},
    request::VerifiedRequest,
};
use pombal_store::Position;

use crate::{
    cluster::Cluster,
    commands::{Replayed, nonce},
    error::Unavailable,
    limits::{RETRY_UNTIL_GIVEN_UP, UNMATCHED_TOMBSTONES_MAX},
};

/// One purge's worth. A stream that has no room keeps this many, since their messages may be in a spool already.
const UNMATCHED_WITHOUT_ROOM: u32 = 100;

/// Whose rows a user may erase.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    Everything,
    SignedBy(Address),
    Nothing,
}

pub struct PurgeRequest<'a> {
    pub caller: &'a VerifiedRequest,
    pub part: StreamPart,
    pub targets: &'a [Position],
    pub scope: Scope,
    /// No message that is dated later can be on its way.
    pub latest: u64,
    /// Whether the stream's quota and the disk allow it to grow. Rows are erased either way.
    pub has_room: bool,
}

impl Cluster {
    /// Erases the rows at the targets that the scope covers, and keeps them from coming back. Every read that starts after
    /// this returns, on any member, sees them gone.
    pub async fn purge(
        &self,
        request: PurgeRequest<'_>,
        timeout: Duration,
    ) -> Result<Result<Vec<PurgeOutcome>, Replayed>, Unavailable> {
        let results = tokio::time::timeout(timeout, self.purge_distinct(&request)).await.map_err(|_| Unavailable)??;
        Ok(results.map(|mut results| {
            // A target that is named again finds its rows gone.
            let take = |target: &Position| match results[target] {
                PurgeOutcome::Deleted => results.insert(*target, PurgeOutcome::NotFound).unwrap_or_default(),
                other => other,
            };
            request.targets.iter().map(take).collect()
        }))
    }

    async fn purge_distinct(
        &self,
        request: &PurgeRequest<'_>,
    ) -> Result<Result<BTreeMap<Position, PurgeOutcome>, Replayed>, Unavailable> {
        let (right, author) = match request.scope {
            Scope::Everything => (Some(Right::Everything(Blank {})), Bytes::new()),
            Scope::SignedBy(Address(signer)) => (Some(Right::SignedBy(signer.to_vec().into())), signer.to_vec().into()),
            Scope::Nothing => (None, Bytes::new()),
        };
        let mut purge = Purge {
            stream_id: request.part.stream.to_string(),
            partition: request.part.partition,
            nonce: Some(nonce(request.caller)),
            right,
            unmatched_max: self.unmatched_max(request),
            latest: Some(request.latest),
            ..Purge::default()
        };
        let mut results = BTreeMap::from_iter(request.targets.iter().map(|&target| (target, PurgeOutcome::NotFound)));
        let mut unfinished: Vec<_> = results.keys().map(|&target| (target, Bytes::new())).collect();
        loop {
            let target = |(Position { timestamp, sequence }, start_at)| (Target { timestamp, sequence }, start_at);
            (purge.targets, purge.start_at) = unfinished.iter().cloned().map(target).unzip();
            let outcome = (|| self.0.leader.propose(Kind::Purge(purge.clone()))).retry(RETRY_UNTIL_GIVEN_UP).await?;
            if outcome.fresh != [true] {
                return Ok(Err(Replayed));
            }
            for ((target, _), result) in unfinished.iter().zip(outcome.targets()) {
                results.entry(*target).and_modify(|so_far| {
                    if *so_far == PurgeOutcome::NotFound || result == PurgeOutcome::Deleted {
                        *so_far = result;
                    }
                });
            }
            let rest = unfinished.into_iter().map(|(target, _)| target).zip(outcome.go_on_at);
            let rest: Vec<_> = rest.filter(|(_, start_at)| !start_at.is_empty()).collect();
            unfinished = self.skip_others(request, author.clone(), rest, outcome.index).await?;
            if unfinished.is_empty() {
                return Ok(Ok(results));
            }
        }
    }

    /// Moves each search on to the next row that it would erase. So the rows of others are looked at once, by this member,
    /// and not in `apply` by all. The tombstones that were left at `index` keep any further such row out.
    async fn skip_others(
        &self,
        request: &PurgeRequest<'_>,
        author: Bytes,
        searches: Vec<(Position, Bytes)>,
        index: u64,
    ) -> Result<Vec<(Position, Bytes)>, Unavailable> {
        if searches.is_empty() {
            return Ok(searches);
        }
        self.0.store.wait_until_applied(index).await;
        let part = request.part.clone();
        let skipped = self.0.store.with_database(move |database| {
            let next = |(target, start_at): (Position, Bytes)| {
                let digest = database.next_covered(&part, target, &author, &start_at).transpose()?;
                Some(digest.map(|digest| (target, Bytes::copy_from_slice(&digest))))
            };
            searches.into_iter().filter_map(next).collect()
        });
        skipped.await.map_err(|_| Unavailable)
    }

    /// Tombstones that match nothing must be no way round a quota or a block. Without room, a new one replaces the oldest.
    fn unmatched_max(&self, PurgeRequest { part, scope, has_room, .. }: &PurgeRequest<'_>) -> u32 {
        self.with_catalog(|catalog| {
            let present = catalog.entry(part.stream.as_str()).map_or(0, |entry| match scope {
                Scope::Everything => entry.admin_unmatched_next - entry.admin_unmatched_first,
                _ => entry.unmatched_next - entry.unmatched_first,
            });
            let present = present.min(UNMATCHED_TOMBSTONES_MAX.into()) as u32;
            match (catalog.is_blocked(&part.stream), has_room) {
                (true, _) => present,
                (false, false) => present.max(UNMATCHED_WITHOUT_ROOM),
                (false, true) => UNMATCHED_TOMBSTONES_MAX,
            }
        })
    }
}
