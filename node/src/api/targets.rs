//! `purge` and `stored`: signed questions about up to a hundred places in one partition.

use axum::response::Response;
use http::{HeaderMap, header};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use hyper::body::Incoming;
use pombal_cluster::{Position, PurgeRequest};
use pombal_proto::limits::TOMBSTONE_BYTES;
use pombal_proto::{
    archive::PurgeOutcome,
    limits::PARTITIONS_MAX,
    request::{Subject, VerifiedRequest},
};
use serde_json::{Map, Value};
use tokio::time::timeout;

use super::{
    Api,
    envelope::{self, TargetList, no_targets},
    error::{ApiError, bad, json, storage_failed},
    limits::{BODY_BYTES_MAX, BODY_TIMEOUT, TARGETS_TIMEOUT},
    reads::Known,
    request::Target,
};
use crate::{
    clock,
    policy::{ChainAnswer, read},
};

#[derive(Clone, Copy)]
enum Purpose {
    Purge,
    Stored,
}

impl Purpose {
    fn name(self) -> &'static str {
        match self {
            Purpose::Purge => "purge",
            Purpose::Stored => "stored",
        }
    }

    fn nothing_there(self) -> &'static str {
        match self {
            Purpose::Purge => "not_found",
            Purpose::Stored => "absent",
        }
    }
}

/// `None` for a place where no row can be.
fn position(target: &Target, &(timestamp, sequence): &(i64, i64)) -> Option<Position> {
    let position = Position { timestamp: timestamp.try_into().ok()?, sequence: sequence.try_into().ok()? };
    (target.stored_partition() < PARTITIONS_MAX).then_some(position)
}

impl Api {
    pub(super) async fn post(
        &self,
        target: &Target,
        kind: &str,
        headers: &HeaderMap,
        body: Incoming,
    ) -> Result<Response, ApiError> {
        let purposes = [Purpose::Purge, Purpose::Stored];
        let purpose =
            purposes.into_iter().find(|it| kind.eq_ignore_ascii_case(it.name())).ok_or(ApiError::NoSuchRoute)?;
        let _place = self.bodies.try_acquire().map_err(|_| ApiError::Overloaded)?;
        let TargetList { numbers, objects, envelope } = read_list(headers, body).await?;
        let subject = Subject::targets(purpose.name(), &target.stream, target.partition, &numbers);
        let verified = envelope?.verify(&subject, clock::now_millis())?;

        let places: Vec<Option<Position>> = numbers.iter().map(|numbers| position(target, numbers)).collect();
        let answer = self.answer_about(purpose, target, &verified, places.iter().flatten().copied().collect());
        let mut results = timeout(TARGETS_TIMEOUT, answer).await.map_err(|_| ApiError::NoQuorum)??.into_iter();
        let echo = |(text, place): (String, Option<Position>)| {
            let mut object: Map<String, Value> = serde_json::from_str(&text).unwrap_or_default();
            object
                .insert("result".into(), place.and_then(|_| results.next()).unwrap_or(purpose.nothing_there()).into());
            object
        };
        Ok(json(serde_json::json!({ "results": objects.into_iter().zip(places).map(echo).collect::<Vec<_>>() })))
    }

    /// A result for each position, or none at all for a stream that we have never held: that costs no write.
    async fn answer_about(
        &self,
        purpose: Purpose,
        target: &Target,
        verified: &VerifiedRequest,
        positions: Vec<Position>,
    ) -> Result<Vec<&'static str>, ApiError> {
        self.consult_chain(&target.stream, TARGETS_TIMEOUT).await?;
        let Some(stream) = self.look_up(&target.stream, TARGETS_TIMEOUT).await?.1 else { return Ok(Vec::new()) };
        if !stream.facts.exists {
            return Err(ApiError::NoSuchStream);
        }
        match purpose {
            Purpose::Purge => self.purge(stream, target.stored_partition(), verified, &positions).await,
            Purpose::Stored => self.stored(stream, target.stored_partition(), verified, positions).await,
        }
    }

    async fn purge(
        &self,
        stream: Known,
        partition: u32,
        verified: &VerifiedRequest,
        positions: &[Position],
    ) -> Result<Vec<&'static str>, ApiError> {
        let scope = self
            .chain
            .checker
            .may_erase(&stream.id, &stream.facts, verified.user)
            .await
            .ok_or(ApiError::AccessUnknown)?;
        let max_ahead = self.settings.rules().window.max_ahead.as_millis().try_into().unwrap_or(u64::MAX);
        let request = PurgeRequest {
            caller: verified,
            part: stream.id.part(partition),
            targets: positions,
            scope,
            latest: clock::now_millis().saturating_add(max_ahead),
            has_room: self.quota_guard.admit(&stream.id, positions.len() as u64 * TOMBSTONE_BYTES).is_ok(),
        };
        let outcomes = self.cluster.purge(request, TARGETS_TIMEOUT).await??;
        let result = |outcome| match outcome {
            PurgeOutcome::Deleted => "deleted",
            PurgeOutcome::Forbidden => "forbidden",
            PurgeOutcome::NotFound => Purpose::Purge.nothing_there(),
        };
        Ok(outcomes.into_iter().map(result).collect())
    }

    /// Goes by the chain alone: neither an admin stream nor `api.signed_reads` opens it.
    async fn stored(
        &self,
        stream: Known,
        partition: u32,
        verified: &VerifiedRequest,
        positions: Vec<Position>,
    ) -> Result<Vec<&'static str>, ApiError> {
        let user = verified.user;
        let audience = read::audience(&stream.facts, clock::now_seconds());
        let may_read = match self.chain.checker.may_read(&stream.id, &stream.facts, audience, user).await {
            ChainAnswer::Unreachable => return Err(ApiError::AccessUnknown),
            answer => answer == ChainAnswer::Yes,
        };
        let reader = self.cluster.signed_reader(verified, stream.id.as_str(), TARGETS_TIMEOUT).await??;
        let found = reader.find(partition, positions, move |row| read::may_know_of(row, user, may_read)).await;
        let result = |is_there| if is_there { "present" } else { Purpose::Stored.nothing_there() };
        Ok(found.map_err(storage_failed)?.into_iter().map(result).collect())
    }
}

async fn read_list(headers: &HeaderMap, body: Incoming) -> Result<TargetList, ApiError> {
    let collected = timeout(BODY_TIMEOUT, Limited::new(body, BODY_BYTES_MAX as usize).collect()).await;
    let bytes = match collected {
        Ok(Ok(collected)) => collected.to_bytes(),
        Ok(Err(cause)) if cause.is::<LengthLimitError>() => return Err(ApiError::BodyTooLarge),
        _ => return Err(bad("The request body did not arrive whole")),
    };
    let media_type = headers.get(header::CONTENT_TYPE).and_then(|value| value.to_str().ok()?.split(';').next());
    if !media_type.is_some_and(|media_type| media_type.trim().eq_ignore_ascii_case("application/json")) {
        return Err(no_targets());
    }
    envelope::from_body(&bytes)
}
