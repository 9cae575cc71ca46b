//! The history and summary routes, and who is let in to them.

use std::time::Duration;

use axum::response::{IntoResponse, Response};
use http::request::Parts;
use pombal_client::history::Summary;
use pombal_cluster::{Filter, Position, Reader, Selection};
use pombal_proto::{
    StreamId,
    archive::StreamFacts,
    request::{Subject, VerifiedRequest},
};

use super::{
    Api, envelope,
    error::{ApiError, json, storage_failed},
    limits::READ_TIMEOUT,
    request::{self, Target},
};
use crate::{
    clock,
    facts::Undecided,
    policy::{
        ChainAnswer,
        read::{self, Access},
    },
};

/// A reader who has been let in. A signed request has yet to spend its nonce, so one that is refused writes nothing.
enum ReadGrant {
    Open(Reader),
    /// There is no quorum, and the operator prefers an answer that may be out of date to none.
    Stale(Reader),
    /// With the facts that it was judged by.
    Signed(VerifiedRequest, StreamFacts),
}

impl ReadGrant {
    fn marks(&self) -> Option<[(&'static str, &'static str); 2]> {
        const STALE: &str = "pombal-stale";
        matches!(self, ReadGrant::Stale(_)).then_some([(STALE, "true"), ("access-control-expose-headers", STALE)])
    }
}

/// A stream that has been assigned to us at some time.
pub struct Known {
    pub id: StreamId,
    pub facts: StreamFacts,
}

/// What a signature would cover.
#[derive(Clone, Copy)]
struct Read<'a> {
    target: &'a Target,
    kind: &'a str,
    request: &'a Parts,
}

impl Api {
    pub(super) async fn history(&self, target: &Target, kind: &str, request: &Parts) -> Result<Response, ApiError> {
        if kind == "last" {
            self.budget.note_request();
        }
        let read = Read { target, kind, request };
        let grant = self.admit(read).await?;
        let wanted = request::history(kind, request.uri.query().unwrap_or_default())?;
        let marks = grant.marks();
        let reader = self.redeem(grant, read, &wanted.1).await?;
        Ok((marks, self.send_rows(reader, target.stored_partition(), wanted, request).await?).into_response())
    }

    pub(super) async fn summary(&self, target: &Target, request: &Parts) -> Result<Response, ApiError> {
        let read = Read { target, kind: "", request };
        let grant = self.admit(read).await?;
        let marks = grant.marks();
        let everything = Selection::Range { from: Position::FIRST, to: Position::LAST, filter: Filter::default() };
        let reader = self.redeem(grant, read, &everything).await?;
        let summary = reader.summary(target.stored_partition()).await.map_err(storage_failed)?;
        let summary = json(Summary {
            total_bytes: summary.bytes,
            total_messages: summary.rows,
            first_message: summary.first_timestamp,
            last_message: summary.last_timestamp,
        });
        Ok((marks, summary).into_response())
    }

    /// Reads the stream's state if what this member knows of it is too old to answer by, or if it knows nothing.
    pub(super) async fn consult_chain(&self, stream: &str, time_limit: Duration) -> Result<(), ApiError> {
        let is_held = || self.cluster.with_catalog(|catalog| catalog.entry(stream).is_some());
        match self.chain.on_demand.before_request(stream, is_held).await {
            Ok(()) => Ok(()),
            Err(Undecided::Access) => Err(ApiError::AccessUnknown),
            Err(Undecided::Assignment) if self.chain.observations.get().is_search_complete => Ok(()),
            // An empty answer would be believed. Another member may have found the stream, though.
            Err(Undecided::Assignment) => {
                self.look_up(stream, time_limit).await?.1.map(drop).ok_or(ApiError::AssignmentUnknown)
            }
        }
    }

    /// Passes the read barrier, and returns the newest facts that this member has. `None` is a stream that reads as empty.
    pub(super) async fn look_up(
        &self,
        stream: &str,
        time_limit: Duration,
    ) -> Result<(Reader, Option<Known>), ApiError> {
        self.identify(stream, self.cluster.reader(stream, time_limit).await?)
    }

