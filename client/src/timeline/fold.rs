//! Applying edits, deletions and reactions to their messages, in whatever order they were read.

use std::collections::HashMap;

use super::entry::{Entry, Message, Rules};
use crate::format::payload::{Action, Payload};

/// Some of a history.
#[derive(Clone, Debug, Default)]
pub struct Page {
    /// Oldest first.
    pub messages: Vec<Message>,
    /// What to give as `before` for the next page. `None` at the start of the history.
    pub older: Option<u64>,
    /// So many rows were junk, or changes, that reading stopped early. Messages, edits or reactions may be missing.
    pub is_cut_short: bool,
}

impl Page {
    const MESSAGES_MAX: usize = 10_000;

    pub(crate) fn check_limit(limit: usize) -> anyhow::Result<()> {
        anyhow::ensure!((1..=Page::MESSAGES_MAX).contains(&limit), "a page has 1 to {} messages", Page::MESSAGES_MAX);
        Ok(())
    }
}

#[derive(Default)]
pub struct Timeline {
    messages: HashMap<String, Entry>,
    /// By the id that they name.
    changes: HashMap<String, Vec<Entry>>,
}

impl Timeline {
    pub fn add(&mut self, entry: Entry) {
        let id = entry.subject().to_owned();
        if !entry.is_message() {
            self.changes.entry(id).or_default().push(entry);
        } else if self.messages.get(&id).is_none_or(|known| entry.arrival() < known.arrival()) {
            self.messages.insert(id, entry);
        }
    }

    pub fn extend(&mut self, entries: Vec<Entry>) {
        entries.into_iter().for_each(|entry| self.add(entry));
    }

    pub fn message(&self, id: &str) -> Option<&Entry> {
        self.messages.get(id)
    }

    fn changes(&self, id: &str) -> &[Entry] {
        self.changes.get(id).map_or(&[], Vec::as_slice)
    }

    /// `None` if the message is deleted or hidden.
    pub fn show(&self, entry: &Entry, rules: &Rules) -> Option<Message> {
        let mut message = Some(entry).filter(|entry| entry.is_allowed_by(rules))?.to_message(rules)?;
        let mut changes: Vec<_> =
            self.changes(&message.id).iter().filter(|change| change.is_allowed_by(rules)).collect();
        changes.sort_by_key(|change| (change.payload.timestamp(), change.place));
        for Entry { author, payload, .. } in changes {
            match payload {
                Payload::Delete { .. } if *author == entry.author => return None,
                Payload::Edit { text, timestamp, .. } if *author == entry.author => {
                    (message.text, message.edited_at) = (text.clone(), Some(*timestamp));
                }
                Payload::Reaction { action, emoji, .. } => {
                    let reactors = message.reactions.entry(emoji.clone()).or_default();
                    match action {
                        Action::Add => reactors.insert(author.to_string()),
                        Action::Remove => reactors.remove(&author.to_string()),
                    };
                }
                _ => {}
            }
        }
        message.reactions.retain(|_, reactors| !reactors.is_empty());
        Some(message)
    }

    /// The time of the oldest message's row.
    pub fn oldest(&self) -> Option<u64> {
        self.messages.values().map(|entry| entry.place.0).min()
    }

    /// The newest `limit` that `is_wanted`, and any others of the oldest one's millisecond. `reached` is as a reader gives it:
    /// rows up to that time may be missing, so they are left for the next page.
    pub fn page(&self, rules: &Rules, limit: usize, reached: Option<u64>, is_wanted: impl Fn(&Entry) -> bool) -> Page {
        let is_complete = |entry: &&Entry| reached.is_none_or(|reached| entry.place.0 > reached);
        let mut entries: Vec<_> = self.messages.values().filter(is_complete).filter(|entry| is_wanted(entry)).collect();
        entries.sort_by(|one, other| (other.place, other.subject()).cmp(&(one.place, one.subject())));
        let mut page = Page { older: reached.map(|reached| reached.saturating_add(1)), ..Page::default() };
        let mut oldest = u64::MAX;
        for entry in entries {
            if page.messages.len() >= limit && entry.place.0 < oldest {
                page.older = Some(oldest);
                break;
            }
            page.messages.extend(self.show(entry, rules));
            oldest = entry.place.0;
        }
        page.messages.reverse();
        page
    }
}

#[cfg(test)]
mod tests {
    use pombal_proto::Address;
    use serde_json::{Value, json};

    use super::*;

    fn entry(author: u8, timestamp: u64, mut fields: Value) -> Entry {
        fields["timestamp"] = timestamp.into();
        Entry::kept(&fields.to_string(), Address([author; 20])).unwrap()
    }

    fn text(author: u8, timestamp: u64, id: &str) -> Entry {
        entry(author, timestamp, json!({ "type": "text", "id": id, "text": format!("{id} by {author}") }))
    }

    #[test]
    fn only_authors_change_their_messages_and_a_copied_id_displaces_nothing() {
        let edit = |author, at, text| entry(author, at, json!({ "type": "edit", "targetId": "a", "text": text }));
        let delete = |author, id| entry(author, 9, json!({ "type": "delete", "targetId": id }));
        let react = |author, at, action| {
            entry(author, at, json!({ "type": "reaction", "action": action, "messageId": "a", "emoji": "+" }))
        };
        let copy = Entry { stored_at: Some(900_000), ..text(2, 1, "b") };
        let entries = [
            [text(1, 2, "a"), edit(1, 6, "final"), edit(1, 5, "draft"), edit(2, 7, "forged")],
            [text(1, 3, "b"), delete(2, "b"), copy, Entry { stored_at: Some(900_000), ..text(2, 4, "late") }],
            [text(1, 4, "c"), delete(1, "c"), text(9, 5, "banned"), text(1, 6, "hidden")],
            [react(2, 5, "add"), react(2, 6, "remove"), react(3, 5, "add"), react(9, 5, "add")],
        ];
        let rules = Rules {
            rev: 1,
            banned: [Address([9; 20])].into(),
            hidden: ["hidden".into()].into(),
            pinned: [("b".into(), None)].into(),
        };
        for is_reversed in [false, true] {
            let (mut timeline, mut entries) = (Timeline::default(), entries.concat());
            entries.sort_by_key(|entry| if is_reversed { !entry.place.0 } else { entry.place.0 });
            entries.into_iter().for_each(|entry| timeline.add(entry));
            let messages = timeline.page(&rules, 10, None, |_| true).messages;
            let seen: Vec<_> = messages.iter().map(|it| (&it.text[..], it.pinned, it.backdated)).collect();
            assert_eq!(seen, [("final", false, false), ("b by 1", true, false), ("late by 2", false, true)]);
            assert_eq!(json!(messages[0].reactions), json!({ "+": [Address([3; 20]).to_string()] }));
        }
    }

    #[test]
    fn pages_never_part_a_millisecond() {
        let mut timeline = Timeline::default();
        [(1, "a"), (2, "b"), (2, "c"), (3, "d")].into_iter().for_each(|(at, id)| timeline.add(text(1, at, id)));
        let page = |limit, reached| {
            let Page { messages, older, .. } = timeline.page(&Rules::default(), limit, reached, |_| true);
            (messages.into_iter().map(|it| it.id).collect::<String>(), older)
        };
        assert_eq!(
            [page(2, None), page(4, None), page(2, Some(2))],
            [("bcd".into(), Some(2)), ("abcd".into(), None), ("d".into(), Some(3))]
        );
    }
}
