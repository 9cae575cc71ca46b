//! Whether a row is worth proposing. This replica may be behind, so only a no is sure. Everything here blocks.

use std::io;

use pombal_proto::{
    Message,
    archive::{NewRow, RowIndex, Tombstone},
};
use prost::Message as _;
use rocksdb::ReadOptions;

use super::{
    database::{Database, INDEX, MESSAGES, TOMBSTONES},
    key::{self, PartitionKey, Position},
};
use crate::error::damaged;

/// Anyone can put any number of rows at one position. Past these, proposing is cheaper than looking.
const TIES_EXAMINED_MAX: usize = 8;

impl Database {
    fn partition_key(&self, stream: &str, partition: u32) -> Option<PartitionKey> {
        Some(key::partition(self.catalog.read().entry(stream)?.number, partition))
    }

    /// Whether a verified row has exactly these bytes.
    pub fn holds(&self, message: &Message) -> io::Result<bool> {
        let Some(partition) = self.partition_key(message.part.stream.as_str(), message.part.partition) else {
            return Ok(false);
        };
        let position = Position { timestamp: message.timestamp, sequence: message.sequence };
        let (first, last) = key::span(partition, position, position);
        for item in self.walk(INDEX, &first, &key::after(&last)).take(TIES_EXAMINED_MAX) {
            let (key, value) = item?;
            let index = RowIndex::decode(&*value).map_err(damaged)?;
            if !index.unverified && index.chain_id == message.chain_id && self.has_bytes(&key, &message.bytes)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Like [`Database::holds`]. Under load, most rows that reach the spool are committed a moment later.
    pub fn holds_row(&self, row: &NewRow) -> io::Result<bool> {
        let (Some(partition), Ok(digest)) =
            (self.partition_key(&row.stream_id, row.partition), row.digest[..].try_into())
        else {
            return Ok(false);
        };
        let key = key::row(partition, Position { timestamp: row.timestamp, sequence: row.sequence }, digest);
        Ok(self.get::<RowIndex>(INDEX, &key)?.is_some_and(|index| !index.unverified)
            && self.has_bytes(&key, &row.message)?)
    }

    fn has_bytes(&self, key: &[u8], bytes: &[u8]) -> io::Result<bool> {
        let mut options = ReadOptions::default();
        options.fill_cache(false);
        let stored = self.db.get_pinned_cf_opt(self.family(MESSAGES), key, &options).map_err(io::Error::other)?;
        Ok(stored.is_some_and(|stored| *stored == *bytes))
    }

    /// Proposing such a row would write its bytes to every member's log again. A tombstone that has matched nothing
    /// does not count: it could still be evicted, unless it meets its row.
    pub fn has_erased(&self, row: &NewRow) -> io::Result<bool> {
        let (Some(partition), Some(index)) = (self.partition_key(&row.stream_id, row.partition), &row.index) else {
            return Ok(false);
        };
        let position = Position { timestamp: row.timestamp, sequence: row.sequence };
        for tombstone in key::tombstones_for(partition, position, index) {
            if self.get(TOMBSTONES, &tombstone)? == Some(Tombstone::default()) {
                return Ok(true);
            }
        }
        Ok(false)
    }
}
