//! Finds the nodes that our routing table lacks, and rejoins the network after every link is lost.
//!
//! The routing table is the set of our links, and it needs two kinds. Links to the nodes nearest our own id let routed
//! messages reach us. A few links in every bucket let our messages reach any id.
//!
//! Once a period, we ask for the nodes closest to our own id and to a random id. We link to those in the answers that
//! the table lacks, and ask them the same. The number of such calls in a period is limited.

use std::time::Duration;

use pombal_proto::overlay::dht::{ClosestPeersRequest, ClosestPeersResponse};
use rand::Rng;

use super::state::{CallPurpose, Peer, Timer};
use crate::{
    address::{Contact, EntryPoint, NodeId},
    limits::{
        CALL_TIMEOUT, DISCOVERY_CALLS_MAX, DISCOVERY_PERIOD, KNOWN_NODES_MAX, LINKS_PER_BUCKET, NEIGHBORHOOD_SIZE,
    },
    rpc::{Body, service},
};

impl Peer {
    /// Whether announcements and surveys can run. An entry point can run them without links, because it holds the
    /// entries itself.
    pub(super) fn can_reach_network(&self) -> bool {
        !self.stopped && (!self.is_isolated() || self.serves_as_entry_point)
    }

    /// Links within our cluster do not count, since no publisher finds entries that only the cluster holds.
    pub(super) fn is_isolated(&self) -> bool {
        self.links.count() <= self.cluster_ids.iter().filter(|&&peer| self.links.get(peer).is_some()).count()
    }

    pub(super) fn discover_nodes(&mut self) {
        let at = self.jittered_deadline(DISCOVERY_PERIOD);
        self.timers.set(at, Timer::Discovery);
        self.discovery.asked.clear();
        // Ask the entry points too, in case the nodes around us have been cut off from the rest.
        let nearest = self.links.by_distance(self.me.id).take(3);
        for node in nearest.chain(self.linked_entry_points()).collect::<Vec<_>>() {
            self.request_closest_peers(node, self.me.id);
        }
        let random = self.rng.random::<[u8; 20]>().into();
        let nearest = self.links.by_distance(random).next();
        if let Some(node) = nearest {
            self.request_closest_peers(node, random);
        }
    }

    /// Joins the network through `node`, or joins it again.
    pub(super) fn bootstrap_from(&mut self, node: NodeId) {
        self.discovery.asked.clear();
        self.request_closest_peers(node, self.me.id);
        // Ask for an id in each of the eight farthest buckets. A message routed to a bucket in which we have no link
        // may be lost.
        for bit in 0..8 {
            let mut id = *self.me.id.as_bytes();
            id[0] ^= 0x80 >> bit;
            self.request_closest_peers(node, id.into());
        }
    }

    /// The request also adds us to the node's routing table.
    fn request_closest_peers(&mut self, node: NodeId, target: NodeId) {
        if self.discovery.asked.len() < DISCOVERY_CALLS_MAX && self.discovery.asked.insert((node, target)) {
            self.call_for_closest_peers(node, target, CALL_TIMEOUT, CallPurpose::Discovery(target));
        }
    }

    pub(super) fn call_for_closest_peers(
        &mut self,
        node: NodeId,
        target: NodeId,
        timeout: Duration,
        purpose: CallPurpose,
    ) {
        let request = ClosestPeersRequest { node_id: target.to_wire(), request_id: self.random_id() };
        self.call(node, service::LAYER_0, "getClosestPeers", request.pack(), timeout, purpose);
    }

    pub(super) fn closest_peers_answered(
        &mut self,
        node: NodeId,
        target: NodeId,
        response: Option<ClosestPeersResponse>,
    ) {
        let Some(response) = response else { return };
        self.lock_link(node);
        for contact in response.peers.iter().take(NEIGHBORHOOD_SIZE).filter_map(Contact::from_wire) {
            let is_near = self.links.count_nearer(self.me.id, contact.id, NEIGHBORHOOD_SIZE) < NEIGHBORHOOD_SIZE;
            let is_wanted =
                is_near || self.links.table().bucket_size(self.me.id, contact.id, LINKS_PER_BUCKET) < LINKS_PER_BUCKET;
            if is_wanted && self.discovery.asked.len() < DISCOVERY_CALLS_MAX && self.ensure_link(&contact) {
                self.request_closest_peers(contact.id, target);
            }
        }
    }

    pub(super) fn remember_node(&mut self, contact: &Contact) {
        let known_nodes = &mut self.discovery.known_nodes;
        known_nodes.retain(|known| known.id != contact.id);
        if known_nodes.len() == KNOWN_NODES_MAX {
            known_nodes.pop_front();
        }
        known_nodes.push_back(contact.clone());
    }

    /// The nodes through which a later run could enter the network. Those that have been linked longest come first,
    /// since they are the likeliest to stay.
    pub fn known_nodes(&self) -> Vec<EntryPoint> {
        let mut links: Vec<_> = self.links.by_distance(self.me.id).filter_map(|node| self.links.get(node)).collect();
        links.retain(|link| link.we_dialled);
        links.sort_by_key(|link| link.since);
        let is_dialled = |node| self.links.get(node).is_some_and(|link| link.we_dialled);
        let earlier = self.discovery.known_nodes.iter().rev().filter(|contact| !is_dialled(contact.id));
        let contacts = links.into_iter().map(|link| &link.contact).chain(earlier);
        let outside = contacts.filter(|contact| !self.cluster_ids.contains(&contact.id));
        let addresses = outside.filter_map(|it| Some(EntryPoint { node_id: it.id, endpoint: it.endpoint.clone()? }));
        addresses.take(KNOWN_NODES_MAX).collect()
    }

    /// Takes what [`Peer::known_nodes`] returned in an earlier run.
    pub fn add_known_nodes(&mut self, nodes: Vec<EntryPoint>) {
        for EntryPoint { node_id, endpoint } in nodes.into_iter().rev() {
            self.remember_node(&Contact::new(node_id, Some(endpoint)));
        }
    }

    /// With no link to the network, dials a few of the nodes that we dialled before, and asks the cluster's other servers
    /// for theirs. The entry points are retried separately, but may be down too.
    pub(super) fn rejoin_if_isolated(&mut self) {
        if !self.is_isolated() {
            return;
        }
        let count = self.discovery.known_nodes.len().min(NEIGHBORHOOD_SIZE);
        self.discovery.known_nodes.rotate_right(count);
        for contact in self.discovery.known_nodes.iter().take(count).cloned().collect::<Vec<_>>() {
            self.ensure_link(&contact);
        }
        for contact in self.discovery.cluster_contacts.clone() {
            // A new link does this by itself.
            if self.links.get(contact.id).is_some() {
                self.bootstrap_from(contact.id);
            }
            self.ensure_link(&contact);
        }
    }
}
