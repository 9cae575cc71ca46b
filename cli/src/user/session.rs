//! The flags that all of a user's commands take, and the store and the network that they name.

use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use clap::Args;
use pombal_client::{Account, Change, Channel, Client, Device, Payer, Quote, Settings, SyncReport, dev};
use pombal_node::config;
use serde::Serialize;

use super::channel_id::ChannelId;
use super::secrets;
use crate::terminal::{confirm, remark, say, say_json};

/// Of the account that a development network gives whoever names no `--home`. It guards nothing of worth.
const DEV_PASSWORD: &str = "dev";

#[derive(Args)]
#[command(next_help_heading = "Account and network")]
pub struct Flags {
    /// The folder of the account's device store [default: ~/.pombal, or on the dev network a ready account]
    #[arg(long, global = true, value_name = "DIR", env = "POMBAL_HOME")]
    home: Option<PathBuf>,
    /// Use this network, with no settings file; dev is the `pombal dev` that was started in this folder
    #[arg(long, global = true, value_parser = ["polygon", "amoy", "dev"])]
    network: Option<String>,
    /// Also accept providers on this machine, and plain http there
    #[arg(long, global = true)]
    allow_loopback: bool,
    /// Print one JSON object a line
    #[arg(long, global = true)]
    json: bool,
    /// Do not ask before sending transactions, erasing or overwriting
    #[arg(long, global = true)]
    yes: bool,
}

pub struct Session {
    flags: Flags,
    /// Its fault counts only for the commands that need a network.
    settings: anyhow::Result<Settings>,
    is_network_named: bool,
    /// The folder of `pombal dev`, if that is the network.
    dev_folder: Option<PathBuf>,
}

impl Session {
    pub fn new(flags: Flags, settings_file: &Path) -> Session {
        let has_file = flags.network.is_none() && settings_file.exists();
        let (settings, dev_folder) = match config::client_settings(settings_file, flags.network.clone()).transpose() {
            Some(settings) => {
                let settings = settings.map(|settings| Settings { allow_loopback: flags.allow_loopback, ..settings });
                (settings.context("name a network, with --network or --config"), None)
            }
            None => {
                let folder = settings_file.parent().filter(|_| has_file).unwrap_or(dev::FOLDER.as_ref());
                (Settings::dev(folder), Some(folder.to_owned()))
            }
        };
        let is_network_named = has_file || flags.network.is_some() || settings.is_ok();
        Session { flags, settings, is_network_named, dev_folder }
    }

    pub fn is_json(&self) -> bool {
        self.flags.json
    }

    /// Prints a result, as the flags ask.
    pub fn print(&self, text: impl std::fmt::Display, json: &impl Serialize) -> anyhow::Result<()> {
        if self.is_json() { say_json(json) } else { say(text) }
    }

    pub fn confirm(&self, warning: &str) -> anyhow::Result<()> {
        remark(warning);
        confirm("yes", self.flags.yes)
    }

    fn dev_home(&self) -> Option<PathBuf> {
        self.dev_folder.as_ref().filter(|_| self.flags.home.is_none()).map(|folder| folder.join("home"))
    }

    pub fn home(&self) -> anyhow::Result<PathBuf> {
        let default = || Some(std::env::home_dir()?.join(".pombal"));
        self.flags
            .home
            .clone()
            .or(self.dev_home())
            .or_else(default)
            .context("there is no home folder; name one with --home")
    }

    pub async fn create_device(&self, account: Account) -> anyhow::Result<Device> {
        let home = self.home()?;
        ensure!(!Device::exists(&home), "{home:?} has an account already; name another folder with --home");
        let password = match self.dev_home() {
            Some(_) => self.settings().map(|_| DEV_PASSWORD.to_owned())?,
            None => secrets::new_password("the device store")?,
        };
        Device::create(&home, account, &password).await
    }

    pub async fn device(&self) -> anyhow::Result<Device> {
        let home = self.home()?;
        match (Device::exists(&home), self.dev_home()) {
            (true, Some(_)) => Device::open(&home, DEV_PASSWORD).await,
            (true, None) => Device::open(&home, &secrets::existing_password("the device store")?).await,
            (false, Some(_)) => self.create_device(Account::random()).await,
            (false, None) => {
                anyhow::bail!("there is no account in {home:?}; make one with `pombal account new`, or name its --home")
            }
        }
    }

    fn settings(&self) -> anyhow::Result<Settings> {
        self.settings.as_ref().cloned().map_err(|fault| anyhow::anyhow!("{fault:#}"))
    }

    /// Gives `work` a client, and closes that afterwards, so that nothing stays queued.
    pub async fn with_client(&self, work: impl AsyncFnOnce(&Client) -> anyhow::Result<()>) -> anyhow::Result<()> {
        let settings = self.settings()?;
        let client = Client::new(self.device().await?, settings)?;
        let outcome = work(&client).await;
        client.close().await;
        outcome
    }

    /// For work that needs only the store. It syncs before and after if a network is named.
    pub async fn with_device(&self, work: impl AsyncFnOnce(&Device) -> anyhow::Result<()>) -> anyhow::Result<()> {
        if !self.is_network_named {
            return work(&self.device().await?).await;
        }
        self.with_client(async |client| {
            note_sync(client.sync_at_start().await);
            let before = client.device().read().await?.synced.state;
            work(client.device()).await?;
            if client.device().read().await?.synced.state != before {
                note_sync(client.sync_after_change().await);
            }
            Ok(())
        })
        .await
    }
}

/// A sync that nobody asked for fails no command. What it should have pushed goes with the next one.
pub fn note_sync(outcome: anyhow::Result<Option<SyncReport>>) {
    if let Err(failure) = outcome {
        remark(format!("warning: not synced with the account's other devices: {failure:#}"));
    }
}

/// A protected channel may have been joined on another device.
pub async fn open_channel(client: &Client, id: &ChannelId) -> anyhow::Result<Channel> {
    let channel = client.channel(&id.0).await?;
    if channel.is_protected() && client.device().read().await?.synced.state.channel(channel.id()).is_none() {
        note_sync(client.sync_at_start().await);
        return client.channel(&id.0).await;
    }
    Ok(channel)
}

impl Payer for Session {
    fn approve(&self, changes: &[Change], Quote { costs, total, balance, .. }: &Quote) -> anyhow::Result<()> {
        if self.dev_folder.is_some() {
            return Ok(());
        }
        remark("These transactions will be sent:");
        changes.iter().zip(costs).for_each(|(change, cost)| remark(format!("  {change} (at most {cost})")));
        self.confirm(&format!("They cost at most {total} of the chain's own coin, and the account has {balance}."))
    }

    fn made(&self, change: &Change, transaction: Option<&str>) {
        if self.dev_folder.is_none() {
            remark(format!("done: {change} ({})", transaction.unwrap_or("by an earlier run")));
        }
    }
}
