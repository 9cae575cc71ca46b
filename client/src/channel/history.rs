//! Reading a channel's past. Nothing of it is kept on the device.

use anyhow::{Context, bail, ensure};

use super::handle::{Channel, OVERRIDES};
use crate::{
    Message, Page,
    format::payload::CLOCK_TOLERANCE_MILLIS,
    network::{Backwards, Provider},
    timeline::{Rules, Timeline},
};

const LIMIT_MAX: usize = 10_000;
/// Anyone can publish junk, and each row of a protected channel costs a key derivation. So one call looks at this many
/// rows of each partition, besides twice the messages that it was asked for.
const SPARE_PROTECTED_ROWS: usize = 500;
const SPARE_OPEN_ROWS: usize = 20_000;
const CHANGES_AT_ONCE: usize = 200;
const SEARCH_ROWS_MIN: usize = 4;
const SEARCH_ROWS_MAX: usize = 500;
/// A search goes this far back, besides the spare rows.
const SEARCH_MESSAGES: usize = 2_000;

/// The readers of one call, and what they have read so far.
struct Reading<'a> {
    channel: &'a Channel,
    messages: Backwards,
    /// Of edits and of reactions.
    changes: Vec<Backwards>,
    timeline: Timeline,
}

impl<'a> Reading<'a> {
    async fn start(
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
        Ok(Reading { channel, messages, changes, timeline: Timeline::default() })
    }

    /// Returns whether there were any left to read.
    async fn read_messages(&mut self, count: usize) -> anyhow::Result<bool> {
        let Some(rows) = self.messages.next(count, 0).await? else { return Ok(false) };
        self.channel.entries(rows).await?.into_iter().for_each(|entry| self.timeline.add(entry));
        Ok(true)
    }

    /// Those that may concern a message of this time or later.
    async fn read_changes(&mut self, since: u64) -> anyhow::Result<()> {
        for reader in &mut self.changes {
            while let Some(rows) = reader.next(CHANGES_AT_ONCE, since.saturating_sub(CLOCK_TOLERANCE_MILLIS)).await? {
                self.channel.entries(rows).await?.into_iter().for_each(|entry| self.timeline.add(entry));
            }
        }
        Ok(())
    }
}

impl Channel {
    /// The newest `limit` messages, or the newest before a [`Page::older`], with moderation applied.
    pub async fn history(&self, limit: usize, before: Option<u64>) -> anyhow::Result<Page> {
        ensure!((1..=LIMIT_MAX).contains(&limit), "a page has 1 to {LIMIT_MAX} messages");
        let (mut reading, rules) = tokio::try_join!(Reading::start(self, limit, before, None), self.rules())?;
        let mut page = Page::default();
        // One row more than is wanted shows that the oldest one's millisecond is complete.
        let mut spare = 1;
        while page.messages.len() < limit && reading.read_messages(limit - page.messages.len() + spare).await? {
            reading.read_changes(reading.timeline.oldest().unwrap_or(u64::MAX)).await?;
            page = reading.timeline.page(&rules, limit, reading.messages.reached(), |_| true);
            spare = SEARCH_ROWS_MAX.min(spare * 4);
        }
        let lacks_messages = page.messages.len() < limit && reading.messages.is_spent();
        page.is_cut_short = lacks_messages || reading.changes.iter().any(Backwards::is_spent);
        Ok(page)
    }

    /// Those among the newest `count` rows, as they were sent: deleted ones too.
    pub(super) async fn earlier_messages(&self, count: usize) -> anyhow::Result<Vec<Message>> {
        let mut reading = Reading::start(self, count, None, None).await?;
        reading.read_messages(count).await?;
        Ok(reading.timeline.page(&Rules::default(), count, None, |_| true).messages)
    }

    /// Reads back until it has the message and its changes, whether or not that is still shown.
    pub(super) async fn search(&self, id: &str, only_at: Option<&Provider>) -> anyhow::Result<Timeline> {
        let mut reading = Reading::start(self, SEARCH_MESSAGES / 2, None, only_at).await?;
        let mut count = SEARCH_ROWS_MIN;
        loop {
            if let Some(entry) = reading.timeline.message(id) {
                reading.read_changes(entry.place.0).await?;
                return Ok(reading.timeline);
            }
            if !reading.read_messages(count).await? {
                let place = if reading.messages.is_spent() { "the recent history of " } else { "" };
                bail!("there is no message {id:?} in {place}{}", self.id());
            }
            count = SEARCH_ROWS_MAX.min(count * 2);
        }
    }

    /// One message by its id, with its edits, and without moderation.
    pub async fn message(&self, id: &str) -> anyhow::Result<Message> {
        let timeline = self.search(id, None).await?;
        let message = timeline.message(id).and_then(|entry| timeline.show(entry, &Rules::default()));
        message.with_context(|| format!("its author has deleted the message {id:?}"))
    }
}
