//! The stock nodes of one test, and peers of ours among them.

use std::{collections::HashSet, ops::Deref, sync::Arc, time::Instant};

use bytes::Bytes;
use futures::future::join_all;
use pombal_overlay::{Config, EntryPoint, Inbox, NodeId, Overlay};
use pombal_proto::{StreamId, StreamPart, wire};
use pombal_tests::{
    Ca, Folder, TIMEOUT,
    stock::{Stock, new_address, unsigned_message},
};
use prost::Message;
use serde::de::DeserializeOwned;
use serde_json::json;
use tokio::{
    net::TcpListener,
    sync::{Mutex, MutexGuard},
    task::JoinHandle,
    time::timeout,
};

pub const STREAM: &str = "0x1111111111111111111111111111111111111111/overlay";

/// The stock entry point, as the first node started.
pub const ENTRY: usize = 0;

/// Stock nodes have time limits of a second, so tests take turns rather than compete for the processor.
static TURN: Mutex<()> = Mutex::const_new(());

pub struct Scene {
    stock: Stock,
    pub ca: Ca,
    pub folder: Folder,
    pub turn: Option<MutexGuard<'static, ()>>,
}

impl Deref for Scene {
    type Target = Stock;

    fn deref(&self) -> &Stock {
        &self.stock
    }
}

impl Scene {
    pub async fn with_entry_point() -> Scene {
        Scene::with_entry_point_as(NodeId::random()).await
    }

    pub async fn with_entry_point_as(id: NodeId) -> Scene {
        let mut scene = Scene::empty().await;
        scene.stock.entry_point.node_id = id;
        scene.start_at(&scene.entry_point).await;
        scene
    }

    pub async fn empty() -> Scene {
        let (turn, folder) = (Some(TURN.lock().await), Folder::create());
        let ca = Ca::create(folder.path().join("ca.pem")).unwrap();
        Scene { stock: Stock::spawn(folder.path(), &ca.file, new_address()), ca, folder, turn }
    }

    /// Has a new SDK client publish one message to each partition, and waits until every peer has them all.
    pub async fn first_messages_reach(&self, peers: &mut [Ours], partitions: u32) {
        let client = self.new_client(STREAM).await;
        let started = Instant::now();
        let mut sent = HashSet::new();
        for partition in 0..partitions {
            let args = json!({ "client": client, "stream": STREAM, "partition": partition, "content": {} });
            sent.insert((part(partition), self.call::<String>("publish", args).await));
        }
        for peer in peers {
            let mut missing = sent.clone();
            while !missing.is_empty() {
                let received = timeout(TIMEOUT, peer.inbox.recv()).await.expect("a message was lost").unwrap();
                let signature = wire::StreamMessage::decode(received.bytes).unwrap().signature;
                missing.remove(&(received.part, hex::encode(signature)));
            }
        }
        println!("{partitions} first messages took {:?}", started.elapsed());
        // Left running, it would keep the next client busy with WebRTC attempts that cannot succeed.
        self.call::<()>("destroy", json!({ "client": client })).await;
    }

    /// About partition 0, like the next two.
    pub async fn ask<T: DeserializeOwned>(&self, op: &str, node: usize) -> T {
        self.stock.ask(op, node, &part(0)).await
    }

    pub async fn has(&self, op: &str, node: usize, wanted: impl ToString) -> bool {
        self.stock.has(op, node, &part(0), wanted).await
    }

    pub async fn comes_to_have(&self, op: &str, node: usize, wanted: impl ToString, has: bool) {
        self.stock.comes_to_have(op, node, &part(0), wanted, has).await;
    }

    pub fn config(&self, address: &EntryPoint) -> Config {
        Config {
            node_id: address.node_id,
            endpoint: Some(address.endpoint.clone()),
            entry_points: vec![self.entry_point.clone()],
            serve_as_entry_point: *address == self.entry_point,
            sockets_max: usize::MAX,
            memory: Default::default(),
            tls: Arc::new(self.ca.client_config()),
        }
    }

    pub async fn ours_at(&self, address: EntryPoint) -> Ours {
        let listener = TcpListener::bind(("127.0.0.1", address.endpoint.port)).await.unwrap();
        let (overlay, inbox) = Overlay::start(self.config(&address));
        let server = overlay.clone();
        Ours { overlay, inbox, address, server: tokio::spawn(async move { server.listen(listener).await }) }
    }

    pub async fn ours(&self) -> Ours {
        self.ours_at(new_address()).await
    }
}

/// Dropping it closes its sockets with no goodbye, as SIGKILL would.
pub struct Ours {
    pub overlay: Overlay,
    pub inbox: Inbox,
    pub address: EntryPoint,
    pub server: JoinHandle<()>,
}

impl Ours {
    pub fn id(&self) -> NodeId {
        self.address.node_id
    }

    pub async fn join(&self, partitions: u32) {
        let started = Instant::now();
        let parts: Vec<_> = (0..partitions).map(part).collect();
        parts.iter().for_each(|part| self.overlay.join(part.clone()));
        timeout(TIMEOUT, join_all(parts.iter().map(|part| self.overlay.joined(part)))).await.expect("cannot join");
        println!("joining {partitions} partitions took {:?}", started.elapsed());
    }

    pub async fn next(&mut self) -> Bytes {
        timeout(TIMEOUT, self.inbox.recv()).await.expect("a message was lost").unwrap().bytes
    }
}

impl Drop for Ours {
    fn drop(&mut self) {
        self.server.abort();
    }
}

pub fn part(partition: u32) -> StreamPart {
    STREAM.parse::<StreamId>().unwrap().part(partition)
}

/// For partition 0.
pub fn message(size: usize) -> Bytes {
    unsigned_message(&part(0), size)
}
