//! The node that history is copied from.

use std::time::Duration;

use anyhow::bail;
use backon::{ExponentialBuilder, Retryable};
use bytes::{Bytes, BytesMut};
use http::StatusCode;
use pombal_client::{BaseUrl, Read, partition_path, root_cause};
use pombal_proto::{SigningKey, StreamPart};
use reqwest::RequestBuilder;
use serde::Deserialize;
use tokio::time::timeout;

use super::answer::{ANSWER_BYTES_MAX, Answer, Place};

const RETRY: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(40))
    .with_max_delay(Duration::from_secs(5))
    .with_max_times(11);
/// The first question is retried less, so that a mistyped URL fails soon.
const FIRST_QUESTION_RETRY: ExponentialBuilder = RETRY.with_max_times(3);

pub struct Source {
    pub url: BaseUrl,
    pub http: reqwest::Client,
    /// How long it may be silent.
    pub timeout: Duration,
    /// For private streams.
    pub key: Option<SigningKey>,
}

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("{0}")]
    Transient(String),
    #[error(
        "it is private (401); pass a --key-file that may read it, or run the old node on loopback with signed reads off"
    )]
    Private,
    #[error(
        "it refuses the key of --key-file ({0}); check that this account may read the stream, and this machine's clock"
    )]
    KeyRefused(StatusCode),
    #[error("the rows at {}:{} are more than one answer may hold, and were left out", .0.0, .0.1)]
    Crowded(Place),
    #[error("it answers {0}")]
    Refused(StatusCode),
}

impl Failure {
    fn is_transient(&self) -> bool {
        matches!(self, Failure::Transient(_))
    }
}

/// Repeats `attempt` while it fails in a way that may pass, for about half a minute.
pub async fn retry<T, F: Future<Output = Result<T, Failure>>>(attempt: impl FnMut() -> F) -> Result<T, Failure> {
    attempt.retry(RETRY).when(Failure::is_transient).await
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Format {
    Raw,
    Metadata,
}

impl Source {
    async fn get(&self, path: &str, bytes_max: usize) -> Result<(Bytes, bool), Failure> {
        self.fetch(self.http.get(format!("{}{path}", self.url.as_str())), bytes_max).await
    }

    /// It signs only after a 401, so that the node does not learn who copies a public stream.
    async fn read(
        &self,
        part: &StreamPart,
        kind: &'static str,
        query: &[(&str, &dyn ToString)],
        bytes_max: usize,
    ) -> Result<(Bytes, bool), Failure> {
        let query = query.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect();
        let read = Read { part: part.clone(), kind, query, needs: Vec::new() };
        let ask = |key| self.fetch(read.request(&self.http, &self.url, key), bytes_max);
        match (ask(None).await, &self.key) {
            (Err(Failure::Private), Some(key)) => ask(Some(key)).await.map_err(|failure| match failure {
                Failure::Private => Failure::KeyRefused(StatusCode::UNAUTHORIZED),
                Failure::Refused(StatusCode::FORBIDDEN) => Failure::KeyRefused(StatusCode::FORBIDDEN),
                failure => failure,
            }),
            (answer, _) => answer,
        }
    }

    /// The body as far as it came, and whether it came to its end.
    async fn fetch(&self, request: RequestBuilder, bytes_max: usize) -> Result<(Bytes, bool), Failure> {
        let sent = timeout(self.timeout, request.send()).await;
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
        while bytes.len() < bytes_max {
            match timeout(self.timeout, response.chunk()).await {
                Ok(Ok(Some(chunk))) => bytes.extend_from_slice(&chunk),
                Ok(Ok(None)) => return Ok((bytes.freeze(), true)),
                Ok(Err(_)) | Err(_) => break,
            }
        }
        Ok((bytes.freeze(), false))
    }

    /// Whether it says that it has the `metadata` format. Fails if nothing answers at all.
    pub async fn lists_metadata(&self) -> anyhow::Result<bool> {
        let ask = || self.get("/capabilities", 64 << 10);
        match ask.retry(FIRST_QUESTION_RETRY).when(Failure::is_transient).await {
            Err(Failure::Transient(cause)) => bail!("cannot read from {}: {cause}; check --from", self.url.as_str()),
            answer => Ok(String::from_utf8_lossy(&answer.unwrap_or_default().0).contains(r#""metadata""#)),
        }
    }

    /// The rows from `from` to the end of the millisecond `to`.
    pub async fn range(
        &self,
        part: &StreamPart,
        from: Place,
        to: i64,
        format: Format,
        bytes_max: usize,
    ) -> Result<Answer, Failure> {
        // Old nodes answer wrongly when both ends are in one millisecond and a sequence number is given.
        let ((timestamp, sequence), end) = (from, if from.1 > 0 { to.max(from.0 + 1) } else { to });
        let name = if format == Format::Raw { "raw" } else { "metadata" };
        let query: [(_, &dyn ToString); 4] = [
            ("fromTimestamp", &timestamp),
            ("fromSequenceNumber", &sequence),
            ("toTimestamp", &end),
            ("format", &name),
        ];
        let (body, has_ended) = self.read(part, "range", &query, bytes_max).await?;
        let mut answer = match format {
            Format::Raw => Answer::from_raw(body, has_ended),
            Format::Metadata => Answer::from_metadata(&body, has_ended),
        };
        answer.lines.retain(|line| (line.place >= from && line.place.0 <= to) || line.place.0 < 0);
        Ok(answer)
    }

    /// The timestamp of the newest row.
    pub async fn newest(&self, part: &StreamPart) -> Result<Option<i64>, Failure> {
        let (body, has_ended) = self.read(part, "last", &[("count", &1), ("format", &"raw")], ANSWER_BYTES_MAX).await?;
        match Answer::from_raw(body, has_ended) {
            Answer { lines, seems_whole: true } => Ok(lines.last().map(|line| line.place.0)),
            _ => Err(Failure::Transient("it cuts its answers short".into())),
        }
    }

    /// A guess, good only for showing progress: old nodes count what has expired too.
    pub async fn total_bytes(&self, part: &StreamPart) -> u64 {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Totals {
            total_bytes: u64,
        }
        let body = self.get(&partition_path(part, "metadata"), 4096).await.unwrap_or_default().0;
        serde_json::from_slice(&body).map_or(0, |Totals { total_bytes }| total_bytes)
    }
}
