//! Which members listen on a partition.
//!
//! Members are ranked for each partition by a rendezvous hash, and each *vouches* for the partitions in which it ranks
//! first or second among a roster that it names. A member stays away only where two that outrank it vouch. So whatever
//! each believes, the best two that are alive listen, and a mistake can only add a listener.

use pombal_proto::{StreamPart, keccak256};

/// What another member vouches for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pledge {
    pub member: u64,
    pub roster: Vec<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Turn {
    /// Proposes at once.
    First,
    /// Proposes what its replica lacks a moment later.
    Second,
    Away,
}

/// Stands for a partition in the ranking. Members of different releases must agree on it, and on [`score`].
pub fn seed(part: &StreamPart) -> u64 {
    let hash = keccak256(part.to_string().as_bytes());
    u64::from_be_bytes(std::array::from_fn(|byte| hash[byte]))
}

/// SplitMix64's last step, which is one-to-one, so two members never tie.
fn score(seed: u64, member: u64) -> u64 {
    let mut bits = seed ^ member;
    bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ (bits >> 31)
}

impl Pledge {
    fn covers(&self, seed: u64) -> bool {
        let better = self.roster.iter().filter(|&&other| score(seed, other) > score(seed, self.member));
        self.roster.contains(&self.member) && better.count() < 2
    }
}

pub fn turn<'a>(seed: u64, member: u64, pledges: impl Iterator<Item = &'a Pledge>) -> Turn {
    match pledges.filter(|it| score(seed, it.member) > score(seed, member) && it.covers(seed)).count() {
        0 => Turn::First,
        1 => Turn::Second,
        _ => Turn::Away,
    }
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng, rngs::StdRng};

    use super::*;

    fn turns(seed: u64, pledges: &[Pledge]) -> Vec<Turn> {
        pledges.iter().map(|own| turn(seed, own.member, pledges.iter().filter(|it| it != &own))).collect()
    }

    #[test]
    fn members_that_agree_share_the_partitions_evenly_with_one_first_and_one_second() {
        let roster = vec![11, 22, 33, 44, 55];
        let pledges: Vec<_> = roster.iter().map(|&member| Pledge { member, roster: roster.clone() }).collect();
        let mut loads = [0; 5];
        for number in 0..5000 {
            let turns = turns(seed(&format!("a/{number}#0").parse().unwrap()), &pledges);
            let count = |wanted| turns.iter().filter(|&&turn| turn == wanted).count();
            assert_eq!((count(Turn::First), count(Turn::Second)), (1, 1));
            loads.iter_mut().zip(turns).for_each(|(load, turn)| *load += usize::from(turn != Turn::Away));
        }
        assert!(loads.iter().all(|load| (1850..2150).contains(load)), "{loads:?}");
    }

    #[test]
    fn two_listen_and_one_proposes_at_once_whatever_the_rosters_say() {
        let seed = std::env::var("SEED").map_or(1, |seed| seed.parse().unwrap());
        println!("SEED={seed}");
        let mut rng = StdRng::seed_from_u64(seed);
        for _ in 0..20_000 {
            let ids: [u64; 6] = rng.random();
            let alive = &ids[..rng.random_range(2..=5)];
            let pledge = |&member| Pledge { member, roster: ids.into_iter().filter(|_| rng.random()).collect() };
            let pledges: Vec<_> = alive.iter().map(pledge).collect();
            let turns = turns(rng.random(), &pledges);
            assert!(turns.iter().filter(|&&turn| turn != Turn::Away).count() >= 2, "{pledges:?}");
            assert!(turns.contains(&Turn::First), "{pledges:?}");
        }
    }

    #[test]
    fn the_ranking_is_fixed() {
        assert_eq!(score(0x9e37_79b9_7f4a_7c15, 0), 0xe220_a839_7b1d_cdaf);
    }
}
