//! Connections: at most one link to each node, whoever dialled and however often.
//!
//! A *socket* is a WebSocket, an *opening* is our wish for a link with the frames that wait for it, and a *link* is a
//! socket whose handshake is complete. Every opening ends, within a time limit, in a link or in `node_lost`.

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, atomic::AtomicUsize},
    time::Instant,
};

use bytes::Bytes;
use md5::{Digest, Md5};
use pombal_proto::overlay::dht::{
    ConnectivityResponse, DialBackRequest, DisconnectMode, DisconnectNotice, Envelope, HandshakeError,
    HandshakeRequest, HandshakeResponse, LockRequest, LockResponse, RpcError, envelope,
};
use prost::Message;
use tracing::debug;

use super::{Name, Peer, Timer, count_ignored};
use crate::{
    address::{Contact, Endpoint, NodeId},
    inbox::Received,
    limits::{
        CLOSE_TIMEOUT, ITEM_BYTES, OPENING_BYTES_MAX, OPENING_TIMEOUT, OPENINGS_MAX, SOCKETS_MAX, UNREACHABLE_FOR,
        UNREACHABLE_MAX,
    },
    outbox::{Close, Outbox},
    rpc::{self, Body, PROTOCOL_VERSION, Request, Served, service},
    timers::TimerKey,
};

const APPLICATION: &str = "pombal-";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct SocketId(u64);

/// A request to open a socket. It is to be given up if the outbox closes first.
pub struct Dial {
    pub socket: SocketId,
    pub outbox: Arc<Outbox>,
    pub endpoint: Endpoint,
    /// Configured by the operator, not learned from a peer.
    pub is_entry_point: bool,
}

#[derive(Default)]
pub(super) struct Links {
    sockets: HashMap<SocketId, Socket>,
    openings: HashMap<NodeId, Opening>,
    open: HashMap<NodeId, Link>,
    unreachable_until: HashMap<NodeId, Instant>,
    dials: Vec<Dial>,
    sockets_made: u64,
    queued_bytes: Arc<AtomicUsize>,
    queued_bytes_max: usize,
}

struct Socket {
    outbox: Arc<Outbox>,
    role: Role,
    timer: Option<TimerKey>,
}

#[derive(Clone, Copy)]
enum Role {
    Accepted,
    Dialled(NodeId),
    /// It stays so after being replaced, for the frames still on their way.
    Linked(NodeId),
    ConnectivityCheck,
    Spent,
}

struct Opening {
    /// Absent while we wait for the node to dial us.
    socket: Option<SocketId>,
    frames: Vec<Bytes>,
    bytes: usize,
    timer: TimerKey,
}

pub(super) struct Link {
    pub contact: Contact,
    /// The node says that it runs Pombal.
    pub own_kind: bool,
    /// We have stopped reading it, so its silence is our doing.
    pub paused: bool,
    /// Where it is our neighbour.
    pub partitions: HashSet<Name>,
    socket: SocketId,
    outbox: Arc<Outbox>,
    we_dialled: bool,
}

impl Links {
    pub fn new(queued_bytes_max: usize) -> Links {
        Links { queued_bytes_max, ..Links::default() }
    }

    pub fn count(&self) -> usize {
        self.open.len()
    }

    pub fn get(&self, node: NodeId) -> Option<&Link> {
        self.open.get(&node)
    }

    pub fn get_mut(&mut self, node: NodeId) -> Option<&mut Link> {
        self.open.get_mut(&node)
    }

    /// The `count` linked nodes nearest to `target`, nearest first.
    pub fn nearest(&self, target: NodeId, count: usize) -> Vec<&Contact> {
        let mut all: Vec<_> = self.open.iter().map(|(id, link)| (id.distance(target), &link.contact)).collect();
        if all.len() > count {
            all.select_nth_unstable_by_key(count, |&(distance, _)| distance);
            all.truncate(count);
        }
        all.sort_unstable_by_key(|&(distance, _)| distance);
        all.into_iter().map(|(_, contact)| contact).collect()
    }

    pub fn count_nearer(&self, target: NodeId, than: NodeId) -> usize {
        let limit = than.distance(target);
        self.open.keys().filter(|id| id.distance(target) < limit).count()
    }

