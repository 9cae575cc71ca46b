//! The device's list of channels.

use anyhow::{Context, bail, ensure};
use pombal_proto::StreamId;
use serde::Serialize;
use serde_json::{Value, json};

use super::{
    artifacts::{Found, newest},
    handle::Channel,
};
use crate::{
    Client, Device,
    clock::now_millis,
    format::{artifact::Artifact, invitation::Invitation, json, streams::Role},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Open,
    Protected,
    /// Contract-backed. The client carries its record and its keys, and cannot open it.
    Gated,
}

#[derive(Clone, Debug, Serialize)]
pub struct Membership {
    pub id: String,
    pub name: Option<String>,
    pub kind: Kind,
    pub read_only: bool,
    /// Whether it is this account's.
    pub owned: bool,
}

impl Device {
    /// The channels that the account has joined or created, on any of its devices.
    pub async fn channels(&self) -> anyhow::Result<Vec<Membership>> {
        let own = format!("{}/", self.address());
        let membership = |record: &Value| {
            let kind = match record["type"].as_str() {
                Some("dm") => return None,
                Some("public") | None => Kind::Open,
                Some("password") => Kind::Protected,
                Some(_) => Kind::Gated,
            };
            let (id, name) =
                (record["messageStreamId"].as_str()?.to_owned(), record["name"].as_str().map(str::to_owned));
            Some(Membership { owned: id.starts_with(&own), id, name, kind, read_only: record["readOnly"] == true })
        };
        Ok(self.read().await?.synced.state.channels().iter().filter_map(membership).collect())
    }

    /// The channel's password and keys go with it, on every device. Returns whether it had been joined.
    pub async fn leave(&self, id: &StreamId) -> anyhow::Result<bool> {
        self.update(|data| data.synced.state.leave(&id.canonical(), now_millis())).await
    }
}

impl Client {
    /// Adds the channel to the account's list. A protected one's password is checked first.
    pub async fn join(&self, Invitation { channel: id, name, password }: Invitation) -> anyhow::Result<Channel> {
        let mut channel = self.channel(&id).await?;
        let id = channel.id().clone();
        ensure!(
            password.is_none() || channel.is_protected() || channel.is_gated(),
            "{id} is open, and has no password"
        );
        channel.password = password.map(Into::into).or(channel.password);
        ensure!(
            channel.password.is_some() || !channel.is_protected(),
            "{id} is protected; give its password, or its invite link"
        );
        if channel.password()?.is_some() {
            channel.check_password().await?;
        }
        let (record, password) = (channel.record(name), json!({ "password": channel.password.as_deref() }));
        self.device()
            .update(|data| {
                data.synced.state.join(&id, record, now_millis());
                if channel.is_protected() {
                    data.synced.state.edit(&id, json::object(Some(&password)), now_millis());
                }
            })
            .await?;
        Ok(channel)
    }
}

impl Channel {
    async fn check_password(&self) -> anyhow::Result<()> {
        let providers = self.client.network.providers(&self.admin()?.id).await?;
        let answers = self.ask_each(&providers, Artifact::Challenge).await;
        let is_held = newest(&answers).context("cannot check the password");
        match is_held {
            Ok(Some(_)) => Ok(()),
            _ if answers.iter().any(|answer| matches!(answer, Ok(Found::Unreadable))) => bail!("the password is wrong"),
            // Only the owner can publish another challenge, and needs the record to do so.
            Ok(None) if self.owner == self.client.address() => self.check_password_by_messages().await,
            Ok(None) => bail!(
                "the password cannot be checked, since no provider has the channel's challenge; its owner has to renew it"
            ),
            Err(failure) => Err(failure),
        }
    }

    async fn check_password_by_messages(&self) -> anyhow::Result<()> {
        const ROWS: usize = 50;
        let network = &self.client.network;
        let Some(endpoints) = network.endpoints(self.id()).await? else { return Ok(()) };
        let rows = network.backwards(endpoints, &self.conversation, 0, ROWS).next(ROWS, 0).await?.unwrap_or_default();
        ensure!(
            rows.is_empty() || !self.entries(rows).await?.is_empty(),
            "the password opens none of the newest messages"
        );
        Ok(())
    }

    /// As the app keeps one. It supplies the other fields itself.
    pub(super) fn record(&self, name: Option<String>) -> json::Object {
        let id = self.id();
        let path = id.as_str().rsplit('/').next().and_then(|path| path.strip_suffix(Role::Conversation.suffix()));
        json::object(Some(&json!({
            "ephemeralStreamId": Role::Ephemeral.beside(id).as_str(),
            "adminStreamId": Role::Admin.beside(id).as_str(),
            "name": name.as_deref().or(self.conversation.metadata.text("n")).or(path),
            "type": if self.is_protected() { "password" } else { "public" },
            "password": self.password.as_deref(),
            "readOnly": self.is_read_only(),
            "createdBy": self.owner.to_string(),
        })))
    }

    /// A link that the Pombo app opens. That of a protected channel holds its password.
    pub async fn invite_link(&self) -> anyhow::Result<String> {
        let password = if self.is_gated() { None } else { self.password()?.map(|password| password.to_string()) };
        let data = self.client.device().read().await?;
        let name = data.synced.state.channel(self.id()).and_then(|record| record["name"].as_str()).map(str::to_owned);
        Ok(Invitation { channel: self.id().clone(), name, password }.link())
    }
}
