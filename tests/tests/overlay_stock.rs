//! The overlay peer among unmodified Streamr 103.3.1 nodes, on loopback and without a chain.
//!
//! Each test has one Node.js process, which hosts all its stock nodes. Our peers run in the test's own process.

use std::{
    collections::HashSet,
    fs::File,
    os::{fd::OwnedFd, unix::net::UnixStream},
    process::Stdio,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{anyhow, ensure};
use bytes::Bytes;
use futures::future::join_all;
use pombal_overlay::{Config, Endpoint, EntryPoint, Inbox, NodeId, Overlay};
use pombal_proto::{StreamId, StreamPart, wire};
use pombal_tests::{Ca, PATIENCE, eventually, free_port, require_loopback_only};
use prost::Message;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufStream},
    net::TcpListener,
    process::{Child, Command},
    sync::{Mutex, MutexGuard},
    task::JoinHandle,
    time::{sleep, timeout},
};

const STREAM: &str = "0x1111111111111111111111111111111111111111/overlay";

/// Stock nodes have time limits of a second, so tests take turns rather than compete for the processor.
static TURN: Mutex<()> = Mutex::const_new(());

struct Stock {
    socket: BufStream<tokio::net::UnixStream>,
    entry_point: EntryPoint,
    ca: Ca,
    turn: Option<MutexGuard<'static, ()>>,
    _process: Child,
    folder: TempDir,
}

/// The stock entry point, as the first node started.
const ENTRY: usize = 0;

impl Stock {
    async fn with_entry_point() -> Stock {
        let mut stock = Stock::empty().await;
        stock.start(describe(&stock.entry_point)).await;
        stock
    }

    async fn empty() -> Stock {
        require_loopback_only();
        let turn = Some(TURN.lock().await);
        let folder = TempDir::new().unwrap();
        let ca = Ca::create(folder.path().join("ca.pem")).unwrap();
        let (ours, theirs) = UnixStream::pair().unwrap();
        let log = File::create(folder.path().join("log")).unwrap();
        let process = Command::new("node")
            .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/testbed/stock-peer.js"))
            .env_clear()
            .envs(std::env::var_os("PATH").map(|path| ("PATH", path)))
            .env("HOME", folder.path())
            .env("LOG_LEVEL", "warn")
            .env("NODE_EXTRA_CA_CERTS", &ca.file)
            .stdin(Stdio::from(OwnedFd::from(theirs)))
            .stdout(log.try_clone().unwrap())
            .stderr(log)
            .kill_on_drop(true)
            .spawn()
            .expect("cannot start Node.js");
        ours.set_nonblocking(true).unwrap();
        let socket = BufStream::new(tokio::net::UnixStream::from_std(ours).unwrap());
        Stock { socket, entry_point: new_address(), ca, turn, _process: process, folder }
    }

    async fn try_call<T: DeserializeOwned>(&mut self, op: &str, args: Value) -> anyhow::Result<T> {
        self.socket.write_all(format!("{}\n", json!({ "op": op, "args": args })).as_bytes()).await?;
        self.socket.flush().await?;
        let mut line = String::new();
        timeout(PATIENCE, self.socket.read_line(&mut line)).await.unwrap_or_else(|_| panic!("{op} never returned"))?;
        assert!(!line.is_empty(), "Node.js ended during {op}");
        let mut answer: Value = serde_json::from_str(&line)?;
        match answer.get_mut("ok") {
            Some(ok) => Ok(serde_json::from_value(ok.take())?),
            None => Err(anyhow!("{op}: {}", answer["error"])),
        }
    }

    async fn call<T: DeserializeOwned>(&mut self, op: &str, args: Value) -> T {
        self.try_call(op, args).await.unwrap()
    }

    /// Tries again, since a stock node fails to start if its connectivity check takes over a second.
    async fn start(&mut self, peer: Value) -> usize {
        let args = json!({ "peer": peer, "entryPoint": describe(&self.entry_point) });
        eventually("a stock node starts", async || self.try_call("start", args.clone()).await).await
    }

    async fn start_with_server(&mut self) -> usize {
        self.start(describe(&new_address())).await
    }

