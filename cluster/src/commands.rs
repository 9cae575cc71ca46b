//! Nonces, erasure and expiry: the part of the handle that is not about starting, stopping or plain reads and writes.

use std::time::Duration;

use bytes::Bytes;
use pombal_proto::{
    Address, StreamId, StreamPart,
    archive::{
        Blank, Expire, ForgetNonces, Nonce, NoteMissing, Outcome, Purge, PurgeOutcome, Resolve, Target, command::Kind,
        purge::Right,
    },
    request::Asker,
};
use tokio::time::{sleep, timeout};

use crate::{
    Cluster, Position, Reader, Row, StorageError, Unavailable,
    limits::{RETRY_PAUSE, UNMATCHED_TOMBSTONES_MAX},
};

/// Whose rows a user may erase.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    Everything,
    SignedBy(Address),
    Nothing,
}

/// The request's nonce has been used before, on this member or another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Replayed;

fn nonce(asker: &Asker) -> Nonce {
    Nonce { digest: Bytes::copy_from_slice(&asker.nonce_digest), issued_at: asker.issued_at, attempt: rand::random() }
}

impl Cluster {
    /// Spends the request's nonce. That entry, once applied here, is the read's barrier.
    pub async fn signed_reader(
        &self,
        asker: &Asker,
        stream: &str,
        patience: Duration,
    ) -> Result<Result<Reader, Replayed>, Unavailable> {
        let spend = async {
            // So that a replay costs no write.
            let (rows, digest) = (&self.0.member.rows, asker.nonce_digest);
            if rows.database().may_have_nonce(&digest)
                && let Ok(true) = rows.with_database(move |database| database.has_nonce(&digest)).await
            {
                return Ok(Err(Replayed));
            }
            let Some(index) = self.0.nonces.write(nonce(asker)).await? else { return Ok(Err(Replayed)) };
            rows.applied().wait_for(|applied| applied.index >= index).await.map_err(|_| Unavailable)?;
            Ok(Ok(self.stale_reader(stream)))
        };
        timeout(patience, spend).await.map_err(|_| Unavailable)?
    }

    /// Erases the rows at `targets` that `scope` covers, and keeps them from coming back. Every read that starts after
    /// this returns, on any member, sees them gone.
    pub async fn purge(
        &self,
        asker: &Asker,
        part: &StreamPart,
        targets: &[Position],
        scope: Scope,
        patience: Duration,
    ) -> Result<Result<Vec<PurgeOutcome>, Replayed>, Unavailable> {
        let purge = Purge {
            stream_id: part.stream.to_string(),
            partition: part.partition,
            targets: targets.iter().map(|&Position { timestamp, sequence }| Target { timestamp, sequence }).collect(),
            nonce: Some(nonce(asker)),
            right: match scope {
                Scope::Everything => Some(Right::Everything(Blank {})),
                Scope::SignedBy(signer) => Some(Right::SignedBy(Bytes::copy_from_slice(&signer.0))),
                Scope::Nothing => None,
            },
            unmatched_max: UNMATCHED_TOMBSTONES_MAX,
        };
        let insist = async {
            loop {
                match self.0.member.propose(Kind::Purge(purge.clone())).await {
                    Ok(outcome) => break outcome,
                    Err(Unavailable) => sleep(RETRY_PAUSE).await,
                }
            }
        };
        let outcome = timeout(patience, insist).await.map_err(|_| Unavailable)?;
        Ok(if outcome.fresh == [true] { Ok(outcome.targets().collect()) } else { Err(Replayed) })
    }

    /// Whether this replica has any row or tombstone of the stream that is dated before `before`.
    pub async fn has_older(&self, stream: &StreamId, before: u64) -> Result<bool, StorageError> {
        let Some(number) = self.with_catalog(|it| Some(it.entry(stream.as_str())?.number)) else { return Ok(false) };
        Ok(self.0.member.rows.with_database(move |database| database.has_older(number, before)).await?)
    }

    /// Removes the stream's rows and tombstones that are dated before `before`. `u64::MAX` drops them all.
    pub async fn expire(&self, stream: &StreamId, before: u64, now: u64) -> Result<(), Unavailable> {
        self.repeat(Kind::Expire(Expire { stream_id: stream.to_string(), before, now })).await
    }

    pub async fn note_missing(&self, stream: &StreamId, since: u64) -> Result<(), Unavailable> {
        self.repeat(Kind::NoteMissing(NoteMissing { stream_id: stream.to_string(), since })).await
    }

    /// Writes nothing if there are none.
    pub async fn forget_nonces(&self, issued_before: u64) -> Result<(), Unavailable> {
        match self.0.member.rows.with_database(move |database| database.has_nonces(issued_before)).await {
            Ok(false) => Ok(()),
            _ => self.repeat(Kind::ForgetNonces(ForgetNonces { issued_before })).await,
        }
    }

    /// A page of this replica's unverified rows, with their keys, from after the key `after`.
    pub async fn unverified(&self, after: Bytes) -> Result<Vec<(Bytes, Row)>, StorageError> {
        Ok(self.0.member.rows.with_database(move |database| database.unverified(&after)).await?)
    }

    /// For at most a page of rows.
    pub async fn resolve(&self, verdicts: Resolve) -> Result<(), Unavailable> {
        self.repeat(Kind::Resolve(verdicts)).await
    }

    /// Large removals go in steps, so that no one command holds up the log.
    async fn repeat(&self, command: Kind) -> Result<(), Unavailable> {
        while let Outcome { has_more: true, .. } = self.0.member.propose(command.clone()).await? {}
        Ok(())
    }
}
