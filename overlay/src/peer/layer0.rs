//! Our share of the hash table's work: answering for our links, holding entries, and being a hop of lookups.
//!
//! Other nodes treat every connection as a next hop and every node near a key as a holder, so a peer that shirked
//! this would make their publishers lose messages. We keep no bucket table: our links are the nodes we know.

use pombal_proto::overlay::dht::{
    Any, ClosestPeersRequest, ClosestPeersResponse, ClosestRingPeersRequest, ClosestRingPeersResponse, Entry, Envelope,
    ExternalFetchRequest, ExternalFetchResponse, ExternalStoreRequest, ExternalStoreResponse, LookupRequest,
    LookupResponse, Operation, PeerDescriptor, PingRequest, PingResponse, ReplicateRequest, RouteError, Routed,
    RpcError, StoreRequest, StoreResponse, envelope,
};
use prost::Message;

use super::{Peer, Timer, calls::Purpose, routing::Mode};
use crate::{
    address::{Contact, NodeId},
    limits::{CALL_TIMEOUT, ENTRY_LIFE, EXPLORE_CALLS_MAX, EXPLORE_PERIOD, NEAREST, NEIGHBORHOOD},
    rpc::{Body, Request, Served, service},
    store::Refusal,
};

/// The calls that layers 0 and 1 have in common. `nearest` lists the layer's nodes nearest to an id.
pub(super) fn serve_table(request: &Request, nearest: impl FnOnce(NodeId) -> Vec<PeerDescriptor>) -> Served {
    Ok(Some(match request.method.as_str() {
        "ping" => PingResponse { request_id: request.read::<PingRequest>()?.request_id }.pack(),
        "getClosestPeers" => {
            let ClosestPeersRequest { node_id, request_id } = request.read()?;
            ClosestPeersResponse { peers: nearest(key(&node_id)?), request_id }.pack()
        }
        // The ring only helps members to prefer neighbours nearby.
        "getClosestRingPeers" => {
            let ClosestRingPeersRequest { request_id, .. } = request.read()?;
            ClosestRingPeersResponse { request_id, ..Default::default() }.pack()
        }
        _ => return Err(RpcError::UnknownMethod),
    }))
}

fn key(bytes: &[u8]) -> Result<NodeId, RpcError> {
    NodeId::from_wire(bytes).ok_or(RpcError::Server)
}

impl Peer {
    pub(super) fn serve_layer_0(&mut self, from: NodeId, request: &Request) -> Served {
        match request.method.as_str() {
            "routeMessage" => self.serve_routed(Mode::Route, request),
            "forwardMessage" => self.serve_routed(Mode::Forward, request),
            "routeRequest" => self.serve_routed(Mode::Lookup, request),
            "storeData" => {
                let StoreRequest { key, data, creator, created, ttl_ms } = request.read()?;
                self.hold(&Entry { key, data, creator, created, ttl_ms, ..Entry::default() })?;
                Ok(Some(StoreResponse {}.pack()))
            }
            "replicateData" => {
                self.hold(&request.read::<ReplicateRequest>()?.entry.unwrap_or_default())?;
                Ok(None)
            }
            "externalFetchData" if self.serves_as_entry_point => {
                let key = key(&request.read::<ExternalFetchRequest>()?.key)?;
                Ok(Some(ExternalFetchResponse { entries: self.store.get(key, self.now) }.pack()))
            }
            "externalStoreData" if self.serves_as_entry_point => {
                let ExternalStoreRequest { key: bytes, data } = request.read()?;
                let holders = self.store_as_entry_point(key(&bytes)?, from, data.ok_or(RpcError::Server)?)?;
                Ok(Some(ExternalStoreResponse { holders }.pack()))
            }
            _ => serve_table(request, |id| self.nearest_descriptors(id)),
        }
    }

    /// Holds the entry, and copies it to where a stock node's lookup would end. Returns the holders.
    pub(super) fn store_as_entry_point(
        &mut self,
        key: NodeId,
        creator: NodeId,
        data: Any,
    ) -> Result<Vec<PeerDescriptor>, RpcError> {
        let entry = Entry {
            key: key.to_wire(),
            data: Some(data),
            creator: creator.to_wire(),
            created: Some(self.wall_time()),
            stored: Some(self.wall_time()),
            ttl_ms: ENTRY_LIFE.as_millis() as u32,
            ..Entry::default()
        };
        self.hold(&entry)?;
        let replica = ReplicateRequest { entry: Some(entry) }.pack();
        let mut holders = vec![self.me.to_wire()];
        for holder in self.links.nearest(key, NEAREST).into_iter().cloned().collect::<Vec<_>>() {
            self.notify(holder.id, service::LAYER_0, "replicateData", replica.clone());
            holders.push(holder.to_wire());
        }
        Ok(holders)
    }

