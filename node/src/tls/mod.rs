//! TLS towards the outside world. TLS between members is the cluster crate's own.

mod acme;
mod files;

use std::{path::Path, sync::Arc};

use anyhow::{Context, anyhow, ensure};
use bytes::Bytes;
use futures::future::BoxFuture;
use http_body_util::Full;
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::{TokioExecutor, TokioTimer},
};
use rustls::{
    ClientConfig, RootCertStore, ServerConfig,
    client::{WebPkiServerVerifier, danger::ServerCertVerifier},
    crypto::CryptoProvider,
    pki_types::{CertificateDer, UnixTime, pem::PemObject},
    server::ResolvesServerCert,
};

pub use self::files::load;
use crate::config::{Certificate, Config, read_text};

/// A connection that agrees on it is the certificate authority's check, and ends with the handshake.
pub const ACME_PROTOCOL: &[u8] = b"acme-tls/1";

/// What picks the certificate, and the task behind it.
type Source = (Arc<dyn ResolvesServerCert>, BoxFuture<'static, ()>);

#[expect(deprecated, reason = "ring lacks post-quantum key exchange, but needs no C toolchain beyond cc")]
fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

fn read_pem(setting: &str, path: &Path) -> anyhow::Result<Vec<u8>> {
    let text = read_text(path).map_err(|error| anyhow!("cannot read {path:?}: {error}; check {setting}"))?;
    Ok(text.lines().flat_map(|line| [line.trim(), "\n"]).collect::<String>().into_bytes())
}

fn certificates(setting: &str, path: &Path) -> anyhow::Result<Vec<CertificateDer<'static>>> {
    let found: Vec<_> =
        CertificateDer::pem_slice_iter(&read_pem(setting, path)?).collect::<Result<_, _>>().unwrap_or_default();
    ensure!(!found.is_empty(), "{path:?} holds no certificate; set {setting} to a PEM file");
    Ok(found)
}

/// The API's side of TLS, and the task that keeps its certificate fresh.
pub fn server(config: &Config) -> anyhow::Result<Option<(Arc<ServerConfig>, BoxFuture<'static, ()>)>> {
    let mut protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    let (resolver, upkeep) = match &config.api.certificate {
        None => return Ok(None),
        Some(Certificate::Files(files)) => files::start(files.clone())?,
        Some(Certificate::Acme { email, directory, domain }) => {
            protocols.push(ACME_PROTOCOL.to_vec());
            acme::start(email, directory, domain, config.data_dir.join("acme"))?
        }
    };
    let builder = ServerConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
    let mut server = builder.with_no_client_auth().with_cert_resolver(resolver);
    server.alpn_protocols = protocols;
    Ok(Some((Arc::new(server), upkeep)))
}

/// Seconds since the epoch.
pub fn expiry(certificate: &CertificateDer<'_>) -> Option<i64> {
    Some(x509_parser::parse_x509_certificate(certificate).ok()?.1.validity().not_after.timestamp())
}

fn report_expiry(certificate: &CertificateDer<'_>) {
    if let Some(seconds) = expiry(certificate) {
        metrics::gauge!("pombal_tls_certificate_expiry_timestamp_seconds").set(seconds as f64);
    }
}

/// Whether a client with these roots would accept the chain for `host` now.
pub fn verify(chain: &[CertificateDer<'_>], host: &str, roots: RootCertStore) -> anyhow::Result<()> {
    let verifier = WebPkiServerVerifier::builder_with_provider(roots.into(), provider()).build()?;
    let (leaf, rest) = chain.split_first().context("there is no certificate")?;
    Ok(verifier.verify_server_cert(leaf, rest, &host.try_into()?, &[], UnixTime::now()).map(drop)?)
}

/// The system's authorities, or Mozilla's where the system has none, and those in a file that a setting names.
pub fn roots(ca_file: Option<(&str, &Path)>) -> anyhow::Result<RootCertStore> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    if roots.is_empty() {
        roots.extend(webpki_roots::TLS_SERVER_ROOTS.iter().cloned());
    }
    if let Some((setting, path)) = ca_file {
        for certificate in certificates(setting, path)? {
            roots.add(certificate).with_context(|| format!("{path:?} holds a bad certificate; check {setting}"))?;
        }
    }
    Ok(roots)
}

pub fn client(ca_file: Option<(&str, &Path)>) -> anyhow::Result<ClientConfig> {
    let builder = ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
    Ok(builder.with_root_certificates(roots(ca_file)?).with_no_client_auth())
}

pub type HttpClient = Client<HttpsConnector<HttpConnector>, Full<Bytes>>;

/// It follows no redirect.
pub fn http_client(tls: ClientConfig) -> HttpClient {
    let connector = HttpsConnectorBuilder::new().with_tls_config(tls).https_or_http().enable_all_versions().build();
    Client::builder(TokioExecutor::new()).pool_timer(TokioTimer::new()).build(connector)
}
