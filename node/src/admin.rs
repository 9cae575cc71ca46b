//! The admin port: probes, metrics and the status report. It is read-only, and asks for no credentials.

use std::{sync::Arc, time::Duration};

use axum::{Json, Router, extract::State, http::StatusCode, routing::get};
use metrics_exporter_prometheus::PrometheusHandle;
use pombal_cluster::{Cluster, Role};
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
}

#[derive(Serialize, Deserialize)]
pub struct OverlayReport {
    pub connections: usize,
    pub partitions: usize,
    pub announced: usize,
}

pub fn router(admin: Admin) -> Router {
    Router::new()
        .route("/healthz", get(async || "ok\n"))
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

async fn status(State(admin): State<Arc<Admin>>) -> Json<Report> {
    let (cluster, overlay) = (admin.cluster.status().await, admin.overlay.status());
    let furthest = cluster.members.iter().filter_map(|member| member.applied).max().unwrap_or(0);
    let members = cluster.members.into_iter().map(|member| {
        let role = match (member.applied, member.role) {
            (None, _) => "unreachable",
            (_, Role::Leader) => "leader",
            (_, Role::Follower) => "follower",
            (_, Role::Learner) => "learner",
        };
        let (applied, lag) = (member.applied, member.applied.map(|applied| furthest - applied));
        MemberReport { id: member.id.to_string(), address: member.address, role: role.into(), applied, lag }
    });
    Json(Report {
        provider: admin.provider.to_string(),
        cluster_id: cluster.cluster_id.map(|id| id.to_string()),
        member_id: cluster.member_id.to_string(),
        leader: cluster.leader.map(|id| id.to_string()),
        members: members.collect(),
        streams: admin.streams.with_all(|known| known.values().filter(|facts| facts.assigned).count()),
        overlay: OverlayReport {
            connections: overlay.connections,
            partitions: overlay.partitions,
            announced: overlay.announced,
        },
    })
}
