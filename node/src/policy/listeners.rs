//! Which members listen on a partition.
//!
//! Members are ranked for each partition, by a rendezvous hash. A member listens unless two higher-ranked members confirm
//! that they do. So the two best members that are alive always listen, and a lost or outdated confirmation can only add a
//! listener.
//!
//! A member confirms with a [`ListenerClaim`]. That names a roster of members, and so stands for all the partitions in which
//! the member ranks first or second among them.

use pombal_proto::{StreamPart, keccak256};

/// Where another member says that it listens.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ListenerClaim {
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

impl ListenerClaim {
    fn covers(&self, seed: u64) -> bool {
        let better = self.roster.iter().filter(|&&other| score(seed, other) > score(seed, self.member));
        self.roster.contains(&self.member) && better.count() < 2
    }
}

pub fn turn<'a>(seed: u64, member: u64, claims: impl Iterator<Item = &'a ListenerClaim>) -> Turn {
    match claims.filter(|it| score(seed, it.member) > score(seed, member) && it.covers(seed)).count() {
        0 => Turn::First,
        1 => Turn::Second,
        _ => Turn::Away,
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    fn turns(seed: u64, claims: &[ListenerClaim]) -> Vec<Turn> {
        claims.iter().map(|own| turn(seed, own.member, claims.iter().filter(|it| it != &own))).collect()
    }

    #[test]
    fn members_that_agree_share_the_partitions_evenly_with_one_first_and_one_second() {
        let roster = vec![11, 22, 33, 44, 55];
        let claims: Vec<_> = roster.iter().map(|&member| ListenerClaim { member, roster: roster.clone() }).collect();
        let mut loads = [0; 5];
        for number in 0..5000 {
            let turns = turns(seed(&format!("a/{number}#0").parse().unwrap()), &claims);
            let count = |wanted| turns.iter().filter(|&&turn| turn == wanted).count();
            assert_eq!((count(Turn::First), count(Turn::Second)), (1, 1));
            loads.iter_mut().zip(turns).for_each(|(load, turn)| *load += usize::from(turn != Turn::Away));
        }
        assert!(loads.iter().all(|load| (1850..2150).contains(load)), "{loads:?}");
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 10_000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn two_listen_and_one_proposes_at_once_whatever_the_rosters_say(
            seed: u64,
            ids: [u64; 6],
            alive in 2..=5usize,
            is_in_roster: [[bool; 6]; 5],
        ) {
            let claim = |(&member, picks): (&u64, [bool; 6])| {
                let roster = ids.into_iter().zip(picks).filter_map(|(id, is_in)| is_in.then_some(id)).collect();
                ListenerClaim { member, roster }
            };
            let claims: Vec<_> = ids[..alive].iter().zip(is_in_roster).map(claim).collect();
            let turns = turns(seed, &claims);
            prop_assert!(turns.iter().filter(|&&turn| turn != Turn::Away).count() >= 2);
            prop_assert!(turns.contains(&Turn::First));
        }
    }

    #[test]
    fn the_ranking_is_fixed() {
        assert_eq!(score(0x9e37_79b9_7f4a_7c15, 0), 0xe220_a839_7b1d_cdaf);
    }
}
