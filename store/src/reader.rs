//! What a client's read may ask of one stream.

use std::{cell::Cell, sync::Arc};

use pombal_proto::archive::{CatalogEntry, RowIndex};

use crate::{
    copies::TIES_EXAMINED_MAX,
    database::Database,
    error::StorageError,
    families::INDEX,
    files::blocking,
    key::{self, Position},
    scan::{self, Query, Scan, Summary},
};

/// One stream on this replica.
///
/// The catalog is consulted once. So a stream that was absent when access was judged stays empty, even if its first
/// rows arrive a moment later.
pub struct Reader {
    database: Arc<Database>,
    entry: Option<CatalogEntry>,
    version: u64,
}

impl Reader {
    pub(crate) fn new(database: Arc<Database>, stream: &str) -> Reader {
        let catalog = database.catalog.read();
        let entry = catalog.entry(stream).cloned();
        let version = entry.as_ref().and_then(|entry| catalog.versions.get(&entry.number).copied()).unwrap_or(0);
        drop(catalog);
        Reader { database, entry, version }
    }

    /// What one reader of a stream has read is current for every other with the same version.
    pub fn version(&self) -> u64 {
        self.version
    }

    pub fn entry(&self) -> Option<&CatalogEntry> {
        self.entry.as_ref()
    }

    pub fn scan(self, partition: u32, query: Query) -> Scan {
        match self.entry {
            Some(entry) => Scan::new(self.database, key::partition(entry.number, partition), query),
            None => Scan::empty(),
        }
    }

    /// For each position, whether it has a row that `counts`. Only the index is read.
    pub async fn find(
        self,
        partition: u32,
        positions: Vec<Position>,
        counts: impl Fn(&RowIndex) -> bool + Send + 'static,
    ) -> Result<Vec<bool>, StorageError> {
        let Some(entry) = self.entry else { return Ok(vec![false; positions.len()]) };
        let database = self.database;
        let partition = key::partition(entry.number, partition);
        Ok(blocking(move || database.faults.check(scan::find(&database, partition, &positions, counts))).await?)
    }

    /// For each item, whether its position has at least that many rows that match it. Only the index is read, and only
    /// the first few rows of a position.
    pub async fn has_each<T: Send + 'static>(
        self,
        partition: u32,
        items: Vec<(Position, usize, T)>,
        matches: fn(&T, &RowIndex) -> bool,
    ) -> Result<Vec<bool>, StorageError> {
        let Some(entry) = self.entry else { return Ok(vec![false; items.len()]) };
        let database = self.database;
        let partition = key::partition(entry.number, partition);
        let search = move || {
            let has = |(position, count, item): &(Position, usize, T)| {
                let (first, last) = key::span(partition, *position, *position);
                let (examined, found) = (Cell::new(0), Cell::new(0));
                let is_settled = |row: &RowIndex| {
                    examined.update(|rows| rows + 1);
                    found.update(|rows| rows + usize::from(matches(item, row)));
                    found.get() >= *count || examined.get() >= TIES_EXAMINED_MAX
                };
                database.first_row(&first, &last, is_settled).map(|_| found.get() >= *count)
            };
            database.faults.check(items.iter().map(has).collect())
        };
        Ok(blocking(search).await?)
    }

    /// Whether there are at least `count` rows from the one position up to and including the other.
    pub async fn has_rows(
        self,
        partition: u32,
        (from, to): (Position, Position),
        count: usize,
    ) -> Result<bool, StorageError> {
        let Some(entry) = self.entry.filter(|_| from <= to) else { return Ok(count == 0) };
        let database = self.database;
        let (first, last) = key::span(key::partition(entry.number, partition), from, to);
        let search = move || {
            let mut rows = database.walk(INDEX, &first, &key::after(&last)).take(count);
            database.faults.check(rows.try_fold(0, |found, row| row.map(|_| found + 1)))
        };
        Ok(blocking(search).await? == count)
    }

    pub async fn summary(self, partition: u32) -> Result<Summary, StorageError> {
        let Some(entry) = self.entry else { return Ok(Summary::default()) };
        let database = self.database;
        let partition = key::partition(entry.number, partition);
        Ok(blocking(move || database.faults.check(scan::summarize(database.clone(), partition))).await?)
    }
}
