//! What a client's read may ask of one stream.

use std::sync::Arc;

use pombal_proto::archive::{CatalogEntry, RowIndex};

use crate::{
    database::Database,
    error::StorageError,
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

    pub async fn summary(self, partition: u32) -> Result<Summary, StorageError> {
        let Some(entry) = self.entry else { return Ok(Summary::default()) };
        let database = self.database;
        let partition = key::partition(entry.number, partition);
        Ok(blocking(move || database.faults.check(scan::summarize(database.clone(), partition))).await?)
    }
}
