//! Refuses messages that the operator does not want, or for which the disk or a quota has no room.
//! [`crate::policy::quota`] has the rules.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
};

use parking_lot::RwLock;
use pombal_cluster::{Catalog, Cluster};
use pombal_proto::{
    StreamId,
    archive::{NewRow, Tenants},
};

use crate::{
    agreed::AgreedSettings,
    policy::{
        ingest::Refusal,
        quota::{Quotas, Usage},
    },
};

#[derive(Clone)]
pub struct QuotaGuard {
    cluster: Cluster,
    settings: AgreedSettings,
    tally: Arc<RwLock<Tally>>,
}

#[derive(Default)]
struct Tally {
    log_index: u64,
    owners: HashMap<String, u64>,
    largest_stream_bytes: u64,
    blocked: BTreeSet<String>,
    tenants: Arc<Tenants>,
    quotas: Quotas,
}

impl Tally {
    fn of(catalog: &Catalog, settings: &AgreedSettings) -> Tally {
        let quotas = settings.rules_in(catalog).quotas;
        let mut tally = Tally {
            log_index: catalog.log_index(),
            blocked: catalog.blocked().clone(),
            tenants: catalog.tenants().clone(),
            quotas,
            ..Tally::default()
        };
        let mut all_rows = 0;
        let mut all_bytes = 0;
        for stream in catalog.ids() {
            let totals = catalog.totals(stream.as_str());
            let used = catalog.used_bytes(stream.as_str());
            *tally.owners.entry(stream.owner().to_owned()).or_default() += used;
            tally.largest_stream_bytes = tally.largest_stream_bytes.max(used);
            (all_rows, all_bytes) = (all_rows + totals.rows, all_bytes + totals.bytes);
        }
        metrics::gauge!("pombal_stored_rows").set(all_rows as f64);
        metrics::gauge!("pombal_stored_bytes").set(all_bytes as f64);
        tally
    }
}

impl QuotaGuard {
    pub fn new(cluster: Cluster, settings: AgreedSettings) -> QuotaGuard {
        let tally = cluster.with_catalog(|catalog| Tally::of(catalog, &settings));
        QuotaGuard { tally: Arc::new(tally.into()), cluster, settings }
    }

    /// Whether the stream may grow by `bytes`.
    pub fn admit(&self, stream: &StreamId, bytes: u64) -> Result<(), Refusal> {
        let (stream_bytes, tenants) = self.cluster.with_catalog(|catalog| match catalog.is_blocked(stream) {
            true => Err(Refusal::Blocked),
            false => Ok((catalog.used_bytes(stream.as_str()), catalog.tenants().clone())),
        })?;
        if !tenants.admit(stream) {
            return Err(Refusal::NotListed);
        }
        let tally = self.tally.read();
        let usage = Usage {
            stream_bytes,
            owner_bytes: tally.owners.get(stream.owner()).copied().unwrap_or(0),
            largest_stream_bytes: tally.largest_stream_bytes,
            disk_pressure: self.cluster.disk_pressure(),
        };
        tally.quotas.for_stream(stream, &tenants).admit(usage, bytes)
    }

    pub fn is_author_blocked(&self, row: &NewRow) -> bool {
        row.index.as_ref().is_some_and(|index| self.cluster.with_catalog(|catalog| catalog.is_author_blocked(index)))
    }

    /// Whether the log has moved on since the last count.
    pub fn is_outdated(&self) -> bool {
        let counted = self.tally.read().log_index;
        self.cluster.with_catalog(Catalog::log_index) != counted
    }

    /// Adds up the owners' streams again. Returns whether the blocks, the tenants or the quotas have changed.
    pub fn count(&self) -> bool {
        let counted = self.tally.read().log_index;
        let new = self
            .cluster
            .with_catalog(|catalog| (catalog.log_index() != counted).then(|| Tally::of(catalog, &self.settings)));
        new.is_some_and(|new| {
            let mut tally = self.tally.write();
            let old = std::mem::replace(&mut *tally, new);
            old.blocked != tally.blocked || old.tenants != tally.tenants || old.quotas != tally.quotas
        })
    }
}
