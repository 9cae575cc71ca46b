//! A channel as the chain and the device know it, and the decryption of its rows.

use std::{num::NonZero, sync::Arc, thread::available_parallelism};

use anyhow::{Context, bail, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use pombal_proto::{Address, StreamId};
use serde::Deserialize;
use tokio::task::spawn_blocking;

use crate::{
    Client,
    clock::now_millis,
    format::{json, password, payload::Payload, proof, streams::Role},
    network::{Row, Stream},
    timeline::Entry,
};

/// The conversation's partition for edits and deletions.
pub const OVERRIDES: u32 = 1;

/// A channel, as it was on the chain when it was opened. Clones are cheap.
#[derive(Clone)]
pub struct Channel {
    pub(super) client: Client,
    pub(super) owner: Address,
    pub(super) conversation: Arc<Stream>,
    /// Older channels lack these two.
    pub(super) admin: Option<Arc<Stream>>,
    pub(super) interactions: Option<Arc<Stream>>,
    pub(super) password: Option<Arc<str>>,
}

impl Client {
    /// `id` ends in `-1`. An open channel need not have been joined.
    pub async fn channel(&self, id: &StreamId) -> anyhow::Result<Channel> {
        let id = &id.canonical();
        let owner = id.owner().parse().ok().filter(|_| Role::of(id.as_str()) == Some(Role::Conversation));
        let owner = owner.context("a channel's id is its owner's address, a slash, and a name that ends in -1")?;
        let (admin, interactions) = (Role::Admin.beside(id), Role::Interactions.beside(id));
        let network = &self.network;
        let (conversation, admin, interactions, data) = tokio::try_join!(
            network.stream(id),
            network.stream(&admin),
            network.stream(&interactions),
            self.device().read()
        )?;
        let conversation = conversation.with_context(|| format!("there is no channel {id} on this network"))?;
        ensure!(conversation.metadata.text("t") != Some("dm-inbox"), "{id} is an inbox for DMs, and not a channel");
        let password = data.synced.state.channel(id).and_then(|record| record["password"].as_str());
        Ok(Channel {
            client: self.clone(),
            owner,
            conversation: conversation.into(),
            admin: admin.map(Arc::new),
            interactions: interactions.map(Arc::new),
            password: password.filter(|password| !password.is_empty()).map(Arc::from),
        })
    }
}

/// The JSON object that a row holds. In a protected channel, a row that is not encrypted counts for nothing.
pub(super) fn plaintext(content: &str, password: Option<&str>) -> Option<String> {
    match password {
        Some(password) => password::decrypt(password, &json::parse::<String>(content)?),
        None => Some(content.to_owned()),
    }
}

fn author(row: &Row, text: &str) -> Address {
    #[derive(Deserialize)]
    struct Proven {
        proof: String,
    }
    proof::author(row.publisher, json::parse::<Proven>(text).as_ref().map(|it| it.proof.as_str()))
}

impl Channel {
    /// That of its `-1` stream.
    pub fn id(&self) -> &StreamId {
        &self.conversation.id
    }

    /// The device's word counts too, so that an RPC cannot talk us into writing in the clear.
    pub fn is_protected(&self) -> bool {
        self.password.is_some() || self.conversation.metadata.text("t") == Some("password")
    }

    pub fn is_read_only(&self) -> bool {
        !self.conversation.public.may_publish
    }

    pub fn is_gated(&self) -> bool {
        self.conversation.metadata.is_gated() || !self.conversation.public.may_subscribe
    }

    /// `None` for an open channel. Everything that reads or writes rows calls this, and so fails if it cannot work.
    pub(super) fn password(&self) -> anyhow::Result<Option<Arc<str>>> {
        let id = self.id();
        ensure!(
            !self.is_gated(),
            "{id} is a contract-backed channel, whose keys this client cannot handle; use the Pombo app"
        );
        if self.is_protected() && self.password.is_none() {
            bail!("{id} is protected; join it first, with its password or an invite link");
        }
        Ok(self.password.clone())
    }

    pub(super) fn ensure_owner(&self) -> anyhow::Result<()> {
        let (owner, own) = (self.owner, self.client.address());
        ensure!(owner == own, "only the channel's owner, {owner}, can do this, and this account is {own}");
        Ok(())
    }

    /// The oldest channels have a single partition for everything.
    pub(super) fn overrides_partition(&self) -> u32 {
        if self.conversation.metadata.partitions() > OVERRIDES { OVERRIDES } else { 0 }
    }

    /// Gives each row's plaintext to `read`, off the async threads and on every core. The results come in any order.
    pub(super) async fn decrypt<T: Send + 'static>(
        &self,
        rows: Vec<Row>,
        read: fn(&Row, String) -> Option<T>,
    ) -> anyhow::Result<Vec<T>> {
        let password = self.password()?;
        // A derivation takes tens of milliseconds, and an open row far less than starting a task.
        let rows_per_task = if password.is_some() { 1 } else { 64 };
        let tasks = stream::iter(rows).chunks(rows_per_task).map(move |rows| {
            let password = password.clone();
            let open = move |row: &Row| read(row, plaintext(&row.json()?, password.as_deref())?);
            spawn_blocking(move || rows.iter().filter_map(open).collect::<Vec<T>>())
        });
        // One more than the cores, so that none waits for its next task.
        Ok(tasks.buffer_unordered(available_parallelism().map_or(1, NonZero::get) + 1).try_concat().await?)
    }

    /// What the rows of one partition say, less whatever does not belong there.
    pub(super) async fn entries(&self, rows: Vec<Row>) -> anyhow::Result<Vec<Entry>> {
        let Some(part) = rows.first().map(|row| row.message.part.clone()) else { return Ok(Vec::new()) };
        let mut entries =
            self.decrypt(rows, |row, text| Entry::read(&text, author(row, &text), row, now_millis())).await?;
        entries.retain(|entry| match entry.payload {
            Payload::Text { .. } => part == self.id().part(0),
            Payload::Edit { .. } | Payload::Delete { .. } => part == self.id().part(self.overrides_partition()),
            Payload::Reaction { .. } => part.partition == 0,
        });
        Ok(entries)
    }

    /// The content for a JSON object's text.
    pub(super) async fn encrypt(&self, text: String) -> anyhow::Result<String> {
        let Some(password) = self.password()? else { return Ok(text) };
        Ok(spawn_blocking(move || format!("\"{}\"", password::encrypt(&password, &text))).await?)
    }
}
