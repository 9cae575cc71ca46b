//! Opens and closes links. There is at most one link to each node, whichever side dialled and however often.
//!
//! To reach a node, we dial it. If it has no server, or its server cannot be reached, we route it a request to dial us.
//! Frames for the node wait in a pending link meanwhile. Every pending link ends within `CONNECT_TIMEOUT`, either as a
//! link or in `node_lost`.
//!
//! Two nodes may dial each other at the same time. Both then apply the same tie-break, a hash of the two ids, and so
//! keep the same connection. The waiting frames go to that one. A node may also dial again because its connection
//! has died unnoticed, as when a phone changes network. So before we refuse it, we ping it on the old link.
//!
//! A busy stock node closes idle connections unless they are *locked*, so we lock the links that the DHT needs.
//!
//! The handshake authenticates nobody, so any node can claim any id. The one safeguard is for entry points: an inbound
//! connection never replaces a link that we dialled to one.

use std::{sync::Arc, time::Instant};

use bytes::Bytes;
use md5::{Digest, Md5};
use pombal_proto::overlay::dht::{
    ConnectivityResponse, DialBackRequest, DisconnectMode, DisconnectNotice, Envelope, HandshakeError,
    HandshakeRequest, HandshakeResponse, LockRequest, LockResponse, PingRequest, RpcError, UnlockRequest, envelope,
};
use prost::Message;
use tracing::debug;

use super::state::{CallPurpose, Dial, Duplicate, Link, Peer, PendingLink, Role, Socket, SocketId, StoreHealth, Timer};
use crate::{
    address::{Contact, NodeId},
    inbox::Received,
    limits::{CLOSE_TIMEOUT, CONNECT_TIMEOUT, DUPLICATE_PROBE_TIMEOUT, REDIAL_DELAY, SLOW_DIAL, UNREACHABLE_NODES_MAX},
    outbox::{Close, Outbox},
    rpc::{self, Body, PROTOCOL_VERSION, Request, ServeResult, count_ignored, service},
};

const APPLICATION: &str = "pombal-";
const LOCK_NAME: &str = "pombal";

/// The tie-break between two connections of one pair of nodes. Both ends compute the same result.
pub(super) fn keeps_own_connection(listener: NodeId, dialler: NodeId) -> bool {
    let rank = |a: NodeId, b: NodeId| {
        let hash = Md5::digest(format!("{a},{b}"));
        i32::from_le_bytes([hash[0], hash[1], hash[2], hash[3]])
    };
    rank(listener, dialler) < rank(dialler, listener)
}

fn application_version() -> String {
    format!("{APPLICATION}{}", env!("CARGO_PKG_VERSION"))
}

impl Peer {
    pub fn take_dials(&mut self) -> Vec<Dial> {
        std::mem::take(&mut self.links.dials)
    }

    /// A WebSocket was accepted, with this `action` in its URL. `None` if it is to be dropped.
    pub fn handle_inbound(&mut self, action: Option<&str>) -> Option<(SocketId, Arc<Outbox>)> {
        // Well before the limit, because a socket counts until it has closed.
        if self.links.free_sockets() <= 2 * self.links.pending_max() {
            self.make_room();
        }
        if self.stopped || self.links.free_sockets() <= self.links.pending_max() {
            metrics::counter!("pombal_overlay_connections_refused_total").increment(1);
            return None;
        }
        let (role, timeout) = match action {
            Some("connectivityRequest") if self.serves_as_entry_point => (Role::ConnectivityCheck, CONNECT_TIMEOUT),
            // A probe needs no more than the upgrade.
            Some("connectivityRequest" | "connectivityProbe") => (Role::Closing, CLOSE_TIMEOUT),
            _ => (Role::Accepted, CONNECT_TIMEOUT),
        };
        let (socket, outbox) = self.links.add_socket(role);
        self.set_role(socket, role, Some(self.now + timeout));
        Some((socket, outbox))
    }

