//! One stream's use of the provider, as `pombal streams`, `pombal doctor` and the status page show it.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    time::{Duration, UNIX_EPOCH},
};

use bytesize::ByteSize;
use pombal_cluster::{Catalog, Inventory};
use pombal_proto::{
    StreamId,
    archive::{PartitionTotals, StreamFacts, StreamListing, Tenants},
};
use serde::Serialize;

use crate::clock;
use crate::policy::{
    backfill::History,
    ingest::Refusal,
    model::Role,
    quota::{Quotas, Totals},
    retention::held_streams,
    settings::Rules,
};

/// A stream counts as full once a chunk of a file would not fit.
pub const CHUNK_BYTES: u64 = 256 << 10;

#[derive(Serialize)]
pub struct StreamUsage {
    pub id: String,
    pub role: &'static str,
    /// `assigned`, `unassigned`, `deleted`, `blocked`, `not listed`, `over quota` or `short of disk`.
    pub state: &'static str,
    /// Why some or all of its new messages are refused.
    pub refusal: Option<String>,
    /// `complete`, `fetching`, `incomplete` or `private`. `None` unless it is assigned.
    pub history: Option<&'static str>,
    /// Why it is incomplete.
    pub history_obstacle: Option<String>,
    /// When a private stream was assigned, in milliseconds, if that is known. Only an import brings anything older.
    pub history_since: Option<u64>,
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
    /// `listening_since` is as the leader has it.
    pub fn list(inventory: &Inventory, rules: &Rules, disk_pressure: u32, listening_since: u64) -> Vec<StreamUsage> {
        let streams: Vec<(StreamId, _)> =
            inventory.streams.iter().filter_map(|it| Some((it.stream_id.parse().ok()?, it))).collect();
        let limits = Limits::new(inventory, &streams, rules.quotas, disk_pressure);
        let usage = |(id, listing): &(StreamId, &StreamListing)| {
            let PartitionTotals { rows, bytes, cold_bytes, .. } = listing.totals.unwrap_or_default();
            let (state, refusal) = limits.state(id, listing);
            let asked_days = facts_of(listing).and_then(|facts| facts.storage_days);
            let history = facts_of(listing).filter(|facts| facts.assigned).map(|facts| {
                let backfill = listing.entry.as_ref().and_then(|entry| entry.backfill.clone()).unwrap_or_default();
                History::of(id.as_str(), facts, &backfill, listening_since, clock::now_millis())
            });
            StreamUsage {
                history: history.as_ref().map(History::label),
                history_since: if let Some(History::Private(since)) = history { since } else { None },
                history_obstacle: if let Some(History::Incomplete(why)) = history { Some(why) } else { None },
                id: id.to_string(),
                role: role_of(id.as_str()),
                state,
                refusal,
                partitions: facts_of(listing).map_or(0, |facts| facts.partitions),
                rows,
                bytes,
                cold_bytes,
                quota_bytes: rules.quotas.for_stream(id, &inventory.tenants).stream_bytes,
                asked_days,
                kept_days: rules.window.retention.days(id.as_str(), asked_days),
            }
        };
        streams.iter().map(usage).collect()
    }

    /// For a table's cell.
    pub fn describe_history(&self) -> String {
        let time = self.history_since.and_then(|since| UNIX_EPOCH.checked_add(Duration::from_millis(since)));
        match time.map(|time| humantime::format_rfc3339_seconds(time).to_string()) {
            Some(time) => format!("private, since {}", time.split('T').next().unwrap_or_default()),
            None => self.history.unwrap_or("-").to_owned(),
        }
    }
}

/// A sentence for each reason why some history is incomplete. One provider that has gone may be that of thousands.
pub fn describe_obstacles(streams: &[StreamUsage]) -> Vec<String> {
    let mut by_obstacle = BTreeMap::<_, Vec<_>>::new();
    for stream in streams {
        stream.history_obstacle.iter().for_each(|why| by_obstacle.entry(why).or_default().push(&stream.id));
    }
    let describe = |(why, ids): (&String, Vec<&String>)| match ids[..] {
        [id] => format!("Incomplete: {id}: {why}"),
        _ => format!("Incomplete: {} streams: {why}", ids.len()),
    };
    by_obstacle.into_iter().map(describe).collect()
}

fn role_of(id: &str) -> &'static str {
    match Role::of(id) {
        Some(Role::Conversation) if id.ends_with("/Pombo-DM-1") => "inbox",
        Some(Role::Conversation) => "conversation",
        Some(Role::Ephemeral) => "ephemeral",
        Some(Role::Admin) => "admin",
        Some(Role::Keys) => "keys",
        Some(Role::Interactions) => "interactions",
        None => "plain",
    }
}

pub fn facts_of(listing: &StreamListing) -> Option<&StreamFacts> {
    listing.entry.as_ref()?.facts.as_ref()
}

/// What the stream takes of its quota.
pub fn used_bytes(listing: &StreamListing) -> u64 {
    listing.totals.unwrap_or_default().used_bytes()
}

/// What ingest and the listeners go by, worked out from an inventory.
struct Limits<'a> {
    quotas: Quotas,
    disk_pressure: u32,
    tenants: &'a Tenants,
    blocked: HashSet<&'a str>,
    totals: Totals,
    partition_shares: HashMap<&'a StreamId, u32>,
}

