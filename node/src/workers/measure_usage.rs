//! Measures the free disk space and each owner's bytes, for the [`QuotaGuard`] and for the other members.

use std::{path::PathBuf, time::Duration};

use pombal_cluster::{
    Cluster,
    worker::{Throttle, WorkError, Worked, Worker},
};
use tokio::time::{Instant, sleep};

use crate::{agreed::AgreedSettings, config::Config, policy::quota, quota_guard::QuotaGuard, streams::Streams};

/// An owner can overshoot their quota, and a flood the reserve, by what arrives in this time. With tens of thousands of
/// streams, the owners are counted less often.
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
    counting: Throttle,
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
            counting: Throttle::default(),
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
        let now = *self.measured_at.insert(Instant::now());
        let (guard, folder, mut counting) = (self.guard.clone(), self.data_dir.clone(), self.counting);
        let measure = move || {
            let mut has_new_limits = false;
            if counting.allowed(now) == now {
                let began_at = Instant::now();
                has_new_limits = guard.count();
                counting.note_pass(began_at);
            }
            (has_new_limits, counting, pombal_cluster::space(&folder))
        };
        let (has_new_limits, counting, space) = tokio::task::spawn_blocking(measure).await?;
        self.counting = counting;
        if has_new_limits {
            self.streams.note_new_limits();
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
