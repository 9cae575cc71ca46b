//! The history and summary routes, and who is let in to them.

use std::time::Duration;

use axum::response::{IntoResponse, Response};
use http::request::Parts;
use pombal_cluster::{Query, Reader};
use pombal_proto::{
    StreamId,
    archive::StreamFacts,
    request::{Asker, Subject},
};
use serde::Serialize;

use super::{
    Api, envelope,
    error::{ApiError, json, storage_failed},
    format::Format,
    gzip, history,
    limits::READ_PATIENCE,
    request::{self, Target},
};
use crate::{
    clock,
    policy::{
        ChainAnswer,
        read::{self, Access},
    },
};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct PartitionSummary {
    total_bytes: u64,
    total_messages: u64,
    first_message: u64,
    last_message: u64,
}

/// A reader who has been let in. A signed request has yet to spend its nonce, so one that is refused writes nothing.
enum Pass {
    Open(Reader),
    /// There is no quorum, and the operator prefers an answer that may be out of date to none.
    Stale(Reader),
    Signed(Asker),
}

impl Pass {
    fn marks(&self) -> Option<[(&'static str, &'static str); 2]> {
        const STALE: &str = "pombal-stale";
        matches!(self, Pass::Stale(_)).then_some([(STALE, "true"), ("access-control-expose-headers", STALE)])
    }
}

/// A stream that has been assigned to us at some time.
pub struct Known {
    pub id: StreamId,
    pub facts: StreamFacts,
}

impl Api {
    pub(super) async fn history(&self, target: &Target, kind: &str, request: &Parts) -> Result<Response, ApiError> {
        let pass = self.admit(target, kind, request).await?;
        let (format, selection) = request::history(kind, request.uri.query().unwrap_or_default())?;
        let query = Query { selection, with_messages: format != Format::Metadata };
        let connection = request.extensions.get().cloned().unwrap_or_default();
        let marks = pass.marks();
        let scan = self.redeem(pass, target).await?.scan(target.stored_partition(), query);
        Ok((
            marks,
            history::respond(scan, format, gzip::is_accepted(&request.headers), &self.budget, connection).await?,
        )
            .into_response())
    }

    pub(super) async fn summary(&self, target: &Target, request: &Parts) -> Result<Response, ApiError> {
        let pass = self.admit(target, "", request).await?;
        let marks = pass.marks();
        let reader = self.redeem(pass, target).await?;
        let summary = reader.summary(target.stored_partition()).await.map_err(storage_failed)?;
        let summary = json(PartitionSummary {
            total_bytes: summary.bytes,
            total_messages: summary.rows,
            first_message: summary.first_timestamp,
            last_message: summary.last_timestamp,
        });
        Ok((marks, summary).into_response())
    }

    /// Passes the read barrier, and returns the newest facts that this member has. `None` is a stream that reads as empty.
    pub(super) async fn look_up(&self, stream: &str, patience: Duration) -> Result<(Reader, Option<Known>), ApiError> {
        self.identify(stream, self.cluster.reader(stream, patience).await?)
    }

    fn identify(&self, stream: &str, reader: Reader) -> Result<(Reader, Option<Known>), ApiError> {
        let replicated = reader.entry().and_then(|entry| entry.facts.clone());
        let facts = self.streams.facts(stream).into_iter().chain(replicated).max_by_key(|facts| facts.block);
        match (stream.parse(), facts) {
            (Ok(id), Some(facts)) => Ok((reader, Some(Known { id, facts }))),
            // Only rows have named it so far.
            _ if reader.entry().is_some() => Err(ApiError::AccessUnknown),
            _ => Ok((reader, None)),
        }
    }

    async fn admit(&self, target: &Target, kind: &str, request: &Parts) -> Result<Pass, ApiError> {
        let (reader, known) = match self.look_up(&target.stream, READ_PATIENCE).await {
            Err(ApiError::NoQuorum) if self.serve_stale => return self.admit_stale(&target.stream),
            found => found?,
        };
        let Some(Known { id, facts }) = known else { return Ok(Pass::Open(reader)) };
        let access = match read::access(id.as_str(), &facts, self.signed_reads, clock::now_seconds()) {
            Access::Anyone => return Ok(Pass::Open(reader)),
            Access::Gone => return Err(ApiError::NoSuchStream),
            private => private,
        };
        let query = form_urlencoded::parse(request.uri.query().unwrap_or_default().as_bytes()).into_owned().collect();
        let subject = Subject::read(&target.stream, target.partition, kind, query);
        let asker = envelope::from_headers(&request.headers)?.verify(&subject, clock::now_millis())?;
        match self.authority.may_read(&id, &facts, access, asker.user).await {
            ChainAnswer::Yes => Ok(Pass::Signed(asker)),
            ChainAnswer::No => Err(ApiError::Forbidden),
            // An outage must not leak history.
            ChainAnswer::Unreachable => Err(ApiError::AccessUnknown),
        }
    }

    /// Only to a stream that is public whatever `api.signed_reads` says, and that this replica has some history of.
    fn admit_stale(&self, stream: &str) -> Result<Pass, ApiError> {
        let is_public = |it: &Known| read::access(stream, &it.facts, true, clock::now_seconds()) == Access::Anyone;
        match self.identify(stream, self.cluster.stale_reader(stream)) {
            Ok((reader, Some(known))) if reader.entry().is_some() && is_public(&known) => Ok(Pass::Stale(reader)),
            _ => Err(ApiError::NoQuorum),
        }
    }

    async fn redeem(&self, pass: Pass, target: &Target) -> Result<Reader, ApiError> {
        match pass {
            Pass::Open(reader) | Pass::Stale(reader) => Ok(reader),
            Pass::Signed(asker) => Ok(self.cluster.signed_reader(&asker, &target.stream, READ_PATIENCE).await??),
        }
    }
}
