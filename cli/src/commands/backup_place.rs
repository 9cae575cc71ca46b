//! Where `backup` writes and `restore` reads: a folder, or a bucket's URL.

use std::{fmt, path::PathBuf, str::FromStr, sync::Arc};

use anyhow::ensure;
use pombal_cluster::{BackupDir, Bucket, BucketSettings, BucketUrl};
use pombal_node::config::Config;

#[derive(Clone)]
pub enum BackupPlace {
    Folder(PathBuf),
    Bucket(BucketUrl),
}

impl FromStr for BackupPlace {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<BackupPlace, &'static str> {
        Ok(if text.contains("://") { BackupPlace::Bucket(text.parse()?) } else { BackupPlace::Folder(text.into()) })
    }
}

impl fmt::Display for BackupPlace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            BackupPlace::Folder(path) => write!(f, "{path:?}"),
            BackupPlace::Bucket(url) => url.fmt(f),
        }
    }
}

impl BackupPlace {
    /// This blocks.
    pub fn create(&self, config: &Config) -> anyhow::Result<BackupDir> {
        match self {
            BackupPlace::Folder(path) => Ok(BackupDir::create(path)?),
            BackupPlace::Bucket(url) => in_bucket(url, config),
        }
    }

    /// The settings are needed only for a bucket. This blocks.
    pub fn open<C: std::borrow::Borrow<Config>>(
        &self,
        config: impl FnOnce() -> anyhow::Result<C>,
    ) -> anyhow::Result<BackupDir> {
        match self {
            BackupPlace::Folder(path) => Ok(BackupDir::open(path)?),
            BackupPlace::Bucket(url) => Ok(in_bucket(url, config()?.borrow())?.unless_empty()?),
        }
    }
}

/// A URL of the same kind as `bucket.url` is at the same endpoint.
fn in_bucket(url: &BucketUrl, config: &Config) -> anyhow::Result<BackupDir> {
    let own = config.bucket.as_ref().map(|bucket| &bucket.place).filter(|own| own.url.scheme() == url.scheme());
    ensure!(
        own.is_none_or(|own| !own.url.overlaps(url)),
        "{url} and bucket.url lie within each other; give backups a prefix of their own, or restore with --from-bucket"
    );
    let place =
        BucketSettings { url: url.clone(), endpoint: own.and_then(|own| own.endpoint.clone()), variable_prefix: "" };
    Ok(BackupDir::in_bucket(Arc::new(Bucket::new(&place, &config.read_key()?.secret_bytes(), config.memory)?))?)
}
