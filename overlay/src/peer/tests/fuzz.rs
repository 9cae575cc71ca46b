//! Frames captured between stock 103.3.1 nodes, both unchanged and mutated.

use std::time::Duration;

use bytes::Bytes;
use pombal_proto::overlay::{
    delivery,
    dht::{self, Any, Envelope, PingRequest, PingResponse, Rpc, envelope},
};
use prost::Message;
use rand::{Rng, rngs::StdRng, seq::IndexedRandom};

use super::harness::*;
use crate::{
    address::NodeId,
    limits::LOOKUP_TIMEOUT,
    peer::fuzzing::{self, PART},
    rpc::{self, Body, STREAM_MESSAGE_TYPE, service},
};

fn captured() -> Vec<(&'static str, Bytes)> {
    let lines = include_str!("stock_frames.txt").lines().filter(|line| !line.starts_with('#'));
    lines
        .map(|line| line.rsplit_once(' ').unwrap())
        .map(|(name, text)| (name, hex::decode(text).unwrap().into()))
        .collect()
}

/// Encoding again gives the same bytes only if our schema has every field, with the right type.
fn is_exactly<B: Body>(any: &Any) -> bool {
    B::unpack(any).is_some_and(|body| body.pack() == *any)
}

#[test]
fn captured_frames_decode_with_nothing_left_over() {
    let checks = [
        is_exactly::<dht::LockRequest>,
        is_exactly::<dht::LockResponse>,
        is_exactly::<dht::DisconnectNotice>,
        is_exactly::<dht::DialBackRequest>,
        is_exactly::<dht::PingRequest>,
        is_exactly::<dht::PingResponse>,
        is_exactly::<dht::ClosestPeersRequest>,
        is_exactly::<dht::ClosestPeersResponse>,
        is_exactly::<dht::ClosestRingPeersRequest>,
        is_exactly::<dht::ClosestRingPeersResponse>,
        is_exactly::<dht::Routed>,
        is_exactly::<dht::RouteAck>,
        is_exactly::<dht::LookupResponse>,
        is_exactly::<dht::StoreRequest>,
        is_exactly::<dht::StoreResponse>,
        is_exactly::<dht::ReplicateRequest>,
        is_exactly::<dht::ExternalFetchRequest>,
        is_exactly::<dht::ExternalFetchResponse>,
        is_exactly::<dht::ExternalStoreRequest>,
        is_exactly::<dht::ExternalStoreResponse>,
        is_exactly::<delivery::NeighborRequest>,
        is_exactly::<delivery::NeighborResponse>,
        is_exactly::<delivery::InterleaveRequest>,
        is_exactly::<delivery::InterleaveResponse>,
        is_exactly::<delivery::NeighborUpdate>,
        is_exactly::<delivery::LeavePartitionNotice>,
        |any: &Any| *any == rpc::leave_notice(),
        // These we never decode.
        |any: &Any| any.type_url == STREAM_MESSAGE_TYPE || any.type_url.ends_with("/dht.UnlockRequest"),
    ];
    for (name, frame) in captured() {
        let mut next = Some(frame);
        while let Some(frame) = next.take() {
            let envelope = Envelope::decode(frame.clone()).unwrap();
            // Stock nodes spend two bytes on an empty header value, which prost leaves out.
            let empty_headers = match &envelope.body {
                Some(envelope::Body::Rpc(rpc)) => rpc.headers.values().filter(|value| value.is_empty()).count(),
                _ => 0,
            };
            assert_eq!(envelope.encoded_len() + 2 * empty_headers, frame.len(), "{name}");
            if let Some(envelope::Body::Rpc(Rpc { body: Some(body), .. })) = envelope.body {
                assert!(checks.iter().any(|check| check(&body)), "{name}: {body:?}");
                next = dht::Routed::unpack(&body).map(|routed| routed.payload);
            }
        }
    }
}

