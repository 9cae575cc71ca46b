//! Chooses and keeps a partition's neighbours: the members with which we exchange its messages.
//!
//! We accept every handshake up to `NEIGHBORS_MAX`, because a direct neighbour of the publisher loses no message on the
//! way. We send a handshake once to each newly listed member, which merges groups that formed separately. We send
//! handshakes to other known members while we have fewer than four neighbours.
//!
//! A neighbour always has a link, and is removed when the link closes. It is also removed when it asks to be, leaves
//! the partition, or misses two of the periodic updates.
//!
//! Cluster peers may share thousands of idle partitions. So they are our neighbours only while the partition is
//! *active*, which means that it has a neighbour from outside the cluster.
//!
//! A full stock node makes room by an *interleave*: it drops one neighbour, and asks that neighbour to connect to the
//! new member instead. We follow interleaves but start none. The price is that in a crowded partition we forward each
//! message to many neighbours.

use pombal_proto::overlay::{
    delivery::{InterleaveRequest, InterleaveResponse, NeighborRequest, NeighborResponse, NeighborUpdate},
    dht::RpcError,
};
use rand::seq::SliceRandom;

use super::receipts;
use super::state::{CallPurpose, HandshakeReason, Neighbor, Partition, PartitionName, Peer, Timer};
use crate::{
    address::{Contact, NodeId},
    limits::{
        CALL_TIMEOUT, NEIGHBOR_SEARCH_DELAY, NEIGHBORS_FOR_MERGING_MAX, NEIGHBORS_MAX, NEIGHBORS_WANTED,
        POMBAL_UPDATE_PERIOD, REFERRALS_MAX, REQUEST_ID_BYTES_MAX, UPDATE_PERIOD, UPDATES_MISSED_MAX,
    },
    rpc::{self, Body, Request, ServeResult},
};

impl Peer {
    pub(super) fn serve_delivery(&mut self, name: &PartitionName, from: NodeId, request: &Request) -> ServeResult {
        match request.method.as_str() {
            "handshake" => {
                let NeighborRequest { request_id, .. } = request.read()?;
                let accepted = self.add_neighbor(name, from);
                Ok(Some(NeighborResponse { accepted, request_id, also_connect_to: None }.pack()))
            }
            "neighborUpdate" => {
                let update: NeighborUpdate = request.read()?;
                // An update from a node that is not our neighbour is treated as a handshake.
                let remove_me = self.is_idle_cluster_peer(name, from, &update) || !self.add_neighbor(name, from);
                if remove_me {
                    self.remove_neighbor(name, from);
                }
                self.remember_reported_members(name, &update);
                Ok(Some(NeighborUpdate { remove_me, ..self.own_update(name, from) }.pack()))
            }
            receipts::METHOD => {
                self.receive_receipt(name, from, request.read()?);
                Ok(None)
            }
            "interleaveRequest" => self.serve_interleave(name, from, request),
            "leaveStreamPartNotice" => {
                self.remove_neighbor(name, from);
                if let Some(partition) = self.partitions.get_mut(name) {
                    partition.forget(from);
                }
                Ok(None)
            }
            _ => Err(RpcError::UnknownMethod),
        }
    }

    pub(super) fn schedule_neighbor_search(&mut self, name: &PartitionName) {
        if let Some(partition) = self.partitions.get_mut(name)
            && partition.neighbors.len() < NEIGHBORS_WANTED
            && partition.search_timer.is_none()
        {
            partition.search_timer =
                Some(self.timers.set(self.now + NEIGHBOR_SEARCH_DELAY, Timer::FindNeighbors(name.clone())));
        }
    }

    /// Sends handshakes to the known members that should be our neighbours and are not.
    pub(super) fn find_neighbors(&mut self, name: &PartitionName) {
        let Some(partition) = self.partitions.get_mut(name) else { return };
        self.timers.cancel(partition.search_timer.take());
        let is_active = partition.is_active(&self.cluster_peers);
        let mut candidates: Vec<(usize, Contact)> = (partition.members.iter())
            .filter(|member| is_active || !self.cluster_peers.contains(&member.contact.id))
            .filter(|member| !partition.is_neighbor_or_pending(member.contact.id))
            .filter_map(|member| match member.last_tried {
                None if member.is_listed => Some((NEIGHBORS_FOR_MERGING_MAX, member.contact.clone())),
                Some(last_tried) if self.now < last_tried + UPDATE_PERIOD => None,
                _ => Some((NEIGHBORS_WANTED, member.contact.clone())),
            })
            .collect();
        candidates.shuffle(&mut self.rng);
        candidates.sort_by_key(|&(limit, _)| std::cmp::Reverse(limit));

        let mut slots_used = partition.neighbors.len() + partition.pending_handshakes.len();
        for (limit, contact) in candidates {
            if slots_used < limit && self.request_neighbor(name, contact, HandshakeReason::Search) {
                slots_used += 1;
            }
        }
    }

