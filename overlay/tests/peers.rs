//! Our own peers over real sockets on loopback, through the public API.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use futures::{SinkExt, StreamExt};
use pombal_overlay::{Config, Endpoint, EntryPoint, Inbox, NodeId, Overlay, PublishError};
use pombal_proto::{
    StreamPart,
    limits::FRAME_BYTES_MAX,
    memory::{Memory, Share},
    overlay::dht::{Envelope, HandshakeRequest, PeerDescriptor, envelope},
    wire,
};
use prost::Message as _;
use rustls::{ClientConfig, RootCertStore, ServerConfig, crypto::CryptoProvider, pki_types::PrivatePkcs8KeyDer};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, DuplexStream, copy},
    net::TcpListener,
    sync::{Barrier, mpsc},
    task::JoinHandle,
    time::{sleep, timeout},
};
use tokio_rustls::TlsAcceptor;
use tokio_tungstenite::{
    WebSocketStream,
    tungstenite::{Message, protocol::Role},
};

const TIMEOUT: Duration = Duration::from_secs(60);

/// Dropping it closes its sockets without notice, as SIGKILL would.
struct Node {
    overlay: Overlay,
    inbox: Inbox,
    address: EntryPoint,
    server: JoinHandle<()>,
}

impl Node {
    /// Without an entry point, it is one.
    async fn start(entry_point: Option<&EntryPoint>) -> Node {
        Node::start_with_roots(RootCertStore::empty(), entry_point).await
    }

    async fn start_with_roots(roots: RootCertStore, entry_point: Option<&EntryPoint>) -> Node {
        let (listener, address) = bind(false).await;
        let (overlay, inbox) = Overlay::start(config(&address, entry_point.unwrap_or(&address), roots));
        let server = overlay.clone();
        Node { overlay, inbox, address, server: tokio::spawn(async move { server.listen(listener).await }) }
    }

    async fn join(&self, partition: u32) {
        self.overlay.join(part(partition));
        timeout(TIMEOUT, self.overlay.joined(&part(partition))).await.unwrap();
    }

    async fn wait_for_neighbors(&self, partition: u32, count: usize) {
        wait_until(|| self.overlay.neighbor_count(&part(partition)) == count).await;
    }

    async fn next(&mut self) -> (StreamPart, Bytes) {
        let received = timeout(TIMEOUT, self.inbox.recv()).await.unwrap().unwrap();
        (received.part, received.bytes)
    }

    /// A connection whose other end is the test's. It can buffer a frame of the largest size.
    async fn raw_socket(&self) -> (WebSocketStream<DuplexStream>, JoinHandle<()>) {
        let (ours, theirs) = tokio::io::duplex(2 * FRAME_BYTES_MAX);
        let overlay = self.overlay.clone();
        let served = tokio::spawn(async move { overlay.accept(theirs, None).await });
        (WebSocketStream::from_raw_socket(ours, Role::Client, None).await, served)
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        self.server.abort();
    }
}

async fn bind(tls: bool) -> (TcpListener, EntryPoint) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let endpoint = Endpoint { host: "127.0.0.1".into(), port: listener.local_addr().unwrap().port(), tls };
    (listener, EntryPoint { node_id: NodeId::random(), endpoint })
}

#[expect(deprecated, reason = "ring has no post-quantum key exchange")]
fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

fn config(address: &EntryPoint, entry_point: &EntryPoint, roots: RootCertStore) -> Config {
    let tls = ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions().unwrap();
    Config {
        node_id: address.node_id,
        endpoint: Some(address.endpoint.clone()),
        entry_points: vec![entry_point.clone()],
        serve_as_entry_point: address == entry_point,
        sockets_max: usize::MAX,
        memory: Default::default(),
        tls: Arc::new(tls.with_root_certificates(roots).with_no_client_auth()),
    }
}

async fn wait_until(condition: impl Fn() -> bool) {
    let polling = async {
        while !condition() {
            sleep(Duration::from_millis(5)).await;
        }
    };
    timeout(TIMEOUT, polling).await.expect("the condition never held");
}

fn part(partition: u32) -> StreamPart {
    format!("owner/stream#{partition}").parse().unwrap()
}

fn message(partition: u32, timestamp: i64, padding: usize) -> Bytes {
    let stream_id = "owner/stream".into();
    let partition = partition as i32;
    let id = Some(wire::MessageId { stream_id, partition, timestamp, ..Default::default() });
    wire::StreamMessage { id, signature: vec![0; padding].into(), ..Default::default() }.encode_to_vec().into()
}

/// Of a binary WebSocket frame with a mask of zeros.
fn frame_header(bytes: usize) -> Vec<u8> {
    [&[0x82, 0xff][..], &(bytes as u64).to_be_bytes(), &[0; 4]].concat()
}

