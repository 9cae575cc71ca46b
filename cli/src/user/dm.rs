//! The commands that use the account's inbox: `pombal inbox`, `pombal dm` and `pombal sync`.

use clap::{Args, Subcommand, ValueEnum};
use pombal_client::{Address, Client, SyncReport};
use serde_json::json;

use super::{
    channel::{Paging, or_input},
    session::{Session, note_sync},
};
use crate::terminal::remark;

#[derive(Subcommand)]
pub enum InboxCommand {
    /// Create the inbox, or whatever part of it is missing
    Create {
        /// Who stores it, besides any that do [default: Pombo's provider on polygon, and the only one on dev]
        #[arg(long, value_name = "ADDRESS")]
        provider: Option<Address>,
        /// How long DMs are kept [default: 180]
        #[arg(long, value_name = "N")]
        days: Option<u32>,
    },
}

#[derive(Subcommand)]
pub enum Command {
    /// Send a sealed message and print its id
    Send {
        address: Address,
        /// Give - to read it from standard input
        text: String,
    },
    /// Print the newest DMs, received and sent, one a line
    History {
        /// Only those with this account
        address: Option<Address>,
        #[command(flatten)]
        paging: Paging,
    },
    /// Print DMs as they arrive
    Follow,
    /// Stop showing an account's DMs, on every device
    Block {
        address: Address,
        /// Show them again
        #[arg(long)]
        remove: bool,
    },
}

#[derive(Args)]
pub struct SyncCommand {
    /// First set when this device syncs without being asked
    #[arg(long)]
    mode: Option<Mode>,
}

#[derive(Clone, Copy, ValueEnum)]
#[value(rename_all = "snake_case")]
enum Mode {
    /// When a command that reads the synced state starts, after a change, and every minute while one runs
    Automatic,
    /// The same, but not when a command starts
    #[value(alias = "not-on-start")]
    NotOnStart,
    /// Only with this command
    #[value(aliases = ["manual-only", "manual"])]
    ManualOnly,
}

impl InboxCommand {
    pub async fn run(self, session: Session) -> anyhow::Result<()> {
        let InboxCommand::Create { provider, days } = self;
        let create = async |client: &Client| {
            let id = client.create_inbox(provider, days, &session).await?;
            session.print(&id, &json!({ "id": id.as_str() }))
        };
        session.with_client(create).await
    }
}

impl Command {
    pub async fn run(self, session: Session) -> anyhow::Result<()> {
        session.with_client(async |client| self.run_on(&session, client).await).await
    }

    async fn run_on(self, session: &Session, client: &Client) -> anyhow::Result<()> {
        match self {
            Command::Send { address, text } => {
                session.print_sent(client.send_dm(address, &or_input(text)?, None).await?)?;
                note_sync(client.sync_after_change().await);
                Ok(())
            }
            Command::History { address, paging } => {
                note_sync(client.sync_at_start().await);
                session.print_page(client.dm_history(address, paging.limit, paging.before).await?)
            }
            Command::Follow => {
                note_sync(client.sync_at_start().await);
                let mut events = client.follow_dms().await?;
                session.print_events(client, async || events.next().await).await
            }
            Command::Block { address, remove } => {
                client.set_blocked(address, !remove).await?;
                note_sync(client.sync_after_change().await);
                let verb = if remove { "Unblocked" } else { "Blocked" };
                session
                    .print(format!("{verb} {address}"), &json!({ "address": address.to_string(), "blocked": !remove }))
            }
        }
    }
}

impl SyncCommand {
    pub async fn run(self, session: Session) -> anyhow::Result<()> {
        let mode = self.mode.map(|mode| match mode {
            Mode::Automatic => pombal_client::Mode::Automatic,
            Mode::NotOnStart => pombal_client::Mode::NotOnStart,
            Mode::ManualOnly => pombal_client::Mode::ManualOnly,
        });
        let sync = async |client: &Client| {
            if let Some(mode) = mode {
                client.device().update(|data| data.synced.mode = mode).await?;
                remark("The mode is set.");
            }
            let report @ SyncReport { merged, pushed, cut_short } = client.sync().await?;
            if cut_short {
                remark("warning: the inbox's newest rows are all junk, and a snapshot behind them was not looked for");
            }
            let push = if pushed { "pushed this device's state" } else { "had nothing to push" };
            session.print(format!("Merged {merged} snapshots, and {push}"), &report)
        };
        session.with_client(sync).await
    }
}
