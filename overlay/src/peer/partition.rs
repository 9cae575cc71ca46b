//! Joins and leaves partitions, and tracks the members that we know in each.
//!
//! A join announces our entry, surveys the member list, and sends handshakes to the listed members. It is complete when
//! they have all answered, or after `JOIN_TIMEOUT`. Leaving withdraws our entry, and notifies our neighbours and
//! layer-1 contacts.
//!
//! An idle partition costs only its key, its list of holders and two timers. That is possible because we keep no
//! layer-1 table up to date. On layer 1 we remember the callers, and tell each about the others. We also ping each
//! listed member that is not our neighbour. That puts us in its table, so that it calls us whenever it lacks neighbours.

use pombal_proto::{
    StreamPart,
    overlay::{delivery::LeavePartitionNotice, dht::PingRequest},
};
use tokio::sync::watch;

use super::{
    layer0::serve_table,
    state::{Announcement, Partition, PartitionName, Peer, Priority, Survey, Timer},
};
use crate::{
    address::{Contact, NodeId},
    limits::{JOIN_TIMEOUT, MEMBER_TTL, NEAREST_NODES, NEIGHBORS_WANTED},
    replay::ReplayBuffer,
    rpc::{self, Body, Request, ServeResult, service},
};

impl Peer {
    pub fn join(&mut self, part: StreamPart) {
        self.join_with_priority(part, Priority::High);
    }

    pub fn join_with_priority(&mut self, part: StreamPart, priority: Priority) {
        let name = PartitionName::from(part.to_string());
        if self.stopped || self.partitions.contains_key(&name) {
            return;
        }
        let partition = Partition {
            part,
            key: NodeId::of_partition(&name),
            priority,
            announcement: Announcement::default(),
            survey: Survey::default(),
            members: Vec::new(),
            neighbors: Vec::new(),
            pending_handshakes: Vec::new(),
            replay: ReplayBuffer::default(),
            search_timer: None,
            maintenance_timer: None,
            join_timer: None,
            is_join_complete: false,
            waiters: None,
        };
        self.partitions.insert(name.clone(), partition);
        self.announce(&name, priority);
    }

    pub fn leave(&mut self, part: &StreamPart) {
        self.remove_partition(&part.to_string(), true);
    }

    /// Returns a channel that closes when the join is complete or the partition is left. `None` if either has already
    /// happened.
    pub fn watch_join(&mut self, part: &StreamPart) -> Option<watch::Receiver<()>> {
        let partition =
            self.partitions.get_mut(part.to_string().as_str()).filter(|partition| !partition.is_join_complete)?;
        Some(partition.waiters.get_or_insert_default().subscribe())
    }

    pub fn neighbor_count(&self, part: &StreamPart) -> usize {
        self.partitions.get(part.to_string().as_str()).map_or(0, |partition| partition.neighbors.len())
    }

    pub(super) fn remove_partition(&mut self, name: &str, may_withdraw: bool) {
        let Some(mut partition) = self.partitions.remove(name) else { return };
        for timer in [partition.search_timer, partition.maintenance_timer, partition.join_timer] {
            self.timers.cancel(timer);
        }
        partition.replay.clear(&mut self.replay_budget);
        self.cancel_survey(&partition.survey);
        let was_listed = self.cancel_announcement(&partition.announcement);
        // Withdraw first, because the notices below make stock members read the list again.
        if was_listed && may_withdraw {
            self.withdraw(partition.key);
        }

        let notice = LeavePartitionNotice { partition_id: name.to_owned(), was_listed }.pack();
        for node in
            partition.neighbors.iter().map(|neighbor| neighbor.id).chain(partition.pending_handshakes.iter().copied())
        {
            if let Some(link) = self.links.get_mut(node) {
                link.partitions.remove(name);
            }
            self.notify(node, &partition.delivery_service(), "leaveStreamPartNotice", notice.clone());
        }
        let layer_1 = format!("{}{name}", service::LAYER_1);
        for member in partition.members.iter().filter(|member| member.is_layer_1_contact) {
            self.notify_routed(&member.contact, &layer_1, "leaveNotice", rpc::leave_notice());
        }
    }

