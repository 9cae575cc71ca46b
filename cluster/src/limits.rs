//! The bounds that several modules share.
//! openraft counts entries, not bytes, so the byte bounds are ours to keep.

use std::time::Duration;

use backon::ConstantBuilder;
use pombal_proto::{
    limits::{MESSAGE_BYTES_MAX, STREAM_ID_BYTES_MAX},
    memory::{Memory, Share},
};

/// A batch of rows is closed once it has this many bytes, so it overshoots by at most one row.
pub const PROPOSAL_BYTES: usize = 1 << 20;
/// A row's index repeats the publisher, which can be an ML-DSA key, and the chain id.
pub const ROW_BYTES_MAX: usize = MESSAGE_BYTES_MAX + (16 << 10);
pub const COMMAND_BYTES_MAX: usize = PROPOSAL_BYTES + ROW_BYTES_MAX + (8 << 10);
/// For nonces that wait to be committed, and again for the notes of backfill.
pub const PENDING_NOTES_BYTES: usize = 2 << 20;
pub const CATALOG_UPDATE_STREAMS_MAX: usize = 500;

/// A row that is not committed by then goes to the spool.
pub const COMMIT_TIMEOUT: Duration = Duration::from_secs(2);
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

pub const BARRIER_WAITERS_MAX: usize = 65_536;

/// For each stream. This one travels in the command, so it can be changed.
pub const UNMATCHED_TOMBSTONES_MAX: u32 = 10_000;

pub const HEARTBEAT: Duration = Duration::from_millis(250);
/// A follower stands after the leader's lease, which is the maximum, and then its own time-out: in 1.5 to 1.8 s.
pub const ELECTION_TIMEOUT_MIN: Duration = Duration::from_millis(600);
pub const ELECTION_TIMEOUT_MAX: Duration = Duration::from_millis(900);
pub const CONTROL_CALL_TIMEOUT: Duration = Duration::from_secs(1);
pub const BULK_CALL_TIMEOUT: Duration = Duration::from_secs(20);
pub const RETRY_PAUSE: Duration = Duration::from_millis(50);
/// For what is worth trying for as long as its caller waits.
pub const RETRY_UNTIL_GIVEN_UP: ConstantBuilder = ConstantBuilder::new().with_delay(RETRY_PAUSE).without_max_times();

// A command that cannot cross the wire would block the log for good.
const _: () = assert!(ENTRIES_BYTES + COMMAND_BYTES_MAX < PEER_MESSAGE_BYTES_MAX);
const _: () = assert!(CATALOG_UPDATE_STREAMS_MAX * (2 * STREAM_ID_BYTES_MAX + 128) < COMMAND_BYTES_MAX);
const _: () = assert!(COMMAND_BYTES_MAX < Memory::MIN.of(Share::Uncommitted));
const _: () = assert!(ROW_BYTES_MAX * 2 < Memory::MIN.of(Share::Pending));