#[test]
fn captured_calls_are_answered_and_nothing_else_is() {
    for (name, frame) in captured() {
        let mut peer = standalone_peer(1);
        peer.join(PART.parse().unwrap());
        let remote = Remote::connect(&mut peer, 2);
        peer.handle_frame(remote.socket, frame);
        // A fetch for a newcomer is answered when our own lookup ends.
        wait(&mut peer, LOOKUP_TIMEOUT);
        let errors: Vec<_> = remote.replies().iter().map(|rpc| rpc.error).collect();
        assert_eq!(errors, if name.starts_with("call ") { vec![None] } else { vec![] }, "{name}");
    }
}

#[test]
fn the_fuzz_target_passes_its_seeds() {
    captured().iter().for_each(|(_, frame)| fuzzing::frames(frame));
}

fn mutate(rng: &mut StdRng, bytes: &[u8], splice_source: &[u8]) -> Bytes {
    let mut bytes = bytes.to_vec();
    for _ in 0..rng.random_range(1..4) {
        let at = rng.random_range(0..=bytes.len());
        match rng.random_range(0..6) {
            0 => bytes.truncate(at),
            1 => bytes.insert(at, rng.random()),
            2 => drop(bytes.splice(at..at, splice_source[rng.random_range(0..=splice_source.len())..].iter().copied())),
            _ => bytes.iter_mut().skip(at).take(1).for_each(|byte| *byte = rng.random()),
        }
    }
    bytes.into()
}

/// Mutates one layer of a frame and keeps the outer layers valid, so that the inner parsers are reached.
fn mutate_layer(rng: &mut StdRng, frame: &Bytes, splice_source: &[u8], me: NodeId) -> Bytes {
    let mut envelope = Envelope::decode(frame.clone()).unwrap();
    let Some(envelope::Body::Rpc(Rpc { body: Some(body), .. })) = &mut envelope.body else {
        return mutate(rng, frame, splice_source);
    };
    match (rng.random_range(0..6), dht::Routed::unpack(body)) {
        (0, _) => return mutate(rng, frame, splice_source),
        (1, _) => {}
        (2..=4, Some(routed)) => {
            let payload = mutate_layer(rng, &routed.payload, splice_source, me);
            let target = if rng.random() { me.to_wire() } else { routed.target.clone() };
            *body = dht::Routed { request_id: rng.random::<u64>().to_string(), target, payload, ..routed }.pack();
        }
        _ => body.value = mutate(rng, &body.value, splice_source),
    }
    envelope.encode_to_vec().into()
}

#[test]
fn mutated_frames_do_not_affect_other_connections() {
    let mut rng = seeded();
    let handshake = envelope::Body::HandshakeRequest(Remote::handshake_request(9));
    let mut frames: Vec<Bytes> = captured().into_iter().map(|(_, frame)| frame).collect();
    frames.push(rpc::frame("7".into(), service::HANDSHAKER, handshake));

    let mut peer = standalone_peer(1);
    peer.join(PART.parse().unwrap());
    let bystander = Remote::connect(&mut peer, 2);
    let mut sender = Remote::connect(&mut peer, 3);
    for round in 0..20_000 {
        let frame = frames.choose(&mut rng).unwrap();
        let splice_source = frames.choose(&mut rng).unwrap();
        let frame = mutate_layer(&mut rng, frame, splice_source, id(1));
        let (fresh, _) = peer.handle_inbound(None).unwrap();
        for socket in [sender.socket, fresh] {
            peer.handle_frame(socket, frame.clone());
        }
        peer.handle_closed(fresh);
        // One of the frames is a disconnect notice.
        if sender.is_closed() {
            peer.handle_closed(sender.socket);
            sender = Remote::connect(&mut peer, 3);
        }
        if round % 100 == 0 {
            peer.take_dials().iter().for_each(|dial| peer.handle_closed(dial.socket));
            wait(&mut peer, Duration::from_secs(1));
            assert!(!bystander.is_closed());
        }
    }
    bystander.rpcs();
    bystander.call(&mut peer, service::LAYER_0, "ping", PingRequest { request_id: "alive".into() });
    assert_eq!(bystander.take::<PingResponse>().1.request_id, "alive");
}
