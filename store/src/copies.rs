//! Whether a row is worth proposing. This replica may be behind, so only a no is sure. Everything here blocks.

use std::io;

use pombal_proto::{
    Message, StreamPart,
    archive::{NewRow, RowIndex, Tombstone},
};
use prost::Message as _;

use crate::{
    apply::is_earlier,
    database::Database,
    error::damaged,
    families::{INDEX, TOMBSTONES},
    key::{self, Digest, Position, RowKey},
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

    fn key_of(&self, row: &NewRow) -> Option<RowKey> {
        let position = Position { timestamp: row.timestamp, sequence: row.sequence };
        Some(key::row(self.partition_key(&row.stream_id, row.partition)?, position, row.digest[..].try_into().ok()?))
    }

    /// Like [`Database::holds`]. Under load, most rows that reach the spool are committed a moment later.
    pub fn holds_row(&self, row: &NewRow) -> io::Result<bool> {
        let Some(key) = self.key_of(row) else { return Ok(false) };
        Ok(self.get::<RowIndex>(INDEX, &key)?.is_some_and(|index| !index.unverified)
            && self.payloads().equals(&key, &row.message)?)
    }

    /// Whether importing another replica's row, which a dump has listed without its message, might change anything.
    pub fn wants(&self, row: &NewRow) -> io::Result<bool> {
        let (Some(key), Some(theirs)) = (self.key_of(row), &row.index) else { return Ok(true) };
        let Some(ours) = self.get::<RowIndex>(INDEX, &key)? else {
            let mark = self.catalog.read().entry(&row.stream_id).map_or(0, |entry| entry.expired_before);
            return Ok(row.timestamp >= mark && !self.has_erased(row)?);
        };
        Ok(is_earlier(theirs.stored_at, ours.stored_at)
            || *theirs != RowIndex { stored_at: theirs.stored_at, unverified: theirs.unverified, ..ours })
    }

    /// A row that a dump has listed, with its message, as another replica would take it. `None` if it has been removed.
    pub fn complete(&self, row: NewRow) -> io::Result<Option<NewRow>> {
        let (Some(key), Some(index)) = (self.key_of(&row), &row.index) else { return Ok(None) };
        let digest = key::digest_of(&key::beside(&key, -i64::from(index.reading))).to_vec().into();
        Ok(self.payloads().get(&key)?.map(|message| NewRow { digest, message, ..row }))
    }

    /// The digest of the first row at `position`, from `start_at` on, that a tombstone with this author covers.
    pub fn next_covered(
        &self,
        part: &StreamPart,
        position: Position,
        author: &[u8],
        start_at: &[u8],
    ) -> io::Result<Option<Digest>> {
        let Some(partition) = self.partition_key(part.stream.as_str(), part.partition) else { return Ok(None) };
        let first = key::row(partition, position, start_at.try_into().unwrap_or_default());
        let (_, last) = key::span(partition, position, position);
        Ok(self.first_row(&first, &last, |index| key::covers(author, index))?.as_ref().map(key::digest_of))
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
