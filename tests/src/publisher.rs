//! Publishing as Pombo's apps do, from a native peer, which costs far less than an SDK client.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::{SystemTime, UNIX_EPOCH},
};

use anyhow::ensure;
use bytes::Bytes;
use pombal_overlay::{Config, Endpoint, EntryPoint, NodeId, Overlay};
use pombal_proto::{
    Address, SigningKey, StreamId, StreamPart, personal_hash,
    wire::{Content, ContentType, MessageId, SignatureScheme, StreamMessage, stream_message::Body},
};
use prost::Message;
use rand::distr::{Alphanumeric, SampleString};
use serde_json::Value;
use tokio::net::TcpListener;

use crate::{Testbed, eventually, free_port};

pub const DAY: u64 = 86_400_000;

/// Milliseconds since the epoch.
pub fn now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).expect("the clock is set").as_millis() as u64
}

/// Sends any bytes, with none of the SDK's checks.
pub struct Publisher {
    overlay: Overlay,
    port: u16,
}

/// A message in Pombo's envelope: sequence number 0, a chain of its own, and no encryption by the SDK.
#[derive(Clone, Debug)]
pub struct Note {
    pub stream: String,
    pub partition: u32,
    pub timestamp: u64,
    pub content: Bytes,
    pub binary: bool,
    /// The contract that publishes it, by ERC-1271, on the signer's behalf.
    pub gate: Option<Address>,
}

impl Publisher {
    pub async fn start(testbed: &Testbed) -> Publisher {
        Publisher::start_with(testbed, vec![testbed.entry_point()]).await
    }

    /// In a network of its own, apart from the stock peers.
    pub async fn start_as_entry_point(testbed: &Testbed) -> Publisher {
        Publisher::start_with(testbed, Vec::new()).await
    }

    /// In the network of a peer that is its own entry point.
    pub async fn start_beside(testbed: &Testbed, entry_point: &Publisher) -> Publisher {
        let endpoint = entry_point.overlay.endpoint().expect("it has a server").clone();
        Publisher::start_with(testbed, vec![EntryPoint { node_id: entry_point.overlay.node_id(), endpoint }]).await
    }

    async fn start_with(testbed: &Testbed, entry_points: Vec<EntryPoint>) -> Publisher {
        let port = free_port();
        let listener = TcpListener::bind(("127.0.0.1", port)).await.expect("cannot listen");
        let (overlay, mut inbox) = Overlay::start(Config {
            node_id: NodeId::random(),
            endpoint: Some(Endpoint { host: "127.0.0.1".to_owned(), port, tls: false }),
            serve_as_entry_point: entry_points.is_empty(),
            sockets_max: usize::MAX,
            entry_points,
            memory: Default::default(),
            tls: Arc::new(testbed.ca.client_config()),
        });
        let server = overlay.clone();
        tokio::spawn(async move { server.listen(listener).await });
        tokio::spawn(async move { while inbox.recv().await.is_some() {} });
        Publisher { overlay, port }
    }

    /// Its node id and URL.
    pub fn address(&self) -> (NodeId, String) {
        (self.overlay.node_id(), format!("ws://127.0.0.1:{}", self.port))
    }

    /// Joins the partition, and waits until it has at least this many neighbours there.
    pub async fn join(&self, stream: &str, partition: u32, neighbours: usize) {
        let part = part(stream, partition);
        self.overlay.join(part.clone());
        eventually(&format!("the publisher has {neighbours} neighbours in {part}"), async || {
            let count = self.overlay.neighbor_count(&part);
            ensure!(count >= neighbours, "it has {count}");
            Ok(())
        })
        .await;
    }

    pub fn neighbours(&self, stream: &str, partition: u32) -> usize {
        self.overlay.neighbor_count(&part(stream, partition))
    }

    /// Publishes once, as soon as there is a neighbour. Nothing acknowledges it.
    pub async fn send(&self, stream: &str, partition: u32, message: Bytes) {
        self.join(stream, partition, 1).await;
        self.overlay.publish(&part(stream, partition), message).expect("cannot publish");
        tokio::task::yield_now().await;
    }

    /// Publishes in a joined partition whether or not anyone listens. Returns whether there was room for the message.
    pub fn send_now(&self, stream: &str, partition: u32, message: Bytes) -> bool {
        self.overlay.publish(&part(stream, partition), message).is_ok()
    }

    /// Signs and sends, and returns the encoded message.
    pub async fn publish(&self, note: &Note, key: &SigningKey) -> Bytes {
        let message = note.sign(key);
        self.send(&note.stream, note.partition, message.clone()).await;
        message
    }

    pub async fn stop(&self) {
        self.overlay.shutdown().await;
    }
}

fn part(stream: &str, partition: u32) -> StreamPart {
    stream.parse::<StreamId>().expect("the registry makes valid ids").part(partition)
}

impl Note {
    /// Dated now, and later than every note before it.
    pub fn json(stream: &str, partition: u32, content: Value) -> Note {
        Note { binary: false, ..Note::binary(stream, partition, content.to_string().into()) }
    }

    /// Dated now, and later than every note before it.
    pub fn binary(stream: &str, partition: u32, content: Bytes) -> Note {
        Note {
            stream: stream.to_owned(),
            partition,
            timestamp: Note::next_timestamp(),
            content,
            binary: true,
            gate: None,
        }
    }

    /// Now, and later than any that it gave before.
    pub fn next_timestamp() -> u64 {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        NEXT.fetch_max(now(), Ordering::SeqCst);
        NEXT.fetch_add(1, Ordering::SeqCst)
    }

    /// Its place, as a purge or `stored` names it.
    pub fn target(&self) -> (u64, u32) {
        (self.timestamp, 0)
    }

    /// The encoded message. Each call makes another, since the chain id is random.
    pub fn sign(&self, key: &SigningKey) -> Bytes {
        let Note { stream, partition, timestamp, content, binary, gate } = self;
        let publisher = gate.unwrap_or(key.address());
        let chain_id = Alphanumeric.sample_string(&mut rand::rng(), 20);
        let head = format!("{stream}{partition}{timestamp}0{publisher}{chain_id}");
        let signature = key.sign_hash(&personal_hash(&[head.as_bytes(), content]));
        let scheme = if gate.is_some() { SignatureScheme::Erc1271 } else { SignatureScheme::Evm };
        let content_type = if *binary { ContentType::Binary } else { ContentType::Json };
        let content = Content { data: content.clone(), content_type: content_type as i32, ..Default::default() };
        let message = StreamMessage {
            id: Some(MessageId {
                stream_id: stream.clone(),
                partition: partition.cast_signed(),
                timestamp: timestamp.cast_signed(),
                sequence: 0,
                publisher: Bytes::copy_from_slice(&publisher.0),
                chain_id,
            }),
            previous: None,
            signature: Bytes::copy_from_slice(&signature),
            scheme: scheme as i32,
            body: Some(Body::Content(content)),
        };
        message.encode_to_vec().into()
    }
}
