//! Holds other nodes' entries, and replicates them as nodes join and leave.
//!
//! An entry should be at the nodes nearest to its key, because lookups end there. The nearest holder is the *primary*.
//! When the primary gets a new replica, it copies it to the other holders. Any other holder copies it only to the
//! nearest node that it knows.
//!
//! A *handoff* sends a newly linked node the entries that it should now hold. At shutdown we hand off entries too.
//!
//! Replication is best effort: copies are not acknowledged or retried, and a handoff is limited in size. That is
//! enough, because creators store their entries again within a minute.

use pombal_proto::overlay::dht::{Any, Entry, PeerDescriptor, ReplicateRequest, RpcError, StoreRequest};

use super::state::{Peer, Timer};
use crate::{
    address::NodeId,
    limits::{ENTRY_TTL, HANDOFF_ENTRIES_MAX, HANDOFF_INTERVAL, HANDOFF_RANK_MAX, NEAREST_NODES},
    rpc::{Body, service},
    store::InsertError,
};

impl Peer {
    /// Holds an entry that came from its creator. It is not replicated, because the creator sends it to every holder.
    pub(super) fn hold_original(&mut self, request: StoreRequest) -> Result<(), RpcError> {
        let StoreRequest { key, data, creator, created, ttl_ms } = request;
        self.hold(&Entry { key, data, creator, created, ttl_ms, ..Entry::default() })?;
        Ok(())
    }

    /// Returns whether the entry was new to us.
    fn hold(&mut self, entry: &Entry) -> Result<bool, RpcError> {
        self.store.insert(entry, self.now, self.wall_time()).map_err(|refusal| {
            let reason = match refusal {
                InsertError::Malformed => "malformed",
                InsertError::Full => "full",
            };
            metrics::counter!("pombal_overlay_entries_refused_total", "reason" => reason).increment(1);
            RpcError::Server
        })
    }

    fn replicate_to(&mut self, node: NodeId, entry: Entry) {
        self.notify(node, service::LAYER_0, "replicateData", ReplicateRequest { entry: Some(entry) }.pack());
    }

    pub(super) fn hold_replica(&mut self, from: NodeId, entry: &Entry) -> Result<(), RpcError> {
        if !self.hold(entry)? {
            return Ok(());
        }
        let Some(key) = NodeId::from_wire(&entry.key) else { return Ok(()) };
        let is_primary = self.links.count_nearer(key, self.me.id, 1) == 0;
        let others: Vec<NodeId> =
            self.links.by_distance(key).take(if is_primary { NEAREST_NODES - 1 } else { 1 }).collect();
        others.into_iter().filter(|&node| node != from).for_each(|node| self.replicate_to(node, entry.clone()));
        Ok(())
    }

    /// Holds a joining node's entry, and copies it to the nodes nearest to its key. Returns the holders.
    pub(super) fn store_as_entry_point(
        &mut self,
        key: NodeId,
        creator: NodeId,
        data: Any,
    ) -> Result<Vec<PeerDescriptor>, RpcError> {
        let now = Some(self.wall_time());
        let ttl_ms = ENTRY_TTL.as_millis() as u32;
        let data = Some(data);
        let creator = creator.to_wire();
        let entry = Entry { key: key.to_wire(), data, creator, created: now, stored: now, ttl_ms, ..Entry::default() };
        self.hold(&entry)?;
        let holders: Vec<NodeId> = self.links.by_distance(key).take(NEAREST_NODES).collect();
        holders.into_iter().for_each(|holder| self.replicate_to(holder, entry.clone()));
        Ok([vec![self.me.to_wire()], self.nearest_descriptors(key)].concat())
    }

    /// Queues a handoff to a newly linked node, if it is near our id. Otherwise it cannot be near the keys for which we
    /// are the primary.
    pub(super) fn schedule_handoff(&mut self, node: NodeId) {
        let is_near = self.links.count_nearer(self.me.id, node, HANDOFF_RANK_MAX) < HANDOFF_RANK_MAX;
        if is_near && self.pending_handoffs.len() < HANDOFF_RANK_MAX && !self.pending_handoffs.contains(&node) {
            self.pending_handoffs.push_back(node);
            if self.pending_handoffs.len() == 1 {
                self.timers.set(self.now, Timer::Handoff);
            }
        }
    }

    /// A handoff scans every held entry, so handoffs run one at a time with a pause between them.
    pub(super) fn run_next_handoff(&mut self) {
        let Some(node) = self.pending_handoffs.pop_front() else { return };
        if !self.pending_handoffs.is_empty() {
            self.timers.set(self.now + HANDOFF_INTERVAL, Timer::Handoff);
        }
        let should_receive = |&key: &NodeId| {
            let nearest: Vec<NodeId> = self.links.by_distance(key).take(NEAREST_NODES - 1).collect();
            let is_nearer = |other: &NodeId| *other != node && other.distance(key) < self.me.id.distance(key);
            let is_our_replica = nearest.contains(&node) && !nearest.iter().any(is_nearer);
            // The node may become the primary without ever linking to the previous primary.
            is_our_replica || nearest.first() == Some(&node)
        };
        let entries = self.store.keys().filter(should_receive).flat_map(|key| self.store.get(key, self.now));
        let entries: Vec<Entry> = entries.filter(|entry| !entry.deleted).take(HANDOFF_ENTRIES_MAX).collect();
        entries.into_iter().for_each(|entry| self.replicate_to(node, entry));
    }

    /// At shutdown, sends each held entry to one more node. The entry's next primary restores the number of copies.
    pub(super) fn hand_off_all_entries(&mut self) {
        let held = self.store.keys().flat_map(|key| self.store.get(key, self.now).into_iter().map(move |it| (key, it)));
        let others = held.filter(|(_, entry)| !entry.deleted && entry.creator != self.me.id.as_bytes()[..]);
        for (key, entry) in others.take(HANDOFF_ENTRIES_MAX).collect::<Vec<_>>() {
            // The nearest nodes already have the entry, from its creator or from a handoff. So it goes to the farthest
            // of them.
            if let Some(successor) = self.links.by_distance(key).take(NEAREST_NODES).last() {
                self.replicate_to(successor, entry);
            }
        }
    }
}
