//! The settings as the rest of the program sees them, and the keys and handles that they name.

use std::{
    net::{Ipv4Addr, SocketAddr},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{anyhow, bail, ensure};
use pombal_chain::Contracts;
use pombal_client::BaseUrl;
use pombal_cluster::{LogKeep, Operator};
use pombal_overlay::{Endpoint, EntryPoint};
use pombal_proto::{Address, SigningKey, archive::MemberSettings, memory::Memory};
use url::Url;

use super::bucket::Bucket;
use crate::{
    certificates, clock,
    policy::{backfill, ingest::Window, quota::Quotas},
    text::{is_blank, read_text},
};

const SECRET_CHARACTERS_MIN: usize = 32;
/// On a custom chain, and with the built-in registry.
pub const POLL_INTERVAL: Duration = Duration::from_millis(500);

pub struct Config {
    pub data_dir: PathBuf,
    pub key_file: PathBuf,
    pub api: Api,
    /// `None` for a single member.
    pub cluster: Option<Cluster>,
    pub admin_listen: SocketAddr,
    /// `None` for the built-in registry of `pombal dev`.
    pub chain: Option<Chain>,
    pub bucket: Option<Bucket>,
    pub overlay: Overlay,
    /// How long the chain's word on a reader is kept.
    pub access_ttl: Duration,
    pub window: Window,
    pub backfill: backfill::Settings,
    pub retention_interval: Duration,
    pub log_keep: LogKeep,
    pub spool_bytes_max: u64,
    pub erase_within: Duration,
    pub memory: Memory,
    pub quotas: Quotas,
    /// `None` leaves it to the size of the disk.
    pub disk_reserve: Option<u64>,
    pub telemetry: Telemetry,
}

#[derive(Default)]
pub struct Telemetry {
    pub logs_json: bool,
    pub otlp_endpoint: Option<Url>,
    pub sample_ratio: f64,
}

pub struct Api {
    pub listen: SocketAddr,
    pub public_url: BaseUrl,
    pub shared_url: Option<BaseUrl>,
    pub certificate: Option<Certificate>,
    pub signed_reads: bool,
    pub serve_stale: bool,
}

/// Where the API's certificate comes from.
pub enum Certificate {
    Files(TlsFiles),
    Acme { email: String, directory: Url, domain: String },
}

#[derive(Clone)]
pub struct TlsFiles {
    pub cert: PathBuf,
    pub key: PathBuf,
}

pub struct Cluster {
    pub listen: SocketAddr,
    pub advertise: String,
    pub peers: Vec<String>,
    pub secret_file: Option<PathBuf>,
}

#[derive(Clone)]
pub struct Chain {
    /// Whether it is one of the named networks, on which Pombo's apps run.
    pub is_public: bool,
    pub poll_interval: Duration,
    pub settings: pombal_chain::Settings,
}

pub struct Overlay {
    /// Where peers reach this member.
    pub endpoint: Endpoint,
    pub entry_points: Vec<EntryPoint>,
    pub ca_file: Option<PathBuf>,
}

impl Config {
    pub fn real_chain(&self) -> anyhow::Result<Chain> {
        real(self.chain.clone())
    }

    /// The settings in which members should agree.
    pub fn declared(&self) -> MemberSettings {
        let millis = |time: Duration| time.as_millis().try_into().unwrap_or(u64::MAX);
        let Window { max_ahead, retention } = self.window;
        let Quotas { stream_bytes, owner_bytes, stream_partitions, owner_partitions } = self.quotas;
        let chain = self.chain.as_ref().map(|chain| &chain.settings);
        MemberSettings {
            default_days: retention.default_days,
            max_days: retention.max_days,
            deleted_grace: millis(retention.deleted_grace),
            max_ahead: millis(max_ahead),
            stream_bytes,
            owner_bytes,
            stream_partitions,
            owner_partitions,
            signed_reads: self.api.signed_reads,
            serve_stale: self.api.serve_stale,
            access_ttl: millis(self.access_ttl),
            erase_within: millis(self.erase_within),
            disk_reserve: self.disk_reserve,
            bucket_url: self.bucket.as_ref().map(|bucket| bucket.place.url.to_string()).unwrap_or_default(),
            cold_after: self.bucket.as_ref().and_then(|bucket| bucket.cold_after).map(millis),
            chain_id: chain.map_or(0, |it| it.chain_id),
            stream_registry: chain.map(|it| it.stream_registry.0.to_vec().into()).unwrap_or_default(),
            storage_registry: chain.map(|it| it.storage_registry.0.to_vec().into()).unwrap_or_default(),
        }
    }

    pub fn read_key(&self) -> anyhow::Result<SigningKey> {
        read_key(&self.key_file, "provider.key_file")
    }

    /// This dials nothing.
    pub fn open_bucket(&self, key: &SigningKey) -> anyhow::Result<Option<Arc<pombal_cluster::Bucket>>> {
        self.bucket.as_ref().map(|bucket| bucket.open(key, self.memory)).transpose()
    }

    /// The handle through which commands act on the running cluster.
    pub fn operator(&self) -> anyhow::Result<Operator> {
        let secret = self.read_cluster_secret(&self.read_key()?)?;
        Ok(match &self.cluster {
            Some(cluster) => {
                let others = cluster.peers.iter().filter(|peer| **peer != cluster.advertise);
                Operator::new(&secret, [&cluster.advertise].into_iter().chain(others).cloned().collect())?
            }
            None => Operator::of_single(&secret, &self.data_dir)?,
        })
    }

    /// Where this machine reaches the admin port.
    pub fn admin_address(&self) -> SocketAddr {
        match self.admin_listen {
            // `[::]` takes IPv4 too, and a machine without IPv6 has no `::1`.
            address if address.ip().is_unspecified() => (Ipv4Addr::LOCALHOST, address.port()).into(),
            address => address,
        }
    }

    /// What members prove to each other that they know.
    pub fn read_cluster_secret(&self, key: &SigningKey) -> anyhow::Result<Vec<u8>> {
        let Some(file) = self.cluster.as_ref().and_then(|cluster| cluster.secret_file.as_ref()) else {
            return Ok(key.secret_bytes().into());
        };
        let text =
            read_text(file).map_err(|error| anyhow!("cannot read {file:?}: {error}; check cluster.secret_file"))?;
        let secret: String = text.split(is_blank).collect();
        ensure!(
            secret.chars().count() >= SECRET_CHARACTERS_MIN,
            "cluster.secret_file {file:?} has under {SECRET_CHARACTERS_MIN} characters; fill it with `openssl rand -hex 32`"
        );
        Ok(secret.into_bytes())
    }
}

impl Overlay {
    pub fn roots(&self) -> anyhow::Result<rustls::RootCertStore> {
        certificates::roots(self.ca_file.as_deref().map(|file| ("overlay.ca_file", file)))
    }

    pub fn tls(&self) -> anyhow::Result<rustls::ClientConfig> {
        certificates::client(self.ca_file.as_deref().map(|file| ("overlay.ca_file", file)))
    }
}

impl Chain {
    /// The registries as `provider` sees them. This calls nothing yet.
    pub fn contracts(&self, provider: Address) -> anyhow::Result<Contracts> {
        Contracts::new(self.settings.clone(), provider, certificates::client(None)?, clock::now_millis)
    }
}

pub(super) fn real(chain: Option<Chain>) -> anyhow::Result<Chain> {
    let cure = "run `pombal dev`, or set it to \"polygon\", \"amoy\" or \"custom\"";
    chain.ok_or_else(|| anyhow!("chain.network is \"dev\", which has no chain; {cure}"))
}

/// `setting` is what named the file.
pub fn read_key(file: &Path, setting: &str) -> anyhow::Result<SigningKey> {
    let text = read_text(file).map_err(|error| {
        anyhow!("cannot read the key file {file:?}: {error}; correct {setting}, or make a new key with `pombal init`")
    })?;
    parse_key(&text).map_err(|cause| anyhow!("{file:?} holds no key: {cause}; correct it, or {setting}"))
}

/// As people paste one: also in quotes, or as the one line of a `.env` file. An error never quotes it.
pub fn parse_key(text: &str) -> anyhow::Result<SigningKey> {
    let text: String = text.split(is_blank).collect();
    let value = match text.split('=').collect::<Vec<_>>()[..] {
        [value] => value,
        // A longer name could be another key.
        [name, value] if name.len() < 64 => value,
        _ => bail!("it has more than one NAME=value, and must have the key alone"),
    };
    Ok(value.trim_matches(['"', '\'', '`', '\u{2018}', '\u{2019}', '\u{201c}', '\u{201d}']).parse()?)
}
