//! The operator's settings: read, checked and typed. Every error is one line that names the setting and the cure.

mod memory;
mod networks;
mod source;
#[cfg(test)]
mod tests;
mod text;
mod values;

use std::{
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    num::NonZeroU32,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{anyhow, ensure};
use bytesize::ByteSize;
use pombal_cluster::{LogKeep, Operator};
use pombal_overlay::{Endpoint, EntryPoint};
use pombal_proto::{Address, SigningKey, limits::PARTITIONS_MAX, memory::Memory};
use url::Url;

use self::{
    source::{Source, scalar},
    values::{HostPort, HttpUrl},
};
pub use self::{text::read_text, values::BaseUrl};
use crate::policy::{ingest::Window, quota::Quotas, retention::Retention};

const SECRET_CHARACTERS_MIN: usize = 32;
const NETWORK_VARIABLE: &str = "POMBAL_CHAIN__NETWORK";

pub struct Config {
    pub data_dir: PathBuf,
    pub key_file: PathBuf,
    pub api: Api,
    /// `None` for a single member.
    pub cluster: Option<Cluster>,
    pub admin_listen: SocketAddr,
    /// `None` for the built-in registry of `pombal dev`.
    pub chain: Option<Chain>,
    pub overlay: Overlay,
    /// How long the chain's word on a reader is kept.
    pub access_ttl: Duration,
    pub window: Window,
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
    pub chain_id: u64,
    pub stream_registry: Address,
    pub storage_registry: Address,
    pub node_registry: Address,
    /// These often hold an API key, so only their hosts may be shown.
    pub rpc_urls: Vec<Url>,
    pub from_block: u64,
    pub max_head_age: Option<Duration>,
}

pub struct Overlay {
    /// Where peers reach this member.
    pub endpoint: Endpoint,
    pub entry_points: Vec<EntryPoint>,
    pub ca_file: Option<PathBuf>,
}

impl Config {
    /// The file, overridden by the process's environment.
    pub fn load(file: &Path) -> anyhow::Result<Config> {
        Config::load_with(file, environment())
    }

    pub fn load_with(file: &Path, environment: impl Iterator<Item = (String, String)>) -> anyhow::Result<Config> {
        Config::from_source(Source::new(file, &read_settings(file)?, environment)?)
    }

    /// What [`Config::load`] would give if `file` held `text`.
    pub fn preview(file: &Path, text: &str) -> anyhow::Result<Config> {
        Config::from_source(Source::new(file, text, environment())?)
    }

    fn from_source(mut source: Source) -> anyhow::Result<Config> {
        let chain = chain(&mut source)?;
        let source = &source;
        let api = api(source)?;
        Ok(Config {
            data_dir: source.path("data_dir")?.unwrap_or_else(|| source.resolve("data")),
            key_file: source.path("provider.key_file")?.unwrap_or_else(|| source.resolve("provider.key")),
            overlay: overlay(source, &api)?,
            api,
            cluster: source.has_section("cluster").then(|| cluster(source)).transpose()?,
            admin_listen: source.get("admin.listen")?.unwrap_or((Ipv4Addr::LOCALHOST, 7401).into()),
            chain,
            access_ttl: duration(source, "chain.access_ttl")?.unwrap_or(Duration::from_secs(5)),
            window: Window {
                max_ahead: duration(source, "ingest.max_ahead")?.unwrap_or(Duration::from_secs(3600)),
                retention: Retention {
                    default_days: source.get("retention.default_days")?.map_or(180, NonZeroU32::get),
                    max_days: source.get("retention.max_days")?.map_or(365, NonZeroU32::get),
                    deleted_grace: duration(source, "retention.deleted_grace")?
                        .unwrap_or(Duration::from_secs(7 * 86_400)),
                },
            },
            retention_interval: duration(source, "retention.interval")?.unwrap_or(Duration::from_secs(3600)),
            log_keep: LogKeep {
                bytes: source.get("storage.log_keep")?.unwrap_or(ByteSize::mib(256)).as_u64(),
                age: duration(source, "storage.log_age")?.unwrap_or(Duration::from_secs(86_400)),
            },
            spool_bytes_max: source.get("storage.spool_max")?.unwrap_or(ByteSize::gib(4)).as_u64(),
            erase_within: duration(source, "erasure.within")?.unwrap_or(Duration::from_secs(86_400)),
            memory: memory_limit(source)?,
            quotas: Quotas {
                stream_bytes: source.get("quota.stream_bytes")?.unwrap_or(ByteSize::gib(50)).as_u64(),
                owner_bytes: source.get("quota.owner_bytes")?.unwrap_or(ByteSize::gib(200)).as_u64(),
                stream_partitions: source.get("quota.stream_partitions")?.unwrap_or(PARTITIONS_MAX),
                owner_partitions: source.get("quota.owner_partitions")?.unwrap_or(25_000),
            },
            disk_reserve: source.get("disk.reserve")?.map(|ByteSize(bytes)| bytes),
            telemetry: telemetry(source)?,
        })
    }

    pub fn real_chain(&self) -> anyhow::Result<Chain> {
        real(self.chain.clone())
    }

    pub fn read_key(&self) -> anyhow::Result<SigningKey> {
        read_key(&self.key_file, "provider.key_file")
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
            SocketAddr::V4(address) if address.ip().is_unspecified() => (Ipv4Addr::LOCALHOST, address.port()).into(),
            SocketAddr::V6(address) if address.ip().is_unspecified() => (Ipv6Addr::LOCALHOST, address.port()).into(),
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
        let secret: String = text.split_whitespace().collect();
        ensure!(
            secret.chars().count() >= SECRET_CHARACTERS_MIN,
            "cluster.secret_file {file:?} has under {SECRET_CHARACTERS_MIN} characters; fill it with `openssl rand -hex 32`"
        );
        Ok(secret.into_bytes())
    }
}

impl Overlay {
    pub fn roots(&self) -> anyhow::Result<rustls::RootCertStore> {
        crate::tls::roots(self.ca_file.as_deref().map(|file| ("overlay.ca_file", file)))
    }

    pub fn tls(&self) -> anyhow::Result<rustls::ClientConfig> {
        crate::tls::client(self.ca_file.as_deref().map(|file| ("overlay.ca_file", file)))
    }
}

impl Chain {
    /// The `[chain]` section alone, for a client. With `network`, or one named by the environment, no file is needed.
    pub fn load(file: &Path, network: Option<String>) -> anyhow::Result<Chain> {
        let is_in_environment = !file.exists() && environment().any(|(name, _)| name == NETWORK_VARIABLE);
        let text = if network.is_some() || is_in_environment { String::new() } else { read_settings(file)? };
        let named = network.map(|network| (NETWORK_VARIABLE.to_owned(), network));
        real(chain(&mut Source::new(file, &text, environment().chain(named))?)?)
    }
}

fn real(chain: Option<Chain>) -> anyhow::Result<Chain> {
    let cure = "run `pombal dev`, or set it to \"polygon\", \"amoy\" or \"custom\"";
    chain.ok_or_else(|| anyhow!("chain.network is \"dev\", which has no chain; {cure}"))
}

fn environment() -> impl Iterator<Item = (String, String)> {
    let text = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
    std::env::vars_os().map(move |(name, value)| (text(name), text(value)))
}

fn read_settings(file: &Path) -> anyhow::Result<String> {
    read_text(file)
        .map_err(|error| anyhow!("cannot read the settings file {file:?}: {error}; name one with --config FILE"))
}

/// `setting` is what named the file.
pub fn read_key(file: &Path, setting: &str) -> anyhow::Result<SigningKey> {
    let text = read_text(file).map_err(|error| {
        anyhow!("cannot read the key file {file:?}: {error}; correct {setting}, or make a new key with `pombal init`")
    })?;
    let digits: String = text.split_whitespace().collect();
    digits.parse().map_err(|cause| anyhow!("{file:?} holds no key: {cause}; correct it, or {setting}"))
}

fn duration(source: &Source, key: &str) -> anyhow::Result<Option<Duration>> {
    Ok(source.get::<humantime::Duration>(key)?.map(Into::into))
}

fn memory_limit(source: &Source) -> anyhow::Result<Memory> {
    let Some(ByteSize(bytes)) = source.get("memory.limit")? else { return Ok(memory::default_limit(Path::new("/"))) };
    let least = ByteSize(Memory::MIN.bytes() as u64);
    Memory::new(bytes).ok_or_else(|| source.invalid("memory.limit", format!("it is under {least}")))
}

fn telemetry(source: &Source) -> anyhow::Result<Telemetry> {
    let logs_json = match source.get::<String>("log.format")?.as_deref() {
        None | Some("text") => false,
        Some("json") => true,
        Some(_) => return Err(source.invalid("log.format", "no such format")),
    };
    let sample_ratio = source.get("traces.sample_ratio")?.unwrap_or(0.01);
    if !(0.0..=1.0).contains(&sample_ratio) {
        return Err(source.invalid("traces.sample_ratio", "it is not between 0 and 1"));
    }
    Ok(Telemetry {
        logs_json,
        otlp_endpoint: source.get("traces.otlp_endpoint")?.map(|HttpUrl(url)| url),
        sample_ratio,
    })
}

fn certificate(source: &Source, public_url: &BaseUrl) -> anyhow::Result<Option<Certificate>> {
    let (cert, key) = (source.path("api.tls_cert")?, source.path("api.tls_key")?);
    let has_files = cert.is_some() || key.is_some();
    let certificate = match source.get::<String>("api.acme_email")? {
        Some(_) if has_files => {
            return Err(source.error("api.acme_email", "and api.tls_cert exclude each other; keep one"));
        }
        Some(email) if !email.contains('@') => return Err(source.invalid("api.acme_email", "it is no e-mail address")),
        Some(email) => {
            let needs_name =
                || source.error("api.public_url", "has no host name, which api.acme_email needs; give it one");
            let domain = public_url.domain().ok_or_else(needs_name)?.to_owned();
            Certificate::Acme { email, directory: source.required::<HttpUrl>("api.acme_directory")?.0, domain }
        }
        None if has_files => Certificate::Files(TlsFiles {
            cert: source.require("api.tls_cert", cert)?,
            key: source.require("api.tls_key", key)?,
        }),
        None => return Ok(None),
    };
    if !public_url.is_https() {
        return Err(source.error("api.public_url", "is http, but api.tls_cert or api.acme_email is set; make it https"));
    }
    Ok(Some(certificate))
}

fn api(source: &Source) -> anyhow::Result<Api> {
    let public_url: BaseUrl = source.required("api.public_url")?;
    let certificate = certificate(source, &public_url)?;
    Ok(Api {
        listen: source.required("api.listen")?,
        public_url,
        shared_url: source.get("api.shared_url")?,
        certificate,
        signed_reads: source.get("api.signed_reads")?.unwrap_or(true),
        serve_stale: source.get("api.serve_stale")?.unwrap_or(false),
    })
}

fn overlay(source: &Source, api: &Api) -> anyhow::Result<Overlay> {
    if !source.get("overlay.allow_plain_public")?.unwrap_or(false) && !api.public_url.suits_browsers() {
        let problem = "is plain http on a public host, where browsers' messages would be lost; use https, or set \
                       overlay.allow_plain_public = true";
        return Err(source.error("api.public_url", problem));
    }
    let entry_points = source.list("overlay.entry_points", values::entry_point)?;
    Ok(Overlay {
        endpoint: api.public_url.endpoint().map_err(|cause| source.invalid("api.public_url", cause))?,
        entry_points: source.require("overlay.entry_points", entry_points)?,
        ca_file: source.path("overlay.ca_file")?,
    })
}

fn cluster(source: &Source) -> anyhow::Result<Cluster> {
    let peers = source.list("cluster.peers", |value| scalar(value).map(|HostPort(peer)| peer))?;
    let peers = source.require("cluster.peers", peers)?;
    if let Some(twice) = peers.iter().find(|peer| peers.iter().filter(|other| other == peer).count() > 1) {
        return Err(source.error("cluster.peers", format!("lists {twice} twice; list each voter once")));
    }
    Ok(Cluster {
        listen: source.required("cluster.listen")?,
        advertise: source.required::<HostPort>("cluster.advertise")?.0,
        peers,
        secret_file: source.path("cluster.secret_file")?,
    })
}

/// Also fills in what the network's name stands for.
fn chain(source: &mut Source) -> anyhow::Result<Option<Chain>> {
    let network: String = source.required("chain.network")?;
    let defaults = networks::defaults(&network).ok_or_else(|| source.invalid("chain.network", "no such network"))?;
    source.fall_back_to(Source::new(Path::new(&network), defaults, std::iter::empty())?);
    if network == "dev" {
        return Ok(None);
    }
    let rpc_urls = source.list("chain.rpc_urls", |value| scalar(value).map(|HttpUrl(url)| url))?;
    Ok(Some(Chain {
        is_public: network != "custom",
        chain_id: source.required("chain.chain_id")?,
        stream_registry: source.required("chain.stream_registry")?,
        storage_registry: source.required("chain.storage_registry")?,
        node_registry: source.required("chain.node_registry")?,
        rpc_urls: source.require("chain.rpc_urls", rpc_urls)?,
        from_block: source.get("chain.from_block")?.unwrap_or(0),
        max_head_age: duration(source, "chain.max_head_age")?,
    }))
}
