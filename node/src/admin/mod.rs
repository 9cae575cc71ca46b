//! The admin port: probes, metrics, the status report and the status page. It is read-only, and asks for no credentials.

mod activity;
mod page;
mod report;

use std::{sync::Arc, time::Duration};

use axum::{Json, Router, extract::State, http::StatusCode, routing::get};
use metrics_exporter_prometheus::PrometheusHandle;
use pombal_cluster::Cluster;
use pombal_overlay::Overlay;
use pombal_proto::Address;
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

use self::activity::Activity;
pub use self::report::{MemberReport, Report, member_reports, wrong_clocks};
use crate::{
    observations::{OwnObservations, describe_gap},
    policy::{quota::Quotas, retention::Retention},
    streams::Streams,
};

/// Under the one second that Kubernetes gives a probe by default.
const READY_PATIENCE: Duration = Duration::from_millis(900);

pub struct Admin {
    pub provider: Address,
    pub cluster: Cluster,
    pub overlay: Overlay,
    pub streams: Streams,
    pub observations: OwnObservations,
    pub metrics: PrometheusHandle,
    pub stopping: CancellationToken,
    pub retention: Retention,
    pub quotas: Quotas,
    pub activity: parking_lot::Mutex<Activity>,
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
    tokio::select! {
        _ = axum::serve(listener, router) => {}
        () = activity::sample(&admin) => {}
    }
}

/// A gap in the search leaves a member ready: every member has the same gap, and the known streams are served well.
async fn ready(State(admin): State<Arc<Admin>>) -> (StatusCode, String) {
    if admin.stopping.is_cancelled() {
        return (StatusCode::SERVICE_UNAVAILABLE, "stopping\n".into());
    }
    match (admin.cluster.barrier(READY_PATIENCE).await, describe_gap(&admin.observations.get())) {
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