    /// Returns the stream message in the frame, if it has one that is new to us.
    pub fn handle_frame(&mut self, socket: SocketId, frame: Bytes) -> Option<Received> {
        let role = self.links.sockets.get(&socket)?.role;
        let Ok(Envelope { service, body: Some(body), .. }) = Envelope::decode(frame) else {
            count_ignored("malformed");
            return None;
        };
        match (role, body) {
            (Role::Linked(node), envelope::Body::Rpc(rpc)) if self.links.get(node).is_some() => {
                return self.handle_rpc(node, &service, rpc);
            }
            (Role::Accepted, envelope::Body::HandshakeRequest(request)) => self.answer_handshake(socket, &request),
            (Role::Dialled(node), envelope::Body::HandshakeResponse(response)) => {
                self.handshake_answered(socket, node, &response);
            }
            (Role::ConnectivityCheck, envelope::Body::ConnectivityRequest(_)) => self.answer_connectivity_check(socket),
            _ => count_ignored("unexpected"),
        }
        None
    }

    pub fn handle_dial_error(&mut self, socket: SocketId, reason: &str) {
        if let Some(Socket { role: Role::Dialled(node), .. }) = self.links.sockets.get(&socket) {
            self.fail_pending_link(*node, reason);
        }
    }

    pub fn handle_closed(&mut self, socket: SocketId) {
        let Some(Socket { role, timer, .. }) = self.links.sockets.remove(&socket) else { return };
        self.timers.cancel(timer);
        match role {
            Role::Dialled(node) => self.fail_pending_link(node, "closed before the handshake"),
            Role::Linked(node) if self.links.get(node).is_some_and(|link| link.socket == socket) => self.unlink(node),
            _ => {}
        }
    }

    /// Whether the socket's node is our neighbour in any partition.
    pub fn is_neighbor(&self, socket: SocketId) -> bool {
        let Some(&Socket { role: Role::Linked(node), .. }) = self.links.sockets.get(&socket) else { return false };
        self.links.get(node).is_some_and(|link| !link.partitions.is_empty())
    }

    pub fn set_paused(&mut self, socket: SocketId, paused: bool) {
        if let Some(&Socket { role: Role::Linked(node), .. }) = self.links.sockets.get(&socket)
            && let Some(link) = self.links.get_mut(node)
        {
            link.paused = paused;
        }
    }

    /// Starts to open a link if there is none and the limits allow it. Returns whether a link is now open or pending.
    pub(super) fn ensure_link(&mut self, contact: &Contact) -> bool {
        let node = contact.id;
        if self.links.is_open_or_pending(node) {
            return true;
        }
        // Entry points are dialled only by `entry_points`, at their configured address and with their own backoff.
        let is_excluded = self.stopped || node == self.me.id || self.is_entry_point(node);
        // Two nodes without a server would need WebRTC.
        let is_excluded = is_excluded || (contact.endpoint.is_none() && self.me.endpoint.is_none());
        let is_at_limit = self.links.pending.len() >= self.links.pending_max() || self.links.free_sockets() == 0;
        if is_excluded || is_at_limit || self.links.unreachable_until.get(&node).is_some_and(|&until| until > self.now)
        {
            return false;
        }
        self.open_link(contact, false);
        true
    }

    /// Dials the node, or asks it to dial us. Does nothing if that is done or under way.
    pub(super) fn open_link(&mut self, contact: &Contact, is_entry_point: bool) {
        if self.links.is_open_or_pending(contact.id) {
            return;
        }
        let socket = contact.endpoint.clone().map(|endpoint| {
            let (socket, outbox) = self.links.add_socket(Role::Dialled(contact.id));
            let request = HandshakeRequest {
                source: Some(self.me.to_wire()),
                target: Some(contact.to_wire()),
                protocol_version: PROTOCOL_VERSION.to_owned(),
                application_version: application_version(),
            };
            self.send_on_socket(socket, service::HANDSHAKER, envelope::Body::HandshakeRequest(request));
            self.links.dials.push(Dial { socket, outbox, endpoint, is_entry_point });
            socket
        });
        let timer = self.timers.set(self.now + CONNECT_TIMEOUT, Timer::PendingLink(contact.id));
        let pending = PendingLink {
            contact: contact.clone(),
            since: self.now,
            is_dial_back_requested: false,
            is_needed: false,
            socket,
            frames: Vec::new(),
            bytes: 0,
            timer,
        };
        self.links.pending.insert(contact.id, pending);
        match socket {
            Some(_) => _ = self.timers.set(self.now + SLOW_DIAL, Timer::SlowDial(contact.id)),
            None => self.request_dial_back(contact.id),
        }
    }

