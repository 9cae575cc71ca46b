//! A chain that holds one open channel, assigned to us in its only block.

use async_trait::async_trait;
use bytes::Bytes;
use pombal_proto::{SigningKey, StreamId, keccak256, signature::ContractCheck};

use crate::chain::{Event, Head, Registry, StreamState, Subject, Unreachable};

const HEAD: Head = Head { number: 1, hash: [0; 32] };

/// The suffixes and partition counts of the stored streams of a Pombo channel.
const STREAMS: [(&str, u32); 3] = [(CONVERSATION, 12), (ADMIN, 3), ("-5", 3)];
pub const CONVERSATION: &str = "-1";
const ADMIN: &str = "-3";

/// A key that anyone can work out, and so good for nothing but samples.
pub fn sample_key(name: &str) -> SigningKey {
    SigningKey::from_bytes(keccak256(format!("pombal dev {name}").as_bytes())).expect("a hash is a valid key")
}

pub fn sample_stream(suffix: &str) -> StreamId {
    format!("{}/sample{suffix}", sample_key("owner").address()).parse().expect("a short id is valid")
}

pub struct BuiltInRegistry;

#[async_trait]
impl Registry for BuiltInRegistry {
    fn first_block(&self) -> u64 {
        HEAD.number
    }

    async fn head(&self) -> Result<Head, Unreachable> {
        Ok(HEAD)
    }

    async fn events(&self, from: u64, to: u64) -> Result<Vec<Event>, Unreachable> {
        self.assignments(from, to).await
    }

    async fn assignments(&self, from: u64, to: u64) -> Result<Vec<Event>, Unreachable> {
        let event = |(suffix, _)| Event {
            block: HEAD.number,
            block_hash: HEAD.hash,
            subject: Subject::Assignment(sample_stream(suffix)),
        };
        Ok(STREAMS.into_iter().map(event).filter(|event| (from..=to).contains(&event.block)).collect())
    }

    async fn stream(&self, stream: &StreamId, _: u64) -> Result<Option<StreamState>, Unreachable> {
        Ok(STREAMS.into_iter().find(|(suffix, _)| sample_stream(suffix) == *stream).map(|(suffix, partitions)| {
            StreamState {
                metadata: serde_json::json!({ "partitions": partitions }).to_string(),
                assigned: true,
                public_publish_until: if suffix == ADMIN { 0 } else { u64::MAX },
                public_subscribe_until: u64::MAX,
            }
        }))
    }

    async fn publish_until(&self, _: &StreamId, user: &Bytes) -> Result<u64, Unreachable> {
        Ok(if *user == sample_key("owner").address().0[..] { u64::MAX } else { 0 })
    }

    /// There are no contracts here.
    async fn accepts_signature(&self, _: &ContractCheck, _: &Bytes) -> Result<bool, Unreachable> {
        Ok(false)
    }
}
