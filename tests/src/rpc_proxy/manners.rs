//! The lasting ways in which public RPCs differ from the testbed's chain, which answers everything at once and for ever.

use std::time::Duration;

use rand::{Rng, rngs::StdRng, seq::IndexedRandom};

/// The default has none.
#[derive(Clone, Debug, Default)]
pub struct Manners {
    /// The most blocks whose logs it searches at once.
    pub log_range: Option<(u64, WideRange)>,
    /// For each block that it searches.
    pub search_time: Duration,
    /// How many of the newest blocks' logs it keeps.
    pub log_depth: Option<(u64, OldLogs)>,
    /// The same for state.
    pub state_depth: Option<u64>,
    pub lag: Option<Lag>,
    /// Estimates and nonces always come from a node that is this many blocks behind.
    pub estimate_lag: u64,
    /// What it says of a transaction that it has in fact passed on.
    pub rejection: Option<&'static str>,
    /// It lists only the logs of contracts that are named.
    pub needs_log_address: bool,
    pub needs_user_agent: bool,
    /// Its URL then holds `user:password@`.
    pub needs_password: bool,
    /// In each second, over all callers.
    pub calls_per_second: Option<(u32, OverLimit)>,
    /// The chain then looks as if the contract had never been deployed.
    pub lacks_multicall: bool,
    /// In blocks.
    pub subgraph_lag: u64,
}

#[derive(Clone, Copy, Debug)]
pub enum WideRange {
    /// With the reason in the body.
    Http400,
    Error,
    /// It searches the newest blocks of the range, and says nothing of the rest.
    CutShort,
}

#[derive(Clone, Copy, Debug)]
pub enum OldLogs {
    Error,
    Empty,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OverLimit {
    Http429,
    /// HTTP 200 with a JSON-RPC error, which is also how a revert arrives.
    Error,
}

/// A node behind the balancer that has yet to see the newest blocks. Its logs are short, with no error.
#[derive(Clone, Copy, Debug)]
pub struct Lag {
    pub blocks: u64,
    /// Of all requests, drawn by the proxy's seed.
    pub share: f64,
}

impl Manners {
    /// All that makes finding and following streams hard, at once.
    pub fn worst() -> Manners {
        Manners {
            log_range: Some((100, WideRange::Http400)),
            search_time: Duration::from_millis(7),
            log_depth: Some((300, OldLogs::Empty)),
            state_depth: Some(128),
            lag: Some(Lag { blocks: 2, share: 0.3 }),
            needs_user_agent: true,
            needs_password: true,
            calls_per_second: Some((25, OverLimit::Http429)),
            subgraph_lag: 150,
            ..Manners::default()
        }
    }

    /// Each manner with even odds, but for those about transactions.
    pub fn draw(rng: &mut StdRng) -> Manners {
        fn maybe<T: Copy>(rng: &mut StdRng, choices: &[T]) -> Option<T> {
            let choice = choices.choose(rng).copied();
            choice.filter(|_| rng.random())
        }
        Manners {
            log_range: maybe(rng, &[(10, WideRange::Error), (100, WideRange::Http400), (100, WideRange::CutShort)]),
            search_time: maybe(rng, &[Duration::from_millis(7)]).unwrap_or_default(),
            log_depth: maybe(rng, &[(100, OldLogs::Error), (100, OldLogs::Empty)]),
            state_depth: maybe(rng, &[128]),
            lag: maybe(rng, &[Lag { blocks: 2, share: 0.3 }]),
            needs_user_agent: rng.random(),
            needs_password: rng.random(),
            calls_per_second: maybe(rng, &[(50, OverLimit::Http429), (50, OverLimit::Error)]),
            lacks_multicall: rng.random(),
            subgraph_lag: maybe(rng, &[20]).unwrap_or(0),
            ..Manners::default()
        }
    }
}
