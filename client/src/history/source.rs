//! One URL of a storage node, and single questions to it.

use std::time::Duration;

use bytes::{Bytes, BytesMut};
use http::StatusCode;
use pombal_proto::{SigningKey, StreamPart};
use reqwest::RequestBuilder;
use serde::Deserialize;
use tokio::time::{Instant, timeout_at};

use crate::{
    BaseUrl, Read,
    answer::{Answer, Place},
    endpoint::Capabilities,
    partition_path, root_cause,
};

const SMALL_ANSWER_BYTES_MAX: usize = 16 << 10;

pub struct Source {
    pub url: BaseUrl,
    pub http: reqwest::Client,
    /// For private streams.
    pub key: Option<SigningKey>,
    pub limits: Limits,
}

/// An answer is read this far. The next question goes on from there.
#[derive(Clone, Copy)]
pub struct Limits {
    /// It has to be more than the largest message.
    pub bytes: usize,
    /// How long the node may be silent.
    pub silence: Duration,
    pub time: Duration,
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum Failure {
    #[error("{0}")]
    Transient(String),
    #[error("it is private (401)")]
    Private,
    #[error("it refuses the key ({0})")]
    KeyRefused(StatusCode),
    #[error("the rows at {}:{} are more than one answer may hold, and were left out", .0.0, .0.1)]
    Crowded(Place),
    #[error("it answers {0}")]
    Refused(StatusCode),
}

impl Failure {
    pub fn is_transient(&self) -> bool {
        matches!(self, Failure::Transient(_))
    }

    pub(super) fn cut_short() -> Failure {
        Failure::Transient("it cuts its answers short".into())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Raw,
    Metadata,
}

/// A partition in four numbers. Old nodes' totals also count what has expired, and what came twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, serde::Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Summary {
    pub total_bytes: u64,
    pub total_messages: u64,
    /// Timestamps. Both are zero if there is no row.
    pub first_message: u64,
    pub last_message: u64,
}

impl Source {
    /// `None` if the node has no such route, or answers something else there.
    async fn get_json<T: serde::de::DeserializeOwned>(&self, path: &str) -> Result<Option<T>, Failure> {
        match self.fetch(self.http.get(format!("{}{path}", self.url.as_str())), SMALL_ANSWER_BYTES_MAX).await {
            Ok((body, true)) => Ok(serde_json::from_slice(&body).ok()),
            Ok((_, false)) => Err(Failure::cut_short()),
            Err(failure) if failure.is_transient() => Err(failure),
            Err(_) => Ok(None),
        }
    }

    /// It signs only after a 401, so that the node does not learn who copies a public stream.
    async fn read(
        &self,
        part: &StreamPart,
        kind: &'static str,
        query: Vec<(&str, String)>,
    ) -> Result<(Bytes, bool), Failure> {
        let query = query.into_iter().map(|(name, value)| (name.to_owned(), value)).collect();
        let read = Read { part: part.clone(), kind, query, needs: Vec::new() };
        let ask = |key| self.fetch(read.request(&self.http, &self.url, key), self.limits.bytes);
        match (ask(None).await, &self.key) {
            (Err(Failure::Private), Some(key)) => ask(Some(key)).await.map_err(|failure| match failure {
                Failure::Private => Failure::KeyRefused(StatusCode::UNAUTHORIZED),
                Failure::Refused(StatusCode::FORBIDDEN) => Failure::KeyRefused(StatusCode::FORBIDDEN),
                failure => failure,
            }),
            (answer, _) => answer,
        }
    }

    /// The body as far as it came, and whether it came to its end. It is never decompressed.
    async fn fetch(&self, request: RequestBuilder, bytes_max: usize) -> Result<(Bytes, bool), Failure> {
        let end = Instant::now() + self.limits.time;
        let deadline = || end.min(Instant::now() + self.limits.silence);
        let sent = timeout_at(deadline(), request.send()).await;
        let response = sent.map_err(|_| Failure::Transient("it stalls".into()))?;
        let mut response = match response.map_err(|cause| Failure::Transient(root_cause(&cause)))? {
            response if response.status() == StatusCode::OK => response,
            response => {
                return Err(match response.status() {
                    StatusCode::UNAUTHORIZED => Failure::Private,
                    status if status.is_server_error() || matches!(status.as_u16(), 408 | 429) => {
                        Failure::Transient(format!("it answers {status}"))
                    }
                    status => Failure::Refused(status),
                });
            }
        };
        let mut bytes = BytesMut::new();
        while bytes.len() < bytes_max && Instant::now() < end {
            match timeout_at(deadline(), response.chunk()).await {
                Ok(Ok(Some(chunk))) => {
                    // Left to itself, the buffer would double past the limit.
                    if bytes.len() + chunk.len() > SMALL_ANSWER_BYTES_MAX {
                        bytes.reserve(bytes_max - bytes.len());
                    }
                    bytes.extend_from_slice(&chunk[..chunk.len().min(bytes_max - bytes.len())]);
                }
                Ok(Ok(None)) => return Ok((bytes.freeze(), true)),
                Ok(Err(_)) | Err(_) => break,
            }
        }
        Ok((bytes.freeze(), false))
    }

    pub async fn capabilities(&self) -> Result<Capabilities, Failure> {
        Ok(self.get_json("/capabilities").await?.unwrap_or_default())
    }

    /// `None` if the node gives none, as for a private stream.
    pub async fn summary(&self, part: &StreamPart) -> Result<Option<Summary>, Failure> {
        self.get_json(&partition_path(part, "metadata")).await
    }

    /// The rows from `from` to the end of the millisecond `to`.
    pub async fn range(&self, part: &StreamPart, from: Place, to: i64, format: Format) -> Result<Answer, Failure> {
        // Old nodes answer wrongly when both ends are in one millisecond and a sequence number is given.
        let ((timestamp, sequence), end) = (from, if from.1 > 0 { to.max(from.0.saturating_add(1)) } else { to });
        let query = vec![
            ("fromTimestamp", timestamp.to_string()),
            ("fromSequenceNumber", sequence.to_string()),
            ("toTimestamp", end.to_string()),
            ("format", if format == Format::Raw { "raw" } else { "metadata" }.to_owned()),
        ];
        let (body, has_ended) = self.read(part, "range", query).await?;
        let parse = move || match format {
            Format::Raw => Answer::from_raw(body, has_ended),
            Format::Metadata => Answer::from_metadata(&body, has_ended),
        };
        let parsed = tokio::task::spawn_blocking(parse).await;
        let mut answer = parsed.map_err(|cause| Failure::Transient(cause.to_string()))?;
        answer.lines.retain(|line| (line.place >= from && line.place.0 <= to) || line.place.0 < 0);
        Ok(answer)
    }

    /// The timestamp of the newest row.
    pub async fn newest(&self, part: &StreamPart) -> Result<Option<i64>, Failure> {
        let (body, has_ended) = self.read(part, "last", vec![("count", "1".into()), ("format", "raw".into())]).await?;
        match Answer::from_raw(body, has_ended) {
            Answer { lines, seems_whole: true, .. } => Ok(lines.last().map(|line| line.place.0)),
            _ => Err(Failure::cut_short()),
        }
    }
}
