//! A certificate for the member's own name, ordered and renewed by ACME with the TLS-ALPN-01 challenge.
//!
//! The library would try a failed order again within seconds, and would wait for ever for an authority that does not
//! answer. So after either we drop its state, and begin again later from what is in the folder.

use std::{collections::HashMap, io, path::PathBuf, sync::Arc, time::Duration};

use async_trait::async_trait;
use futures::StreamExt;
use parking_lot::{Mutex, RwLock};
use pombal_cluster::worker::{WorkError, Worked, Worker};
use pombal_proto::keccak256;
use rustls::{
    pki_types::{CertificateDer, pem::PemObject},
    server::{ClientHello, ResolvesServerCert},
    sign::CertifiedKey,
};
use rustls_acme::{AccountCache, AcmeConfig, AcmeState, CertCache, EventError, EventOk, ResolvesServerCertAcme};
use tokio::{
    fs,
    time::{sleep, timeout},
};
use url::Url;

use crate::certificates::{self, report_expiry};

const FIRST_RETRY_DELAY: Duration = Duration::from_secs(60);
const RETRY_DELAY_MAX: Duration = Duration::from_secs(3600);
/// How long the library may be silent while there is no certificate. An order takes seconds.
const FIRST_ORDER_TIMEOUT: Duration = Duration::from_secs(300);
/// The same with a certificate. Then silence is usual, but looks just like a renewal that hangs.
const SILENCE_MAX: Duration = Duration::from_secs(6 * 3600);

/// Let's Encrypt allows a name five failures, and one more every 12 minutes.
fn retry_delay(failures: u32) -> Duration {
    FIRST_RETRY_DELAY.saturating_mul(2u32.saturating_pow(failures.saturating_sub(1))).min(RETRY_DELAY_MAX)
}

/// The resolvers of the library's states. The newest answers challenges. Until it has a certificate, an earlier one's is served.
#[derive(Debug)]
struct Resolvers {
    newest: RwLock<Arc<ResolvesServerCertAcme>>,
    with_certificate: RwLock<Option<Arc<ResolvesServerCertAcme>>>,
}

impl ResolvesServerCert for Resolvers {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        match rustls_acme::is_tls_alpn_challenge(&hello) {
            true => self.newest.read().resolve(hello),
            false => self.with_certificate.read().as_ref()?.resolve(hello),
        }
    }
}

pub struct RenewCertificate {
    begin: Box<dyn Fn() -> AcmeState<io::Error> + Send>,
    acme: AcmeState<io::Error>,
    resolvers: Arc<Resolvers>,
    failures_in_a_row: u32,
    /// If set, `acme` is replaced after this long.
    restart_after: Option<Duration>,
    /// The library orders and renews by itself, while it is waited on. This is what it reported, if anything.
    event: Option<Result<EventOk, EventError<io::Error, io::Error>>>,
}

impl RenewCertificate {
    pub fn new(email: &str, directory: &Url, domain: &str, folder: PathBuf) -> anyhow::Result<RenewCertificate> {
        let client = Arc::new(certificates::client(None)?);
        let contact = format!("mailto:{email}");
        let directory = directory.clone();
        let domain = domain.to_owned();
        let folder = AcmeFolder { path: folder, written: Arc::default() };
        let begin = Box::new(move || {
            let config = AcmeConfig::new_with_client_config([&domain], client.clone());
            config.directory(&directory).contact_push(&contact).cache(folder.clone()).state()
        });
        let acme = begin();
        let resolvers = Arc::new(Resolvers { newest: acme.resolver().into(), with_certificate: None.into() });
        metrics::gauge!("pombal_tls_certificate_missing").set(1);
        Ok(RenewCertificate { begin, acme, resolvers, failures_in_a_row: 0, restart_after: None, event: None })
    }

    pub fn resolver(&self) -> Arc<dyn ResolvesServerCert> {
        self.resolvers.clone()
    }

    fn has_certificate(&self) -> bool {
        self.resolvers.with_certificate.read().is_some()
    }

    fn serve_certificate(&self) -> Worked {
        *self.resolvers.with_certificate.write() = Some(self.acme.resolver());
        metrics::gauge!("pombal_tls_certificate_missing").set(0);
        Worked::Done
    }

    fn order_failed(&mut self, cause: String) -> WorkError {
        self.failures_in_a_row = self.failures_in_a_row.saturating_add(1);
        let delay = retry_delay(self.failures_in_a_row);
        self.restart_after = Some(delay);
        tracing::warn!(
            ?cause,
            "cannot get a certificate, and trying again in {}; port 443 of api.public_url's host must reach this member",
            humantime::format_duration(delay)
        );
        cause.into()
    }
}

