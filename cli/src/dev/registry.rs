//! A chain that holds an open channel, a gated one and an inbox, all assigned to us in its only block.

use std::sync::LazyLock;

use async_trait::async_trait;
use pombal_chain::{
    At, ChainTime, Event, EventPage, Gate, Head, Listing, LogQuery, Priority, ProviderUrls, Question, QueueKey,
    Registry, StreamReading, StreamState, Subject, Unreachable, Until, forever_if,
};
use pombal_node::{
    clock,
    policy::model::{Base, Role},
};
use pombal_proto::{Address, SigningKey, StreamId, keccak256};
use serde_json::json;

const BLOCK: u64 = 1;
pub const GATE: Address = Address([0x9a; 20]);
/// Owns all three.
pub const OWNER: &str = "owner";
/// The one member of the gated channel.
pub const MEMBER: &str = "member";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sample {
    Open,
    Gated,
    Inbox,
}

impl Sample {
    pub const ALL: [Sample; 3] = [Sample::Open, Sample::Gated, Sample::Inbox];

    fn base(self) -> Base {
        let owner = sample_key(OWNER).address();
        match self {
            Sample::Open => Base::Channel { owner, name: "sample".into() },
            Sample::Gated => Base::Channel { owner, name: "gated".into() },
            Sample::Inbox => Base::Inbox { owner },
        }
    }

    pub fn stream(self, role: Role) -> StreamId {
        self.base().stream(role).expect("a short id is valid")
    }

    /// `None` for a stream that Pombo's apps would not have stored.
    fn state(self, role: Role) -> Option<StreamState> {
        let is_stored = role != Role::Ephemeral && (role != Role::Keys || self == Sample::Gated);
        let partitions = self.base().partitions(role).filter(|_| is_stored)?;
        let description = match (self, role) {
            (Sample::Gated, Role::Conversation) => json!({ "g": GATE.to_string() }),
            (_, Role::Conversation) => json!({}),
            _ => json!({ "ln": self.stream(Role::Conversation).as_str() }),
        };
        Some(StreamState {
            metadata: Some(json!({ "partitions": partitions, "description": description.to_string() }).to_string()),
            assigned: true,
            public_publish_until: forever_if(self != Sample::Gated && role != Role::Admin),
            public_subscribe_until: forever_if(self == Sample::Open),
        })
    }
}

/// A key that anyone can work out, and so good for nothing but samples.
pub fn sample_key(name: &str) -> SigningKey {
    SigningKey::from_bytes(keccak256(format!("pombal dev {name}").as_bytes())).expect("a hash is a valid key")
}

static STREAMS: LazyLock<Vec<(StreamId, StreamState)>> = LazyLock::new(|| {
    let streams =
        |sample: Sample| Role::ALL.into_iter().filter_map(move |role| Some((sample.stream(role), sample.state(role)?)));
    Sample::ALL.into_iter().flat_map(streams).collect()
});

pub struct BuiltInRegistry;

#[async_trait]
impl Registry for BuiltInRegistry {
    fn first_block(&self) -> u64 {
        BLOCK
    }

    fn outage(&self) -> Option<Unreachable> {
        None
    }

    async fn head(&self) -> Result<Head, Unreachable> {
        Ok(Head { number: BLOCK, timestamp: clock::now_seconds() })
    }

    async fn time(&self) -> Option<ChainTime> {
        None
    }

    async fn events(&self, _: LogQuery) -> Result<EventPage, Unreachable> {
        let event = |(id, _): &(StreamId, _)| Event {
            block: BLOCK,
            block_hash: [0; 32],
            subject: Subject::Assignment(id.clone()),
        };
        Ok(EventPage { first: 0, events: STREAMS.iter().map(event).collect() })
    }

    async fn listing(&self) -> Option<Result<Listing, Unreachable>> {
        None
    }

    async fn is_registered(&self) -> Result<bool, Unreachable> {
        Ok(true)
    }

    async fn is_first_registration(&self, _: u64, _: [u8; 32]) -> Result<bool, Unreachable> {
        Ok(true)
    }

    async fn is_assigned(&self, stream: &StreamId, _: Priority) -> Result<bool, Unreachable> {
        Ok(STREAMS.iter().any(|(id, _)| id == stream))
    }

    async fn other_providers(&self, _: &StreamId, _: Priority) -> Result<Vec<ProviderUrls>, Unreachable> {
        Ok(Vec::new())
    }

    async fn stream(&self, stream: &StreamId, _: Priority) -> Result<StreamReading, Unreachable> {
        let state = STREAMS.iter().find(|(id, _)| id == stream).map(|(_, state)| state.clone());
        Ok(StreamReading { block: BLOCK, state })
    }

    async fn block_time(&self, _: u64) -> Result<u64, Unreachable> {
        Ok(0)
    }

    async fn has_state(&self, _: u64) -> Result<bool, Unreachable> {
        Ok(true)
    }

    async fn ask(&self, question: &Question, _: At, _: &QueueKey) -> Result<Until, Unreachable> {
        let owner = sample_key(OWNER).address();
        let is_in_gate =
            |gate: &Address, user: &Address| *gate == GATE && [owner, sample_key(MEMBER).address()].contains(user);
        Ok(forever_if(match question {
            Question::Publish { stream, user } => {
                let gate_publishes =
                    [Role::Conversation, Role::Keys, Role::Interactions].map(|role| Sample::Gated.stream(role));
                *user == owner.0[..] || (*user == GATE.0[..] && gate_publishes.contains(stream))
            }
            Question::Subscribe { user, .. } | Question::Delete { user, .. } => *user == owner,
            Question::Signature { check, .. } => check.canonical && is_in_gate(&check.contract, &check.signer),
            Question::Access { gate, user } => is_in_gate(gate, user),
            Question::Moderator { .. } | Question::Banned { .. } => false,
        }))
    }

    async fn gate(&self, gate: Address, _: &QueueKey) -> Result<Option<Gate>, Unreachable> {
        Ok((gate == GATE).then(|| Gate { owner: sample_key(OWNER).address(), read_only: false, sealed: false }))
    }
}
