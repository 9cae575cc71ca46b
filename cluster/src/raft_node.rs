//! This member's place in Raft, and what it knows of the others' places.

use std::sync::Arc;

use openraft::async_runtime::WatchReceiver;
use pombal_proto::archive::MemberSettings;
use pombal_store::Catalog;

use crate::{
    addresses::Addresses,
    participation::Participation,
    raft::{StoredMembership, Types, Vote},
    state_machine::StateMachine,
};

#[derive(Clone)]
pub struct RaftNode {
    pub id: u64,
    pub raft: openraft::Raft<Types, StateMachine>,
    pub addresses: Arc<Addresses>,
    pub participation: Arc<Participation>,
    /// How many members this one's settings list as voters.
    pub listed_voters: usize,
}

impl RaftNode {
    pub fn membership(&self) -> Arc<StoredMembership> {
        self.raft.server_metrics().borrow_watched().membership_config.clone()
    }

    /// The id and present address of every other member, learners too.
    pub fn others(&self) -> Vec<(u64, String)> {
        let membership = self.membership();
        membership
            .nodes()
            .filter(|(id, _)| **id != self.id)
            .map(|(&id, node)| (id, self.addresses.of(id, &node.addr)))
            .collect()
    }

    /// What the other voters have declared. [`Catalog::others_settings`] says whose settings count after a restore.
    pub fn others_settings<'a>(&self, catalog: &'a Catalog) -> impl Iterator<Item = &'a MemberSettings> + use<'a> {
        catalog.others_settings(self.id, self.listed_voters)
    }

    pub fn address_of(&self, id: u64) -> Option<String> {
        Some(self.addresses.of(id, &self.membership().get_node(&id)?.addr))
    }

    pub fn leader_id(&self) -> Option<u64> {
        self.raft.server_metrics().borrow_watched().current_leader.filter(|_| !self.participation.has_left())
    }

    pub fn is_leader(&self) -> bool {
        self.raft.is_leader() && !self.participation.has_left()
    }

    pub fn vote(&self) -> Vote {
        self.raft.server_metrics().borrow_watched().vote
    }

    pub fn has_log(&self) -> bool {
        self.raft.data_metrics().borrow_watched().last_log.is_some()
    }
}
