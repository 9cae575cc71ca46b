//! The framing of calls, notifications and replies, and the type names of their bodies.
//!
//! The protocol fixes the service ids, header names and type names here. Stock nodes compare them exactly.

use bytes::Bytes;
use pombal_proto::overlay::{
    delivery,
    dht::{self, Any, Envelope, Rpc, RpcError, envelope},
};
use prost::Message;

use crate::limits::CONTROL_BYTES_MAX;

pub const PROTOCOL_VERSION: &str = "1.1";

pub mod service {
    pub const HANDSHAKER: &str = "system/handshaker";
    pub const CONNECTIVITY: &str = "system/connectivity-checker";
    pub const CONNECTIONS: &str = "system/connection-manager";
    pub const DIAL_BACK: &str = "system/websocket-connector";
    pub const LAYER_0: &str = "layer0";
    /// Followed by a partition id.
    pub const LAYER_1: &str = "layer1::";
    /// Followed by a partition id.
    pub const DELIVERY: &str = "stream-part-delivery-";
}

pub const STREAM_MESSAGE_TYPE: &str = "type.googleapis.com/StreamMessage";

/// A message that travels as the body of a call or a reply.
pub trait Body: Message + Default {
    const TYPE_URL: &'static str;

    fn pack(&self) -> Any {
        Any { type_url: Self::TYPE_URL.to_owned(), value: self.encode_to_vec().into() }
    }

    fn unpack(any: &Any) -> Option<Self> {
        if any.type_url != Self::TYPE_URL || any.value.len() > CONTROL_BYTES_MAX {
            return None;
        }
        Self::decode(any.value.clone()).ok()
    }
}

macro_rules! bodies {
    ($($body:ty = $name:literal,)*) => {
        $(impl Body for $body {
            const TYPE_URL: &'static str = concat!("type.googleapis.com/", $name);
        })*
    };
}

bodies! {
    dht::PeerDescriptor = "dht.PeerDescriptor",
    dht::LockRequest = "dht.LockRequest",
    dht::UnlockRequest = "dht.UnlockRequest",
    dht::LockResponse = "dht.LockResponse",
    dht::DisconnectNotice = "dht.DisconnectNotice",
    dht::DialBackRequest = "dht.WebsocketConnectionRequest",
    dht::PingRequest = "dht.PingRequest",
    dht::PingResponse = "dht.PingResponse",
    dht::ClosestPeersRequest = "dht.ClosestPeersRequest",
    dht::ClosestPeersResponse = "dht.ClosestPeersResponse",
    dht::ClosestRingPeersRequest = "dht.ClosestRingPeersRequest",
    dht::ClosestRingPeersResponse = "dht.ClosestRingPeersResponse",
    dht::Routed = "dht.RouteMessageWrapper",
    dht::RouteAck = "dht.RouteMessageAck",
    dht::LookupResponse = "dht.RecursiveOperationResponse",
    dht::StoreRequest = "dht.StoreDataRequest",
    dht::StoreResponse = "dht.StoreDataResponse",
    dht::ReplicateRequest = "dht.ReplicateDataRequest",
    dht::ExternalFetchRequest = "dht.ExternalFetchDataRequest",
    dht::ExternalFetchResponse = "dht.ExternalFetchDataResponse",
    dht::ExternalStoreRequest = "dht.ExternalStoreDataRequest",
    dht::ExternalStoreResponse = "dht.ExternalStoreDataResponse",
    delivery::NeighborRequest = "StreamPartHandshakeRequest",
    delivery::NeighborResponse = "StreamPartHandshakeResponse",
    delivery::InterleaveRequest = "InterleaveRequest",
    delivery::InterleaveResponse = "InterleaveResponse",
    delivery::NeighborUpdate = "NeighborUpdate",
    delivery::LeavePartitionNotice = "LeaveStreamPartNotice",
    delivery::Receipt = "pombal.Receipt",
}

/// The body of a `leaveNotice`, which has no fields.
pub fn leave_notice() -> Any {
    Any { type_url: "type.googleapis.com/dht.LeaveNotice".to_owned(), value: Bytes::new() }
}

/// A call or a notification from a peer.
#[derive(Debug)]
pub struct Request {
    pub method: String,
    pub id: String,
    pub body: Any,
    pub wants_reply: bool,
}

/// The result of serving a request. `Ok(None)` sends no reply now: there is none, or it is sent later.
pub type ServeResult = Result<Option<Any>, RpcError>;

#[derive(Debug)]
pub enum Incoming {
    Request(Request),
    /// The body is absent if the call failed.
    Reply {
        id: String,
        body: Option<Any>,
    },
}

