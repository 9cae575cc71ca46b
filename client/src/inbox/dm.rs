//! Direct messages. What an account sends is in the recipient's inbox, where it cannot read, so its devices keep a copy.

use std::collections::HashMap;

use anyhow::{Context, ensure};
use pombal_proto::Address;
use serde_json::{Value, json};

use super::rows::{NO_INBOX, NOT_STORED};
use crate::{
    Client, Event, Message, Page, Row, Sent,
    answer::Line,
    channel::text_payload,
    clock::now_millis,
    format::{
        json,
        streams::{Role, inbox_of},
    },
    network::{Audience, Heard, Proof, Subscription, Verifier},
    timeline::{Entry, Live, Rules, Timeline},
};

const PARTITION: u32 = 0;
/// Anyone can fill an inbox with junk, and each row costs a key agreement.
const ROWS_MAX: usize = 30_000;
const ROWS_AT_ONCE: usize = 200;

/// DMs as they arrive.
pub struct DmEvents {
    client: Client,
    subscription: Subscription,
    verifier: Verifier,
    live: Live,
    started_at: u64,
    has_read_history: bool,
}

/// The device's copy has no `type` if it is a text.
fn sent_entry(copy: &Value, own: Address) -> Option<Entry> {
    let mut fields = copy.as_object()?.clone();
    fields.entry("type").or_insert("text".into());
    Entry::kept(&Value::from(fields).to_string(), own)
}

impl Client {
    pub async fn send_dm(&self, peer: Address, text: &str, answers: Option<&Message>) -> anyhow::Result<Sent> {
        let (own, inbox) = (self.address(), inbox_of(peer));
        ensure!(peer != own, "that is this account's own address");
        let (id, payload) = text_payload(text, self.name().await?, answers)?;
        let stream =
            self.network.stream(&inbox).await?.with_context(|| format!("{peer} has no inbox on this network"))?;
        // Whoever could change the metadata, or the RPC's answer, could otherwise read the message.
        let key =
            stream.metadata.text("pk").and_then(json::from_hex).filter(|key| Address::of_public_key(key) == Some(peer));
        let key = key
            .with_context(|| format!("the inbox of {peer} does not have that account's key; they have to repair it"))?;
        ensure!(stream.public.may_publish, "the inbox of {peer} is closed to others; they have to repair it");
        let rows = vec![self.seal(&key, &payload.to_json())?];
        let delivery =
            self.network.publish(&inbox.part(PARTITION), rows, Audience::AnyProvider, Proof::AskAsPublisher).await?;

        let sent = json!(payload);
        let copy = json!({ "id": id, "sender": own.to_string(), "timestamp": sent["timestamp"], "text": text, "replyTo": sent["replyTo"] });
        let conversation = json!({
            "ephemeralStreamId": Role::Ephemeral.beside(&inbox).as_str(),
            "name": peer.to_string(),
            "type": "dm",
            "peerAddress": peer.to_string(),
            "inboxStreamId": inbox_of(own).as_str(),
            "createdBy": own.to_string(),
            "classification": "personal",
        });
        let kept = self.device().update(|data| {
            data.synced.state.join(&inbox, json::object(Some(&conversation)), now_millis());
            data.synced.state.add_sent(peer, copy);
        });
        kept.await.context("the message was sent, but its copy could not be kept")?;
        Ok(Sent { id, delivery })
    }

    /// What the rows say, less what the account does not want to see.
    async fn received(&self, rows: Vec<Row>) -> anyhow::Result<Vec<Entry>> {
        let opened = self.unseal(rows).await?;
        if opened.is_empty() {
            return Ok(Vec::new());
        }
        // Each time, so that a block by another process holds at once.
        let state = self.device().read().await?.synced.state;
        let blocked = state.blocked();
        let entries =
            opened.iter().filter_map(|(opened, row)| Entry::read(&opened.text, opened.sender, row, now_millis()));
        let is_welcome = |Entry { author, payload, .. }: &Entry| {
            *author != self.address()
                && !blocked.contains(author)
                && payload.timestamp() > state.conversation_left_at(*author)
        };
        Ok(entries.filter(is_welcome).collect())
    }

