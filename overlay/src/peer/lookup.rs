//! Fetches the entries that the DHT holds under a key.
//!
//! A lookup goes to each of the linked nodes that would hold our own entry: the five nearest to the key, and all that tie
//! with them. Each routes it on towards the key. Every hop answers with its entries and its nodes nearest to the key, and
//! we merge the answers.
//!
//! A stock lookup takes only two paths. That would miss members, because a stock node skips the holders that it cannot
//! reach, and stores at any five of those that tie.
//!
//! The lookup ends when all that were asked have answered, and so has the nearest node that they name. Failing that, it
//! ends shortly after one reports that no node is closer, or at its timeout.
//!
//! A lookup that times out is not retried here. Its result is marked as incomplete, and the requester decides.

use pombal_proto::overlay::dht::{
    Entry, ExternalFetchResponse, LookupRequest, LookupResponse, Operation, Routed, envelope,
};
use prost::Message;

use super::state::{CallId, Lookup, LookupResult, Peer, Requester, RouteMode, Timer};
use crate::{
    address::{Contact, NodeId},
    limits::{ENTRY_BYTES_MAX, LOOKUP_GRACE, LOOKUP_TIMEOUT, NEAREST_NODES},
    rpc::{self, Body, service},
};

impl Peer {
    /// Starts a lookup. It finishes exactly once, and never inside this call.
    pub(super) fn look_up(&mut self, key: NodeId, requester: Requester) {
        let id = CallId::random(&mut self.rng);
        let hops = self.send_lookup(key, id.to_string(), Operation::Fetch);
        let found = LookupResult {
            entries: self.store.get(key, self.now),
            is_complete: hops.is_empty(),
            ..LookupResult::default()
        };
        let timer =
            self.timers.set(if hops.is_empty() { self.now } else { self.now + LOOKUP_TIMEOUT }, Timer::Lookup(id));
        self.lookups.insert(id, Lookup { requester, key, unanswered: hops, nearest_to_answer: None, found, timer });
    }

    /// Returns the nodes that it was sent to.
    pub(super) fn send_lookup(&mut self, key: NodeId, lookup_id: String, operation: Operation) -> Vec<NodeId> {
        let hops = self.links.responsive_with_ties(key, NEAREST_NODES, self.now);
        let request = envelope::Body::LookupRequest(LookupRequest { lookup_id, operation: operation.into() });
        let payload = self.payload(None, service::LAYER_0, request);
        let first_hops = hops.iter().map(NodeId::to_string).collect();
        let routed = Routed { first_hops, ..self.new_routed(key, payload) };
        let body = self.pack_with_own_hop(routed);
        hops.iter().for_each(|&hop| self.send_via(RouteMode::Lookup, body.clone(), vec![hop]));
        hops
    }

    pub(super) fn lookup_answered(&mut self, id: CallId, node: NodeId, response: LookupResponse) {
        let Some(Lookup { key, unanswered, nearest_to_answer, found, timer, .. }) = self.lookups.get_mut(&id) else {
            return;
        };
        let own = self.me.to_wire().pack();
        for entry in response.entries.into_iter().filter(|entry| entry.encoded_len() <= ENTRY_BYTES_MAX) {
            found.lists_us |= !entry.deleted && entry.data.as_ref() == Some(&own);
            // Decoded again from a copy, because a slice would keep its whole frame in memory.
            Entry::decode(&entry.encode_to_vec()[..]).into_iter().for_each(|entry| found.add(entry));
        }
        found.nearest.extend(response.closest.iter().take(NEAREST_NODES).filter_map(Contact::from_wire));
        found.nearest.sort_unstable_by_key(|contact| contact.id.distance(*key));
        found.nearest.dedup_by_key(|contact| contact.id);
        found.nearest.truncate(NEAREST_NODES);
        unanswered.retain(|&hop| hop != node);
        *nearest_to_answer = nearest_to_answer.iter().copied().chain([node]).min_by_key(|id| id.distance(*key));
        if response.nobody_closer && !std::mem::replace(&mut found.is_complete, true) {
            self.timers.cancel(*timer);
            *timer = self.timers.set(self.now + LOOKUP_GRACE, Timer::Lookup(id));
        }
        let nearest_named = found.nearest.iter().map(|contact| contact.id).find(|&id| id != self.me.id);
        let distance = |id: NodeId| id.distance(*key);
        let has_arrived = nearest_named.is_none_or(|named| nearest_to_answer.map(distance) <= Some(distance(named)));
        if found.is_complete && unanswered.is_empty() && has_arrived {
            self.finish_lookup(id);
        }
    }

    pub(super) fn finish_lookup(&mut self, id: CallId) {
        let Some(Lookup { requester, found, timer, .. }) = self.lookups.remove(&id) else { return };
        self.timers.cancel(timer);
        match requester {
            Requester::Survey(name) => self.survey_finished(&name, found),
            Requester::JoiningNode(node, request_id) => {
                let answer = ExternalFetchResponse { entries: found.entries }.pack();
                self.send_rpc(node, service::LAYER_0, rpc::reply("externalFetchData", request_id, Ok(answer)));
            }
        }
    }
}
