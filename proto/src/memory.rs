//! How one memory setting is shared out. Every large cache and queue of a member takes its bound from here.

use crate::limits::FRAME_BYTES_MAX;

/// The memory that one member may use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Memory(usize);

#[derive(Clone, Copy, Debug)]
pub enum Share {
    /// Messages that the overlay has received and ingest has not taken.
    Inbox,
    /// What each overlay socket costs while it carries only small frames.
    Sockets,
    /// The buffers of overlay sockets that carry large frames, unfinished ones included.
    Frames,
    /// Clients' connections and their requests, unfinished ones included.
    Requests,
    /// Frames that wait for overlay sockets.
    Outboxes,
    /// Messages kept for neighbours that link later.
    Replay,
    /// Entries of the network's hash table.
    HeldEntries,
    /// Messages that are being checked.
    Ingest,
    /// Messages that wait for the chain's answer about their publisher.
    Waiting,
    /// Rows that wait to be committed.
    Pending,
    /// Commands that the leader has accepted and not yet applied.
    Uncommitted,
    /// What is on its way to one other member. There may be four.
    Window,
    /// One RocksDB memtable. The log and the rows have about six between them.
    Memtable,
    BlockCache,
    /// Whole answers to `last`, kept for the next reader.
    LastCache,
    /// Pages of responses that have been read and not yet sent.
    Unsent,
    /// Objects on their way to the bucket.
    Uploads,
    /// The buffers of answers from the bucket that are asked for ahead of their reader.
    ColdReads,
    /// History that has been fetched from other providers, and not yet committed.
    Backfill,
}

impl Share {
    /// With four windows and six memtables they come to 63. The rest is for code, stacks and tables.
    const fn sixty_fourths(self) -> usize {
        match self {
            Share::Window | Share::Memtable | Share::Uploads | Share::ColdReads => 1,
            Share::Inbox | Share::Replay | Share::Ingest | Share::Waiting | Share::Pending | Share::Uncommitted => 2,
            Share::HeldEntries | Share::Backfill => 2,
            Share::LastCache => 3,
            Share::Frames | Share::Requests | Share::Outboxes => 4,
            Share::BlockCache | Share::Sockets => 6,
            Share::Unsent => 8,
        }
    }
}

impl Memory {
    pub const MIN: Memory = Memory(256 << 20);
    pub const DEFAULT: Memory = Memory(1 << 30);

    /// `None` below [`Memory::MIN`].
    pub fn new(bytes: u64) -> Option<Memory> {
        Some(Memory(bytes.try_into().unwrap_or(usize::MAX))).filter(|memory| memory.0 >= Memory::MIN.0)
    }

    pub const fn bytes(self) -> usize {
        self.0
    }

    pub const fn of(self, share: Share) -> usize {
        // Only the cache is of any use when it is larger than this, and semaphores count in 32 bits.
        let useful = if matches!(share, Share::BlockCache) || self.0 < 1 << 31 { self.0 } else { 1 << 31 };
        useful / 64 * share.sixty_fourths()
    }
}

/// Shares a budget among any number of users: one that has `own` bytes may take `wanted` more only if that leaves at
/// least as much as it had. So a lone user gets half, the next a quarter, and there is always room for a newcomer.
pub fn is_within_fair_share(own: u64, wanted: u64, free: u64) -> bool {
    free.checked_sub(wanted).is_some_and(|left| left >= own)
}

impl Default for Memory {
    fn default() -> Memory {
        Memory::DEFAULT
    }
}

const _: () = assert!(Memory::MIN.of(Share::Waiting) >= 4 * FRAME_BYTES_MAX);
const _: () = assert!(Memory::MIN.of(Share::Frames) >= 12 * FRAME_BYTES_MAX);