    /// The newest `limit` DMs in both directions, with one peer or with all, or the newest before a [`Page::older`].
    pub async fn dm_history(&self, peer: Option<Address>, limit: usize, before: Option<u64>) -> anyhow::Result<Page> {
        Page::check_limit(limit)?;
        let (own, state, rules) = (self.address(), self.device().read().await?.synced.state, Rules::default());
        let (mut timeline, mut recipients) = (Timeline::default(), HashMap::new());
        for (recipient, entry) in state.sent().filter_map(|(recipient, copy)| Some((recipient, sent_entry(copy, own)?)))
        {
            recipients.insert(entry.subject().to_owned(), recipient);
            timeline.add(entry);
        }
        let peer_of =
            |author: Address, id: &str| if author == own { recipients.get(id).copied() } else { Some(author) };
        let is_wanted = |entry: &Entry| {
            (peer.is_none() || peer == peer_of(entry.author, entry.subject()))
                && before.is_none_or(|it| entry.place.0 < it)
        };

        let mut page = timeline.page(&rules, limit, None, is_wanted);
        match self.own_inbox().await? {
            // An account can send without having one.
            None => ensure!(!recipients.is_empty(), NO_INBOX),
            Some(inbox) => {
                // From the newest whatever `before` is, since edits lie among the messages.
                let endpoints = self.network.endpoints(&inbox.id).await?.context(NOT_STORED)?;
                let mut reader = self.read_inbox(endpoints, &inbox, PARTITION, ROWS_MAX);
                while let Some(rows) = reader.next(ROWS_AT_ONCE, 0).await? {
                    timeline.extend(self.received(rows).await?);
                    page = timeline.page(&rules, limit, reader.reached(), is_wanted);
                    if page.messages.len() >= limit {
                        break;
                    }
                }
                page.is_cut_short = page.messages.len() < limit && reader.is_spent();
                // The next page would stop at the same row.
                page.older = page.older.filter(|_| !page.is_cut_short);
            }
        }
        for message in &mut page.messages {
            message.peer = peer_of(message.author, &message.id).map(|peer| peer.to_string());
        }
        Ok(page)
    }

    /// Returns once it is listening.
    pub async fn follow_dms(&self) -> anyhow::Result<DmEvents> {
        let (inbox, started_at) = (self.own_inbox().await?.context(NO_INBOX)?, now_millis());
        Ok(DmEvents {
            client: self.clone(),
            subscription: self.network.subscribe(vec![inbox.id.part(PARTITION)]).await?,
            verifier: self.network.verifier(&inbox),
            live: Live::default(),
            started_at,
            has_read_history: false,
        })
    }

    /// A blocked account's DMs are not shown, on any of this account's devices. It is not told.
    pub async fn set_blocked(&self, peer: Address, is_blocked: bool) -> anyhow::Result<()> {
        self.change_whole_slice(|state| state.set_blocked(peer, is_blocked, now_millis())).await
    }
}

impl DmEvents {
    /// It fails once the client is closed, or if the device store cannot be read. Cancelling it may lose one event.
    pub async fn next(&mut self) -> anyhow::Result<Event> {
        loop {
            let line = match self.subscription.next().await.context("the client has been closed")? {
                Heard::Message(received) => Line { message: received.bytes, ..Line::default() },
                Heard::Dropped(count) => return Ok(Event::Missed { count }),
            };
            let Ok(rows) = self.verifier.check(PARTITION, vec![line]).await else {
                return Ok(Event::Missed { count: 1 });
            };
            let Some(entry) = self.client.received(rows).await?.pop() else { continue };
            if entry.is_override() && !std::mem::replace(&mut self.has_read_history, true) {
                let earlier = self.client.dm_history(None, ROWS_AT_ONCE, None).await.unwrap_or_default();
                earlier.messages.iter().for_each(|message| self.live.learn(message));
            }
            match self.live.admit(entry, &Rules::default(), self.started_at) {
                Some(Event::Message(message)) => {
                    return Ok(Event::Message(Message { peer: Some(message.author.to_string()), ..*message }.into()));
                }
                Some(event) => return Ok(event),
                None => {}
            }
        }
    }
}
