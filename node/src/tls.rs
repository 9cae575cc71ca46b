//! TLS towards the outside world. TLS between members is the cluster crate's own.

use std::{path::Path, sync::Arc};

use anyhow::{Context, anyhow, ensure};
use bytes::Bytes;
use http_body_util::Full;
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::{TokioExecutor, TokioTimer},
};
use rustls::{
    ClientConfig, RootCertStore, ServerConfig,
    crypto::CryptoProvider,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};

use crate::config::{TlsFiles, read_text};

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

pub fn server(files: &TlsFiles) -> anyhow::Result<Arc<ServerConfig>> {
    let chain = certificates("api.tls_cert", &files.cert)?;
    let key = PrivateKeyDer::from_pem_slice(&read_pem("api.tls_key", &files.key)?)
        .map_err(|_| anyhow!("{:?} holds no private key; set api.tls_key to an unencrypted PEM file", files.key))?;
    let mut config = ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(chain, key)
        .map_err(|error| anyhow!("api.tls_cert and api.tls_key cannot be used ({error}); give a matching pair"))?;
    config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    Ok(Arc::new(config))
}

/// Trusts the system's authorities, or Mozilla's where the system has none, and those in a file that a setting names.
pub fn client(ca_file: Option<(&str, &Path)>) -> anyhow::Result<ClientConfig> {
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
    let builder = ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
    Ok(builder.with_root_certificates(roots).with_no_client_auth())
}

pub type HttpClient = Client<HttpsConnector<HttpConnector>, Full<Bytes>>;

/// It follows no redirect.
pub fn http_client(tls: ClientConfig) -> HttpClient {
    let connector = HttpsConnectorBuilder::new().with_tls_config(tls).https_or_http().enable_all_versions().build();
    Client::builder(TokioExecutor::new()).pool_timer(TokioTimer::new()).build(connector)
}
