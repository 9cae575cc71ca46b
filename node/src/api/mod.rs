//! The read API.
//!
//! Any member answers from its own replica, after the read barrier. So a 200 is complete and current, and is the same
//! on every member; anything less is a 503 or a broken transfer. Who read what is never logged.

mod cors;
mod error;
mod format;
mod history;
mod limits;
mod request;
pub mod server;
mod socket;
mod websocket;

use axum::{
    body::Body,
    response::{IntoResponse, Response},
};
use http::{HeaderMap, HeaderValue, Method, Request, StatusCode, header};
use http_body::Body as _;
use hyper::body::Incoming;
use pombal_cluster::{Cluster, Query, Reader};
use pombal_overlay::Overlay;
use pombal_proto::StreamId;
use serde::Serialize;

use self::{
    error::{ApiError, json, storage_failed},
    format::Format,
    limits::{BODY_BYTES_MAX, HEADER_BYTES_MAX, READ_PATIENCE},
    request::{Route, Target},
};
use crate::{
    clock,
    policy::read::{self, Access},
    streams::Streams,
};

pub struct Api {
    cluster: Cluster,
    streams: Streams,
    overlay: Overlay,
    budget: history::Budget,
}

#[derive(Serialize)]
struct Capabilities {
    name: &'static str,
    version: &'static str,
    features: &'static [&'static str],
}

/// Clients act on this list, so it names only what works.
const CAPABILITIES: Capabilities =
    Capabilities { name: "pombal", version: env!("CARGO_PKG_VERSION"), features: &["metadata", "storedAt"] };

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct PartitionSummary {
    total_bytes: u64,
    total_messages: u64,
    first_message: u64,
    last_message: u64,
}

impl Api {
    pub fn new(cluster: Cluster, streams: Streams, overlay: Overlay) -> Api {
        Api { cluster, streams, overlay, budget: history::Budget::default() }
    }

    async fn answer(&self, request: Request<Incoming>) -> Response {
        let (origin, is_head) = (request.headers().get(header::ORIGIN).cloned(), request.method() == Method::HEAD);
        let mut response = self.dispatch(request).await.into_response();
        let length = response.body().size_hint().exact();
        let headers = response.headers_mut();
        cors::allow(origin, headers);
        // A cached answer would not be current, and error texts quote the request.
        headers.insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
        headers.insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
        if is_head {
            headers.extend(length.map(|length| (header::CONTENT_LENGTH, HeaderValue::from(length))));
            *response.body_mut() = Body::empty();
        }
        metrics::counter!("pombal_api_responses_total", "status" => response.status().as_str().to_owned()).increment(1);
        response
    }

    async fn dispatch(&self, request: Request<Incoming>) -> Result<Response, ApiError> {
        check_size(&request)?;
        match *request.method() {
            Method::OPTIONS => return Ok(cors::preflight(request.headers())),
            Method::GET if websocket::is_wanted(&request) => return websocket::accept(request, self.overlay.clone()),
            Method::GET | Method::HEAD => {}
            _ => return Err(ApiError::NoSuchRoute),
        }
        match request::route(request.uri().path())? {
            Route::Capabilities => Ok(json(CAPABILITIES)),
            Route::Storage(target) => Ok(self.storage(&target)),
            Route::Summary(Target { stream, partition }) => {
                let reader = self.admit(&stream, request.headers()).await?;
                let summary = reader.summary(partition).await.map_err(storage_failed)?;
                Ok(json(PartitionSummary {
                    total_bytes: summary.bytes,
                    total_messages: summary.rows,
                    first_message: summary.first_timestamp,
                    last_message: summary.last_timestamp,
                }))
            }
            Route::History { target: Target { stream, partition }, kind } => {
                let reader = self.admit(&stream, request.headers()).await?;
                let (format, selection) = request::history(&kind, request.uri().query().unwrap_or_default())?;
                let scan = reader.scan(partition, Query { selection, with_messages: format != Format::Metadata });
                history::respond(scan, format, &self.budget).await
            }
        }
    }

    /// Whether the partition is assigned to this provider.
    fn storage(&self, target: &Target) -> Response {
        let facts = target.stream.parse::<StreamId>().ok().and_then(|id| self.streams.facts(id.canonical().as_str()));
        match facts.is_some_and(|facts| facts.assigned && target.partition < facts.partitions) {
            true => json(serde_json::json!({})),
            false => StatusCode::NOT_FOUND.into_response(),
        }
    }

    /// Passes the read barrier, and then judges access by the newest facts that this member has.
    async fn admit(&self, stream: &str, headers: &HeaderMap) -> Result<Reader, ApiError> {
        let reader = self.cluster.reader(stream, READ_PATIENCE).await.map_err(|_| ApiError::NoQuorum)?;
        let replicated = reader.entry().and_then(|entry| entry.facts.clone());
        let Some(facts) = self.streams.facts(stream).into_iter().chain(replicated).max_by_key(|facts| facts.block)
        else {
            // A stream that is not in the catalog reads as empty. One that only rows have named cannot be judged yet.
            return if reader.entry().is_some() { Err(ApiError::AccessUnknown) } else { Ok(reader) };
        };
        match read::access(stream, &facts, clock::now_seconds()) {
            Access::Anyone => Ok(reader),
            Access::Gone => Err(ApiError::NoSuchStream),
            Access::Private if headers.contains_key("x-pombo-signature") => Err(ApiError::Private),
            Access::Private => Err(ApiError::Unsigned),
        }
    }
}

fn check_size(request: &Request<Incoming>) -> Result<(), ApiError> {
    let url_bytes = request.uri().path_and_query().map_or(0, |url| url.as_str().len());
    let header_bytes: usize = request.headers().iter().map(|(name, value)| name.as_str().len() + value.len()).sum();
    if url_bytes + header_bytes > HEADER_BYTES_MAX {
        return Err(ApiError::HeadersTooLarge);
    }
    // No route reads a body, so one of undeclared length costs nothing.
    if request.body().size_hint().lower() > BODY_BYTES_MAX {
        return Err(ApiError::BodyTooLarge);
    }
    Ok(())
}
