//! Refuses messages that the operator does not want, or for which the disk or a quota has no room.
//! [`crate::policy::quota`] has the rules.

use std::{collections::BTreeSet, sync::Arc};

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
        quota::{Quotas, Totals},
    },
};

#[derive(Clone)]
pub struct QuotaGuard {
    cluster: Cluster,
    settings: AgreedSettings,
    tally: Arc<RwLock<Tally>>,
}

struct Tally {
    log_index: u64,
    totals: Totals,
    blocked: BTreeSet<String>,
    tenants: Arc<Tenants>,
    quotas: Quotas,
}

impl Tally {
    fn of(catalog: &Catalog, settings: &AgreedSettings) -> Tally {
        let all = catalog.all_totals();
        metrics::gauge!("pombal_stored_rows").set(all.rows as f64);
        metrics::gauge!("pombal_stored_bytes").set(all.bytes as f64);
        Tally {
            log_index: catalog.log_index(),
            totals: Totals::of(catalog.entries().map(|(id, _, totals)| (id, totals.used_bytes()))),
            blocked: catalog.blocked().clone(),
            tenants: catalog.tenants().clone(),
            quotas: settings.rules_in(catalog).quotas,
        }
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
            false => Ok((catalog.totals(stream.as_str()).used_bytes(), catalog.tenants().clone())),
        })?;
        if !tenants.admit(stream) {
            return Err(Refusal::NotListed);
        }
        let tally = self.tally.read();
        let usage = tally.totals.usage(stream, stream_bytes, self.cluster.disk_pressure());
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
