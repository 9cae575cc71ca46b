//! Pombo's streams, as types.
//!
//! A channel is up to five streams that share a base id and differ in their last two characters. An inbox is the first
//! two under a fixed base. The rules go by the suffix alone, for any id, and partition counts always come from the
//! chain: the counts here are those that today's clients create.

use pombal_chain::Public;
use pombal_proto::{Address, InvalidStream, StreamId};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::json::{self, Object};

pub const DEFAULT_DAYS: u32 = 180;
const DAYS_MAX: u32 = 365;

pub fn check_days(days: u32) -> anyhow::Result<()> {
    anyhow::ensure!((1..=DAYS_MAX).contains(&days), "history is kept for 1 to {DAYS_MAX} days, and not {days}");
    Ok(())
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Messages, edits, moderators' deltas, and nine partitions of file chunks. In an inbox: direct messages, sync
    /// snapshots, sync blobs, notifications, and the nine for files.
    Conversation,
    /// Presence and typing. Clients never assign it.
    Ephemeral,
    /// The moderation snapshot, the image and the password challenge.
    Admin,
    /// A gated channel's key announcements, key requests and roster.
    Keys,
    /// Reactions.
    Interactions,
}

impl Role {
    pub const ALL: [Role; 5] = [Role::Conversation, Role::Ephemeral, Role::Admin, Role::Keys, Role::Interactions];

    pub fn of(stream: &str) -> Option<Role> {
        Role::ALL.into_iter().find(|role| stream.ends_with(role.suffix()))
    }

    /// The stream with this role in the channel or the inbox that `other` belongs to.
    pub fn beside(self, other: &StreamId) -> StreamId {
        let beside = format!("{}{}", Role::base_of(other.as_str()), self.suffix());
        Role::of(other.as_str()).and_then(|_| beside.parse().ok()).unwrap_or_else(|| other.clone())
    }

    /// The id without its role, which all streams of a channel share.
    pub fn base_of(stream: &str) -> &str {
        Role::of(stream).and_then(|role| stream.strip_suffix(role.suffix())).unwrap_or(stream)
    }

    pub fn suffix(self) -> &'static str {
        match self {
            Role::Conversation => "-1",
            Role::Ephemeral => "-2",
            Role::Admin => "-3",
            Role::Keys => "-4",
            Role::Interactions => "-5",
        }
    }
}

/// What the streams of a channel or an inbox have in common.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Base {
    Channel { owner: Address, name: String },
    Inbox { owner: Address },
}

impl Base {
    pub fn stream(&self, role: Role) -> Result<StreamId, InvalidStream> {
        match self {
            Base::Channel { owner, name } => format!("{owner}/{name}{}", role.suffix()).parse(),
            Base::Inbox { owner } => format!("{owner}/Pombo-DM{}", role.suffix()).parse(),
        }
    }

    /// `None` for a role that it does not have.
    pub fn partitions(&self, role: Role) -> Option<u32> {
        match (self, role) {
            (_, Role::Ephemeral) | (Base::Channel { .. }, Role::Admin | Role::Interactions) => Some(3),
            (Base::Channel { .. }, Role::Conversation) => Some(12),
            (Base::Channel { .. }, Role::Keys) => Some(4),
            (Base::Inbox { .. }, Role::Conversation) => Some(13),
            (Base::Inbox { .. }, _) => None,
        }
    }
}

/// The stream on which an account gets its DMs, and syncs its devices.
pub fn inbox_of(owner: Address) -> StreamId {
    Base::Inbox { owner }.stream(Role::Conversation).expect("an address and a short path make a valid id")
}

/// A stream's metadata on the chain. Pombo's own fields are a second JSON document, held as a string in `description`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Metadata {
    pub outer: Object,
    pub description: Object,
}

impl Metadata {
    pub fn parse(text: &str) -> Metadata {
        let outer: Object = json::parse(text).unwrap_or_default();
        let description = outer.get("description").and_then(Value::as_str).and_then(json::parse).unwrap_or_default();
        Metadata { outer, description }
    }

    pub fn text(&self, name: &str) -> Option<&str> {
        self.description.get(name)?.as_str()
    }

