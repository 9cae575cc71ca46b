//! One stream's use of the provider, as `pombal streams`, `pombal doctor` and the status page show it.

use pombal_cluster::{Catalog, Inventory, TOMBSTONE_BYTES};
use pombal_proto::{
    StreamId,
    archive::{PartitionTotals, StreamListing},
};
use serde::Serialize;

use crate::policy::{model::Role, retention::held_streams, settings::Rules};

#[derive(Serialize)]
pub struct StreamUsage {
    pub id: String,
    pub role: &'static str,
    /// `assigned`, `unassigned`, `deleted`, `blocked` or `over quota`.
    pub state: &'static str,
    pub partitions: u32,
    pub rows: u64,
    pub bytes: u64,
    /// Those of the bytes that only the bucket holds.
    pub cold_bytes: u64,
    pub quota_bytes: u64,
    /// The stream's own `storageDays`.
    pub asked_days: Option<f64>,
    pub kept_days: f64,
}

impl StreamUsage {
    pub fn list(Inventory { streams, blocked }: Inventory, rules: &Rules) -> Vec<StreamUsage> {
        let is_blocked = |id: &StreamId| blocked.iter().any(|subject| subject == id.as_str() || subject == id.owner());
        streams.into_iter().map(|it| StreamUsage::of(it, is_blocked, rules)).collect()
    }

    pub fn of(
        listing: StreamListing,
        is_blocked: impl Fn(&StreamId) -> bool,
        Rules { window, quotas, .. }: &Rules,
    ) -> StreamUsage {
        let StreamListing { stream_id: id, entry, totals, .. } = listing;
        let (facts, PartitionTotals { rows, bytes, tombstones, cold_bytes }) =
            (entry.and_then(|entry| entry.facts), totals.unwrap_or_default());
        let state = match &facts {
            _ if id.parse().is_ok_and(|id| is_blocked(&id)) => "blocked",
            Some(facts) if !facts.exists => "deleted",
            // Within one file chunk of it.
            Some(facts)
                if facts.assigned && bytes + tombstones * TOMBSTONE_BYTES + (256 << 10) > quotas.stream_bytes =>
            {
                "over quota"
            }
            Some(facts) if facts.assigned => "assigned",
            _ => "unassigned",
        };
        let role = match Role::of(&id) {
            Some(Role::Conversation) if id.ends_with("/Pombo-DM-1") => "inbox",
            Some(Role::Conversation) => "conversation",
            Some(Role::Ephemeral) => "ephemeral",
            Some(Role::Admin) => "admin",
            Some(Role::Keys) => "keys",
            Some(Role::Interactions) => "interactions",
            None => "plain",
        };
        let facts = facts.unwrap_or_default();
        let asked_days = facts.storage_days;
        let kept_days = window.retention.days(&id, facts.storage_days);
        let partitions = facts.partitions;
        let quota_bytes = quotas.stream_bytes;
        StreamUsage { id, role, state, partitions, rows, bytes, cold_bytes, quota_bytes, asked_days, kept_days }
    }
}

/// How many streams that seem deleted wait for the operator's word.
pub fn held_in_catalog(catalog: &Catalog) -> usize {
    held_streams(catalog.ids().filter_map(|id| Some((catalog.entry(id.as_str())?, catalog.totals(id.as_str()).rows))))
}

pub fn held_in_inventory(inventory: &Inventory) -> usize {
    held_streams(
        inventory.streams.iter().filter_map(|it| Some((it.entry.as_ref()?, it.totals.unwrap_or_default().rows))),
    )
}
