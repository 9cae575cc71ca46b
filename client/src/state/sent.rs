//! Merging the DMs and the reactions that an account has sent. Each slice is keyed by the peer's inbox.

use serde_json::Value;

use super::slices;
use crate::format::json::{self, Object};

pub fn merge_deletions(base: Option<&Value>, incoming: Option<&Value>) -> Object {
    let (base, incoming) = (json::object(base), json::object(incoming));
    let merge = |peer: &String| (peer.clone(), slices::latest(base.get(peer), incoming.get(peer)));
    let merged = base.keys().chain(incoming.keys()).map(merge).filter(|(_, times)| !times.is_empty());
    merged.map(|(peer, times)| (peer, times.into())).collect()
}

fn merge_conversation(mut messages: Vec<Value>, incoming: &[Value], count_max: usize) -> Vec<Value> {
    let edited_at = |message: &Value| json::number(message.get("_editedAt"));
    for theirs in incoming {
        match messages.iter_mut().find(|ours| ours["id"] == theirs["id"]) {
            None => messages.push(theirs.clone()),
            Some(ours @ Value::Object(_)) if edited_at(theirs) > edited_at(ours) => {
                json::object(Some(theirs)).into_iter().for_each(|(field, value)| ours[field] = value);
            }
            Some(ours) if ours["type"] == "image" && slices::is_empty(&ours["imageData"]) => {
                theirs.get("imageData").into_iter().for_each(|data| ours["imageData"] = data.clone());
            }
            Some(_) => {}
        }
    }
    messages.sort_by(|one, other| json::number(one.get("timestamp")).total_cmp(&json::number(other.get("timestamp"))));
    messages.split_off(messages.len().saturating_sub(count_max))
}

pub fn merge_messages(base: Option<&Value>, incoming: Option<&Value>, count_max: usize) -> Object {
    let mut merged = json::object(base);
    for (peer, theirs) in json::object(incoming) {
        let theirs = json::array(Some(&theirs));
        let messages = match merged.get(&peer) {
            Some(ours) => merge_conversation(json::array(Some(ours)).to_vec(), theirs, count_max),
            None => theirs.to_vec(),
        };
        merged.insert(peer, messages.into());
    }
    merged
}

/// It leaves every conversation an array, on which the app's merge relies.
pub fn remove_deleted(conversations: &mut Object, deleted_at: &Object) {
    for (peer, messages) in conversations {
        let is_deleted = |id: &str| deleted_at.get(peer).is_some_and(|times| times.get(id).is_some());
        let kept = json::array(Some(messages)).iter().filter(|message| !message["id"].as_str().is_some_and(is_deleted));
        *messages = kept.cloned().collect();
    }
}

pub fn merge_reactions(base: Option<&Value>, incoming: Option<&Value>) -> Object {
    let (base, incoming) = (json::object(base), json::object(incoming));
    let merge = |peer: &String| {
        let mut by_message = json::object(base.get(peer));
        by_message.extend(json::object(incoming.get(peer)));
        by_message.retain(|_, entry| entry.as_object().is_some_and(|emojis| !emojis.is_empty()));
        (!by_message.is_empty()).then(|| (peer.clone(), by_message.into()))
    };
    base.keys().chain(incoming.keys()).filter_map(merge).collect()
}