    /// For a pending link. A node behind a firewall still dials out, and lookups end at it like at any other.
    pub(super) fn request_dial_back(&mut self, node: NodeId) {
        if !self.is_entry_point(node)
            && self.me.endpoint.is_some()
            && let Some(pending) = self.links.pending.get_mut(&node)
            && !std::mem::replace(&mut pending.is_dial_back_requested, true)
        {
            let contact = pending.contact.clone();
            self.notify_routed(&contact, service::DIAL_BACK, "requestConnection", DialBackRequest {}.pack());
        }
    }

    /// The node has asked us to dial it.
    pub(super) fn dial_back(&mut self, contact: &Contact) {
        if contact.endpoint.is_some()
            && self.ensure_link(contact)
            && let Some(pending) = self.links.pending.get_mut(&contact.id)
        {
            pending.is_dial_back_requested = true;
        }
    }

    pub(super) fn fail_pending_link(&mut self, node: NodeId, reason: &str) {
        self.request_dial_back(node);
        let Some(pending) = self.links.pending.remove(&node) else { return };
        debug!(%node, ?reason, "cannot connect");
        self.timers.cancel(pending.timer);
        if let Some(socket) = pending.socket {
            self.close_socket(socket);
        }
        if self.links.unreachable_until.len() < UNREACHABLE_NODES_MAX {
            self.links.unreachable_until.insert(node, self.now + REDIAL_DELAY);
        }
        self.node_lost(node, reason);
    }

    pub(super) fn serve_connections(&mut self, from: NodeId, request: &Request) -> ServeResult {
        match request.method.as_str() {
            // We close idle links only when we are full, and locked ones last.
            method @ ("lockRequest" | "unlockRequest") => {
                let is_locked = method == "lockRequest";
                self.links.get_mut(from).into_iter().for_each(|link| link.is_locked = is_locked);
                Ok(is_locked.then(|| LockResponse { accepted: true }.pack()))
            }
            "gracefulDisconnect" => {
                self.unlink(from);
                Ok(None)
            }
            _ => Err(RpcError::UnknownMethod),
        }
    }

    /// A busy stock node closes idle connections unless they are locked.
    pub(super) fn lock_link(&mut self, node: NodeId) {
        self.links.pending.get_mut(&node).into_iter().for_each(|pending| pending.is_needed = true);
        if self.links.get_mut(node).is_some_and(|link| link.needed_at.replace(self.now).is_none()) {
            self.call_and_forget(
                node,
                service::CONNECTIONS,
                "lockRequest",
                LockRequest { name: LOCK_NAME.into() }.pack(),
            );
        }
    }

    pub(super) fn unlock_unneeded(&mut self) {
        let kept = self.links_for_routing();
        for node in self.links.release_unneeded(|node| kept.contains(&node), self.now) {
            self.notify(node, service::CONNECTIONS, "unlockRequest", UnlockRequest { name: LOCK_NAME.into() }.pack());
        }
    }

    pub(super) fn close_all_sockets(&mut self) {
        let notice = DisconnectNotice { mode: DisconnectMode::Leaving.into() }.pack();
        for node in self.links.by_distance(self.me.id).collect::<Vec<_>>() {
            self.notify(node, service::CONNECTIONS, "gracefulDisconnect", notice.clone());
            self.links.remove(node);
        }
        for (_, socket) in self.links.sockets.drain() {
            socket.outbox.close(Close::Leaving);
        }
        self.links.pending.clear();
    }

