//! One RocksDB database of rows.
//!
//! | Column family | Key | Value |
//! |---|---|---|
//! | `index` | row key | `RowIndex` |
//! | `messages` | row key | the message, as received |
//! | `totals` | partition key | `PartitionTotals` |
//! | `tombstones` | tombstone key | `Tombstone` |
//! | `unmatched` | stream number, serial | the key of an unmatched tombstone |
//! | `unverified` | row key | `Unverified` |
//! | `nonces` | nonce digest | the attempt that spent it |
//! | `nonce_ages` | issue time, nonce digest | nothing |
//! | `erased` | row key, log index | nothing |
//! | `catalog` | stream id | `CatalogEntry` |
//! | `default` | `progress`; `blocked/` and a stream id or owner | `Progress`; nothing |
//!
//! `erased` lists the rows whose bytes may still be in a file, and each member clears it in its own time. Every other
//! family is the same on all members.
//!
//! It has no write-ahead log: the Raft log is that. The families are flushed together, so after a crash they all stand
//! at one log index, and Raft applies the rest again.

use std::{
    fs, io,
    path::{Path, PathBuf},
    sync::atomic::{AtomicBool, Ordering},
};

use parking_lot::RwLock;
use pombal_proto::{
    archive::Progress,
    memory::{Memory, Share},
};
use prost::Message;
use rocksdb::{
    BlockBasedIndexType, BlockBasedOptions, Cache, ColumnFamily, DB, DBCompressionType, Env, FlushOptions, Options,
    ReadOptions,
};

use super::{Catalog, key::PartitionKey, view::Views};
use crate::{
    error::{Alarm, damaged},
    raft::check_format,
};

pub const INDEX: &str = "index";
pub const MESSAGES: &str = "messages";
pub const TOTALS: &str = "totals";
pub const CATALOG: &str = "catalog";
pub const DEFAULT: &str = "default";
pub const TOMBSTONES: &str = "tombstones";
pub const UNMATCHED: &str = "unmatched";
pub const UNVERIFIED: &str = "unverified";
pub const NONCES: &str = "nonces";
pub const NONCE_AGES: &str = "nonce_ages";
pub const ERASED: &str = "erased";
pub const FAMILIES: [&str; 11] =
    [INDEX, MESSAGES, TOTALS, TOMBSTONES, UNMATCHED, UNVERIFIED, NONCES, NONCE_AGES, ERASED, CATALOG, DEFAULT];
pub const PROGRESS: &[u8] = b"progress";
pub const BLOCKED: &str = "blocked/";

type Pair = (Box<[u8]>, Box<[u8]>);

pub struct Database {
    pub db: DB,
    /// Mirrors the `catalog` family and the progress record, and is updated just after them.
    pub catalog: RwLock<Catalog>,
    /// The catalog has changed since the last flush.
    pub has_new_catalog: AtomicBool,
    pub(super) views: Views,
    pub(crate) alarm: Alarm,
    /// Declared after `db`, so that the files are closed before they are removed.
    files: Files,
}

struct Files {
    path: PathBuf,
    retired: AtomicBool,
}

impl Drop for Files {
    fn drop(&mut self) {
        if self.retired.load(Ordering::Relaxed) {
            // Whatever is left goes at the next start.
            let _ = fs::remove_dir_all(&self.path);
        }
    }
}

/// What the log and the rows have in common.
pub fn base_options(memory: Memory) -> io::Result<Options> {
    // The two share their threads. With one of each kind, the log would stall behind the rows' flushes and merges.
    let mut threads = Env::new().map_err(io::Error::other)?;
    threads.set_high_priority_background_threads(2);
    threads.set_background_threads(2);
    let mut options = Options::default();
    // A file that is synced only when it is complete holds up the log's syncs for as long as that takes.
    options.set_bytes_per_sync(1 << 20);
    options.create_if_missing(true);
    options.create_missing_column_families(true);
    options.set_write_buffer_size(memory.of(Share::Memtable));
    options.set_db_write_buffer_size(3 * memory.of(Share::Memtable));
    options.set_max_write_buffer_number(3);
    options.set_max_open_files(384);
    options.set_keep_log_file_num(2);
    options.set_max_log_file_size(4 << 20);
    Ok(options)
}

