//! The set of blocks that have been searched for assignments, as a short list of ranges.

use crate::archive::{BlockRange, ChainSearch};

/// Part of the format: replicas that kept different ranges would diverge.
const RANGES_MAX: usize = 64;

impl BlockRange {
    pub fn blocks(self) -> u64 {
        (self.last - self.first).saturating_add(1)
    }
}

impl ChainSearch {
    /// With too many ranges the shortest is forgotten, which only means that it is searched again.
    pub fn add(&mut self, mut new: BlockRange) {
        if new.first > new.last {
            return;
        }
        let added = new;
        let touches = |old: &mut BlockRange| {
            old.first <= added.last.saturating_add(1) && added.first <= old.last.saturating_add(1)
        };
        for old in self.searched.extract_if(.., touches) {
            new = BlockRange { first: old.first.min(new.first), last: old.last.max(new.last) };
        }
        self.searched.insert(self.searched.partition_point(|old| old.first < new.first), new);
        if self.searched.len() > RANGES_MAX {
            // The newest range says where to go on from, so it always stays.
            let shortest = (0..RANGES_MAX).min_by_key(|&at| self.searched[at].blocks());
            self.searched.remove(shortest.unwrap_or(0));
        }
    }

    /// Adds all that `other` knows.
    pub fn merge(&mut self, other: &ChainSearch) {
        other.searched.iter().for_each(|&range| self.add(range));
        self.first_registration = self.first_registration.into_iter().chain(other.first_registration).min();
    }

    /// The newest block that has been searched.
    pub fn newest(&self) -> Option<u64> {
        self.searched.last().map(|range| range.last)
    }

    /// The parts of `within` that have not been searched, oldest first. Nothing before the first registration counts.
    pub fn gaps(&self, within: BlockRange) -> Vec<BlockRange> {
        let mut gaps = Vec::new();
        let mut next = within.first.max(self.first_registration.unwrap_or(0));
        for range in &self.searched {
            if next < range.first {
                gaps.push(BlockRange { first: next, last: within.last.min(range.first - 1) });
            }
            next = next.max(range.last.saturating_add(1));
        }
        gaps.push(BlockRange { first: next, last: within.last });
        gaps.retain(|gap| gap.first <= gap.last);
        gaps
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::{
        collection::vec,
        prelude::*,
        test_runner::{Config, RngSeed},
    };

    use super::*;

    fn blocks_of(ranges: &[BlockRange]) -> BTreeSet<u64> {
        ranges.iter().flat_map(|range| range.first..=range.last).collect()
    }

    fn range(blocks_max: u64) -> impl Strategy<Value = BlockRange> {
        (0..200u64, 0..blocks_max).prop_map(|(first, more)| BlockRange { first, last: first + more })
    }

    #[test]
    fn gaps_are_exactly_the_blocks_that_were_never_added() {
        let config = Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::with_cases(500) };
        proptest!(config, |(added in vec(range(20), 0..24), floor in 0..50u64, within in range(200))| {
            let mut search = ChainSearch { first_registration: Some(floor), ..ChainSearch::default() };
            added.iter().for_each(|&range| search.add(range));
            prop_assert!(search.searched.windows(2).all(|pair| pair[0].last + 1 < pair[1].first));

            let mut expected = &blocks_of(&[within]) - &blocks_of(&added);
            expected.retain(|&block| block >= floor);
            prop_assert_eq!(blocks_of(&search.gaps(within)), expected);
        });
    }

    #[test]
    fn too_many_ranges_lose_a_short_one_and_never_the_newest() {
        let mut search = ChainSearch::default();
        search.add(BlockRange { first: 0, last: 50 });
        (1..=100).for_each(|step| search.add(BlockRange { first: 100 * step, last: 100 * step }));
        assert_eq!((search.searched.len(), search.searched[0].last, search.newest()), (RANGES_MAX, 50, Some(10_000)));
    }
}
