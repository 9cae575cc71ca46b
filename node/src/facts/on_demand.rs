//! Reads a stream's state because somebody is using the stream, whatever the logs have said.
//!
//! Logs can leave events out without an error. So a stream that is being read is confirmed every few seconds, in the
//! background, and a stream that only a client has named is looked up.

use std::{collections::HashSet, sync::Arc, time::Duration};

use backon::{ConstantBuilder, Retryable};
use futures::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};
use moka::future::Cache;
use parking_lot::Mutex;
use pombal_chain::{Priority, Unreachable};
use pombal_cluster::worker::{WorkError, Worked, Worker};
use pombal_proto::{StreamId, keccak256};
use tokio::{
    sync::{Notify, Semaphore},
    time::{Instant, sleep_until, timeout},
};

use super::{FactReader, Reason};
use crate::{access::CLIENT_TIMEOUT, agreed::AgreedSettings, policy::model::Role, single_flight::SingleFlight};

/// Older facts are confirmed before a request is answered.
const CONFIRMATION_AGE_MAX: Duration = Duration::from_secs(60);
/// A stream that messages arrive in is confirmed this often, unless thousands are due at once. That matters only if the
/// event by which the public lost the right to publish was missed.
const PUBLISHING_CONFIRMATION_AGE: Duration = Duration::from_secs(30);
/// Background confirmations are gathered for this long, so that they share calls.
const GATHERING: Duration = Duration::from_secs(1);
const CONFIRMATIONS_AT_ONCE: usize = 200;
/// Old facts are gone by only if the RPC keeps failing, and not after one bad answer.
const RETRY: ConstantBuilder = ConstantBuilder::new().with_delay(Duration::from_millis(250)).with_max_times(3);
const RETRY_WITHIN: Duration = Duration::from_secs(1);
/// After a failed confirmation, requests do not wait for another for this long.
const FAILURE_MEMORY: Duration = Duration::from_secs(5);
const LOOKUPS_AT_ONCE: usize = 32;
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(3);
const NOT_OURS_MEMORY: Duration = Duration::from_secs(10);
/// Keys have a fixed size, so this bounds each cache to about a MiB.
const CACHE_ENTRIES_MAX: u64 = 10_000;

/// The chain has not said what a request needs to know.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Undecided {
    /// Whether the stream's old facts still hold. The RPC is answering, but our turn has not come.
    Access,
    /// Whether the stream is ours.
    Assignment,
}

pub struct OnDemand {
    reader: Arc<FactReader>,
    settings: AgreedSettings,
    /// Streams that wait for a confirmation in the background, or are getting one.
    due: Mutex<Due>,
    has_due: Notify,
    confirming: SingleFlight<StreamId, Result<u64, Unreachable>>,
    failed: Cache<[u8; 32], ()>,
    lookup_places: Arc<Semaphore>,
    looking_up: SingleFlight<StreamId, Result<(), Undecided>>,
    not_ours: Cache<[u8; 32], ()>,
}

#[derive(Default)]
struct Due {
    all: HashSet<StreamId>,
    waiting: Vec<StreamId>,
}

fn digest(id: &StreamId) -> [u8; 32] {
    keccak256(id.as_str().as_bytes())
}

impl OnDemand {
    pub fn new(reader: Arc<FactReader>, settings: AgreedSettings) -> OnDemand {
        let cache = |lifetime| Cache::builder().max_capacity(CACHE_ENTRIES_MAX).time_to_live(lifetime).build();
        OnDemand {
            reader,
            settings,
            due: Mutex::default(),
            has_due: Notify::new(),
            confirming: SingleFlight::default(),
            failed: cache(FAILURE_MEMORY),
            lookup_places: Arc::new(Semaphore::new(LOOKUPS_AT_ONCE)),
            looking_up: SingleFlight::default(),
            not_ours: cache(NOT_OURS_MEMORY),
        }
    }

    /// Returns once this member's facts about the stream, or its lack of any, are fit to answer a request by.
    ///
    /// `is_held` says whether the catalog has the stream at all. An import can have put it there without facts.
    pub async fn before_request(&self, stream: &str, is_held: impl FnOnce() -> bool) -> Result<(), Undecided> {
        let age = self.reader.time_since_confirmed(stream);
        if age.is_some_and(|age| age <= self.settings.rules().access_ttl) {
            return Ok(());
        }
        let Ok(id) = stream.parse::<StreamId>() else { return Ok(()) };
        let Some(facts) = self.reader.streams.facts(stream) else {
            return if is_held() { Box::pin(self.learn(id)).await } else { Box::pin(self.look_up(id)).await };
        };
        // An admin stream is served to anyone, whatever the chain says of its readers.
        let is_open_anyway = facts.exists && Role::of(stream) == Some(Role::Admin);
        if is_open_anyway
            || age.is_some_and(|age| age <= CONFIRMATION_AGE_MAX)
            || self.failed.contains_key(&digest(&id))
        {
            self.confirm_later(&id);
            return Ok(());
        }
        Box::pin(self.confirm_now(id)).await
    }

