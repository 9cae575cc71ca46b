//! A certificate for the member's own name, ordered and renewed by ACME with the TLS-ALPN-01 challenge.

use std::{io, path::PathBuf, sync::Arc};

use async_trait::async_trait;
use futures::StreamExt;
use pombal_cluster::worker::{WorkError, Worked, Worker};
use pombal_proto::keccak256;
use rustls::{
    pki_types::{CertificateDer, pem::PemObject},
    server::ResolvesServerCert,
};
use rustls_acme::{AccountCache, AcmeConfig, AcmeState, CertCache, EventOk};
use tokio::{fs, io::AsyncWriteExt};
use url::Url;

use crate::certificates::{self, report_expiry};

pub struct RenewCertificate {
    acme: AcmeState<io::Error>,
    /// The library orders and renews by itself, while it is waited on. This is what it last reported.
    outcome: Option<Result<EventOk, String>>,
}

impl RenewCertificate {
    pub fn new(email: &str, directory: &Url, domain: &str, folder: PathBuf) -> anyhow::Result<RenewCertificate> {
        let config = AcmeConfig::new_with_client_config([domain], Arc::new(certificates::client(None)?));
        let acme =
            config.directory(directory).contact_push(format!("mailto:{email}")).cache(AcmeFolder(folder)).state();
        Ok(RenewCertificate { acme, outcome: None })
    }

    pub fn resolver(&self) -> Arc<dyn ResolvesServerCert> {
        self.acme.resolver()
    }
}

impl Worker for RenewCertificate {
    const NAME: &'static str = "renew certificate";

    async fn wait(&mut self) {
        let Some(event) = self.acme.next().await else { return std::future::pending().await };
        self.outcome = Some(event.map_err(|cause| cause.to_string()));
    }

    async fn work(&mut self) -> Result<Worked, WorkError> {
        match self.outcome.take() {
            Some(Ok(EventOk::DeployedNewCert)) => tracing::info!("serving a new certificate"),
            Some(Ok(EventOk::DeployedCachedCert)) => {}
            Some(Ok(_)) | None => return Ok(Worked::Nothing),
            Some(Err(cause)) => {
                tracing::warn!(
                    ?cause,
                    "cannot get a certificate yet; port 443 of api.public_url's host must reach this member"
                );
                return Err(cause.into());
            }
        }
        Ok(Worked::Done)
    }
}

/// The account and the certificate, kept across restarts because authorities limit how many they issue.
struct AcmeFolder(PathBuf);

impl AcmeFolder {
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
impl CertCache for AcmeFolder {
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
impl AccountCache for AcmeFolder {
    type EA = io::Error;

    async fn load_account(&self, contact: &[String], directory: &str) -> io::Result<Option<Vec<u8>>> {
        read(self.path("account", contact, directory)).await
    }

    async fn store_account(&self, contact: &[String], directory: &str, key: &[u8]) -> io::Result<()> {
        self.write(self.path("account", contact, directory), key).await
    }
}
