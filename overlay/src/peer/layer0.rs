//! Serves the DHT for other nodes: it answers routing-table queries, stores entries, and acts as a hop in lookups.
//!
//! This work is not optional. Other nodes treat every connection as a possible next hop, and every node near a key as a
//! holder. If we ignored their requests, their lookups would fail and their publishers would lose messages.
//!
//! Only an entry point fetches and stores on behalf of a joining node. Ring queries get an empty answer.

use pombal_proto::overlay::dht::{
    ClosestPeersRequest, ClosestPeersResponse, ClosestRingPeersRequest, ClosestRingPeersResponse, Envelope,
    ExternalFetchRequest, ExternalStoreRequest, ExternalStoreResponse, LookupResponse, Operation, PeerDescriptor,
    PingRequest, PingResponse, ReplicateRequest, RouteError, Routed, RpcError, StoreRequest, StoreResponse, envelope,
};
use prost::Message;

use super::state::{Peer, Requester, RouteMode};
use crate::{
    address::{Contact, NodeId},
    limits::{LOOKUPS_MAX, NEAREST_NODES, REQUEST_ID_BYTES_MAX},
    rpc::{Body, Request, ServeResult},
};

/// The calls that layers 0 and 1 have in common. `nearest` lists the layer's nodes nearest to an id.
pub(super) fn serve_table(request: &Request, nearest: impl FnOnce(NodeId) -> Vec<PeerDescriptor>) -> ServeResult {
    Ok(Some(match request.method.as_str() {
        "ping" => PingResponse { request_id: request.read::<PingRequest>()?.request_id }.pack(),
        "getClosestPeers" => {
            let ClosestPeersRequest { node_id, request_id } = request.read()?;
            ClosestPeersResponse { peers: nearest(key(&node_id)?), request_id }.pack()
        }
        // An empty answer is enough, since the ring only helps members to prefer nearby neighbours.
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
    pub(super) fn serve_layer_0(&mut self, from: NodeId, request: &Request) -> ServeResult {
        match request.method.as_str() {
            "routeMessage" => self.serve_routed(RouteMode::Route, request),
            "forwardMessage" => self.serve_routed(RouteMode::Forward, request),
            "routeRequest" => self.serve_routed(RouteMode::Lookup, request),
            "storeData" => {
                self.hold_original(request.read::<StoreRequest>()?)?;
                Ok(Some(StoreResponse {}.pack()))
            }
            "replicateData" => {
                self.hold_replica(from, &request.read::<ReplicateRequest>()?.entry.unwrap_or_default())?;
                Ok(None)
            }
            "externalFetchData" if self.serves_as_entry_point => {
                let key = key(&request.read::<ExternalFetchRequest>()?.key)?;
                if self.lookups.len() >= LOOKUPS_MAX || request.id.len() > REQUEST_ID_BYTES_MAX {
                    return Err(RpcError::Server);
                }
                self.look_up(key, Requester::JoiningNode(from, request.id.clone()));
                Ok(None)
            }
            "externalStoreData" if self.serves_as_entry_point => {
                let ExternalStoreRequest { key: bytes, data } = request.read()?;
                let holders = self.store_as_entry_point(key(&bytes)?, from, data.ok_or(RpcError::Server)?)?;
                Ok(Some(ExternalStoreResponse { holders }.pack()))
            }
            _ => serve_table(request, |id| self.nearest_descriptors(id)),
        }
    }

    /// Acts as one hop of another node's lookup: forwards it, and tells the origin what we know.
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
        let nearer = self.links.count_nearer(key, self.me.id, NEAREST_NODES);
        let mut entries = Vec::new();
        match lookup.operation() {
            Operation::Find => {}
            Operation::Fetch => entries = self.store.get(key, self.now),
            Operation::Delete => self.store.delete(key, origin.id),
        }
        for entry in &mut entries {
            entry.stale = nearer >= NEAREST_NODES;
        }
        let path = routed.path.clone();
        let passed_on = if key == self.me.id { Ok(()) } else { self.relay(RouteMode::Lookup, key, routed) };
        let nobody_closer = passed_on.is_err() || nearer == 0;
        let response = LookupResponse { closest: self.nearest_descriptors(key), entries, nobody_closer, path };
        self.notify_routed(origin, &lookup.lookup_id, "sendResponse", response.pack());
        Ok(passed_on)
    }

    /// Asks the holders of our entry under `key` to flag it as deleted. One that misses this lets it expire.
    pub(super) fn withdraw(&mut self, key: NodeId) {
        self.store.delete(key, self.me.id);
        let lookup_id = self.random_id();
        self.send_lookup(key, lookup_id, Operation::Delete);
    }

    pub(super) fn nearest_descriptors(&self, id: NodeId) -> Vec<PeerDescriptor> {
        let links = self.links.by_distance(id).take(NEAREST_NODES).filter_map(|node| self.links.get(node));
        links.map(|link| link.contact.to_wire()).collect()
    }
}