#[tokio::test]
async fn peers_hear_each_other_in_twelve_partitions_while_a_dead_one_is_listed() {
    let mut entry = Node::start(None).await;
    let dead = Node::start(Some(&entry.address)).await;
    let mut survivor = Node::start(Some(&entry.address)).await;
    for partition in 0..12 {
        tokio::join!(entry.join(partition), dead.join(partition), survivor.join(partition));
        survivor.wait_for_neighbors(partition, 2).await;
    }
    drop(dead);

    let mut newcomer = Node::start(Some(&entry.address)).await;
    for partition in 0..12 {
        newcomer.join(partition).await;
        let sent = message(partition, 1, 0);
        newcomer.overlay.publish(&part(partition), sent.clone()).unwrap();
        assert_eq!(entry.next().await, (part(partition), sent.clone()));
        assert_eq!(survivor.next().await, (part(partition), sent));
    }
    assert!(newcomer.inbox.try_recv().is_none());
    let status = newcomer.overlay.status();
    assert_eq!((status.connections, status.partitions, status.announced), (2, 12, 12));
}

#[tokio::test]
async fn wss_is_dialled_only_with_a_trusted_certificate() {
    let certified = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    let key = PrivatePkcs8KeyDer::from(certified.signing_key.serialize_der());
    let tls = ServerConfig::builder_with_provider(provider()).with_safe_default_protocol_versions().unwrap();
    let tls = tls.with_no_client_auth().with_single_cert(vec![certified.cert.der().clone()], key.into()).unwrap();
    let acceptor = TlsAcceptor::from(Arc::new(tls));

    let (listener, address) = bind(true).await;
    let (overlay, inbox) = Overlay::start(config(&address, &address, RootCertStore::empty()));
    let (refusals, mut refused) = mpsc::unbounded_channel();
    let handle = overlay.clone();
    let server = tokio::spawn(async move {
        loop {
            let Ok(stream) = acceptor.accept(listener.accept().await.unwrap().0).await else {
                refusals.send(()).unwrap();
                continue;
            };
            let upgraded = tokio_tungstenite::accept_async(stream).await.unwrap().into_inner();
            let overlay = handle.clone();
            tokio::spawn(async move { overlay.accept(upgraded, None).await });
        }
    });
    let mut secure = Node { overlay, inbox, address, server };
    secure.join(0).await;

    let untrusting_node = Node::start(Some(&secure.address)).await;
    timeout(TIMEOUT, refused.recv()).await.unwrap();
    assert_eq!(untrusting_node.overlay.status().connections, 0);
    drop(untrusting_node);

    let mut roots = RootCertStore::empty();
    roots.add(certified.cert.der().clone()).unwrap();
    let publisher = Node::start_with_roots(roots, Some(&secure.address)).await;
    publisher.join(0).await;
    let sent = message(0, 1, FRAME_BYTES_MAX - 1000);
    publisher.overlay.publish(&part(0), sent.clone()).unwrap();
    assert_eq!(secure.next().await.1, sent);
}

#[tokio::test]
async fn an_unread_inbox_stops_the_publisher_and_loses_nothing() {
    let mut reader = Node::start(None).await;
    let publisher = Node::start(Some(&reader.address)).await;
    reader.join(0).await;
    publisher.join(0).await;
    publisher.wait_for_neighbors(0, 1).await;

    let numbered = |number| message(0, number, 1_000_000);
    let mut sent = 0;
    let mut refusals_in_a_row = 0;
    while refusals_in_a_row < 50 {
        match publisher.overlay.publish(&part(0), numbered(sent)) {
            Ok(()) => {
                sent += 1;
                refusals_in_a_row = 0;
            }
            Err(PublishError::Congested) => refusals_in_a_row += 1,
            Err(error) => panic!("{error}"),
        }
        assert!(sent < 200, "nothing holds the publisher back");
        sleep(Duration::from_millis(5)).await;
    }
    assert!(sent > 32, "the inbox never filled");
    for number in 0..sent {
        assert!(reader.next().await.1 == numbered(number), "message {number}");
    }
}

