//! Which of the segments' newest bytes are worth their place in the page cache.
//!
//! A file is often read just after its upload, by its recipients and for the bucket. But a long upload would push everything
//! else out of the cache, and have the kernel find and clear fresh pages for all of it. So only the newest bytes stay.

use std::collections::VecDeque;

/// A segment's number and an offset in it. Later writes have higher ones.
pub type Mark = (u64, u64);

const CACHED_BYTES_MAX: u64 = 32 << 20;

#[derive(Default)]
pub struct RecentWrites {
    /// Where each sync ended, and how many bytes it added. Each adds at least a payload, which bounds their number.
    syncs: VecDeque<(Mark, u64)>,
    bytes: u64,
}

impl RecentWrites {
    /// Notes a sync. Returns the segments that have bytes which are recent no longer, each with the offset up to which.
    pub fn add(&mut self, end: Mark, bytes: u64) -> Vec<Mark> {
        self.syncs.push_back((end, bytes));
        self.bytes += bytes;
        let mut old: Vec<Mark> = Vec::new();
        while let Some((end, bytes)) = self.syncs.pop_front_if(|(_, bytes)| self.bytes - *bytes >= CACHED_BYTES_MAX) {
            self.bytes -= bytes;
            old.pop_if(|(segment, _)| *segment == end.0);
            old.push(end);
        }
        old
    }
}

#[test]
fn only_what_lies_behind_the_newest_bytes_is_given_up() {
    const HALF: u64 = CACHED_BYTES_MAX / 2;
    let mut recent = RecentWrites::default();
    for (end, bytes) in [((1, 10), 10), ((1, 20), 10), ((2, HALF), HALF)] {
        assert_eq!(recent.add(end, bytes), []);
    }
    assert_eq!(recent.add((2, 2 * HALF), HALF), [(1, 20)]);
    assert_eq!(recent.add((3, 2 * HALF), 2 * HALF), [(2, 2 * HALF)]);
}
