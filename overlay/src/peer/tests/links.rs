//! Handshakes, tie-breaks and the limits on sockets, against scripted nodes.

use std::time::Duration;

use pombal_proto::overlay::{
    delivery::NeighborRequest,
    dht::{
        ExternalFetchRequest, HandshakeError, HandshakeRequest, PingRequest, PingResponse, Rpc, RpcError,
        envelope::Body as Content,
    },
};

use super::harness::*;
use crate::{
    address::EntryPoint,
    limits::{CONNECT_TIMEOUT, DUPLICATE_PROBE_TIMEOUT, NEIGHBORHOOD_SIZE, REDIAL_DELAY},
    peer::handshake::keeps_own_connection,
    rpc::{Body, service},
};

const DUPLICATE: Option<i32> = Some(HandshakeError::Duplicate as i32);

#[test]
fn the_tie_break_matches_stock_nodes() {
    assert!(keeps_own_connection(id(0x11), id(0xee)) && !keeps_own_connection(id(0xee), id(0x11)));
    assert!(!keeps_own_connection(id(0x00), id(0xff)) && keeps_own_connection(id(0xff), id(0x00)));
}

#[test]
fn an_old_version_a_wrong_target_and_our_own_id_are_refused() {
    let mut peer = standalone_peer(1);
    let good = Remote::handshake_request(2);
    for (request, error) in [
        (HandshakeRequest { protocol_version: "0.9".into(), ..good.clone() }, HandshakeError::UnsupportedVersion),
        (HandshakeRequest { target: Some(contact(3).to_wire()), ..good }, HandshakeError::WrongTarget),
        (Remote::handshake_request(1), HandshakeError::WrongTarget),
    ] {
        let (remote, answer) = Remote::send_handshake(&mut peer, request);
        assert_eq!(answer, Some(error.into()));
        assert!(remote.is_closed());
    }
    assert_eq!(peer.status().connections, 0);
}

#[test]
fn a_second_connection_is_refused_or_replaces_the_first() {
    let mut peer = standalone_peer(0x11);
    let first = Remote::connect(&mut peer, 0xee);
    assert_eq!(Remote::send_handshake(&mut peer, Remote::handshake_request(0xee)).1, DUPLICATE);
    assert!(!first.is_closed());

    let mut peer = standalone_peer(0xee);
    let first = Remote::connect(&mut peer, 0x11);
    let second = Remote::connect(&mut peer, 0x11);
    assert!(first.is_closed());
    assert!(first.flood(&mut peer, message(&part(0), 1)).is_some(), "frames under way still count");
    peer.handle_closed(first.socket);
    second.call(&mut peer, service::LAYER_0, "ping", PingRequest { request_id: "inner".into() });
    assert_eq!(second.take::<PingResponse>().1.request_id, "inner");
}

#[test]
fn a_node_that_dials_again_is_refused_only_if_its_old_link_answers() {
    for is_alive in [true, false] {
        let mut peer = standalone_peer(0x11);
        let old = Remote::connect(&mut peer, 0xee);
        old.call(&mut peer, &delivery(), "handshake", NeighborRequest::default());
        wait(&mut peer, DUPLICATE_PROBE_TIMEOUT);
        let (socket, outbox) = peer.handle_inbound(None).unwrap();
        let new = Remote { socket, outbox };
        new.send(&mut peer, service::HANDSHAKER, Content::HandshakeRequest(Remote::handshake_request(0xee)));
        assert!(new.next().is_none());
        if is_alive {
            old.reply(&mut peer, &old.take::<PingRequest>().0, PingResponse::default());
        }
        wait(&mut peer, DUPLICATE_PROBE_TIMEOUT);
        let Some(Content::HandshakeResponse(response)) = new.next().unwrap().body else { panic!() };
        assert_eq!((response.error, old.is_closed()), (DUPLICATE.filter(|_| is_alive), !is_alive));
        assert_eq!(peer.neighbor_count(&part(0)), 1);
    }
}

#[test]
fn queued_frames_survive_a_duplicate_refusal() {
    let mut peer = standalone_peer(0xee);
    assert!(peer.ensure_link(&contact(0x11)));
    peer.notify(id(0x11), service::LAYER_0, "ping", PingRequest::default().pack());
    let refused = Remote::accept_dial(&mut peer, 0x11, DUPLICATE);
    peer.handle_closed(refused.socket);
    Remote::connect(&mut peer, 0x11).take::<PingRequest>();
}

#[test]
fn nobody_takes_over_a_live_link_to_an_entry_point_by_claiming_its_id() {
    let entry_point = EntryPoint { node_id: id(0x11), endpoint: contact(0x11).endpoint.unwrap() };
    let mut peer = peer_with(0xee, vec![entry_point], false);
    wait(&mut peer, Duration::ZERO);
    let real = Remote::accept_dial(&mut peer, 0x11, None);
    assert_eq!(Remote::send_handshake(&mut peer, Remote::handshake_request(0x11)).1, DUPLICATE);
    assert!(!real.is_closed());
}

