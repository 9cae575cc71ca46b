//! What the peer keeps for each joined partition.

use std::time::Instant;

use pombal_proto::StreamPart;
use tokio::sync::watch;

use super::{
    ids::RoundId,
    queue::{Priority, QueueKey},
    rechecks::Rechecks,
};
use crate::{
    address::{Contact, NodeId},
    limits::{HOLDERS_MAX, KNOWN_MEMBERS_MAX},
    replay::ReplayBuffer,
    rpc::service,
    timers::TimerKey,
};

pub struct Partition {
    pub part: StreamPart,
    pub key: NodeId,
    /// The priority of the join. It becomes `Normal` when the join is complete.
    pub priority: Priority,
    pub announcement: Announcement,
    pub survey: Survey,
    pub members: Vec<Member>,
    pub neighbors: Vec<Neighbor>,
    /// Members that have yet to answer our handshake.
    pub pending_handshakes: Vec<NodeId>,
    pub replay: ReplayBuffer,
    pub search_timer: Option<TimerKey>,
    pub maintenance_timer: Option<TimerKey>,
    /// Set from the first announcement until the join is complete.
    pub join_timer: Option<TimerKey>,
    pub is_join_complete: bool,
    pub waiters: Option<watch::Sender<()>>,
}

/// A node that is reported to be in the partition.
pub struct Member {
    pub contact: Contact,
    pub last_seen: Instant,
    /// It was on the member list in the DHT.
    pub is_listed: bool,
    /// One of us has called the other on layer 1, so we are in its layer-1 table.
    pub is_layer_1_contact: bool,
    /// When we last sent it a handshake, or last had it as a neighbour.
    pub last_tried: Option<Instant>,
}

pub struct Neighbor {
    pub id: NodeId,
    pub last_heard: Instant,
    pub updates_missed: u8,
    /// It is a server of our cluster, and has lately had this partition's large messages without our help.
    pub hears_directly: bool,
}

impl Partition {
    /// Adds or refreshes a member. When the table is full, members that were not on the DHT's list are evicted first.
    pub fn remember(&mut self, contact: Contact, now: Instant) -> &mut Member {
        let index = self.members.iter().position(|member| member.contact.id == contact.id).unwrap_or_else(|| {
            if self.members.len() >= KNOWN_MEMBERS_MAX {
                let keep_priority = |&index: &usize| (self.members[index].is_listed, self.members[index].last_seen);
                self.members.swap_remove((0..self.members.len()).min_by_key(keep_priority).unwrap_or_default());
            }
            self.members.push(Member {
                contact,
                last_seen: now,
                is_listed: false,
                is_layer_1_contact: false,
                last_tried: None,
            });
            self.members.len() - 1
        });
        self.members[index].last_seen = now;
        &mut self.members[index]
    }

    pub fn member(&mut self, node: NodeId) -> Option<&mut Member> {
        self.members.iter_mut().find(|member| member.contact.id == node)
    }

    pub fn forget(&mut self, node: NodeId) {
        self.members.retain(|member| member.contact.id != node);
    }

    pub fn delivery_service(&self) -> String {
        format!("{}{}", service::DELIVERY, self.part)
    }

    pub fn neighbor(&mut self, node: NodeId) -> Option<&mut Neighbor> {
        self.neighbors.iter_mut().find(|neighbor| neighbor.id == node)
    }

    pub fn is_active(&self, cluster_peers: &[NodeId]) -> bool {
        self.neighbors.iter().any(|neighbor| !cluster_peers.contains(&neighbor.id))
    }

    pub fn is_neighbor_or_pending(&self, node: NodeId) -> bool {
        self.pending_handshakes.contains(&node) || self.neighbors.iter().any(|neighbor| neighbor.id == node)
    }
}

/// The state of one partition's announcements.
#[derive(Default)]
pub struct Announcement {
    pub queue_key: Option<QueueKey>,
    pub round: Option<RoundId>,
    /// The round is still looking for the nearest nodes, and has chosen no holders yet.
    pub is_locating: bool,
    /// We have looked for them since we were last cut off from the network.
    pub is_located: bool,
    pub timer: Option<TimerKey>,
    pub failures: u8,
    /// The short distance from the key to each node that was last asked to hold the entry, nearest first.
    pub holders: Vec<u64>,
    /// How many holders have been lost, plus how many nearer nodes have linked, since the last round started.
    pub holder_changes: u8,
    pub expires_at: Option<Instant>,
}

impl Announcement {
    pub fn is_live(&self, now: Instant) -> bool {
        self.expires_at.is_some_and(|until| until > now)
    }

    /// Whether a node at this distance from the key should be a holder and is not one yet.
    pub fn is_better_holder(&self, distance: u64, wanted: usize) -> bool {
        let is_nearer = self.holders.get(wanted - 1).is_none_or(|&last| distance < last);
        let is_tied = || self.holders.iter().any(|&holder| NodeId::distances_tie(holder, distance));
        (is_nearer || self.holders.len() < HOLDERS_MAX && is_tied()) && !self.holders.contains(&distance)
    }
}

/// The state of one partition's surveys.
#[derive(Default)]
pub struct Survey {
    pub queue_key: Option<QueueKey>,
    pub timer: Option<TimerKey>,
    pub last: Option<Instant>,
    pub failures: u8,
    /// How many surveys in a row have found nearer holders.
    pub repeats: u8,
    pub rechecks: Rechecks,
    /// The next survey is neither a recheck nor a retry.
    pub is_periodic: bool,
}