    async fn start_serverless(&mut self) -> usize {
        self.start(json!({ "nodeId": NodeId::random().to_string() })).await
    }

    async fn new_client(&mut self) -> usize {
        let args = json!({ "entryPoint": describe(&self.entry_point), "stream": STREAM });
        eventually("an SDK client starts", async || self.try_call("newClient", args.clone()).await).await
    }

    /// Has a new SDK client publish one message to each partition, and waits until every peer has them all.
    async fn first_messages_reach(&mut self, peers: &mut [Ours], partitions: u32) {
        let client = self.new_client().await;
        let started = Instant::now();
        let mut sent = HashSet::new();
        for partition in 0..partitions {
            let args = json!({ "client": client, "stream": STREAM, "partition": partition, "content": {} });
            sent.insert((part(partition), self.call::<String>("publish", args).await));
        }
        for peer in peers {
            let mut missing = sent.clone();
            while !missing.is_empty() {
                let received = timeout(PATIENCE, peer.inbox.recv()).await.expect("a message was lost").unwrap();
                let signature = wire::StreamMessage::decode(received.bytes).unwrap().signature;
                missing.remove(&(received.part, hex::encode(signature)));
            }
        }
        println!("{partitions} first messages took {:?}", started.elapsed());
        // Left running, it would keep the next client busy with WebRTC attempts that cannot succeed.
        self.call::<()>("destroy", json!({ "client": client })).await;
    }

    async fn ask<T: DeserializeOwned>(&mut self, op: &str, node: usize) -> T {
        self.call(op, json!({ "node": node, "part": part(0).to_string() })).await
    }

    async fn has(&mut self, op: &str, node: usize, wanted: impl ToString) -> bool {
        self.ask::<Vec<String>>(op, node).await.contains(&wanted.to_string())
    }

    async fn comes_to_have(&mut self, op: &str, node: usize, wanted: impl ToString, expected: bool) {
        let what = format!("{op} of stock node {node} having {} is {expected}", wanted.to_string());
        eventually(&what, async || {
            ensure!(self.has(op, node, wanted.to_string()).await == expected);
            Ok(())
        })
        .await;
    }

    async fn broadcast(&mut self, node: usize, message: &Bytes) {
        self.call("broadcast", json!({ "node": node, "message": hex::encode(message) })).await
    }

    async fn ping(&mut self, node: usize, peer: &EntryPoint) -> bool {
        self.call("ping", json!({ "node": node, "peer": describe(peer) })).await
    }

    fn config(&self, address: &EntryPoint) -> Config {
        Config {
            node_id: address.node_id,
            endpoint: address.endpoint.clone(),
            entry_points: vec![self.entry_point.clone()],
            serve_as_entry_point: *address == self.entry_point,
            memory: Default::default(),
            tls: Arc::new(self.ca.client_config()),
        }
    }

    async fn ours_at(&self, address: EntryPoint) -> Ours {
        let listener = TcpListener::bind(("127.0.0.1", address.endpoint.port)).await.unwrap();
        let (overlay, inbox) = Overlay::start(self.config(&address));
        let server = overlay.clone();
        Ours { overlay, inbox, address, server: tokio::spawn(async move { server.listen(listener).await }) }
    }

    async fn ours(&self) -> Ours {
        self.ours_at(new_address()).await
    }
}

impl Drop for Stock {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", std::fs::read_to_string(self.folder.path().join("log")).unwrap_or_default());
        }
    }
}

/// Dropping it closes its sockets with no goodbye, as SIGKILL would.
struct Ours {
    overlay: Overlay,
    inbox: Inbox,
    address: EntryPoint,
    server: JoinHandle<()>,
}

impl Ours {
    fn id(&self) -> NodeId {
        self.address.node_id
    }

    async fn join(&self, partitions: u32) {
        let started = Instant::now();
        let parts: Vec<_> = (0..partitions).map(part).collect();
        parts.iter().for_each(|part| self.overlay.join(part.clone()));
        timeout(PATIENCE, join_all(parts.iter().map(|part| self.overlay.joined(part)))).await.expect("cannot join");
        println!("joining {partitions} partitions took {:?}", started.elapsed());
    }

