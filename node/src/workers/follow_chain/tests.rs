//! The follower against a chain that a test can reorganise, prune and silence. Time is simulated.

use std::{collections::HashMap, time::Duration};

use async_trait::async_trait;
use parking_lot::Mutex;
use pombal_chain::{
    At, ChainTime, Event, EventPage, Gate, Head, Listing, LogQuery, Priority, ProviderUrls, Question, QueueKey,
    Registry, StreamReading, StreamState, Subject, Unreachable, Until,
};
use pombal_proto::{
    Address, StreamId,
    archive::{BlockRange, StreamFacts},
};
use tokio::time::timeout;

use super::{follower::FollowRole, *};
use crate::{
    facts::{FactReader, Reason},
    streams::Streams,
};

const LOG_RANGE: u64 = 100;

#[derive(Clone, Default)]
struct Ledger {
    head: u64,
    /// Given once, in place of the head.
    wrong_head: Option<u64>,
    fork: u8,
    events: Vec<Event>,
    streams: HashMap<StreamId, StreamState>,
    calls_fail: bool,
    /// Older logs are pruned.
    oldest_logs: u64,
    subgraph_block: Option<u64>,
    is_unregistered: bool,
    searches: usize,
}

#[derive(Default)]
struct FakeChain(Mutex<Ledger>);

impl FakeChain {
    /// Mines a block in which the stream gets this metadata, and is assigned to us or is not.
    fn mine(&self, id: &str, metadata: &str, assigned: bool) {
        let id = id.parse::<StreamId>().unwrap();
        let metadata = Some(metadata.into());
        let state = StreamState { metadata, assigned, public_publish_until: 0, public_subscribe_until: 0 };
        let was_assigned = self.0.lock().streams.insert(id.clone(), state).is_some_and(|old| old.assigned);
        self.emit(if assigned == was_assigned { Subject::Metadata(id) } else { Subject::Assignment(id) });
    }

    fn emit(&self, subject: Subject) {
        let mut ledger = self.0.lock();
        ledger.head += 1;
        let event = Event { block: ledger.head, block_hash: [ledger.fork; 32], subject };
        ledger.events.push(event);
    }
}

#[async_trait]
impl Registry for FakeChain {
    fn first_block(&self) -> u64 {
        0
    }

    fn outage(&self) -> Option<Unreachable> {
        None
    }

    async fn head(&self) -> Result<Head, Unreachable> {
        let mut ledger = self.0.lock();
        Ok(Head { number: ledger.wrong_head.take().unwrap_or(ledger.head), timestamp: 0 })
    }

    async fn events(&self, query: LogQuery) -> Result<EventPage, Unreachable> {
        let mut ledger = self.0.lock();
        ledger.searches += usize::from(matches!(query, LogQuery::Assignments(_)));
        let range = match query {
            LogQuery::Since(first) if first + LOG_RANGE <= ledger.head => return Err(Unreachable("too wide".into())),
            LogQuery::Since(first) => BlockRange { first, last: ledger.head },
            LogQuery::Newest(range) | LogQuery::Again { range, .. } | LogQuery::Assignments(range) => range,
            LogQuery::Streams(_) => unreachable!("the follower needs no permission's history"),
        };
        if range.last < ledger.oldest_logs {
            return Err(Unreachable("pruned".into()));
        }
        let first = range.first.max(range.last.saturating_sub(LOG_RANGE - 1)).max(ledger.oldest_logs);
        let events = ledger.events.iter().filter(|event| (first..=range.last).contains(&event.block));
        Ok(EventPage { first, events: events.cloned().collect() })
    }

    async fn listing(&self) -> Option<Result<Listing, Unreachable>> {
        let ledger = self.0.lock();
        Some(Ok(Listing {
            streams: ledger.streams.keys().cloned().collect(),
            block: ledger.subgraph_block?,
            knows_provider: !ledger.is_unregistered,
        }))
    }

    async fn is_registered(&self) -> Result<bool, Unreachable> {
        Ok(!self.0.lock().is_unregistered)
    }

    async fn is_first_registration(&self, _: u64, transaction: [u8; 32]) -> Result<bool, Unreachable> {
        Ok(transaction == [1; 32])
    }

    async fn other_providers(&self, _: &StreamId, _: Priority) -> Result<Vec<ProviderUrls>, Unreachable> {
        Ok(Vec::new())
    }

    async fn stream(&self, stream: &StreamId, _: Priority) -> Result<StreamReading, Unreachable> {
        let ledger = self.0.lock();
        let reading = StreamReading { block: ledger.head, state: ledger.streams.get(stream).cloned() };
        if ledger.calls_fail { Err(Unreachable("no answer".into())) } else { Ok(reading) }
    }

    async fn time(&self) -> Option<ChainTime> {
        unreachable!("the follower goes by block numbers")
    }

