//! From the overlay to the archive: every message is stored, or dropped by a rule and counted.
//!
//! Messages are checked in batches off the async threads. Each survivor then goes its own way through the chain and
//! into the log, so a slow answer about one holds up no other. When too many bytes are under way we stop reading the
//! overlay, which slows the senders; being busy is never a reason to drop a message or to skip a check.

use std::{num::NonZero, sync::Arc, time::Duration};

use pombal_cluster::Cluster;
use pombal_overlay::{Inbox, Received};
use pombal_proto::{Message, archive::RowOutcome};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::task::TaskTracker;

use crate::{
    authority::{Authority, REFUSAL_LIFETIME},
    clock,
    policy::ingest::{Candidate, Refusal, Verdict, Window, check_locally},
    streams::Streams,
};

const UNDER_WAY_BYTES_MAX: usize = 32 << 20;
/// Refused messages wait for their second asking in a budget of their own, so that a flood of them blocks nobody.
const DOUBTED_BYTES_MAX: usize = 16 << 20;
/// What a message under way costs beyond its own bytes.
const MESSAGE_OVERHEAD_BYTES: usize = 2048;
const BATCH_BYTES: usize = 256 << 10;
/// Our RPC may be a block behind the publisher's, so a no is asked once more after this long.
const SECOND_ASKING_DELAY: Duration = Duration::from_secs(5);

const _: () = assert!(REFUSAL_LIFETIME.as_millis() < SECOND_ASKING_DELAY.as_millis());

pub struct Ingest {
    cluster: Cluster,
    streams: Streams,
    authority: Arc<Authority>,
    window: Window,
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
    pub fn new(cluster: Cluster, streams: Streams, authority: Arc<Authority>, window: Window) -> Ingest {
        let doubted = Semaphore::new(DOUBTED_BYTES_MAX);
        Ingest { cluster, streams, authority, window, doubted, tasks: TaskTracker::new() }
    }

    /// Returns once the overlay has shut down and everything it delivered has been dealt with.
    pub async fn run(self, mut inbox: Inbox) {
        let ingest = Arc::new(self);
        let under_way = Arc::new(Semaphore::new(UNDER_WAY_BYTES_MAX));
        let cores = Arc::new(Semaphore::new(std::thread::available_parallelism().map_or(1, NonZero::get)));
        while let Some(first) = inbox.recv().await
            && let Ok(core) = cores.clone().acquire_owned().await
        {
            let mut bytes = cost(&first.bytes);
            let mut batch = vec![first];
            while (bytes as usize) < BATCH_BYTES
                && let Some(next) = inbox.try_recv()
            {
                bytes += cost(&next.bytes);
                batch.push(next);
            }
            let Ok(budget) = under_way.clone().acquire_many_owned(bytes).await else { break };
            let checker = ingest.clone();
            ingest.tasks.spawn_blocking(move || {
                checker.check(batch, budget);
                drop(core);
            });
        }
        ingest.tasks.close();
        ingest.tasks.wait().await;
    }

    fn check(self: Arc<Self>, batch: Vec<Received>, mut budget: OwnedSemaphorePermit) {
        for Received { part, bytes, arrived_at } in batch {
            let share = budget.split(cost(&bytes) as usize);
            let checked = Message::parse(bytes).map_err(|_| Refusal::Malformed).and_then(|message| {
                let facts = self.streams.facts(message.part.stream.as_str());
                check_locally(message, facts.as_ref(), clock::millis(arrived_at), &self.window)
            });
            match checked {
                Ok(candidate) => drop(self.tasks.spawn(self.clone().admit(candidate, share))),
                Err(refusal) => refuse(&part, refusal),
            }
        }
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
        count(match self.cluster.append(candidate.into_row(unverified)).await {
            Ok(RowOutcome::Stored | RowOutcome::Replaced) if unverified => "stored_unverified",
            Ok(RowOutcome::Stored | RowOutcome::Replaced) => "stored",
            Ok(RowOutcome::Duplicate) => "duplicate",
            Ok(RowOutcome::Erased) => "erased",
            Ok(RowOutcome::Expired) => Refusal::Expired.label(),
            Ok(RowOutcome::Invalid) => Refusal::Malformed.label(),
            Err(_) => "stopped",
        });
    }
}

fn refuse(part: &pombal_proto::StreamPart, refusal: Refusal) {
    tracing::debug!(part = ?part.to_string(), reason = refusal.label(), "dropped a message");
    count(refusal.label());
}
