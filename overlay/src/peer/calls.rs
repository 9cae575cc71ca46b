//! RPCs to and from linked nodes.
//!
//! Each of our calls finishes exactly once: with the reply of the node that we called, or with `None` after a failure
//! or a timeout. It never finishes inside the function that made it, so callers need not handle re-entry. In place of a
//! callback, a call records a `CallPurpose`, which selects the method that gets the reply.
//!
//! The table of pending calls needs no limit, because each kind of caller limits its own calls.

use std::time::Duration;

use pombal_proto::overlay::dht::{Any, PingResponse, Rpc, StoreResponse, envelope};

use super::state::{Call, CallId, CallPurpose, Peer, Timer};
use crate::{
    address::NodeId,
    inbox::Received,
    rpc::{self, Body, Incoming, count_ignored, service},
};

impl Peer {
    pub(super) fn call(
        &mut self,
        to: NodeId,
        service: &str,
        method: &str,
        body: Any,
        timeout: Duration,
        purpose: CallPurpose,
    ) {
        let id = CallId::random(&mut self.rng);
        let is_sent = self.send_rpc(to, service, rpc::call(method, id.to_string(), body));
        let timer = self.timers.set(if is_sent { self.now + timeout } else { self.now }, Timer::Call(id));
        self.calls.insert(id, Call { to, purpose, timer });
    }

    /// Makes a call and ignores its reply.
    pub(super) fn call_and_forget(&mut self, to: NodeId, service: &str, method: &str, body: Any) {
        let rpc = rpc::call(method, self.random_id(), body);
        self.send_rpc(to, service, rpc);
    }

    pub(super) fn notify(&mut self, to: NodeId, service: &str, method: &str, body: Any) {
        let rpc = rpc::notification(method, self.random_id(), body);
        self.send_rpc(to, service, rpc);
    }

    pub(super) fn send_rpc(&mut self, to: NodeId, service: &str, rpc: Rpc) -> bool {
        let frame = rpc::frame(self.random_id(), service, envelope::Body::Rpc(rpc));
        self.links.send(to, frame)
    }

    pub(super) fn handle_rpc(&mut self, from: NodeId, service: &str, rpc: Rpc) -> Option<Received> {
        let request = match Incoming::parse(rpc) {
            Some(Incoming::Request(request)) => request,
            Some(Incoming::Reply { id, body }) => {
                let id = CallId::parse(&id).filter(|id| self.calls.get(id).is_some_and(|call| call.to == from))?;
                self.finish_call(id, body);
                return None;
            }
            None => {
                count_ignored("malformed");
                return None;
            }
        };
        let served = if service == service::LAYER_0 {
            self.serve_layer_0(from, &request)
        } else if service == service::CONNECTIONS {
            self.serve_connections(from, &request)
        } else if let Some(name) = self.partition_named(service, service::DELIVERY) {
            if request.method == "sendStreamMessage" {
                return self.receive_message(&name, from, request.body);
            }
            self.serve_delivery(&name, from, &request)
        } else {
            count_ignored("unknown_service");
            return None;
        };
        if let Some(reply) = request.reply(served) {
            self.send_rpc(from, service, reply);
        }
        None
    }

    pub(super) fn finish_call(&mut self, id: CallId, reply: Option<Any>) {
        fn read<B: Body>(reply: Option<Any>) -> Option<B> {
            B::unpack(&reply?)
        }
        let Some(Call { to, purpose, timer }) = self.calls.remove(&id) else { return };
        self.timers.cancel(timer);
        match purpose {
            CallPurpose::Discovery(target) => self.closest_peers_answered(to, target, read(reply)),
            CallPurpose::Route(retry) => self.route_answered(retry, read(reply)),
            CallPurpose::Probe(duplicate) => self.probe_answered(*duplicate, read::<PingResponse>(reply).is_some()),
            CallPurpose::Locate(round) => self.locate_answered(round, to, read(reply)),
            CallPurpose::Explore(key) => self.link_to_holders(key, read(reply).unwrap_or_default()),
            CallPurpose::Sample(name) => self.sample_answered(&name, read(reply)),
            CallPurpose::Store(round, key) => {
                self.store_answered(round, key, to, read::<StoreResponse>(reply).is_some())
            }
            CallPurpose::Handshake(name, reason) => self.neighbor_request_answered(&name, to, reason, read(reply)),
            CallPurpose::Update(name) => self.update_answered(&name, to, read(reply)),
        }
    }

    /// Makes the calls to `node` time out now. They then fail in batches, like any other timers.
    pub(super) fn fail_calls_to(&mut self, node: NodeId) {
        for (&id, call) in self.calls.iter_mut().filter(|(_, call)| call.to == node) {
            self.timers.cancel(call.timer);
            call.timer = self.timers.set(self.now, Timer::Call(id));
        }
    }
}
