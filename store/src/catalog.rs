//! What is kept of the rows database in memory.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    io,
    sync::Arc,
};

use pombal_proto::{
    StreamId,
    archive::{
        Block, CatalogEntry, ChainSearch, Declaration, Declarations, Lineage, MemberSettings, PartitionTotals,
        PayloadTotals, Progress, RowIndex, StreamFacts, StreamListing, Tenants, Unverified,
    },
};
use prost::Message;
use rocksdb::{DB, Direction, IteratorMode};

use crate::{
    error::damaged,
    families::{BLOCKED, CATALOG, DECLARATIONS, LINEAGE, TENANTS, TOMBSTONES, TOTALS, UNVERIFIED, read_progress},
    key,
    rocks::{decode, family, to_io},
};

/// The streams that the archive knows, as of the last applied command.
#[derive(Default)]
pub struct Catalog {
    pub(crate) streams: HashMap<StreamId, CatalogEntry>,
    pub(crate) progress: Progress,
    pub(crate) lineage: Lineage,
    pub(crate) declarations: Declarations,
    /// The sum of each stream's partitions, by its number.
    pub(crate) totals: HashMap<u64, PartitionTotals>,
    /// By stream number, a log index since which none of its rows has changed.
    pub(crate) versions: HashMap<u64, u64>,
    blocked: BTreeSet<String>,
    /// The ids among those, since every row is checked against them.
    blocked_publishers: HashSet<Vec<u8>>,
    pub(crate) tenants: Arc<Tenants>,
    /// By stream number, for the streams that have any.
    unverified: HashMap<u64, UnverifiedCount>,
    /// The numbers of the streams that may have a tombstone. Few have, so most new rows need not look for one.
    pub(crate) with_tombstones: HashSet<u64>,
    /// A log index since which no stream has been added and no facts have changed.
    pub(crate) facts_version: u64,
}

/// What a partition or a stream gains. Each number is negative for a loss.
#[derive(Clone, Copy, Default)]
pub(crate) struct Growth {
    pub rows: i64,
    pub bytes: i64,
    pub tombstones: i64,
    pub cold_bytes: i64,
}

impl Growth {
    pub fn added_to(self, totals: PartitionTotals) -> PartitionTotals {
        PartitionTotals {
            rows: totals.rows.saturating_add_signed(self.rows),
            bytes: totals.bytes.saturating_add_signed(self.bytes),
            tombstones: totals.tombstones.saturating_add_signed(self.tombstones),
            cold_bytes: totals.cold_bytes.saturating_add_signed(self.cold_bytes),
        }
    }
}

/// Rows that were stored while the chain was unreachable.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct UnverifiedCount {
    /// Those that have yet to be judged.
    pub waiting: u64,
    /// Those of which the chain can no longer say whether they were allowed.
    pub undecidable: u64,
}

impl Catalog {
    pub fn entry(&self, stream: &str) -> Option<&CatalogEntry> {
        self.streams.get(stream)
    }

    pub fn ids(&self) -> impl Iterator<Item = &StreamId> {
        self.streams.keys()
    }

    /// This looks through all streams.
    pub(crate) fn ids_of(&self, numbers: &HashSet<u64>) -> HashMap<u64, StreamId> {
        let wanted = self.streams.iter().filter(|(_, entry)| numbers.contains(&entry.number));
        wanted.map(|(id, entry)| (entry.number, id.clone())).collect()
    }

    pub fn payload_totals(&self) -> PayloadTotals {
        self.progress.payloads.unwrap_or_default()
    }

    pub fn facts(&self, stream: &str) -> Option<&StreamFacts> {
        self.streams.get(stream)?.facts.as_ref()
    }

    pub fn streams(&self) -> impl Iterator<Item = (&StreamId, &StreamFacts)> {
        self.streams.iter().filter_map(|(id, entry)| Some((id, entry.facts.as_ref()?)))
    }

    pub fn totals(&self, stream: &str) -> PartitionTotals {
        self.streams.get(stream).and_then(|entry| self.totals.get(&entry.number)).copied().unwrap_or_default()
    }

