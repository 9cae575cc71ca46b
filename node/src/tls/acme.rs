//! A certificate for the member's own name, ordered and renewed by ACME with the TLS-ALPN-01 challenge.

use std::{io, path::PathBuf, sync::Arc};

use async_trait::async_trait;
use futures::{FutureExt, StreamExt};
use pombal_proto::keccak256;
use rustls::pki_types::{CertificateDer, pem::PemObject};
use rustls_acme::{AccountCache, AcmeConfig, CertCache, EventOk};
use tokio::{fs, io::AsyncWriteExt};
use url::Url;

use super::{Source, client, report_expiry};

pub(super) fn start(email: &str, directory: &Url, domain: &str, folder: PathBuf) -> anyhow::Result<Source> {
    let config = AcmeConfig::new_with_client_config([domain], Arc::new(client(None)?));
    let mut state = config.directory(directory).contact_push(format!("mailto:{email}")).cache(Keep(folder)).state();
    let resolver = state.resolver();
    let upkeep = async move {
        while let Some(event) = state.next().await {
            match event {
                Ok(EventOk::DeployedNewCert) => tracing::info!("serving a new certificate"),
                Ok(_) => {}
                Err(cause) => {
                    let cause = cause.to_string();
                    tracing::warn!(
                        ?cause,
                        "cannot get a certificate yet; port 443 of api.public_url's host must reach this member"
                    );
                }
            }
        }
    };
    Ok((resolver, upkeep.boxed()))
}

/// The account and the certificate, kept across restarts because authorities limit how many they issue.
struct Keep(PathBuf);

impl Keep {
    fn path(&self, kind: &str, names: &[String], directory: &str) -> PathBuf {
        let digest = keccak256(format!("{} {directory}", names.join(" ")).as_bytes());
        self.0.join(format!("{kind}-{}", hex::encode(&digest[..8])))
    }

    async fn write(&self, path: PathBuf, secret: &[u8]) -> io::Result<()> {
        fs::create_dir_all(&self.0).await?;
        let draft = path.with_extension("new");
        let mut file = fs::File::options().write(true).create(true).truncate(true).mode(0o600).open(&draft).await?;
        file.write_all(secret).await?;
        file.sync_all().await?;
        fs::rename(draft, path).await
    }
}

async fn read(path: PathBuf) -> io::Result<Option<Vec<u8>>> {
    match fs::read(path).await {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

fn report(pem: &[u8]) {
    CertificateDer::from_pem_slice(pem).iter().for_each(report_expiry);
}

#[async_trait]
impl CertCache for Keep {
    type EC = io::Error;

    async fn load_cert(&self, domains: &[String], directory: &str) -> io::Result<Option<Vec<u8>>> {
        Ok(read(self.path("certificate", domains, directory)).await?.inspect(|pem| report(pem)))
    }

    async fn store_cert(&self, domains: &[String], directory: &str, pem: &[u8]) -> io::Result<()> {
        report(pem);
        self.write(self.path("certificate", domains, directory), pem).await
    }
}

#[async_trait]
impl AccountCache for Keep {
    type EA = io::Error;

    async fn load_account(&self, contact: &[String], directory: &str) -> io::Result<Option<Vec<u8>>> {
        read(self.path("account", contact, directory)).await
    }

    async fn store_account(&self, contact: &[String], directory: &str, key: &[u8]) -> io::Result<()> {
        self.write(self.path("account", contact, directory), key).await
    }
}
