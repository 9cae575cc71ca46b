//! The messages that lie in the database itself, by row key. Everything here blocks.
//!
//! Those are the small ones, and the large ones that were stored in format 1, which stay here until they expire.

use std::io;

use bytes::Bytes;
use rocksdb::{ColumnFamily, DB, DBRawIterator, Options, ReadOptions, Snapshot, WriteBatch};

use crate::{
    error::damaged,
    key::RowKey,
    rocks::{self, to_io},
};

/// For the list of all families, which opening, flushing and checking go through.
pub const FAMILY: &str = "messages";

#[derive(Clone, Copy)]
pub struct InlineMessages<'a>(&'a DB);

/// Reads the messages of rows in ascending order, as of one snapshot.
pub struct MessageCursor<'a>(DBRawIterator<'a>);

/// Each flush spans many partitions, so merging it rewrites the whole level below. That is done for `flushes` at once.
pub fn adjust_options(options: &mut Options, flushes: i32) {
    options.set_level_zero_file_num_compaction_trigger(flushes);
    options.set_level_zero_slowdown_writes_trigger(3 * flushes);
    options.set_level_zero_stop_writes_trigger(4 * flushes + 4);
}

impl<'a> InlineMessages<'a> {
    pub fn of(db: &'a DB) -> InlineMessages<'a> {
        InlineMessages(db)
    }

    fn family(self) -> &'a ColumnFamily {
        rocks::family(self.0, FAMILY)
    }

    /// For the options that can be set only on an open database.
    pub fn finish_opening(self) -> io::Result<()> {
        // RocksDB would otherwise rewrite a new file as soon as a read ends, only to zero its sequence numbers.
        self.0.set_options_cf(self.family(), &[("bottommost_file_compaction_delay", "86400")]).map_err(to_io)
    }

    /// Like the two removals, this takes effect with `batch`, and so together with the change to the index.
    pub fn put(self, batch: &mut WriteBatch, key: &RowKey, message: &[u8]) {
        batch.put_cf(self.family(), key, message);
    }

    pub fn remove(self, batch: &mut WriteBatch, key: &RowKey) {
        batch.delete_cf(self.family(), key);
    }

    /// From `start` up to but excluding `end`.
    pub fn remove_range(self, batch: &mut WriteBatch, start: &[u8], end: &[u8]) {
        batch.delete_range_cf(self.family(), start, end);
    }

    /// `None` if the row has been removed.
    pub fn get(self, key: &RowKey) -> io::Result<Option<Bytes>> {
        Ok(self.0.get_cf(self.family(), key).map_err(to_io)?.map(Bytes::from))
    }

    /// Whether the row has exactly these bytes. It leaves the cache alone.
    pub fn equals(self, key: &RowKey, message: &[u8]) -> io::Result<bool> {
        let mut options = ReadOptions::default();
        options.fill_cache(false);
        let stored = self.0.get_pinned_cf_opt(self.family(), key, &options).map_err(to_io)?;
        Ok(stored.is_some_and(|stored| *stored == *message))
    }

    /// For keys from `start` up to but excluding `end`.
    pub fn cursor(self, snapshot: &'a Snapshot<'a>, start: &[u8], end: &[u8], fill_cache: bool) -> MessageCursor<'a> {
        let mut options = ReadOptions::default();
        options.set_iterate_range(start..end);
        options.fill_cache(fill_cache);
        MessageCursor(snapshot.raw_iterator_cf_opt(self.family(), options))
    }

    /// Leaves the removed messages between the two keys in no file.
    pub fn compact(self, start: &[u8], end: &[u8]) -> io::Result<()> {
        rocks::compact(self.0, self.family(), start, end)
    }

    /// About how much disk the messages between the two keys take, removed ones included.
    pub fn disk_bytes_between(self, start: &[u8], end: &[u8]) -> u64 {
        rocks::bytes_between(self.0, self.family(), start, end)
    }

    pub fn disk_bytes(self) -> io::Result<u64> {
        rocks::table_bytes(self.0, self.family())
    }
}

impl MessageCursor<'_> {
    /// The message of a row that is in the snapshot's index.
    pub fn read(&mut self, key: &RowKey) -> io::Result<Bytes> {
        let cursor = &mut self.0;
        // Rows are mostly neighbours, and a step is much cheaper than a seek.
        if cursor.valid() {
            cursor.next();
        }
        cursor.status().map_err(to_io)?;
        if cursor.key() != Some(key) {
            cursor.seek(key);
            cursor.status().map_err(to_io)?;
        }
        match cursor.item() {
            Some((found, message)) if found == key => Ok(Bytes::copy_from_slice(message)),
            _ => Err(damaged("a row is in the index, but its message is missing")),
        }
    }
}
