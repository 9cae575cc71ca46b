//! What a provider asks the chain, and the answers that it gets.

use std::time::Instant;

use async_trait::async_trait;
use bytes::Bytes;
use pombal_proto::{Address, StreamId, archive::BlockRange, signature::ContractCheck};

const ASSIGNMENTS_PATH: &str = "/assignments";

/// No RPC gave an answer. It is never a no: a revert is an answer.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct Unreachable(pub String);

/// Whose turn comes first when calls have to wait. The head always goes first. The others share what is left, the
/// earlier ones more of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Priority {
    /// Following the newest blocks.
    Head,
    /// For a key that the chain has accepted before, or a stream that we store.
    Known,
    /// For any other key.
    Unknown,
    /// For a stream that only a client has named. These calls also have a slow pace of their own.
    Lookup,
    /// Work that nobody is waiting for.
    Background,
}

/// Where a call queues. Within one priority owners take turns, and so do each owner's streams.
#[derive(Clone, Debug)]
pub struct QueueKey {
    pub priority: Priority,
    pub stream: Option<StreamId>,
    /// A stream's requests and its messages take turns too.
    pub is_for_request: bool,
}

impl Priority {
    pub fn about(self, stream: &StreamId) -> QueueKey {
        QueueKey { priority: self, stream: Some(stream.clone()), is_for_request: false }
    }
}

impl From<Priority> for QueueKey {
    fn from(priority: Priority) -> QueueKey {
        QueueKey { priority, stream: None, is_for_request: false }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Head {
    pub number: u64,
    /// Seconds since the epoch.
    pub timestamp: u64,
}

/// The time by the chain's newest blocks.
#[derive(Clone, Copy, Debug)]
pub struct ChainTime {
    /// Since the epoch. It may be a few seconds behind.
    pub millis: u64,
    /// When it was that time.
    pub at: Instant,
}

/// A sign that something should be read again.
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
    /// A stream, anyone's, was created or deleted, which voids all its permissions.
    Existence(StreamId),
    Metadata(StreamId),
    /// One user's permissions changed. The public is twenty zero bytes.
    Permission {
        stream: StreamId,
        user: Bytes,
    },
    /// This provider went from unregistered to registered, which switches on all assignments that it has ever had.
    Registered {
        transaction: [u8; 32],
    },
    Unregistered,
}

#[derive(Clone, Copy, Debug)]
pub enum LogQuery {
    /// Every event in a range that ends at the head.
    Newest(BlockRange),
    /// Every event from this block on, without asking where the head is. It fails at once if the RPC might refuse that.
    Since(u64),
    /// Every event in a range that has been read before. Successive rounds start at different RPC URLs.
    Again { range: BlockRange, round: usize },
    /// This provider's assignments and registrations. An RPC is believed only if it shows that it has the range's logs.
    Assignments(BlockRange),
    /// The events of all streams, with the same care.
    Streams(BlockRange),
}

/// RPCs cap ranges, so a query is answered for the newest part of its range, and the caller asks again for the rest.
#[derive(Debug)]
pub struct EventPage {
    /// The oldest block that was read.
    pub first: u64,
    pub events: Vec<Event>,
}

/// The streams that the subgraph has as this provider's. Each is only a candidate.
pub struct Listing {
    pub streams: Vec<StreamId>,
    /// It knows nothing of later blocks.
    pub block: u64,
    /// If not, its empty list says nothing: it forgets a provider that unregisters, while the contract keeps its streams.
    pub knows_provider: bool,
}

/// A stream as it was in one block.
#[derive(Clone, Debug)]
pub struct StreamReading {
    pub block: u64,
    /// `None` if it did not exist.
    pub state: Option<StreamState>,
}

#[derive(Clone, Debug)]
pub struct StreamState {
    /// `None` if it is too long for an RPC to read.
    pub metadata: Option<String>,
    pub assigned: bool,
    /// Seconds since the epoch.
    pub public_publish_until: u64,
    pub public_subscribe_until: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ProviderUrls {
    pub provider: Address,
    /// As the provider wrote them.
    pub urls: Vec<String>,
}

/// What a gate fixes when it is created.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Gate {
    pub owner: Address,
    pub read_only: bool,
    /// Its members all sign with one shared key, so a signer is nobody in particular. Otherwise it is Visible.
    pub sealed: bool,
}

/// The state of the chain that a question is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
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

/// The Streamr registries, as one provider sees them. A call waits for its turn for as long as that takes.
#[async_trait]
pub trait Registry: Send + Sync {
    /// No assignment is older than this block.
    fn first_block(&self) -> u64;

    /// While there is one, every call fails at once. The RPCs are tried each second until it is over.
    fn outage(&self) -> Option<Unreachable>;

    async fn head(&self) -> Result<Head, Unreachable>;

    /// `None` unless the chain makes blocks steadily, and the RPCs agree on their time.
    async fn time(&self) -> Option<ChainTime>;

    async fn events(&self, query: LogQuery) -> Result<EventPage, Unreachable>;

    /// `None` without a subgraph.
    async fn listing(&self) -> Option<Result<Listing, Unreachable>>;

    async fn is_registered(&self) -> Result<bool, Unreachable>;

    /// Whether the provider cannot have been registered before this [`Subject::Registered`] event.
    async fn is_first_registration(&self, block: u64, transaction: [u8; 32]) -> Result<bool, Unreachable>;

    async fn is_assigned(&self, stream: &StreamId, priority: Priority) -> Result<bool, Unreachable>;

    /// Every provider but this one that the stream is assigned to.
    async fn other_providers(&self, stream: &StreamId, priority: Priority) -> Result<Vec<ProviderUrls>, Unreachable>;

    /// At the newest block that the RPC has. Behind a balancer that may be older than one seen before.
    async fn stream(&self, stream: &StreamId, priority: Priority) -> Result<StreamReading, Unreachable>;

    /// When the block was made, in seconds since the epoch.
    async fn block_time(&self, block: u64) -> Result<u64, Unreachable>;

    /// Whether any RPC still answers questions about this block.
    async fn has_state(&self, block: u64) -> Result<bool, Unreachable>;

    /// A revert, an address without code and running out of gas are each a no.
    async fn ask(&self, question: &Question, at: At, queue_key: &QueueKey) -> Result<Until, Unreachable>;

    /// `None` if the contract does not answer as a gate does.
    async fn gate(&self, gate: Address, queue_key: &QueueKey) -> Result<Option<Gate>, Unreachable>;
}

/// Where a provider acknowledges the partitions that it has begun to store.
pub fn assignments_stream(provider: Address) -> StreamId {
    format!("{provider}{ASSIGNMENTS_PATH}").parse().expect("an address and a short path make a valid id")
}