    async fn next(&mut self) -> Bytes {
        timeout(PATIENCE, self.inbox.recv()).await.expect("a message was lost").unwrap().bytes
    }
}

impl Drop for Ours {
    fn drop(&mut self) {
        self.server.abort();
    }
}

fn new_address() -> EntryPoint {
    let endpoint = Endpoint { host: "127.0.0.1".into(), port: free_port(), tls: false };
    EntryPoint { node_id: NodeId::random(), endpoint }
}

fn describe(EntryPoint { node_id, endpoint }: &EntryPoint) -> Value {
    let websocket = json!({ "host": endpoint.host, "port": endpoint.port, "tls": endpoint.tls });
    json!({ "nodeId": node_id.to_string(), "websocket": websocket })
}

fn part(partition: u32) -> StreamPart {
    STREAM.parse::<StreamId>().unwrap().part(partition)
}

/// An unsigned message of partition 0 on a chain of its own. Stock relays pass it.
fn message(size: usize) -> Bytes {
    let id = wire::MessageId {
        stream_id: STREAM.into(),
        timestamp: 1,
        publisher: vec![1; 20].into(),
        chain_id: NodeId::random().to_string(),
        ..Default::default()
    };
    let content = wire::Content { data: vec![b'1'; size].into(), ..Default::default() };
    let body = Some(wire::stream_message::Body::Content(content));
    wire::StreamMessage { id: Some(id), body, ..Default::default() }.encode_to_vec().into()
}

#[tokio::test]
async fn a_link_outlives_three_updates() {
    let mut stock = Stock::with_entry_point().await;
    let mut ours = stock.ours().await;
    ours.join(1).await;
    let node = stock.start_serverless().await;
    let first = message(1);
    stock.broadcast(node, &first).await;
    assert_eq!(ours.next().await, first);
    stock.comes_to_have("neighbors", node, ours.id(), true).await;

    // The rest is idle.
    stock.turn = None;
    let started = Instant::now();
    while started.elapsed() < Duration::from_secs(38) {
        assert!(stock.has("neighbors", node, ours.id()).await, "dropped after {:?}", started.elapsed());
        assert_eq!(ours.overlay.neighbor_count(&part(0)), 1, "after {:?}", started.elapsed());
        sleep(Duration::from_millis(50)).await;
    }
}

#[tokio::test]
async fn three_peers_get_first_messages_of_twelve_partitions_even_with_one_dead_and_listed() {
    let mut stock = Stock::with_entry_point().await;
    let mut peers = vec![stock.ours().await, stock.ours().await, stock.ours().await];
    join_all(peers.iter().map(|peer| peer.join(12))).await;
    stock.first_messages_reach(&mut peers, 12).await;

    let dead = peers.remove(0).id();
    stock.first_messages_reach(&mut peers, 12).await;

    peers.push(stock.ours().await);
    peers[2].join(12).await;
    assert!(stock.has("listed", ENTRY, dead).await);
    stock.first_messages_reach(&mut peers, 12).await;
}

#[tokio::test]
async fn a_serverless_publisher_that_came_first_is_found_and_later_told_that_we_leave() {
    let mut stock = Stock::with_entry_point().await;
    let node = stock.start_serverless().await;
    stock.ask::<()>("join", node).await;
    eventually("the publisher is listed", async || {
        ensure!(!stock.ask::<Vec<String>>("listed", ENTRY).await.is_empty());
        Ok(())
    })
    .await;
    let early = message(1);
    stock.broadcast(node, &early).await;

    let mut ours = stock.ours().await;
    ours.join(1).await;
    assert_eq!(ours.next().await, early);
    stock.comes_to_have("neighbors", node, ours.id(), true).await;

    ours.overlay.leave(&part(0));
    stock.comes_to_have("listed", ENTRY, ours.id(), false).await;
    stock.comes_to_have("neighbors", node, ours.id(), false).await;
    assert!(stock.has("connections", node, ours.id()).await);
    ours.overlay.shutdown().await;
    stock.comes_to_have("connections", node, ours.id(), false).await;
}

