//! The merge of two states, exactly as the app makes it.

use super::{
    channels, epoch_keys, sent,
    slices::{self, CHANNELS, DELETED_AT, EPOCH_KEYS, LEFT_AT, NAMES, REACTIONS, SENT, STAMPS, WHOLE},
};
use crate::format::json::{self, Object};

/// For each conversation that both sides have.
pub const SENT_MESSAGES_MAX: usize = 200;

/// `incoming` wins ties. The result has every slice that the app knows, and no other.
pub fn merge(base: &Object, incoming: &Object, sent_messages_max: usize) -> Object {
    let (records, left_at) = channels::merge(base, incoming);
    let mut keys = epoch_keys::merge(base.get(EPOCH_KEYS), incoming.get(EPOCH_KEYS));
    keys.retain(|channel, _| records.iter().any(|record| channels::id_of(record) == Some(channel)));

    let deleted_at = sent::merge_deletions(base.get(DELETED_AT), incoming.get(DELETED_AT));
    let mut messages = sent::merge_messages(base.get(SENT), incoming.get(SENT), sent_messages_max);
    sent::remove_deleted(&mut messages, &deleted_at);

    let mut names = json::object(base.get(NAMES));
    names.extend(json::object(incoming.get(NAMES)).into_iter().filter(|(_, entry)| !slices::is_empty(&entry["name"])));

    let mut merged = Object::from_iter([(CHANNELS.into(), records.into())]);
    let mut stamps = Object::new();
    for slice in WHOLE {
        let (value, stamp) = slices::merge_whole(slice, base, incoming);
        merged.insert(slice.into(), value);
        stamps.insert(slice.into(), stamp);
    }
    let maps = [
        (LEFT_AT, left_at),
        (EPOCH_KEYS, keys),
        (DELETED_AT, deleted_at),
        (SENT, messages),
        (REACTIONS, sent::merge_reactions(base.get(REACTIONS), incoming.get(REACTIONS))),
        (NAMES, names),
        (STAMPS, stamps),
    ];
    merged.extend(maps.map(|(slice, map)| (slice.into(), map.into())));
    merged
}
