//! The admin port: probes, metrics, the status report and the status page. It is read-only, and asks for no credentials.

mod activity;
mod page;
mod problems;
mod report;
mod state;

use std::{
    io,
    net::SocketAddr,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use axum::{
    Json, Router,
    extract::{RawQuery, State},
    http::StatusCode,
    routing::get,
};
use pombal_cluster::listener::{Connection, Listener};
use tokio::net::TcpListener;

use self::activity::SampleActivity;
pub use self::{
    problems::{Problem, problems},
    report::{MemberReport, Report, WorkerReport, holding_format_back, member_reports, wrong_clocks},
    state::Admin,
};
use crate::observations::describe_gap;

/// Under the one second that Kubernetes gives a probe by default.
const READY_TIMEOUT: Duration = Duration::from_millis(900);
/// Beyond this, the oldest makes way.
const CONNECTIONS_MAX: usize = 64;

struct AdminListener(Listener);

impl AdminListener {
    fn new(listener: TcpListener) -> AdminListener {
        AdminListener(Listener::new(listener, "admin", CONNECTIONS_MAX, usize::MAX))
    }
}

impl axum::serve::Listener for AdminListener {
    type Io = Connection;
    /// Callers' addresses are never looked at.
    type Addr = Option<SocketAddr>;

    async fn accept(&mut self) -> (Connection, Self::Addr) {
        (self.0.accept().await, None)
    }

    fn local_addr(&self) -> io::Result<Self::Addr> {
        self.0.socket().local_addr().map(Some)
    }
}

pub async fn serve(listener: TcpListener, admin: Admin) {
    let admin = Arc::new(admin);
    let router = Router::new()
        .route("/", get(page::show))
        .route("/healthz", get(health))
        .route("/readyz", get(ready))
        .route("/metrics", get(async |State(admin): State<Arc<Admin>>| admin.metrics.render()))
        .route("/status", get(async |State(admin): State<Arc<Admin>>| Json(report::gather(&admin).await)))
        .with_state(admin.clone());
    let sampler = SampleActivity::new(admin.cluster.clone(), admin.metrics.clone(), admin.activity.clone());
    tokio::select! {
        _ = axum::serve(AdminListener::new(listener), router) => {}
        () = admin.cluster.workers().run(sampler) => {}
    }
}

/// The admin port of a member that has been removed from its cluster: alive, so that nothing restarts it, and never ready.
pub async fn serve_as_removed(listener: TcpListener) {
    let router = Router::new()
        .route("/healthz", get(async || "ok\n"))
        .fallback(async || (StatusCode::SERVICE_UNAVAILABLE, "this member has been removed from its cluster\n"));
    let _ = axum::serve(AdminListener::new(listener), router).await;
}

async fn ready(State(admin): State<Arc<Admin>>, RawQuery(query): RawQuery) -> (StatusCode, String) {
    let answer = readiness(&admin, query.as_deref() == Some("stale=ok")).await;
    admin.has_been_ready.fetch_or(answer.0 == StatusCode::OK, Relaxed);
    answer
}

/// A new process that has never reached the others does not count, or a rolling update would carry on past it.
fn serves_stale(admin: &Admin) -> bool {
    admin.settings.rules().serve_stale && admin.has_been_ready.load(Relaxed) && !admin.cluster.reaches_majority()
}

/// A gap in the search leaves a member ready: every member has the same gap, and the known streams are served well.
async fn readiness(admin: &Admin, is_stale_enough: bool) -> (StatusCode, String) {
    if admin.stopping.is_cancelled() {
        return (StatusCode::SERVICE_UNAVAILABLE, "stopping\n".into());
    }
    if admin.cluster.is_merging() {
        return (StatusCode::SERVICE_UNAVAILABLE, "merging its history into the cluster's\n".into());
    }
    match (admin.cluster.barrier(READY_TIMEOUT).await, describe_gap(&admin.observations.get())) {
        // A rolling restart must not take the next member while this one's former self still counts as a voter.
        (Ok(()), _) if !admin.cluster.is_placed() => {
            (StatusCode::SERVICE_UNAVAILABLE, "taking its place among the members\n".into())
        }
        (Ok(()), None) => (StatusCode::OK, "ready\n".into()),
        (Ok(()), Some(gap)) => (StatusCode::OK, format!("ready, but {gap}\n")),
        (Err(_), _) if is_stale_enough && serves_stale(admin) => {
            (StatusCode::OK, "no quorum, but serving stale answers\n".into())
        }
        (Err(_), _) => (StatusCode::SERVICE_UNAVAILABLE, "no quorum, or still catching up\n".into()),
    }
}

async fn health(State(admin): State<Arc<Admin>>) -> (StatusCode, &'static str) {
    match admin.cluster.is_healthy() {
        true => (StatusCode::OK, "ok\n"),
        false => {
            (StatusCode::SERVICE_UNAVAILABLE, "the disk has failed or hangs, or the member is stopping on a fault\n")
        }
    }
}
