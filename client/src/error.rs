//! Why a read or a purge failed.

use std::io;

use http::StatusCode;

use crate::BaseUrl;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("no URL is https on a real hostname")]
    NoUsableUrl,
    /// The read needs a key, and none was given.
    #[error("{}: the stream is private", .0.as_str())]
    Private(BaseUrl),
    /// A provider has turned the request down, and would do so again.
    #[error("{}: {status}: {reason:?}", url.as_str())]
    Refused { url: BaseUrl, status: StatusCode, reason: String },
    #[error("cannot write a temporary file: {0}")]
    TemporaryFile(io::Error),
    /// Every URL has failed, each for the reason given. Trying again later may help.
    #[error("no endpoint could answer ({})", .0.join("; "))]
    NoAnswer(Vec<String>),
}

/// The innermost error's text. For a failed HTTP request, that is the one which names the cause.
pub fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error).to_string()
}
