//! What the `frame` fuzz target runs.

use std::time::{Duration, Instant, SystemTime};

use bytes::Bytes;
use pombal_proto::overlay::dht::{HandshakeRequest, PingRequest, envelope};

use super::state::{Identity, Now, Peer};
use crate::{
    address::{Contact, Endpoint, NodeId},
    outbox::Outgoing,
    rpc::{self, Body, PROTOCOL_VERSION, service},
};

/// The partition in which the frames of `tests/stock_frames.txt` were captured.
pub const PART: &str = "0x1111111111111111111111111111111111111111/overlay#0";

/// Feeds a peer the frames of `input`, a second apart. Two line feeds end a frame.
///
/// # Panics
///
/// If the frames break the connection of an uninvolved node.
pub fn frames(input: &[u8]) {
    let endpoint = Endpoint { host: "127.0.0.1".into(), port: 1, tls: false };
    let identity = Identity {
        node_id: [1; 20].into(),
        endpoint: Some(endpoint),
        entry_points: Vec::new(),
        serve_as_entry_point: true,
    };
    let mut now = Now { instant: Instant::now(), wall: SystemTime::now() };
    let mut peer = Peer::new(identity, Default::default(), [1; 32], now);
    peer.join(PART.parse().expect("the id is valid"));
    // The bystander's id is random, because a frame that claimed its id could replace its link.
    let [(bystander, replies), (sender, _)] = [NodeId::random(), [3; 20].into()].map(|id| {
        let (socket, outbox) = peer.handle_inbound(None).expect("there is room");
        let source = Some(Contact::new(id, None).to_wire());
        let request = HandshakeRequest { source, protocol_version: PROTOCOL_VERSION.into(), ..Default::default() };
        peer.handle_frame(
            socket,
            rpc::frame(id.to_string(), service::HANDSHAKER, envelope::Body::HandshakeRequest(request)),
        );
        (socket, outbox)
    });

    let mut rest = Bytes::copy_from_slice(input);
    // Few enough that the bystander is not dropped as idle.
    for _ in 0..8 {
        let frame = rest.split_to(rest.windows(2).position(|pair| pair == b"\n\n").unwrap_or(rest.len()));
        rest = rest.slice(rest.len().min(2)..);
        peer.handle_frame(sender, frame.clone());
        if let Some((unlinked, _)) = peer.handle_inbound(None) {
            peer.handle_frame(unlinked, frame);
            peer.handle_closed(unlinked);
        }
        now = Now { instant: now.instant + Duration::from_secs(1), wall: now.wall + Duration::from_secs(1) };
        peer.set_time(now);
        peer.handle_timers();
        peer.take_dials().iter().for_each(|dial| peer.handle_closed(dial.socket));
        if rest.is_empty() {
            break;
        }
    }

    while let Some(Outgoing::Frame(_)) = replies.pop() {}
    let ping = rpc::call("ping", "last".into(), PingRequest::default().pack());
    peer.handle_frame(bystander, rpc::frame(NodeId::random().to_string(), service::LAYER_0, envelope::Body::Rpc(ping)));
    assert!(matches!(replies.pop(), Some(Outgoing::Frame(_))), "the bystander got no answer");
}
