//! From the overlay to the archive: every message is stored, or dropped by a rule and counted.
//!
//! Messages are checked in batches off the async threads. Each survivor then goes its own way through the chain and
//! into the log, so a slow answer about one holds up no other. When too many bytes are under way we stop reading the
//! overlay, which slows the senders; being busy is never a reason to drop a message or to skip a check.
//!
//! A message that has to wait for the chain gives those bytes back, and moves to its owner's share of the waiting
//! room. Otherwise one stream's flood of strangers would stop the overlay being read for everyone.
//!
//! Where another member listens first, a message waits a moment, and goes on only if our replica still lacks it.

mod group;

use std::{
    num::NonZero,
    pin::pin,
    sync::Arc,
    task::Poll,
    time::{Duration, Instant},
};

use futures::{FutureExt, StreamExt, future::Fuse, poll, stream::FuturesUnordered};
use parking_lot::Mutex;
use pombal_cluster::{Appended, Catalog, Cluster, HeldFile, HeldRows};
use pombal_overlay::{Inbox, Received};
use pombal_proto::{Message, StreamId, archive::RowOutcome, memory::Share};
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::{sleep, timeout},
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use self::group::Group;
use crate::{
    access::{AccessChecker, Authorship, REFUSAL_LIFETIME},
    agreed::AgreedSettings,
    clock,
    config::Config,
    deferred::Deferred,
    facts::OnDemand,
    fair_shares::{FairShares, Reservation},
    policy::{
        deferral::{DEFERRAL, Wait},
        ingest::{Candidate, Refusal, Verdict, Window, check_locally, label_of},
    },
    quota_guard::QuotaGuard,
    streams::Streams,
};

/// What a message under way costs beyond its own bytes.
const MESSAGE_OVERHEAD_BYTES: usize = 2048;
const BATCH_BYTES: usize = 256 << 10;
/// Our RPC may be a block behind the publisher's, so a no is asked once more after this long.
const SECOND_ASKING_DELAY: Duration = Duration::from_secs(5);
/// A message that was this old at the first answer has given our RPC time enough.
const SECOND_ASKING_AGE_MAX: Duration = Duration::from_secs(10);
/// When the member stops, messages that are still waiting after this long go to disk.
const STOP_TIMEOUT: Duration = Duration::from_secs(6);
const HELD_FILES_INTERVAL: Duration = Duration::from_millis(100);
/// What the messages of one held file can cost beyond their own bytes.
const HELD_FILE_OVERHEAD_BYTES: u64 = 1 << 20;

/// Each message with its share of the bytes under way.
type Batch = Vec<(Option<OwnedSemaphorePermit>, Received)>;

