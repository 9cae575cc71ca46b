//! How we use RocksDB, for the rows and for the Raft log alike. Everything here blocks.

use std::io;

use pombal_proto::memory::{Memory, Share};
use prost::Message;
use rocksdb::{
    BottommostLevelCompaction, ColumnFamily, CompactOptions, DB, Env, ErrorKind, Options, Range, WriteBatch,
};

use crate::error::damaged;

/// Gives RocksDB's error a type that [`crate::DiskFault::of`] knows.
pub fn to_io(error: rocksdb::Error) -> io::Error {
    match error.kind() {
        ErrorKind::Corruption => damaged(error.as_ref().trim_start_matches("Corruption: ")),
        // RocksDB's C interface passes on the name of this sub-code, and nothing else of it.
        ErrorKind::IOError if error.as_ref().contains("No space left on device") => {
            io::Error::new(io::ErrorKind::StorageFull, error)
        }
        _ => io::Error::other(error),
    }
}

pub fn base_options(memory: Memory) -> io::Result<Options> {
    // The log and the rows share their threads. With one of each kind, the log would stall behind the rows' flushes and merges.
    // This is the process's default environment, so the options need not name it.
    let mut threads = Env::new().map_err(to_io)?;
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

pub fn family<'a>(db: &'a DB, name: &str) -> &'a ColumnFamily {
    db.cf_handle(name).expect("opened with every column family")
}

pub fn decode<T: Message + Default>(found: Result<Option<impl AsRef<[u8]>>, rocksdb::Error>) -> io::Result<Option<T>> {
    found.map_err(to_io)?.map(|value| T::decode(value.as_ref()).map_err(damaged)).transpose()
}

/// Rewrites the files that hold keys from `start` to `end`, leaving out what has been deleted.
pub fn compact(db: &DB, family: &ColumnFamily, start: &[u8], end: &[u8]) -> io::Result<()> {
    let mut options = CompactOptions::default();
    options.set_bottommost_level_compaction(BottommostLevelCompaction::ForceOptimized);
    options.set_exclusive_manual_compaction(false);
    let failures = || db.property_int_value("rocksdb.background-errors").map_err(to_io);
    let failures_before = failures()?;
    db.compact_range_cf_opt(family, Some(start), Some(end), &options);
    // The call reports nothing. After most failures RocksDB refuses every write, and says why.
    db.write_without_wal(WriteBatch::default()).map_err(to_io)?;
    // But after a lack of space it lets writes go on, and only counts the failure.
    match failures()? == failures_before {
        true => Ok(()),
        false => Err(io::Error::other("a compaction failed, most likely for lack of disk space")),
    }
}

pub fn table_bytes(db: &DB, family: &ColumnFamily) -> io::Result<u64> {
    Ok(db.property_int_value_cf(family, "rocksdb.live-sst-files-size").map_err(to_io)?.unwrap_or(0))
}

/// An estimate, which counts deleted keys too.
pub fn bytes_between(db: &DB, family: &ColumnFamily, start: &[u8], end: &[u8]) -> u64 {
    db.get_approximate_sizes_cf(family, &[Range::new(start, end)]).iter().sum()
}
