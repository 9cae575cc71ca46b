//! The admin port: probes, metrics, the status report and the status page. It is read-only, and asks for no credentials.

mod activity;
mod page;
mod problems;
mod report;
mod state;

use std::{sync::Arc, time::Duration};

use axum::{Json, Router, extract::State, http::StatusCode, routing::get};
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
        _ = axum::serve(listener, router) => {}
        () = admin.cluster.workers().run(sampler) => {}
    }
}

/// A gap in the search leaves a member ready: every member has the same gap, and the known streams are served well.
async fn ready(State(admin): State<Arc<Admin>>) -> (StatusCode, String) {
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