    /// One hop of somebody's lookup: pass it on, and tell the origin what we know.
    pub(super) fn serve_lookup(
        &mut self,
        key: NodeId,
        origin: &Contact,
        routed: Routed,
    ) -> Result<Result<(), RouteError>, RpcError> {
        let Ok(Envelope { body: Some(envelope::Body::LookupRequest(lookup)), .. }) =
            Envelope::decode(routed.payload.clone())
        else {
            return Err(RpcError::Server);
        };
        let nearer = self.links.count_nearer(key, self.me.id);
        let mut entries = Vec::new();
        match lookup.operation() {
            Operation::Find => {}
            Operation::Fetch => entries = self.store.get(key, self.now),
            Operation::Delete => self.store.delete(key, origin.id),
        }
        for entry in &mut entries {
            entry.stale = nearer >= NEAREST;
        }
        let path = routed.path.clone();
        let passed_on = if key == self.me.id { Ok(()) } else { self.relay(Mode::Lookup, key, routed) };
        let nobody_closer = passed_on.is_err() || nearer == 0;
        let response = LookupResponse { closest: self.nearest_descriptors(key), entries, nobody_closer, path };
        self.notify_routed(origin, &lookup.lookup_id, "sendResponse", response.pack());
        Ok(passed_on)
    }

    /// Asks the holders of our entry under `key` to flag it as deleted. One that misses this lets it expire.
    pub(super) fn withdraw(&mut self, key: NodeId) {
        self.store.delete(key, self.me.id);
        let mut hops: Vec<NodeId> = self.links.nearest(key, NEAREST).iter().map(|hop| hop.id).collect();
        for directory in self.linked_entry_points(true) {
            if !hops.contains(&directory) {
                hops.push(directory);
            }
        }
        let lookup = LookupRequest { lookup_id: self.fresh_id(), operation: Operation::Delete.into() };
        let payload = self.payload(None, service::LAYER_0, envelope::Body::LookupRequest(lookup));
        let first_hops = hops.iter().map(NodeId::to_string).collect();
        let routed = Routed { first_hops, ..self.wrap(key, payload) };
        let body = self.signed_off(routed);
        for hop in hops {
            self.hand_over(Mode::Lookup, body.clone(), vec![hop]);
        }
    }

    /// Looks for the nodes nearest our own id. Routed messages reach us through them.
    pub(super) fn explore(&mut self) {
        let at = self.in_about(EXPLORE_PERIOD);
        self.timers.set(at, Timer::Explore);
        self.explored.clear();
        let nearest: Vec<NodeId> = self.links.nearest(self.me.id, 3).iter().map(|contact| contact.id).collect();
        for node in [nearest, self.linked_entry_points(true), self.linked_entry_points(false)].concat() {
            self.ask_about_us(node);
        }
    }

    /// The question also puts us in the node's table.
    pub(super) fn ask_about_us(&mut self, node: NodeId) {
        if self.explored.insert(node) {
            let request = ClosestPeersRequest { node_id: self.me.id.to_wire(), request_id: self.fresh_id() };
            self.call(node, service::LAYER_0, "getClosestPeers", request.pack(), CALL_TIMEOUT, Purpose::Explore);
        }
    }

    pub(super) fn exploration_answered(&mut self, response: Option<ClosestPeersResponse>) {
        for contact in response.iter().flat_map(|it| &it.peers).take(NEIGHBORHOOD).filter_map(Contact::from_wire) {
            let is_near = self.links.count_nearer(self.me.id, contact.id) < NEIGHBORHOOD;
            let may_ask = self.explored.len() < EXPLORE_CALLS_MAX && !self.explored.contains(&contact.id);
            if is_near && may_ask && self.reach(&contact) {
                self.ask_about_us(contact.id);
            }
        }
    }

    fn hold(&mut self, entry: &Entry) -> Result<(), RpcError> {
        self.store.insert(entry, self.now, self.wall_time()).map_err(|refusal| {
            let reason = match refusal {
                Refusal::Malformed => "malformed",
                Refusal::Full => "full",
            };
            metrics::counter!("pombal_overlay_entries_refused_total", "reason" => reason).increment(1);
            RpcError::Server
        })
    }

    fn nearest_descriptors(&self, id: NodeId) -> Vec<PeerDescriptor> {
        self.links.nearest(id, NEAREST).into_iter().map(Contact::to_wire).collect()
    }
}
