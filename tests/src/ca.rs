//! A certificate authority that lives as long as one testbed.

use std::path::{Path, PathBuf};

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa, KeyPair};
use rustls::{ClientConfig, RootCertStore};

pub struct Ca {
    issuer: CertifiedIssuer<'static, KeyPair>,
    /// The root certificate, as PEM.
    pub file: PathBuf,
}

/// Of the kind that a member orders by ACME. rcgen's default, P-384, would add milliseconds to every handshake.
fn new_key() -> Result<KeyPair, rcgen::Error> {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)
}

impl Ca {
    pub fn create(file: PathBuf) -> anyhow::Result<Ca> {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, "Pombal testbed CA");
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let issuer = CertifiedIssuer::self_signed(params, new_key()?)?;
        std::fs::write(&file, issuer.pem())?;
        Ok(Ca { issuer, file })
    }

    /// Writes `cert.pem` and `key.pem`, valid for loopback, into `folder`.
    pub fn issue(&self, folder: &Path) -> anyhow::Result<()> {
        self.issue_for(folder, &["localhost", "127.0.0.1"])
    }

    pub fn issue_for(&self, folder: &Path, names: &[&str]) -> anyhow::Result<()> {
        let mut params = CertificateParams::new(names.iter().map(|&name| name.to_owned()).collect::<Vec<_>>())?;
        params.distinguished_name.push(DnType::CommonName, "localhost");
        params.extended_key_usages.push(ExtendedKeyUsagePurpose::ServerAuth);
        let key = new_key()?;
        std::fs::write(folder.join("cert.pem"), params.signed_by(&key, &self.issuer)?.pem())?;
        std::fs::write(folder.join("key.pem"), key.serialize_pem())?;
        Ok(())
    }

    /// Trusts this authority alone.
    pub fn client_config(&self) -> ClientConfig {
        let mut roots = RootCertStore::empty();
        roots.add(self.issuer.der().clone()).expect("our own root is valid");
        let mut config = pombal_client::tls::config(roots).expect("ring supports the default versions");
        // So that every connection sees the certificate.
        config.resumption = rustls::client::Resumption::disabled();
        config
    }
}