#[tokio::test]
async fn an_sdk_subscriber_accepts_a_signed_message_published_just_before_it_came() {
    let mut stock = Stock::with_entry_point().await;
    let ours = stock.ours().await;
    ours.join(1).await;
    let client = stock.new_client().await;
    let args = json!({ "client": client, "stream": STREAM, "partition": 0, "content": { "from": "pombal" } });
    let signed = hex::decode(stock.call::<String>("sign", args.clone()).await).unwrap();

    ours.overlay.publish(&part(0), signed.into()).unwrap();
    stock.call::<()>("subscribe", args.clone()).await;
    eventually("the subscriber has it", async || {
        ensure!(stock.call::<Value>("delivered", args.clone()).await == json!([{ "from": "pombal" }]));
        Ok(())
    })
    .await;
}

#[tokio::test]
async fn two_stock_nodes_linked_only_through_us_hear_each_other_up_to_the_largest_frame() {
    let mut stock = Stock::with_entry_point().await;
    let mut ours = stock.ours().await;
    ours.join(1).await;
    // Without servers they could meet only by WebRTC, which finds no route on loopback.
    let [a, b] = [stock.start_serverless().await, stock.start_serverless().await];
    for node in [a, b] {
        stock.ask::<()>("join", node).await;
        stock.comes_to_have("neighbors", node, ours.id(), true).await;
    }
    for (from, to) in [(a, b), (b, a)] {
        let sent = message(240 << 10);
        stock.broadcast(from, &sent).await;
        assert_eq!(ours.next().await, sent);
        stock.comes_to_have("received", to, hex::encode(sent), true).await;
        assert_eq!(stock.ask::<Vec<String>>("neighbors", to).await, [ours.id().to_string()]);
    }

    let largest =
        ((1 << 20) - 600..1 << 20).rev().map(message).find(|it| ours.overlay.publish(&part(0), it.clone()).is_ok());
    stock.comes_to_have("received", a, hex::encode(largest.unwrap()), true).await;
}

#[tokio::test]
async fn we_get_into_a_full_group_and_stay_in_it_as_it_grows() {
    let mut stock = Stock::with_entry_point().await;
    let mut nodes = vec![ENTRY];
    for _ in 0..4 {
        nodes.push(stock.start_with_server().await);
    }
    for &node in &nodes {
        stock.ask::<()>("join", node).await;
    }
    for &node in &nodes {
        eventually("the stock node is full", async || {
            ensure!(stock.ask::<Vec<String>>("neighbors", node).await.len() == 4);
            Ok(())
        })
        .await;
    }

    // From here on, every link is made by an interleave.
    let mut ours = stock.ours().await;
    ours.join(1).await;
    for _ in 0..3 {
        nodes.push(stock.start_with_server().await);
        stock.ask::<()>("join", nodes[nodes.len() - 1]).await;
    }
    eventually("both ends agree on our links", async || {
        let mut links = 0;
        for &node in &nodes {
            let neighbors: Vec<String> = stock.ask("neighbors", node).await;
            ensure!(neighbors.len() >= 3, "node {node} has {neighbors:?}");
            links += usize::from(neighbors.contains(&ours.id().to_string()));
        }
        let counted = ours.overlay.neighbor_count(&part(0));
        ensure!(links >= 3 && links == counted, "they count {links} and we count {counted}");
        Ok(())
    })
    .await;

    let own = message(1);
    ours.overlay.publish(&part(0), own.clone()).unwrap();
    for &node in &nodes {
        stock.comes_to_have("received", node, hex::encode(&own), true).await;
        let sent = message(1);
        stock.broadcast(node, &sent).await;
        assert_eq!(ours.next().await, sent, "neither an echo nor a duplicate comes between");
    }
}

