//! Whether a row is worth proposing. This replica may be behind, so only a no is sure. Everything here blocks.

use std::{io, sync::Arc};

use bytes::Bytes;
use pombal_proto::{
    Message, StreamPart,
    archive::{LargePayload, NewRow, RowIndex, Tombstone},
};
use prost::Message as _;
use tokio::runtime::Handle;

use crate::{
    apply::is_earlier,
    bucket::ColdReader,
    database::Database,
    error::damaged,
    families::{DEFAULT, INDEX, TOMBSTONES},
    key::{self, Digest, Position, RowKey},
    limits::LARGE_BYTES,
    location::Found,
    payload_keys::{self as keys, PAYLOAD},
    view::ClosableView,
};

/// Anyone can put any number of rows at one position. Past these, proposing is cheaper than looking.
pub(crate) const TIES_EXAMINED_MAX: usize = 8;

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
                && self.has_bytes(&key::parse(&key)?, &message.bytes)?
            {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// A row whose object is missing does not have them, so that another copy can take their place.
    fn has_bytes(&self, key: &RowKey, message: &[u8]) -> io::Result<bool> {
        match self.large_payload(key, message.len())? {
            Some(payload) => Ok(blake3::hash(message) == *payload.hash() && !self.is_lost(&payload)?),
            None => self.messages().equals(key, message),
        }
    }

    fn large_payload(&self, key: &RowKey, bytes: usize) -> io::Result<Option<LargePayload>> {
        if bytes < LARGE_BYTES { Ok(None) } else { self.get(DEFAULT, &keys::of_row(PAYLOAD, key)) }
    }

    fn is_lost(&self, payload: &LargePayload) -> io::Result<bool> {
        Ok(payload.is_cold && self.object(payload.object)?.is_some_and(|object| object.is_missing))
    }

    fn key_of(&self, row: &NewRow) -> Option<RowKey> {
        let position = Position { timestamp: row.timestamp, sequence: row.sequence };
        Some(key::row(self.partition_key(&row.stream_id, row.partition)?, position, row.digest[..].try_into().ok()?))
    }

    /// Like [`Database::holds`]. Under load, most rows that reach the spool are committed a moment later.
    pub fn holds_row(&self, row: &NewRow) -> io::Result<bool> {
        let Some(key) = self.key_of(row) else { return Ok(false) };
        Ok(self.get::<RowIndex>(INDEX, &key)?.is_some_and(|index| !index.unverified)
            && self.has_bytes(&key, &row.message)?)
    }

    /// For each of another replica's rows, which a dump has listed without their messages, whether importing it might change
    /// anything.
    pub fn wants(&self, rows: &[NewRow]) -> io::Result<Vec<bool>> {
        rows.iter().map(|row| self.wants_row(row)).collect()
    }

    fn wants_row(&self, row: &NewRow) -> io::Result<bool> {
        let (Some(key), Some(theirs)) = (self.key_of(row), &row.index) else { return Ok(true) };
        let Some(ours) = self.get::<RowIndex>(INDEX, &key)? else {
            let mark = self.catalog.read().entry(&row.stream_id).map_or(0, |entry| entry.expired_before);
            return Ok(row.timestamp >= mark && !self.has_erased(row)?);
        };
        if let Some(payload) = self.large_payload(&key, ours.message_bytes as usize)?
            && self.is_lost(&payload)?
        {
            return Ok(true);
        }
        Ok(is_earlier(theirs.stored_at, ours.stored_at)
            || *theirs != RowIndex { stored_at: theirs.stored_at, unverified: theirs.unverified, ..ours })
    }

    /// A row that a dump has listed, with its message, as another replica would take it. `None` if it has been removed.
    pub fn complete(self: &Arc<Self>, row: NewRow) -> io::Result<Option<NewRow>> {
        let (Some(key), Some(index)) = (self.key_of(&row), &row.index) else { return Ok(None) };
        let digest = key::digest_of(&key::beside(&key, -i64::from(index.reading))).to_vec().into();
        Ok(self.message(&key)?.map(|message| NewRow { digest, message, ..row }))
    }

    /// `None` if the row has been removed. It may wait for the bucket, so it needs a blocking thread of a Tokio runtime.
    pub fn message(self: &Arc<Self>, key: &[u8]) -> io::Result<Option<Bytes>> {
        let key = key::parse(key)?;
        let lease = ClosableView::of(self.clone());
        let found = lease.read(|view| {
            let read = |index| view.message(&key, &index, &mut view.messages(&key, &key::after(&key), false));
            view.get(INDEX, &key)?.map(read).transpose()
        })?;
        match found {
            Some(Found::Cold(remote)) => {
                Ok(Handle::current().block_on(ColdReader::new(self.bucket.clone(), vec![remote]).next())?)
            }
            Some(Found::Bytes(message)) => Ok(Some(message)),
            None => Ok(None),
        }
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
        let number = self.stream_number(&row.stream_id).filter(|&number| self.may_have_tombstones(number));
        let (Some(number), Some(index)) = (number, &row.index) else { return Ok(false) };
        let partition = key::partition(number, row.partition);
        let position = Position { timestamp: row.timestamp, sequence: row.sequence };
        for tombstone in key::tombstones_for(partition, position, index) {
            if self.get(TOMBSTONES, &tombstone)? == Some(Tombstone::default()) {
                return Ok(true);
            }
        }
        Ok(false)
    }
}
