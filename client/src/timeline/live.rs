//! Deciding which rows that arrive live are news.

use std::{
    collections::{HashMap, VecDeque},
    hash::{BuildHasher, RandomState},
};

use pombal_proto::Address;
use serde::Serialize;

use super::entry::{Entry, Message, Rules, as_text};
use crate::format::payload::{Action, CLOCK_TOLERANCE_MILLIS, Payload};

const REMEMBERED_MAX: usize = 20_000;

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(tag = "event", rename_all = "lowercase")]
pub enum Event {
    Message(Box<Message>),
    /// By the message's author, as far as the recent history shows. Whoever keeps older messages should compare `author`.
    Edit {
        id: String,
        #[serde(serialize_with = "as_text")]
        author: Address,
        text: String,
    },
    /// The same holds.
    Delete {
        id: String,
        #[serde(serialize_with = "as_text")]
        author: Address,
    },
    Reaction {
        id: String,
        #[serde(serialize_with = "as_text")]
        author: Address,
        emoji: String,
        action: Action,
    },
    /// Rows came faster than they were taken, and this many were dropped. The history has them.
    Missed {
        count: u64,
    },
}

#[derive(Default)]
pub struct Live {
    hasher: RandomState,
    /// The author of each message by the hash of its id, and of each change by the hash of all of it.
    seen: HashMap<u64, Address>,
    order: VecDeque<u64>,
}

impl Live {
    /// Returns whether it is new.
    fn note(&mut self, hash: u64, author: Address) -> bool {
        if self.seen.contains_key(&hash) {
            return false;
        }
        if self.order.len() >= REMEMBERED_MAX {
            self.order.pop_front().map(|oldest| self.seen.remove(&oldest));
        }
        self.order.push_back(hash);
        self.seen.insert(hash, author);
        true
    }

    /// A message from the history, which may yet be edited. It is still news if it arrives live.
    pub fn learn(&mut self, message: &Message) {
        self.note(self.hasher.hash_one(("earlier", &message.id)), message.author);
    }

    fn author_of(&self, id: &str) -> Option<Address> {
        ["earlier", "live"].into_iter().find_map(|when| self.seen.get(&self.hasher.hash_one((when, id))).copied())
    }

    /// Anyone who has seen a row can send it again, so one from before `started_at` is no news.
    pub fn admit(&mut self, entry: Entry, rules: &Rules, started_at: u64) -> Option<Event> {
        let (id, author) = (entry.subject().to_owned(), entry.author);
        let hash = match entry.is_message() {
            true => self.hasher.hash_one(("live", &id)),
            false => self.hasher.hash_one((author, entry.payload.to_json())),
        };
        let is_recent = entry.payload.timestamp() >= started_at.saturating_sub(CLOCK_TOLERANCE_MILLIS);
        let is_authors = self.author_of(&id).map_or(!entry.is_override(), |known| known == author);
        let may_speak = is_authors || matches!(entry.payload, Payload::Reaction { .. });
        if !(is_recent && may_speak && entry.is_allowed_by(rules) && self.note(hash, author)) {
            return None;
        }
        Some(match entry.payload {
            Payload::Text { .. } => Event::Message(entry.to_message(rules)?.into()),
            Payload::Edit { text, .. } => Event::Edit { id, author, text },
            Payload::Delete { .. } => Event::Delete { id, author },
            Payload::Reaction { action, emoji, .. } => Event::Reaction { id, author, emoji, action },
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn replays_and_strangers_edits_are_no_news() {
        let mut live = Live::default();
        let mut is_news = |author, text: &str| {
            live.admit(Entry::kept(text, Address([author; 20])).unwrap(), &Rules::default(), 1_000_000).is_some()
        };
        let edit = r#"{"type":"edit","targetId":"a","text":"x","timestamp":1000001}"#;
        let text = r#"{"type":"text","id":"a","text":"x","timestamp":1000000}"#;
        let old = r#"{"type":"text","id":"b","text":"x","timestamp":5}"#;
        let rows = [(1, edit), (1, text), (1, text), (2, text), (2, edit), (1, edit), (1, edit), (1, old)];
        assert_eq!(
            rows.map(|(author, text)| is_news(author, text)),
            [false, true, false, false, false, true, false, false]
        );
    }
}
