//! `pombal channel`: the commands, and those of them that any member uses.

use std::{
    io::{self, Read},
    path::PathBuf,
};

use anyhow::{Context, ensure};
use clap::{Args, Subcommand};
use pombal_client::{Action, Address, Client, Device, Invitation, NewChannel, format::streams::DEFAULT_DAYS};
use serde_json::json;
use tokio::task::block_in_place;

use super::channel_id::ChannelId;
use super::{
    export::Export,
    owner,
    renew::Renew,
    secrets,
    session::{Session, note_sync, open_channel},
};
use crate::{
    commands::point::timestamp,
    terminal::{remark, say_json, say_table},
};

const INPUT_BYTES_MAX: u64 = 1 << 20;

#[derive(Subcommand)]
pub enum Command {
    /// Create a channel and print its id; after a failure, the same command goes on where it stopped
    Create(Create),
    /// Add a channel to the account's list
    Join {
        /// Its id or a link. Give - to read a link that holds a password from standard input
        channel: String,
        /// A file with the password of a protected channel
        #[arg(long, value_name = "FILE")]
        password_file: Option<PathBuf>,
    },
    /// Take a channel off the account's list, with its password, on every device
    Leave { id: ChannelId },
    /// List the account's channels
    List,
    /// Print a link for others to join by; that of a protected channel holds its password
    Invite { id: ChannelId },
    /// Send a message and print its id
    Send {
        id: ChannelId,
        /// Give - to read it from standard input
        text: String,
        #[arg(long, value_name = "MESSAGE")]
        reply_to: Option<String>,
    },
    /// Print the newest messages, one a line, with moderation applied
    History {
        id: ChannelId,
        #[command(flatten)]
        paging: Paging,
    },
    /// Print messages, edits and reactions as they are sent
    Follow { id: ChannelId },
    /// Change the text of a message of this account's
    Edit { id: ChannelId, message: String, text: String },
    /// Hide a message of this account's; providers keep it
    Delete { id: ChannelId, message: String },
    /// React to a message
    React {
        id: ChannelId,
        message: String,
        emoji: String,
        /// Take the reaction back
        #[arg(long)]
        remove: bool,
    },
    /// Print all of a channel's messages as JSON lines, or write its rows to a file for `pombal import`
    Export(Export),
    #[command(flatten)]
    Owner(owner::Command),
    /// Publish the bans and pins, the image and the password challenge again before they expire
    Renew(Renew),
}

#[derive(Args)]
pub struct Paging {
    /// How many messages
    #[arg(long, value_name = "N", default_value_t = 50)]
    pub limit: usize,
    /// Only those before this time, in milliseconds or in UTC; each page names the next
    #[arg(long, value_name = "TS", value_parser = timestamp)]
    pub before: Option<u64>,
}

#[derive(Args)]
pub struct Create {
    /// It goes on the chain only with --listed
    #[arg(long, default_value = "Channel")]
    name: String,
    /// Encrypt the messages with the password in this file. It cannot be changed
    #[arg(long, value_name = "FILE")]
    password_file: Option<PathBuf>,
    /// Only the owner writes; anyone may react
    #[arg(long)]
    read_only: bool,
    /// Let anyone find it in the app
    #[arg(long)]
    listed: bool,
    /// Who stores it [default: Pombo's provider on polygon, and the only one on dev]
    #[arg(long, value_name = "ADDRESS")]
    provider: Option<Address>,
    /// How long its history is kept
    #[arg(long, value_name = "N", default_value_t = DEFAULT_DAYS)]
    days: u32,
}

/// The argument, or standard input if that is `-`.
pub fn or_input(argument: String) -> anyhow::Result<String> {
    if argument != "-" {
        return Ok(argument);
    }
    let text = block_in_place(|| io::read_to_string(io::stdin().take(INPUT_BYTES_MAX + 1)))
        .context("cannot read standard input")?;
    ensure!(text.len() as u64 <= INPUT_BYTES_MAX, "standard input has more than 1 MiB");
    Ok(text.trim_end_matches(['\r', '\n']).to_owned())
}

