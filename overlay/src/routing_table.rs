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
    use proptest::{
        collection::vec,
        prelude::*,
        sample::Index,
        test_runner::{Config, RngSeed},
    };

    use super::*;

    /// Mostly zeros, which gives long shared prefixes, as ids behind one address have.
    fn id() -> impl Strategy<Value = NodeId> {
        vec((any::<Index>(), any::<u8>()), 0..5).prop_map(|nonzero| {
            let mut bytes = [0; _];
            for (at, byte) in nonzero {
                *at.get_mut(&mut bytes) = byte;
            }
            NodeId::from(bytes)
        })
    }

    #[test]
    fn it_agrees_with_sorting_by_distance() {
        let config = Config {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            max_shrink_iters: 10_000,
            ..Config::with_cases(64)
        };
        proptest!(config, |(mut ids in vec(id(), 0..60), own in id(), target in id())| {
            let mut table = RoutingTable::default();
            ids.iter().for_each(|&id| table.insert(id));
            ids.sort_by_key(|id| id.distance(target));
            ids.dedup();
            ids.pop().into_iter().for_each(|id| table.remove(id));
            prop_assert_eq!(&Vec::from_iter(table.by_distance(target)), &ids);
            let alike = ids.iter().filter(|id| own.common_prefix_bits(**id) == own.common_prefix_bits(target));
            prop_assert_eq!(table.bucket_size(own, target, usize::MAX), alike.count());
        });
    }
}
