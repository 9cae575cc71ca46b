//! Reading a channel's past. Nothing of it is kept on the device.

use anyhow::Context;

use super::handle::{Channel, OVERRIDES};
use crate::{
    Message, Page,
    format::payload::CLOCK_TOLERANCE_MILLIS,
    network::{Backwards, Provider},
    timeline::{Entry, Rules, Timeline},
};

/// Anyone can publish junk, and each row of a protected channel costs a key derivation. So one call looks at this many
/// rows of each partition, besides twice the messages that it was asked for.
const SPARE_PROTECTED_ROWS: usize = 500;
const SPARE_OPEN_ROWS: usize = 20_000;
const CHANGES_AT_ONCE: usize = 200;
pub const MESSAGES_AT_ONCE: usize = 500;

/// The readers of one call.
pub struct Reading<'a> {
    channel: &'a Channel,
    pub messages: Backwards,
    /// Of edits and of reactions.
    changes: Vec<Backwards>,
}

impl<'a> Reading<'a> {
    /// With `only_at`, reactions are left out.
    pub async fn start(
        channel: &'a Channel,
        limit: usize,
        before: Option<u64>,
        only_at: Option<&Provider>,
    ) -> anyhow::Result<Reading<'a>> {
        let rows_max = 2 * limit + if channel.password()?.is_some() { SPARE_PROTECTED_ROWS } else { SPARE_OPEN_ROWS };
        let network = &channel.client.network;
        let endpoints = only_at.map(|provider| provider.endpoints.clone()).or(network.endpoints(channel.id()).await?);
        let endpoints =
            endpoints.with_context(|| format!("no provider stores {}, so it has no history", channel.id()))?;
        let mut changes = Vec::new();
        if channel.overrides_partition() == OVERRIDES {
            changes.push(network.backwards(endpoints.clone(), &channel.conversation, OVERRIDES, rows_max));
        }
        if let Some(stream) = channel.interactions.as_ref().filter(|_| only_at.is_none()) {
            changes.extend(network.endpoints(&stream.id).await?.map(|it| network.backwards(it, stream, 0, rows_max)));
        }
        let messages = network.backwards(endpoints, &channel.conversation, 0, rows_max).before(before);
        Ok(Reading { channel, messages, changes })
    }

    /// `None` if none are left to read.
    pub async fn read_messages(&mut self, count: usize) -> anyhow::Result<Option<Vec<Entry>>> {
        let Some(rows) = self.messages.next(count, 0).await? else { return Ok(None) };
        self.channel.entries(rows).await.map(Some)
    }

    /// Those that may concern a message of this time or later.
    pub async fn read_changes(&mut self, since: u64) -> anyhow::Result<Vec<Entry>> {
        let mut entries = Vec::new();
        for reader in &mut self.changes {
            while let Some(rows) = reader.next(CHANGES_AT_ONCE, since.saturating_sub(CLOCK_TOLERANCE_MILLIS)).await? {
                entries.extend(self.channel.entries(rows).await?);
            }
        }
        Ok(entries)
    }

    pub fn lacks_changes(&self) -> bool {
        self.changes.iter().any(Backwards::is_spent)
    }
}

impl Channel {
    /// The newest `limit` messages, or the newest before a [`Page::older`], with moderation applied.
    pub async fn history(&self, limit: usize, before: Option<u64>) -> anyhow::Result<Page> {
        Page::check_limit(limit)?;
        let (mut reading, rules) = tokio::try_join!(Reading::start(self, limit, before, None), self.rules())?;
        let (mut timeline, mut page) = (Timeline::default(), Page::default());
        // One row more than is wanted shows that the oldest one's millisecond is complete.
        let mut spare = 1;
        while page.messages.len() < limit
            && let Some(entries) = reading.read_messages(limit - page.messages.len() + spare).await?
        {
            timeline.extend(entries);
            timeline.extend(reading.read_changes(timeline.oldest().unwrap_or(u64::MAX)).await?);
            page = timeline.page(&rules, limit, reading.messages.reached(), |_| true);
            spare = MESSAGES_AT_ONCE.min(spare * 4);
        }
        page.is_cut_short = (page.messages.len() < limit && reading.messages.is_spent()) || reading.lacks_changes();
        // One millisecond has taken the whole budget, and would do so on every page.
        if page.older == before {
            page.older = before.and_then(|before| before.checked_sub(1));
        }
        Ok(page)
    }

    /// Those among the newest `count` rows, as they were sent: deleted ones too.
    pub(super) async fn earlier_messages(&self, count: usize) -> anyhow::Result<Vec<Message>> {
        let mut timeline = Timeline::default();
        timeline.extend(Reading::start(self, count, None, None).await?.read_messages(count).await?.unwrap_or_default());
        Ok(timeline.page(&Rules::default(), count, None, |_| true).messages)
    }
}
