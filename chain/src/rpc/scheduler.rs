//! Decides whose request is made next, and batches views where the chain has Multicall3.
//!
//! One task hands out turns at the [pace](super::pace). The head goes first. The other priorities share the rest by
//! weight, so that none can starve another. A batch is whatever has queued up meanwhile, so light use waits for nothing.
//!
//! The queues are bounded by their callers, each of whom holds memory or a connection for as long as it waits.

use std::{
    collections::HashMap,
    hash::{BuildHasher, RandomState},
    sync::Arc,
    time::Duration,
};

use ethers_core::types::Bytes as HexBytes;
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, oneshot},
    time::{Instant, sleep, timeout},
};

use super::{
    Failure,
    endpoints::{Endpoints, Refusal},
    multicall::{self, Answers, BatchKey, View},
    queue::{self, FairQueue, Place},
};
use crate::{
    At,
    Priority::{self, *},
    QueueKey, Unreachable,
};

/// After the head, priorities are served in this order, over and over. Those with nothing to do are skipped.
const PRIORITY_CYCLE: [Priority; 8] = [Known, Unknown, Known, Lookup, Known, Unknown, Known, Background];
const REQUESTS_AT_ONCE: usize = 32;
/// Of one priority. A contract that is slow to answer then holds up only its owner.
const REQUESTS_AT_ONCE_PER_OWNER: usize = 8;
/// Strangers can name any number of streams, and must not use up a metered RPC.
const LOOKUP_INTERVAL: Duration = Duration::from_millis(250);
/// Background views wait this long for company.
const LINGER: Duration = Duration::from_millis(10);
/// Silence shrinks batches no further than this, since it is mostly an outage.
const TIMED_OUT_BATCH_VIEWS_MIN: usize = 6;
const BATCH_BYTES_MAX: usize = 128 << 10;
/// How long a chain that has no Multicall3 is believed to have none.
const MULTICALL_RECHECK: Duration = Duration::from_secs(600);

pub enum Grant {
    /// Make the request yourself, now.
    Turn(Turn),
    /// Your views were answered in a batch.
    Answers(Answers),
    /// The batch came to nothing. Queue again.
    Again,
    /// Your views cannot be answered in a batch.
    Alone,
    Failed(Failure),
}

/// Views that may go in a batch. They stay together.
#[derive(Clone)]
pub struct Batchable {
    pub key: BatchKey,
    pub views: Vec<View>,
}

struct Job {
    batchable: Option<Batchable>,
    grant: oneshot::Sender<Grant>,
}

impl queue::Job for Job {
    fn is_abandoned(&self) -> bool {
        self.grant.is_closed()
    }
}

/// Counts as a request under way until it is dropped.
pub struct Turn {
    scheduler: Arc<Scheduler>,
    holder: (Priority, u64),
}

pub struct Scheduler {
    pub endpoints: Endpoints,
    state: Mutex<State>,
    wake: Notify,
    hasher: RandomState,
}

struct State {
    queues: HashMap<Priority, FairQueue<Job>>,
    rota_place: usize,
    /// By priority and owner.
    under_way: HashMap<(Priority, u64), usize>,
    next_lookup: Instant,
    /// RPCs cap the gas and size of a call, each in its own way. This halves when a batch fails, and slowly grows again.
    batch_views_max: usize,
    no_multicall_until: Instant,
    outage: Option<Unreachable>,
}

impl Drop for Turn {
    fn drop(&mut self) {
        let mut state = self.scheduler.state.lock();
        state.under_way.entry(self.holder).and_modify(|count| *count -= 1);
        state.under_way.retain(|_, count| *count > 0);
        self.scheduler.wake.notify_one();
    }
}

impl State {
    fn pop_from(&mut self, priority: Priority) -> Option<((Priority, u64), Job)> {
        let is_full = priority != Head && self.under_way.values().sum::<usize>() >= REQUESTS_AT_ONCE;
        if is_full || (priority == Lookup && Instant::now() < self.next_lookup) {
            return None;
        }
        let has_room = |owner| self.under_way.get(&(priority, owner)).is_none_or(|&n| n < REQUESTS_AT_ONCE_PER_OWNER);
        let (owner, job) = self.queues.get_mut(&priority)?.pop(has_room, |_| true)?;
        *self.under_way.entry((priority, owner)).or_default() += 1;
        if priority == Lookup {
            self.next_lookup = Instant::now() + LOOKUP_INTERVAL;
        }
        Some(((priority, owner), job))
    }

    fn pop(&mut self) -> Option<((Priority, u64), Job)> {
        self.pop_from(Head).or_else(|| {
            (0..PRIORITY_CYCLE.len()).find_map(|_| {
                self.rota_place = (self.rota_place + 1) % PRIORITY_CYCLE.len();
                self.pop_from(PRIORITY_CYCLE[self.rota_place])
            })
        })
    }

    /// Further jobs that can share a batch with `first`.
    fn fill_batch(&mut self, priority: Priority, first: &Batchable) -> Vec<Job> {
        let size = |it: &Batchable| (it.views.len(), it.views.iter().map(|view| view.data.len()).sum::<usize>());
        let views_max = self.batch_views_max.min(first.key.views_max());
        let (mut views, mut bytes) = size(first);
        let mut jobs = Vec::new();
        let queue = self.queues.entry(priority).or_default();
        while views < views_max && bytes < BATCH_BYTES_MAX {
            let fits = |job: &Job| job.batchable.as_ref().is_some_and(|it| it.key == first.key);
            let Some((_, job)) = queue.pop(|_| true, fits) else { break };
            let added = job.batchable.as_ref().map_or((0, 0), size);
            (views, bytes) = (views + added.0, bytes + added.1);
            jobs.push(job);
        }
        jobs
    }
}

