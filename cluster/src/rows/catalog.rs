//! What is kept of the rows database in memory.

use std::{
    collections::{BTreeSet, HashMap},
    io,
};

use pombal_proto::{
    StreamId,
    archive::{CatalogEntry, ChainCursor, PartitionTotals, Progress, StreamFacts, StreamListing},
};
use prost::Message;
use rocksdb::DB;

use super::{
    database::{BLOCKED, CATALOG, DEFAULT, TOTALS, family, read_progress},
    key,
};
use crate::error::damaged;

/// The streams that the archive knows, as of the last applied command.
#[derive(Default)]
pub struct Catalog {
    pub(crate) streams: HashMap<StreamId, CatalogEntry>,
    pub(crate) progress: Progress,
    /// The sum of each stream's partitions, by its number.
    pub(crate) totals: HashMap<u64, PartitionTotals>,
    /// By stream number, a log index since which none of its rows has changed.
    pub(crate) versions: HashMap<u64, u64>,
    pub(crate) blocked: BTreeSet<String>,
}

impl Catalog {
    pub fn entry(&self, stream: &str) -> Option<&CatalogEntry> {
        self.streams.get(stream)
    }

    pub fn ids(&self) -> impl Iterator<Item = &StreamId> {
        self.streams.keys()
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

    pub fn listings(&self) -> impl Iterator<Item = StreamListing> {
        self.streams.iter().map(|(id, entry)| StreamListing {
            stream_id: id.to_string(),
            entry: Some(entry.clone()),
            totals: Some(self.totals(id.as_str())),
        })
    }

    /// Stream ids and owners.
    pub fn blocked(&self) -> &BTreeSet<String> {
        &self.blocked
    }

    pub fn is_blocked(&self, stream: &StreamId) -> bool {
        self.blocked.contains(stream.as_str()) || self.blocked.contains(stream.owner())
    }

    /// It changes whenever anything here may have.
    pub fn log_index(&self) -> u64 {
        self.progress.applied.map_or(0, |id| id.index)
    }

    /// Every change to a stream's rows is reported here, after `progress` has moved, even if it adds nothing.
    pub(super) fn add_to_totals(&mut self, stream_number: u64, rows: i64, bytes: i64) {
        self.versions.insert(stream_number, self.log_index());
        let totals = self.totals.entry(stream_number).or_default();
        (totals.rows, totals.bytes) =
            (totals.rows.saturating_add_signed(rows), totals.bytes.saturating_add_signed(bytes));
    }

    pub(super) fn load(db: &DB) -> io::Result<Catalog> {
        let mut catalog = Catalog { progress: read_progress(db)?, ..Catalog::default() };
        let pairs = |name| {
            db.iterator_cf(family(db, name), rocksdb::IteratorMode::Start).map(|it| it.map_err(io::Error::other))
        };
        for pair in pairs(CATALOG) {
            let (key, value) = pair?;
            let stream = str::from_utf8(&key).map_err(damaged)?.parse().map_err(damaged)?;
            catalog.streams.insert(stream, CatalogEntry::decode(&*value).map_err(damaged)?);
        }
        for pair in pairs(TOTALS) {
            let (key, value) = pair?;
            let PartitionTotals { rows, bytes } = PartitionTotals::decode(&*value).map_err(damaged)?;
            let (number, _) = key::parse_partition(&key)?;
            catalog.add_to_totals(number, rows.cast_signed(), bytes.cast_signed());
        }
        for pair in pairs(DEFAULT) {
            catalog.blocked.extend(str::from_utf8(&pair?.0).map_err(damaged)?.strip_prefix(BLOCKED).map(str::to_owned));
        }
        Ok(catalog)
    }

    pub fn cursor(&self) -> Option<ChainCursor> {
        self.progress.cursor
    }
}
