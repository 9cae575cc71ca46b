//! Routes messages hop by hop towards an id, for ourselves and for other nodes.
//!
//! Each hop sends the message to its linked node nearest to the target, and falls back to another if that one does not
//! take it. Our own messages start along two paths, unless we are linked to the target. A hop accepts each message
//! once, and never sends it to a node that is already on its path.
//!
//! Routing uses the existing links and never dials. Delivery is not guaranteed: an acknowledgement means only that the
//! next hop took the message.

use bytes::Bytes;
use pombal_proto::overlay::dht::{Any, Envelope, RouteAck, RouteError, Routed, Rpc, RpcError, envelope};
use prost::Message;

use super::state::{CallId, CallPurpose, Peer, RouteMode, RouteRetry};
use crate::{
    address::{Contact, NodeId},
    limits::{
        NEAREST_NODES, RELAY_TTL, RELAYS_MAX, ROUTE_ACK_TIMEOUT, ROUTE_HOPS_MAX, ROUTE_RETRIES_MAX,
        ROUTE_RETRY_BYTES_MAX,
    },
    rpc::{self, Body, Incoming, Request, ServeResult, count_ignored, service},
};

impl Peer {
    pub(super) fn notify_routed(&mut self, to: &Contact, service: &str, method: &str, body: Any) {
        let rpc = rpc::notification(method, self.random_id(), body);
        self.send_routed(to, service, rpc);
    }

    pub(super) fn send_routed(&mut self, to: &Contact, service: &str, rpc: Rpc) {
        let payload = self.payload(Some(to), service, envelope::Body::Rpc(rpc));
        let is_linked = self.links.get(to.id).is_some();
        let relay = self.router.relays.get(&to.id).filter(|(_, until)| !is_linked && *until > self.now);
        let (mode, target) = relay.map_or((RouteMode::Route, to.id), |&(relay, _)| (RouteMode::Forward, relay));
        let routed = self.new_routed(target, payload);

        let hops = self.next_hops(target, &routed);
        if hops.first() == Some(&target) {
            return self.send_via(mode, self.pack_with_own_hop(routed), vec![target]);
        }
        let body = self.pack_with_own_hop(routed);
        // Two paths at once. Each gets every second hop, as its first hop and fallbacks.
        for path in 0..2 {
            self.send_via(mode, body.clone(), hops.iter().copied().skip(path).step_by(2).collect());
        }
    }

    pub(super) fn payload(&mut self, to: Option<&Contact>, service: &str, body: envelope::Body) -> Bytes {
        let source = Some(self.me.to_wire());
        let target = to.map(Contact::to_wire);
        let envelope = Envelope { id: self.random_id(), source, target, service: service.to_owned(), body: Some(body) };
        envelope.encode_to_vec().into()
    }

    /// Builds a routed message with us as its origin.
    pub(super) fn new_routed(&mut self, target: NodeId, payload: Bytes) -> Routed {
        let request_id = self.random_id();
        self.router.seen.insert(request_id.as_bytes());
        Routed { request_id, origin: Some(self.me.to_wire()), target: target.to_wire(), payload, ..Routed::default() }
    }

    pub(super) fn serve_routed(&mut self, mode: RouteMode, request: &Request) -> ServeResult {
        let routed: Routed = request.read()?;
        let target = NodeId::from_wire(&routed.target).ok_or(RpcError::Server)?;
        let origin = routed.origin.as_ref().and_then(Contact::from_wire).ok_or(RpcError::Server)?;
        let request_id = routed.request_id.clone();
        let result = if self.router.seen.insert(request_id.as_bytes()).is_none() {
            Err(RouteError::Duplicate)
        } else if mode == RouteMode::Lookup {
            self.note_relay(origin.id, &routed);
            self.serve_lookup(target, &origin, routed)?
        } else if target == self.me.id {
            self.receive_routed(mode, origin.id, routed)?
        } else {
            self.relay(mode, target, routed)
        };
        Ok(Some(RouteAck { request_id, error: result.err().map(Into::into) }.pack()))
    }

    pub(super) fn relay(&mut self, mode: RouteMode, target: NodeId, routed: Routed) -> Result<(), RouteError> {
        let mut hops = self.next_hops(target, &routed);
        if hops.is_empty() || routed.path.len() >= ROUTE_HOPS_MAX {
            return Err(RouteError::NoNextHop);
        }
        hops.truncate(if hops[0] == target { 1 } else { 2 });
        metrics::counter!("pombal_overlay_routed_for_others_total").increment(1);
        self.send_via(mode, self.pack_with_own_hop(routed), hops);
        Ok(())
    }

