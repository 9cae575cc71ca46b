//! From the overlay to the archive: every message is stored, or dropped by a rule and counted.
//!
//! Messages are checked in batches off the async threads. Each survivor then goes its own way through the chain and
//! into the log, so a slow answer about one holds up no other. When too many bytes are under way we stop reading the
//! overlay, which slows the senders; being busy is never a reason to drop a message or to skip a check.
//!
//! Where another member listens first, a message waits a moment, and goes on only if our replica still lacks it.

use std::{
    num::NonZero,
    sync::Arc,
    time::{Duration, Instant},
};

use futures::{StreamExt, stream::FuturesUnordered};
use parking_lot::Mutex;
use pombal_cluster::{Appended, Catalog, Cluster};
use pombal_overlay::{Inbox, Received};
use pombal_proto::{Message, archive::RowOutcome, memory::Share};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::task::TaskTracker;

use crate::{
    authority::{Authority, REFUSAL_LIFETIME},
    clock,
    config::Config,
    jobs::{listen::Deferred, room::Room},
    policy::{
        deferral::{DEFERRAL, Wait},
        ingest::{Candidate, Refusal, Verdict, Window, check_locally},
    },
    streams::Streams,
};

/// What a message under way costs beyond its own bytes.
const MESSAGE_OVERHEAD_BYTES: usize = 2048;
const BATCH_BYTES: usize = 256 << 10;
/// Our RPC may be a block behind the publisher's, so a no is asked once more after this long.
const SECOND_ASKING_DELAY: Duration = Duration::from_secs(5);

const _: () = assert!(REFUSAL_LIFETIME.as_millis() < SECOND_ASKING_DELAY.as_millis());

/// Each message with its share of the bytes under way.
type Batch = Vec<(Option<OwnedSemaphorePermit>, Received)>;

pub struct Ingest {
    cluster: Cluster,
    streams: Streams,
    authority: Arc<Authority>,
    window: Window,
    deferred: Deferred,
    last_turned_up: Mutex<Option<Instant>>,
    room: Room,
    cores: Arc<Semaphore>,
    /// One permit a byte.
    under_way: Arc<Semaphore>,
    /// Refused messages wait for their second asking in a budget of their own, so that a flood of them blocks nobody.
    doubted: Semaphore,
    tasks: TaskTracker,
}

fn cost(message: &[u8]) -> u32 {
    (message.len() + MESSAGE_OVERHEAD_BYTES) as u32
}

fn count(outcome: &'static str) {
    metrics::counter!("pombal_ingest_messages_total", "outcome" => outcome).increment(1);
}

impl Ingest {
    pub fn new(
        cluster: Cluster,
        streams: Streams,
        authority: Arc<Authority>,
        deferred: Deferred,
        room: Room,
        config: &Config,
    ) -> Ingest {
        Ingest {
            cluster,
            streams,
            authority,
            window: config.window,
            deferred,
            last_turned_up: None.into(),
            room,
            cores: Arc::new(Semaphore::new(std::thread::available_parallelism().map_or(1, NonZero::get))),
            under_way: Arc::new(Semaphore::new(config.memory.of(Share::Ingest))),
            doubted: Semaphore::new(config.memory.of(Share::Doubted)),
            tasks: TaskTracker::new(),
        }
    }

    /// Returns once the overlay has shut down and everything it delivered has been dealt with.
    pub async fn run(self, mut inbox: Inbox) {
        let ingest = Arc::new(self);
        while let Some(first) = inbox.recv().await {
            let mut bytes = cost(&first.bytes);
            let mut batch = vec![first];
            while (bytes as usize) < BATCH_BYTES
                && let Some(next) = inbox.try_recv()
            {
                bytes += cost(&next.bytes);
                batch.push(next);
            }
            let Ok(mut budget) = ingest.under_way.clone().acquire_many_owned(bytes).await else { break };
            let paid = batch.into_iter().map(|message| (budget.split(cost(&message.bytes) as usize), message));
            let (later, now) = paid.partition(|(_, message)| ingest.deferred.contains(&message.part));
            ingest.clone().check_off_thread(now).await;
            if !Batch::is_empty(&later) {
                ingest.tasks.spawn(ingest.clone().defer(later));
            }
        }
        ingest.tasks.close();
        ingest.tasks.wait().await;
    }

