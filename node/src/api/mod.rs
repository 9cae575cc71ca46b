//! The read API.
//!
//! Any member answers from its own replica, after the read barrier. So a 200 is complete and current, and is the same
//! on every member; anything less is a 503 or a broken transfer. Who read what is never logged.

mod budget;
mod cors;
mod coverage;
mod envelope;
mod error;
mod format;
#[cfg(fuzzing)]
pub mod fuzzing;
mod gzip;
mod history;
mod last_cache;
mod limits;
mod reads;
mod request;
pub mod server;
mod socket;
mod targets;
mod websocket;

use std::{convert::Infallible, sync::Arc, time::Instant};

use axum::{
    body::Body,
    response::{IntoResponse, Response},
};
use futures::FutureExt;
use http::{HeaderValue, Method, Request, StatusCode, header};
use http_body::Body as _;
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use pombal_chain::Registry;
use pombal_cluster::Cluster;
use pombal_overlay::Overlay;
use pombal_proto::{StreamId, memory::Share};
use serde::Serialize;
use tokio::{sync::Semaphore, time::timeout};
use tower::{Layer, ServiceExt, service_fn};
use tower_http::cors::CorsLayer;
use tracing::{Instrument, debug_span, field};

use self::{
    budget::Budget,
    coverage::CoverageCheck,
    error::{ApiError, json},
    last_cache::LastCache,
    limits::{BODIES_AT_ONCE, BODY_BYTES_MAX, DISCARD_BYTES_MAX, DISCARD_TIMEOUT, HEADER_BYTES_MAX, READ_TIMEOUT},
    request::{Route, Target},
};
use crate::{
    access::AccessChecker, agreed::AgreedSettings, config::Config, facts::OnDemand, observations::OwnObservations,
    quota_guard::QuotaGuard, streams::Streams,
};

/// What the API knows of the chain, and how it asks for more.
pub struct ChainView {
    pub registry: Arc<dyn Registry>,
    pub streams: Streams,
    pub checker: Arc<AccessChecker>,
    pub on_demand: Arc<OnDemand>,
    pub observations: OwnObservations,
}

pub struct Api {
    cluster: Cluster,
    chain: ChainView,
    overlay: Overlay,
    settings: AgreedSettings,
    quota_guard: QuotaGuard,
    budget: Arc<Budget>,
    last_cache: LastCache,
    coverage: CoverageCheck,
    cors: CorsLayer,
    bodies: Semaphore,
}

#[derive(Serialize)]
struct Capabilities {
    name: &'static str,
    version: &'static str,
    features: Vec<&'static str>,
}

impl Api {
    pub fn new(cluster: Cluster, chain: ChainView, overlay: Overlay, quota_guard: QuotaGuard, config: &Config) -> Api {
        let settings = AgreedSettings::new(cluster.clone(), config);
        let budget = Arc::new(Budget::new(config.memory.of(Share::Unsent)));
        let last_cache = LastCache::new(config.memory.of(Share::LastCache));
        let bodies = Semaphore::new(BODIES_AT_ONCE);
        let coverage = CoverageCheck::new(
            cluster.clone(),
            chain.streams.clone(),
            chain.registry.clone(),
            config.backfill.is_enabled,
        );
        Api {
            cluster,
            chain,
            overlay,
            settings,
            quota_guard,
            budget,
            last_cache,
            coverage,
            cors: cors::layer(),
            bodies,
        }
    }

