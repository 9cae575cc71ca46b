//! What a channel message or a DM says, once it is decrypted.

use serde::{Deserialize, Deserializer, Serialize};

/// How far a message may be dated after the reader's clock, or after the times that others vouch for.
pub const CLOCK_TOLERANCE_MILLIS: u64 = 300_000;
const QUOTE_UNITS_MAX: usize = 100;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "lowercase", rename_all_fields = "camelCase")]
pub enum Payload {
    Text {
        id: String,
        text: String,
        #[serde(default, deserialize_with = "if_well_formed")]
        sender_name: Option<String>,
        timestamp: u64,
        #[serde(default, deserialize_with = "if_well_formed")]
        reply_to: Option<Quote>,
    },
    Edit {
        target_id: String,
        text: String,
        timestamp: u64,
    },
    Delete {
        target_id: String,
        timestamp: u64,
    },
    Reaction {
        action: Action,
        message_id: String,
        emoji: String,
        #[serde(default, deserialize_with = "if_well_formed")]
        sender_name: Option<String>,
        timestamp: u64,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Action {
    Add,
    Remove,
}

/// The message that a reply answers, in the words of whoever replied.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Quote {
    pub id: String,
    pub text: String,
    pub sender: String,
    pub sender_name: Option<String>,
}

/// An oddity in what only adorns a message must not hide the message.
fn if_well_formed<'de, D: Deserializer<'de>, T: serde::de::DeserializeOwned>(from: D) -> Result<Option<T>, D::Error> {
    Ok(serde_json::from_value(serde_json::Value::deserialize(from)?).ok())
}

impl Payload {
    /// As its author claims it.
    pub fn timestamp(&self) -> u64 {
        let (Payload::Text { timestamp, .. }
        | Payload::Edit { timestamp, .. }
        | Payload::Delete { timestamp, .. }
        | Payload::Reaction { timestamp, .. }) = self;
        *timestamp
    }

    /// Whether a reader takes it. `not_after` is the earliest of the times that it must not be far ahead of.
    pub fn is_acceptable(&self, not_after: u64) -> bool {
        let is_filled = match self {
            Payload::Text { id, text, .. } => !id.is_empty() && !text.is_empty(),
            Payload::Edit { text, .. } => !text.trim().is_empty(),
            Payload::Delete { .. } | Payload::Reaction { .. } => true,
        };
        is_filled && (1..=not_after.saturating_add(CLOCK_TOLERANCE_MILLIS)).contains(&self.timestamp())
    }

    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("it has only text and numbers")
    }
}

/// Whether a message of this `type` shows an image or a file. Their pieces do not count.
pub fn is_attachment(kind: &str) -> bool {
    let kind = kind.to_lowercase();
    ["image", "file", "video"].iter().any(|word| kind.contains(word)) && !kind.contains("chunk")
}

/// The start of a text, as a reply quotes it. No character is cut in half.
pub fn quoted(text: &str) -> String {
    let mut units = 0;
    let fits = |character: &char| {
        units += character.len_utf16();
        units <= QUOTE_UNITS_MAX
    };
    text.chars().take_while(fits).collect()
}

pub fn new_id() -> String {
    hex::encode(rand::random::<[u8; 16]>())
}
