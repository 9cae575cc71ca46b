//! The device store: one account's key and state, encrypted, in a folder of its own.
//!
//! | File | Holds |
//! |---|---|
//! | `account.json` | The format's number, and the key as an Ethereum keystore under the password |
//! | `state` | The synced state, and this device's notes on syncing and on unfinished channels |
//! | `images` | The images of a restored backup, to be put into the next one |
//! | `lock` | Held during each change |
//!
//! `state` and `images` are an IV and AES-256-GCM over JSON, under a key derived from the account's. A change reads the file
//! again under the lock and replaces it whole, so processes that share a store lose none of each other's changes.

use std::{
    fs::{self, DirBuilder},
    io,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::SystemTime,
};

use anyhow::{Context, anyhow, ensure};
use pombal_proto::{Address, SigningKey};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Value, json};
use tokio::task::spawn_blocking;

use crate::{
    files,
    format::{
        self,
        backup::Backup,
        keystore::{self, Account, Cost},
        streams::Layout,
    },
    state::Synced,
};

const FORMAT: u64 = 1;
const ACCOUNT: &str = "account.json";
const STATE: &str = "state";
const IMAGES: &str = "images";
const LOCK: &str = "lock";

/// An open device store. Clones share it.
#[derive(Clone)]
pub struct Device(Arc<Opened>);

struct Opened {
    folder: PathBuf,
    account: Account,
}

/// All that `state` holds.
#[derive(Default, Serialize, Deserialize)]
pub struct Data {
    pub synced: Synced,
    pub(crate) unfinished: Vec<UnfinishedChannel>,
}

/// It is saved before the first transaction, so that a second attempt sends only what the chain lacks.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct UnfinishedChannel {
    pub path: [u8; 8],
    pub created_at: u64,
    pub layout: Layout,
}

impl Opened {
    /// Each file has a key of its own, so that one cannot pass for another.
    fn key(&self, file: &str) -> [u8; 32] {
        format::derive_key(&self.account.key.secret_bytes(), &format!("pombal-device-{FORMAT}-{file}"))
    }

    /// A file that has never been written is empty.
    fn read<T: DeserializeOwned + Default>(&self, file: &str) -> anyhow::Result<T> {
        let path = self.folder.join(file);
        let bytes = match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(T::default()),
            bytes => bytes.with_context(|| format!("cannot read {path:?}"))?,
        };
        let text = bytes.split_at_checked(12).and_then(|(iv, rest)| format::decrypt(&self.key(file), iv, rest));
        text.and_then(|text| serde_json::from_slice(&text).ok()).ok_or_else(|| {
            anyhow!("{path:?} is damaged, or is another account's; move it away, and then sync or restore a backup")
        })
    }

    fn write(&self, file: &str, value: &impl Serialize) -> anyhow::Result<()> {
        let (path, iv) = (self.folder.join(file), rand::random());
        let ciphertext = format::encrypt(&self.key(file), &iv, &serde_json::to_vec(value)?);
        files::replace(&path, &[&iv[..], &ciphertext].concat()).with_context(|| format!("cannot write {path:?}"))
    }

    fn lock(&self) -> anyhow::Result<fs::File> {
        files::lock(&self.folder.join(LOCK)).with_context(|| format!("cannot lock the store in {:?}", self.folder))
    }
}

impl Device {
    /// Whether the folder has an account.
    pub fn exists(folder: &Path) -> bool {
        folder.join(ACCOUNT).exists()
    }

    /// It never replaces an account.
    pub async fn create(folder: &Path, account: Account, password: &str) -> anyhow::Result<Device> {
        ensure!(!password.is_empty(), "the password is empty");
        let (opened, password) = (Opened { folder: folder.to_owned(), account }, password.to_owned());
        spawn_blocking(move || {
            let folder = &opened.folder;
            DirBuilder::new()
                .recursive(true)
                .mode(0o700)
                .create(folder)
                .with_context(|| format!("cannot make {folder:?}"))?;
            let _lock = opened.lock()?;
            ensure!(!Device::exists(folder), "{folder:?} has an account already; name another folder for this one");
            opened.read::<Data>(STATE)?;
            let file =
                json!({ "format": FORMAT, "keystore": keystore::make(&opened.account, &password, Cost::DEVICE)? });
            files::replace(&folder.join(ACCOUNT), file.to_string().as_bytes())
                .with_context(|| format!("cannot write in {folder:?}"))?;
            Ok(Device(Arc::new(opened)))
        })
        .await?
    }