impl Incoming {
    pub fn parse(mut rpc: Rpc) -> Option<Incoming> {
        // Stock nodes send `notification` on calls too, with an empty value.
        rpc.headers.retain(|_, value| !value.is_empty());
        if rpc.headers.contains_key("response") {
            return Some(Incoming::Reply { id: rpc.request_id, body: rpc.body.filter(|_| rpc.error.is_none()) });
        }
        rpc.headers.get("request")?;
        Some(Incoming::Request(Request {
            method: rpc.headers.remove("method")?,
            id: rpc.request_id,
            body: rpc.body.unwrap_or_default(),
            wants_reply: !rpc.headers.contains_key("notification"),
        }))
    }
}

impl Request {
    pub fn read<B: Body>(&self) -> Result<B, RpcError> {
        B::unpack(&self.body).ok_or(RpcError::Server)
    }

    pub fn reply(&self, served: ServeResult) -> Option<Rpc> {
        served.transpose().filter(|_| self.wants_reply).map(|result| reply(&self.method, self.id.clone(), result))
    }
}

pub fn call(method: &str, id: String, body: Any) -> Rpc {
    Rpc { body: Some(body), ..with_headers(method, id, &["request"]) }
}

pub fn notification(method: &str, id: String, body: Any) -> Rpc {
    Rpc { body: Some(body), ..with_headers(method, id, &["request", "notification"]) }
}

pub fn reply(method: &str, id: String, result: Result<Any, RpcError>) -> Rpc {
    let rpc = with_headers(method, id, &["response"]);
    match result {
        Ok(body) => Rpc { body: Some(body), ..rpc },
        Err(error) => Rpc { error: Some(error.into()), ..rpc },
    }
}

fn with_headers(method: &str, request_id: String, flags: &[&str]) -> Rpc {
    let flags = flags.iter().map(|&flag| (flag.to_owned(), flag.to_owned()));
    Rpc { headers: flags.chain([("method".to_owned(), method.to_owned())]).collect(), request_id, ..Rpc::default() }
}

/// Encodes a frame for a linked node. It has no source or target, since the handshake identified both ends. One
/// encoding can therefore go to every receiver.
pub fn frame(id: String, service: &str, body: envelope::Body) -> Bytes {
    Envelope { id, source: None, target: None, service: service.to_owned(), body: Some(body) }.encode_to_vec().into()
}

/// Whether a protocol version is accepted. It must be `major.minor`, with a major of at least 1.
pub fn is_supported(version: &str) -> bool {
    let is_number = |text: &str| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit());
    version
        .split_once('.')
        .is_some_and(|(major, minor)| is_number(major) && is_number(minor) && major.bytes().any(|byte| byte != b'0'))
}

/// Counts a frame that was skipped.
pub fn count_ignored(reason: &'static str) {
    metrics::counter!("pombal_overlay_frames_ignored_total", "reason" => reason).increment(1);
}

#[cfg(test)]
mod tests {
    use super::*;

    fn round_trip(rpc: Rpc) -> Incoming {
        Incoming::parse(Rpc::decode(&*rpc.encode_to_vec()).unwrap()).unwrap()
    }

    #[test]
    fn error_zero_is_still_an_error_after_a_round_trip() {
        let timed_out = Rpc { body: Some(leave_notice()), ..reply("ping", "7".into(), Err(RpcError::ServerTimeout)) };
        assert!(matches!(round_trip(timed_out), Incoming::Reply { body: None, .. }));

        let ack = dht::RouteAck { error: Some(dht::RouteError::NoNextHop.into()), ..Default::default() };
        assert_eq!(dht::RouteAck::unpack(&ack.pack()).unwrap().error, Some(0));

        let refusal =
            dht::HandshakeResponse { error: Some(dht::HandshakeError::Duplicate.into()), ..Default::default() };
        assert_eq!(dht::HandshakeResponse::decode(&*refusal.encode_to_vec()).unwrap().error, Some(0));
    }

    #[test]
    fn only_a_call_is_answered() {
        for (rpc, answered) in
            [(call("m", "7".into(), leave_notice()), true), (notification("m", "7".into(), leave_notice()), false)]
        {
            let Incoming::Request(request) = round_trip(rpc) else { panic!("not a request") };
            assert_eq!(request.reply(Err(RpcError::UnknownMethod)).is_some(), answered);
            assert!(request.reply(Ok(None)).is_none());
        }
    }

    #[test]
    fn a_body_of_another_type_or_of_absurd_size_is_refused() {
        assert!(dht::PingResponse::unpack(&dht::PingRequest::default().pack()).is_none());
        assert!(
            dht::PingRequest::unpack(&dht::PingRequest { request_id: "x".repeat(CONTROL_BYTES_MAX) }.pack()).is_none()
        );
    }

    #[test]
    fn versions_are_judged_as_stock_nodes_judge_them() {
        for version in ["1.0", "1.1", "2.0", "10.12"] {
            assert!(is_supported(version), "{version}");
        }
        for version in ["0.9", "1.1.0", "", "1", "1.", "a.b", "-1.0"] {
            assert!(!is_supported(version), "{version}");
        }
    }
}