#[tokio::test]
async fn a_crowd_of_unfinished_frames_does_not_cut_off_a_neighbour_in_the_middle_of_its_first_large_message() {
    let (listener, address) = bind(false).await;
    let (overlay, inbox) = Overlay::start(config(&address, &address, RootCertStore::empty()));
    let halfway = Arc::new(Barrier::new(2));
    let (handle, relay_halfway) = (overlay.clone(), halfway.clone());
    // A slow link, which stalls once.
    let server = tokio::spawn(async move {
        let upgraded = tokio_tungstenite::accept_async(listener.accept().await.unwrap().0).await.unwrap();
        let (mut from_publisher, mut to_publisher) = upgraded.into_inner().into_split();
        let (ours, theirs) = tokio::io::duplex(1024);
        let (mut from_node, mut to_node) = tokio::io::split(ours);
        let stalling = async {
            copy(&mut (&mut from_publisher).take(120_000), &mut to_node).await?;
            relay_halfway.wait().await;
            relay_halfway.wait().await;
            copy(&mut from_publisher, &mut to_node).await
        };
        let _ = tokio::join!(handle.accept(theirs, None), stalling, copy(&mut from_node, &mut to_publisher));
    });
    let mut reader = Node { overlay, inbox, address, server };
    reader.join(0).await;
    let publisher = Node::start(Some(&reader.address)).await;
    publisher.join(0).await;
    publisher.wait_for_neighbors(0, 1).await;
    let sent = message(0, 1, 240_000);
    publisher.overlay.publish(&part(0), sent.clone()).unwrap();
    timeout(TIMEOUT, halfway.wait()).await.unwrap();

    let unfinished = [frame_header(FRAME_BYTES_MAX), vec![0; FRAME_BYTES_MAX - 1]].concat();
    let mut crowd = Vec::new();
    for _ in 0..Memory::DEFAULT.of(Share::Frames) / FRAME_BYTES_MAX {
        let (mut socket, served) = reader.raw_socket().await;
        socket.get_mut().write_all(&unfinished).await.unwrap();
        crowd.push((socket, served));
    }
    wait_until(|| crowd.iter().filter(|(_, served)| served.is_finished()).count() >= crowd.len() / 2).await;
    assert_eq!(reader.overlay.neighbor_count(&part(0)), 1);
    halfway.wait().await;
    assert!(reader.next().await.1 == sent);
}

#[tokio::test]
async fn a_malformed_frame_is_skipped_and_an_oversized_one_closes_only_its_connection() {
    let node = Node::start(None).await;
    let bystander = Node::start(Some(&node.address)).await;
    bystander.join(0).await;
    let (mut socket, served) = node.raw_socket().await;
    let source = Some(PeerDescriptor { node_id: vec![7; 20].into(), ..Default::default() });
    let request = HandshakeRequest { source, protocol_version: "1.1".into(), ..Default::default() };
    let handshake = Envelope { body: Some(envelope::Body::HandshakeRequest(request)), ..Default::default() };
    let junk = [Message::text("text"), Message::binary(vec![]), Message::binary(vec![0xff; FRAME_BYTES_MAX])];
    for frame in junk.into_iter().chain([Message::binary(handshake.encode_to_vec())]) {
        socket.send(frame).await.unwrap();
    }
    wait_until(|| node.overlay.status().connections == 2).await;

    // The header alone: the peer must not wait for the rest.
    socket.get_mut().write_all(&frame_header(FRAME_BYTES_MAX + 1)).await.unwrap();
    let code = loop {
        if let Message::Close(close) = timeout(TIMEOUT, socket.next()).await.unwrap().unwrap().unwrap() {
            break u16::from(close.unwrap().code);
        }
    };
    assert_eq!(code, 1009);
    timeout(TIMEOUT, served).await.unwrap().unwrap();
    assert_eq!((node.overlay.status().connections, bystander.overlay.status().connections), (1, 1));
}

#[tokio::test]
async fn waiting_for_a_join_ends_when_the_partition_is_left() {
    let (_never_accepts, entry_point) = bind(false).await;
    let node = Node::start(Some(&entry_point)).await;
    let part = part(0);
    node.overlay.join(part.clone());
    let mut joined = std::pin::pin!(node.overlay.joined(&part));
    assert!(timeout(Duration::from_millis(100), &mut joined).await.is_err());
    node.overlay.leave(&part);
    timeout(TIMEOUT, joined).await.unwrap();
    assert_eq!(node.overlay.publish(&part, message(0, 1, 0)), Err(PublishError::NotJoined));
}

#[tokio::test]
async fn shutdown_sends_what_is_queued_keeps_what_was_received_and_ends_every_task() {
    let mut entry = Node::start(None).await;
    let leaver = Node::start(Some(&entry.address)).await;
    entry.join(0).await;
    leaver.join(0).await;
    leaver.wait_for_neighbors(0, 1).await;
    let (_never_read, served) = entry.raw_socket().await;

    leaver.overlay.publish(&part(0), message(0, 1, 0)).unwrap();
    leaver.overlay.shutdown().await;
    entry.wait_for_neighbors(0, 0).await;
    timeout(TIMEOUT, entry.overlay.shutdown()).await.unwrap();
    assert_eq!(entry.next().await.1, message(0, 1, 0));
    assert!(entry.inbox.recv().await.is_none());
    timeout(TIMEOUT, served).await.unwrap().unwrap();
    wait_until(|| tokio::runtime::Handle::current().metrics().num_alive_tasks() == 0).await;
}
