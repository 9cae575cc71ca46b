//! Whether a row is worth proposing. This replica may be behind, so only a no is sure. Everything here blocks.

use std::io;

use pombal_proto::{
    Message,
    archive::{NewRow, RowIndex, Tombstone},
};
use prost::Message as _;

use crate::{
    database::Database,
    error::damaged,
    families::{INDEX, TOMBSTONES},
    key::{self, Position},
};

/// Anyone can put any number of rows at one position. Past these, proposing is cheaper than looking.
const TIES_EXAMINED_MAX: usize = 8;

impl Database {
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
            if !index.unverified
                && index.chain_id == message.chain_id
                && self.payloads().equals(&key::parse(&key)?, &message.bytes)?
            {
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
            && self.payloads().equals(&key, &row.message)?)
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
