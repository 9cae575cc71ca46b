//! The free disk space that the store may count on, and the sizes that follow from it.
//!
//! A compaction writes its new files before it frees the old ones. Left alone, RocksDB merges over a gigabyte at a time,
//! which would fill a small disk just when erasure and expiry are meant to make room. So files and compactions are sized
//! to fit.

use pombal_proto::memory::{Memory, Share};
use rocksdb::Options;

/// With less, files would be too many to keep open. With more, larger files would gain nothing.
const BYTES_MIN: u64 = 16 << 20;
const BYTES_MAX: u64 = 1 << 30;

#[derive(Clone, Copy, Debug)]
pub struct Headroom(u64);

impl Default for Headroom {
    fn default() -> Headroom {
        Headroom(BYTES_MAX)
    }
}

impl Headroom {
    pub fn new(bytes: u64) -> Headroom {
        Headroom(bytes.max(BYTES_MIN))
    }

    pub(crate) fn bytes(self) -> u64 {
        self.0
    }

    /// What one compaction takes from one level. A merge of new files takes from two, and two compactions run at once.
    pub(crate) fn step_bytes(self) -> u64 {
        self.0.min(BYTES_MAX) / 4
    }

    /// Of a table file, and of a segment.
    pub(crate) fn file_bytes(self) -> u64 {
        self.step_bytes() / 4
    }

    fn flush_bytes(self, memory: Memory) -> u64 {
        self.file_bytes().min(memory.of(Share::Memtable) as u64)
    }

    /// How many flushes of payloads may pile up before they are merged.
    pub(crate) fn flushes_per_merge(self, memory: Memory) -> i32 {
        (self.step_bytes() / self.flush_bytes(memory)).min(12) as i32
    }

    pub(crate) fn limit_compactions(self, options: &mut Options, memory: Memory) {
        options.set_write_buffer_size(self.flush_bytes(memory) as usize);
        options.set_target_file_size_base(self.file_bytes());
        options.set_max_bytes_for_level_base(self.step_bytes());
        options.set_max_compaction_bytes(self.step_bytes());
    }
}

#[test]
fn a_large_reserve_counts_in_full_but_makes_no_larger_files() {
    let large = Headroom::new(10 * BYTES_MAX);
    assert_eq!((large.bytes(), large.file_bytes()), (10 * BYTES_MAX, Headroom::default().file_bytes()));
}
