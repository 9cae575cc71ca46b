//! The streams whose state has to be read again, and the reading of it.

use std::{
    collections::{HashMap, VecDeque, hash_map::Entry},
    time::Duration,
};

use backon::{BackoffBuilder, ExponentialBuilder};
use futures::{StreamExt, stream};
use parking_lot::Mutex;
use pombal_chain::Priority;
use pombal_proto::StreamId;
use tokio::{
    sync::Notify,
    time::{Instant, sleep},
};

use super::{Duty, Follower};
use crate::facts::Reason;

/// As many as one call through Multicall3 reads.
const READINGS_AT_ONCE: usize = 100;
const RETRY: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(250))
    .with_max_delay(Duration::from_secs(30))
    .without_max_times();
const OUTAGE_POLL: Duration = Duration::from_millis(250);
/// How long a node that lacks an event's block is waited for. A reorganisation may have taken that block away.
const LAG_PATIENCE: Duration = Duration::from_secs(60);
const COMPARISON_INTERVAL: Duration = Duration::from_secs(20 * 60);
const COMPARISON_INTERVAL_MIN: Duration = Duration::from_secs(60);

/// Why a stream is stale.
#[derive(Clone, Copy)]
pub struct Mark {
    pub reason: Reason,
    /// A reading of an older block does not settle it.
    pub block: u64,
    /// It is not known to be assigned, and may be. Until it has been read, the search is not complete.
    pub is_new: bool,
}

/// It holds each stream once. Strangers can add to it only by transactions.
#[derive(Default)]
pub struct StaleStreams {
    queue: Mutex<Queue>,
    has_more: Notify,
}

#[derive(Default)]
struct Queue {
    order: VecDeque<StreamId>,
    marks: HashMap<StreamId, Mark>,
    /// Those that are being read count too.
    new_streams: usize,
}

impl StaleStreams {
    pub fn add(&self, id: StreamId, mark: Mark) {
        let Queue { order, marks, new_streams } = &mut *self.queue.lock();
        let old = match marks.entry(id) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                // New streams first, since their messages are being missed.
                if mark.is_new {
                    order.push_front(entry.key().clone())
                } else {
                    order.push_back(entry.key().clone())
                }
                entry.insert(Mark { is_new: false, ..mark })
            }
        };
        *new_streams += usize::from(mark.is_new && !old.is_new);
        *old = Mark {
            reason: old.reason.max(mark.reason),
            block: old.block.max(mark.block),
            is_new: old.is_new || mark.is_new,
        };
        self.has_more.notify_one();
    }

    pub fn new_streams(&self) -> usize {
        self.queue.lock().new_streams
    }

    async fn next(&self) -> (StreamId, Mark) {
        loop {
            let next = {
                let mut queue = self.queue.lock();
                queue.order.pop_front().and_then(|id| queue.marks.remove_entry(&id))
            };
            match next {
                Some(next) => return next,
                None => self.has_more.notified().await,
            }
        }
    }
}

impl Follower {
    pub(super) async fn refresh_stale(&self) {
        tokio::join!(self.work_off(&self.urgent, Priority::Known), self.work_off(&self.backlog, Priority::Background));
    }

    async fn work_off(&self, stale: &StaleStreams, priority: Priority) {
        let refresh = async |(id, mark): (StreamId, Mark)| {
            self.refresh(&id, mark, priority).await;
            stale.queue.lock().new_streams -= usize::from(mark.is_new);
        };
        stream::repeat(()).then(|()| stale.next()).for_each_concurrent(READINGS_AT_ONCE, refresh).await;
    }

    /// Tries until it succeeds.
    async fn refresh(&self, id: &StreamId, mark: Mark, priority: Priority) {
        let started = Instant::now();
        for pause in RETRY.build() {
            while self.registry.outage().is_some() {
                sleep(OUTAGE_POLL).await;
            }
            match self.reader.refresh(id, mark.reason, priority).await {
                Ok(block) if block >= mark.block || started.elapsed() > LAG_PATIENCE => return,
                Ok(_) => {}
                Err(cause) => tracing::debug!(stream = ?id.as_str(), "cannot read a stream's state: {cause}"),
            }
            sleep(pause).await;
        }
    }

    /// Reads every stream's state a few times an hour, and sooner if events may have been missed.
    pub(super) async fn compare_catalog(&self) {
        let mut last: Option<Instant> = None;
        loop {
            sleep(self.poll_interval).await;
            let mut state = self.state.lock();
            let interval = if state.wants_comparison { COMPARISON_INTERVAL_MIN } else { COMPARISON_INTERVAL };
            if state.duty == Duty::Follow && last.is_none_or(|last| last.elapsed() >= interval) {
                let streams = self.streams.all();
                let mark = Mark { reason: Reason::Check, block: state.head.unwrap_or(0), is_new: false };
                streams.keys().for_each(|id| self.backlog.add(id.clone(), mark));
                state.wants_comparison = false;
                // Nothing has been spent on an empty catalog, so the next comparison need not wait.
                last = (!streams.is_empty()).then(Instant::now);
            }
        }
    }
}