    fn answer_handshake(&mut self, socket: SocketId, request: &HandshakeRequest) {
        let Some(contact) = request.source.as_ref().and_then(Contact::from_wire) else {
            count_ignored("malformed");
            return self.close_socket(socket);
        };
        let is_pombal = request.application_version.starts_with(APPLICATION);
        let refusal = self.handshake_error(contact.id, request);
        if refusal == Some(HandshakeError::Duplicate)
            && let Some(probed) = self.link_that_may_be_dead(contact.id)
        {
            self.set_role(socket, Role::Duplicate, Some(self.now + CONNECT_TIMEOUT));
            let (node, ping) = (contact.id, PingRequest { request_id: self.random_id() }.pack());
            let purpose = CallPurpose::Probe(Box::new(Duplicate { socket, probed, contact, is_pombal }));
            return self.call(node, service::LAYER_0, "ping", ping, DUPLICATE_PROBE_TIMEOUT, purpose);
        }
        self.finish_handshake(socket, contact, is_pombal, refusal);
    }

    fn link_that_may_be_dead(&self, node: NodeId) -> Option<SocketId> {
        let link = self.links.get(node).filter(|link| !self.is_verified(link))?;
        (link.since + DUPLICATE_PROBE_TIMEOUT <= self.now).then_some(link.socket)
    }

    /// Anyone can claim an entry point's id, but only the real one answers at its address.
    fn is_verified(&self, link: &Link) -> bool {
        link.we_dialled && self.is_entry_point(link.contact.id)
    }

    pub(super) fn probe_answered(
        &mut self,
        Duplicate { socket, probed, contact, is_pombal }: Duplicate,
        is_alive: bool,
    ) {
        if !self.links.sockets.get(&socket).is_some_and(|socket| matches!(socket.role, Role::Duplicate)) {
            return;
        }
        let keeps_link =
            self.links.get(contact.id).is_some_and(|link| is_alive || link.paused || link.socket != probed);
        self.finish_handshake(socket, contact, is_pombal, keeps_link.then_some(HandshakeError::Duplicate));
    }

    fn finish_handshake(
        &mut self,
        socket: SocketId,
        contact: Contact,
        is_pombal: bool,
        refusal: Option<HandshakeError>,
    ) {
        let response = HandshakeResponse {
            source: Some(self.me.to_wire()),
            error: refusal.map(Into::into),
            protocol_version: PROTOCOL_VERSION.to_owned(),
            application_version: application_version(),
        };
        self.send_on_socket(socket, service::HANDSHAKER, envelope::Body::HandshakeResponse(response));
        match refusal {
            None => self.link(socket, contact, is_pombal, false),
            // Closing at once could make the dialler give up its queued frames before our connection reaches it.
            Some(HandshakeError::Duplicate) => self.set_role(socket, Role::Closing, Some(self.now + CLOSE_TIMEOUT)),
            Some(_) => self.close_socket(socket),
        }
    }

    fn handshake_error(&self, dialler: NodeId, request: &HandshakeRequest) -> Option<HandshakeError> {
        if !rpc::is_supported(&request.protocol_version) {
            return Some(HandshakeError::UnsupportedVersion);
        }
        let names_another =
            request.target.as_ref().is_some_and(|it| NodeId::from_wire(&it.node_id) != Some(self.me.id));
        if names_another || dialler == self.me.id {
            return Some(HandshakeError::WrongTarget);
        }
        let link = self.links.get(dialler);
        let is_dialling = self.links.pending.get(&dialler).is_some_and(|pending| pending.socket.is_some());
        let is_verified = link.is_some_and(|link| self.is_verified(link));
        let wins_tie = (link.is_some() || is_dialling) && keeps_own_connection(self.me.id, dialler);
        (is_verified || wins_tie).then_some(HandshakeError::Duplicate)
    }

    fn handshake_answered(&mut self, socket: SocketId, node: NodeId, response: &HandshakeResponse) {
        let contact = response.source.as_ref().and_then(Contact::from_wire).filter(|contact| contact.id == node);
        let is_supported = rpc::is_supported(&response.protocol_version);
        match (response.error.map(HandshakeError::try_from), contact) {
            (None, Some(contact)) if is_supported => {
                self.link(socket, contact, response.application_version.starts_with(APPLICATION), true);
            }
            // The node's own connection is on its way, and our frames wait for that.
            (Some(Ok(HandshakeError::Duplicate)), _) => {
                self.close_socket(socket);
                if let Some(pending) = self.links.pending.get_mut(&node) {
                    pending.socket = None;
                }
            }
            (Some(Ok(HandshakeError::WrongTarget)), _) | (None, None) => {
                self.fail_pending_link(node, "the node at that address has another id");
            }
            _ => self.fail_pending_link(node, "the protocol versions do not match"),
        }
    }

