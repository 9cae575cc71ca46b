//! An owner's `pombal channel` commands: moderation, and storage.

use anyhow::ensure;
use clap::{Args, Subcommand};
use pombal_client::{Address, Channel, Client, Erasure, ProviderReport};
use serde_json::json;

use super::channel_id::ChannelId;
use super::session::{Session, note_sync, open_channel};
use crate::terminal::{remark, say, say_json, say_table};

#[derive(Subcommand)]
pub enum Command {
    /// Hide all that an account writes in a channel of this account's
    Ban {
        id: ChannelId,
        address: Address,
        /// Lift the ban
        #[arg(long)]
        remove: bool,
    },
    /// Pin a message
    Pin {
        id: ChannelId,
        message: String,
        /// Unpin it
        #[arg(long)]
        remove: bool,
    },
    /// Hide a message, and erase it and its edits at every provider
    Erase { id: ChannelId, message: String },
    /// Show a channel's providers and what each supports, or change them or its retention
    Storage(Storage),
}

#[derive(Args)]
pub struct Storage {
    id: ChannelId,
    /// Have this provider store it too
    #[arg(long, value_name = "ADDRESS")]
    add: Option<Address>,
    /// Stop this one, once the others have the bans, the image and the challenge
    #[arg(long, value_name = "ADDRESS", conflicts_with = "add")]
    remove: Option<Address>,
    /// How long its history is kept
    #[arg(long, value_name = "N")]
    days: Option<u32>,
}

impl Command {
    pub async fn run(self, session: &Session, client: &Client) -> anyhow::Result<()> {
        match self {
            Command::Ban { id, address, remove } => {
                open_channel(client, &id).await?.set_banned(address, !remove).await?;
                let verb = if remove { "Lifted the ban of" } else { "Banned" };
                session
                    .print(format!("{verb} {address}"), &json!({ "address": address.to_string(), "banned": !remove }))
            }
            Command::Pin { id, message, remove } => {
                let channel = open_channel(client, &id).await?;
                match remove {
                    true => channel.unpin(&message).await?,
                    false => channel.pin(&channel.message(&message).await?).await?,
                }
                let verb = if remove { "Unpinned" } else { "Pinned" };
                session.print(format!("{verb} {message}"), &json!({ "id": message, "pinned": !remove }))
            }
            Command::Erase { id, message } => {
                let channel = open_channel(client, &id).await?;
                session.confirm("An erasure cannot be undone.")?;
                let erasures = channel.erase(&message).await?;
                for Erasure { provider, failure } in &erasures {
                    let json =
                        json!({ "provider": provider.to_string(), "erased": failure.is_none(), "failure": failure });
                    // A closed pipe must not hide a failure from the exit code.
                    let _ = session.print(format!("{provider}: {}", failure.as_deref().unwrap_or("erased")), &json);
                }
                ensure!(
                    erasures.iter().all(|it| it.failure.is_none()),
                    "the message is hidden, but a provider may still have it"
                );
                Ok(())
            }
            Command::Storage(storage) => storage.run(session, client).await,
        }
    }
}

impl Storage {
    async fn run(self, session: &Session, client: &Client) -> anyhow::Result<()> {
        let channel = open_channel(client, &self.id).await?;
        if let Some(provider) = self.add {
            channel.add_provider(provider, session).await?;
            if channel.is_gated() {
                remark(
                    "The new provider has none of the channel's key announcements. Open the channel in the app, as its owner.",
                );
            }
        }
        if let Some(provider) = self.remove {
            remark(
                "Messages that only this provider has will be lost. `pombal channel export --archive` keeps a copy.",
            );
            channel.remove_provider(provider, session).await?;
        }
        if let Some(days) = self.days {
            remark(format!("Providers will drop all messages that are older than {days} days."));
            channel.set_days(days, session).await?;
            note_sync(client.sync_after_change().await);
        }
        show(session, &channel).await
    }
}

async fn show(session: &Session, channel: &Channel) -> anyhow::Result<()> {
    let storage = channel.storage().await?;
    if session.is_json() {
        return say_json(&storage);
    }
    let days = |(stream, days): (&&str, &Option<f64>)| {
        format!("{} in {stream}", days.map_or("unset".into(), |days| days.to_string()))
    };
    say(format!("Days kept: {}", storage.days.iter().map(days).collect::<Vec<_>>().join(", ")))?;
    for ProviderReport { address, failure, .. } in &storage.providers {
        failure.iter().for_each(|failure| remark(format!("warning: {address}: {failure}")));
    }
    let row = |ProviderReport { address, urls, streams, features, failure }| {
        let has = |feature| match failure {
            Some(_) => "?".to_owned(),
            None => if features.iter().any(|listed| listed == feature) { "yes" } else { "no" }.to_owned(),
        };
        [address, streams.join(" "), has("signedReads"), has("purge"), has("storedAt"), urls.join(" ")]
    };
    say_table(
        ["PROVIDER", "STREAMS", "SIGNED READS", "ERASURE", "RECEIPT TIMES", "URLS"],
        &[],
        storage.providers.into_iter().map(row),
    )
}
