//! Keeps track of the room that is left, on the disk and in each owner's quota. [`crate::policy::quota`] has the rules.

use std::{
    collections::{BTreeSet, HashMap},
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use parking_lot::RwLock;
use pombal_cluster::{Catalog, Cluster};
use pombal_proto::Message;
use tokio::time::{Instant, sleep};

use crate::{
    disk,
    policy::{
        ingest::Refusal,
        quota::{self, Quotas, Usage},
    },
    streams::Streams,
};

/// An owner can overshoot their quota, and a flood the reserve, by what arrives in this time.
const LOOK_INTERVAL: Duration = Duration::from_millis(250);
/// While the log stands still. Each look wakes a thread, which an idle member should not pay for so often.
const QUIET_LOOK_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Room {
    cluster: Cluster,
    quotas: Quotas,
    tally: Arc<RwLock<Tally>>,
}

#[derive(Default)]
struct Tally {
    log_index: u64,
    owners: HashMap<String, u64>,
    largest_stream_bytes: u64,
    blocked: BTreeSet<String>,
}

impl Tally {
    fn of(catalog: &Catalog) -> Tally {
        let mut tally =
            Tally { log_index: catalog.log_index(), blocked: catalog.blocked().clone(), ..Tally::default() };
        let (mut all_rows, mut all_bytes) = (0, 0);
        for stream in catalog.ids() {
            let totals = catalog.totals(stream.as_str());
            *tally.owners.entry(stream.owner().to_owned()).or_default() += totals.bytes;
            tally.largest_stream_bytes = tally.largest_stream_bytes.max(totals.bytes);
            (all_rows, all_bytes) = (all_rows + totals.rows, all_bytes + totals.bytes);
        }
        metrics::gauge!("pombal_stored_rows").set(all_rows as f64);
        metrics::gauge!("pombal_stored_bytes").set(all_bytes as f64);
        tally
    }
}

impl Room {
    pub fn new(cluster: Cluster, quotas: Quotas) -> Room {
        Room { tally: Arc::new(cluster.with_catalog(Tally::of).into()), cluster, quotas }
    }

    pub fn admit(&self, message: &Message) -> Result<(), Refusal> {
        let stream = &message.part.stream;
        let stored = self.cluster.with_catalog(|it| (!it.is_blocked(stream)).then(|| it.totals(stream.as_str()).bytes));
        let tally = self.tally.read();
        let usage = Usage {
            stream_bytes: stored.ok_or(Refusal::Blocked)?,
            owner_bytes: tally.owners.get(stream.owner()).copied().unwrap_or(0),
            largest_stream_bytes: tally.largest_stream_bytes,
            disk_pressure: self.cluster.disk_pressure(),
        };
        self.quotas.admit(usage, message.bytes.len() as u64)
    }

    pub async fn run(self, streams: Streams, data_dir: PathBuf, reserve: Option<u64>) {
        let mut was_pressed = false;
        loop {
            let (room, streams, folder) = (self.clone(), streams.clone(), data_dir.clone());
            let look = move || {
                room.count(&streams);
                disk::space(&folder)
            };
            if let Ok(Ok(space)) = tokio::task::spawn_blocking(look).await {
                let reserve = quota::reserve(reserve, space.size);
                let pressure = quota::pressure(space.free, reserve);
                self.cluster.set_disk_pressure(pressure);
                match (std::mem::replace(&mut was_pressed, pressure > 0), pressure > 0) {
                    (false, true) => {
                        tracing::warn!("free space is below disk.reserve; refusing the largest streams' messages")
                    }
                    (true, false) => tracing::info!("free space is above disk.reserve again"),
                    _ => {}
                }
                metrics::gauge!("pombal_disk_free_bytes").set(space.free as f64);
                metrics::gauge!("pombal_disk_size_bytes").set(space.size as f64);
                metrics::gauge!("pombal_disk_reserve_bytes").set(reserve as f64);
            }
            self.wait_for_next_look().await;
        }
    }

    async fn wait_for_next_look(&self) {
        let (counted, start) = (self.tally.read().log_index, Instant::now());
        sleep(LOOK_INTERVAL).await;
        while self.cluster.with_catalog(Catalog::log_index) == counted && start.elapsed() < QUIET_LOOK_INTERVAL {
            sleep(LOOK_INTERVAL).await;
        }
    }

    fn count(&self, streams: &Streams) {
        let counted = self.tally.read().log_index;
        if let Some(new) = self.cluster.with_catalog(|it| (it.log_index() != counted).then(|| Tally::of(it))) {
            let has_new_blocks = self.tally.read().blocked != new.blocked;
            *self.tally.write() = new;
            if has_new_blocks {
                streams.touch();
            }
        }
    }
}
