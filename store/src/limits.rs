//! The bounds that several modules share, or that are part of the format.

/// What a row costs in memory beyond its own bytes.
pub const ROW_OVERHEAD_BYTES: usize = 512;

/// A page of a scan ends after this many bytes or this many rows examined.
pub const PAGE_BYTES: usize = 256 << 10;
/// The first page of a range is shorter, since it is read before a download can be told to give way.
pub const FIRST_PAGE_BYTES: usize = 128 << 10;
/// The first page of the newest rows is longer, so that it is nearly always the whole answer.
pub const NEWEST_PAGE_BYTES: usize = 768 << 10;
pub const PAGE_ROWS_MAX: usize = 2048;
/// In one page of a dump.
pub const PAGE_STREAMS_MAX: usize = 500;

/// Part of the format: replicas that stopped at different points would diverge.
pub const REMOVALS_PER_COMMAND_MAX: usize = 20_000;
/// Part of the format too. One purge or erasure looks at this many rows, and at one for each target after that.
pub const ROWS_EXAMINED_PER_COMMAND_MAX: usize = 2048;
/// How many readings of one signature are kept. Part of the format.
pub const READINGS_MAX: usize = 4;
/// From this size on, a message's bytes lie outside the database. Part of format 2.
pub const LARGE_BYTES: usize = 32 << 10;
/// Less expired data than this in a partition is left to RocksDB's own compactions.
pub const RECLAIM_BYTES_MIN: u64 = 1 << 20;