impl Worker for RenewCertificate {
    const NAME: &'static str = "renew certificate";

    async fn wait(&mut self) {
        if let Some(delay) = self.restart_after.take() {
            sleep(delay).await;
            self.acme = (self.begin)();
            *self.resolvers.newest.write() = self.acme.resolver();
        }
        let silence_max = if self.has_certificate() { SILENCE_MAX } else { FIRST_ORDER_TIMEOUT };
        self.event = timeout(silence_max, self.acme.next()).await.ok().flatten();
    }

    async fn work(&mut self) -> Result<Worked, WorkError> {
        match self.event.take() {
            Some(Ok(EventOk::DeployedNewCert)) => {
                tracing::info!("serving a new certificate");
                self.failures_in_a_row = 0;
                Ok(self.serve_certificate())
            }
            Some(Ok(EventOk::DeployedCachedCert)) => Ok(self.serve_certificate()),
            Some(Ok(_)) => Ok(Worked::Nothing),
            Some(Err(cause @ (EventError::Order(_) | EventError::NewCertParse(_)))) => {
                Err(self.order_failed(cause.to_string()))
            }
            Some(Err(cause)) => {
                tracing::warn!(cause = ?cause.to_string(), "cannot use the folder acme in data_dir");
                Err(cause.to_string().into())
            }
            None if self.has_certificate() => {
                self.restart_after = Some(Duration::ZERO);
                Ok(Worked::Nothing)
            }
            None => Err(self.order_failed("the certificate authority does not answer".into())),
        }
    }
}

/// The account and the certificate, kept across restarts because authorities limit how many they issue.
#[derive(Clone)]
struct AcmeFolder {
    path: PathBuf,
    /// Also what could not be written. Otherwise a full disk would have us order a new certificate at each restart of the
    /// library.
    written: Arc<Mutex<HashMap<PathBuf, Vec<u8>>>>,
}

impl AcmeFolder {
    fn path(&self, kind: &str, names: &[String], directory: &str) -> PathBuf {
        let digest = keccak256(format!("{} {directory}", names.join(" ")).as_bytes());
        self.path.join(format!("{kind}-{}", hex::encode(&digest[..8])))
    }

    async fn write(&self, path: PathBuf, secret: &[u8]) -> io::Result<()> {
        self.written.lock().insert(path.clone(), secret.to_vec());
        fs::create_dir_all(&self.path).await?;
        let secret = secret.to_vec();
        tokio::task::spawn_blocking(move || pombal_client::files::replace(&path, &secret)).await?
    }

    async fn read(&self, path: PathBuf) -> io::Result<Option<Vec<u8>>> {
        if let Some(secret) = self.written.lock().get(&path) {
            return Ok(Some(secret.clone()));
        }
        match fs::read(path).await {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            result => result.map(Some),
        }
    }
}

fn report(pem: &[u8]) {
    CertificateDer::from_pem_slice(pem).iter().for_each(report_expiry);
}

#[async_trait]
impl CertCache for AcmeFolder {
    type EC = io::Error;

    async fn load_cert(&self, domains: &[String], directory: &str) -> io::Result<Option<Vec<u8>>> {
        Ok(self.read(self.path("certificate", domains, directory)).await?.inspect(|pem| report(pem)))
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
        self.read(self.path("account", contact, directory)).await
    }

    async fn store_account(&self, contact: &[String], directory: &str, key: &[u8]) -> io::Result<()> {
        self.write(self.path("account", contact, directory), key).await
    }
}

#[test]
fn retries_never_use_up_the_failures_that_lets_encrypt_allows() {
    let mut allowed = 5.0;
    for failures in 1..1000 {
        allowed -= 1.0;
        assert!(allowed >= 0.0, "failure {failures} is one too many");
        allowed = f64::min(5.0, allowed + retry_delay(failures).as_secs_f64() / (12.0 * 60.0));
    }
    assert_eq!(retry_delay(u32::MAX), RETRY_DELAY_MAX);
}

#[tokio::test]
async fn a_certificate_that_cannot_be_written_is_not_lost() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let folder = AcmeFolder { path: file.path().join("acme"), written: Arc::default() };
    folder.clone().store_cert(&[], "", b"new").await.unwrap_err();
    assert_eq!(folder.load_cert(&[], "").await.unwrap().unwrap(), b"new");
}
