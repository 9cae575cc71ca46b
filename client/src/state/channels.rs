//! Merging the records of channels. One that was left has a tombstone, and only a later join brings it back.

use serde_json::Value;

use super::slices::{self, CHANNELS, LEFT_AT};
use crate::format::json::{self, Object};

pub const ID: &str = "messageStreamId";
pub const FIELD_STAMPS: &str = "fieldTs";

pub fn id_of(record: &Value) -> Option<&str> {
    record[ID].as_str().filter(|id| !id.is_empty())
}

fn joined_at(record: &Value) -> Option<f64> {
    record["joinedAt"].as_f64().filter(|&at| at != 0.0)
}

pub fn join_time(record: &Value) -> f64 {
    joined_at(record).unwrap_or(json::number(record.get("createdAt")))
}

fn merge_record(base: &Value, incoming: &Value) -> Value {
    let rank = |record| (joined_at(record).is_some(), join_time(record));
    let (preferred, other) = if rank(base) > rank(incoming) { (base, incoming) } else { (incoming, base) };
    let stamp = |record: &Value, field: &str| json::number(record[FIELD_STAMPS].get(field));
    let mut taken = json::object(Some(other));
    taken.retain(|field, _| {
        field != FIELD_STAMPS && (preferred.get(field).is_none() || stamp(other, field) > stamp(preferred, field))
    });
    if taken.is_empty() {
        return preferred.clone();
    }
    let mut merged = json::object(Some(preferred));
    merged.extend(taken);
    if [base, incoming].iter().any(|record| record[FIELD_STAMPS].is_object()) {
        let mut stamps = slices::latest(base.get(FIELD_STAMPS), incoming.get(FIELD_STAMPS));
        stamps.retain(|_, stamp| stamp.as_f64() != Some(0.0));
        merged.insert(FIELD_STAMPS.into(), stamps.into());
    }
    merged.into()
}

/// The records, and the tombstones.
pub fn merge(base: &Object, incoming: &Object) -> (Vec<Value>, Object) {
    // Each with its id, and the latest join of any copy.
    let mut records: Vec<(&str, Value, f64)> = Vec::new();
    for record in json::array(base.get(CHANNELS)).iter().chain(json::array(incoming.get(CHANNELS))) {
        let Some(id) = id_of(record) else { continue };
        match records.iter_mut().find(|(known, ..)| *known == id) {
            Some((_, known, joined)) => {
                (*known, *joined) = (merge_record(known, record), joined.max(join_time(record)))
            }
            None => records.push((id, record.clone(), join_time(record))),
        }
    }
    let mut left_at = slices::latest(base.get(LEFT_AT), incoming.get(LEFT_AT));
    records.retain(|(id, _, joined)| left_at.get(*id).is_none_or(|left| json::number(Some(left)) <= *joined));
    records.iter().for_each(|(id, ..)| _ = left_at.remove(*id));
    (records.into_iter().map(|(_, record, _)| record).collect(), left_at)
}
