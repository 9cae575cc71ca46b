//! One decrypted row, and the message that it becomes.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use pombal_proto::Address;
use serde::{Deserialize, Serialize, Serializer};

use crate::{
    format::{
        artifact::Moderation,
        json,
        payload::{CLOCK_TOLERANCE_MILLIS, Payload, Quote, is_attachment},
    },
    network::Row,
};

#[derive(Clone, Debug)]
pub struct Entry {
    pub author: Address,
    /// An image or a file is a text with no words.
    pub payload: Payload,
    /// The `type` of an image or a file.
    pub attachment: Option<String>,
    /// The row's timestamp and sequence number, by which providers order it and erase it.
    pub place: (u64, u32),
    pub stored_at: Option<u64>,
}

/// A message with its edits and reactions applied. Its text, names and id are a stranger's.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Message {
    pub id: String,
    #[serde(serialize_with = "as_text")]
    pub author: Address,
    /// What the author calls themselves. It proves nothing.
    pub name: Option<String>,
    /// As the author claims it.
    pub timestamp: u64,
    pub text: String,
    pub reply_to: Option<Quote>,
    pub edited_at: Option<u64>,
    /// The addresses behind each emoji.
    pub reactions: BTreeMap<String, BTreeSet<String>>,
    pub pinned: bool,
    /// When the provider got it, if it says.
    pub stored_at: Option<u64>,
    /// It reached the provider over five minutes after its `timestamp`.
    pub backdated: bool,
    /// The `type` of an image or a file, which this client cannot open.
    pub attachment: Option<String>,
    /// In a DM, the other account.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub peer: Option<String>,
}

pub(super) fn as_text<S: Serializer>(address: &Address, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(address)
}

/// What is not shown, and what stands out.
#[derive(Default)]
pub struct Rules {
    /// Of the snapshot that they are from.
    pub rev: u64,
    pub banned: HashSet<Address>,
    pub hidden: HashSet<String>,
    /// With the author, since a copy of the id must not pass for what the owner has pinned.
    pub pinned: HashMap<String, Option<Address>>,
}

impl From<&Moderation> for Rules {
    fn from(moderation: &Moderation) -> Rules {
        Rules {
            rev: moderation.rev(),
            banned: moderation.banned(),
            hidden: moderation.hidden(),
            pinned: moderation.pinned(),
        }
    }
}

/// The payload of a text, an edit, a deletion, a reaction or an attachment.
fn parse(text: &str) -> Option<(Payload, Option<String>)> {
    #[derive(Deserialize)]
    struct Announcement {
        #[serde(rename = "type")]
        kind: String,
        id: String,
        timestamp: u64,
    }
    if let Some(payload) = json::parse(text) {
        return Some((payload, None));
    }
    let Announcement { kind, id, timestamp } = json::parse(text).filter(|it: &Announcement| is_attachment(&it.kind))?;
    // Any text, so that it passes for a message. It is not shown.
    Some((Payload::Text { id, text: kind.clone(), sender_name: None, timestamp, reply_to: None }, Some(kind)))
}

impl Entry {
    /// `None` for what readers skip.
    pub fn read(text: &str, author: Address, row: &Row, now: u64) -> Option<Entry> {
        let (place, stored_at) = ((row.message.timestamp, row.message.sequence), row.stored_at);
        let (payload, attachment) = parse(text)?;
        let not_after = now.min(place.0).min(stored_at.unwrap_or(now));
        payload.is_acceptable(not_after).then_some(Entry { author, payload, attachment, place, stored_at })
    }

    /// One that has no row: the device's own copy of a DM that it sent.
    pub fn kept(text: &str, author: Address) -> Option<Entry> {
        let (payload, attachment) = parse(text)?;
        Some(Entry { author, place: (payload.timestamp(), 0), payload, attachment, stored_at: None })
    }

    /// The id of the message that it is, or that it changes.
    pub fn subject(&self) -> &str {
        let (Payload::Text { id, .. }
        | Payload::Edit { target_id: id, .. }
        | Payload::Delete { target_id: id, .. }
        | Payload::Reaction { message_id: id, .. }) = &self.payload;
        id
    }

    /// Anyone can copy an id under an earlier date, but not make it arrive earlier.
    pub fn arrival(&self) -> (u64, u64) {
        (self.stored_at.unwrap_or(self.place.0), self.place.0)
    }

    pub fn is_message(&self) -> bool {
        matches!(self.payload, Payload::Text { .. })
    }

    /// An edit or a deletion.
    pub fn is_override(&self) -> bool {
        matches!(self.payload, Payload::Edit { .. } | Payload::Delete { .. })
    }

    pub fn is_allowed_by(&self, rules: &Rules) -> bool {
        !rules.banned.contains(&self.author) && !rules.hidden.contains(self.subject())
    }

    /// As it was sent. `None` unless it is a message.
    pub fn to_message(&self, rules: &Rules) -> Option<Message> {
        let Entry { author, payload, attachment, stored_at, .. } = self.clone();
        let Payload::Text { id, text, sender_name, timestamp, reply_to } = payload else { return None };
        Some(Message {
            pinned: rules.pinned.get(&id).is_some_and(|pinned| pinned.is_none_or(|by| by == author)),
            id,
            author,
            name: sender_name,
            timestamp,
            text: if attachment.is_some() { String::new() } else { text },
            reply_to,
            edited_at: None,
            reactions: BTreeMap::new(),
            stored_at,
            backdated: stored_at.is_some_and(|at| at.saturating_sub(timestamp) > CLOCK_TOLERANCE_MILLIS),
            attachment,
            peer: None,
        })
    }
}
