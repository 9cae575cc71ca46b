//! The API's side of TLS. TLS between members is the cluster crate's own.

mod acme;
mod files;

use std::sync::Arc;

use futures::{FutureExt, future::BoxFuture};
use pombal_cluster::worker::Workers;
use rustls::ServerConfig;

pub use self::files::load;
use self::{acme::RenewCertificate, files::ReloadCertificate};
use crate::config::{Certificate, Config};

/// A connection that agrees on it is the certificate authority's check, and ends with the handshake.
pub const ACME_PROTOCOL: &[u8] = b"acme-tls/1";

/// The worker that keeps the certificate fresh.
pub enum CertificateWorker {
    Files(ReloadCertificate),
    Acme(Box<RenewCertificate>),
}

impl CertificateWorker {
    pub fn run(self, workers: &Workers) -> BoxFuture<'static, ()> {
        match self {
            CertificateWorker::Files(worker) => workers.run(worker).boxed(),
            CertificateWorker::Acme(worker) => workers.run(*worker).boxed(),
        }
    }
}

/// `None` for plain HTTP.
pub fn server(config: &Config) -> anyhow::Result<Option<(Arc<ServerConfig>, CertificateWorker)>> {
    let mut protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    let (resolver, worker) = match &config.api.certificate {
        None => return Ok(None),
        Some(Certificate::Files(files)) => {
            let worker = ReloadCertificate::new(files.clone())?;
            (worker.resolver(), CertificateWorker::Files(worker))
        }
        Some(Certificate::Acme { email, directory, domain }) => {
            protocols.push(ACME_PROTOCOL.to_vec());
            let worker = RenewCertificate::new(email, directory, domain, config.data_dir.join("acme"))?;
            (worker.resolver(), CertificateWorker::Acme(worker.into()))
        }
    };
    let builder = ServerConfig::builder_with_provider(pombal_client::tls::provider());
    let mut server = builder.with_safe_default_protocol_versions()?.with_no_client_auth().with_cert_resolver(resolver);
    server.alpn_protocols = protocols;
    Ok(Some((Arc::new(server), worker)))
}
