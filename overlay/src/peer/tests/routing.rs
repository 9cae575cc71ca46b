//! Routed messages and lookups, against scripted nodes.

use pombal_proto::overlay::{
    delivery::NeighborRequest,
    dht::{
        ClosestPeersRequest, ClosestPeersResponse, Envelope, LookupRequest, LookupResponse, Operation, PingRequest,
        RouteAck, RouteError, Routed, Rpc, StoreRequest, StoreResponse, Time, envelope,
    },
};
use prost::Message;

use super::harness::*;
use crate::{
    address::{Contact, NodeId},
    limits::{RELAY_TTL, ROUTE_ACK_TIMEOUT},
    peer::state::Peer,
    rpc::{self, Body, service},
};

/// From node `origin`, by way of nobody else.
fn routed(origin: u8, target: NodeId, service: &str, body: envelope::Body) -> Routed {
    let source = Some(contact(origin).to_wire());
    let request_id = NodeId::random().to_string();
    let destination = Some(Contact::new(target, None).to_wire());
    let id = request_id.clone();
    let service = service.to_owned();
    let payload = Envelope { id, source: source.clone(), target: destination, service, body: Some(body) };
    let payload = payload.encode_to_vec().into();
    let path = source.iter().cloned().collect();
    Routed { request_id, origin: source, target: target.to_wire(), payload, path, ..Routed::default() }
}

fn ping(origin: u8, target: u8) -> Routed {
    let ping = rpc::call("ping", "7".into(), PingRequest::default().pack());
    routed(origin, id(target), &format!("{}{}", service::LAYER_1, part(0)), envelope::Body::Rpc(ping))
}

fn lookup(origin: u8, key: NodeId, operation: Operation) -> Routed {
    let lookup = LookupRequest { lookup_id: "lookup".into(), operation: operation.into() };
    routed(origin, key, service::LAYER_0, envelope::Body::LookupRequest(lookup))
}

fn inner(routed: &Routed) -> (String, Rpc) {
    let envelope = Envelope::decode(routed.payload.clone()).unwrap();
    let Some(envelope::Body::Rpc(rpc)) = envelope.body else { panic!("not a call") };
    (envelope.service, rpc)
}

fn inner_body<B: Body>(routed: &Routed) -> B {
    B::unpack(&inner(routed).1.body.unwrap()).unwrap()
}

fn ack(peer: &mut Peer, from: &Remote, method: &str, routed: Routed) -> Option<i32> {
    from.call(peer, service::LAYER_0, method, routed);
    from.take::<RouteAck>().1.error
}

#[test]
fn a_message_is_relayed_once_to_the_nearest_hop_and_then_to_the_next() {
    let mut peer = standalone_peer(0x40);
    let [origin, nearest, next, third] = [0x70, 0x01, 0x02, 0x03].map(|byte| Remote::connect(&mut peer, byte));
    // Our own announcements.
    let _ = [&nearest, &next, &third].map(Remote::rpcs);
    let sent = ping(0x70, 0x00);
    assert_eq!(ack(&mut peer, &origin, "routeMessage", sent.clone()), None);
    assert_eq!(ack(&mut peer, &origin, "routeMessage", sent.clone()), Some(RouteError::Duplicate.into()));

    let (call, relayed) = nearest.take::<Routed>();
    assert_eq!(relayed, Routed { path: vec![contact(0x70).to_wire(), contact(0x40).to_wire()], ..sent });
    assert!(next.rpcs().is_empty());
    nearest.reply(&mut peer, &call, RouteAck { error: Some(RouteError::NoNextHop.into()), ..Default::default() });
    assert_eq!(next.take::<Routed>().1, relayed);
    wait(&mut peer, ROUTE_ACK_TIMEOUT);
    let bodies = third.rpcs().into_iter().filter_map(|rpc| Routed::unpack(&rpc.body?));
    assert_eq!(bodies.filter(|routed| routed.request_id == relayed.request_id).count(), 0);
}

#[test]
fn no_message_goes_back_along_its_path_onto_another_path_or_away_from_its_target() {
    let mut peer = standalone_peer(0x40);
    let [origin, _other_path, _farther] = [0x70, 0x01, 0xf0].map(|byte| Remote::connect(&mut peer, byte));
    let sent = Routed { first_hops: vec![id(0x01).to_string()], ..ping(0x70, 0x00) };
    assert_eq!(ack(&mut peer, &origin, "routeMessage", sent), Some(RouteError::NoNextHop.into()));
}

#[test]
fn as_a_relay_we_route_a_forwarded_message_on_under_a_new_id() {
    let mut peer = standalone_peer(1);
    let [origin, target] = [2, 3].map(|byte| Remote::connect(&mut peer, byte));
    let sent = Routed { target: id(1).to_wire(), ..ping(2, 3) };
    assert_eq!(ack(&mut peer, &origin, "forwardMessage", sent.clone()), None);
    let (call, onward) = target.take::<Routed>();
    assert_eq!((call.headers["method"].as_str(), onward.target), ("routeMessage", id(3).to_wire()));
    assert!(onward.payload == sent.payload && onward.request_id != sent.request_id);
}

