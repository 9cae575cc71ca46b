//! What background jobs ask of the rows, and the return of disk space. Everything here blocks.

use std::{io, sync::atomic::Ordering};

use rocksdb::{BottommostLevelCompaction, CompactOptions, DB, Range, WriteBatch};

use super::{
    database::{Database, INDEX, MESSAGES, NONCE_AGES, NONCES, TOMBSTONES},
    key::{self, PartitionKey, Position},
};
use crate::limits::RECLAIM_BYTES_MIN;

/// Rewrites the files that hold keys from `start` to `end`, leaving out what has been deleted.
pub fn compact(db: &DB, family: &rocksdb::ColumnFamily, start: &[u8], end: &[u8]) -> io::Result<()> {
    let mut options = CompactOptions::default();
    options.set_bottommost_level_compaction(BottommostLevelCompaction::ForceOptimized);
    options.set_exclusive_manual_compaction(false);
    db.compact_range_cf_opt(family, Some(start), Some(end), &options);
    // The call reports nothing. But after a failed compaction RocksDB refuses every write, and says why.
    db.write_without_wal(WriteBatch::default()).map_err(io::Error::other)
}

pub fn table_bytes(db: &DB, family: &rocksdb::ColumnFamily) -> io::Result<u64> {
    Ok(db.property_int_value_cf(family, "rocksdb.live-sst-files-size").map_err(io::Error::other)?.unwrap_or(0))
}

impl Database {
    fn has_any(&self, family: &str, start: &[u8], end: &[u8]) -> io::Result<bool> {
        Ok(self.walk(family, start, end).next().transpose()?.is_some())
    }

    pub fn has_older(&self, stream_number: u64, before: u64) -> io::Result<bool> {
        for partition in self.partitions(stream_number)? {
            let end = key::moment(partition, before);
            if self.has_any(INDEX, &partition, &end)? || self.has_any(TOMBSTONES, &partition, &end)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    pub fn newest_rows(&self, partitions: &[Option<PartitionKey>]) -> io::Result<Vec<u64>> {
        let mut cursor = self.db.raw_iterator_cf(self.family(INDEX));
        let mut newest = |partition: PartitionKey| {
            cursor.seek_for_prev(key::span(partition, Position::LAST, Position::LAST).1);
            cursor.status().map_err(io::Error::other)?;
            cursor.key().filter(|key| key.starts_with(&partition)).map_or(Ok(0), key::timestamp_of)
        };
        partitions.iter().map(|partition| partition.map_or(Ok(0), &mut newest)).collect()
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

    /// Compacts wherever expired rows still take up space. RocksDB alone would wait for further writes.
    pub fn reclaim(&self) -> io::Result<()> {
        // So that a member that is killed still knows, before there is a quorum again, which streams to listen to.
        if self.has_new_catalog.load(Ordering::Relaxed) {
            self.flush()?;
        }
        let marks: Vec<_> = self.catalog.read().streams.values().map(|it| (it.number, it.expired_before)).collect();
        let mut is_flushed = false;
        for (number, before) in marks.into_iter().filter(|&(_, before)| before > 0) {
            for partition in self.partitions(number)? {
                let end = key::moment(partition, before);
                for family in [MESSAGES, INDEX].map(|name| self.family(name)) {
                    let sizes = self.db.get_approximate_sizes_cf(family, &[Range::new(&partition, &end)]);
                    if sizes.iter().sum::<u64>() >= RECLAIM_BYTES_MIN {
                        if !std::mem::replace(&mut is_flushed, true) {
                            self.flush()?;
                        }
                        compact(&self.db, family, &partition, &end)?;
                    }
                }
            }
        }
        Ok(())
    }

    /// About what a snapshot would have to move.
    pub fn stored_bytes(&self) -> io::Result<u64> {
        Ok(table_bytes(&self.db, self.family(MESSAGES))? + table_bytes(&self.db, self.family(INDEX))?)
    }
}
