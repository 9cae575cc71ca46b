//! One device's state, and what it remembers of the snapshots that it has seen and sent.

use std::collections::{BTreeMap, BTreeSet};

use pombal_proto::keccak256;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{
    changes::State,
    channels,
    merge::{SENT_MESSAGES_MAX, merge},
    slices::{self, CHANNELS, NAMES, SENT, STAMPS},
};
use crate::format::json::{self, Object};

const APPLIED_MAX: usize = 300;

/// When a device syncs without being asked. It is not synced itself.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    /// At a start, after a change, and every minute while it runs.
    #[default]
    Automatic,
    /// The same, but not at a start.
    NotOnStart,
    ManualOnly,
}

#[derive(Clone)]
pub struct Snapshot {
    pub ts: u64,
    pub state: Object,
}

impl Snapshot {
    pub fn from_json(value: &Value) -> Option<Snapshot> {
        Some(Snapshot { ts: value["ts"].as_u64()?, state: value["data"].as_object()?.clone() })
    }

    pub fn to_json(&self) -> Value {
        json!({ "type": "sync", "v": 1, "ts": self.ts, "data": self.state })
    }

    fn mark(&self) -> Mark {
        Mark { ts: self.ts, digest: digest(&self.state) }
    }
}

#[derive(Clone, Serialize, Deserialize)]
struct Mark {
    ts: u64,
    digest: String,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Synced {
    pub state: State,
    pub mode: Mode,
    /// The `ts` of the newest snapshots that were merged or made here.
    applied: BTreeSet<u64>,
    /// The newest that is known to be stored, whoever made it.
    newest: Option<Mark>,
    /// Our own last one that is.
    pushed: Option<Mark>,
    /// For each slice that we do not know, the `ts` of the snapshot that it is from.
    unknown_from: BTreeMap<String, u64>,
}

/// The merge, with the slices that it does not know kept as `base` has them.
fn merge_keeping_unknown(base: &Object, incoming: &Object) -> Object {
    let mut merged = merge(base, incoming, SENT_MESSAGES_MAX);
    base.keys().filter(|slice| !slices::is_known(slice)).for_each(|slice| copy_slice(slice, base, &mut merged));
    merged
}

fn copy_slice(slice: &str, from: &Object, to: &mut Object) {
    to.extend(from.get(slice).map(|value| (slice.to_owned(), value.clone())));
    json::object_at(to, STAMPS).extend(slices::stamp(from, slice).map(|stamp| (slice.to_owned(), stamp.clone())));
}

/// The same for two states that differ only in order, in caches, or in how they write what is empty.
fn digest(state: &Object) -> String {
    let mut state = State(merge_keeping_unknown(state, &Object::new())).export();
    state.remove(NAMES);
    json::array_at(&mut state, CHANNELS).sort_by_key(|record| channels::id_of(record).map(str::to_owned));
    for messages in json::object_at(&mut state, SENT).values_mut().filter_map(Value::as_array_mut) {
        messages.sort_by_key(|message| message["id"].to_string());
    }
    hex::encode(keccak256(Value::from(state).to_string().as_bytes()))
}

impl Synced {
    fn remember(&mut self, ts: u64) {
        self.applied.insert(ts);
        while self.applied.len() > APPLIED_MAX {
            self.applied.pop_first();
        }
    }

    fn note_stored(&mut self, snapshot: &Snapshot) {
        if self.newest.as_ref().is_none_or(|newest| newest.ts < snapshot.ts) {
            self.newest = Some(snapshot.mark());
        }
    }

    /// Merges those of the account's stored snapshots that are new here, and returns the `ts` of each.
    pub fn pull(&mut self, mut snapshots: Vec<Snapshot>) -> Vec<u64> {
        snapshots.sort_by_key(|snapshot| snapshot.ts);
        snapshots.last().into_iter().for_each(|newest| self.note_stored(newest));
        let mut merged = Vec::new();
        for Snapshot { ts, state } in snapshots {
            if self.applied.contains(&ts) {
                continue;
            }
            self.state.0 = merge_keeping_unknown(&self.state.0, &state);
            for slice in state.keys().filter(|slice| !slices::is_known(slice)) {
                if self.unknown_from.get(slice).is_none_or(|&from| from < ts) {
                    self.unknown_from.insert(slice.clone(), ts);
                    copy_slice(slice, &state, &mut self.state.0);
                }
            }
            self.remember(ts);
            merged.push(ts);
        }
        merged
    }

    /// Whether other devices may lack something that this one has. Call it after a pull.
    ///
    /// A snapshot from before `too_old` does not count, since it may expire. Nor is the same state pushed twice running: two
    /// devices that the merge cannot bring together would otherwise answer each other for ever.
    pub fn needs_push(&self, too_old: u64) -> bool {
        let own = digest(&self.state.0);
        let has_it = |mark: &Mark| mark.digest == own && mark.ts >= too_old;
        own != digest(&Object::new()) && !self.newest.iter().chain(&self.pushed).any(has_it)
    }

    /// Its `ts` is later than any that was seen here, and is never used again.
    pub fn begin_push(&mut self, now: u64) -> Snapshot {
        let ts = self.applied.last().map_or(now, |last| now.max(last.saturating_add(1)));
        self.remember(ts);
        // Through the merge, which gives every slice the type that the app expects.
        Snapshot { ts, state: State(merge_keeping_unknown(&self.state.0, &Object::new())).export() }
    }

    /// A provider has all of its rows.
    pub fn confirm_push(&mut self, snapshot: &Snapshot) {
        self.note_stored(snapshot);
        self.pushed = Some(snapshot.mark());
    }
}
