//! What a member says of itself to whoever asks.

use std::{sync::Arc, time::UNIX_EPOCH};

use pombal_proto::archive::{Declaration, FORMAT, HelloResponse};
use pombal_store::Store;

use crate::{
    bucket::BucketState, folder::Folder, log::Notes, presence::Presence, raft::membership_to_pb, raft_node::RaftNode,
    spool::Spool,
};

pub struct HelloSource {
    /// `cluster.peers`, sorted. Empty for a single member.
    pub listed_peers: Vec<String>,
    pub node: RaftNode,
    pub folder: Arc<Folder>,
    pub store: Arc<Store>,
    pub spool: Arc<Spool>,
    pub presence: Arc<Presence>,
    pub notes: Arc<Notes>,
    pub declaration: Declaration,
    pub bucket: Option<Arc<BucketState>>,
}

impl HelloSource {
    pub fn hello(&self) -> HelloResponse {
        let applied = *self.store.applied().borrow();
        let own = self.presence.own();
        let mut membership = membership_to_pb(self.node.membership().membership());
        for member in &mut membership.members {
            member.address = self.node.addresses.of(member.id, &member.address);
        }
        let mut declarations = self.store.with_catalog(|catalog| catalog.declarations().to_vec());
        declarations.retain(|declaration| declaration.member_id != self.node.id);
        declarations.push(self.declaration.clone());
        HelloResponse {
            identity: Some(self.folder.identity()),
            format_max: FORMAT,
            peers: self.listed_peers.clone(),
            applied: applied.index,
            has_log: self.node.has_log(),
            membership: Some(membership),
            leader: self.node.leader_id().unwrap_or(0),
            retired: self.store.progress(|progress| progress.retired.clone()),
            note: own.note,
            spool_bytes: self.spool.bytes(),
            disk_pressure: own.disk_pressure,
            active_format: applied.format,
            clock: UNIX_EPOCH.elapsed().ok().map(|time| time.as_millis() as u64),
            observations: own.observations,
            predecessors: self.store.progress(|progress| progress.predecessors.clone()),
            trouble: self.node.participation.trouble(self.node.is_leader()).into(),
            declarations,
            unscrubbed_seconds: self.notes.unscrubbed_for().map_or(0, |age| age.as_secs()),
            is_yielding: self.spool.is_yielding(),
            bucket: self.bucket.as_ref().map(|bucket| bucket.report(applied)),
            oldest_view: self.store.oldest_view(),
            payloads: self.store.progress(|progress| progress.payloads),
        }
    }
}
