//! Samples the member at intervals: the cluster's gauges, and the rates that the status page draws.

use std::{
    collections::VecDeque,
    sync::Arc,
    time::{Duration, Instant},
};

use metrics_exporter_prometheus::PrometheusHandle;
use parking_lot::Mutex;
use pombal_cluster::{
    Cluster, Role,
    worker::{WorkError, Worked, Worker},
};

use pombal_proto::archive::Trouble;

use super::problems::{differing_settings, erase_within};
use crate::{telemetry::Readings, usage::held_in_catalog};

pub const INTERVAL: Duration = Duration::from_secs(5);
pub const SAMPLES_KEPT: usize = 60;

/// Events a second, oldest first.
#[derive(Clone, Default)]
pub struct Activity {
    pub received: VecDeque<f64>,
    pub answered: VecDeque<f64>,
}

pub struct SampleActivity {
    cluster: Cluster,
    metrics: PrometheusHandle,
    activity: Arc<Mutex<Activity>>,
    /// The time of the last sample, and the counts of messages and of answers then.
    last: Option<(Instant, [f64; 2])>,
}

impl SampleActivity {
    pub fn new(cluster: Cluster, metrics: PrometheusHandle, activity: Arc<Mutex<Activity>>) -> SampleActivity {
        SampleActivity { cluster, metrics, activity, last: None }
    }
}

impl Worker for SampleActivity {
    const NAME: &'static str = "sample activity";

    async fn wait(&mut self) {
        if self.last.is_some() {
            tokio::time::sleep(INTERVAL).await;
        }
    }

    async fn work(&mut self) -> Result<Worked, WorkError> {
        let readings = Readings::take(&self.metrics);
        let counts = ["pombal_ingest_messages_total", "pombal_api_responses_total"].map(|name| readings.sum(name));
        if let Some((then, old_counts)) = self.last.replace((Instant::now(), counts)) {
            let Activity { received, answered } = &mut *self.activity.lock();
            for ((rates, new), old) in [received, answered].into_iter().zip(counts).zip(old_counts) {
                rates.drain(..rates.len().saturating_sub(SAMPLES_KEPT - 1));
                rates.push_back((new - old) / then.elapsed().as_secs_f64());
            }
        }
        set_gauges(&self.cluster).await;
        Ok(Worked::Done)
    }
}

async fn set_gauges(cluster: &Cluster) {
    let status = cluster.status().await;
    let voters = || status.members.iter().filter(|member| member.role != Role::Learner);
    let furthest = status.members.iter().filter_map(|member| member.applied).max().unwrap_or(0);
    let applied = cluster.with_catalog(|catalog| catalog.log_index());
    metrics::gauge!("pombal_cluster_has_leader").set(u8::from(status.leader.is_some()));
    metrics::gauge!("pombal_cluster_is_leader").set(u8::from(status.leader == Some(status.member_id)));
    metrics::gauge!("pombal_cluster_lag_entries").set(furthest.saturating_sub(applied) as f64);
    metrics::gauge!("pombal_cluster_voters").set(voters().count() as f64);
    metrics::gauge!("pombal_cluster_voters_reachable").set(voters().filter(|it| it.applied.is_some()).count() as f64);
    let own = status.members.iter().find(|member| member.id == status.member_id);
    metrics::gauge!("pombal_cluster_is_stalled").set(u8::from(own.is_some_and(|it| it.trouble == Trouble::Stalled)));
    metrics::gauge!("pombal_cluster_is_merging").set(u8::from(cluster.is_merging()));
    metrics::gauge!("pombal_settings_differing").set(differing_settings(&status).len() as f64);
    metrics::gauge!("pombal_erasure_unscrubbed_seconds").set(cluster.unscrubbed_for());
    erase_within(&status).inspect(|&within| metrics::gauge!("pombal_erasure_within_seconds").set(within));
    metrics::gauge!("pombal_retention_streams_held").set(cluster.with_catalog(held_in_catalog) as f64);

    let bucket = own.and_then(|it| it.bucket.clone()).unwrap_or_default();
    metrics::gauge!("pombal_bucket_backup_age_seconds").set(bucket.backup_age_seconds as f64);
    metrics::gauge!("pombal_bucket_unscrubbed_seconds").set(bucket.unscrubbed_seconds as f64);
    metrics::gauge!("pombal_bucket_failing").set(u8::from(!bucket.problem.is_empty()));
    metrics::gauge!("pombal_bucket_cold_bytes").set(status.payloads.cold_bytes as f64);
    metrics::gauge!("pombal_bucket_object_bytes").set(status.payloads.object_bytes as f64);
    metrics::gauge!("pombal_bucket_missing_objects").set(status.payloads.missing_objects as f64);

    let process = tokio::fs::read_to_string("/proc/self/status").await.unwrap_or_default();
    let resident =
        process.lines().find_map(|line| line.strip_prefix("VmRSS:")?.strip_suffix("kB")?.trim().parse().ok());
    metrics::gauge!("pombal_resident_bytes").set(resident.unwrap_or(0.0) * 1024.0);
}
