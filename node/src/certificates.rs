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
    // Files that are joined with `cat` run together if the first does not end in a line break.
    Ok(text
        .replace("-----BEGIN ", "\n-----BEGIN ")
        .replace("-----END ", "\n-----END ")
        .split(['\r', '\n'])
        .map(|line| line.trim_matches(is_blank))
        .filter(|line| !line.is_empty())
        .flat_map(|line| [line, "\n"])
        .collect::<String>()
        .into_bytes())
}

pub fn read_certificates(setting: &str, path: &Path) -> anyhow::Result<Vec<CertificateDer<'static>>> {
    let pem = read_pem(setting, path)?;
    let found: Vec<_> = CertificateDer::pem_slice_iter(&pem).map_while(Result::ok).collect();
    // The parser passes over what it does not recognise, and a chain that lacks a link fails only in clients.
    let markers = String::from_utf8_lossy(&pem).matches("CERTIFICATE-----").count();
    ensure!(markers > 0, "{path:?} holds no certificate; set {setting} to a PEM file");
    ensure!(
        markers == 2 * found.len(),
        "{path:?} has a certificate that is cut short or is not plain PEM; give {setting} whole ones, each between \
         BEGIN CERTIFICATE and END CERTIFICATE lines"
    );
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

#[cfg(test)]
mod tests {
    use super::*;

    const LEAF: &str = "-----BEGIN CERTIFICATE-----\nAQID\n-----END CERTIFICATE-----";
    const INTERMEDIATE: &str = "-----BEGIN CERTIFICATE-----\nBAUG\n-----END CERTIFICATE-----";

    fn read(text: &str) -> anyhow::Result<Vec<Vec<u8>>> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, text).unwrap();
        Ok(read_certificates("api.tls_cert", file.path())?.iter().map(|it| it.to_vec()).collect())
    }

    #[test]
    fn a_chain_is_read_whole_however_its_files_were_joined() {
        let key = "-----BEGIN PRIVATE KEY-----\nBwgJ\n-----END PRIVATE KEY-----";
        for between in ["", " ", "\n", "\r\n\r\n", "\u{feff}", "Bag Attributes\n  subject=CN = R11\n", key] {
            assert_eq!(read(&format!("{LEAF}{between}{INTERMEDIATE}")).unwrap(), [[1, 2, 3], [4, 5, 6]], "{between:?}");
        }
    }

    #[test]
    fn a_chain_with_an_unreadable_link_is_refused() {
        for broken in [
            &INTERMEDIATE[..30],
            &INTERMEDIATE[5..],
            &INTERMEDIATE.replace("BAUG", "B!UG"),
            &INTERMEDIATE.replace('\n', " "),
            &INTERMEDIATE.replace(" CERT", " TRUSTED CERT"),
        ] {
            let refusal = read(&format!("{LEAF}\n{broken}\n")).unwrap_err().to_string();
            assert!(refusal.contains("cut short or is not plain PEM"), "{broken:?}: {refusal}");
        }
    }
}
