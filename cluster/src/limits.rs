//! Every fixed bound of the crate; the others are shares of the memory setting.
//! openraft counts entries, not bytes, so the byte bounds are ours to keep.

use std::time::Duration;

use pombal_proto::{
    limits::{MESSAGE_BYTES_MAX, STREAM_ID_BYTES_MAX},
    memory::{Memory, Share},
};

/// A batch of rows is closed once it has this many bytes, so it overshoots by at most one row.
pub const PROPOSAL_BYTES: usize = 1 << 20;
/// A row's index repeats the publisher, which can be an ML-DSA key, and the chain id.
pub const ROW_BYTES_MAX: usize = MESSAGE_BYTES_MAX + (16 << 10);
pub const COMMAND_BYTES_MAX: usize = PROPOSAL_BYTES + ROW_BYTES_MAX + 1024;
pub const CATALOG_UPDATE_STREAMS_MAX: usize = 500;

/// What a waiting row costs beyond its own bytes.
pub const PENDING_ROW_OVERHEAD_BYTES: usize = 512;

/// A row that is not committed by then goes to the spool.
pub const COMMIT_PATIENCE: Duration = Duration::from_secs(2);
/// How long a member that has just started lets the others' spools go first.
pub const DRAIN_PRECEDENCE: Duration = Duration::from_secs(5);
/// A batch for the spool, and a spool file, is closed once it has this many bytes. A file is read back whole.
pub const SPOOL_FILE_BYTES: usize = 4 << 20;

/// A batch of log entries is closed once it has this many bytes, so it overshoots by at most one command.
pub const ENTRIES_BYTES: usize = 2 << 20;
/// The newest entries, kept in memory.
pub const LOG_TAIL_BYTES: usize = 4 << 20;
/// Replication messages that one follower has yet to answer.
pub const PIPELINE_MESSAGES_MAX: usize = 64;
pub const PEER_MESSAGE_BYTES_MAX: usize = 8 << 20;
pub const SNAPSHOT_CHUNK_BYTES: usize = 1 << 20;

/// A page of a scan ends after this many bytes or this many rows examined.
pub const PAGE_BYTES: usize = 256 << 10;
/// The first page of a range is shorter, since it is read before a download can be told to give way.
pub const FIRST_PAGE_BYTES: usize = 128 << 10;
/// The first page of the newest rows is longer, so that it is nearly always the whole answer.
pub const NEWEST_PAGE_BYTES: usize = 768 << 10;
pub const PAGE_ROWS_MAX: usize = 2048;
pub const BARRIER_WAITERS_MAX: usize = 65_536;

/// Part of the format: replicas that stopped at different points would diverge.
pub const REMOVALS_PER_COMMAND_MAX: usize = 20_000;
/// For each stream. This one travels in the command, so it can be changed.
pub const UNMATCHED_TOMBSTONES_MAX: u32 = 10_000;
/// Less expired data than this in a partition is left to RocksDB's own compactions.
pub const RECLAIM_BYTES_MIN: u64 = 1 << 20;

pub const HEARTBEAT: Duration = Duration::from_millis(250);
/// A follower stands after the leader's lease, which is the maximum, and then its own time-out: in 1.5 to 1.8 s.
pub const ELECTION_TIMEOUT_MIN: Duration = Duration::from_millis(600);
pub const ELECTION_TIMEOUT_MAX: Duration = Duration::from_millis(900);
pub const CONTROL_CALL_TIMEOUT: Duration = Duration::from_secs(1);
pub const BULK_CALL_TIMEOUT: Duration = Duration::from_secs(20);
pub const RETRY_PAUSE: Duration = Duration::from_millis(50);

// A command that cannot cross the wire would block the log for good.
const _: () = assert!(ENTRIES_BYTES + COMMAND_BYTES_MAX < PEER_MESSAGE_BYTES_MAX);
const _: () = assert!(CATALOG_UPDATE_STREAMS_MAX * (2 * STREAM_ID_BYTES_MAX + 128) < COMMAND_BYTES_MAX);
const _: () = assert!(COMMAND_BYTES_MAX < Memory::MIN.of(Share::Uncommitted));
const _: () = assert!(ROW_BYTES_MAX * 2 < Memory::MIN.of(Share::Pending));
