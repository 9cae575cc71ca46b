//! Merging the keys of gated channels. We cannot use them, but an app on another device may have no other copy.

use serde_json::{Value, json};

use crate::format::json::{self, Object};

/// The union of two maps. Where both have a key, `base` wins.
pub fn union(base: Option<&Value>, incoming: Option<&Value>) -> Object {
    json::object(incoming).into_iter().chain(json::object(base)).collect()
}

pub fn later_epoch(base: &Value, incoming: &Value) -> Value {
    let epoch = |entry: &Value| entry["currentEpoch"].as_u64().unwrap_or(0);
    epoch(base).max(epoch(incoming)).into()
}

fn merge_entry(base: &Value, incoming: &Value) -> Value {
    let hellos = [base, incoming].into_iter().flat_map(|entry| json::array(entry.get("helloEpochs")));
    let hellos: std::collections::BTreeSet<_> = hellos.filter_map(Value::as_i64).collect();
    let mut merged = json!({ "currentEpoch": later_epoch(base, incoming), "helloEpochs": hellos });
    for map in ["epochs", "announces", "pendingRequests"] {
        merged[map] = union(base.get(map), incoming.get(map)).into();
    }
    let rev = |value: Option<&Value>| json::number(value.and_then(|value| value.get("rev")));
    for names in [["pubKey", "pubAnnounce", "pubKeyPending"], ["intKey", "intAnnounce", "intKeyPending"]] {
        let [key, announce, pending] = names.map(|name| {
            let [ours, theirs] = [base, incoming].map(|entry| entry.get(name).filter(|value| !value.is_null()));
            if ours.is_none() || rev(theirs) > rev(ours) { theirs } else { ours }
        });
        let pending = pending.filter(|_| rev(pending) > rev(key).max(rev(announce)));
        for (name, value) in names.into_iter().zip([key, announce, pending]) {
            value.into_iter().for_each(|value| merged[name] = value.clone());
        }
    }
    merged
}

pub fn merge(base: Option<&Value>, incoming: Option<&Value>) -> Object {
    let mut merged = json::object(base);
    for (channel, theirs) in json::object(incoming) {
        let entry = merged.get(&channel).map_or_else(|| theirs.clone(), |ours| merge_entry(ours, &theirs));
        merged.insert(channel, entry);
    }
    merged
}
