//! The handle's methods for nonces, expiry and unverified rows.

use std::time::Duration;

use bytes::Bytes;
use pombal_proto::{
    StreamId,
    archive::{Expire, ForgetNonces, Judge, Nonce, NoteMissing, Outcome, Resolve, RowVerdict, Ruling, command::Kind},
    request::VerifiedRequest,
};
use pombal_store::{Reader, StorageError, UnverifiedPage, files::blocking};

use crate::{cluster::Cluster, error::Unavailable};

/// The request's nonce has been used before, on this member or another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Replayed;

pub(crate) fn nonce(caller: &VerifiedRequest) -> Nonce {
    Nonce { digest: Bytes::copy_from_slice(&caller.nonce_digest), issued_at: caller.issued_at, attempt: rand::random() }
}

impl Cluster {
    /// Spends the request's nonce. That entry, once applied here, is the read's barrier.
    pub async fn signed_reader(
        &self,
        caller: &VerifiedRequest,
        stream: &str,
        timeout: Duration,
    ) -> Result<Result<Reader, Replayed>, Unavailable> {
        let spend = async {
            // So that a replay costs no write.
            let rows = &self.0.store;
            let digest = caller.nonce_digest;
            if rows.database().may_have_nonce(&digest)
                && let Ok(true) = rows.with_database(move |database| database.has_nonce(&digest)).await
            {
                return Ok(Err(Replayed));
            }
            let Some(index) = self.0.nonces.write(nonce(caller)).await? else { return Ok(Err(Replayed)) };
            rows.wait_until_applied(index).await;
            Ok(Ok(self.stale_reader(stream)))
        };
        tokio::time::timeout(timeout, spend).await.map_err(|_| Unavailable)?
    }

    /// Whether this replica has any row or tombstone of the stream that is dated before `before`.
    pub async fn has_older(&self, stream: &StreamId, before: u64) -> Result<bool, StorageError> {
        let stream = stream.clone();
        Ok(self.0.store.with_database(move |database| database.has_older(&stream, before)).await?)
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
        Ok(self.0.store.with_database(move |database| database.has_nonces(issued_before)).await?)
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
        let stream = stream.clone();
        Ok(self.0.store.with_database(move |it| it.unverified(stream.as_str(), &start, with_undecidable)).await?)
    }

    /// The message of a row that [`Cluster::unverified`] has listed. `None` if it has been removed since.
    pub async fn message(&self, key: Bytes) -> Result<Option<Bytes>, StorageError> {
        let database = self.0.store.database();
        Ok(blocking(move || database.message(&key)).await?)
    }

    /// Whether [`Cluster::judge`] can note that a row is undecidable, which needs format 2.
    pub fn can_note_undecidable(&self) -> bool {
        self.0.leader.allows(&Kind::Judge(Judge::default()))
    }

    /// For at most a page of rows.
    pub async fn judge(&self, verdicts: Vec<RowVerdict>) -> Result<(), Unavailable> {
        if self.can_note_undecidable() {
            return self.repeat(Kind::Judge(Judge { verdicts })).await;
        }
        // Format 1 names a row by its key alone, so here is the last place to see that it is still the one judged.
        let resolve = self.0.store.with_database(move |database| {
            let mut resolve = Resolve::default();
            for verdict in verdicts {
                match verdict.ruling() {
                    _ if database.index(&verdict.key)? != verdict.judged => {}
                    Ruling::Confirmed => resolve.confirmed.push(verdict.key),
                    Ruling::Refused => resolve.refused.push(verdict.key),
                    Ruling::Undecidable => {}
                }
            }
            Ok(resolve)
        });
        self.repeat(Kind::Resolve(resolve.await.map_err(|_| Unavailable)?)).await
    }

    /// Large removals go in steps, so that no one command holds up the log.
    async fn repeat(&self, command: Kind) -> Result<(), Unavailable> {
        while let Outcome { has_more: true, .. } = self.0.leader.propose(command.clone()).await? {}
        Ok(())
    }
}