    /// Sends a neighbour handshake. Returns whether it is on its way.
    fn request_neighbor(&mut self, name: &PartitionName, contact: Contact, reason: HandshakeReason) -> bool {
        let has_room = |it: &Partition| it.neighbors.len() + it.pending_handshakes.len() < NEIGHBORS_MAX;
        if !self.partitions.get(name).is_some_and(has_room) || !self.ensure_link(&contact) {
            return false;
        }
        let request_id = self.random_id();
        let Some(partition) = self.partitions.get_mut(name) else { return false };
        let node = contact.id;
        partition.remember(contact, self.now).last_tried = Some(self.now);
        partition.pending_handshakes.push(node);
        let request = NeighborRequest {
            partition_id: name.to_string(),
            request_id,
            neighbor_ids: partition.neighbors.iter().map(|neighbor| neighbor.id.to_wire()).collect(),
            interleaved_by: match reason {
                HandshakeReason::Search => None,
                HandshakeReason::Referred { by, .. } | HandshakeReason::Interleave { by, .. } => Some(by.to_wire()),
            },
        };
        let service = partition.delivery_service();
        self.call(
            node,
            &service,
            "handshake",
            request.pack(),
            CALL_TIMEOUT,
            CallPurpose::Handshake(name.clone(), reason),
        );
        true
    }

    pub(super) fn neighbor_request_answered(
        &mut self,
        name: &PartitionName,
        node: NodeId,
        reason: HandshakeReason,
        response: Option<NeighborResponse>,
    ) {
        let Some(partition) = self.partitions.get_mut(name) else { return };
        if let Some(index) = partition.pending_handshakes.iter().position(|&called| called == node) {
            partition.pending_handshakes.swap_remove(index);
        }
        // Forget a member that did not answer. If the next survey still lists it, it counts as newly listed.
        if response.is_none() && partition.neighbor(node).is_none() {
            partition.forget(node);
        }
        let service = partition.delivery_service();
        let accepted = response.as_ref().is_some_and(|it| it.accepted) && self.add_neighbor(name, node);

        let depth = match reason {
            HandshakeReason::Search => 0,
            HandshakeReason::Referred { depth, .. } => depth,
            HandshakeReason::Interleave { by, request_id } => {
                if accepted {
                    self.remove_neighbor(name, by);
                }
                let answer = InterleaveResponse { accepted }.pack();
                self.send_rpc(by, &service, rpc::reply("interleaveRequest", request_id, Ok(answer)));
                0
            }
        };
        let referral = response.and_then(|it| Contact::from_wire(&it.also_connect_to?));
        if let Some(contact) = referral.filter(|_| accepted && depth < REFERRALS_MAX)
            && self.partitions.get(name).is_some_and(|partition| !partition.is_neighbor_or_pending(contact.id))
        {
            self.request_neighbor(name, contact, HandshakeReason::Referred { by: node, depth: depth + 1 });
        }
        if !accepted {
            self.schedule_neighbor_search(name);
        }
        self.complete_join_if_answered(name);
    }

    fn serve_interleave(&mut self, name: &PartitionName, from: NodeId, request: &Request) -> ServeResult {
        let InterleaveRequest { newcomer } = request.read()?;
        let newcomer = newcomer.as_ref().and_then(Contact::from_wire).ok_or(RpcError::Server)?;
        let is_neighbor = self.partitions.get_mut(name).is_some_and(|partition| partition.neighbor(from).is_some());
        let is_valid = is_neighbor && newcomer.id != from && request.id.len() <= REQUEST_ID_BYTES_MAX;
        if is_valid
            && self.request_neighbor(
                name,
                newcomer,
                HandshakeReason::Interleave { by: from, request_id: request.id.clone() },
            )
        {
            return Ok(None);
        }
        Ok(Some(InterleaveResponse { accepted: false }.pack()))
    }

    /// Adds the node as a neighbour, or records that we heard from it. Returns whether it is our neighbour now.
    fn add_neighbor(&mut self, name: &PartitionName, node: NodeId) -> bool {
        let Some(partition) = self.partitions.get_mut(name) else { return false };
        let Some(link) = self.links.get_mut(node) else { return false };
        let fresh = Neighbor { id: node, last_heard: self.now, updates_missed: 0, hears_directly: false };
        if let Some(neighbor) = partition.neighbor(node) {
            *neighbor = fresh;
        } else if partition.neighbors.len() < NEIGHBORS_MAX {
            partition.neighbors.push(fresh);
        } else {
            return false;
        }
        partition.remember(link.contact.clone(), self.now).last_tried = Some(self.now);
        if link.partitions.insert(name.clone()) {
            partition.replay.offer(&mut self.replay_budget, node, self.now, |frame| self.links.send(node, frame));
            self.schedule_maintenance(name);
            if !self.cluster_peers.is_empty() {
                self.schedule_neighbor_search(name);
                self.survey_if_older(name, true);
            }
        }
        true
    }