    async fn defer(self: Arc<Self>, mut batch: Batch) {
        let log_index = || self.cluster.with_catalog(Catalog::log_index);
        for rounds in 1.. {
            let (before, count) = (log_index(), batch.len());
            tokio::time::sleep(DEFERRAL).await;
            let (_core, cluster) = (self.cores.acquire().await, self.cluster.clone());
            batch = tokio::task::spawn_blocking(move || still_lacking(&cluster, batch)).await.unwrap_or_default();
            if batch.len() < count {
                *self.last_turned_up.lock() = Some(Instant::now());
            }
            let wait = Wait {
                rounds,
                has_first: batch.iter().all(|(_, message)| self.deferred.contains(&message.part)),
                has_log_moved: log_index() != before,
                since_one_turned_up: self.last_turned_up.lock().map(|at| at.elapsed()),
            };
            if batch.is_empty() || !wait.goes_on() {
                break;
            }
        }
        self.check_off_thread(batch).await;
    }

    /// Returns once the checking has begun.
    async fn check_off_thread(self: Arc<Self>, batch: Batch) {
        if !batch.is_empty() {
            let core = self.cores.clone().acquire_owned().await;
            self.tasks.clone().spawn_blocking(move || {
                let checked = batch.into_iter().filter_map(|(share, message)| Some((self.check(message)?, share)));
                // One task wakes the runtime once, and its rows reach the writer together.
                let admissions: FuturesUnordered<_> =
                    checked.map(|(candidate, share)| self.clone().admit(candidate, share)).collect();
                self.tasks.spawn(admissions.collect::<()>());
                drop(core);
            });
        }
    }

    fn check(&self, received: Received) -> Option<Candidate> {
        let Received { part, bytes, arrived_at } = received;
        let checked = Message::parse(bytes).map_err(|_| Refusal::Malformed).and_then(|message| {
            self.room.admit(&message)?;
            let facts = self.streams.facts(message.part.stream.as_str());
            check_locally(message, facts.as_ref(), clock::millis(arrived_at), &self.window)
        });
        match checked {
            Ok(candidate) if self.cluster.blocking_has_erased(&candidate.to_row(false)) => count("erased"),
            Ok(candidate) => return Some(candidate),
            Err(refusal) => refuse(&part, refusal),
        }
        None
    }

    async fn admit(self: Arc<Self>, candidate: Candidate, mut share: Option<OwnedSemaphorePermit>) {
        let mut verdict = self.authority.judge_arrival(&candidate.message, &candidate.signed).await;
        let mut _doubt = None;
        if matches!(verdict, Verdict::Refuse(_))
            && let Ok(permit) = self.doubted.try_acquire_many(cost(&candidate.message.bytes))
        {
            _doubt = Some(permit);
            share.take();
            tokio::time::sleep(SECOND_ASKING_DELAY).await;
            verdict = self.authority.judge_arrival(&candidate.message, &candidate.signed).await;
        }
        let unverified = match verdict {
            Verdict::Store => false,
            Verdict::StoreUnverified => true,
            Verdict::Refuse(refusal) => return refuse(&candidate.message.part, refusal),
        };
        let appended = self.cluster.append(candidate.to_row(unverified)).await;
        let waited = Duration::from_millis(clock::now_millis().saturating_sub(candidate.arrived_at));
        metrics::histogram!("pombal_ingest_seconds").record(waited);
        count(match appended {
            Ok(Appended::Committed(outcome)) => match outcome {
                RowOutcome::Stored | RowOutcome::Replaced if unverified => "stored_unverified",
                RowOutcome::Stored | RowOutcome::Replaced => "stored",
                RowOutcome::Duplicate => "duplicate",
                RowOutcome::Erased => "erased",
                RowOutcome::Expired => Refusal::Expired.label(),
                RowOutcome::Blocked => Refusal::Blocked.label(),
                RowOutcome::Invalid => Refusal::Malformed.label(),
            },
            Ok(Appended::Spooled) => "spooled",
            Ok(Appended::SpoolFull) => "spool_full",
            Err(_) => "stopped",
        });
    }
}

/// This reads the disk.
fn still_lacking(cluster: &Cluster, mut batch: Batch) -> Batch {
    let is_held =
        |received: &Received| Message::parse(received.bytes.clone()).is_ok_and(|it| cluster.blocking_holds(&it));
    batch.extract_if(.., |(_, received)| is_held(received)).for_each(|_| count("duplicate"));
    batch
}

fn refuse(part: &pombal_proto::StreamPart, refusal: Refusal) {
    tracing::debug!(part = ?part.to_string(), reason = refusal.label(), "dropped a message");
    count(refusal.label());
}