impl<'a> Limits<'a> {
    fn new(
        Inventory { blocked, tenants, .. }: &'a Inventory,
        streams: &'a [(StreamId, &StreamListing)],
        quotas: Quotas,
        disk_pressure: u32,
    ) -> Limits<'a> {
        let blocked: HashSet<_> = blocked.iter().map(String::as_str).collect();
        let mut wanted = Vec::new();
        for (id, listing) in streams {
            let is_wanted = tenants.admit(id) && !blocked.contains(id.as_str()) && !blocked.contains(id.owner());
            if let Some(facts) = facts_of(listing).filter(|facts| facts.assigned && is_wanted) {
                wanted.push((listing.entry.as_ref().map(|entry| entry.number), id, facts.partitions));
            }
        }
        Limits {
            partition_shares: quotas.share_partitions(wanted),
            totals: Totals::of(streams.iter().map(|(id, listing)| (id, used_bytes(listing)))),
            quotas,
            disk_pressure,
            tenants,
            blocked,
        }
    }

    /// With why its new messages are refused, if they are.
    fn state(&self, id: &StreamId, listing: &StreamListing) -> (&'static str, Option<String>) {
        let refused = |state, why: &str| (state, Some(why.to_owned()));
        let facts = match facts_of(listing) {
            _ if self.blocked.contains(id.as_str()) => return refused("blocked", "it is blocked"),
            _ if self.blocked.contains(id.owner()) => return refused("blocked", "its owner is blocked"),
            Some(facts) if !facts.exists => return ("deleted", None),
            Some(facts) if facts.assigned => facts,
            _ => return ("unassigned", None),
        };
        if !self.tenants.admit(id) {
            return refused("not listed", "its owner is not listed");
        }
        let quotas = self.quotas.for_stream(id, self.tenants);
        let usage = self.totals.usage(id, used_bytes(listing), self.disk_pressure);
        let full = |who, bytes| refused("over quota", &format!("{who} has reached its quota of {}", ByteSize(bytes)));
        let share = self.partition_shares.get(id).copied().unwrap_or(0);
        match quotas.admit(usage, CHUNK_BYTES) {
            Err(Refusal::DiskReserve) => refused("short of disk", "a member's free space is below disk.reserve"),
            Err(_) if usage.stream_bytes + CHUNK_BYTES > quotas.stream_bytes => full("it", quotas.stream_bytes),
            Err(_) => full("its owner", quotas.owner_bytes),
            Ok(()) if share < facts.partitions => {
                refused("over quota", &format!("the quotas on partitions leave it {share} of its {}", facts.partitions))
            }
            Ok(()) => ("assigned", None),
        }
    }
}

/// How many streams that seem deleted wait for the operator's word.
pub fn held_in_catalog(catalog: &Catalog) -> usize {
    held_streams(catalog.entries().map(|(_, entry, totals)| (entry, totals.rows)))
}

pub fn held_in_inventory(inventory: &Inventory) -> usize {
    held_streams(
        inventory.streams.iter().filter_map(|it| Some((it.entry.as_ref()?, it.totals.unwrap_or_default().rows))),
    )
}

#[cfg(test)]
mod tests {
    use pombal_proto::archive::{CatalogEntry, MemberSettings, TenantChange, tenant_change::Change};

    use super::*;

    #[test]
    fn each_refusal_is_named() {
        let listing = |(number, (id, mib, partitions)): (u64, (&str, u64, u32))| {
            let facts = Some(StreamFacts { exists: true, assigned: true, partitions, ..StreamFacts::default() });
            StreamListing {
                stream_id: id.into(),
                entry: Some(CatalogEntry { number, facts, ..CatalogEntry::default() }),
                totals: Some(PartitionTotals { bytes: mib << 20, ..PartitionTotals::default() }),
                undecidable_rows: 0,
            }
        };
        let cases = [
            (("a/full", 10, 1), "it has reached its quota of 10.0 MiB"),
            (("a/raised", 10, 1), ""),
            (("a/wide", 0, 9), "the quotas on partitions leave it 3 of its 9"),
            (("b/small", 2, 1), "its owner has reached its quota of 2.0 MiB"),
            (("c/large", 8, 1), ""),
            (("c/spam", 0, 1), "it is blocked"),
            (("d/any", 0, 1), "its owner is blocked"),
            (("e/any", 0, 1), "its owner is not listed"),
        ];
        let mut inventory = Inventory {
            streams: (1..).zip(cases.map(|(stream, _)| stream)).map(listing).collect(),
            blocked: vec!["c/spam".into(), "d".into()],
            ..Inventory::default()
        };
        let quotas = [("a/raised", Change::QuotaBytes(20 << 20)), ("b", Change::QuotaBytes(2 << 20))];
        let listed = ["a", "b", "c"].map(|owner| (owner, Change::IsListed(true)));
        for (subject, change) in quotas.into_iter().chain(listed).chain([("", Change::OnlyListed(true))]) {
            inventory.tenants.change(TenantChange { subject: subject.into(), change: Some(change) });
        }
        let settings = MemberSettings {
            stream_bytes: 10 << 20,
            owner_bytes: 100 << 20,
            stream_partitions: 100,
            owner_partitions: 5,
            ..MemberSettings::default()
        };
        let rules = Rules::most_careful(&settings, std::iter::empty());
        let refusals = |pressure| {
            let streams = StreamUsage::list(&inventory, &rules, pressure, 0);
            Vec::from_iter(streams.into_iter().map(|stream| stream.refusal.unwrap_or_default()))
        };
        assert_eq!(refusals(0), cases.map(|(_, refusal)| refusal));
        assert!(refusals(1)[4].contains("disk.reserve"));
    }
}
