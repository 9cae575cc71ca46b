//! Every way in which a request can fail, and the one place that turns it into a response.

use std::time::{Duration, Instant};

use axum::{
    Json,
    response::{IntoResponse, Response},
};
use http::{HeaderValue, StatusCode, header};
use parking_lot::Mutex;
use pombal_cluster::{BucketError, Replayed, Unavailable};
use pombal_proto::request::Rejection;

use super::limits::BODY_BYTES_MAX;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ApiError {
    #[error("{0}")]
    BadRequest(String),
    /// 401 is the only status that makes a Pombo client sign.
    #[error(transparent)]
    Unproven(#[from] Rejection),
    #[error("No access to this stream")]
    Forbidden,
    #[error("Stream not found")]
    NoSuchStream,
    #[error("Not found")]
    NoSuchRoute,
    #[error("The request body is over the limit of {BODY_BYTES_MAX} bytes")]
    BodyTooLarge,
    #[error("The request headers are over the limit of {} bytes", super::limits::HEADER_BYTES_MAX)]
    HeadersTooLarge,
    #[error("Failed to fetch data!")]
    Storage,
    #[error("Cannot verify access right now")]
    AccessUnknown,
    #[error("Cannot tell right now whether this stream is stored here")]
    AssignmentUnknown,
    #[error("This stream's history is still being fetched from its other providers")]
    Fetching,
    #[error("The cluster has no quorum right now")]
    NoQuorum,
    #[error("Older files cannot be fetched right now")]
    BucketAway,
    /// Never 429: clients take any 4xx as final.
    #[error("The server is busy")]
    Overloaded,
}

impl From<Replayed> for ApiError {
    fn from(Replayed: Replayed) -> ApiError {
        Rejection::Replayed.into()
    }
}

impl From<Unavailable> for ApiError {
    fn from(Unavailable: Unavailable) -> ApiError {
        ApiError::NoQuorum
    }
}

pub fn bad(text: impl Into<String>) -> ApiError {
    ApiError::BadRequest(text.into())
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let status = match self {
            ApiError::BadRequest(_) => StatusCode::BAD_REQUEST,
            ApiError::Unproven(_) => StatusCode::UNAUTHORIZED,
            ApiError::Forbidden => StatusCode::FORBIDDEN,
            ApiError::NoSuchStream | ApiError::NoSuchRoute => StatusCode::NOT_FOUND,
            ApiError::BodyTooLarge => StatusCode::PAYLOAD_TOO_LARGE,
            ApiError::HeadersTooLarge => StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE,
            ApiError::Storage => StatusCode::INTERNAL_SERVER_ERROR,
            ApiError::AccessUnknown
            | ApiError::AssignmentUnknown
            | ApiError::Fetching
            | ApiError::NoQuorum
            | ApiError::BucketAway
            | ApiError::Overloaded => StatusCode::SERVICE_UNAVAILABLE,
        };
        let mut response = (status, json(serde_json::json!({ "error": self.to_string() }))).into_response();
        if status == StatusCode::SERVICE_UNAVAILABLE {
            response.headers_mut().insert(header::RETRY_AFTER, HeaderValue::from_static("1"));
        }
        response
    }
}

pub fn json(body: impl serde::Serialize) -> Response {
    ([(header::CONTENT_TYPE, "application/json; charset=utf-8")], Json(body)).into_response()
}

/// The disk need not be at fault: a scrub, or a lack of space, also ends old reads.
pub fn storage_failed(cause: impl std::fmt::Display) -> ApiError {
    tracing::error!("a read of stored messages failed: {cause}");
    metrics::counter!("pombal_api_storage_errors_total").increment(1);
    ApiError::Storage
}

/// Anyone can cause these while the bucket is away, so the log gets one in a while and the counter all.
pub fn bucket_failed(cause: BucketError) -> ApiError {
    static LOGGED_AT: Mutex<Option<Instant>> = Mutex::new(None);
    let mut logged_at = LOGGED_AT.lock();
    if logged_at.is_none_or(|at| at.elapsed() > Duration::from_secs(1)) {
        *logged_at = Some(Instant::now());
        tracing::error!("a read of cold messages failed: {cause}");
    }
    metrics::counter!("pombal_api_bucket_errors_total").increment(1);
    ApiError::BucketAway
}