    pub async fn open(folder: &Path, password: &str) -> anyhow::Result<Device> {
        let (folder, password) = (folder.to_owned(), password.to_owned());
        spawn_blocking(move || {
            let path = folder.join(ACCOUNT);
            let bytes = fs::read(&path).with_context(|| format!("cannot read {path:?}"))?;
            let file: Value = serde_json::from_slice(&bytes).with_context(|| format!("{path:?} is damaged"))?;
            let found = &file["format"];
            ensure!(*found == FORMAT, "{path:?} has format {found}, and this release knows {FORMAT}; run a newer one");
            let account =
                keystore::open(&file["keystore"], &password).with_context(|| format!("cannot open {path:?}"))?;
            Ok(Device(Arc::new(Opened { folder, account })))
        })
        .await?
    }

    pub fn key(&self) -> &SigningKey {
        &self.0.account.key
    }

    pub fn address(&self) -> Address {
        self.key().address()
    }

    /// As it is now, whichever process changed it last.
    pub async fn read(&self) -> anyhow::Result<Data> {
        let opened = self.0.clone();
        spawn_blocking(move || opened.read(STATE)).await?
    }

    /// Returns once the change is on disk.
    pub async fn update<T>(&self, change: impl FnOnce(&mut Data) -> T) -> anyhow::Result<T> {
        let opened = self.0.clone();
        let (lock, mut data) = spawn_blocking(move || anyhow::Ok((opened.lock()?, opened.read(STATE)?))).await??;
        let outcome = change(&mut data);
        let opened = self.0.clone();
        spawn_blocking(move || opened.write(STATE, &data).map(|()| drop(lock))).await??;
        Ok(outcome)
    }

    /// The text of a file that the Pombo app can import.
    pub async fn back_up(&self, password: &str) -> anyhow::Result<String> {
        let (opened, password) = (self.0.clone(), password.to_owned());
        spawn_blocking(move || {
            let state = opened.read::<Data>(STATE)?.synced.state.for_backup();
            let backup = Backup { account: opened.account.clone(), state, images: opened.read(IMAGES)? };
            let now = humantime::format_rfc3339_millis(SystemTime::now()).to_string();
            Ok(backup.to_file(&password, &now)?.to_string())
        })
        .await?
    }

    /// Adds what this device lacks. A channel that it knows to have been left stays out.
    pub async fn restore(&self, Backup { account, state, images }: Backup) -> anyhow::Result<()> {
        let (theirs, ours) = (account.key.address(), self.address());
        ensure!(theirs == ours, "the backup is of {theirs}, and this store of {ours}; restore it into another folder");
        let opened = self.0.clone();
        spawn_blocking(move || {
            let _lock = opened.lock()?;
            let mut kept: Vec<Value> = opened.read(IMAGES)?;
            for image in images {
                if !kept.iter().any(|known| known["imageId"] == image["imageId"]) {
                    kept.push(image);
                }
            }
            opened.write(IMAGES, &kept)
        })
        .await??;
        self.update(|data| data.synced.state.restore(state)).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(flavor = "multi_thread")]
    async fn a_store_is_secret_loses_no_concurrent_change_and_names_its_faults() {
        let folder = tempfile::tempdir().unwrap();
        let (home, account) = (&folder.path().join("new/home"), Account::random);
        let first = Device::create(home, account(), "quince").await.unwrap();
        let second = Device::open(home, "quince").await.unwrap();
        let send = |device: Device, number: u8| {
            let add = move |data: &mut Data| data.synced.state.add_sent(Address([number; 20]), "secret words".into());
            tokio::spawn(async move { device.update(add).await.unwrap() })
        };
        let changes = (0..20).map(|number| send([&first, &second][usize::from(number % 2)].clone(), number));
        futures::future::try_join_all(changes).await.unwrap();
        assert_eq!(first.read().await.unwrap().synced.state.sent().count(), 20);

        let key = hex::encode(first.key().secret_bytes());
        for file in fs::read_dir(home).unwrap() {
            let text = String::from_utf8_lossy(&fs::read(file.unwrap().path()).unwrap()).into_owned();
            assert!(!text.contains("secret words") && !text.contains(&key));
        }

        let said = |outcome: anyhow::Result<Device>| format!("{:#}", outcome.err().unwrap());
        assert!(said(Device::open(home, "pear").await).contains("the password is wrong"));
        assert!(said(Device::create(home, account(), "pear").await).contains("has an account already"));
        let damaged = fs::read(home.join(STATE)).unwrap()[1..].to_vec();
        fs::write(home.join(STATE), &damaged).unwrap();
        assert!(first.update(|_| ()).await.unwrap_err().to_string().contains("is damaged"));
        assert_eq!(fs::read(home.join(STATE)).unwrap(), damaged);
        fs::write(home.join(ACCOUNT), r#"{"format":2}"#).unwrap();
        assert!(said(Device::open(home, "quince").await).contains("run a newer one"));
    }
}
