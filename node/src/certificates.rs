//! Reading certificates from the files that settings name, and checking them.

use std::path::Path;

use anyhow::{Context, anyhow, ensure};
use pombal_client::tls::{self, provider};
use rustls::{
    ClientConfig, RootCertStore,
    client::{WebPkiServerVerifier, danger::ServerCertVerifier},
    pki_types::{CertificateDer, UnixTime, pem::PemObject},
};

use crate::text::{is_blank, read_text};

pub fn read_pem(setting: &str, path: &Path) -> anyhow::Result<Vec<u8>> {
    let text = read_text(path).map_err(|error| anyhow!("cannot read {path:?}: {error}; check {setting}"))?;
    Ok(text
        .split(['\r', '\n'])
        .map(|line| line.trim_matches(is_blank))
        .filter(|line| !line.is_empty())
        .flat_map(|line| [line, "\n"])
        .collect::<String>()
        .into_bytes())
}

pub fn read_certificates(setting: &str, path: &Path) -> anyhow::Result<Vec<CertificateDer<'static>>> {
    let found: Vec<_> =
        CertificateDer::pem_slice_iter(&read_pem(setting, path)?).collect::<Result<_, _>>().unwrap_or_default();
    ensure!(!found.is_empty(), "{path:?} holds no certificate; set {setting} to a PEM file");
    Ok(found)
}

/// Seconds since the epoch.
pub fn expiry(certificate: &CertificateDer<'_>) -> Option<i64> {
    Some(x509_parser::parse_x509_certificate(certificate).ok()?.1.validity().not_after.timestamp())
}

pub fn report_expiry(certificate: &CertificateDer<'_>) {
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

/// The system's authorities, and those in a file. The file comes with the setting that names it.
pub fn roots(ca_file: Option<(&str, &Path)>) -> anyhow::Result<RootCertStore> {
    let mut roots = tls::system_roots();
    if let Some((setting, path)) = ca_file {
        for certificate in read_certificates(setting, path)? {
            roots.add(certificate).with_context(|| format!("{path:?} holds a bad certificate; check {setting}"))?;
        }
    }
    Ok(roots)
}

/// A client that trusts [`roots`].
pub fn client(ca_file: Option<(&str, &Path)>) -> anyhow::Result<ClientConfig> {
    Ok(tls::config(roots(ca_file)?)?)
}