    pub fn entries(&self) -> impl Iterator<Item = (&StreamId, &CatalogEntry, PartitionTotals)> {
        self.streams.iter().map(|(id, entry)| (id, entry, self.totals.get(&entry.number).copied().unwrap_or_default()))
    }

    /// Over all streams.
    pub fn all_totals(&self) -> PartitionTotals {
        let sum = |field: fn(&PartitionTotals) -> u64| self.totals.values().map(field).sum();
        PartitionTotals {
            rows: sum(|it| it.rows),
            bytes: sum(|it| it.bytes),
            tombstones: sum(|it| it.tombstones),
            cold_bytes: sum(|it| it.cold_bytes),
        }
    }

    pub fn lineage(&self) -> &Lineage {
        &self.lineage
    }

    /// Each member's last word on its settings.
    pub fn declarations(&self) -> &[Declaration] {
        &self.declarations.members
    }

    /// What a member weighs against its own settings: those that the other voters have declared. After a recovery or a
    /// restore, the old members' settings stand in until `listed_voters` members vote again.
    pub fn others_settings(&self, own_id: u64, listed_voters: usize) -> impl Iterator<Item = &MemberSettings> {
        let is_short = self.voters_settings().count() < listed_voters;
        let others = self.voters_settings().filter(move |(id, _)| *id != own_id);
        others.filter_map(|(_, settings)| settings).chain(self.declarations.inherited.iter().filter(move |_| is_short))
    }

    /// Each voter's id, and its settings if it has declared them.
    pub fn voters_settings(&self) -> impl Iterator<Item = (u64, Option<&MemberSettings>)> {
        let voters = self.progress.membership.iter().flat_map(|it| &it.voter_sets).flat_map(|set| &set.ids);
        voters.map(|&id| {
            (id, self.declarations().iter().find(|it| it.member_id == id).and_then(|it| it.settings.as_ref()))
        })
    }

    pub fn listings(&self) -> impl Iterator<Item = StreamListing> {
        self.entries().map(|(id, entry, totals)| StreamListing {
            stream_id: id.to_string(),
            entry: Some(entry.clone()),
            totals: Some(totals),
            undecidable_rows: self.unverified.get(&entry.number).map_or(0, |count| count.undecidable),
        })
    }

    /// The subjects of all blocks.
    pub fn blocked(&self) -> &BTreeSet<String> {
        &self.blocked
    }

    pub fn is_blocked(&self, stream: &StreamId) -> bool {
        self.blocked.contains(stream.as_str()) || self.blocked.contains(stream.owner())
    }

    /// Whether its publisher is blocked, or the account that signed it through a gate.
    pub fn is_author_blocked(&self, row: &RowIndex) -> bool {
        [&row.publisher, &row.signer].into_iter().any(|id| self.blocked_publishers.contains(&id[..]))
    }

    pub(crate) fn change_block(&mut self, Block { subject, is_blocked }: Block) {
        let publisher = Block::publisher_in(&subject);
        if is_blocked {
            self.blocked_publishers.extend(publisher);
            self.blocked.insert(subject);
        } else {
            self.blocked_publishers.remove(&publisher.unwrap_or_default());
            self.blocked.remove(&subject);
        }
    }

    pub fn tenants(&self) -> &Arc<Tenants> {
        &self.tenants
    }

    /// Whether the operator lets its new messages be stored.
    pub fn is_wanted(&self, stream: &StreamId) -> bool {
        !self.is_blocked(stream) && self.tenants.admit(stream)
    }

    /// It changes whenever anything here may have.
    pub fn log_index(&self) -> u64 {
        self.progress.log_index()
    }

    /// Every change to a stream's rows is reported here, after `progress` has moved, even if it adds nothing.
    pub(crate) fn change_totals(&mut self, stream_number: u64, old: PartitionTotals, new: PartitionTotals) {
        self.versions.insert(stream_number, self.log_index());
        let totals = self.totals.entry(stream_number).or_default();
        totals.rows = (totals.rows + new.rows).saturating_sub(old.rows);
        totals.bytes = (totals.bytes + new.bytes).saturating_sub(old.bytes);
        totals.tombstones = (totals.tombstones + new.tombstones).saturating_sub(old.tombstones);
        totals.cold_bytes = (totals.cold_bytes + new.cold_bytes).saturating_sub(old.cold_bytes);
    }