    pub fn partitions(&self) -> u32 {
        self.outer.get("partitions").and_then(Value::as_u64).map_or(1, |count| count.try_into().unwrap_or(0))
    }

    pub fn storage_days(&self) -> Option<f64> {
        self.outer.get("storageDays")?.as_f64()
    }

    /// Whether a contract decides who may take part.
    pub fn is_gated(&self) -> bool {
        self.text("t") == Some("gated") || self.text("g").is_some()
    }

    /// Every other field stays.
    pub fn set_description(&mut self, fields: Value) {
        self.description.extend(json::object(Some(&fields)));
        self.outer.insert("description".into(), Value::from(self.description.clone()).to_string().into());
    }

    pub fn encode(&self) -> String {
        Value::from(self.outer.clone()).to_string()
    }
}

/// A stream as it should be on the chain.
#[derive(Clone, Debug)]
pub struct Wanted {
    pub stream: StreamId,
    pub metadata: Metadata,
    pub public: Public,
    pub is_stored: bool,
}

/// What an owner chooses when creating a channel.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Layout {
    pub name: String,
    pub is_protected: bool,
    /// Only the owner writes in the conversation.
    pub is_read_only: bool,
    /// Its name is on the chain, for anyone to find.
    pub is_listed: bool,
    pub days: u32,
}

fn wanted(base: &Base, role: Role, fields: Value, [may_publish, may_subscribe]: [bool; 2], days: u32) -> Wanted {
    let mut metadata = Metadata::default();
    let is_stored = role != Role::Ephemeral;
    metadata.outer.insert("partitions".into(), base.partitions(role).into());
    metadata.outer.extend(is_stored.then(|| ("storageDays".into(), days.into())));
    metadata.set_description(json!({ "a": "pombo", "v": "1" }));
    metadata.set_description(fields);
    let stream = base.stream(role).expect("an address and a short path make a valid id");
    Wanted { stream, metadata, public: Public { may_publish, may_subscribe }, is_stored }
}

/// `path` is the 16 hex digits that the ids have in common. The conversation comes first.
pub fn of_channel(owner: Address, path: [u8; 8], layout: &Layout, created_at: u64) -> [Wanted; 4] {
    let Layout { name, is_protected, is_read_only, is_listed, days } = layout;
    let base = Base::Channel { owner, name: hex::encode(path) };
    let kind = if *is_protected { "password" } else { "public" };
    let own = match is_listed {
        true => json!({
            "n": name, "t": kind, "e": "visible", "r": is_read_only, "ts": created_at, "d": "", "l": "en", "c": "general",
        }),
        false => json!({ "n": null, "t": kind, "e": "hidden", "r": is_read_only, "ts": created_at }),
    };
    let conversation = wanted(&base, Role::Conversation, own, [!is_read_only, true], *days);
    let link = conversation.stream.to_string();
    [
        conversation,
        wanted(&base, Role::Ephemeral, json!({ "ln": link }), [true, true], *days),
        wanted(&base, Role::Admin, json!({ "ln": link, "k": "admin" }), [false, true], *days),
        wanted(&base, Role::Interactions, json!({ "ln": link, "k": "interactions" }), [true, true], *days),
    ]
}

pub fn of_inbox(owner: Address, public_key: &[u8; 33], days: u32) -> [Wanted; 2] {
    let base = Base::Inbox { owner };
    let own = json!({ "t": "dm-inbox", "pk": json::to_hex(public_key) });
    [
        wanted(&base, Role::Conversation, own, [true, false], days),
        wanted(&base, Role::Ephemeral, json!({ "ln": inbox_of(owner).as_str() }), [true, false], days),
    ]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn roles_go_by_suffix() {
        let owner = Address([0xab; 20]);
        for base in [Base::Inbox { owner }, Base::Channel { owner, name: "c0ffee".into() }] {
            for role in Role::ALL {
                assert_eq!(Role::of(base.stream(role).unwrap().as_str()), Some(role));
            }
        }
        assert_eq!(Base::Inbox { owner }.stream(Role::Conversation).unwrap().as_str(), format!("{owner}/Pombo-DM-1"));
        assert_eq!(["a/b", "a/b-13", "a/b-3/c", "a/b-6"].map(Role::of), [None; 4]);
    }
}
