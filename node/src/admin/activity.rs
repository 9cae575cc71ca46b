//! Samples the member at intervals: the cluster's gauges, and the rates that the status page draws.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use pombal_cluster::Role;

use super::Admin;
use crate::telemetry::Readings;

pub const INTERVAL: Duration = Duration::from_secs(5);
pub const SAMPLES_KEPT: usize = 60;

/// Events a second, oldest first.
#[derive(Clone, Default)]
pub struct Activity {
    pub received: VecDeque<f64>,
    pub answered: VecDeque<f64>,
}

pub async fn sample(admin: &Admin) {
    let count = || {
        let readings = Readings::take(&admin.metrics);
        (Instant::now(), ["pombal_ingest_messages_total", "pombal_api_responses_total"].map(|name| readings.sum(name)))
    };
    let mut before = count();
    loop {
        set_gauges(admin).await;
        tokio::time::sleep(INTERVAL).await;
        let (then, old) = std::mem::replace(&mut before, count());
        let Activity { received, answered } = &mut *admin.activity.lock();
        for ((rates, new), old) in [received, answered].into_iter().zip(before.1).zip(old) {
            rates.drain(..rates.len().saturating_sub(SAMPLES_KEPT - 1));
            rates.push_back((new - old) / then.elapsed().as_secs_f64());
        }
    }
}

async fn set_gauges(admin: &Admin) {
    let status = admin.cluster.status().await;
    let voters = || status.members.iter().filter(|member| member.role != Role::Learner);
    let furthest = status.members.iter().filter_map(|member| member.applied).max().unwrap_or(0);
    let applied = admin.cluster.with_catalog(|catalog| catalog.log_index());
    metrics::gauge!("pombal_cluster_has_leader").set(u8::from(status.leader.is_some()));
    metrics::gauge!("pombal_cluster_is_leader").set(u8::from(status.leader == Some(status.member_id)));
    metrics::gauge!("pombal_cluster_lag_entries").set(furthest.saturating_sub(applied) as f64);
    metrics::gauge!("pombal_cluster_voters").set(voters().count() as f64);
    metrics::gauge!("pombal_cluster_voters_reachable").set(voters().filter(|it| it.applied.is_some()).count() as f64);

    let process = tokio::fs::read_to_string("/proc/self/status").await.unwrap_or_default();
    let resident =
        process.lines().find_map(|line| line.strip_prefix("VmRSS:")?.strip_suffix("kB")?.trim().parse().ok());
    metrics::gauge!("pombal_resident_bytes").set(resident.unwrap_or(0.0) * 1024.0);
}