#[tokio::test]
async fn stock_lookups_complete_with_us_beside_the_key() {
    let mut stock = Stock::with_entry_point().await;
    let (writer, reader) = (stock.start_with_server().await, stock.start_with_server().await);
    let mut id = *stock.ask::<String>("key", ENTRY).await.parse::<NodeId>().unwrap().as_bytes();
    id[19] ^= 1;
    let ours = stock.ours_at(EntryPoint { node_id: id.into(), ..new_address() }).await;
    for node in [ENTRY, writer, reader] {
        stock.comes_to_have("connections", node, ours.id(), true).await;
    }

    assert!(stock.has("store", writer, ours.id()).await, "we are one of the holders");
    // A lookup that misses an answer takes four seconds or ten, every time.
    eventually("a fetch ends without waiting for a time-out", async || {
        let started = Instant::now();
        assert_eq!(stock.ask::<Vec<String>>("listed", reader).await.len(), 1);
        ensure!(started.elapsed() < Duration::from_secs(1), "it took {:?}", started.elapsed());
        Ok(())
    })
    .await;
}

#[tokio::test]
async fn dialling_each_other_at_once_leaves_one_working_link_and_a_wrong_id_leaves_none() {
    let mut stock = Stock::with_entry_point().await;
    for _ in 0..12 {
        // Its first dial happens only when this task yields, which is once the ping has been ordered.
        let ours = stock.ours().await;
        stock.ping(ENTRY, &ours.address).await;
        ours.join(1).await;
        assert!(stock.ping(ENTRY, &ours.address).await);
        assert_eq!(ours.overlay.status().connections, 1);
        assert!(!stock.ping(ENTRY, &EntryPoint { node_id: NodeId::random(), ..ours.address.clone() }).await);
        ours.overlay.shutdown().await;
        stock.comes_to_have("connections", ENTRY, ours.id(), false).await;
    }
}

#[tokio::test]
async fn a_stock_publisher_reaches_us_over_tls() {
    let mut stock = Stock::with_entry_point().await;
    let folder = stock.folder.path();
    stock.ca.issue(folder).unwrap();
    let chain = vec![CertificateDer::from_pem_file(folder.join("cert.pem")).unwrap()];
    let tls = rustls::ServerConfig::builder_with_provider(stock.ca.client_config().crypto_provider().clone())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(chain, PrivateKeyDer::from_pem_file(folder.join("key.pem")).unwrap())
        .unwrap();
    let acceptor = tokio_rustls::TlsAcceptor::from(Arc::new(tls));

    let mut address = new_address();
    address.endpoint.tls = true;
    let listener = TcpListener::bind(("127.0.0.1", address.endpoint.port)).await.unwrap();
    let (overlay, inbox) = Overlay::start(stock.config(&address));
    let handle = overlay.clone();
    let server = tokio::spawn(async move {
        loop {
            let stream = acceptor.accept(listener.accept().await.unwrap().0).await.unwrap();
            let upgraded = tokio_tungstenite::accept_async(stream).await.unwrap().into_inner();
            let overlay = handle.clone();
            tokio::spawn(async move { overlay.accept(upgraded, None).await });
        }
    });
    let ours = Ours { overlay, inbox, address, server };
    ours.join(1).await;
    stock.first_messages_reach(&mut [ours], 1).await;
}

#[tokio::test]
async fn we_wait_for_an_entry_point_and_announce_again_when_it_restarts() {
    let mut stock = Stock::empty().await;
    let ours = stock.ours().await;
    ours.overlay.join(part(0));
    let first = stock.start(describe(&stock.entry_point)).await;
    stock.comes_to_have("listed", first, ours.id(), true).await;

    stock.ask::<()>("stop", first).await;
    stock.start(describe(&stock.entry_point)).await;
    eventually("we are connected again", async || {
        ensure!(ours.overlay.status().connections == 1);
        Ok(())
    })
    .await;
    stock.first_messages_reach(&mut [ours], 1).await;
}

#[tokio::test]
async fn an_sdk_client_can_enter_a_network_of_our_own() {
    let mut stock = Stock::empty().await;
    let mut peers = [stock.ours_at(stock.entry_point.clone()).await, stock.ours().await, stock.ours().await];
    join_all(peers.iter().map(|peer| peer.join(3))).await;
    stock.first_messages_reach(&mut peers, 3).await;
}