impl Create {
    async fn run(self, session: &Session, client: &Client) -> anyhow::Result<()> {
        let Create { name, password_file, read_only, listed, provider, days } = self;
        let password = password_file.as_deref().map(secrets::password_in).transpose()?;
        let new = NewChannel { name, password, is_read_only: read_only, is_listed: listed, provider, days };
        for layout in client.unfinished_channels().await? {
            remark(format!("The channel {:?} is unfinished. The options that began it go on with it.", layout.name));
        }
        let channel = client.create_channel(new, session).await?;
        session.print(channel.id(), &json!({ "id": channel.id().as_str() }))?;
        note_sync(client.sync_after_change().await);
        Ok(())
    }
}

async fn list(session: &Session, device: &Device) -> anyhow::Result<()> {
    let channels = device.channels().await?;
    if session.is_json() {
        return channels.iter().try_for_each(say_json);
    }
    let rows = channels.into_iter().map(|channel| {
        let kind = format!("{:?}{}", channel.kind, if channel.read_only { ", read-only" } else { "" }).to_lowercase();
        [channel.id, kind, if channel.owned { "owner" } else { "member" }.into(), channel.name.unwrap_or_default()]
    });
    say_table(["ID", "KIND", "ROLE", "NAME"], &[], rows)
}

async fn leave(session: &Session, device: &Device, id: &ChannelId) -> anyhow::Result<()> {
    let id = &id.0;
    let membership = device.channels().await?.into_iter().find(|channel| channel.id == id.as_str());
    let membership = membership.with_context(|| format!("{id} is not among this account's channels"))?;
    if membership.owned {
        session.confirm(
            "This account owns the channel. It stays on the chain, but its bans and pins will no longer be renewed.",
        )?;
    }
    device.leave(id).await?;
    session.print(format!("Left {id}"), &json!({ "id": id.as_str() }))
}

impl Command {
    pub async fn run(self, session: Session) -> anyhow::Result<()> {
        match self {
            Command::List => session.with_device(async |device| list(&session, device).await).await,
            Command::Leave { id } => session.with_device(async |device| leave(&session, device, &id).await).await,
            command => session.with_client(async |client| command.run_on(&session, client).await).await,
        }
    }

    async fn run_on(self, session: &Session, client: &Client) -> anyhow::Result<()> {
        match self {
            Command::List | Command::Leave { .. } => unreachable!("they need no network"),
            Command::Create(create) => create.run(session, client).await,
            Command::Join { channel, password_file } => {
                let mut invitation: Invitation = or_input(channel)?.parse()?;
                invitation.password =
                    password_file.as_deref().map(secrets::password_in).transpose()?.or(invitation.password);
                note_sync(client.sync_at_start().await);
                let channel = client.join(invitation).await?;
                session.print(channel.id(), &json!({ "id": channel.id().as_str() }))?;
                note_sync(client.sync_after_change().await);
                Ok(())
            }
            Command::Invite { id } => {
                let link = open_channel(client, &id).await?.invite_link().await?;
                session.print(&link, &json!({ "link": link }))
            }
            Command::Send { id, text, reply_to } => {
                let (text, channel) = (or_input(text)?, open_channel(client, &id).await?);
                session.print_sent(match reply_to {
                    Some(message) => channel.reply(&channel.recent_message(&message).await?, &text).await?,
                    None => channel.send(&text).await?,
                })
            }
            Command::History { id, paging } => {
                session.print_page(open_channel(client, &id).await?.history(paging.limit, paging.before).await?)
            }
            Command::Follow { id } => {
                let mut events = open_channel(client, &id).await?.follow().await?;
                session.print_events(client, async || events.next().await).await
            }
            Command::Edit { id, message, text } => {
                let channel = open_channel(client, &id).await?;
                session.print_sent(channel.edit(&channel.own_message(&message).await?, &or_input(text)?).await?)
            }
            Command::Delete { id, message } => {
                let channel = open_channel(client, &id).await?;
                session.print_sent(channel.delete(&channel.own_message(&message).await?).await?)
            }
            Command::React { id, message, emoji, remove } => {
                let (channel, action) =
                    (open_channel(client, &id).await?, if remove { Action::Remove } else { Action::Add });
                session.print_sent(channel.react(&channel.recent_message(&message).await?, &emoji, action).await?)
            }
            Command::Export(export) => export.run(session, client).await,
            Command::Owner(command) => command.run(session, client).await,
            Command::Renew(renew) => renew.run(session, client).await,
        }
    }
}
