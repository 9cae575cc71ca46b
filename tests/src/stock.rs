//! Unmodified Streamr nodes that know no chain, in a Node.js process that runs `testbed/stock-peer.js`.

use std::{path::Path, time::Duration};

use anyhow::ensure;
use bytes::Bytes;
use pombal_overlay::{Endpoint, EntryPoint, NodeId};
use pombal_proto::{StreamPart, wire};
use prost::Message;
use rustix::process::Signal;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::{driver::Driver, eventually, free_port, require_loopback_only};

/// Dropping it kills all its nodes. A node is named by the number that its start returned.
pub struct Stock {
    /// Where its nodes enter the network. It may be one of them.
    pub entry_point: EntryPoint,
    driver: Driver,
}

impl Stock {
    /// A process with no node yet. It logs to `stock.log` in `folder`.
    pub fn spawn(folder: &Path, ca_file: &Path, entry_point: EntryPoint) -> Stock {
        require_loopback_only();
        let driver = Driver::spawn("stock-peer.js", folder, &folder.join("stock.log"), ca_file);
        Stock { entry_point, driver: driver.expect("cannot start Node.js") }
    }

    /// `op` is one of the script's operations.
    pub async fn call<T: DeserializeOwned>(&self, op: &str, args: Value) -> T {
        self.driver.call(op, args).await
    }

    /// Tries again, since a stock node fails to start if its connectivity check takes over a second.
    async fn start(&self, peer: impl Fn() -> Value) -> usize {
        let args = || json!({ "peer": peer(), "entryPoint": describe(&self.entry_point) });
        eventually("a stock node starts", async || self.driver.try_call("start", args()).await).await
    }

    pub async fn start_at(&self, address: &EntryPoint) -> usize {
        self.start(|| describe(address)).await
    }

    /// For a node behind a relay, which has the node's address and forwards to `port`.
    pub async fn start_behind(&self, address: &EntryPoint, port: u16) -> usize {
        let mut peer = describe(address);
        peer["listensOn"] = port.into();
        self.start(|| peer.clone()).await
    }

    pub async fn start_with_server(&self) -> usize {
        self.start(|| describe(&new_address())).await
    }

    pub async fn start_serverless(&self) -> usize {
        self.start(|| json!({ "nodeId": NodeId::random().to_string() })).await
    }

    pub async fn start_serverless_as(&self, id: NodeId) -> usize {
        self.start(|| json!({ "nodeId": id.to_string() })).await
    }

    /// An SDK client without a server, which can publish in `stream`.
    pub async fn new_client(&self, stream: &str) -> usize {
        let args = json!({ "entryPoint": describe(&self.entry_point), "stream": stream });
        eventually("an SDK client starts", async || self.driver.try_call("newClient", args.clone()).await).await
    }

    /// An operation on one node and one partition.
    pub async fn ask<T: DeserializeOwned>(&self, op: &str, node: usize, part: &StreamPart) -> T {
        self.call(op, json!({ "node": node, "part": part.to_string() })).await
    }

    /// Whether the list that `op` returns has `wanted`.
    pub async fn has(&self, op: &str, node: usize, part: &StreamPart, wanted: impl ToString) -> bool {
        self.ask::<Vec<String>>(op, node, part).await.contains(&wanted.to_string())
    }

    pub async fn comes_to_have(&self, op: &str, node: usize, part: &StreamPart, wanted: impl ToString, has: bool) {
        let wanted = wanted.to_string();
        eventually(&format!("{op} of stock node {node} having {wanted} is {has}"), async || {
            ensure!(self.has(op, node, part, &wanted).await == has);
            Ok(())
        })
        .await;
    }

    /// Joins the message's partition if need be, and holds the message until there is a neighbour.
    pub async fn broadcast(&self, node: usize, message: &Bytes) {
        self.call("broadcast", json!({ "node": node, "message": hex::encode(message) })).await
    }

    pub async fn ping(&self, node: usize, peer: &EntryPoint) -> bool {
        self.call("ping", json!({ "node": node, "peer": describe(peer) })).await
    }

    /// `Signal::STOP` leaves its sockets open and silent, as a lost network does.
    pub fn signal(&self, signal: Signal) {
        self.driver.process.signal(signal);
    }

    pub fn processor_time(&self) -> Duration {
        self.driver.process.processor_time()
    }
}

/// A random node id, and a port that nobody else will take.
pub fn new_address() -> EntryPoint {
    let endpoint = Endpoint { host: "127.0.0.1".into(), port: free_port(), tls: false };
    EntryPoint { node_id: NodeId::random(), endpoint }
}

/// As the scripts name a peer.
pub fn describe(EntryPoint { node_id, endpoint }: &EntryPoint) -> Value {
    let websocket = json!({ "host": endpoint.host, "port": endpoint.port, "tls": endpoint.tls });
    json!({ "nodeId": node_id.to_string(), "websocket": websocket })
}

/// An unsigned message on a chain of its own. Stock relays pass it.
pub fn unsigned_message(part: &StreamPart, size: usize) -> Bytes {
    let id = wire::MessageId {
        stream_id: part.stream.to_string(),
        partition: part.partition.cast_signed(),
        timestamp: 1,
        publisher: vec![1; 20].into(),
        chain_id: NodeId::random().to_string(),
        ..Default::default()
    };
    let content = wire::Content { data: vec![b'1'; size].into(), ..Default::default() };
    let body = Some(wire::stream_message::Body::Content(content));
    wire::StreamMessage { id: Some(id), body, ..Default::default() }.encode_to_vec().into()
}
