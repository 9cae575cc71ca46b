//! What Raft's calls to one other member need.

use std::sync::Arc;

use parking_lot::Mutex;
use pombal_proto::archive::Route;
use tonic::Status;

use super::{
    dialler::{Client, Dialler, Traffic},
    route,
    transfers::Transfers,
};
use crate::{
    folder::Folder,
    raft::{LogId, Vote},
};

/// The newest entry that a follower has acknowledged, and to which of our leaderships.
pub type Acknowledged = Arc<Mutex<Option<(Vote, LogId)>>>;

pub struct Link {
    pub member_id: u64,
    pub address: String,
    pub dialler: Arc<Dialler>,
    pub folder: Arc<Folder>,
    pub transfers: Arc<Transfers>,
    /// Shared by all links to this member.
    pub acknowledged: Acknowledged,
}

impl Link {
    pub fn route(&self) -> Option<Route> {
        route::to(&self.folder, self.member_id)
    }

    pub fn client(&self, traffic: Traffic) -> Result<Client, Status> {
        self.dialler.client(&self.address, traffic)
    }
}
