//! Finding a message by its id. Anyone can send another under the same id, so the first that is found need not be the one.

use anyhow::Context;
use pombal_proto::Address;

use super::{
    handle::Channel,
    history::{MESSAGES_AT_ONCE, Reading},
};
use crate::{
    Message,
    network::Provider,
    timeline::{Entry, Rules, Timeline},
};

/// A search looks at twice this many rows, besides those that every reading may spend on junk.
const MESSAGES: usize = 1_000;
const FIRST_ROWS: usize = 4;

#[derive(Clone, Copy)]
pub enum Until {
    /// The newest with that id, by this author or by any.
    First(Option<Address>),
    /// As far as a search goes.
    End,
}

pub struct Matches {
    /// Every message with the id that was seen, and every change that names it.
    pub entries: Vec<Entry>,
    pub lacks_changes: bool,
}

impl Channel {
    pub(super) async fn search(&self, id: &str, until: Until, only_at: Option<&Provider>) -> anyhow::Result<Matches> {
        let mut reading = Reading::start(self, MESSAGES, None, only_at).await?;
        let author = if let Until::First(author) = until { author } else { None };
        let is_wanted = |entry: &Entry| {
            entry.subject() == id && (!entry.is_message() || author.is_none_or(|it| it == entry.author))
        };
        let (mut entries, mut count) = (Vec::new(), FIRST_ROWS);
        while (matches!(until, Until::End) || !entries.iter().any(Entry::is_message))
            && let Some(more) = reading.read_messages(count).await?
        {
            entries.extend(more.into_iter().filter(is_wanted));
            count = MESSAGES_AT_ONCE.min(count * 2);
        }
        let oldest = entries.iter().map(|entry| entry.place.0).min().unwrap_or(u64::MAX);
        entries.extend(reading.read_changes(oldest).await?.into_iter().filter(is_wanted));
        Ok(Matches { entries, lacks_changes: reading.lacks_changes() })
    }

    async fn find(&self, id: &str, until: Until) -> anyhow::Result<Message> {
        let mut timeline = Timeline::default();
        timeline.extend(self.search(id, until, None).await?.entries);
        let whose = if matches!(until, Until::First(Some(_))) { " by this account" } else { "" };
        let entry = timeline.message(id);
        let entry = entry
            .with_context(|| format!("there is no message {id:?}{whose} in the recent history of {}", self.id()))?;
        timeline.show(entry, &Rules::default()).with_context(|| format!("its author has deleted the message {id:?}"))
    }

    /// The one that was received first, with its edits, and without moderation. In a long protected channel this takes a minute.
    pub async fn message(&self, id: &str) -> anyhow::Result<Message> {
        self.find(id, Until::End).await
    }

    /// The newest with that id, which is found sooner. That will do for a reply or a reaction, which name only the id.
    pub async fn recent_message(&self, id: &str) -> anyhow::Result<Message> {
        self.find(id, Until::First(None)).await
    }

    /// This account's, to edit or delete.
    pub async fn own_message(&self, id: &str) -> anyhow::Result<Message> {
        self.find(id, Until::First(Some(self.client.address()))).await
    }
}
