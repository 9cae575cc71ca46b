//! The follower against a chain that a test can reorganise and silence.

use std::collections::HashMap;

use async_trait::async_trait;
use pombal_proto::Address;

use super::*;
use crate::{
    chain::{At, Question, StreamState, Until},
    policy::model::Gate,
};

#[derive(Default)]
struct Ledger {
    head: u64,
    fork: u8,
    events: Vec<Event>,
    streams: HashMap<StreamId, StreamState>,
    calls_fail: bool,
}

#[derive(Default)]
struct FakeChain(Mutex<Ledger>);

impl FakeChain {
    /// Mines a block in which the stream gets this metadata, and is assigned to us or is not.
    fn mine(&self, id: &str, metadata: &str, assigned: bool) {
        let (mut ledger, id) = (self.0.lock(), id.parse::<StreamId>().unwrap());
        ledger.head += 1;
        let state =
            StreamState { metadata: metadata.into(), assigned, public_publish_until: 0, public_subscribe_until: 0 };
        let was_assigned = ledger.streams.insert(id.clone(), state).is_some_and(|old| old.assigned);
        let subject = if assigned == was_assigned { Subject::Stream(id) } else { Subject::Assignment(id) };
        let event = Event { block: ledger.head, block_hash: [ledger.fork; 32], subject };
        ledger.events.push(event);
    }
}

#[async_trait]
impl Registry for FakeChain {
    fn first_block(&self) -> u64 {
        0
    }

    async fn head(&self) -> Result<Head, Unreachable> {
        let ledger = self.0.lock();
        Ok(Head { number: ledger.head, hash: [ledger.fork; 32], timestamp: 0 })
    }

    async fn events(&self, from: u64, to: u64) -> Result<Vec<Event>, Unreachable> {
        Ok(self.0.lock().events.iter().filter(|event| (from..=to).contains(&event.block)).cloned().collect())
    }

    async fn assignments(&self, from: u64, to: u64) -> Result<Vec<Event>, Unreachable> {
        self.events(from, to).await
    }

    async fn stream(&self, stream: &StreamId, _: u64) -> Result<Option<StreamState>, Unreachable> {
        let ledger = self.0.lock();
        if ledger.calls_fail { Err(Unreachable("rate limit".into())) } else { Ok(ledger.streams.get(stream).cloned()) }
    }

    async fn metadata(&self, stream: &StreamId, block: u64) -> Result<Option<String>, Unreachable> {
        Ok(self.stream(stream, block).await?.map(|state| state.metadata))
    }

    async fn block_time(&self, _: u64) -> Result<u64, Unreachable> {
        unreachable!("the follower goes by block numbers")
    }

    async fn ask(&self, _: &Question, _: At) -> Result<Until, Unreachable> {
        unreachable!("the follower asks about no user")
    }

    async fn gate(&self, _: Address) -> Result<Option<Gate>, Unreachable> {
        unreachable!("the follower calls no gate")
    }
}

fn follower() -> (Arc<FakeChain>, Follower) {
    let chain = Arc::new(FakeChain::default());
    (chain.clone(), Follower::new(chain, Streams::default(), &Catalog::default()))
}

async fn facts_after_poll(follower: &Follower, stream: &str) -> Option<StreamFacts> {
    while !follower.poll().await.unwrap() {}
    follower.streams.facts(stream)
}

#[tokio::test]
async fn an_assignment_that_a_reorganisation_takes_back_ends() {
    let (chain, follower) = follower();
    chain.mine("a/b", "{}", true);
    assert!(facts_after_poll(&follower, "a/b").await.unwrap().assigned);
    *chain.0.lock() = Ledger { head: 1, fork: 1, ..Ledger::default() };
    assert!(!facts_after_poll(&follower, "a/b").await.unwrap().assigned);
}

#[tokio::test]
async fn a_log_that_shows_up_late_is_still_seen() {
    let (chain, follower) = follower();
    chain.mine("a/b", "{}", true);
    let late = chain.0.lock().events.pop().unwrap();
    assert_eq!(facts_after_poll(&follower, "a/b").await, None);
    chain.0.lock().events.push(late);
    chain.mine("someone/else", "{}", false);
    assert!(facts_after_poll(&follower, "a/b").await.is_some());
    assert_eq!(follower.streams.facts("someone/else"), None);
}

#[tokio::test]
async fn the_cursor_never_passes_an_assignment_that_is_unconfirmed() {
    let (chain, follower) = follower();
    follower.poll().await.unwrap();
    chain.mine("a/b", "{}", true);
    chain.0.lock().calls_fail = true;
    follower.poll().await.unwrap_err();
    let update = follower.reconcile(&Catalog::default());
    assert_eq!((update.streams.len(), update.cursor.unwrap().newest), (0, 0));

    chain.0.lock().calls_fail = false;
    follower.poll().await.unwrap();
    let update = follower.reconcile(&Catalog::default());
    assert_eq!((update.streams.len(), update.cursor.unwrap().newest), (1, 1));
}

#[tokio::test]
async fn assignments_from_long_before_the_first_start_are_found() {
    let (chain, follower) = follower();
    chain.mine("a/b", "{}", true);
    chain.0.lock().head = 3 * BACKFILL_BLOCKS_MAX;
    assert_eq!(facts_after_poll(&follower, "a/b").await, None);
    while !follower.search_older(BACKFILL_BLOCKS_MAX).await.unwrap() {}
    assert!(facts_after_poll(&follower, "a/b").await.is_some());
}

#[tokio::test]
async fn a_gate_reaches_linked_streams_even_when_its_own_is_not_ours() {
    let (chain, follower) = follower();
    let described = |inner: String| serde_json::json!({ "description": inner }).to_string();
    chain.mine("a/b-5", &described(r#"{"ln":"a/b-1"}"#.into()), true);
    assert!(facts_after_poll(&follower, "a/b-5").await.unwrap().link_missing);
    chain.mine("a/b-1", &described(format!(r#"{{"g":"{}"}}"#, Address([7; 20]))), false);
    let facts = facts_after_poll(&follower, "a/b-5").await.unwrap();
    assert_eq!((facts.link_missing, &facts.gate[..]), (false, &[7; 20][..]));
}