    fn remove_neighbor(&mut self, name: &PartitionName, node: NodeId) {
        let Some(partition) = self.partitions.get_mut(name) else { return };
        let was_active = partition.is_active(&self.cluster_peers);
        partition.neighbors.retain(|neighbor| neighbor.id != node);
        let was_last = was_active && !partition.is_active(&self.cluster_peers);
        if let Some(member) = partition.member(node) {
            member.last_tried = Some(self.now);
        }
        if let Some(link) = self.links.get_mut(node) {
            link.partitions.remove(name);
        }
        self.schedule_neighbor_search(name);
        if was_last {
            self.recheck_after_last_neighbor(name);
        }
    }

    pub(super) fn neighbor_disconnected(&mut self, name: &PartitionName, node: NodeId) {
        self.remove_neighbor(name, node);
        // The node may be alive although the connection broke, so it gets one handshake without the usual delay.
        if let Some(member) = self.partitions.get_mut(name).and_then(|partition| partition.member(node)) {
            member.last_tried = None;
            member.is_layer_1_contact = false;
        }
    }

    pub(super) fn schedule_maintenance(&mut self, name: &PartitionName) {
        if self.partitions.get(name).is_some_and(|partition| partition.maintenance_timer.is_none()) {
            let at = self.jittered_deadline(UPDATE_PERIOD);
            if let Some(partition) = self.partitions.get_mut(name) {
                partition.maintenance_timer = Some(self.timers.set(at, Timer::Maintenance(name.clone())));
            }
        }
    }

    /// The periodic work for a partition that has neighbours or buffered messages.
    pub(super) fn maintain_partition(&mut self, name: &PartitionName) {
        let Some(partition) = self.partitions.get_mut(name) else { return };
        partition.maintenance_timer = None;
        partition.replay.expire(&mut self.replay_budget, self.now);
        if partition.replay.is_empty() {
            partition.replay.clear(&mut self.replay_budget);
        }
        let needs_maintenance = !partition.neighbors.is_empty() || !partition.replay.is_empty();
        let is_due = |neighbor: &&Neighbor| {
            self.now >= neighbor.last_heard + POMBAL_UPDATE_PERIOD
                || self.links.get(neighbor.id).is_some_and(|link| !link.is_pombal)
        };
        let due: Vec<NodeId> = partition.neighbors.iter().filter(is_due).map(|neighbor| neighbor.id).collect();
        let service = partition.delivery_service();
        for node in due {
            let update = self.own_update(name, node).pack();
            self.call(node, &service, "neighborUpdate", update, CALL_TIMEOUT, CallPurpose::Update(name.clone()));
        }
        self.find_neighbors(name);
        if needs_maintenance {
            self.survey_if_older(name, false);
            self.schedule_maintenance(name);
        }
    }

    /// Whether `node` is a cluster peer, and neither it nor we have a neighbour from outside the cluster.
    fn is_idle_cluster_peer(&self, name: &PartitionName, node: NodeId, update: &NeighborUpdate) -> bool {
        let mut theirs = update.neighbors.iter().filter_map(|neighbor| NodeId::from_wire(&neighbor.node_id));
        self.cluster_peers.contains(&node)
            && theirs.all(|id| self.cluster_peers.contains(&id))
            && self.partitions.get(name).is_some_and(|partition| !partition.is_active(&self.cluster_peers))
    }

    pub(super) fn update_answered(&mut self, name: &PartitionName, node: NodeId, update: Option<NeighborUpdate>) {
        let Some(neighbor) = self.partitions.get_mut(name).and_then(|partition| partition.neighbor(node)) else {
            return;
        };
        match update {
            Some(update) => {
                self.remember_reported_members(name, &update);
                if update.remove_me {
                    self.remove_neighbor(name, node);
                } else {
                    self.add_neighbor(name, node);
                }
            }
            None if self.links.get(node).is_some_and(|link| link.paused) => {}
            None => {
                neighbor.updates_missed += 1;
                if neighbor.updates_missed >= UPDATES_MISSED_MAX {
                    self.remove_neighbor(name, node);
                }
            }
        }
    }

    /// Lists four neighbours at most, because a stock node that has too many drops those that list more.
    fn own_update(&self, name: &PartitionName, to: NodeId) -> NeighborUpdate {
        let neighbors = self.partitions.get(name).into_iter().flat_map(|partition| &partition.neighbors);
        let mut others: Vec<NodeId> = neighbors.map(|neighbor| neighbor.id).filter(|&id| id != to).collect();
        others.sort_by_key(|id| self.cluster_peers.contains(id));
        let links = others.into_iter().filter_map(|id| self.links.get(id));
        let neighbors = links.take(NEIGHBORS_WANTED).map(|link| link.contact.to_wire()).collect();
        NeighborUpdate { partition_id: name.to_string(), remove_me: false, neighbors }
    }

    fn remember_reported_members(&mut self, name: &PartitionName, update: &NeighborUpdate) {
        let Some(partition) = self.partitions.get_mut(name) else { return };
        for contact in update.neighbors.iter().take(2 * NEIGHBORS_WANTED).filter_map(Contact::from_wire) {
            if contact.id != self.me.id {
                partition.remember(contact, self.now);
            }
        }
    }
}
