//! What a member says of its work with the bucket.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use pombal_proto::archive::{BucketReport, FIRST_FORMAT};
use pombal_store::{Applied, BucketError};

use super::leadership::Leadership;
use crate::{
    raft_node::RaftNode,
    worker::{WorkError, Worked},
};

/// With more, the newest waiting indexes seem a little younger than they are.
const MARKS_MAX: usize = 256;

pub struct BucketState {
    node: RaftNode,
    leadership: Mutex<Option<Arc<Leadership>>>,
    /// By the name of the worker that has met it, with when it first did.
    problems: Mutex<BTreeMap<&'static str, (String, Instant)>>,
    claim_seen: AtomicU64,
    changes: Mutex<Backlog>,
    erasures: Mutex<Backlog>,
}

/// Log indexes that wait for something, and since when.
#[derive(Default)]
struct Backlog(VecDeque<(u64, Instant)>);

impl Backlog {
    /// The age of the oldest index up to `newest` that is beyond `done`.
    fn age(&mut self, newest: u64, done: u64) -> Duration {
        if self.0.len() < MARKS_MAX && self.0.back().is_none_or(|&(index, _)| index < newest) {
            self.0.push_back((newest, Instant::now()));
        }
        self.0.retain(|&(index, _)| index > done);
        self.0.front().map_or(Duration::ZERO, |(_, at)| at.elapsed())
    }
}

pub fn bucket_error(error: &WorkError) -> Option<&BucketError> {
    error.downcast_ref().or_else(|| BucketError::of(error.downcast_ref()?))
}

impl BucketState {
    pub fn new(node: RaftNode) -> BucketState {
        BucketState {
            node,
            leadership: Mutex::default(),
            problems: Mutex::default(),
            claim_seen: AtomicU64::new(0),
            changes: Mutex::default(),
            erasures: Mutex::default(),
        }
    }

    /// `None` unless this member leads, and has taken the bucket over in this term.
    pub fn leadership(&self) -> Option<Arc<Leadership>> {
        self.leadership.lock().clone().filter(|leadership| self.node.is_leader() && leadership.vote == self.node.vote())
    }

    pub(super) fn set_leadership(&self, leadership: Option<Arc<Leadership>>) {
        *self.leadership.lock() = leadership;
    }

    pub(super) fn claim_seen(&self) -> u64 {
        self.claim_seen.load(Ordering::Relaxed)
    }

    pub(super) fn set_claim_seen(&self, id: u64) {
        self.claim_seen.store(id, Ordering::Relaxed);
    }

    /// For the outcome of each unit of work. A lost election or a read that a scrub broke is not the bucket's problem.
    pub(super) fn note(&self, worker: &'static str, outcome: Result<Worked, WorkError>) -> Result<Worked, WorkError> {
        let mut problems = self.problems.lock();
        match outcome.as_ref().map_err(bucket_error) {
            Ok(Worked::Nothing) => _ = problems.remove(worker),
            Ok(_) if problems.remove(worker).is_some() => tracing::info!(worker, "the bucket works again"),
            Err(Some(error)) => {
                let since = problems.get(worker).map(|(_, since)| *since).unwrap_or_else(|| {
                    tracing::warn!(worker, "{error}");
                    Instant::now()
                });
                problems.insert(worker, (error.to_string(), since));
            }
            _ => {}
        }
        outcome
    }

    /// The one that has lasted longest, and for how long.
    pub(super) fn problem(&self) -> Option<(String, Duration)> {
        self.problems
            .lock()
            .values()
            .min_by_key(|(_, since)| *since)
            .map(|(text, since)| (text.clone(), since.elapsed()))
    }

    /// Whether a scrub of the log up to `index` would take entries that this member has yet to ship.
    pub fn is_shipping(&self, index: u64) -> bool {
        self.problem().is_none() && self.leadership().is_some_and(|leadership| leadership.backup.lock().read < index)
    }

    pub fn report(&self, applied: Applied) -> BucketReport {
        let [restorable, scrubbed] = match self.leadership() {
            Some(leadership) => {
                let backup = leadership.backup.lock();
                [backup.restorable(), backup.scrubbed()]
            }
            None if self.node.is_leader() && applied.format > FIRST_FORMAT => [0, 0],
            None => [u64::MAX, u64::MAX],
        };
        BucketReport {
            claim_seen: self.claim_seen(),
            problem: self.problem().map(|(text, _)| text).unwrap_or_default(),
            backup_age_seconds: self.changes.lock().age(applied.changed_at, restorable).as_secs(),
            unscrubbed_seconds: self.erasures.lock().age(applied.erased_at, scrubbed).as_secs(),
        }
    }
}
