//! Remembers the last so many byte strings, by a hash that a peer cannot make collide.

use std::collections::{HashSet, VecDeque};

use ring::digest::{SHA256, digest};

pub struct Recent {
    seen: HashSet<[u8; 16]>,
    order: VecDeque<[u8; 16]>,
    capacity: usize,
}

impl Recent {
    pub fn new(capacity: usize) -> Recent {
        Recent { seen: HashSet::new(), order: VecDeque::new(), capacity }
    }

    /// Whether `bytes` is new.
    pub fn insert(&mut self, bytes: &[u8]) -> bool {
        let mut hash = [0; 16];
        hash.copy_from_slice(&digest(&SHA256, bytes).as_ref()[..16]);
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
        let mut recent = Recent::new(2);
        let news = [b"a", b"b", b"a", b"c", b"b", b"a"].map(|bytes| recent.insert(bytes));
        assert_eq!(news, [true, true, false, true, false, true]);
        assert_eq!(recent.seen.len(), 2);
    }
}
