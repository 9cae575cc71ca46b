//! One RocksDB database of rows. [`crate::families`] has its layout. Everything here blocks.
//!
//! It has no write-ahead log: the caller's log is that. The families are flushed together, so after a crash they all
//! stand at one log index, and the caller applies the rest again.

use std::{
    collections::HashMap,
    fs, io,
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
};

use parking_lot::{Mutex, RwLock};
use pombal_proto::{
    archive::RowIndex,
    memory::{Memory, Share},
};
use prost::Message;
use rocksdb::{
    BlockBasedIndexType, BlockBasedOptions, Cache, ColumnFamily, DB, DBCompressionType, FlushOptions, ReadOptions,
};

use crate::{
    bucket::Bucket,
    catalog::Catalog,
    error::{FaultReporter, damaged},
    families::{FAMILIES, INDEX, NONCES, TOMBSTONES, TOTALS},
    headroom::Headroom,
    key::{self, PartitionKey, RowKey},
    messages::{self, InlineMessages},
    open_views::OpenViews,
    rocks::{base_options, decode, family, to_io},
    segments::Segments,
};

pub(crate) type Pair = (Box<[u8]>, Box<[u8]>);

pub struct Database {
    pub(crate) db: DB,
    /// Mirrors the `catalog` family and the progress record, and is updated just after them.
    pub(crate) catalog: RwLock<Catalog>,
    /// The catalog has changed since the last flush.
    pub(crate) has_new_catalog: AtomicBool,
    pub(crate) views: OpenViews,
    pub(crate) faults: FaultReporter,
    pub(crate) headroom: Headroom,
    /// `None` for a copy that is opened only to read its index.
    segments: Option<Arc<Segments>>,
    pub(crate) bucket: Option<Arc<Bucket>>,
    /// The log index at which it was opened, and one up to which it has been flushed.
    pub(crate) opened_at: u64,
    flushed_at: AtomicU64,
    /// By stream number, the expiry mark below which no space is left to give back.
    pub(crate) reclaimed: Mutex<HashMap<u64, u64>>,
    /// No note of an erased row has a lower log index.
    pub(crate) scrubbed_below: AtomicU64,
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

impl Database {
    pub(crate) fn open(path: &Path, memory: Memory, headroom: Headroom, faults: FaultReporter) -> io::Result<Database> {
        let mut options = base_options(memory)?;
        headroom.limit_compactions(&mut options, memory);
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
            if [INDEX, NONCES].contains(&name) {
                // The same for the keys that are still in memory. The filter is this share of their memtable.
                options.set_memtable_whole_key_filtering(true);
                options.set_memtable_prefix_bloom_ratio(0.01);
            }
            if name == messages::FAMILY {
                messages::adjust_options(&mut options, headroom.flushes_per_merge(memory));
            }
            (name, options)
        });
        let db = DB::open_cf_with_opts(&options, path, families).map_err(to_io)?;
        InlineMessages::of(&db).finish_opening()?;
        Database::with(db, path, headroom, faults)
    }

    /// Changes nothing in the folder, and takes no lock on it.
    pub fn open_to_read(path: &Path) -> io::Result<Database> {
        let db = DB::open_cf_for_read_only(&base_options(Memory::MIN)?, path, FAMILIES, false).map_err(to_io)?;
        Database::with(db, path, Headroom::default(), FaultReporter::default())
    }

    fn with(db: DB, path: &Path, headroom: Headroom, faults: FaultReporter) -> io::Result<Database> {
        let catalog = Catalog::load(&db)?;
        Ok(Database {
            segments: None,
            bucket: None,
            opened_at: catalog.log_index(),
            flushed_at: AtomicU64::new(0),
            reclaimed: Mutex::default(),
            scrubbed_below: AtomicU64::new(0),
            catalog: RwLock::new(catalog),
            db,
            has_new_catalog: AtomicBool::new(false),
            views: OpenViews::default(),
            faults,
            headroom,
            files: Files { path: path.to_owned(), retired: AtomicBool::new(false) },
        })
    }

    pub(crate) fn with_payloads(self, segments: Arc<Segments>, bucket: Option<Arc<Bucket>>) -> Database {
        Database { segments: Some(segments), bucket, ..self }
    }

    pub(crate) fn segments(&self) -> io::Result<&Arc<Segments>> {
        self.segments.as_ref().ok_or_else(|| io::Error::other("this copy of the rows has no large messages"))
    }

    pub fn log_index(&self) -> u64 {
        self.catalog.read().log_index()
    }

    pub(crate) fn messages(&self) -> InlineMessages<'_> {
        InlineMessages::of(&self.db)
    }

    pub(crate) fn family(&self, name: &str) -> &ColumnFamily {
        family(&self.db, name)
    }

    pub(crate) fn get<T: Message + Default>(&self, family: &str, key: &[u8]) -> io::Result<Option<T>> {
        decode(self.db.get_pinned_cf(self.family(family), key))
    }

    /// The keys from `start` up to but excluding `end`, with their values.
    pub(crate) fn walk(
        &self,
        family: &str,
        start: &[u8],
        end: &[u8],
    ) -> impl Iterator<Item = io::Result<Pair>> + use<'_> {
        let mut options = ReadOptions::default();
        options.set_iterate_range(start..end);
        let pairs = self.db.iterator_cf_opt(self.family(family), options, rocksdb::IteratorMode::Start);
        pairs.map(|pair| pair.map_err(to_io))
    }

    /// The key of the first row that `counts`, from `first` up to and including `last`.
    pub(crate) fn first_row(
        &self,
        first: &RowKey,
        last: &RowKey,
        counts: impl Fn(&RowIndex) -> bool,
    ) -> io::Result<Option<RowKey>> {
        for item in self.walk(INDEX, first, &key::after(last)) {
            let (key, value) = item?;
            if counts(&RowIndex::decode(&*value).map_err(damaged)?) {
                return key::parse(&key).map(Some);
            }
        }
        Ok(None)
    }

    pub(crate) fn stream_number(&self, stream: &str) -> Option<u64> {
        Some(self.catalog.read().entry(stream)?.number)
    }

    /// Only a no is sure.
    pub(crate) fn may_have_tombstones(&self, stream_number: u64) -> bool {
        self.catalog.read().with_tombstones.contains(&stream_number)
    }

    pub(crate) fn partition_key(&self, stream: &str, partition: u32) -> Option<PartitionKey> {
        Some(key::partition(self.stream_number(stream)?, partition))
    }

    /// The stream's partitions that have ever held a row or a tombstone.
    pub(crate) fn partitions(&self, stream_number: u64) -> io::Result<Vec<PartitionKey>> {
        let totals = self.walk(TOTALS, &stream_number.to_be_bytes(), &(stream_number + 1).to_be_bytes());
        totals.map(|pair| pair?.0[..].try_into().map_err(damaged)).collect()
    }

    pub fn flush(&self) -> io::Result<()> {
        self.has_new_catalog.store(false, Ordering::Relaxed);
        let index = self.log_index();
        let families = FAMILIES.map(|name| self.family(name));
        self.db.flush_cfs_opt(&families, &FlushOptions::default()).map_err(to_io)?;
        self.flushed_at.fetch_max(index, Ordering::Relaxed);
        Ok(())
    }

    /// So that a member that is killed still knows, before there is a quorum again, which streams to listen to.
    pub fn flush_new_catalog(&self) -> io::Result<()> {
        if self.has_new_catalog.load(Ordering::Relaxed) { self.flush() } else { Ok(()) }
    }

    pub(crate) fn flush_up_to(&self, index: u64) -> io::Result<()> {
        if self.flushed_at.load(Ordering::Relaxed) < index { self.flush() } else { Ok(()) }
    }

    pub(crate) fn is_retired(&self) -> bool {
        self.files.retired.load(Ordering::Relaxed)
    }

    /// Breaks the scans under way, which would keep the files, and whatever has been erased since, for hours.
    pub(crate) fn retire(&self) {
        self.files.retired.store(true, Ordering::Relaxed);
        self.views.close_before(u64::MAX);
    }
}

#[cfg(test)]
mod tests {
    use rocksdb::{
        WriteBatch,
        perf::{PerfContext, PerfMetric, PerfStatsLevel, set_perf_stats},
    };

    use super::*;

    #[test]
    fn no_read_begins_on_rows_that_a_snapshot_has_replaced() {
        let dir = tempfile::tempdir().unwrap();
        let database = Database::open(dir.path(), Memory::MIN, Headroom::default(), FaultReporter::default()).unwrap();
        let database = Arc::new(database);
        let read = || crate::view::ClosableView::of(database.clone()).read(|_| Ok(()));
        read().unwrap();
        database.retire();
        assert!(crate::DiskFault::of(&read().unwrap_err()).is_none());
    }

    #[test]
    fn a_file_of_many_rows_has_its_filter_cached_and_not_read_for_every_new_row() {
        let dir = tempfile::tempdir().unwrap();
        let database = Database::open(dir.path(), Memory::MIN, Headroom::default(), FaultReporter::default()).unwrap();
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