    async fn answer(&self, mut request: Request<Incoming>) -> Response {
        let start = Instant::now();
        let method = request.method().clone();
        let route = route_label(&request);
        let span = debug_span!(target: "trace", "request", route, status = field::Empty);
        // The layer answers any OPTIONS by itself. One that is too large must get past it, to be refused.
        if method == Method::OPTIONS && check_size(&request).is_err() {
            *request.method_mut() = Method::GET;
        }
        let routes =
            service_fn(|request| self.dispatch(request).map(|answer| Ok::<_, Infallible>(answer.into_response())));
        let Ok(mut response) = self.cors.layer(routes).oneshot(request).instrument(span.clone()).await;
        if method == Method::OPTIONS && response.status() == StatusCode::OK {
            // The layer answers a preflight with 200, and Streamr's storage nodes with 204.
            *response.status_mut() = StatusCode::NO_CONTENT;
        }
        span.record("status", i64::from(response.status().as_u16()));
        metrics::histogram!("pombal_api_response_seconds", "route" => route).record(start.elapsed());
        let length = response.body().size_hint().exact();
        let headers = response.headers_mut();
        // A cached answer would not be current, and error texts quote the request.
        headers.insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
        headers.insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
        if method == Method::HEAD {
            headers.extend(length.map(|length| (header::CONTENT_LENGTH, HeaderValue::from(length))));
            *response.body_mut() = Body::empty();
        }
        metrics::counter!("pombal_api_responses_total", "status" => response.status().as_str().to_owned()).increment(1);
        response
    }

    async fn dispatch(&self, request: Request<Incoming>) -> Result<Response, ApiError> {
        if let Err(refusal) = check_size(&request) {
            tokio::spawn(timeout(DISCARD_TIMEOUT, discard(request.into_body())));
            return Err(refusal);
        }
        match *request.method() {
            Method::GET if websocket::is_wanted(&request) => return websocket::accept(request, self.overlay.clone()),
            Method::GET | Method::HEAD | Method::POST => {}
            _ => return Err(ApiError::NoSuchRoute),
        }
        let (head, body) = request.into_parts();
        match (head.method == Method::POST, request::route(head.uri.path())?) {
            (false, Route::Capabilities) => Ok(json(self.capabilities())),
            (false, Route::Storage(target)) => self.storage(&target).await,
            (false, Route::Summary(target)) => self.summary(&target, &head).await,
            (false, Route::History { target, kind }) => self.history(&target, &kind, &head).await,
            (true, Route::History { target, kind }) => self.post(&target, &kind, &head.headers, body).await,
            (true, _) => Err(ApiError::NoSuchRoute),
        }
    }

    /// Clients act on this list, so it names only what works.
    fn capabilities(&self) -> Capabilities {
        let mut features = vec!["metadata", "storedAt", "purge", "stored"];
        features.extend(self.settings.rules().signed_reads.then_some("signedReads"));
        features.push("lastBefore");
        Capabilities { name: "pombal", version: env!("CARGO_PKG_VERSION"), features }
    }

    /// Whether the partition is assigned to this provider.
    async fn storage(&self, target: &Target) -> Result<Response, ApiError> {
        let stream = target.stream.parse::<StreamId>().map(|id| id.canonical().to_string()).unwrap_or_default();
        self.consult_chain(&stream, READ_TIMEOUT).await?;
        let known = self.look_up(&stream, READ_TIMEOUT).await?.1;
        let facts =
            known.filter(|it| self.cluster.with_catalog(|catalog| catalog.is_wanted(&it.id))).map(|it| it.facts);
        Ok(match facts.is_some_and(|facts| facts.assigned && target.stored_partition() < facts.partitions) {
            true => json(serde_json::json!({})),
            false => StatusCode::NOT_FOUND.into_response(),
        })
    }
}

/// One of a few fixed words, whatever the client sent.
fn route_label(request: &Request<Incoming>) -> &'static str {
    let last = request.uri().path().trim_end_matches('/').rsplit('/').next();
    let routes = ["last", "from", "range", "purge", "stored"];
    routes.into_iter().find(|route| last == Some(route) && request.method() != Method::OPTIONS).unwrap_or("other")
}

/// The refusal goes out at once. But a client that is cut off while it is still sending may never show it.
async fn discard(body: Incoming) {
    let mut body = Limited::new(body, DISCARD_BYTES_MAX);
    while let Some(Ok(_)) = body.frame().await {}
}

fn check_size(request: &Request<Incoming>) -> Result<(), ApiError> {
    if request::head_bytes(request) > HEADER_BYTES_MAX {
        return Err(ApiError::HeadersTooLarge);
    }
    // A body of undeclared length is held to the limit as it is read.
    if request.body().size_hint().lower() > BODY_BYTES_MAX {
        return Err(ApiError::BodyTooLarge);
    }
    Ok(())
}
