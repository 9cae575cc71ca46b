//! `pombal account`.

use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow};
use clap::{Args, Subcommand};
use pombal_client::{
    Account, Device, files,
    format::{
        backup::{self, Backup},
        json, keystore,
    },
};
use pombal_node::{config::parse_key, text::read_text_up_to};
use serde_json::{Value, json};
use tokio::task::block_in_place;

use super::{
    secrets,
    session::{Session, note_sync},
};
use crate::terminal::{remark, say, say_json};

/// A backup holds the images that were sent in DMs.
const FILE_MIB_MAX: u64 = 256;

#[derive(Subcommand)]
pub enum Command {
    /// Make a new key, and a device store for it
    New,
    /// Make a device store for the key in a file: 64 hex digits, an Ethereum keystore, or the app's backup
    Import(SecretFile),
    /// Print the account's address, and what its store holds
    Show,
    /// Set the name that the account's messages carry, or remove it
    Name { name: Option<String> },
    /// Write the key and the state to a file that the Pombo app can import
    Backup(SecretFile),
    /// Add what the store lacks from such a file, and make the store if there is none
    Restore(SecretFile),
}

#[derive(Args)]
pub struct SecretFile {
    file: PathBuf,
    /// A file with its password [default: POMBAL_PASSWORD, or a prompt]
    #[arg(long, value_name = "FILE")]
    password_file: Option<PathBuf>,
}

impl SecretFile {
    fn password(&self, otherwise: fn(&str) -> anyhow::Result<String>) -> anyhow::Result<String> {
        self.password_file.as_deref().map_or_else(|| otherwise(&format!("{:?}", self.file)), secrets::password_in)
    }

    /// A key by itself counts as a backup with nothing else in it.
    fn open(&self, must_be_backup: bool) -> anyhow::Result<Backup> {
        let path = &self.file;
        let text = read_text_up_to(path, FILE_MIB_MAX).with_context(|| format!("cannot read {path:?}"))?;
        let alone = |account| Backup { account, state: json::Object::new(), images: Vec::new() };
        let opened = match json::parse::<Value>(&text).filter(Value::is_object) {
            Some(file) if backup::is_one(&file) => Backup::open(&file, &self.password(secrets::existing_password)?),
            None if text.trim_start().starts_with('{') => Err(anyhow!("its JSON is cut short or damaged")),
            _ if must_be_backup => Err(anyhow!("it is not a backup of a Pombo account; `account import` takes a key")),
            Some(file) => keystore::open(&file, &self.password(secrets::existing_password)?).map(alone),
            None => parse_key(&text).map(|key| alone(Account { key, phrase: None })),
        };
        opened.with_context(|| format!("cannot open {path:?}"))
    }
}

fn print_address(session: &Session, device: &Device) -> anyhow::Result<()> {
    let address = device.address().to_string();
    session.print(&address, &json!({ "address": address }))
}

async fn show(session: &Session) -> anyhow::Result<()> {
    let device = session.device().await?;
    let synced = device.read().await?.synced;
    let report = [
        ("address", json!(device.address().to_string())),
        ("name", json!(synced.state.username())),
        ("home", json!(session.home()?.to_string_lossy())),
        ("sync", json!(synced.mode)),
        ("channels", json!(device.channels().await?.len())),
        ("blocked", synced.state.blocked().iter().map(ToString::to_string).collect()),
    ];
    if session.is_json() {
        return say_json(&Value::from_iter(report));
    }
    let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    report
        .iter()
        .filter(|(_, value)| !value.is_null())
        .try_for_each(|(name, value)| say(format!("{name:9} {}", text(value))))
}

async fn back_up(session: &Session, target: &SecretFile) -> anyhow::Result<()> {
    let (device, path): (_, &Path) = (session.device().await?, &target.file);
    if path.exists() {
        session.confirm(&format!("{path:?} exists, and will be replaced."))?;
    }
    let text = device.back_up(&target.password(secrets::new_password)?).await?;
    block_in_place(|| files::replace(path, text.as_bytes())).with_context(|| format!("cannot write {path:?}"))?;
    print_address(session, &device)
}

impl Command {
    pub async fn run(self, session: Session) -> anyhow::Result<()> {
        match self {
            Command::New => {
                let device = session.create_device(Account::random()).await?;
                remark("Nobody can recover the key. Keep a copy with `pombal account backup FILE`.");
                print_address(&session, &device)
            }
            Command::Import(source) => {
                let backup = block_in_place(|| source.open(false))?;
                let device = session.create_device(backup.account.clone()).await?;
                device.restore(backup).await?;
                print_address(&session, &device)
            }
            Command::Restore(source) => {
                let backup = block_in_place(|| source.open(true))?;
                if !Device::exists(&session.home()?) {
                    session.create_device(backup.account.clone()).await?;
                }
                session
                    .with_device(async |device| {
                        device.restore(backup).await.and_then(|()| print_address(&session, device))
                    })
                    .await
            }
            Command::Show => show(&session).await,
            Command::Name { name } => {
                let rename = async |client: &pombal_client::Client| {
                    client.set_name(name.as_deref()).await?;
                    note_sync(client.sync_after_change().await);
                    Ok(())
                };
                session.with_client(rename).await
            }
            Command::Backup(target) => back_up(&session, &target).await,
        }
    }
}
