//! Which clock to believe: this machine's, another member's, or the chain's.
//!
//! Each is a witness, and the time that most witnesses bear out wins. The chain counts for more than one member and for
//! less than two, so it corrects a single member and settles a tie, and one RPC can never move a cluster that agrees.

use std::time::Duration;

const MEMBER_TOLERANCE: Duration = Duration::from_secs(3);
/// A block is a few seconds old when it is seen.
const CHAIN_TOLERANCE: Duration = Duration::from_secs(6);
const MEMBER_WEIGHT: u32 = 2;
const CHAIN_WEIGHT: u32 = 3;

/// What each witness says that the time is now, since the epoch.
pub struct Witnesses {
    pub own: Duration,
    pub members: Vec<Duration>,
    pub chain: Option<Duration>,
    /// The time that was last agreed on, carried forward by the monotonic clock. It breaks ties.
    pub previous: Option<Duration>,
    /// The machine's clock has not been set since then. So if it was wrong then, it still is.
    pub is_own_unchanged: bool,
}

/// In order of preference: the earlier ones are more exact.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Source {
    Own,
    Member,
    Chain,
    /// No witness is left, and the last one had found our clock wrong.
    Previous,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Agreement {
    pub time: Duration,
    pub source: Source,
    /// More than this machine's clock speaks for it.
    pub is_borne_out: bool,
}

pub fn agree(Witnesses { own, members, chain, previous, is_own_unchanged }: &Witnesses) -> Agreement {
    let is_alone = members.is_empty() && chain.is_none();
    if let Some(time) = previous.filter(|it| is_alone && *is_own_unchanged && it.abs_diff(*own) > MEMBER_TOLERANCE) {
        return Agreement { time, source: Source::Previous, is_borne_out: false };
    }
    let members = members.iter().map(|&time| (Source::Member, time));
    let all: Vec<_> =
        [(Source::Own, *own)].into_iter().chain(members).chain(chain.map(|it| (Source::Chain, it))).collect();
    let support = |(source, time): (Source, Duration)| -> u32 {
        let weight = |&(witness, theirs): &(Source, Duration)| {
            let tolerance = if [source, witness].contains(&Source::Chain) { CHAIN_TOLERANCE } else { MEMBER_TOLERANCE };
            let weight = if witness == Source::Chain { CHAIN_WEIGHT } else { MEMBER_WEIGHT };
            if time.abs_diff(theirs) <= tolerance { weight } else { 0 }
        };
        all.iter().map(weight).sum()
    };
    // The chain's wider tolerance lets it agree with members that disagree with each other. That must not make it win.
    let is_borne_out_by_a_member = |time: Duration| {
        all.iter().any(|&(witness, theirs)| witness != Source::Chain && time.abs_diff(theirs) <= CHAIN_TOLERANCE)
    };
    let candidates =
        all.iter().copied().filter(|&(source, time)| source != Source::Chain || !is_borne_out_by_a_member(time));
    let rank = |&(source, time): &(Source, Duration)| {
        let has_jumped = previous.is_some_and(|previous| previous.abs_diff(time) > MEMBER_TOLERANCE);
        (std::cmp::Reverse(support((source, time))), has_jumped, source)
    };
    let (source, time) = candidates.min_by_key(rank).unwrap_or((Source::Own, *own));
    Agreement { time, source, is_borne_out: support((source, time)) > MEMBER_WEIGHT }
}

#[cfg(test)]
mod tests {
    use super::{Source::*, *};

    #[test]
    fn the_time_with_most_witnesses_wins() {
        let seconds = Duration::from_secs;
        for (own, members, chain, previous, expected) in [
            (100, vec![], None, None, (100, Own, false)),
            (100, vec![101, 99], Some(96), None, (100, Own, true)),
            // One of three is fast, with and without a chain, and seen from a sound member.
            (190, vec![100, 100], None, None, (100, Member, true)),
            (105, vec![100, 100], Some(100), None, (100, Member, true)),
            (100, vec![190, 100], None, None, (100, Own, true)),
            // A single member goes by the chain, and a cluster that agrees does not.
            (190, vec![], Some(100), None, (100, Chain, true)),
            (100, vec![100], Some(10), None, (100, Own, true)),
            // Two that are wrong alike lose to one that the chain bears out.
            (190, vec![190, 100], Some(99), None, (100, Member, true)),
            // Of two, the one that has not jumped is believed.
            (190, vec![100], None, Some(100), (100, Member, false)),
            (190, vec![100], None, None, (190, Own, false)),
            // With no other witness, a clock that has been set is followed.
            (190, vec![], None, Some(100), (190, Own, false)),
        ] {
            let witnesses = Witnesses {
                own: seconds(own),
                members: members.iter().copied().map(seconds).collect(),
                chain: chain.map(seconds),
                previous: previous.map(seconds),
                is_own_unchanged: false,
            };
            let Agreement { time, source, is_borne_out } = agree(&witnesses);
            assert_eq!((time.as_secs(), source, is_borne_out), expected, "{own} {members:?} {chain:?} {previous:?}");
        }
    }

    #[test]
    fn a_clock_that_was_found_wrong_stays_so_when_the_witnesses_are_gone() {
        let [own, right] = [190, 100].map(Duration::from_secs);
        let alone = Witnesses { own, members: Vec::new(), chain: None, previous: Some(right), is_own_unchanged: true };
        assert_eq!(agree(&alone).time, right);
    }
}