    /// The streams that have unverified rows.
    pub fn unverified(&self) -> impl Iterator<Item = (&StreamId, UnverifiedCount)> {
        let streams = self.streams.iter().filter_map(|(id, entry)| Some((id, *self.unverified.get(&entry.number)?)));
        // Nearly always there is none, and no stream is looked at.
        streams.take(self.unverified.len())
    }

    pub fn unverified_in(&self, stream: &str) -> UnverifiedCount {
        self.streams.get(stream).and_then(|entry| self.unverified.get(&entry.number)).copied().unwrap_or_default()
    }

    /// Over all streams.
    pub fn unverified_total(&self) -> UnverifiedCount {
        let sum = |field: fn(&UnverifiedCount) -> u64| self.unverified.values().map(field).sum();
        UnverifiedCount { waiting: sum(|count| count.waiting), undecidable: sum(|count| count.undecidable) }
    }

    /// `change` is 1 for a note that was written, and -1 for one that was removed.
    pub(crate) fn count_unverified(&mut self, stream_number: u64, note: Unverified, change: i64) {
        let count = self.unverified.entry(stream_number).or_default();
        let rows = if note.is_undecidable { &mut count.undecidable } else { &mut count.waiting };
        *rows = rows.saturating_add_signed(change);
        if *count == UnverifiedCount::default() {
            self.unverified.remove(&stream_number);
        }
    }

    pub(crate) fn load(db: &DB) -> io::Result<Catalog> {
        let mut catalog = Catalog { progress: read_progress(db)?, ..Catalog::default() };
        catalog.lineage =
            Lineage { applied: catalog.log_index(), ..decode(db.get_pinned(LINEAGE))?.unwrap_or_default() };
        catalog.declarations = decode(db.get_pinned(DECLARATIONS))?.unwrap_or_default();
        catalog.tenants = Arc::new(decode(db.get_pinned(TENANTS))?.unwrap_or_default());
        let pairs = |name| db.iterator_cf(family(db, name), IteratorMode::Start).map(|it| it.map_err(to_io));
        for pair in pairs(CATALOG) {
            let (key, value) = pair?;
            let stream = str::from_utf8(&key).map_err(damaged)?.parse().map_err(damaged)?;
            catalog.streams.insert(stream, CatalogEntry::decode(&*value).map_err(damaged)?);
        }
        for pair in pairs(TOTALS) {
            let (key, value) = pair?;
            let (number, _) = key::parse_partition(&key)?;
            catalog.change_totals(
                number,
                PartitionTotals::default(),
                PartitionTotals::decode(&*value).map_err(damaged)?,
            );
        }
        for pair in db.iterator(IteratorMode::From(BLOCKED.as_bytes(), Direction::Forward)) {
            let (key, _) = pair.map_err(to_io)?;
            let Some(subject) = key.strip_prefix(BLOCKED.as_bytes()) else { break };
            let subject = str::from_utf8(subject).map_err(damaged)?.to_owned();
            catalog.change_block(Block { subject, is_blocked: true });
        }
        for pair in pairs(UNVERIFIED) {
            let (key, note) = pair?;
            catalog.count_unverified(key::parse_partition(&key)?.0, Unverified::decode(&*note).map_err(damaged)?, 1);
        }
        // The totals cannot say, since they do not count the tombstones of format 1.
        let mut tombstones = db.raw_iterator_cf(family(db, TOMBSTONES));
        tombstones.seek_to_first();
        while let Some(key) = tombstones.key() {
            let (number, _) = key::parse_partition(key)?;
            catalog.with_tombstones.insert(number);
            tombstones.seek((number + 1).to_be_bytes());
        }
        tombstones.status().map_err(to_io)?;
        catalog.facts_version = catalog.log_index();
        Ok(catalog)
    }

    /// `None` until the cluster uses format 2.
    pub fn search(&self) -> Option<&ChainSearch> {
        self.progress.search.as_ref()
    }
}
