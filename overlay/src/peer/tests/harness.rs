//! What the tests share: small ids, a fake clock, and a remote node that the test scripts.

use std::{
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use bytes::Bytes;
use pombal_proto::{
    StreamPart,
    overlay::dht::{Any, Envelope, HandshakeRequest, HandshakeResponse, Rpc, envelope},
    wire,
};
use prost::Message;
use rand::{SeedableRng, rngs::StdRng};

use crate::{
    address::{Contact, Endpoint, EntryPoint, NodeId},
    inbox::Received,
    outbox::{Outbox, Outgoing},
    peer::state::{Identity, Now, Peer, SocketId},
    rpc::{self, Body, PROTOCOL_VERSION, STREAM_MESSAGE_TYPE, service},
};

/// Prints the seed. `SEED` picks another run.
pub fn seeded() -> StdRng {
    let seed = std::env::var("SEED").map_or(1, |seed| seed.parse().unwrap());
    println!("SEED={seed}");
    StdRng::seed_from_u64(seed)
}

pub fn id(byte: u8) -> NodeId {
    [byte; 20].into()
}

/// Nothing is dialled in these tests: the port only says which node is meant.
pub fn endpoint(port: u16) -> Endpoint {
    Endpoint { host: "127.0.0.1".into(), port, tls: false }
}

pub fn contact(byte: u8) -> Contact {
    Contact::new(id(byte), Some(endpoint(1000 + u16::from(byte))))
}

pub fn part(number: usize) -> StreamPart {
    format!("owner/stream-{}#{}", number / 100, number % 100).parse().unwrap()
}

pub fn delivery() -> String {
    format!("{}{}", service::DELIVERY, part(0))
}

pub fn message(part: &StreamPart, timestamp: i64) -> Bytes {
    let stream_id = part.stream.to_string();
    let partition = part.partition as i32;
    let id = wire::MessageId { stream_id, partition, timestamp, ..Default::default() };
    wire::StreamMessage { id: Some(id), ..Default::default() }.encode_to_vec().into()
}

/// Node `byte`, a member of partition 0 and its own entry point.
pub fn standalone_peer(byte: u8) -> Peer {
    let mut peer = peer_with(byte, Vec::new(), true);
    peer.join(part(0));
    peer
}

pub fn peer_with(byte: u8, entry_points: Vec<EntryPoint>, serve_as_entry_point: bool) -> Peer {
    let endpoint = contact(byte).endpoint;
    let identity = Identity { node_id: id(byte), endpoint, entry_points, serve_as_entry_point };
    Peer::new(identity, Default::default(), [byte; 32], Now { instant: Instant::now(), wall: SystemTime::now() })
}

/// Lets time pass, stopping at every deadline.
pub fn wait(peer: &mut Peer, duration: Duration) {
    let end = peer.now + duration;
    loop {
        let due = peer.next_deadline().filter(|&deadline| deadline <= end);
        let instant = due.unwrap_or(end).max(peer.now);
        peer.set_time(Now { instant, wall: peer.wall + (instant - peer.now) });
        if due.is_none() {
            return;
        }
        peer.handle_timers();
    }
}

/// The other end of one socket, played by the test.
pub struct Remote {
    pub socket: SocketId,
    pub outbox: Arc<Outbox>,
}

impl Remote {
    pub fn handshake_request(byte: u8) -> HandshakeRequest {
        let source = Some(contact(byte).to_wire());
        HandshakeRequest { source, protocol_version: PROTOCOL_VERSION.into(), ..Default::default() }
    }

    /// Dials the peer, and returns the error it answers with.
    pub fn send_handshake(peer: &mut Peer, request: HandshakeRequest) -> (Remote, Option<i32>) {
        let (socket, outbox) = peer.handle_inbound(None).unwrap();
        let remote = Remote { socket, outbox };
        remote.send(peer, service::HANDSHAKER, envelope::Body::HandshakeRequest(request));
        let Some(envelope::Body::HandshakeResponse(response)) = remote.next().unwrap().body else { panic!() };
        (remote, response.error)
    }

    pub fn connect(peer: &mut Peer, byte: u8) -> Remote {
        let (remote, error) = Remote::send_handshake(peer, Remote::handshake_request(byte));
        assert_eq!(error, None);
        remote
    }

    /// Takes the peer's one dial, which must be for node `byte`, and answers its handshake.
    pub fn accept_dial(peer: &mut Peer, byte: u8, error: Option<i32>) -> Remote {
        let [dial] = &peer.take_dials()[..] else { panic!("not one dial") };
        assert_eq!(Some(&dial.endpoint), contact(byte).endpoint.as_ref());
        let remote = Remote { socket: dial.socket, outbox: dial.outbox.clone() };
        assert!(matches!(remote.next().unwrap().body, Some(envelope::Body::HandshakeRequest(_))));
        let HandshakeRequest { source, protocol_version, .. } = Remote::handshake_request(byte);
        let response = HandshakeResponse { source, error, protocol_version, ..Default::default() };
        remote.send(peer, service::HANDSHAKER, envelope::Body::HandshakeResponse(response));
        remote
    }

    pub fn send(&self, peer: &mut Peer, service: &str, body: envelope::Body) -> Option<Received> {
        peer.handle_frame(self.socket, rpc::frame(NodeId::random().to_string(), service, body))
    }

    pub fn call(&self, peer: &mut Peer, service: &str, method: &str, body: impl Body) {
        self.send(peer, service, envelope::Body::Rpc(rpc::call(method, "7".into(), body.pack())));
    }

    pub fn reply(&self, peer: &mut Peer, to: &Rpc, body: impl Body) {
        let reply = rpc::reply(&to.headers["method"], to.request_id.clone(), Ok(body.pack()));
        self.send(peer, "", envelope::Body::Rpc(reply));
    }

    pub fn flood(&self, peer: &mut Peer, value: Bytes) -> Option<Received> {
        let body = Any { type_url: STREAM_MESSAGE_TYPE.into(), value };
        self.send(peer, &delivery(), envelope::Body::Rpc(rpc::notification("sendStreamMessage", "7".into(), body)))
    }

    pub fn next(&self) -> Option<Envelope> {
        match self.outbox.pop()? {
            Outgoing::Frame(frame) => Some(Envelope::decode(frame).unwrap()),
            Outgoing::Close(_) => None,
        }
    }

    /// Empties the outbox.
    pub fn rpcs(&self) -> Vec<Rpc> {
        let rpc = |envelope: Envelope| match envelope.body {
            Some(envelope::Body::Rpc(rpc)) => rpc,
            other => panic!("not a call: {other:?}"),
        };
        std::iter::from_fn(|| self.next()).map(rpc).collect()
    }

    /// Empties the outbox, and leaves out the peer's own calls.
    pub fn replies(&self) -> Vec<Rpc> {
        self.rpcs().into_iter().filter(|rpc| rpc.headers.contains_key("response")).collect()
    }

    /// Empties the outbox, which must hold exactly one request or reply with this type of body.
    pub fn take<B: Body>(&self) -> (Rpc, B) {
        let rpcs = self.rpcs();
        let mut found = rpcs.iter().filter_map(|rpc| Some((rpc.clone(), B::unpack(rpc.body.as_ref()?)?)));
        let (Some(one), None) = (found.next(), found.next()) else { panic!("not one {} in {rpcs:?}", B::TYPE_URL) };
        one
    }

    pub fn is_closed(&self) -> bool {
        while self.next().is_some() {}
        self.outbox.pop().is_some()
    }
}
