//! The node that history is copied from.

use std::time::Duration;

use anyhow::{anyhow, bail};
use bytes::{Bytes, BytesMut};
use http::StatusCode;
use http_body_util::BodyExt;
use pombal_proto::StreamPart;
use serde::Deserialize;
use tokio::time::timeout;

use super::answer::{Answer, Place};
use crate::{client::partition_path, config::BaseUrl, tls::HttpClient};

/// An answer is read this far. The next question goes on from there.
pub const ANSWER_BYTES_MAX: usize = 16 << 20;

pub struct Source {
    pub url: BaseUrl,
    pub http: HttpClient,
    /// How long it may be silent.
    pub patience: Duration,
}

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("{0}")]
    Passing(String),
    #[error("it is private (401); run the old node on loopback with signed reads off, and import from there")]
    Private,
    #[error("the rows at {}:{} are more than one answer may hold, and were left out", .0.0, .0.1)]
    Crowded(Place),
    #[error("it answers {0}")]
    Refused(StatusCode),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Format {
    Raw,
    Metadata,
}

impl Source {
    /// The body as far as it came, and whether it came to its end.
    async fn get(&self, path: &str, bytes_max: usize) -> Result<(Bytes, bool), Failure> {
        let passing = |cause: anyhow::Error| Failure::Passing(cause.root_cause().to_string());
        let uri = format!("{}{path}", self.url.as_str()).parse().map_err(|cause| passing(anyhow!("{cause}")))?;
        let response =
            timeout(self.patience, self.http.get(uri)).await.map_err(|_| Failure::Passing("it stalls".into()))?;
        let mut body = match response.map_err(|cause| passing(cause.into()))? {
            response if response.status() == StatusCode::OK => response.into_body(),
            response => {
                return Err(match response.status() {
                    StatusCode::UNAUTHORIZED => Failure::Private,
                    status if status.is_server_error() || matches!(status.as_u16(), 408 | 429) => {
                        Failure::Passing(format!("it answers {status}"))
                    }
                    status => Failure::Refused(status),
                });
            }
        };
        let mut bytes = BytesMut::new();
        while bytes.len() < bytes_max {
            match timeout(self.patience, body.frame()).await {
                Ok(Some(Ok(frame))) => bytes.extend_from_slice(&frame.into_data().unwrap_or_default()),
                Ok(None) => return Ok((bytes.freeze(), true)),
                Ok(Some(Err(_))) | Err(_) => break,
            }
        }
        Ok((bytes.freeze(), false))
    }

    /// Whether it says that it has the `metadata` format. Fails if nothing answers at all.
    pub async fn lists_metadata(&self) -> anyhow::Result<bool> {
        let mut attempts = 0;
        loop {
            attempts += 1;
            match self.get("/capabilities", 64 << 10).await {
                Err(Failure::Passing(cause)) if attempts == 4 => {
                    bail!("cannot read from {}: {cause}; check --from", self.url.as_str())
                }
                Err(Failure::Passing(_)) => {}
                answer => return Ok(String::from_utf8_lossy(&answer.unwrap_or_default().0).contains(r#""metadata""#)),
            }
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
        let query = format!("fromTimestamp={timestamp}&fromSequenceNumber={sequence}&toTimestamp={end}&format={name}");
        let (body, has_ended) = self.get(&format!("{}/range?{query}", partition_path(part, "data")), bytes_max).await?;
        let mut answer = match format {
            Format::Raw => Answer::from_raw(body, has_ended),
            Format::Metadata => Answer::from_metadata(&body, has_ended),
        };
        answer.lines.retain(|line| (line.place >= from && line.place.0 <= to) || line.place.0 < 0);
        Ok(answer)
    }

    /// The timestamp of the newest row.
    pub async fn newest(&self, part: &StreamPart) -> Result<Option<i64>, Failure> {
        let path = format!("{}/last?count=1&format=raw", partition_path(part, "data"));
        let (body, has_ended) = self.get(&path, ANSWER_BYTES_MAX).await?;
        match Answer::from_raw(body, has_ended) {
            Answer { lines, seems_whole: true } => Ok(lines.last().map(|line| line.place.0)),
            _ => Err(Failure::Passing("it cuts its answers short".into())),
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
