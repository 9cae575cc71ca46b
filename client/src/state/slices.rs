//! The names of the slices, and the rule for those that are replaced whole.

use serde_json::{Value, json};

use crate::format::json::{self, Object};

pub const CHANNELS: &str = "channels";
pub const LEFT_AT: &str = "channelsLeftAt";
pub const SENT: &str = "sentMessages";
pub const DELETED_AT: &str = "sentDeletedAt";
pub const REACTIONS: &str = "sentReactions";
pub const EPOCH_KEYS: &str = "epochKeys";
pub const NAMES: &str = "ensCache";
pub const STAMPS: &str = "sliceTs";

pub const BLOCKED: &str = "blockedPeers";
pub const DM_LEFT_AT: &str = "dmLeftAt";
pub const CONTACTS: &str = "trustedContacts";
pub const USERNAME: &str = "username";
pub const GRAPH_KEY: &str = "graphApiKey";
/// Of two copies of these, the one with the later stamp counts.
pub const WHOLE: [&str; 5] = [BLOCKED, DM_LEFT_AT, CONTACTS, USERNAME, GRAPH_KEY];

pub fn is_known(slice: &str) -> bool {
    WHOLE.contains(&slice)
        || [CHANNELS, LEFT_AT, SENT, DELETED_AT, REACTIONS, EPOCH_KEYS, NAMES, STAMPS].contains(&slice)
}

pub fn is_empty(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::String(text) => text.is_empty(),
        Value::Array(items) => items.is_empty(),
        Value::Object(fields) => fields.is_empty(),
        Value::Bool(_) | Value::Number(_) => false,
    }
}

pub fn stamp<'a>(state: &'a Object, slice: &str) -> Option<&'a Value> {
    state.get(STAMPS)?.get(slice).filter(|stamp| stamp.is_number())
}

/// One of the [`WHOLE`] slices, and its stamp.
pub fn merge_whole(slice: &str, base: &Object, incoming: &Object) -> (Value, Value) {
    let time = |state| json::number(stamp(state, slice));
    let winner = match (base.get(slice), incoming.get(slice)) {
        (_, None) => base,
        (None, Some(_)) => incoming,
        // A new device's blank must not erase what an old one set before there were stamps.
        (Some(ours), Some(theirs)) if is_empty(theirs) && time(incoming) == 0.0 && !is_empty(ours) => base,
        _ if time(base) > time(incoming) => base,
        _ => incoming,
    };
    let value = winner.get(slice).filter(|value| !is_empty(value)).cloned().unwrap_or(match slice {
        BLOCKED => json!([]),
        USERNAME | GRAPH_KEY => Value::Null,
        _ => json!({}),
    });
    (value, stamp(winner, slice).filter(|_| winner.contains_key(slice)).cloned().unwrap_or(0.into()))
}

/// The larger number under each key. What is not a number goes.
pub fn latest(base: Option<&Value>, incoming: Option<&Value>) -> Object {
    let mut merged = Object::new();
    for (key, time) in json::object(base).into_iter().chain(json::object(incoming)).filter(|(_, it)| it.is_number()) {
        if merged.get(&key).is_none_or(|known| known.as_f64() < time.as_f64()) {
            merged.insert(key, time);
        }
    }
    merged
}
