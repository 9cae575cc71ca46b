//! The newest entries, in memory. Each is read back at once: to be applied, and on the leader for every follower.

use std::collections::VecDeque;

use crate::raft::{Entry, weight};

/// Consecutive entries up to the last of the log, each with its weight.
pub struct Tail {
    entries: VecDeque<(Entry, usize)>,
    bytes: usize,
    bytes_max: usize,
}

impl Tail {
    pub fn new(bytes_max: usize) -> Tail {
        Tail { entries: VecDeque::new(), bytes: 0, bytes_max }
    }

    pub fn push(&mut self, entry: Entry) {
        if self.entries.back().is_some_and(|(last, _)| last.log_id.index + 1 != entry.log_id.index) {
            self.clear();
        }
        let cost = weight(&entry);
        self.entries.push_back((entry, cost));
        self.bytes += cost;
        while self.bytes > self.bytes_max {
            self.drop_oldest();
        }
    }

    pub fn clear(&mut self) {
        *self = Tail::new(self.bytes_max);
    }

    pub fn forget_up_to(&mut self, index: u64) {
        while self.entries.front().is_some_and(|(entry, _)| entry.log_id.index <= index) {
            self.drop_oldest();
        }
    }

    /// Entries from `start` up to but excluding `end`, stopping once they have `bytes` bytes. `None` if `start` is not here.
    pub fn read(&self, start: u64, end: u64, bytes: usize) -> Option<Vec<Entry>> {
        let skipped = start.checked_sub(self.entries.front()?.0.log_id.index)? as usize;
        self.entries.get(skipped)?;
        let mut total = 0;
        let wanted = self.entries.range(skipped..).take_while(|(entry, cost)| {
            let has_room = total < bytes;
            total += cost;
            has_room && entry.log_id.index < end
        });
        Some(wanted.map(|(entry, _)| entry.clone()).collect())
    }

    fn drop_oldest(&mut self) {
        self.bytes -= self.entries.pop_front().map_or(0, |(_, cost)| cost);
    }
}

#[cfg(test)]
mod tests {
    use openraft::EntryPayload;
    use pombal_proto::archive as pb;

    use super::*;
    use crate::raft::log_id_from_pb;

    #[test]
    fn it_answers_only_for_entries_that_it_has_without_a_gap() {
        let blank = |index| Entry {
            log_id: log_id_from_pb(pb::LogId { index, ..Default::default() }),
            payload: EntryPayload::Blank,
        };
        let read = |tail: &Tail, start, end, bytes| {
            tail.read(start, end, bytes).map(|entries| Vec::from_iter(entries.iter().map(|it| it.log_id.index)))
        };
        let mut tail = Tail::new(3 * weight(&blank(0)));
        (1..=5).for_each(|index| tail.push(blank(index)));
        assert_eq!(read(&tail, 3, u64::MAX, usize::MAX), Some(vec![3, 4, 5]));
        assert_eq!(read(&tail, 3, 5, usize::MAX), Some(vec![3, 4]));
        assert_eq!(read(&tail, 4, 9, 1), Some(vec![4]));
        assert_eq!([2, 6].map(|start| read(&tail, start, 9, 1)), [None, None]);
        tail.forget_up_to(3);
        assert_eq!(read(&tail, 3, 9, 1), None);
        tail.push(blank(8));
        assert_eq!([5, 8].map(|start| read(&tail, start, 9, usize::MAX)), [None, Some(vec![8])]);
    }
}
