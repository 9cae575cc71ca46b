//! The ids of the linked nodes, searchable by XOR distance to a key without a full scan.

use crate::address::NodeId;

/// A sorted list. Ids that share a prefix are adjacent, so the list can be walked as a binary trie.
#[derive(Default)]
pub struct RoutingTable(Vec<NodeId>);

impl RoutingTable {
    pub fn insert(&mut self, id: NodeId) {
        if let Err(place) = self.0.binary_search(&id) {
            self.0.insert(place, id);
        }
    }

    pub fn remove(&mut self, id: NodeId) {
        if let Ok(place) = self.0.binary_search(&id) {
            self.0.remove(place);
        }
    }

    /// Every id, nearest first.
    pub fn by_distance(&self, target: NodeId) -> impl Iterator<Item = NodeId> {
        let mut branches = vec![&self.0[..]];
        std::iter::from_fn(move || {
            loop {
                match branches.pop()? {
                    [] => {}
                    [id] => return Some(*id),
                    ids @ [first, .., last] => {
                        let bit = first.common_prefix_bits(*last);
                        let (zeros, ones) = ids.split_at(ids.partition_point(|id| !id.bit(bit)));
                        branches.extend(if target.bit(bit) { [zeros, ones] } else { [ones, zeros] });
                    }
                }
            }
        })
    }

    /// Counts the ids in the same Kademlia bucket as `id`, up to `at_most`. Those ids first differ from `own` at the
    /// same bit as `id` does.
    pub fn bucket_size(&self, own: NodeId, id: NodeId, at_most: usize) -> usize {
        let depth = own.common_prefix_bits(id);
        self.by_distance(id).take(at_most).take_while(|other| own.common_prefix_bits(*other) == depth).count()
    }
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng, rngs::StdRng};

    use super::*;

    #[test]
    fn it_agrees_with_sorting_by_distance() {
        let seed = std::env::var("SEED").map_or(1, |seed| seed.parse().unwrap());
        println!("SEED={seed}");
        let mut rng = StdRng::seed_from_u64(seed);
        // Long shared prefixes, as ids behind one address have.
        let mut id = || NodeId::from(std::array::from_fn(|_| if rng.random_bool(0.1) { rng.random() } else { 0 }));
        for size in 0..60 {
            let mut table = RoutingTable::default();
            let mut ids = Vec::from_iter((0..size).map(|_| id()));
            ids.iter().for_each(|&id| table.insert(id));
            let own = id();
            let target = id();
            ids.sort_by_key(|id| id.distance(target));
            ids.dedup();
            ids.pop().into_iter().for_each(|id| table.remove(id));
            assert_eq!(Vec::from_iter(table.by_distance(target)), ids);
            let alike = ids.iter().filter(|id| own.common_prefix_bits(**id) == own.common_prefix_bits(target));
            assert_eq!(table.bucket_size(own, target, usize::MAX), alike.count());
        }
    }
}
