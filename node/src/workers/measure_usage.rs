//! Measures the free disk space and each owner's bytes, for the [`QuotaGuard`] and for the other members.

use std::{path::PathBuf, time::Duration};

use pombal_cluster::{
    Cluster,
    worker::{WorkError, Worked, Worker},
};
use tokio::time::{Instant, sleep};

use crate::{agreed::AgreedSettings, config::Config, policy::quota, quota_guard::QuotaGuard, streams::Streams};

/// An owner can overshoot their quota, and a flood the reserve, by what arrives in this time.
const LOOK_INTERVAL: Duration = Duration::from_millis(250);
/// While the log stands still. Each look wakes a thread, which an idle member should not pay for so often.
const QUIET_LOOK_INTERVAL: Duration = Duration::from_secs(1);

pub struct MeasureUsage {
    cluster: Cluster,
    guard: QuotaGuard,
    streams: Streams,
    data_dir: PathBuf,
    settings: AgreedSettings,
    measured_at: Option<Instant>,
    was_in_reserve: bool,
}

impl MeasureUsage {
    pub fn new(cluster: Cluster, guard: QuotaGuard, streams: Streams, config: &Config) -> MeasureUsage {
        MeasureUsage {
            settings: AgreedSettings::new(cluster.clone(), config),
            cluster,
            guard,
            streams,
            data_dir: config.data_dir.clone(),
            measured_at: None,
            was_in_reserve: false,
        }
    }
}

impl Worker for MeasureUsage {
    const NAME: &'static str = "measure usage";

    async fn wait(&mut self) {
        let Some(measured_at) = self.measured_at else { return };
        sleep(LOOK_INTERVAL).await;
        while !self.guard.is_outdated() && measured_at.elapsed() < QUIET_LOOK_INTERVAL {
            sleep(LOOK_INTERVAL).await;
        }
    }

    async fn work(&mut self) -> Result<Worked, WorkError> {
        self.measured_at = Some(Instant::now());
        let guard = self.guard.clone();
        let folder = self.data_dir.clone();
        let (has_new_limits, space) =
            tokio::task::spawn_blocking(move || (guard.count(), pombal_cluster::space(&folder))).await?;
        if has_new_limits {
            self.streams.touch();
        }
        let space = space?;
        let reserve = self.settings.disk_reserve(space.size);
        let pressure = quota::pressure(space.free, reserve);
        self.cluster.set_disk_pressure(pressure);
        match (std::mem::replace(&mut self.was_in_reserve, pressure > 0), pressure > 0) {
            (false, true) => tracing::warn!("free space is below disk.reserve; refusing the largest streams' messages"),
            (true, false) => tracing::info!("free space is above disk.reserve again"),
            _ => {}
        }
        metrics::gauge!("pombal_disk_free_bytes").set(space.free as f64);
        metrics::gauge!("pombal_disk_size_bytes").set(space.size as f64);
        metrics::gauge!("pombal_disk_reserve_bytes").set(reserve as f64);
        Ok(Worked::Done)
    }
}
