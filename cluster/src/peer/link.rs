//! What Raft's calls to one other member need.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use parking_lot::Mutex;
use pombal_proto::archive::Route;
use tonic::{Code, Status};

use super::{
    dialler::{Client, Dialler, Traffic},
    route::Router,
    transfers::Transfers,
};
use crate::{
    addresses::Addresses,
    raft::{LogId, Vote},
};

/// What all links to one member share.
#[derive(Default)]
pub struct Remote {
    /// The newest entry that it has acknowledged, and to which of our leaderships.
    pub acknowledged: Mutex<Option<(Vote, LogId)>>,
    /// It has been away for so long that our newest epochs tell it nothing.
    wants_all_epochs: AtomicBool,
}

pub struct Link {
    pub member_id: u64,
    pub recorded_address: String,
    pub addresses: Arc<Addresses>,
    pub dialler: Arc<Dialler>,
    pub router: Arc<Router>,
    pub transfers: Arc<Transfers>,
    pub remote: Arc<Remote>,
}

impl Link {
    pub fn address(&self) -> String {
        self.addresses.of(self.member_id, &self.recorded_address)
    }

    pub fn route(&self) -> Option<Route> {
        match self.remote.wants_all_epochs.load(Ordering::Relaxed) {
            true => self.router.with_all_epochs(self.member_id),
            false => self.router.to(self.member_id),
        }
    }

    pub fn client(&self, traffic: Traffic) -> Result<Client, Status> {
        self.dialler.client(&self.address(), traffic)
    }

    /// For the answer to every call that has a route.
    pub fn note<T>(&self, answer: Result<T, Status>) -> Result<T, Status> {
        if answer.as_ref().is_err_and(|status| status.code() == Code::OutOfRange) {
            self.remote.wants_all_epochs.store(true, Ordering::Relaxed);
        }
        answer
    }

    /// It holds the log up to `matched`.
    pub fn note_progress(&self, matched: LogId) {
        if self.router.is_in_usual_epochs(matched.index) {
            self.remote.wants_all_epochs.store(false, Ordering::Relaxed);
        }
    }
}
