//! Nonces, erasure and expiry: the part of the handle that is not about starting, stopping or plain reads and writes.

use std::time::Duration;

use bytes::Bytes;
use pombal_proto::{
    Address, StreamId, StreamPart,
    archive::{
        Blank, Expire, ForgetNonces, Judge, Nonce, NoteMissing, Outcome, Purge, PurgeOutcome, RowVerdict, Target,
        command::Kind, purge::Right,
    },
    request::Asker,
};
use tokio::time::{sleep, timeout};

use crate::{
    Cluster, Position, Reader, StorageError, Unavailable, UnverifiedPage,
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

    /// Whether this replica has any nonce that was issued before that time.
    pub async fn has_nonces(&self, issued_before: u64) -> Result<bool, StorageError> {
        Ok(self.0.member.rows.with_database(move |database| database.has_nonces(issued_before)).await?)
    }

    pub async fn forget_nonces(&self, issued_before: u64) -> Result<(), Unavailable> {
        self.repeat(Kind::ForgetNonces(ForgetNonces { issued_before })).await
    }

    /// A page of a stream's unverified rows on this replica. `start` is empty, or the `next` of the page before.
    pub async fn unverified(
        &self,
        stream: &StreamId,
        start: Bytes,
        with_undecidable: bool,
    ) -> Result<UnverifiedPage, StorageError> {
        let Some(number) = self.with_catalog(|it| Some(it.entry(stream.as_str())?.number)) else {
            return Ok(UnverifiedPage::default());
        };
        let rows = &self.0.member.rows;
        Ok(rows.with_database(move |database| database.unverified(number, &start, with_undecidable)).await?)
    }

    /// The message of a row that [`Cluster::unverified`] has listed. `None` if it has been removed since.
    pub async fn message(&self, key: Bytes) -> Result<Option<Bytes>, StorageError> {
        Ok(self.0.member.rows.with_database(move |database| database.message(&key)).await?)
    }

    /// For at most a page of rows. It needs format 2.
    pub async fn judge(&self, verdicts: Vec<RowVerdict>) -> Result<(), Unavailable> {
        self.repeat(Kind::Judge(Judge { verdicts })).await
    }

    /// Large removals go in steps, so that no one command holds up the log.
    async fn repeat(&self, command: Kind) -> Result<(), Unavailable> {
        while let Outcome { has_more: true, .. } = self.0.member.propose(command.clone()).await? {}
        Ok(())
    }
}
