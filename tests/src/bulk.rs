//! Histories too large for the SDK to publish in good time, or for a test to hold in memory.

use anyhow::ensure;
use bytes::{Buf, Bytes, BytesMut};
use http::StatusCode;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use pombal_proto::keccak256;
use rand::RngCore;
use serde::de::IgnoredAny;

use crate::{
    Client, Member, Protocol, Provider, Server, TIMEOUT, Testbed, data_path, eventually,
    publisher::{Note, Publisher, now},
};

/// As large as Pombo's file chunks.
const CONTENT_BYTES: usize = 240 << 10;

/// Messages sent before waiting for them to be readable. The network drops what a neighbour has no room for.
const WINDOW: usize = 32;

/// Partition 0 of a public stream, filled with binary messages.
pub struct Bulk {
    pub stream: String,
    pub owner: Client,
    /// The hash of each encoded message, in order.
    pub hashes: Vec<[u8; 32]>,
    first_timestamp: u64,
}

/// A `raw` response that began with 200.
pub struct Download {
    body: Incoming,
    buffer: BytesMut,
}

/// Content that no compression shrinks or disguises on disk.
pub fn random_bytes(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    rand::rng().fill_bytes(&mut bytes);
    bytes
}

impl Bulk {
    /// Publishes at least `bytes` of content from a native peer, and returns once all of it is readable.
    pub async fn publish(testbed: &Testbed, provider: &Provider, bytes: usize) -> Bulk {
        Bulk::publish_from(testbed, provider, bytes, now()).await
    }

    /// The same, with the first message dated `first_timestamp`.
    pub async fn publish_from(testbed: &Testbed, provider: &Provider, bytes: usize, first_timestamp: u64) -> Bulk {
        Bulk::publish_paced(testbed, provider, bytes, first_timestamp, async || ()).await
    }

    /// The same, and it waits for `pace` after every few messages.
    pub async fn publish_paced(
        testbed: &Testbed,
        provider: &Provider,
        bytes: usize,
        first_timestamp: u64,
        pace: impl AsyncFn(),
    ) -> Bulk {
        let (account, owner) = testbed.sdk.user(Server::Own).await;
        let stream = owner.create_public_stream("/files").await;
        owner.assign(&stream, provider.address()).await;
        let (key, publisher) = (account.signing_key(), Publisher::start(testbed).await);

        let content = Bytes::from(random_bytes(CONTENT_BYTES));
        let mut bulk = Bulk { stream, owner, hashes: Vec::new(), first_timestamp };
        let count = bytes.div_ceil(CONTENT_BYTES);
        let member = provider.running().next().expect("no member runs");
        while bulk.hashes.len() < count {
            let (start, window) = (bulk.next_timestamp(), WINDOW.min(count - bulk.hashes.len()));
            for _ in 0..window {
                let note = Note { timestamp: bulk.next_timestamp(), ..Note::binary(&bulk.stream, 0, content.clone()) };
                bulk.hashes.push(keccak256(&publisher.publish(&note, &key).await));
            }
            let path = data_path(&bulk.stream, 0, &format!("from?fromTimestamp={start}&format=metadata"));
            eventually(&format!("the first {} messages are readable", bulk.hashes.len()), async || {
                let rows: Vec<IgnoredAny> = member.get(Protocol::Http1, &path).await?.json()?;
                ensure!(rows.len() == window, "{} of the last {window} are", rows.len());
                Ok(())
            })
            .await;
            pace().await;
        }
        publisher.stop().await;
        bulk
    }

    fn next_timestamp(&self) -> u64 {
        self.first_timestamp + self.hashes.len() as u64
    }

    /// Asks for all of it in one `range`.
    pub async fn download(&self, member: &Member, protocol: Protocol) -> Download {
        self.download_from(0, member, protocol).await
    }

    /// The same, without the messages before `index`.
    pub async fn download_from(&self, index: usize, member: &Member, protocol: Protocol) -> Download {
        let (from, to) = (self.first_timestamp + index as u64, self.next_timestamp());
        let path = data_path(&self.stream, 0, &format!("range?fromTimestamp={from}&toTimestamp={to}&format=raw"));
        let response = member.open(protocol, &path).await.expect("the request got no response");
        assert_eq!(response.status(), StatusCode::OK, "over {protocol:?}");
        Download { body: response.into_body(), buffer: BytesMut::new() }
    }
}

impl Download {
    /// `None` at a clean end, and an error if the transfer broke. Panics if it stalls, or ends cleanly inside a frame.
    pub async fn next_message(&mut self) -> hyper::Result<Option<Bytes>> {
        loop {
            let length = self.buffer.first_chunk().map(|header| u32::from_be_bytes(*header) as usize);
            if let Some(length) = length.filter(|length| self.buffer.len() >= 4 + length) {
                self.buffer.advance(4);
                return Ok(Some(self.buffer.split_to(length).freeze()));
            }
            match tokio::time::timeout(TIMEOUT, self.body.frame()).await.expect("the transfer stalled") {
                Some(frame) => self.buffer.extend_from_slice(&frame?.into_data().unwrap_or_default()),
                None => {
                    assert!(self.buffer.is_empty(), "the body ended cleanly inside a frame");
                    return Ok(None);
                }
            }
        }
    }
}