#[test]
fn a_node_that_cannot_be_reached_is_left_alone_for_a_while() {
    let mut peer = standalone_peer(1);
    assert!(peer.ensure_link(&contact(2)) && peer.ensure_link(&contact(2)));
    let [dial] = &peer.take_dials()[..] else { panic!("not one dial") };
    peer.handle_closed(dial.socket);
    assert!(!peer.ensure_link(&contact(2)));
    wait(&mut peer, REDIAL_DELAY);
    assert!(peer.ensure_link(&contact(2)));
}

#[test]
fn silent_callers_are_limited_and_timed_out_and_leave_room_for_dialling() {
    let mut peer = standalone_peer(1);
    let silent: Vec<_> = std::iter::from_fn(|| peer.handle_inbound(None)).collect();
    assert_eq!(silent.len(), 4096 - 256);
    assert!(peer.ensure_link(&contact(2)));
    wait(&mut peer, CONNECT_TIMEOUT);
    assert!(silent.into_iter().all(|(socket, outbox)| Remote { socket, outbox }.is_closed()));
}

#[test]
fn a_crowd_of_silent_callers_makes_way_for_a_publisher_and_costs_no_link() {
    let mut peer = standalone_peer(1);
    peer.limit_sockets(64);
    let links: Vec<_> = (2..20).map(|byte| Remote::connect(&mut peer, byte)).collect();
    let mut silent = Vec::new();
    for action in [None, Some("connectivityProbe")].into_iter().flat_map(|action| [action; 500]) {
        let (socket, outbox) = peer.handle_inbound(action).expect("a caller was refused");
        silent.push(Remote { socket, outbox });
        silent.extract_if(.., |remote| remote.is_closed()).for_each(|remote| peer.handle_closed(remote.socket));
    }
    assert!(!Remote::connect(&mut peer, 20).is_closed());
    assert!(links.iter().all(|link| !link.is_closed()));
}

#[test]
fn links_to_holders_are_capped_and_make_way_for_publishers() {
    let mut peer = standalone_peer(1);
    peer.limit_sockets(64);
    let mut holders = Vec::new();
    for byte in 2..100 {
        if peer.ensure_holder_link(&contact(byte)) {
            holders.push(Remote::accept_dial(&mut peer, byte, None));
            peer.lock_link(id(byte));
        }
    }
    assert_eq!(holders.len(), 64 - 3 * 4);
    wait(&mut peer, CONNECT_TIMEOUT);

    let mut publishers = Vec::new();
    for byte in 100..148 {
        let publisher = Remote::connect(&mut peer, byte);
        publisher.call(&mut peer, &delivery(), "handshake", NeighborRequest::default());
        publishers.push(publisher);
        holders.extract_if(.., |remote| remote.is_closed()).for_each(|remote| peer.handle_closed(remote.socket));
    }
    assert_eq!(peer.neighbor_count(&part(0)), publishers.len());
    assert_eq!(holders.len(), NEIGHBORHOOD_SIZE);
}

#[test]
fn idle_links_make_way_for_holders_and_a_crowd_of_new_ones_displaces_none() {
    let mut peer = peer_with(1, Vec::new(), false);
    peer.limit_sockets(64);
    let mut idle: Vec<_> = (2..56).map(|byte| Remote::connect(&mut peer, byte)).collect();
    wait(&mut peer, CONNECT_TIMEOUT);
    let mut holders = Vec::new();
    for byte in 60..=255 {
        if byte < 80 {
            assert!(peer.ensure_holder_link(&contact(byte)));
            holders.push(Remote::accept_dial(&mut peer, byte, None));
            peer.lock_link(id(byte));
        } else {
            idle.push(Remote::connect(&mut peer, byte));
        }
        idle.extract_if(.., |remote| remote.is_closed()).for_each(|remote| peer.handle_closed(remote.socket));
    }
    assert!(holders.iter().all(|holder| !holder.is_closed()));
}

#[test]
fn unknown_methods_get_an_error_and_unknown_services_nothing() {
    let mut peer = peer_with(1, Vec::new(), false);
    let remote = Remote::connect(&mut peer, 2);
    let fetch = ExternalFetchRequest { key: id(9).to_wire() };
    for (service, method, errors) in [
        (service::LAYER_0, "dance", &[RpcError::UnknownMethod][..]),
        (service::LAYER_0, "externalFetchData", &[RpcError::UnknownMethod]),
        (service::LAYER_0, "ping", &[RpcError::Server]),
        (&delivery(), "handshake", &[]),
    ] {
        remote.call(&mut peer, service, method, fetch.clone());
        assert_eq!(remote.replies().iter().map(Rpc::error).collect::<Vec<_>>(), errors, "{method}");
    }
}

#[test]
fn only_an_entry_point_answers_connectivity_checks_and_it_dials_nobody() {
    for is_entry_point in [false, true] {
        let mut peer = peer_with(1, Vec::new(), is_entry_point);
        let (socket, outbox) = peer.handle_inbound(Some("connectivityRequest")).unwrap();
        let remote = Remote { socket, outbox };
        remote.send(&mut peer, service::CONNECTIVITY, Content::ConnectivityRequest(Default::default()));
        assert_eq!(remote.next().is_some(), is_entry_point);
        assert!(peer.take_dials().is_empty());
    }
}
