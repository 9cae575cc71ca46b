//! Detects duplicates among a fixed number of the most recent byte strings. Only their hashes are kept. The hash key is
//! secret, so another node cannot construct a collision.

use std::collections::{HashSet, VecDeque};

use highway::{HighwayHash, HighwayHasher, Key};

pub struct DuplicateFilter {
    key: Key,
    seen: HashSet<[u64; 2]>,
    order: VecDeque<[u64; 2]>,
    capacity: usize,
}

impl DuplicateFilter {
    pub fn new(capacity: usize) -> DuplicateFilter {
        DuplicateFilter { key: Key(rand::random()), seen: HashSet::new(), order: VecDeque::new(), capacity }
    }

    /// Records `bytes`, and returns whether it is new.
    pub fn insert(&mut self, bytes: &[u8]) -> bool {
        let hash = HighwayHasher::new(self.key).hash128(bytes);
        if !self.seen.insert(hash) {
            return false;
        }
        if self.order.len() == self.capacity
            && let Some(oldest) = self.order.pop_front()
        {
            self.seen.remove(&oldest);
        }
        self.order.push_back(hash);
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_oldest_is_forgotten() {
        let mut filter = DuplicateFilter::new(2);
        let is_new = [b"a", b"b", b"a", b"c", b"b", b"a"].map(|bytes| filter.insert(bytes));
        assert_eq!(is_new, [true, true, false, true, false, true]);
        assert_eq!(filter.seen.len(), 2);
    }
}
