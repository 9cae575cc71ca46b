//! A certificate from files, read again when they change.

use std::{sync::Arc, time::Duration};

use anyhow::anyhow;
use futures::FutureExt;
use parking_lot::RwLock;
use rustls::{
    pki_types::{PrivateKeyDer, pem::PemObject},
    server::{ClientHello, ResolvesServerCert},
    sign::CertifiedKey,
};

use super::{Source, certificates, provider, read_pem, report_expiry};
use crate::config::TlsFiles;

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
    let chain = certificates("api.tls_cert", &files.cert)?;
    let key = PrivateKeyDer::from_pem_slice(&read_pem("api.tls_key", &files.key)?)
        .map_err(|_| anyhow!("{:?} holds no private key; set api.tls_key to an unencrypted PEM file", files.key))?;
    CertifiedKey::from_der(chain, key, &provider())
        .map_err(|error| anyhow!("api.tls_cert and api.tls_key cannot be used ({error}); give a matching pair"))
}

pub(super) fn start(files: TlsFiles) -> anyhow::Result<Source> {
    let first = load(&files)?;
    report_expiry(&first.cert[0]);
    let current = Arc::new(Current(RwLock::new(first.into())));
    Ok((current.clone(), follow(files, current).boxed()))
}

async fn follow(files: TlsFiles, current: Arc<Current>) {
    let mut failures = 0u32;
    loop {
        tokio::time::sleep(LOOK_INTERVAL).await;
        let (files, served) = (files.clone(), current.0.read().clone());
        // Parsing a key is costly enough to show on an idle member.
        let look =
            move || (certificates("api.tls_cert", &files.cert)? != served.cert).then(|| load(&files)).transpose();
        let Ok(loaded) = tokio::task::spawn_blocking(look).await else { continue };
        failures = if loaded.is_ok() { 0 } else { failures.saturating_add(1) };
        match loaded {
            Ok(Some(new)) => {
                report_expiry(&new.cert[0]);
                *current.0.write() = new.into();
                tracing::info!("serving a new certificate");
            }
            // The first failure may fall between the writing of the two files.
            Err(cause) if failures == 2 => tracing::warn!("keeping the old certificate: {cause}"),
            _ => {}
        }
    }
}
