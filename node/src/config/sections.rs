//! From the flat table of keys to a [`Config`]: each setting's default, and the checks that span several settings.

use std::{fmt::Display, net::Ipv4Addr, num::NonZeroU32, path::Path, str::FromStr, time::Duration};

use bytesize::ByteSize;
use pombal_client::{BaseUrl, HttpUrl};
use pombal_cluster::LogKeep;
use pombal_proto::{limits::PARTITIONS_MAX, memory::Memory};

use super::{
    Api, Bucket, Certificate, Chain, Cluster, Config, Overlay, POLL_INTERVAL, Telemetry, TlsFiles, memory, networks,
    source::{Source, scalar},
    values::{self, HostPort},
};
use crate::policy::{backfill, ingest::Window, quota::Quotas, retention::Retention};

impl Config {
    pub(super) fn from_source(mut source: Source) -> anyhow::Result<Config> {
        let chain = chain(&mut source)?;
        let source = &source;
        let api = api(source)?;
        let data_dir = source.path("data_dir")?.unwrap_or_else(|| source.resolve("data"));
        Ok(Config {
            bucket: source.has_section("bucket").then(|| Bucket::from_source(source, &data_dir)).transpose()?,
            data_dir,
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
            backfill: backfill::Settings {
                is_enabled: source.get("backfill.enabled")?.unwrap_or(true),
                compare_interval: duration(source, "backfill.compare_interval")?
                    .unwrap_or(Duration::from_secs(12 * 3600)),
            },
            retention_interval: duration(source, "retention.interval")?.unwrap_or(Duration::from_secs(3600)),
            log_keep: LogKeep {
                bytes: source.get("storage.log_keep")?.unwrap_or(ByteSize::mib(256)).as_u64(),
                age: duration(source, "storage.log_age")?.unwrap_or(Duration::from_secs(86_400)),
            },
            spool_bytes_max: source.get("storage.spool_max")?.unwrap_or(ByteSize::gib(4)).as_u64(),
            erase_within: duration(source, "erasure.within")?.unwrap_or(Duration::from_secs(86_400)),
            memory: memory_limit(source)?,
            quotas: quotas(source)?,
            disk_reserve: source.get("disk.reserve")?.map(|ByteSize(bytes)| bytes),
            telemetry: telemetry(source)?,
        })
    }
}

fn duration(source: &Source, key: &str) -> anyhow::Result<Option<Duration>> {
    Ok(source.get::<humantime::Duration>(key)?.map(Into::into))
}

fn quotas(source: &Source) -> anyhow::Result<Quotas> {
    let bytes = |key, default| anyhow::Ok(quota(source, key, default, ByteSize(u64::MAX))?.as_u64());
    Ok(Quotas {
        stream_bytes: bytes("quota.stream_bytes", ByteSize::gib(50))?,
        owner_bytes: bytes("quota.owner_bytes", ByteSize::gib(200))?,
        stream_partitions: quota(source, "quota.stream_partitions", PARTITIONS_MAX, u32::MAX)?,
        owner_partitions: quota(source, "quota.owner_partitions", 25_000, u32::MAX)?,
    })
}

/// People write 0 for "no limit". It is refused, since it would drop every message.
fn quota<T: FromStr<Err: Display> + Default + PartialEq>(
    source: &Source,
    key: &str,
    default: T,
    unlimited: T,
) -> anyhow::Result<T> {
    if source.get::<String>(key)?.is_some_and(|text| text.eq_ignore_ascii_case("unlimited")) {
        return Ok(unlimited);
    }
    match source.get(key)?.unwrap_or(default) {
        zero if zero == T::default() => {
            Err(source.error(key, r#"is 0, so nothing would be stored; for no limit, write "unlimited""#))
        }
        limit => Ok(limit),
    }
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
    let cert = source.path("api.tls_cert")?;
    let key = source.path("api.tls_key")?;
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
    Ok(Overlay {
        endpoint: api.public_url.endpoint().map_err(|cause| source.invalid("api.public_url", cause))?,
        entry_points: entry_points(source)?,
        ca_file: source.path("overlay.ca_file")?,
    })
}

pub fn entry_points(source: &Source) -> anyhow::Result<Vec<pombal_overlay::EntryPoint>> {
    source.require("overlay.entry_points", source.list("overlay.entry_points", values::entry_point)?)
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
pub fn chain(source: &mut Source) -> anyhow::Result<Option<Chain>> {
    let network: String = source.required("chain.network")?;
    let defaults = networks::defaults(&network).ok_or_else(|| source.invalid("chain.network", "no such network"))?;
    source.fall_back_to(&defaults)?;
    if network == "dev" {
        return Ok(None);
    }
    let rpc_urls = source.list("chain.rpc_urls", |value| scalar(value).map(|HttpUrl(url)| url))?;
    let poll_interval = duration(source, "chain.poll_interval")?.unwrap_or(POLL_INTERVAL);
    if poll_interval.is_zero() {
        return Err(source.invalid("chain.poll_interval", "it is zero"));
    }
    let settings = pombal_chain::Settings {
        chain_id: source.required("chain.chain_id")?,
        stream_registry: source.required("chain.stream_registry")?,
        storage_registry: source.required("chain.storage_registry")?,
        node_registry: source.required("chain.node_registry")?,
        rpc_urls: source.require("chain.rpc_urls", rpc_urls)?,
        graph_url: source.get("chain.graph_url")?.map(|HttpUrl(url)| url),
        from_block: source.get("chain.from_block")?.unwrap_or(0),
        max_head_age: duration(source, "chain.max_head_age")?,
        calls_per_second: source.get("chain.calls_per_second")?,
    };
    Ok(Some(Chain { is_public: network != "custom", poll_interval, settings }))
}