pub struct Ingest {
    cluster: Cluster,
    streams: Streams,
    checker: Arc<AccessChecker>,
    on_demand: Arc<OnDemand>,
    settings: AgreedSettings,
    assignments_stream: StreamId,
    deferred: Deferred,
    last_turned_up: Mutex<Option<Instant>>,
    quota_guard: QuotaGuard,
    cores: Arc<Semaphore>,
    /// One permit a byte.
    under_way: Arc<Semaphore>,
    waiting: FairShares<Group>,
    /// Where messages wait that have no room in `waiting`.
    held: Arc<HeldRows>,
    /// Cancelled when nothing may wait in memory any longer.
    stopping: CancellationToken,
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
        checker: Arc<AccessChecker>,
        on_demand: Arc<OnDemand>,
        deferred: Deferred,
        quota_guard: QuotaGuard,
        config: &Config,
    ) -> Ingest {
        Ingest {
            held: cluster.held_rows(),
            settings: AgreedSettings::new(cluster.clone(), config),
            assignments_stream: pombal_chain::assignments_stream(cluster.provider()),
            cluster,
            streams,
            checker,
            on_demand,
            deferred,
            last_turned_up: None.into(),
            quota_guard,
            cores: Arc::new(Semaphore::new(std::thread::available_parallelism().map_or(1, NonZero::get))),
            under_way: Arc::new(Semaphore::new(config.memory.of(Share::Ingest))),
            waiting: FairShares::new(
                config.memory.of(Share::Waiting) as u64,
                metrics::gauge!("pombal_ingest_waiting_bytes", "place" => "memory"),
            ),
            stopping: CancellationToken::new(),
            tasks: TaskTracker::new(),
        }
    }

    /// Returns once the overlay has shut down and everything it delivered has been dealt with.
    pub async fn run(self, inbox: Inbox) {
        let ingest = Arc::new(self);
        tokio::select! {
            () = ingest.receive(inbox) => {}
            () = ingest.take_back_held() => {}
        }
        ingest.tasks.close();
        let _ = timeout(STOP_TIMEOUT, ingest.tasks.wait()).await;
        ingest.stopping.cancel();
        ingest.tasks.wait().await;
        // A failure has been reported as a fault already, which stops the member.
        let _ = ingest.held.sync().await;
    }

    async fn receive(self: &Arc<Self>, mut inbox: Inbox) {
        while let Some(first) = inbox.recv().await {
            let mut bytes = cost(&first.bytes);
            let mut batch = vec![first];
            while (bytes as usize) < BATCH_BYTES
                && let Some(next) = inbox.try_recv()
            {
                bytes += cost(&next.bytes);
                batch.push(next);
            }
            let Ok(mut budget) = self.under_way.clone().acquire_many_owned(bytes).await else { break };
            let paid = batch.into_iter().map(|message| (budget.split(cost(&message.bytes) as usize), message));
            let (later, now) = paid.partition(|(_, message)| self.deferred.contains(&message.part));
            self.clone().check_off_thread(now).await;
            if !Batch::is_empty(&later) {
                self.tasks.spawn(self.clone().defer(later));
            }
        }
    }

    async fn defer(self: Arc<Self>, mut batch: Batch) {
        let log_index = || self.cluster.with_catalog(Catalog::log_index);
        for rounds in 1.. {
            let before = log_index();
            let count = batch.len();
            sleep(DEFERRAL).await;
            let core = self.cores.acquire().await;
            let ingest = self.clone();
            let sorted = tokio::task::spawn_blocking(move || ingest.still_lacking(batch)).await;
            drop(core);
            let strangers;
            (batch, strangers) = sorted.unwrap_or_default();
            if batch.len() + strangers.len() < count {
                *self.last_turned_up.lock() = Some(Instant::now());
            }
            // The first listener may well have refused these, and then they would never turn up.
            self.clone().check_off_thread(strangers).await;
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

    /// The messages that this replica lacks: those of known publishers, and the others. This reads the disk.
    fn still_lacking(&self, batch: Batch) -> (Batch, Batch) {
        let mut known = Batch::new();
        let mut strangers = Batch::new();
        for (share, received) in batch {
            match Message::parse(received.bytes.clone()) {
                Ok(message) if self.cluster.blocking_holds(&message) => count("duplicate"),
                Ok(it) if self.checker.is_known_publisher(&it.part.stream, &it.publisher) => {
                    known.push((share, received))
                }
                _ => strangers.push((share, received)),
            }
        }
        (known, strangers)
    }

    /// Returns once the checking has begun.
    async fn check_off_thread(self: Arc<Self>, batch: Batch) {
        if !batch.is_empty() {
            let core = self.cores.clone().acquire_owned().await;
            self.tasks.clone().spawn_blocking(move || {
                let window = self.settings.rules().window;
                let checked =
                    batch.into_iter().filter_map(|(share, message)| Some((self.check(message, &window)?, share)));
                // One task wakes the runtime once, and its rows reach the writer together.
                let admissions: FuturesUnordered<_> =
                    checked.map(|(candidate, share)| self.clone().admit(candidate, share)).collect();
                self.tasks.spawn(admissions.collect::<()>());
                drop(core);
            });
        }
    }

    fn check(&self, received: Received, window: &Window) -> Option<Candidate> {
        let Received { part, bytes, arrived_at } = received;
        let checked = Message::parse(bytes).map_err(|_| Refusal::Malformed).and_then(|message| {
            self.quota_guard.admit(&message.part.stream, message.bytes.len() as u64)?;
            let facts = self.streams.facts(message.part.stream.as_str());
            check_locally(message, facts.as_ref(), clock::millis_at(arrived_at), window)
        });
        match checked.map(|candidate| (candidate.to_row(false), candidate)) {
            Ok((row, _)) if self.quota_guard.is_author_blocked(&row) => refuse(&part, Refusal::Blocked),
            Ok((row, _)) if self.cluster.blocking_has_erased(&row) => count("erased"),
            Ok((_, candidate)) => return Some(candidate),
            // The members hear each other acknowledge assignments there.
            Err(Refusal::NotAssigned | Refusal::NotListed) if part.stream == self.assignments_stream => {}
            Err(refusal) => refuse(&part, refusal),
        }
        None
    }

    async fn admit(self: Arc<Self>, candidate: Candidate, share: Option<OwnedSemaphorePermit>) {
        let author = Authorship::of(&candidate.message, &candidate.signed);
        self.on_demand.note_message(&author.stream);
        let mut asking = pin!(self.checker.judge_arrival(&author).fuse());
        let answer = poll!(&mut asking);
        if let Poll::Ready(verdict @ (Verdict::Store | Verdict::StoreUnverified)) = answer {
            return self.carry_out(&candidate, verdict).await;
        }

        let group = Group::new(author.stream.owner(), self.checker.is_known_author(&author));
        let Some(_place) = self.waiting.reserve(group, cost(&candidate.message.bytes).into()) else {
            // Its question must not keep a place in the RPC's queue.
            asking.set(Fuse::terminated());
            return match answer {
                // A second asking is not worth the disk.
                Poll::Ready(refusal) => self.carry_out(&candidate, refusal).await,
                Poll::Pending => self.hold(group, &candidate).await,
            };
        };
        drop(share);
        let judging = async {
            let first = if let Poll::Ready(verdict) = answer { verdict } else { asking.await };
            self.ask_again_if_refused(first, &author, candidate.arrived_at).await
        };
        match self.stopping.run_until_cancelled(judging).await {
            Some(verdict) => self.carry_out(&candidate, verdict).await,
            None => self.hold(group, &candidate).await,
        }
    }

    async fn ask_again_if_refused(&self, first: Verdict, author: &Authorship, arrived_at: u64) -> Verdict {
        let age = Duration::from_millis(clock::now_millis().saturating_sub(arrived_at));
        if !matches!(first, Verdict::Refuse(_)) || age > SECOND_ASKING_AGE_MAX {
            return first;
        }
        // No sooner than the first answer is forgotten.
        sleep(SECOND_ASKING_DELAY.saturating_sub(age).max(REFUSAL_LIFETIME)).await;
        Box::pin(self.checker.judge_arrival(author)).await
    }

    async fn hold(&self, group: Group, candidate: &Candidate) {
        match self.held.hold(group.0, candidate.to_row(false)).await {
            Ok(true) => {}
            Ok(false) => count("waiting_full"),
            Err(_) => count("stopped"),
        }
    }

    /// Judges the messages that wait on disk, one file of each group at a time. Never returns.
    async fn take_back_held(self: &Arc<Self>) {
        loop {
            metrics::gauge!("pombal_ingest_waiting_bytes", "place" => "disk").set(self.held.bytes() as f64);
            if self.held.bytes() == 0 {
                self.held.waiting().await;
            }
            for file in timeout(HELD_FILES_INTERVAL, self.held.waiting()).await.unwrap_or_default() {
                let group = Group(file.group).of_held();
                let bytes = file.bytes + HELD_FILE_OVERHEAD_BYTES;
                if !self.waiting.has(group)
                    && let Some(place) = self.waiting.reserve(group, bytes)
                {
                    self.tasks.spawn(self.clone().judge_held(file, place));
                }
            }
            sleep(HELD_FILES_INTERVAL).await;
        }
    }

    /// If the member stops meanwhile, the file stays, and is judged again after the next start.
    async fn judge_held(self: Arc<Self>, file: HeldFile, _place: Reservation<Group>) {
        let Ok(rows) = self.held.take(file).await else { return };
        let core = self.cores.acquire().await;
        let verify = move || rows.into_iter().filter_map(Candidate::from_row).collect::<Vec<_>>();
        let Ok(candidates) = tokio::task::spawn_blocking(verify).await else { return };
        drop(core);
        let judge = async |candidate: Candidate| {
            let author = Authorship::of(&candidate.message, &candidate.signed);
            let first = self.checker.judge_arrival(&author).await;
            let verdict = self.ask_again_if_refused(first, &author, candidate.arrived_at).await;
            self.carry_out(&candidate, verdict).await;
        };
        let all = candidates.into_iter().map(judge).collect::<FuturesUnordered<_>>().collect::<()>();
        if self.stopping.run_until_cancelled(all).await.is_some() {
            let _ = self.held.release(file).await;
        }
    }

    async fn carry_out(&self, candidate: &Candidate, verdict: Verdict) {
        let unverified = match verdict {
            Verdict::Store => false,
            Verdict::StoreUnverified => true,
            Verdict::Refuse(refusal) => return refuse(&candidate.message.part, refusal),
        };
        let appended = self.cluster.append(candidate.to_row(unverified)).await;
        let waited = Duration::from_millis(clock::now_millis().saturating_sub(candidate.arrived_at));
        metrics::histogram!("pombal_ingest_seconds").record(waited);
        count(match appended {
            Ok(Appended::Committed(RowOutcome::Stored | RowOutcome::Replaced)) if unverified => "stored_unverified",
            Ok(Appended::Committed(outcome)) => label_of(outcome),
            Ok(Appended::Spooled) => "spooled",
            Ok(Appended::SpoolFull) => "spool_full",
            Err(_) => "stopped",
        });
    }
}

fn refuse(part: &pombal_proto::StreamPart, refusal: Refusal) {
    tracing::debug!(part = ?part.to_string(), reason = refusal.label(), "dropped a message");
    count(refusal.label());
}