    fn identify(&self, stream: &str, reader: Reader) -> Result<(Reader, Option<Known>), ApiError> {
        match (stream.parse(), self.chain.streams.newest_facts(stream, reader.entry())) {
            (Ok(id), Some(facts)) => Ok((reader, Some(Known { id, facts }))),
            // Only rows have named it so far.
            _ if reader.entry().is_some() => Err(ApiError::AccessUnknown),
            _ => Ok((reader, None)),
        }
    }

    /// A nonce is its read's barrier. So a signed read that this replica's facts let in goes ahead without another, and
    /// is judged again if they turn out to have changed. A refusal waits for the barrier.
    async fn admit(&self, read: Read<'_>) -> Result<ReadGrant, ApiError> {
        let stream = &read.target.stream;
        let mut early = None;
        self.consult_chain(stream, READ_TIMEOUT).await?;
        if let Ok((_, Some(known))) = self.identify(stream, self.cluster.stale_reader(stream)) {
            match self.judge(&known, read).await {
                Ok(Some(verified)) => return Ok(ReadGrant::Signed(verified, known.facts)),
                Ok(None) => {}
                Err(refusal) => early = Some((refusal, known.facts)),
            }
        }
        let (reader, known) = match self.look_up(stream, READ_TIMEOUT).await {
            Err(ApiError::NoQuorum) if self.settings.rules().serve_stale && !self.cluster.is_merging() => {
                return self.admit_stale(stream);
            }
            found => found?,
        };
        let Some(known) = known else { return Ok(ReadGrant::Open(reader)) };
        if let Some((refusal, _)) = early.filter(|(_, facts)| *facts == known.facts) {
            return Err(refusal);
        }
        Ok(match self.judge(&known, read).await? {
            Some(verified) => ReadGrant::Signed(verified, known.facts),
            None => ReadGrant::Open(reader),
        })
    }

    /// Who is let in, or `None` if anyone is.
    async fn judge(&self, Known { id, facts }: &Known, read: Read<'_>) -> Result<Option<VerifiedRequest>, ApiError> {
        let Read { target, kind, request } = read;
        let access = match read::access(id.as_str(), facts, self.settings.rules().signed_reads, clock::now_seconds()) {
            Access::Anyone => return Ok(None),
            Access::Gone => return Err(ApiError::NoSuchStream),
            private => private,
        };
        let query = form_urlencoded::parse(request.uri.query().unwrap_or_default().as_bytes()).into_owned().collect();
        let subject = Subject::read(&target.stream, target.partition, kind, query);
        let verified = envelope::from_headers(&request.headers)?.verify(&subject, clock::now_millis())?;
        match Box::pin(self.chain.checker.may_read(id, facts, access, verified.user)).await {
            ChainAnswer::Yes => Ok(Some(verified)),
            ChainAnswer::No => Err(ApiError::Forbidden),
            // An outage must not leak history.
            ChainAnswer::Unreachable => Err(ApiError::AccessUnknown),
        }
    }

    /// Only to a stream that is public whatever `api.signed_reads` says, and that this replica has some history of.
    fn admit_stale(&self, stream: &str) -> Result<ReadGrant, ApiError> {
        let is_public = |it: &Known| read::access(stream, &it.facts, true, clock::now_seconds()) == Access::Anyone;
        match self.identify(stream, self.cluster.stale_reader(stream)) {
            Ok((reader, Some(known))) if reader.entry().is_some() && is_public(&known) => Ok(ReadGrant::Stale(reader)),
            _ => Err(ApiError::NoQuorum),
        }
    }

    async fn redeem(&self, grant: ReadGrant, read: Read<'_>, selection: &Selection) -> Result<Reader, ApiError> {
        let (verified, judged_by) = match grant {
            ReadGrant::Open(reader) => return self.coverage.pass(reader, read.target, selection, read.request).await,
            ReadGrant::Stale(reader) => return Ok(reader),
            ReadGrant::Signed(verified, facts) => (verified, facts),
        };
        let stream = &read.target.stream;
        let (reader, known) =
            self.identify(stream, self.cluster.signed_reader(&verified, stream, READ_TIMEOUT).await??)?;
        if let Some(changed) = known.filter(|known| known.facts != judged_by) {
            self.judge(&changed, read).await?;
        }
        Ok(reader)
    }
}
