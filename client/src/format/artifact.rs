//! The three things on a channel's admin stream that its owner writes once, and has to write again before they expire.

use std::collections::{HashMap, HashSet};

use pombal_proto::Address;
use serde_json::{Value, json};

use super::json::{self, Object};

const CHALLENGE: &str = "PASSWORD_CHALLENGE";
const CHALLENGE_MAGIC: &str = "POMBO_PWD_CHALLENGE_V1";
const DAY_MILLIS: f64 = 86_400_000.0;

/// The number is its partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Artifact {
    Moderation = 0,
    Image = 1,
    Challenge = 2,
}

impl Artifact {
    pub const ALL: [Artifact; 3] = [Artifact::Moderation, Artifact::Image, Artifact::Challenge];

    pub fn name(self) -> &'static str {
        ["moderation", "image", "challenge"][self as usize]
    }

    /// Whether a decrypted row is one, in the channel of this owner.
    pub fn is(self, value: &Value, owner: &str) -> bool {
        let is_owners = || value["createdBy"].as_str().is_some_and(|by| by.eq_ignore_ascii_case(owner));
        match self {
            Artifact::Moderation => value["type"] == "ADMIN_STATE" && value["state"].is_object() && is_owners(),
            Artifact::Image => value["type"] == "CHANNEL_IMAGE" && is_owners(),
            Artifact::Challenge => value["type"] == CHALLENGE && value["magic"] == CHALLENGE_MAGIC,
        }
    }
}

/// Its `rev` and its `ts`. Of several moderation snapshots, the highest counts.
pub fn rank(value: &Value) -> (u64, u64) {
    (value["rev"].as_u64().unwrap_or(0), value["ts"].as_u64().unwrap_or(0))
}

/// Once four fifths of the stream's retention have passed.
pub fn is_due(ts: u64, storage_days: f64, now: u64) -> bool {
    ts != 0 && storage_days > 0.0 && now.saturating_sub(ts) as f64 > 0.8 * storage_days * DAY_MILLIS
}

/// The same, to be published now. Fields that we do not know stay.
pub fn renewed(mut value: Value, now: u64) -> Value {
    let (rev, _) = rank(&value);
    if value["type"] != CHALLENGE {
        value["rev"] = rev.saturating_add(1).into();
    }
    value["ts"] = now.into();
    value
}

pub fn challenge(now: u64) -> Value {
    json!({ "type": CHALLENGE, "v": 1, "magic": CHALLENGE_MAGIC, "ts": now })
}

/// A channel's bans, hidden messages and pins. It keeps the snapshot as it came, so that a change loses nothing.
#[derive(Clone, Debug)]
pub struct Moderation(Object);

impl Moderation {
    /// From the snapshot that counts, if there is one.
    pub fn new(snapshot: Option<&Value>, owner: &str) -> Moderation {
        let state = json!({ "bannedMembers": [], "hiddenMessageIds": [], "pins": [], "absorbedThrough": 0 });
        let first = json!({ "type": "ADMIN_STATE", "v": 1, "rev": 0, "ts": 0, "createdBy": owner, "state": state });
        Moderation(json::object(snapshot.or(Some(&first))))
    }

    pub fn rev(&self) -> u64 {
        self.0.get("rev").and_then(Value::as_u64).unwrap_or(0)
    }

    pub fn next_snapshot(self, now: u64) -> Value {
        renewed(self.0.into(), now)
    }

    fn list(&self, name: &str) -> &[Value] {
        json::array(self.0.get("state").and_then(|state| state.get(name)))
    }

    /// Takes out the entries that `is_it`, and adds `entry` if there is one.
    fn replace(&mut self, name: &str, is_it: impl Fn(&Value) -> bool, entry: Option<Value>) {
        let list = json::array_at(json::object_at(&mut self.0, "state"), name);
        list.retain(|entry| !is_it(entry));
        list.extend(entry);
    }

    pub fn banned(&self) -> HashSet<Address> {
        self.list("bannedMembers").iter().filter_map(banned_address).collect()
    }

    pub fn hidden(&self) -> HashSet<String> {
        self.list("hiddenMessageIds").iter().filter_map(|id| Some(id.as_str()?.to_owned())).collect()
    }

    /// Each id with the author that its pin names, if it names one.
    pub fn pinned(&self) -> HashMap<String, Option<Address>> {
        let author = |pin: &Value| pin["snapshot"]["sender"].as_str()?.parse().ok();
        self.list("pins").iter().filter_map(|pin| Some((pin["targetId"].as_str()?.to_owned(), author(pin)))).collect()
    }

    pub fn set_banned(&mut self, account: Address, is_banned: bool) {
        let entry = is_banned.then(|| json!({ "address": account.to_string(), "sinceEpoch": null }));
        self.replace("bannedMembers", |entry| banned_address(entry) == Some(account), entry);
    }

    /// A pin quotes its message, so it goes too.
    pub fn hide(&mut self, id: &str) {
        self.replace("hiddenMessageIds", |entry| entry == id, Some(id.into()));
        self.set_pin(id, None);
    }

    /// `pin` is when it is pinned, and what it shows of the message.
    pub fn set_pin(&mut self, id: &str, pin: Option<(u64, Value)>) {
        let entry = pin.map(|(at, snapshot)| json!({ "targetId": id, "pinnedAt": at, "snapshot": snapshot }));
        self.replace("pins", |entry| entry["targetId"] == id, entry);
    }
}

/// Older snapshots list bare addresses.
fn banned_address(entry: &Value) -> Option<Address> {
    entry.as_str().or(entry["address"].as_str())?.parse().ok()
}
