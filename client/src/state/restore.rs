//! Restoring a backup onto a device. The device's own state wins, so an old backup undoes nothing.

use serde_json::Value;

use super::{
    channels, epoch_keys, sent,
    slices::{self, *},
};
use crate::format::json::{self, Object};

fn fill_in_keys(ours: &mut Value, theirs: &Value) {
    for map in ["epochs", "announces"] {
        ours[map] = epoch_keys::union(ours.get(map), theirs.get(map)).into();
    }
    ours["currentEpoch"] = epoch_keys::later_epoch(ours, theirs);
}

/// It stamps nothing.
pub fn restore(device: &mut Object, mut backup: Object) {
    for record in json::array_at(&mut backup, CHANNELS) {
        if let Some(old_id) = record.get("streamId").filter(|_| channels::id_of(record).is_none()) {
            record[channels::ID] = old_id.clone();
        }
    }
    let (records, left_at) = channels::merge(&backup, device);
    device.insert(CHANNELS.into(), records.into());
    device.insert(LEFT_AT.into(), left_at.into());

    let deleted_at = sent::merge_deletions(device.get(DELETED_AT), backup.get(DELETED_AT));
    for slice in [SENT, REACTIONS, CONTACTS, DM_LEFT_AT] {
        device.insert(slice.into(), epoch_keys::union(device.get(slice), backup.get(slice)).into());
    }
    sent::remove_deleted(json::object_at(device, SENT), &deleted_at);
    device.insert(DELETED_AT.into(), deleted_at.into());

    let blocked = json::array_at(device, BLOCKED);
    for peer in json::array(backup.get(BLOCKED)).iter().filter_map(Value::as_str).map(str::to_lowercase) {
        if !blocked.iter().filter_map(Value::as_str).any(|known| known.eq_ignore_ascii_case(&peer)) {
            blocked.push(peer.into());
        }
    }
    if device.get(USERNAME).is_none_or(slices::is_empty) {
        device.extend(backup.remove_entry(USERNAME));
    }
    let keys = json::object_at(device, EPOCH_KEYS);
    for (channel, theirs) in json::object(backup.get(EPOCH_KEYS)) {
        match keys.get_mut(&channel).filter(|ours| ours.is_object()) {
            Some(ours) => fill_in_keys(ours, &theirs),
            None => _ = keys.insert(channel, theirs),
        }
    }
    for (slice, value) in backup.into_iter().filter(|(slice, _)| !is_known(slice)) {
        device.entry(slice).or_insert(value);
    }
}
