//! What background jobs ask of the rows. Everything here blocks.

use std::io;

use pombal_proto::{StreamId, StreamPart};

use crate::{
    database::Database,
    families::{INDEX, NONCE_AGES, NONCES, TOMBSTONES},
    key::{self, PartitionKey, Position},
    rocks::{table_bytes, to_io},
};

impl Database {
    fn has_any(&self, family: &str, start: &[u8], end: &[u8]) -> io::Result<bool> {
        Ok(self.walk(family, start, end).next().transpose()?.is_some())
    }

    /// Whether the stream has any row or tombstone that is dated before `before`.
    pub fn has_older(&self, stream: &StreamId, before: u64) -> io::Result<bool> {
        let Some(number) = self.stream_number(stream.as_str()) else { return Ok(false) };
        for partition in self.partitions(number)? {
            let end = key::moment(partition, before);
            if self.has_any(INDEX, &partition, &end)? || self.has_any(TOMBSTONES, &partition, &end)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// For each partition, the timestamp of its newest row, or zero.
    pub fn newest_rows(&self, parts: &[StreamPart]) -> io::Result<Vec<u64>> {
        let mut cursor = self.db.raw_iterator_cf(self.family(INDEX));
        let mut newest = |partition: PartitionKey| {
            cursor.seek_for_prev(key::span(partition, Position::LAST, Position::LAST).1);
            cursor.status().map_err(to_io)?;
            cursor.key().filter(|key| key.starts_with(&partition)).map_or(Ok(0), key::timestamp_of)
        };
        let keys = parts.iter().map(|part| self.partition_key(part.stream.as_str(), part.partition));
        keys.map(|partition| partition.map_or(Ok(0), &mut newest)).collect()
    }

    /// Reads no disk, so only a no is sure.
    pub fn may_have_nonce(&self, digest: &[u8]) -> bool {
        self.db.key_may_exist_cf(self.family(NONCES), digest)
    }

    pub fn has_nonce(&self, digest: &[u8]) -> io::Result<bool> {
        Ok(self.get::<u64>(NONCES, digest)?.is_some())
    }

    pub fn has_nonces(&self, issued_before: u64) -> io::Result<bool> {
        self.has_any(NONCE_AGES, &[], &issued_before.to_be_bytes())
    }

    /// About what a snapshot would have to move.
    pub fn stored_bytes(&self) -> io::Result<u64> {
        let large = self.catalog.read().payload_totals();
        Ok(self.table_bytes()? + large.bytes.saturating_sub(large.cold_bytes))
    }

    pub(crate) fn table_bytes(&self) -> io::Result<u64> {
        Ok(self.messages().disk_bytes()? + table_bytes(&self.db, self.family(INDEX))?)
    }
}
