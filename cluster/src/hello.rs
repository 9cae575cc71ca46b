//! What a member says of itself to whoever asks.

use std::{sync::Arc, time::UNIX_EPOCH};

use pombal_proto::archive::{FORMAT, HelloResponse};
use pombal_store::Store;

use crate::{folder::Folder, presence::Presence, raft::membership_to_pb, raft_node::RaftNode, spool::Spool};

pub struct HelloSource {
    /// `cluster.peers`, sorted. Empty for a single member.
    pub listed_peers: Vec<String>,
    pub node: RaftNode,
    pub folder: Arc<Folder>,
    pub store: Arc<Store>,
    pub spool: Arc<Spool>,
    pub presence: Arc<Presence>,
}

impl HelloSource {
    pub fn hello(&self) -> HelloResponse {
        let applied = *self.store.applied().borrow();
        let own = self.presence.own();
        HelloResponse {
            identity: Some(self.folder.identity()),
            format_max: FORMAT,
            peers: self.listed_peers.clone(),
            applied: applied.index,
            has_log: self.node.has_log(),
            membership: Some(membership_to_pb(self.node.membership().membership())),
            leader: self.node.leader_id().unwrap_or(0),
            retired: self.store.progress(|progress| progress.retired.clone()),
            note: own.note,
            spool_bytes: self.spool.bytes(),
            disk_pressure: own.disk_pressure,
            active_format: applied.format,
            clock: UNIX_EPOCH.elapsed().ok().map(|time| time.as_millis() as u64),
            observations: own.observations,
        }
    }
}
