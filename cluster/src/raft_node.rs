//! This member's place in Raft, and what it knows of the others' places.

use std::sync::Arc;

use openraft::async_runtime::WatchReceiver;

use crate::{
    raft::{StoredMembership, Types},
    state_machine::StateMachine,
};

#[derive(Clone)]
pub struct RaftNode {
    pub id: u64,
    pub raft: openraft::Raft<Types, StateMachine>,
}

impl RaftNode {
    pub fn membership(&self) -> Arc<StoredMembership> {
        self.raft.server_metrics().borrow_watched().membership_config.clone()
    }

    /// The id and address of every other member, learners too.
    pub fn others(&self) -> Vec<(u64, String)> {
        let membership = self.membership();
        membership.nodes().filter(|(id, _)| **id != self.id).map(|(&id, node)| (id, node.addr.clone())).collect()
    }

    pub fn leader_id(&self) -> Option<u64> {
        self.raft.server_metrics().borrow_watched().current_leader
    }

    pub fn is_leader(&self) -> bool {
        self.raft.is_leader()
    }

    pub fn has_log(&self) -> bool {
        self.raft.data_metrics().borrow_watched().last_log.is_some()
    }
}