    /// The joined partition that a service id with this prefix names.
    pub(super) fn partition_named(&self, service: &str, prefix: &str) -> Option<PartitionName> {
        self.partitions.get_key_value(service.strip_prefix(prefix)?).map(|(name, _)| name.clone())
    }

    pub(super) fn add_listed_members(&mut self, name: &PartitionName, listed: Vec<Contact>) {
        let Some(partition) = self.partitions.get_mut(name) else { return };
        partition.members.retain(|member| self.now < member.last_seen + MEMBER_TTL);
        let mut unreached = Vec::new();
        for contact in listed {
            if partition.neighbor(contact.id).is_none() && !self.cluster_peers.contains(&contact.id) {
                unreached.push(contact.clone());
            }
            partition.remember(contact, self.now).is_listed = true;
        }
        for contact in unreached.iter().take(2 * NEIGHBORS_WANTED) {
            let ping = PingRequest { request_id: self.random_id() }.pack();
            let call = rpc::call("ping", self.random_id(), ping);
            self.send_routed(contact, &format!("{}{name}", service::LAYER_1), call);
        }
        self.find_neighbors(name);
    }

    /// Called when the partition has been announced and surveyed. The join completes when the members have answered, or
    /// when this timer fires.
    pub(super) fn start_join_timer(&mut self, name: &PartitionName) {
        let Some(partition) = self.partitions.get_mut(name) else { return };
        if !partition.is_join_complete && partition.join_timer.is_none() {
            partition.join_timer = Some(self.timers.set(self.now + JOIN_TIMEOUT, Timer::JoinTimeout(name.clone())));
            self.complete_join_if_answered(name);
        }
    }

    pub(super) fn complete_join_if_answered(&mut self, name: &PartitionName) {
        if self.partitions.get(name).is_some_and(|it| it.join_timer.is_some() && it.pending_handshakes.is_empty()) {
            self.complete_join(name);
        }
    }

    pub(super) fn complete_join(&mut self, name: &PartitionName) {
        if let Some(partition) = self.partitions.get_mut(name) {
            self.timers.cancel(partition.join_timer.take());
            partition.is_join_complete = true;
            partition.priority = Priority::Normal;
            partition.waiters = None;
        }
    }

    /// The member has answered our ping.
    pub(super) fn layer_1_answered(&mut self, name: &PartitionName, node: NodeId) {
        if let Some(member) = self.partitions.get_mut(name).and_then(|partition| partition.member(node)) {
            member.is_layer_1_contact = true;
        }
    }

    pub(super) fn serve_layer_1(&mut self, name: &PartitionName, caller: &Contact, request: &Request) -> ServeResult {
        let Some(partition) = self.partitions.get_mut(name).filter(|_| caller.id != self.me.id) else {
            return Ok(None);
        };
        if request.method == "leaveNotice" {
            partition.forget(caller.id);
            return Ok(None);
        }
        let served = serve_table(request, |target| {
            let others = partition.members.iter().filter(|member| member.contact.id != caller.id);
            // List only recent layer-1 callers and neighbours. A dead contact would cost the caller a timeout.
            let mut alive: Vec<&Contact> = others
                .filter(|member| self.now < member.last_seen + MEMBER_TTL)
                .filter(|member| {
                    member.is_layer_1_contact || partition.neighbors.iter().any(|it| it.id == member.contact.id)
                })
                .map(|member| &member.contact)
                .collect();
            alive.sort_unstable_by_key(|contact| contact.id.distance(target));
            alive.into_iter().take(NEAREST_NODES).map(Contact::to_wire).collect()
        })?;
        partition.remember(caller.clone(), self.now).is_layer_1_contact = true;
        self.schedule_neighbor_search(name);
        Ok(served)
    }
}