    /// Stock nodes do not start without this answer. We do not probe the caller, because that would dial any address
    /// that it names.
    fn answer_connectivity_check(&mut self, socket: SocketId) {
        let response = ConnectivityResponse {
            host: "0.0.0.0".to_owned(),
            reachability: "unknown".to_owned(),
            protocol_version: PROTOCOL_VERSION.to_owned(),
            ..ConnectivityResponse::default()
        };
        self.send_on_socket(socket, service::CONNECTIVITY, envelope::Body::ConnectivityResponse(response));
        self.set_role(socket, Role::Closing, Some(self.now + CLOSE_TIMEOUT));
    }

    fn link(&mut self, socket: SocketId, contact: Contact, is_pombal: bool, we_dialled: bool) {
        let node = contact.id;
        let Some(outbox) = self.links.sockets.get(&socket).map(|socket| socket.outbox.clone()) else { return };
        self.set_role(socket, Role::Linked(node), None);
        self.links.unreachable_until.remove(&node);
        let is_needed = self.links.pending.get(&node).is_some_and(|pending| pending.is_needed)
            || self.links.get(node).is_some_and(|replaced| replaced.needed_at.is_some());
        if let Some(pending) = self.links.pending.remove(&node) {
            self.timers.cancel(pending.timer);
            if let Some(own) = pending.socket.filter(|&own| own != socket) {
                self.close_socket(own);
            }
            for frame in pending.frames {
                outbox.push(frame);
            }
        }
        let was_isolated = self.is_isolated();
        let replaced = self.links.remove(node).inspect(|old| old.outbox.close(Close::Normal));
        let partitions = replaced.map(|old| old.partitions).unwrap_or_default();
        // Only an address that we have dialled is known to work.
        if we_dialled {
            self.remember_node(&contact);
        }
        self.links.insert(Link {
            contact,
            is_pombal,
            paused: false,
            partitions,
            socket,
            outbox,
            we_dialled,
            since: self.now,
            needed_at: None,
            is_locked: false,
            store_health: StoreHealth::default(),
            explored_at: None,
        });
        debug!(%node, we_dialled, "connected");
        if is_needed {
            self.lock_link(node);
        }
        if was_isolated && !self.serves_as_entry_point {
            self.partitions.values_mut().for_each(|partition| partition.announcement.is_located = false);
        }
        if self.entry_point_linked(node) || was_isolated {
            self.bootstrap_from(node);
        }
        self.review_holders(node, true);
        self.schedule_handoff(node);
        if was_isolated {
            self.survey_all_partitions();
        }
    }

    pub(super) fn unlink(&mut self, node: NodeId) {
        let Some(link) = self.links.remove(node) else { return };
        debug!(%node, "disconnected");
        self.close_socket(link.socket);
        for name in &link.partitions {
            self.neighbor_disconnected(name, node);
        }
        self.node_lost(node, "the connection closed");
    }

    fn node_lost(&mut self, node: NodeId, reason: &str) {
        self.entry_point_lost(node, reason);
        self.fail_calls_to(node);
        self.review_holders(node, false);
    }

    fn send_on_socket(&mut self, socket: SocketId, service: &str, body: envelope::Body) {
        let frame = rpc::frame(self.random_id(), service, body);
        if let Some(socket) = self.links.sockets.get(&socket) {
            socket.outbox.push(frame);
        }
    }

    fn set_role(&mut self, id: SocketId, role: Role, close_at: Option<Instant>) {
        if let Some(socket) = self.links.sockets.get_mut(&id) {
            self.timers.cancel(socket.timer);
            socket.role = role;
            socket.timer = close_at.map(|at| self.timers.set(at, Timer::CloseSocket(id)));
        }
    }

    /// The socket still counts towards the limit until its task reports that it has closed.
    pub(super) fn close_socket(&mut self, socket: SocketId) {
        self.set_role(socket, Role::Closing, None);
        if let Some(socket) = self.links.sockets.get(&socket) {
            socket.outbox.close(Close::Normal);
        }
    }
}