    /// Sends to the first of `hops`, and to each later one only if those before it decline.
    pub(super) fn send_via(&mut self, mode: RouteMode, body: Any, mut hops: Vec<NodeId>) {
        if hops.is_empty() {
            return;
        }
        let hop = hops.remove(0);
        if hops.is_empty() || self.router.retries >= ROUTE_RETRIES_MAX || body.value.len() > ROUTE_RETRY_BYTES_MAX {
            return self.call_and_forget(hop, service::LAYER_0, mode.method(), body);
        }
        self.router.retries += 1;
        let retry = RouteRetry { mode, body: body.clone(), fallbacks: hops };
        self.call(hop, service::LAYER_0, mode.method(), body, ROUTE_ACK_TIMEOUT, CallPurpose::Route(retry));
    }

    pub(super) fn route_answered(&mut self, retry: RouteRetry, ack: Option<RouteAck>) {
        self.router.retries -= 1;
        if ack.is_none_or(|ack| ack.error.is_some()) {
            self.send_via(retry.mode, retry.body, retry.fallbacks);
        }
    }

    /// The message as the next hop gets it, with us at the end of its path.
    pub(super) fn pack_with_own_hop(&self, mut routed: Routed) -> Any {
        routed.path.push(self.me.to_wire());
        routed.pack()
    }

    /// The possible next hops, best first. A hop may be farther from the target than we are, but not farther than the
    /// previous hop.
    fn next_hops(&self, target: NodeId, routed: &Routed) -> Vec<NodeId> {
        let previous = routed.path.last().and_then(|hop| NodeId::from_wire(&hop.node_id));
        let is_new = |id: &NodeId| {
            !routed.path.iter().any(|hop| hop.node_id == id.as_bytes()[..])
                && !routed.first_hops.contains(&id.to_string())
        };
        let is_progress =
            |id: &NodeId| previous.is_none_or(|previous| id.distance(target) <= previous.distance(target));
        self.links.by_distance(target).take(NEAREST_NODES).filter(is_progress).filter(is_new).collect()
    }

    fn receive_routed(
        &mut self,
        mode: RouteMode,
        origin: NodeId,
        routed: Routed,
    ) -> Result<Result<(), RouteError>, RpcError> {
        let envelope = Envelope::decode(routed.payload.clone()).map_err(|_| RpcError::Server)?;
        if mode == RouteMode::Forward {
            let target =
                envelope.target.as_ref().and_then(|it| NodeId::from_wire(&it.node_id)).ok_or(RpcError::Server)?;
            if target != self.me.id {
                // Route it on with a new id and an empty path, since it may have to pass the nodes that brought it
                // here.
                let Routed { origin, reachable_through, payload, .. } = routed;
                let onward = Routed { origin, reachable_through, ..self.new_routed(target, payload) };
                return Ok(self.relay(RouteMode::Route, target, onward));
            }
        }
        self.note_relay(origin, &routed);
        self.dispatch_routed(envelope);
        Ok(Ok(()))
    }

    /// The source of a routed message is unverified, so such messages go only to layer 1 and to our own lookups, or
    /// ask for a dial.
    fn dispatch_routed(&mut self, envelope: Envelope) {
        let (Some(source), Some(envelope::Body::Rpc(rpc))) =
            (envelope.source.as_ref().and_then(Contact::from_wire), envelope.body)
        else {
            return count_ignored("malformed");
        };
        if let Some(id) = CallId::parse(&envelope.service) {
            return rpc
                .body
                .as_ref()
                .and_then(Body::unpack)
                .into_iter()
                .for_each(|it| self.lookup_answered(id, source.id, it));
        }
        if envelope.service == service::DIAL_BACK {
            return self.dial_back(&source);
        }
        let Some(name) = self.partition_named(&envelope.service, service::LAYER_1) else {
            return count_ignored("unknown_service");
        };
        match Incoming::parse(rpc) {
            Some(Incoming::Request(request)) => {
                if let Some(reply) = request.reply(self.serve_layer_1(&name, &source, &request)) {
                    self.send_routed(&source, &envelope.service, reply);
                }
            }
            Some(Incoming::Reply { .. }) => self.layer_1_answered(&name, source.id),
            None => count_ignored("malformed"),
        }
    }

    fn note_relay(&mut self, origin: NodeId, routed: &Routed) {
        let relay = routed.reachable_through.first().and_then(|relay| NodeId::from_wire(&relay.node_id));
        if let Some(relay) = relay.filter(|&relay| relay != self.me.id && relay != origin)
            && (self.router.relays.len() < RELAYS_MAX || self.router.relays.contains_key(&origin))
        {
            self.router.relays.insert(origin, (relay, self.now + RELAY_TTL));
        }
    }
}
