//! Keeps the servers of one cluster from relaying large messages to each other in vain.
//!
//! A publisher usually links to both listeners of a partition. Each would then pass every file chunk on to the other, which
//! doubles what they receive. So a server that gets a large message from outside sends its cluster's servers a short
//! *receipt*. A relay to a server that has been sending receipts waits a moment, and is dropped if that message's comes.
//! If it does not, the relay goes out, and the next ones do not wait.

use std::time::Instant;

use bytes::Bytes;
use pombal_proto::overlay::delivery::Receipt;

use super::state::{HeldRelay, PartitionName, Peer, Timer};
use crate::{
    address::NodeId,
    dedup::{DuplicateFilter, Hash},
    limits::{RECEIPT_TIMEOUT, SEEN_MESSAGES_MAX},
    rpc::{Body, service},
};

pub const METHOD: &str = "pombalReceipt";

impl Peer {
    /// Servers that are given the same secret can name a message by the hash that detects its duplicates.
    pub fn set_cluster_secret(&mut self, secret: &[u8]) {
        self.seen_messages = DuplicateFilter::with_secret(SEEN_MESSAGES_MAX, secret);
    }

    /// For a new, large message. Returns the neighbours that have it, or to whom its relay now waits.
    pub(super) fn send_receipts(
        &mut self,
        name: &PartitionName,
        sender: NodeId,
        hash: Hash,
        frame: &Bytes,
    ) -> Vec<NodeId> {
        if self.cluster_peers.contains(&sender) {
            return Vec::new();
        }
        let neighbors = self.partitions.get(name).into_iter().flat_map(|partition| &partition.neighbors);
        let servers = neighbors.filter(|neighbor| self.cluster_peers.contains(&neighbor.id));
        let servers: Vec<_> = servers.map(|neighbor| (neighbor.id, neighbor.hears_directly)).collect();
        if servers.is_empty() {
            return Vec::new();
        }
        let hash = Bytes::copy_from_slice(&hash);
        let due = self.now + RECEIPT_TIMEOUT;
        let mut served = Vec::new();
        for (to, hears_directly) in servers {
            self.notify(to, &format!("{}{name}", service::DELIVERY), METHOD, Receipt { hash: hash.clone() }.pack());
            let relay = HeldRelay { to, hash: hash.clone(), frame: frame.clone(), partition: name.clone(), due };
            if self.held_relays.has_receipt(to, &hash) || (hears_directly && self.held_relays.hold(relay)) {
                served.push(to);
            }
        }
        self.schedule_held_relays();
        served
    }

    pub(super) fn receive_receipt(&mut self, name: &PartitionName, from: NodeId, Receipt { hash }: Receipt) {
        if hash.len() == size_of::<Hash>() && self.cluster_peers.contains(&from) {
            self.set_hears_directly(name, from, true);
            // Copied, or it would keep its frame in memory.
            self.held_relays.note_receipt(from, Bytes::copy_from_slice(&hash));
        }
    }

    /// Those that are due by `time`.
    pub(super) fn send_held_relays(&mut self, time: Instant) {
        while let Some(HeldRelay { to, frame, partition, .. }) = self.held_relays.pop_due(time) {
            self.set_hears_directly(&partition, to, false);
            self.links.send(to, frame);
        }
        self.held_relays.has_timer = false;
        self.schedule_held_relays();
    }

    fn schedule_held_relays(&mut self) {
        if let Some(due) = self.held_relays.next_due().filter(|_| !self.held_relays.has_timer) {
            self.timers.set(due, Timer::HeldRelays);
            self.held_relays.has_timer = true;
        }
    }

    fn set_hears_directly(&mut self, name: &PartitionName, server: NodeId, hears_directly: bool) {
        if let Some(neighbor) = self.partitions.get_mut(name).and_then(|partition| partition.neighbor(server)) {
            neighbor.hears_directly = hears_directly;
        }
    }
}