impl Database {
    pub(crate) fn open(path: &Path, memory: Memory, alarm: Alarm) -> io::Result<Database> {
        let mut options = base_options(memory)?;
        options.set_atomic_flush(true);
        options.set_compression_type(DBCompressionType::Lz4);
        let mut tables = BlockBasedOptions::default();
        tables.set_block_cache(&Cache::new_lru_cache(memory.of(Share::BlockCache)));
        // Otherwise indexes and filters stay in memory outside the cache, and grow with the history.
        tables.set_cache_index_and_filter_blocks(true);
        // In small pieces. A whole file's filter can outgrow its shard of the cache, and is then read for every new row.
        tables.set_index_type(BlockBasedIndexType::TwoLevelIndexSearch);
        tables.set_partition_filters(true);
        tables.set_block_size(16 << 10);
        let families = FAMILIES.map(|name| {
            if [INDEX, TOMBSTONES, NONCES].contains(&name) {
                // Every new row or nonce is looked up here first, and is nearly always absent.
                tables.set_bloom_filter(10.0, false);
            } else {
                tables.set_bloom_filter(0.0, false);
            }
            let mut options = options.clone();
            options.set_block_based_table_factory(&tables);
            if name == MESSAGES {
                // Each flush spans many partitions, so merging it rewrites the whole level below. Do that for many at once.
                options.set_level_zero_file_num_compaction_trigger(12);
                options.set_level_zero_slowdown_writes_trigger(36);
                options.set_level_zero_stop_writes_trigger(52);
            }
            (name, options)
        });
        let db = DB::open_cf_with_opts(&options, path, families).map_err(io::Error::other)?;

        // RocksDB would otherwise rewrite a new file as soon as a read ends, only to zero its sequence numbers.
        let delay = [("bottommost_file_compaction_delay", "86400")];
        db.set_options_cf(family(&db, MESSAGES), &delay).map_err(io::Error::other)?;
        let catalog = Catalog::load(&db)?;
        let files = Files { path: path.to_owned(), retired: AtomicBool::new(false) };
        let (catalog, has_new_catalog) = (RwLock::new(catalog), AtomicBool::new(false));
        Ok(Database { db, catalog, has_new_catalog, views: Views::default(), alarm, files })
    }

    pub fn family(&self, name: &str) -> &ColumnFamily {
        family(&self.db, name)
    }

    pub fn get<T: Message + Default>(&self, family: &str, key: &[u8]) -> io::Result<Option<T>> {
        decode(self.db.get_pinned_cf(self.family(family), key))
    }

    /// The keys from `start` up to but excluding `end`, with their values.
    pub fn walk(&self, family: &str, start: &[u8], end: &[u8]) -> impl Iterator<Item = io::Result<Pair>> + use<'_> {
        let mut options = ReadOptions::default();
        options.set_iterate_range(start..end);
        let pairs = self.db.iterator_cf_opt(self.family(family), options, rocksdb::IteratorMode::Start);
        pairs.map(|pair| pair.map_err(io::Error::other))
    }

    /// The stream's partitions that have ever held a row or a tombstone.
    pub fn partitions(&self, stream_number: u64) -> io::Result<Vec<PartitionKey>> {
        let totals = self.walk(TOTALS, &stream_number.to_be_bytes(), &(stream_number + 1).to_be_bytes());
        totals.map(|pair| pair?.0[..].try_into().map_err(damaged)).collect()
    }

    pub fn flush(&self) -> io::Result<()> {
        self.has_new_catalog.store(false, Ordering::Relaxed);
        let families = FAMILIES.map(|name| self.family(name));
        self.db.flush_cfs_opt(&families, &FlushOptions::default()).map_err(io::Error::other)
    }

    /// Breaks the scans under way, which would keep the files, and whatever has been erased since, for hours.
    pub fn retire(&self) {
        self.files.retired.store(true, Ordering::Relaxed);
        self.views.close_before(u64::MAX);
    }
}

pub(super) fn family<'a>(db: &'a DB, name: &str) -> &'a ColumnFamily {
    db.cf_handle(name).expect("opened with every column family")
}

pub fn decode<T: Message + Default>(found: Result<Option<impl AsRef<[u8]>>, rocksdb::Error>) -> io::Result<Option<T>> {
    found.map_err(io::Error::other)?.map(|value| T::decode(value.as_ref()).map_err(damaged)).transpose()
}

pub(super) fn read_progress(db: &DB) -> io::Result<Progress> {
    let progress: Progress = decode(db.get_pinned(PROGRESS))?.unwrap_or_default();
    check_format("the rows database", progress.active_format)?;
    Ok(progress)
}

#[cfg(test)]
mod tests {
    use rocksdb::{
        WriteBatch,
        perf::{PerfContext, PerfMetric, PerfStatsLevel, set_perf_stats},
    };

    use super::*;

    #[test]
    fn a_file_of_many_rows_has_its_filter_cached_and_not_read_for_every_new_row() {
        let dir = tempfile::tempdir().unwrap();
        let database = Database::open(dir.path(), Memory::MIN, Alarm::default()).unwrap();
        // Their filter is larger than a shard of the smallest cache.
        let mut batch = WriteBatch::default();
        (0..800_000u64).for_each(|number| batch.put_cf(database.family(INDEX), (2 * number).to_be_bytes(), []));
        database.db.write(batch).unwrap();
        database.flush().unwrap();

        set_perf_stats(PerfStatsLevel::EnableCount);
        let mut counters = PerfContext::default();
        counters.reset();
        for number in 0..100u64 {
            assert_eq!(database.get::<u64>(INDEX, &(2 * number + 1).to_be_bytes()).unwrap(), None);
        }
        let read = counters.metric(PerfMetric::BlockReadByte);
        assert!(read < 256 << 10, "{read} bytes were read");
    }
}