impl Scheduler {
    pub fn new(endpoints: Endpoints) -> Scheduler {
        let now = Instant::now();
        let state = State {
            queues: HashMap::new(),
            rota_place: 0,
            under_way: HashMap::new(),
            next_lookup: now,
            batch_views_max: usize::MAX,
            no_multicall_until: now,
            outage: None,
        };
        Scheduler { endpoints, state: Mutex::new(state), wake: Notify::new(), hasher: RandomState::new() }
    }

    pub fn outage(&self) -> Option<Unreachable> {
        self.state.lock().outage.clone()
    }

    /// During an outage nothing queues. Otherwise a backlog would drain at the pace of time-outs.
    pub fn set_outage(&self, outage: Option<Unreachable>) {
        let mut state = self.state.lock();
        if outage.is_some() {
            state.queues.clear();
        }
        state.outage = outage;
    }

    pub fn may_batch(&self) -> bool {
        self.state.lock().no_multicall_until <= Instant::now()
    }

    pub async fn queue(&self, queue_key: &QueueKey, batchable: Option<Batchable>) -> Grant {
        let place = queue_key.stream.as_ref().map(|stream| Place {
            owner: self.hasher.hash_one(stream.owner()),
            stream: self.hasher.hash_one((stream, queue_key.is_for_request)),
        });
        let (grant, granted) = oneshot::channel();
        {
            let mut state = self.state.lock();
            if let Some(Unreachable(cause)) = &state.outage {
                return Grant::Failed(Failure::NoAnswer(cause.clone()));
            }
            state
                .queues
                .entry(queue_key.priority)
                .or_default()
                .push(place.unwrap_or_default(), Job { batchable, grant });
        }
        self.wake.notify_one();
        granted.await.unwrap_or(Grant::Again)
    }

    /// Never returns.
    pub async fn run(self: Arc<Self>) {
        loop {
            self.endpoints.pace.wait().await;
            let next = self.state.lock().pop();
            let Some((holder, job)) = next else {
                self.wait_for_work().await;
                continue;
            };
            self.endpoints.pace.charge();
            let turn = Turn { scheduler: self.clone(), holder };
            let Some(first) = job.batchable.as_ref().filter(|_| self.may_batch()) else {
                let _ = job.grant.send(Grant::Turn(turn));
                continue;
            };
            if holder.0 == Background {
                sleep(LINGER).await;
            }
            let key = first.key;
            let mut jobs = self.state.lock().fill_batch(holder.0, first);
            if jobs.is_empty() && first.views.len() == 1 {
                let _ = job.grant.send(Grant::Turn(turn));
                continue;
            }
            jobs.push(job);
            tokio::spawn(self.clone().answer_batch(key, jobs, turn));
        }
    }

    async fn wait_for_work(&self) {
        let has_lookups = self.state.lock().queues.get(&Lookup).is_some_and(|queue| !queue.is_empty());
        match has_lookups {
            true => drop(timeout(LOOKUP_INTERVAL / 5, self.wake.notified()).await),
            false => self.wake.notified().await,
        }
    }

    async fn answer_batch(self: Arc<Self>, key: BatchKey, jobs: Vec<Job>, _turn: Turn) {
        let groups: Vec<_> = jobs.iter().flat_map(|job| &job.batchable).map(|batchable| &batchable.views).collect();
        let counts: Vec<usize> = groups.iter().map(|views| views.len()).collect();
        let views = counts.iter().sum();
        let params = key.call_params(&multicall::encode(groups.into_iter().flatten()), views);
        let outcome = self.endpoints.request::<HexBytes>("eth_call", &params, Refusal::IsExpected).await;

        let for_all = |grant: &dyn Fn() -> Grant| counts.iter().map(|_| grant()).collect::<Vec<_>>();
        let mut state = self.state.lock();
        let grants = match outcome.map(|data| multicall::decode(key, &data, &counts)) {
            Ok(Some(answers)) => {
                state.batch_views_max = state.batch_views_max.max(views + views / 4 + 1);
                answers.into_iter().map(|answers| answers.map_or(Grant::Alone, Grant::Answers)).collect()
            }
            Ok(None) => {
                // An old block may be from before it was deployed.
                if key.at == At::Latest {
                    state.no_multicall_until = Instant::now() + MULTICALL_RECHECK;
                }
                for_all(&|| Grant::Alone)
            }
            Err(Failure::RateLimited(_)) => for_all(&|| Grant::Again),
            // A stranger's contract can make its batch fail at will, which must not shrink everyone's.
            Err(Failure::Reverted(_) | Failure::Refused(_)) if jobs.len() == 1 || key.stranger.is_some() => {
                for_all(&|| Grant::Alone)
            }
            Err(Failure::Reverted(_) | Failure::Refused(_)) => {
                state.batch_views_max = state.batch_views_max.min(views / 2);
                for_all(&|| Grant::Again)
            }
            Err(failure) => {
                // It may have been too much to answer in time.
                if key.stranger.is_none() && views >= 2 * TIMED_OUT_BATCH_VIEWS_MIN {
                    state.batch_views_max = state.batch_views_max.min(views / 2);
                }
                for_all(&|| Grant::Failed(failure.clone()))
            }
        };
        drop(state);
        jobs.into_iter().zip(grants).for_each(|(job, grant)| drop(job.grant.send(grant)));
    }
}
