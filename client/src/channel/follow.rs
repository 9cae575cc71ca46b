//! A channel's messages as they are sent.

use std::time::{Duration, Instant};

use anyhow::Context;

use super::handle::Channel;
use crate::{
    Event,
    answer::Line,
    clock::now_millis,
    network::{Heard, Subscription, Verifier},
    timeline::{Live, Rules},
};

/// As in the app.
const RULES_LIFETIME: Duration = Duration::from_secs(30);
/// An edit counts only from its message's author, who is looked for among this many earlier messages.
const EARLIER_MESSAGES: usize = 100;

pub struct ChannelEvents {
    channel: Channel,
    subscription: Subscription,
    /// Of the conversation, and of the reactions if those have a stream.
    verifiers: Vec<Verifier>,
    live: Live,
    started_at: u64,
    rules: (Instant, Rules),
    has_read_history: bool,
}

impl Channel {
    /// Returns once it is listening. What this same [`crate::Client`] sends does not come back.
    pub async fn follow(&self) -> anyhow::Result<ChannelEvents> {
        self.password()?;
        let mut parts = vec![self.id().part(0), self.id().part(self.overrides_partition())];
        parts.dedup();
        parts.extend(self.interactions.iter().map(|stream| stream.id.part(0)));
        let started_at = now_millis();
        let (subscription, rules) = tokio::try_join!(self.client.network.subscribe(parts), self.rules())?;
        Ok(ChannelEvents {
            channel: self.clone(),
            subscription,
            verifiers: self.verifiers(),
            live: Live::default(),
            started_at,
            rules: (Instant::now(), rules),
            has_read_history: false,
        })
    }

    fn verifiers(&self) -> Vec<Verifier> {
        [&self.conversation]
            .into_iter()
            .chain(&self.interactions)
            .map(|stream| self.client.network.verifier(stream))
            .collect()
    }
}

impl ChannelEvents {
    /// It fails only once the client is closed. Cancelling it may lose one event.
    pub async fn next(&mut self) -> anyhow::Result<Event> {
        loop {
            let received = match self.subscription.next().await.context("the client has been closed")? {
                Heard::Message(received) => received,
                Heard::Dropped(count) => return Ok(Event::Missed { count }),
            };
            self.refresh().await;
            let verifier = &mut self.verifiers[usize::from(received.part.stream != *self.channel.id())];
            let line = Line { message: received.bytes, ..Line::default() };
            let Ok(rows) = verifier.check(received.part.partition, vec![line]).await else {
                return Ok(Event::Missed { count: 1 });
            };
            let Some(entry) = self.channel.entries(rows).await?.pop() else { continue };
            if entry.is_override() && !std::mem::replace(&mut self.has_read_history, true) {
                // Junk cannot make this happen twice. Without a provider, the edit is dropped.
                let earlier = self.channel.earlier_messages(EARLIER_MESSAGES).await.unwrap_or_default();
                earlier.iter().for_each(|message| self.live.learn(message));
            }
            if let Some(event) = self.live.admit(entry, &self.rules.1, self.started_at) {
                return Ok(event);
            }
        }
    }

    /// While providers are silent or behind, the rules stay as they were.
    async fn refresh(&mut self) {
        if self.rules.0.elapsed() > RULES_LIFETIME {
            if let Some(rules) = self.channel.rules().await.ok().filter(|rules| rules.rev >= self.rules.1.rev) {
                self.rules.1 = rules;
            }
            (self.rules.0, self.verifiers) = (Instant::now(), self.channel.verifiers());
        }
    }
}