    /// A message has arrived in a stream that is assigned to us.
    pub fn note_message(&self, id: &StreamId) {
        if self.reader.time_since_confirmed(id.as_str()).is_none_or(|age| age > PUBLISHING_CONFIRMATION_AGE) {
            self.confirm_later(id);
        }
    }

    /// Through an outage the last facts stand. Being over our pace is no outage.
    async fn confirm_now(&self, id: StreamId) -> Result<(), Undecided> {
        let reader = self.reader.clone();
        let stream = id.clone();
        let refresh = async move {
            let started = Instant::now();
            let attempt = || reader.refresh(&stream, Reason::Check, Priority::Known);
            let may_pass = |_: &Unreachable| reader.registry.outage().is_none() && started.elapsed() < RETRY_WITHIN;
            attempt.retry(RETRY).when(may_pass).await
        };
        let outcome = timeout(CLIENT_TIMEOUT, self.confirming.run(id.clone(), refresh)).await;
        match outcome {
            _ if self.reader.registry.outage().is_some() => {}
            Ok(Ok(_)) => {}
            Ok(Err(_)) => self.failed.insert(digest(&id), ()).await,
            Err(_) => return Err(Undecided::Access),
        }
        Ok(())
    }

    fn confirm_later(&self, id: &StreamId) {
        let mut due = self.due.lock();
        if due.all.insert(id.clone()) {
            due.waiting.push(id.clone());
            self.has_due.notify_one();
        }
    }

    /// Whether or not the stream is assigned, since its rows are served by these facts.
    async fn learn(&self, id: StreamId) -> Result<(), Undecided> {
        let (reader, stream) = (self.reader.clone(), id.clone());
        let refresh = async move { reader.refresh(&stream, Reason::Event, Priority::Lookup).await };
        let outcome = timeout(LOOKUP_TIMEOUT, self.confirming.run(id, refresh)).await;
        outcome.ok().and_then(Result::ok).map(drop).ok_or(Undecided::Assignment)
    }

    /// Strangers can name any number of streams, so only a few wait at a time.
    async fn look_up(&self, id: StreamId) -> Result<(), Undecided> {
        if self.not_ours.contains_key(&digest(&id)) {
            return Ok(());
        }
        let reader = self.reader.clone();
        let places = self.lookup_places.clone();
        let not_ours = self.not_ours.clone();
        let stream = id.clone();
        let ask = async move {
            let _place = places.try_acquire().map_err(|_| Undecided::Assignment)?;
            match reader.registry.is_assigned(&stream, Priority::Lookup).await {
                Ok(true) => _ = reader.refresh(&stream, Reason::Check, Priority::Known).await,
                Ok(false) => not_ours.insert(digest(&stream), ()).await,
                Err(_) => {}
            }
            let is_decided = not_ours.contains_key(&digest(&stream)) || reader.streams.facts(stream.as_str()).is_some();
            is_decided.then_some(()).ok_or(Undecided::Assignment)
        };
        timeout(LOOKUP_TIMEOUT, self.looking_up.run(id, ask)).await.unwrap_or(Err(Undecided::Assignment))
    }
}

/// Makes the background confirmations. One that is slow holds up none that come later.
pub struct ConfirmStreams {
    on_demand: Arc<OnDemand>,
    under_way: FuturesUnordered<BoxFuture<'static, Result<u64, Unreachable>>>,
    finished: Option<Result<u64, Unreachable>>,
    /// When the next of the waiting streams may start.
    next_start: Instant,
}

impl ConfirmStreams {
    pub fn new(on_demand: Arc<OnDemand>) -> ConfirmStreams {
        ConfirmStreams { on_demand, under_way: FuturesUnordered::new(), finished: None, next_start: Instant::now() }
    }

    fn start_waiting(&mut self) {
        let confirm = |id: StreamId| {
            let on_demand = self.on_demand.clone();
            async move {
                // After a failure, the next request asks again.
                let outcome = on_demand.reader.refresh(&id, Reason::Check, Priority::Background).await;
                on_demand.due.lock().all.remove(&id);
                outcome
            }
            .boxed()
        };
        let waiting = &mut self.on_demand.due.lock().waiting;
        let count = waiting.len().min(CONFIRMATIONS_AT_ONCE - self.under_way.len());
        self.under_way.extend(waiting.drain(..count).map(confirm));
        if !waiting.is_empty() {
            self.on_demand.has_due.notify_one();
        }
        self.next_start = Instant::now() + GATHERING;
    }
}

impl Worker for ConfirmStreams {
    const NAME: &'static str = "confirm streams in use";

    async fn wait(&mut self) {
        let gathered = async {
            sleep_until(self.next_start).await;
            self.on_demand.has_due.notified().await;
        };
        self.finished = tokio::select! {
            Some(outcome) = self.under_way.next() => Some(outcome),
            () = gathered => None,
        };
    }

    async fn work(&mut self) -> Result<Worked, WorkError> {
        let Some(outcome) = self.finished.take() else {
            self.start_waiting();
            return Ok(Worked::Nothing);
        };
        outcome?;
        Ok(Worked::Done)
    }
}
