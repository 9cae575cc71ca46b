//! The admin port: probes, metrics and the status report. It is read-only, and asks for no credentials.

use std::{sync::Arc, time::Duration};

use axum::{Json, Router, extract::State, http::StatusCode, routing::get};
use metrics_exporter_prometheus::PrometheusHandle;
use pombal_cluster::{Cluster, MemberStatus, Role, Status};
use pombal_overlay::Overlay;
use pombal_proto::Address;
use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;

use crate::streams::Streams;

/// Under the one second that Kubernetes gives a probe by default.
const READY_PATIENCE: Duration = Duration::from_millis(900);

pub struct Admin {
    pub provider: Address,
    pub cluster: Cluster,
    pub overlay: Overlay,
    pub streams: Streams,
    pub metrics: PrometheusHandle,
    pub stopping: CancellationToken,
}

#[derive(Serialize, Deserialize)]
pub struct Report {
    pub provider: String,
    pub cluster_id: Option<String>,
    pub member_id: String,
    pub leader: Option<String>,
    pub members: Vec<MemberReport>,
    /// Streams that are assigned to the provider.
    pub streams: usize,
    pub overlay: OverlayReport,
}

#[derive(Serialize, Deserialize)]
pub struct MemberReport {
    pub id: String,
    pub address: String,
    pub role: String,
    pub applied: Option<u64>,
    /// Log entries behind the member that is furthest on.
    pub lag: Option<u64>,
    /// Messages that wait on its disk for a quorum.
    pub spool_bytes: Option<u64>,
}

#[derive(Serialize, Deserialize)]
pub struct OverlayReport {
    pub connections: usize,
    pub partitions: usize,
    pub announced: usize,
}

pub fn router(admin: Admin) -> Router {
    Router::new()
        .route("/healthz", get(health))
        .route("/readyz", get(ready))
        .route("/metrics", get(async |State(admin): State<Arc<Admin>>| admin.metrics.render()))
        .route("/status", get(status))
        .with_state(Arc::new(admin))
}

async fn ready(State(admin): State<Arc<Admin>>) -> (StatusCode, &'static str) {
    if admin.stopping.is_cancelled() {
        return (StatusCode::SERVICE_UNAVAILABLE, "stopping\n");
    }
    match admin.cluster.barrier(READY_PATIENCE).await {
        Ok(()) => (StatusCode::OK, "ready\n"),
        Err(_) => (StatusCode::SERVICE_UNAVAILABLE, "no quorum, or still catching up\n"),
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

pub fn member_reports(cluster: &Status) -> Vec<MemberReport> {
    let furthest = cluster.members.iter().filter_map(|member| member.applied).max().unwrap_or(0);
    let report = |&MemberStatus { id, ref address, role, applied, spool_bytes }| {
        let role = match (applied, role) {
            (None, _) => "unreachable",
            (_, Role::Leader) => "leader",
            (_, Role::Follower) => "follower",
            (_, Role::Learner) => "learner",
        };
        let lag = applied.map(|applied| furthest - applied);
        MemberReport { id: id.to_string(), address: address.clone(), role: role.into(), applied, lag, spool_bytes }
    };
    cluster.members.iter().map(report).collect()
}

async fn status(State(admin): State<Arc<Admin>>) -> Json<Report> {
    let (cluster, overlay) = (admin.cluster.status().await, admin.overlay.status());
    Json(Report {
        provider: admin.provider.to_string(),
        cluster_id: cluster.cluster_id.map(|id| id.to_string()),
        member_id: cluster.member_id.to_string(),
        leader: cluster.leader.map(|id| id.to_string()),
        members: member_reports(&cluster),
        streams: admin.streams.with_all(|known| known.values().filter(|facts| facts.assigned).count()),
        overlay: OverlayReport {
            connections: overlay.connections,
            partitions: overlay.partitions,
            announced: overlay.announced,
        },
    })
}