    async fn block_time(&self, _: u64) -> Result<u64, Unreachable> {
        unreachable!("the follower goes by block numbers")
    }

    async fn is_assigned(&self, _: &StreamId, _: Priority) -> Result<bool, Unreachable> {
        unreachable!("the follower reads a stream whole")
    }

    async fn has_state(&self, _: u64) -> Result<bool, Unreachable> {
        unreachable!("the follower reads only the head's state")
    }

    async fn ask(&self, _: &Question, _: At, _: &QueueKey) -> Result<Until, Unreachable> {
        unreachable!("the follower asks about no user")
    }

    async fn gate(&self, _: Address, _: &QueueKey) -> Result<Option<Gate>, Unreachable> {
        unreachable!("the follower calls no gate")
    }
}

/// It runs until the test ends.
fn follow(chain: &Arc<FakeChain>) -> Arc<Follower> {
    let streams = Streams::default();
    let reader = Arc::new(FactReader::new(chain.clone(), streams.clone()));
    let follower = Arc::new(Follower::new(chain.clone(), streams, reader, Duration::from_secs(3)));
    follower.state.lock().duty = FollowRole::Follow;
    tokio::spawn(join_all(read_chain(&follower, &Workers::default())));
    follower
}

async fn pass(seconds: u64) {
    let _ = timeout(Duration::from_secs(seconds), std::future::pending::<()>()).await;
}

async fn facts_after(seconds: u64, follower: &Follower, stream: &str) -> Option<StreamFacts> {
    pass(seconds).await;
    follower.streams.facts(stream)
}

#[tokio::test(start_paused = true)]
async fn an_assignment_that_a_reorganisation_takes_back_ends() {
    let chain = Arc::new(FakeChain::default());
    let follower = follow(&chain);
    chain.mine("a/b", "{}", true);
    assert!(facts_after(4, &follower, "a/b").await.unwrap().assigned);
    *chain.0.lock() = Ledger { head: 1, fork: 1, ..Ledger::default() };
    assert!(!facts_after(4, &follower, "a/b").await.unwrap().assigned);
}

#[tokio::test(start_paused = true)]
async fn one_head_that_is_far_too_high_does_not_stop_the_following() {
    let chain = Arc::new(FakeChain::default());
    let follower = follow(&chain);
    pass(60).await;
    chain.0.lock().wrong_head = Some(1_000_000);
    pass(60).await;
    chain.mine("a/b", "{}", true);
    assert!(chain.0.lock().wrong_head.is_none());
    assert!(facts_after(4, &follower, "a/b").await.is_some());
}

#[tokio::test(start_paused = true)]
async fn a_log_that_shows_up_late_is_still_seen() {
    for late_blocks in [1, 40, 500] {
        let chain = Arc::new(FakeChain::default());
        let follower = follow(&chain);
        pass(60).await;
        chain.mine("a/b", "{}", true);
        let late = chain.0.lock().events.pop().unwrap();
        for _ in 0..late_blocks {
            chain.mine("someone/else", "{}", false);
            pass(2).await;
        }
        assert_eq!(follower.streams.facts("a/b"), None);
        chain.0.lock().events.push(late);
        assert!(
            facts_after(if late_blocks < 64 { 4 } else { 2000 }, &follower, "a/b").await.is_some(),
            "{late_blocks}"
        );
        assert_eq!(follower.streams.facts("someone/else"), None);
    }
}

