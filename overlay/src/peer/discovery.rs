//! Our routing table, which is our links: finding the nodes that it lacks, and getting back in after losing them all.
//!
//! We need the nodes nearest to our own id, through which routed messages find us, and a few in every bucket, through
//! which ours get anywhere. Each period we ask about our own id and a random one.

use pombal_proto::overlay::dht::{ClosestPeersRequest, ClosestPeersResponse};
use rand::Rng;

use super::state::{Peer, Purpose, Timer};
use crate::{
    address::{Contact, NodeId},
    limits::{ACQUAINTANCES_MAX, BUCKET, CALL_TIMEOUT, EXPLORE_CALLS_MAX, EXPLORE_PERIOD, NEIGHBORHOOD},
    rpc::{Body, service},
};

impl Peer {
    /// An entry point is a network of its own.
    pub(super) fn can_reach_network(&self) -> bool {
        !self.stopped && (self.links.count() > 0 || self.serves_as_entry_point)
    }

    pub(super) fn explore(&mut self) {
        let at = self.in_about(EXPLORE_PERIOD);
        self.timers.set(at, Timer::Explore);
        self.explorer.asked.clear();
        // Entry points too, in case the nodes around us have been cut off from the rest.
        let nearest = self.links.by_distance(self.me.id).take(3);
        for node in nearest.chain(self.linked_entry_points()).collect::<Vec<_>>() {
            self.ask_about(node, self.me.id);
        }
        let random = self.rng.random::<[u8; 20]>().into();
        let nearest = self.links.by_distance(random).next();
        if let Some(node) = nearest {
            self.ask_about(node, random);
        }
    }

    /// Joins the network through `node`, or joins it again.
    pub(super) fn enter_through(&mut self, node: NodeId) {
        self.explorer.asked.clear();
        self.ask_about(node, self.me.id);
        // An id in each of the eight farthest buckets. Whatever is routed to a bucket with no link may be lost.
        for bit in 0..8 {
            let mut id = *self.me.id.as_bytes();
            id[0] ^= 0x80 >> bit;
            self.ask_about(node, id.into());
        }
    }

    /// The question also puts us in the node's table.
    fn ask_about(&mut self, node: NodeId, target: NodeId) {
        if self.explorer.asked.len() < EXPLORE_CALLS_MAX && self.explorer.asked.insert((node, target)) {
            let request = ClosestPeersRequest { node_id: target.to_wire(), request_id: self.fresh_id() };
            self.call(
                node,
                service::LAYER_0,
                "getClosestPeers",
                request.pack(),
                CALL_TIMEOUT,
                Purpose::Explore(target),
            );
        }
    }

    pub(super) fn exploration_answered(
        &mut self,
        node: NodeId,
        target: NodeId,
        response: Option<ClosestPeersResponse>,
    ) {
        let Some(response) = response else { return };
        self.lock_link(node);
        for contact in response.peers.iter().take(NEIGHBORHOOD).filter_map(Contact::from_wire) {
            let is_near = self.links.count_nearer(self.me.id, contact.id, NEIGHBORHOOD) < NEIGHBORHOOD;
            let is_wanted = is_near || self.links.table().bucket_size(self.me.id, contact.id, BUCKET) < BUCKET;
            if is_wanted && self.explorer.asked.len() < EXPLORE_CALLS_MAX && self.reach(&contact) {
                self.ask_about(contact.id, target);
            }
        }
    }

    pub(super) fn remember_acquaintance(&mut self, contact: &Contact) {
        let acquaintances = &mut self.explorer.acquaintances;
        acquaintances.retain(|known| known.id != contact.id);
        if acquaintances.len() == ACQUAINTANCES_MAX {
            acquaintances.pop_front();
        }
        acquaintances.push_back(contact.clone());
    }

    /// The entry points may be down as well, so old acquaintances are tried too, a few at a time.
    pub(super) fn rejoin_if_alone(&mut self) {
        if self.links.count() == 0 {
            let count = self.explorer.acquaintances.len().min(NEIGHBORHOOD);
            self.explorer.acquaintances.rotate_right(count);
            for contact in self.explorer.acquaintances.iter().take(count).cloned().collect::<Vec<_>>() {
                self.reach(&contact);
            }
        }
    }
}
