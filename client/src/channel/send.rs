//! Writing in a channel.

use anyhow::ensure;
use pombal_proto::StreamPart;
use serde::Serialize;
use serde_json::json;

use super::handle::Channel;
use crate::{
    Delivery, Message,
    clock::now_millis,
    format::{
        payload::{self, Action, Payload, Quote},
        proof,
    },
    network::{Audience, Proof},
};

const EMOJI_BYTES_MAX: usize = 64;

#[derive(Clone, Debug, Serialize)]
pub struct Sent {
    /// Of the message that was sent, or changed.
    pub id: String,
    pub delivery: Delivery,
}

/// A new message, and its id.
pub fn text_payload(
    text: &str,
    sender_name: Option<String>,
    answers: Option<&Message>,
) -> anyhow::Result<(String, Payload)> {
    ensure!(!text.trim().is_empty(), "the message is empty");
    let reply_to = answers.map(|message| Quote {
        id: message.id.clone(),
        text: payload::quoted(&message.text),
        sender: message.author.to_string(),
        sender_name: message.name.clone(),
    });
    let id = payload::new_id();
    Ok((id.clone(), Payload::Text { id, text: text.to_owned(), sender_name, timestamp: now_millis(), reply_to }))
}

impl Channel {
    /// Like every call that publishes, it returns once a provider has the row.
    pub async fn send(&self, text: &str) -> anyhow::Result<Sent> {
        let (id, payload) = text_payload(text, self.client.name().await?, None)?;
        self.publish(self.id().part(0), &id, payload).await
    }

    pub async fn reply(&self, to: &Message, text: &str) -> anyhow::Result<Sent> {
        let (id, payload) = text_payload(text, self.client.name().await?, Some(to))?;
        self.publish(self.id().part(0), &id, payload).await
    }

    pub async fn edit(&self, message: &Message, text: &str) -> anyhow::Result<Sent> {
        ensure!(!text.trim().is_empty(), "the new text is empty");
        let edit = Payload::Edit { target_id: message.id.clone(), text: text.trim().into(), timestamp: now_millis() };
        self.publish_override(message, edit).await
    }

    /// Readers hide the message, and providers keep it. Only [`Channel::erase`] takes it off them.
    pub async fn delete(&self, message: &Message) -> anyhow::Result<Sent> {
        self.publish_override(message, Payload::Delete { target_id: message.id.clone(), timestamp: now_millis() }).await
    }

    pub async fn react(&self, message: &Message, emoji: &str, action: Action) -> anyhow::Result<Sent> {
        ensure!((1..=EMOJI_BYTES_MAX).contains(&emoji.len()), "a reaction is one emoji");
        let (message_id, sender_name) = (message.id.clone(), self.client.name().await?);
        let reaction =
            Payload::Reaction { action, message_id, emoji: emoji.into(), sender_name, timestamp: now_millis() };
        let stream = match &self.interactions {
            Some(stream) if !self.client.network.providers(&stream.id).await?.is_empty() => &stream.id,
            _ => self.id(),
        };
        self.publish(stream.part(0), &message.id, reaction).await
    }

    async fn publish_override(&self, message: &Message, payload: Payload) -> anyhow::Result<Sent> {
        ensure!(
            message.author == self.client.address(),
            "only its author, {}, can change that message",
            message.author
        );
        self.publish(self.id().part(self.overrides_partition()), &message.id, payload).await
    }

    async fn publish(&self, part: StreamPart, id: &str, payload: Payload) -> anyhow::Result<Sent> {
        self.password()?;
        let (account, mut fields) = (self.client.key(), json!(payload));
        let key = if self.is_read_only() && part.stream == *self.id() {
            ensure!(self.owner == account.address(), "{} is read-only, so only its owner writes there", self.id());
            account.clone()
        } else {
            let pseudonym = self.client.pseudonym(self.id());
            fields["proof"] = proof::make(account, pseudonym.address()).into();
            pseudonym
        };
        let rows = vec![(key, self.encrypt(fields.to_string()).await?)];
        let delivery = self.client.network.publish(&part, rows, Audience::AnyProvider, Proof::ReadBack(None)).await?;
        Ok(Sent { id: id.to_owned(), delivery })
    }
}