    /// Whether the frame was queued, on a link or for one that is opening. Never dials.
    pub fn send(&mut self, to: NodeId, frame: Bytes) -> bool {
        if let Some(link) = self.open.get(&to) {
            return link.outbox.push(frame);
        }
        let cost = frame.len() + ITEM_BYTES;
        let Some(opening) = self.openings.get_mut(&to).filter(|it| it.bytes + cost <= OPENING_BYTES_MAX) else {
            return false;
        };
        opening.bytes += cost;
        opening.frames.push(frame);
        true
    }

    pub fn sweep(&mut self, now: Instant) {
        self.unreachable_until.retain(|_, until| *until > now);
    }

    fn add_socket(&mut self, role: Role) -> (SocketId, Arc<Outbox>) {
        self.sockets_made += 1;
        let (id, outbox) =
            (SocketId(self.sockets_made), Arc::new(Outbox::new(self.queued_bytes.clone(), self.queued_bytes_max)));
        self.sockets.insert(id, Socket { outbox: outbox.clone(), role, timer: None });
        (id, outbox)
    }
}

/// The tie-break between two connections of one pair of nodes. Both ends reach the same verdict.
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
        if self.stopped || self.links.sockets.len() >= SOCKETS_MAX - OPENINGS_MAX {
            metrics::counter!("pombal_overlay_connections_refused_total").increment(1);
            return None;
        }
        let (role, patience) = match action {
            Some("connectivityRequest") if self.serves_as_entry_point => (Role::ConnectivityCheck, OPENING_TIMEOUT),
            // A probe needs no more than the upgrade.
            Some("connectivityRequest" | "connectivityProbe") => (Role::Spent, CLOSE_TIMEOUT),
            _ => (Role::Accepted, OPENING_TIMEOUT),
        };
        let (socket, outbox) = self.links.add_socket(role);
        self.set_role(socket, role, Some(self.now + patience));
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
            (Role::Linked(node), envelope::Body::Rpc(rpc)) if self.links.open.contains_key(&node) => {
                return self.handle_rpc(node, &service, rpc);
            }
            (Role::Accepted, envelope::Body::HandshakeRequest(request)) => self.answer_handshake(socket, &request),
            (Role::Dialled(node), envelope::Body::HandshakeResponse(response)) => {
                self.handshake_answered(socket, node, &response);
            }
            (Role::ConnectivityCheck, envelope::Body::ConnectivityRequest(_)) => self.answer_check(socket),
            _ => count_ignored("unexpected"),
        }
        None
    }

    pub fn handle_dial_error(&mut self, socket: SocketId, reason: &str) {
        if let Some(Socket { role: Role::Dialled(node), .. }) = self.links.sockets.get(&socket) {
            self.abandon_opening(*node, reason);
        }
    }

    pub fn handle_closed(&mut self, socket: SocketId) {
        let Some(Socket { role, timer, .. }) = self.links.sockets.remove(&socket) else { return };
        self.timers.cancel(timer);
        match role {
            Role::Dialled(node) => self.abandon_opening(node, "closed before the handshake"),
            Role::Linked(node) if self.links.get(node).is_some_and(|link| link.socket == socket) => self.unlink(node),
            _ => {}
        }
    }

    pub fn set_paused(&mut self, socket: SocketId, paused: bool) {
        if let Some(Socket { role: Role::Linked(node), .. }) = self.links.sockets.get(&socket)
            && let Some(link) = self.links.open.get_mut(node)
        {
            link.paused = paused;
        }
    }

    /// Whether there is a link to the node now, or one on its way.
    pub(super) fn reach(&mut self, contact: &Contact) -> bool {
        let node = contact.id;
        if self.links.open.contains_key(&node) || self.links.openings.contains_key(&node) {
            return true;
        }
        // Entry points are dialled at their configured address and at their own pace.
        let is_excluded = self.stopped || node == self.me.id || self.is_entry_point(node);
        let is_crowded = self.links.openings.len() >= OPENINGS_MAX || self.links.sockets.len() >= SOCKETS_MAX;
        if is_excluded || is_crowded || self.links.unreachable_until.get(&node).is_some_and(|&until| until > self.now) {
            return false;
        }
        self.open(contact, false);
        true
    }

    /// Dials the node, or asks it to dial us. Does nothing if that is done or under way.
    pub(super) fn open(&mut self, contact: &Contact, is_entry_point: bool) {
        if self.links.open.contains_key(&contact.id) || self.links.openings.contains_key(&contact.id) {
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
            self.send_bare(socket, service::HANDSHAKER, envelope::Body::HandshakeRequest(request));
            self.links.dials.push(Dial { socket, outbox, endpoint, is_entry_point });
            socket
        });
        let timer = self.timers.set(self.now + OPENING_TIMEOUT, Timer::Opening(contact.id));
        self.links.openings.insert(contact.id, Opening { socket, frames: Vec::new(), bytes: 0, timer });
        if socket.is_none() {
            self.notify_routed(contact, service::DIAL_BACK, "requestConnection", DialBackRequest {}.pack());
        }
    }

    pub(super) fn abandon_opening(&mut self, node: NodeId, reason: &str) {
        let Some(opening) = self.links.openings.remove(&node) else { return };
        debug!(%node, ?reason, "cannot connect");
        self.timers.cancel(opening.timer);
        if let Some(socket) = opening.socket {
            self.discard(socket);
        }
        if self.links.unreachable_until.len() < UNREACHABLE_MAX {
            self.links.unreachable_until.insert(node, self.now + UNREACHABLE_FOR);
        }
        self.node_lost(node, reason);
    }

    pub(super) fn greeting_timed_out(&mut self, socket: SocketId) {
        self.discard(socket);
    }

    pub(super) fn serve_connections(&mut self, from: NodeId, request: &Request) -> Served {
        match request.method.as_str() {
            // We close no connection for being idle, so every lock holds without being recorded.
            "lockRequest" => request.read::<LockRequest>().map(|_| Some(LockResponse { accepted: true }.pack())),
            "gracefulDisconnect" => {
                self.unlink(from);
                Ok(None)
            }
            _ => Err(RpcError::UnknownMethod),
        }
    }

    pub(super) fn close_all_sockets(&mut self) {
        let notice = DisconnectNotice { mode: DisconnectMode::Leaving.into() }.pack();
        for node in self.links.open.keys().copied().collect::<Vec<_>>() {
            self.notify(node, service::CONNECTIONS, "gracefulDisconnect", notice.clone());
        }
        for (_, socket) in self.links.sockets.drain() {
            socket.outbox.close(Close::Leaving);
        }
        self.links.open.clear();
        self.links.openings.clear();
    }

    fn answer_handshake(&mut self, socket: SocketId, request: &HandshakeRequest) {
        let Some(contact) = request.source.as_ref().and_then(Contact::from_wire) else {
            count_ignored("malformed");
            return self.discard(socket);
        };
        let refusal = self.judge_handshake(contact.id, request);
        let response = HandshakeResponse {
            source: Some(self.me.to_wire()),
            error: refusal.map(Into::into),
            protocol_version: PROTOCOL_VERSION.to_owned(),
            application_version: application_version(),
        };
        self.send_bare(socket, service::HANDSHAKER, envelope::Body::HandshakeResponse(response));
        match refusal {
            None => self.link(socket, contact, &request.application_version, false),
            // Closing at once could make the dialler give up its queued frames before our connection reaches it.
            Some(HandshakeError::Duplicate) => self.set_role(socket, Role::Spent, Some(self.now + CLOSE_TIMEOUT)),
            Some(_) => self.discard(socket),
        }
    }

    fn judge_handshake(&self, dialler: NodeId, request: &HandshakeRequest) -> Option<HandshakeError> {
        if !rpc::is_supported(&request.protocol_version) {
            return Some(HandshakeError::UnsupportedVersion);
        }
        let names_another =
            request.target.as_ref().is_some_and(|it| NodeId::from_wire(&it.node_id) != Some(self.me.id));
        if names_another || dialler == self.me.id {
            return Some(HandshakeError::WrongTarget);
        }
        let link = self.links.get(dialler);
        let is_dialling = self.links.openings.get(&dialler).is_some_and(|opening| opening.socket.is_some());
        // Anyone can claim an entry point's id, but only the real one answers at its address.
        let is_proven = self.is_entry_point(dialler) && link.is_some_and(|link| link.we_dialled);
        let wins_tie = (link.is_some() || is_dialling) && keeps_own_connection(self.me.id, dialler);
        (is_proven || wins_tie).then_some(HandshakeError::Duplicate)
    }

    fn handshake_answered(&mut self, socket: SocketId, node: NodeId, response: &HandshakeResponse) {
        let contact = response.source.as_ref().and_then(Contact::from_wire).filter(|contact| contact.id == node);
        let is_supported = rpc::is_supported(&response.protocol_version);
        match (response.error.map(HandshakeError::try_from), contact) {
            (None, Some(contact)) if is_supported => self.link(socket, contact, &response.application_version, true),
            // The node's own connection is on its way, and our frames wait for that.
            (Some(Ok(HandshakeError::Duplicate)), _) => {
                self.discard(socket);
                if let Some(opening) = self.links.openings.get_mut(&node) {
                    opening.socket = None;
                }
            }
            (Some(Ok(HandshakeError::WrongTarget)), _) | (None, None) => {
                self.abandon_opening(node, "the node at that address has another id");
            }
            _ => self.abandon_opening(node, "the protocol versions do not match"),
        }
    }

    /// Stock nodes do not start without this answer. We make no probe, which would dial wherever a stranger says.
    fn answer_check(&mut self, socket: SocketId) {
        let response = ConnectivityResponse {
            host: "0.0.0.0".to_owned(),
            reachability: "unknown".to_owned(),
            protocol_version: PROTOCOL_VERSION.to_owned(),
            ..ConnectivityResponse::default()
        };
        self.send_bare(socket, service::CONNECTIVITY, envelope::Body::ConnectivityResponse(response));
        self.set_role(socket, Role::Spent, Some(self.now + CLOSE_TIMEOUT));
    }

    fn link(&mut self, socket: SocketId, contact: Contact, application: &str, we_dialled: bool) {
        let node = contact.id;
        let Some(outbox) = self.links.sockets.get(&socket).map(|socket| socket.outbox.clone()) else { return };
        self.set_role(socket, Role::Linked(node), None);
        self.links.unreachable_until.remove(&node);
        if let Some(opening) = self.links.openings.remove(&node) {
            self.timers.cancel(opening.timer);
            if let Some(own) = opening.socket.filter(|&own| own != socket) {
                self.discard(own);
            }
            for frame in opening.frames {
                outbox.push(frame);
            }
        }
        let replaced = self.links.open.remove(&node).inspect(|old| old.outbox.close(Close::Normal));
        let partitions = replaced.map(|old| old.partitions).unwrap_or_default();
        let own_kind = application.starts_with(APPLICATION);
        self.links.open.insert(node, Link { contact, own_kind, paused: false, partitions, socket, outbox, we_dialled });
        debug!(%node, we_dialled, "connected");
        self.entry_point_linked(node);
    }

    fn unlink(&mut self, node: NodeId) {
        let Some(link) = self.links.open.remove(&node) else { return };
        debug!(%node, "disconnected");
        self.discard(link.socket);
        for name in &link.partitions {
            self.neighbor_disconnected(name, node);
        }
        self.node_lost(node, "the connection closed");
    }

    fn node_lost(&mut self, node: NodeId, reason: &str) {
        self.entry_point_lost(node, reason);
        self.fail_calls_to(node);
    }

    fn send_bare(&mut self, socket: SocketId, service: &str, body: envelope::Body) {
        let frame = rpc::frame(self.fresh_id(), service, body);
        if let Some(socket) = self.links.sockets.get(&socket) {
            socket.outbox.push(frame);
        }
    }

    fn set_role(&mut self, id: SocketId, role: Role, close_at: Option<Instant>) {
        if let Some(socket) = self.links.sockets.get_mut(&id) {
            self.timers.cancel(socket.timer);
            socket.role = role;
            socket.timer = close_at.map(|at| self.timers.set(at, Timer::Greeting(id)));
        }
    }

    /// The socket keeps its place in the count until its task reports the end.
    fn discard(&mut self, socket: SocketId) {
        self.set_role(socket, Role::Spent, None);
        if let Some(socket) = self.links.sockets.get(&socket) {
            socket.outbox.close(Close::Normal);
        }
    }
}