#[tokio::test(start_paused = true)]
async fn a_change_that_no_log_ever_shows_is_found_by_comparing() {
    let chain = Arc::new(FakeChain::default());
    chain.mine("a/b", "{}", true);
    let follower = follow(&chain);
    pass(60).await;
    chain.mine("a/b", r#"{"partitions":7}"#, true);
    chain.0.lock().events.pop();
    assert_eq!(facts_after(60, &follower, "a/b").await.unwrap().partitions, 1);
    assert_eq!(facts_after(20 * 60, &follower, "a/b").await.unwrap().partitions, 7);
}

#[tokio::test(start_paused = true)]
async fn no_block_is_called_searched_while_an_assignment_in_it_is_unconfirmed() {
    let chain = Arc::new(FakeChain::default());
    let follower = follow(&chain);
    let news_after = async |seconds| {
        pass(seconds).await;
        let news = follower.news();
        (news.streams.len(), news.search.unwrap().newest())
    };
    assert_eq!(news_after(1).await, (0, Some(0)));
    chain.mine("a/b", "{}", true);
    chain.0.lock().calls_fail = true;
    assert_eq!(news_after(60).await, (0, Some(0)));
    chain.0.lock().calls_fail = false;
    assert_eq!(news_after(60).await, (1, Some(1)));
}

#[tokio::test(start_paused = true)]
async fn the_search_goes_back_to_the_first_registration_and_no_further() {
    let chain = Arc::new(FakeChain(Mutex::new(Ledger { head: 70_000_000, ..Ledger::default() })));
    chain.emit(Subject::Registered { transaction: [1; 32] });
    chain.mine("a/b", "{}", true);
    chain.0.lock().head += 500;
    chain.emit(Subject::Registered { transaction: [2; 32] });
    chain.0.lock().head += 500;
    let follower = follow(&chain);
    assert!(facts_after(10, &follower, "a/b").await.is_some() && follower.progress().is_search_complete);
    assert_eq!(chain.0.lock().searches, 10);
}

#[tokio::test(start_paused = true)]
async fn a_key_that_is_not_registered_has_nothing_to_search_for() {
    let chain =
        Arc::new(FakeChain(Mutex::new(Ledger { head: 70_000_000, is_unregistered: true, ..Ledger::default() })));
    let follower = follow(&chain);
    pass(60).await;
    assert!(follower.progress().is_search_complete);
    chain.0.lock().is_unregistered = false;
    chain.emit(Subject::Registered { transaction: [1; 32] });
    pass(60).await;
    // It may learn from state that it is registered, a moment before it sees the event.
    assert!(follower.progress().is_search_complete && chain.0.lock().searches <= 1);
}

#[tokio::test(start_paused = true)]
async fn a_key_that_registers_again_gets_its_old_streams_back_though_the_subgraph_had_forgotten_it() {
    let ledger = Ledger { is_unregistered: true, subgraph_block: Some(500), ..Ledger::default() };
    let chain = Arc::new(FakeChain(Mutex::new(ledger)));
    chain.mine("a/old", "{}", true);
    chain.0.lock().head = 500;
    let follower = follow(&chain);
    assert_eq!(facts_after(60, &follower, "a/old").await, None);
    chain.0.lock().subgraph_block = None;
    chain.0.lock().is_unregistered = false;
    chain.emit(Subject::Registered { transaction: [2; 32] });
    assert!(facts_after(60, &follower, "a/old").await.is_some());
}

#[tokio::test(start_paused = true)]
async fn pruned_blocks_stay_a_gap_until_the_subgraph_has_passed_them() {
    let chain = Arc::new(FakeChain(Mutex::new(Ledger { subgraph_block: Some(0), ..Ledger::default() })));
    let follower = follow(&chain);
    pass(1).await;
    chain.0.lock().head = 200;
    chain.0.lock().oldest_logs = 101;
    chain.mine("a/new", "{}", true);
    assert!(facts_after(4, &follower, "a/new").await.is_some());

    pass(60).await;
    let progress = follower.progress();
    assert_eq!((progress.is_search_complete, progress.newest_gap), (false, Some(BlockRange { first: 1, last: 100 })));
    assert_eq!(progress.search_obstacle, "pruned, and the subgraph has only got to block 0");

    chain.mine("a/old", "{}", true);
    chain.mine("a/not-ours", "{}", false);
    chain.0.lock().events.clear();
    chain.0.lock().subgraph_block = Some(150);
    assert!(facts_after(300, &follower, "a/old").await.is_some() && follower.progress().is_search_complete);
    assert_eq!(follower.streams.facts("a/not-ours"), None);
}

#[tokio::test(start_paused = true)]
async fn a_gate_reaches_linked_streams_even_when_its_own_is_not_ours() {
    let chain = Arc::new(FakeChain::default());
    let follower = follow(&chain);
    let described = |inner: String| serde_json::json!({ "description": inner }).to_string();
    chain.mine("a/b-5", &described(r#"{"ln":"a/b-1"}"#.into()), true);
    assert!(facts_after(10, &follower, "a/b-5").await.unwrap().link_missing);
    chain.mine("a/b-1", &described(format!(r#"{{"g":"{}"}}"#, Address([7; 20]))), false);
    let facts = facts_after(4, &follower, "a/b-5").await.unwrap();
    assert_eq!((facts.link_missing, &facts.gate[..]), (false, &[7; 20][..]));
}

#[tokio::test]
async fn a_node_that_lags_brings_back_nothing_that_a_newer_block_has_shown_to_be_over() {
    let (chain, streams) = (Arc::new(FakeChain::default()), Streams::default());
    let (reader, id) = (FactReader::new(chain.clone(), streams.clone()), "a/b".parse().unwrap());
    let partitions = async || {
        reader.refresh(&id, Reason::Check, Priority::Known).await.unwrap();
        streams.facts("a/b").unwrap().partitions
    };
    chain.mine("a/b", "{}", true);
    assert_eq!(partitions().await, 1);
    chain.mine("a/b", r#"{"partitions":7}"#, true);
    let lagging = chain.0.lock().clone();
    chain.mine("a/b", "{}", true);
    assert_eq!(partitions().await, 1);
    *chain.0.lock() = lagging;
    assert_eq!(partitions().await, 1);
}
