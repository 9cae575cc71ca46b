//! The open channel, the gated one and the inbox that the registry starts with.

use pombal_client::{
    dev::{Contents, GateRecord, StreamRecord},
    format::{
        json::to_hex,
        streams::{Base, Role},
    },
};
use pombal_proto::{Address, SigningKey, StreamId, keccak256};
use serde_json::json;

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
    fn record(self, role: Role, block: u64) -> Option<StreamRecord> {
        let is_stored = role != Role::Ephemeral && (role != Role::Keys || self == Sample::Gated);
        let partitions = self.base().partitions(role).filter(|_| is_stored)?;
        let description = match (self, role) {
            (Sample::Gated, Role::Conversation) => json!({ "g": GATE.to_string() }),
            (Sample::Inbox, Role::Conversation) => {
                json!({ "t": "dm-inbox", "pk": to_hex(&sample_key(OWNER).public_key()) })
            }
            (Sample::Open, Role::Conversation) => json!({}),
            _ => json!({ "ln": self.stream(Role::Conversation).as_str() }),
        };
        Some(StreamRecord {
            changed_in: block,
            metadata: json!({ "partitions": partitions, "description": description.to_string() }).to_string(),
            is_stored: true,
            anyone_may_publish: self != Sample::Gated && role != Role::Admin,
            anyone_may_subscribe: self == Sample::Open,
            publishers: (self == Sample::Gated && role != Role::Admin).then(|| GATE.to_string()).into_iter().collect(),
        })
    }
}

/// A key that anyone can work out, and so good for nothing but samples.
pub fn sample_key(name: &str) -> SigningKey {
    SigningKey::from_bytes(keccak256(format!("pombal dev {name}").as_bytes())).expect("a hash is a valid key")
}

/// To a registry that is new.
pub fn add_to(registry: &mut Contents) {
    registry.block += 1;
    for (sample, role) in Sample::ALL.into_iter().flat_map(|sample| Role::ALL.map(|role| (sample, role))) {
        registry
            .streams
            .extend(sample.record(role, registry.block).map(|record| (sample.stream(role).to_string(), record)));
    }
    let [owner, member] = [OWNER, MEMBER].map(|name| sample_key(name).address().to_string());
    registry.gates.insert(GATE.to_string(), GateRecord { owner, members: vec![member] });
}
