//! Detects duplicates among a fixed number of the most recent byte strings. Only their hashes are kept. The hash key is
//! secret, so another node cannot construct a collision.

use std::collections::{HashSet, VecDeque};

use highway::{HighwayHash, HighwayHasher, Key};

/// Two filters give the same one for the same bytes only if they share a secret.
pub type Hash = [u8; 16];

pub struct DuplicateFilter {
    key: Key,
    seen: HashSet<Hash>,
    order: VecDeque<Hash>,
    capacity: usize,
}

impl DuplicateFilter {
    pub fn new(capacity: usize) -> DuplicateFilter {
        DuplicateFilter::with_secret(capacity, &rand::random::<[u8; 32]>())
    }

    pub fn with_secret(capacity: usize, secret: &[u8]) -> DuplicateFilter {
        let key = pombal_proto::keccak256(&[b"pombal duplicate filter", secret].concat());
        let key = Key(std::array::from_fn(|word| u64::from_le_bytes(key.as_chunks().0[word])));
        DuplicateFilter { key, seen: HashSet::new(), order: VecDeque::new(), capacity }
    }

    /// Records `bytes`, and returns their hash if they are new.
    pub fn insert(&mut self, bytes: &[u8]) -> Option<Hash> {
        let [high, low] = HighwayHasher::new(self.key).hash128(bytes);
        let hash = (u128::from(high) << 64 | u128::from(low)).to_be_bytes();
        if !self.seen.insert(hash) {
            return None;
        }
        if self.order.len() == self.capacity
            && let Some(oldest) = self.order.pop_front()
        {
            self.seen.remove(&oldest);
        }
        self.order.push_back(hash);
        Some(hash)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_oldest_is_forgotten() {
        let mut filter = DuplicateFilter::new(2);
        let is_new = [b"a", b"b", b"a", b"c", b"b", b"a"].map(|bytes| filter.insert(bytes).is_some());
        assert_eq!(is_new, [true, true, false, true, false, true]);
        assert_eq!(filter.seen.len(), 2);
    }
}
