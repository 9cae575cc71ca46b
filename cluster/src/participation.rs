//! Whether this member takes its part in the cluster.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use pombal_proto::archive::Trouble;
use tokio::sync::watch;

use crate::id::Id;

/// Eight heartbeats.
const CUT_OFF_AFTER: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Participation {
    /// The cluster into which this member has to merge what it knows. Once set, it stays.
    destination: watch::Sender<Option<Id>>,
    is_placed: AtomicBool,
    /// It leads no majority, or applies nothing although others are further on.
    is_stalled: AtomicBool,
    leader_heard_at: Mutex<Option<Instant>>,
}

impl Participation {
    /// From now on this member serves nothing, and takes no part in Raft.
    pub fn leave(&self, destination: Id, reason: &str) {
        if self.destination.send_if_modified(|it| it.is_none() && it.replace(destination).is_none()) {
            tracing::warn!("{reason}; it serves nothing until it has merged what it knows into cluster {destination}");
        }
    }

    pub fn has_left(&self) -> bool {
        self.destination.borrow().is_some()
    }

    /// Waits until this member has left, and returns the cluster that it has to merge into.
    pub async fn left(&self) -> Id {
        let mut changes = self.destination.subscribe();
        // It cannot fail, since `self` holds the sender.
        changes.wait_for(Option::is_some).await.ok().and_then(|it| *it).unwrap_or(Id(0))
    }

    /// Whether the log has it at its address, as a voter if it is meant to be one, and in place of its former self.
    pub fn is_placed(&self) -> bool {
        self.is_placed.load(Ordering::Relaxed)
    }

    pub fn set_placed(&self) {
        self.is_placed.store(true, Ordering::Relaxed);
    }

    pub fn set_stalled(&self, is_stalled: bool) {
        self.is_stalled.store(is_stalled, Ordering::Relaxed);
    }

    pub fn trouble(&self, is_leader: bool) -> Trouble {
        let is_cut_off = !is_leader && !self.has_heard_leader_within(CUT_OFF_AFTER);
        match (self.has_left(), is_cut_off || self.is_stalled.load(Ordering::Relaxed)) {
            (true, _) => Trouble::Merging,
            (false, true) => Trouble::Stalled,
            (false, false) => Trouble::None,
        }
    }

    pub fn note_leader_heard(&self) {
        *self.leader_heard_at.lock() = Some(Instant::now());
    }

    pub fn has_heard_leader_within(&self, time: Duration) -> bool {
        self.leader_heard_at.lock().is_some_and(|at| at.elapsed() < time)
    }
}
