//! The faults of one seed: a few episodes, in each of which something strikes a member while something else is amiss.

use std::time::Duration;

use rand::{Rng, rngs::StdRng, seq::SliceRandom};

const EPISODES: usize = 6;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Strike {
    Nothing,
    Kill,
    Freeze,
    Restart,
    /// SIGKILL, and the loss of unsynced writes.
    PowerCut,
    /// The same for every member at once.
    Blackout,
    KillTwo,
    Wipe,
    FlipBit,
    FullDisk,
    /// A learner joins and is promoted, and the victim is removed.
    Replace,
    /// The leadership moves, and `pombal compact` runs.
    Maintenance,
    /// The victim comes back with a copy of its folder from a while ago.
    OldFolder,
    /// The same, and it forms a majority with a member that was down meanwhile. The only holder of the rest comes last.
    Fork,
    /// `pombal member recover` on a victim that is behind. The others start with their folders as they were.
    Recover,
    /// The victim comes back at another address.
    Move,
    /// Every member does, at once.
    MoveAll,
}

impl Strike {
    /// Whether several members are down at once, or a disk goes back in time, so that a message may find no listener or
    /// be lost before anyone has seen it.
    pub fn is_lossy(self) -> bool {
        matches!(self, Strike::Blackout | Strike::KillTwo | Strike::MoveAll) || self.can_fork()
    }

    /// Whether a majority may forget what was committed, until the member that remembers it is back.
    pub fn can_fork(self) -> bool {
        matches!(self, Strike::OldFolder | Strike::Fork | Strike::Recover)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ambience {
    Nothing,
    Isolation,
    /// Two members lose each other, and both still reach the third.
    SplitPair,
    OneWayCalls,
    OneWayBytes,
    Delay,
    SlowDisk,
    SkewedClock,
    RpcOutage,
}

/// Members are named by their place in a list that starts with the leader of the moment.
#[derive(Clone, Copy, Debug)]
pub struct Episode {
    pub strike: Strike,
    pub victim: usize,
    pub ambience: Ambience,
    pub afflicted: usize,
    /// From the start of the ambience to the strike.
    pub onset: Duration,
    /// From the strike to its end, and from the onset to the end of the ambience.
    pub lengths: [Duration; 2],
}

/// Consecutive seeds take consecutive kinds, so that any three have every kind between them. The rest is random.
fn deal<T: Copy>(kinds: &[T], seed: u64, rng: &mut StdRng) -> Vec<T> {
    let start = (seed % kinds.len() as u64) as usize * EPISODES;
    let mut hand: Vec<T> = kinds.iter().copied().cycle().skip(start).take(EPISODES).collect();
    hand.shuffle(rng);
    hand
}

pub fn episodes(seed: u64, rng: &mut StdRng) -> Vec<Episode> {
    use {Ambience::*, Strike::*};
    let strikes = [
        Kill,
        Blackout,
        Wipe,
        Freeze,
        Recover,
        Move,
        Strike::Nothing,
        PowerCut,
        FlipBit,
        Fork,
        KillTwo,
        Replace,
        Maintenance,
        FullDisk,
        Restart,
        OldFolder,
        MoveAll,
    ];
    let ambiences =
        [Isolation, Delay, SlowDisk, OneWayCalls, SkewedClock, SplitPair, RpcOutage, OneWayBytes, Ambience::Nothing];
    let pairs = deal(&strikes, seed, rng).into_iter().zip(deal(&ambiences, seed, rng));
    let episode = |(strike, ambience)| {
        let [victim, afflicted] = [(); 2].map(|()| if rng.random() { 0 } else { rng.random_range(1..3) });
        let onset = Duration::from_millis(rng.random_range(0..1000));
        let lengths = [(); 2].map(|()| Duration::from_millis(rng.random_range(500..4000)));
        Episode { strike, victim, ambience, afflicted, onset, lengths }
    };
    pairs.map(episode).collect()
}
