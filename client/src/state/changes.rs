//! Looking into the state, and the changes that a user makes to it.
//!
//! Each is dated after whatever it replaces, so that a slow clock cannot make it lose.

use pombal_proto::{Address, StreamId};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{
    channels::{self, FIELD_STAMPS},
    restore,
    slices::{self, *},
};
use crate::format::{
    json::{self, Object},
    streams::inbox_of,
};

/// It has no `Debug`, since it holds passwords and keys.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct State(pub Object);

fn after(now: u64, replaced: f64) -> u64 {
    now.max((replaced as u64).saturating_add(1))
}

/// The `fieldTs` of a channel's record once it has been changed from `previous`. `None` if it has none.
pub fn stamp_fields(previous: Option<&Value>, record: &Value, now: u64) -> Option<Object> {
    let mut stamps = slices::latest(previous.and_then(|it| it.get(FIELD_STAMPS)), record.get(FIELD_STAMPS));
    let (before, after_change) = (json::object(previous.or(Some(record))), json::object(Some(record)));
    let fields: std::collections::BTreeSet<_> = before.keys().chain(after_change.keys()).collect();
    for field in fields.into_iter().filter(|&it| it != FIELD_STAMPS && before.get(it) != after_change.get(it)) {
        stamps.insert(field.clone(), after(now, json::number(stamps.get(field))).into());
    }
    Some(stamps).filter(|stamps| !stamps.is_empty())
}

impl State {
    /// The records of channels and of DM conversations.
    pub fn channels(&self) -> &[Value] {
        json::array(self.0.get(CHANNELS))
    }

    pub fn channel(&self, id: &StreamId) -> Option<&Value> {
        self.channels().iter().find(|record| channels::id_of(record) == Some(id.as_str()))
    }

    /// Adds the record, with its id and its times. It does nothing if the channel has one.
    pub fn join(&mut self, id: &StreamId, mut record: Object, now: u64) {
        if self.channel(id).is_none() {
            let left_at = json::object_at(&mut self.0, LEFT_AT).remove(id.as_str());
            record.insert(channels::ID.into(), id.as_str().into());
            record.insert("createdAt".into(), now.into());
            record.insert("joinedAt".into(), after(now, json::number(left_at.as_ref())).into());
            json::array_at(&mut self.0, CHANNELS).push(record.into());
        }
    }

    /// Sets these fields of a channel's record, if it has one.
    pub fn edit(&mut self, id: &StreamId, fields: Object, now: u64) {
        let records = json::array_at(&mut self.0, CHANNELS);
        if let Some(record) = records.iter_mut().find(|record| channels::id_of(record) == Some(id.as_str())) {
            let previous = record.clone();
            fields.into_iter().for_each(|(field, value)| record[field] = value);
            stamp_fields(Some(&previous), record, now).into_iter().for_each(|it| record[FIELD_STAMPS] = it.into());
        }
    }

    /// Returns whether it was joined.
    pub fn leave(&mut self, id: &StreamId, now: u64) -> bool {
        let Some(joined) = self.channel(id).map(channels::join_time) else { return false };
        json::array_at(&mut self.0, CHANNELS).retain(|record| channels::id_of(record) != Some(id.as_str()));
        json::object_at(&mut self.0, LEFT_AT).insert(id.to_string(), after(now, joined).into());
        for slice in [EPOCH_KEYS, SENT, REACTIONS] {
            json::object_at(&mut self.0, slice).remove(id.as_str());
        }
        true
    }

    fn set_whole(&mut self, slice: &str, value: Value, now: u64) {
        if self.0.get(slice).map_or(!slices::is_empty(&value), |before| *before != value) {
            // An unstamped slice is exported with stamp 1.
            let stamp = after(now, json::number(slices::stamp(&self.0, slice)).max(1.0));
            json::object_at(&mut self.0, STAMPS).insert(slice.into(), stamp.into());
            self.0.insert(slice.into(), value);
        }
    }

    pub fn username(&self) -> Option<&str> {
        self.0.get(USERNAME)?.as_str().filter(|name| !name.is_empty())
    }

    pub fn set_username(&mut self, name: Option<&str>, now: u64) {
        self.set_whole(USERNAME, name.into(), now);
    }

    pub fn blocked(&self) -> Vec<Address> {
        json::array(self.0.get(BLOCKED)).iter().filter_map(|peer| peer.as_str()?.parse().ok()).collect()
    }

    /// What was sent to the peer stays, since there is no other copy of it.
    pub fn set_blocked(&mut self, peer: Address, is_blocked: bool, now: u64) {
        if self.blocked().contains(&peer) != is_blocked {
            let mut peers = json::array(self.0.get(BLOCKED)).to_vec();
            peers.retain(|known| known.as_str().and_then(|known| known.parse().ok()) != Some(peer));
            peers.extend(is_blocked.then(|| peer.to_string().into()));
            self.set_whole(BLOCKED, peers.into(), now);
        }
    }

    /// The peer's DMs up to this time belong to a conversation that was left.
    pub fn conversation_left_at(&self, peer: Address) -> u64 {
        json::number(self.0.get(DM_LEFT_AT).and_then(|times| times.get(peer.to_string()))) as u64
    }

    /// Each with its recipient.
    pub fn sent(&self) -> impl Iterator<Item = (Address, &Value)> {
        let conversations = self.0.get(SENT).and_then(Value::as_object).into_iter().flatten();
        conversations.flat_map(|(inbox, messages)| {
            let peer = inbox.split('/').next().and_then(|owner| owner.parse().ok());
            json::array(Some(messages)).iter().filter_map(move |message| Some((peer?, message)))
        })
    }

    pub fn add_sent(&mut self, peer: Address, message: Value) {
        json::array_at(json::object_at(&mut self.0, SENT), inbox_of(peer).as_str()).push(message);
    }

    pub fn restore(&mut self, backup: Object) {
        restore::restore(&mut self.0, backup);
    }

    /// As a snapshot carries it.
    pub fn export(&self) -> Object {
        let mut state = self.0.clone();
        let conversations = state.get_mut(SENT).and_then(Value::as_object_mut).into_iter().flatten();
        for message in conversations.filter_map(|(_, messages)| messages.as_array_mut()).flatten() {
            if message["type"] == "image" {
                message.as_object_mut().into_iter().for_each(|fields| _ = fields.remove("imageData"));
            }
        }
        json::object_at(&mut state, NAMES).retain(|_, entry| !slices::is_empty(&entry["name"]));
        for slice in WHOLE.into_iter().filter(|slice| self.0.get(*slice).is_some_and(|it| !slices::is_empty(it))) {
            if json::number(slices::stamp(&self.0, slice)) == 0.0 {
                json::object_at(&mut state, STAMPS).insert(slice.into(), 1.into());
            }
        }
        state
    }

    /// As a backup file carries it.
    pub fn for_backup(&self) -> Object {
        self.0.clone().into_iter().filter(|(slice, _)| slice != NAMES && slice != STAMPS).collect()
    }
}
