//! What we ask the chain. No ethers type leaves this module.

mod abi;
mod contracts;
pub mod register;
mod rpc;

use async_trait::async_trait;
use bytes::Bytes;
use pombal_proto::{Address, StreamId, signature::ContractCheck};

pub use self::contracts::Contracts;

/// No RPC gave an answer. Never a "no": a revert is an answer, and a rate limit is not.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct Unreachable(pub String);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Head {
    pub number: u64,
    pub hash: [u8; 32],
}

/// A sign that something should be read again. What an event itself says is never believed.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Event {
    pub block: u64,
    /// Makes an event that a reorganisation has moved a different event.
    pub block_hash: [u8; 32],
    pub subject: Subject,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Subject {
    /// A stream was assigned to this provider, or taken from it.
    Assignment(StreamId),
    /// The metadata or permissions of a stream, anyone's, changed.
    Stream(StreamId),
    /// This provider was registered or removed, which switches all of its assignments.
    Registration,
}

/// A stream that exists.
#[derive(Clone, Debug)]
pub struct StreamState {
    pub metadata: String,
    pub assigned: bool,
    /// Seconds since the epoch.
    pub public_publish_until: u64,
    pub public_subscribe_until: u64,
}

/// The Streamr registries, as one provider sees them. Block ranges include both ends.
#[async_trait]
pub trait Registry: Send + Sync {
    /// No assignment is older than this block.
    fn first_block(&self) -> u64;

    async fn head(&self) -> Result<Head, Unreachable>;

    async fn events(&self, from: u64, to: u64) -> Result<Vec<Event>, Unreachable>;

    /// Only the [`Subject::Assignment`] events, which are few enough to read for the whole life of the chain.
    async fn assignments(&self, from: u64, to: u64) -> Result<Vec<Event>, Unreachable>;

    async fn stream(&self, stream: &StreamId, block: u64) -> Result<Option<StreamState>, Unreachable>;

    /// The second at which the user's PUBLISH ends, or zero.
    async fn publish_until(&self, stream: &StreamId, user: &Bytes) -> Result<u64, Unreachable>;

    async fn accepts_signature(&self, check: &ContractCheck, signature: &Bytes) -> Result<bool, Unreachable>;
}

/// Where a provider acknowledges the partitions that it has begun to store.
pub fn assignments_stream(provider: Address) -> StreamId {
    format!("{provider}{ASSIGNMENTS_PATH}").parse().expect("an address and a short path make a valid id")
}

const ASSIGNMENTS_PATH: &str = "/assignments";
