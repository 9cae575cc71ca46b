//! A certificate from files, read again when they change.

use std::{sync::Arc, time::Duration};

use anyhow::anyhow;
use parking_lot::RwLock;
use pombal_client::tls::provider;
use pombal_cluster::worker::{WorkError, Worked, Worker};
use rustls::{
    pki_types::{PrivateKeyDer, pem::PemObject},
    server::{ClientHello, ResolvesServerCert},
    sign::CertifiedKey,
};

use crate::{
    certificates::{read_certificates, read_pem, report_expiry},
    config::TlsFiles,
};

/// The contents are compared, since file times say little where a link is swapped, as in a Kubernetes volume.
const LOOK_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Debug)]
struct Current(RwLock<Arc<CertifiedKey>>);

impl ResolvesServerCert for Current {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        Some(self.0.read().clone())
    }
}

pub fn load(files: &TlsFiles) -> anyhow::Result<CertifiedKey> {
    let chain = read_certificates("api.tls_cert", &files.cert)?;
    let key = PrivateKeyDer::from_pem_slice(&read_pem("api.tls_key", &files.key)?)
        .map_err(|_| anyhow!("{:?} holds no private key; set api.tls_key to an unencrypted PEM file", files.key))?;
    CertifiedKey::from_der(chain, key, &provider())
        .map_err(|error| anyhow!("api.tls_cert and api.tls_key cannot be used ({error}); give a matching pair, with the member's own certificate first"))
}

pub struct ReloadCertificate {
    files: TlsFiles,
    current: Arc<Current>,
    failures_in_a_row: u32,
}

impl ReloadCertificate {
    pub fn new(files: TlsFiles) -> anyhow::Result<ReloadCertificate> {
        let first = load(&files)?;
        report_expiry(&first.cert[0]);
        Ok(ReloadCertificate { files, current: Arc::new(Current(RwLock::new(first.into()))), failures_in_a_row: 0 })
    }

    pub fn resolver(&self) -> Arc<dyn ResolvesServerCert> {
        self.current.clone()
    }
}

impl Worker for ReloadCertificate {
    const NAME: &'static str = "reload certificate";

    async fn wait(&mut self) {
        tokio::time::sleep(LOOK_INTERVAL).await;
    }

    async fn work(&mut self) -> Result<Worked, WorkError> {
        let files = self.files.clone();
        let served = self.current.0.read().clone();
        // Parsing a key is costly enough to show on an idle member.
        let look =
            move || (read_certificates("api.tls_cert", &files.cert)? != served.cert).then(|| load(&files)).transpose();
        let loaded = tokio::task::spawn_blocking(look).await?;
        self.failures_in_a_row = if loaded.is_ok() { 0 } else { self.failures_in_a_row.saturating_add(1) };
        // The first failure may fall between the writing of the two files.
        if let (Err(cause), 2) = (&loaded, self.failures_in_a_row) {
            tracing::warn!("keeping the old certificate: {cause}");
        }
        if let Some(new) = loaded? {
            report_expiry(&new.cert[0]);
            *self.current.0.write() = new.into();
            tracing::info!("serving a new certificate");
        }
        Ok(Worked::Done)
    }
}