#[test]
fn a_joining_node_is_answered_through_its_entry_point_for_a_while() {
    let mut peer = standalone_peer(1);
    let relay = Remote::connect(&mut peer, 2);
    let _enough_neighbors = [0xf0, 0xf1, 0xf2, 0xf3].map(|byte| {
        Remote::connect(&mut peer, byte).call(&mut peer, &delivery(), "handshake", NeighborRequest::default());
    });
    let joining = Routed { reachable_through: vec![contact(2).to_wire()], ..ping(3, 1) };
    for (sent, method, target) in [(joining, "forwardMessage", 2), (ping(3, 1), "routeMessage", 3)] {
        relay.call(&mut peer, service::LAYER_0, "routeMessage", sent);
        let (call, answer) = relay.take::<Routed>();
        assert_eq!((call.headers["method"].as_str(), &answer.target), (method, &id(target).to_wire()));
        assert_eq!(inner(&answer).1.headers["response"], "response");
        wait(&mut peer, RELAY_TTL);
        relay.rpcs();
    }
}

#[test]
fn layer_1_callers_are_told_of_each_other() {
    let mut peer = standalone_peer(1);
    let [first, second] = [2, 3].map(|byte| Remote::connect(&mut peer, byte));
    first.call(&mut peer, service::LAYER_0, "routeMessage", ping(2, 1));
    let request = ClosestPeersRequest { node_id: id(3).to_wire(), request_id: "inner".into() };
    let call = envelope::Body::Rpc(rpc::call("getClosestPeers", "7".into(), request.pack()));
    let sent = routed(3, id(1), &format!("{}{}", service::LAYER_1, part(0)), call);
    second.call(&mut peer, service::LAYER_0, "routeMessage", sent);
    let expected = ClosestPeersResponse { peers: vec![contact(2).to_wire()], request_id: "inner".into() };
    assert_eq!(inner_body::<ClosestPeersResponse>(&second.take().1), expected);
}

#[test]
fn a_listed_node_without_a_server_is_pinged_on_layer_1_and_asked_to_dial_us() {
    let mut peer = standalone_peer(1);
    let hop = Remote::connect(&mut peer, 2);
    peer.add_listed_members(&part(0).to_string().into(), vec![Contact::new(id(3), None)]);
    let routed = hop.rpcs().into_iter().filter_map(|rpc| Routed::unpack(&rpc.body?));
    let sent: Vec<_> =
        routed.map(|it| inner(&it)).map(|(service, rpc)| (service, rpc.headers["method"].clone())).collect();
    let layer_1 = format!("{}{}", service::LAYER_1, part(0));
    assert_eq!(sent, [(layer_1, "ping".into()), (service::DIAL_BACK.into(), "requestConnection".into())]);
    assert!(peer.take_dials().is_empty());
    assert_eq!(Remote::connect(&mut peer, 3).take::<NeighborRequest>().1.partition_id, part(0).to_string());
}

#[test]
fn lookups_see_what_was_stored_until_its_creator_deletes_it() {
    let mut peer = standalone_peer(0x01);
    let [creator, other] = [0x70, 0x80].map(|byte| Remote::connect(&mut peer, byte));
    let key = id(0).to_wire();
    let data = Some(contact(0x70).to_wire().pack());
    let store = StoreRequest { key, data, creator: id(0x70).to_wire(), created: Some(Time::default()), ttl_ms: 9000 };
    creator.call(&mut peer, service::LAYER_0, "storeData", store);
    creator.take::<StoreResponse>();

    for (deleter, byte, deleted) in [(&other, 0x80, false), (&creator, 0x70, true)] {
        deleter.call(&mut peer, service::LAYER_0, "routeRequest", lookup(byte, id(0), Operation::Delete));
        creator.rpcs();
        creator.call(&mut peer, service::LAYER_0, "routeRequest", lookup(0x70, id(0), Operation::Fetch));
        let (_, answer) = creator.take::<Routed>();
        let response: LookupResponse = inner_body(&answer);
        assert_eq!((inner(&answer).0.as_str(), response.nobody_closer), ("lookup", true));
        assert_eq!(response.path, [contact(0x70).to_wire()]);
        assert_eq!(response.entries.iter().map(|it| (it.deleted, it.stale)).collect::<Vec<_>>(), [(deleted, false)]);
    }
}

#[test]
fn a_lookup_is_both_answered_and_passed_on() {
    let mut peer = standalone_peer(0x40);
    let [origin, nearer] = [0x70, 0x01].map(|byte| Remote::connect(&mut peer, byte));
    origin.call(&mut peer, service::LAYER_0, "routeRequest", lookup(0x70, id(0), Operation::Find));
    let response: LookupResponse = inner_body(&origin.take().1);
    assert_eq!((response.nobody_closer, &response.closest[0]), (false, &contact(0x01).to_wire()));
    assert_eq!(nearer.take::<Routed>().0.headers["method"], "routeRequest");
}
