//! What we ask the chain. No ethers type leaves this module.

mod abi;
mod contracts;
pub mod providers;
pub mod register;
mod rpc;

use async_trait::async_trait;
use bytes::Bytes;
use pombal_proto::{Address, StreamId, signature::ContractCheck};

pub use self::{
    contracts::Contracts,
    rpc::{Failure as RpcFailure, Sighting},
};
use crate::policy::model::Gate;

/// No RPC gave an answer. Never a "no": a revert is an answer, and a rate limit is not.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct Unreachable(pub String);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Head {
    pub number: u64,
    pub hash: [u8; 32],
    /// Seconds since the epoch.
    pub timestamp: u64,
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

/// The state of the chain that a question is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum At {
    Latest,
    Block(u64),
}

#[derive(Clone, Debug)]
pub enum Question {
    /// PUBLISH, the user's own or the public's.
    Publish {
        stream: StreamId,
        user: Bytes,
    },
    /// The user's own SUBSCRIBE.
    Subscribe {
        stream: StreamId,
        user: Address,
    },
    Delete {
        stream: StreamId,
        user: Address,
    },
    Signature {
        check: ContractCheck,
        signature: Bytes,
    },
    /// The gate's whole rule: owner, ban, moderator and membership.
    Access {
        gate: Address,
        user: Address,
    },
    Moderator {
        gate: Address,
        user: Address,
    },
    Banned {
        gate: Address,
        user: Address,
    },
}

/// The second at which a yes runs out. Zero is a no.
pub type Until = u64;

pub fn forever_if(yes: bool) -> Until {
    if yes { Until::MAX } else { 0 }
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

    /// `None` if the stream does not exist.
    async fn metadata(&self, stream: &StreamId, block: u64) -> Result<Option<String>, Unreachable>;

    /// When the block was made, in seconds since the epoch.
    async fn block_time(&self, block: u64) -> Result<u64, Unreachable>;

    /// A revert, an address without code and running out of gas are each a no.
    async fn ask(&self, question: &Question, at: At) -> Result<Until, Unreachable>;

    /// `None` if the contract does not answer as a gate does.
    async fn gate(&self, gate: Address) -> Result<Option<Gate>, Unreachable>;
}

/// Where a provider acknowledges the partitions that it has begun to store.
pub fn assignments_stream(provider: Address) -> StreamId {
    format!("{provider}{ASSIGNMENTS_PATH}").parse().expect("an address and a short path make a valid id")
}

const ASSIGNMENTS_PATH: &str = "/assignments";
