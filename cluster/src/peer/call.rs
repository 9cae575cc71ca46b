//! Time limits and errors of gRPC calls.

use std::{fmt::Display, time::Duration};

use tonic::{Response, Status};

pub type Answer<T> = Result<Response<T>, Status>;

pub async fn within<T>(limit: Duration, call: impl Future<Output = Answer<T>>) -> Result<T, Status> {
    let answer = tokio::time::timeout(limit, call).await;
    answer.map_err(|_| Status::deadline_exceeded(format!("no answer within {limit:?}")))?.map(Response::into_inner)
}

/// The innermost cause, which is the one that tells an operator something.
pub fn cause(status: &Status) -> String {
    let innermost = std::iter::successors(std::error::Error::source(status), |error| error.source()).last();
    innermost.map_or_else(|| status.message().to_owned(), ToString::to_string)
}

pub fn unavailable(error: impl Display) -> Status {
    Status::unavailable(error.to_string())
}

pub fn required<T>(field: Option<T>) -> Result<T, Status> {
    field.ok_or_else(|| Status::invalid_argument("a required field is missing"))
}
