//! Whether browsers and Streamr peers can reach the member, and the member its entry points.

use std::time::Duration;

use anyhow::{Context, bail};
use futures::future::join_all;
use pombal_client::BaseUrl;
use pombal_node::{
    certificates, clock,
    config::{Certificate, Config},
    tls,
};
use pombal_overlay::Endpoint;
use rustls::pki_types::CertificateDer;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpStream, lookup_host},
    time::timeout,
};
use tokio_rustls::TlsConnector;
use tokio_tungstenite::tungstenite;

use super::{
    finding::{Finding, Level, fail, failure, ok, warn},
    history,
};

const TIMEOUT: Duration = Duration::from_secs(5);
const EXPIRY_DAYS_MIN: i64 = 14;

/// How far an attempt to open a WebSocket got.
#[derive(Default)]
struct Visit {
    certificate: Option<CertificateDer<'static>>,
    refused_certificate: Option<String>,
    failure: Option<String>,
}

pub async fn examine(config: &Config) -> Vec<Finding> {
    let connector = match config.overlay.tls() {
        Ok(tls) => TlsConnector::from(std::sync::Arc::new(tls)),
        Err(error) => return vec![failure("certificate", error)],
    };
    let entry_points = join_all(config.overlay.entry_points.iter().map(|it| visit(&it.endpoint, &connector)));
    let (dns, own, entry_points) =
        tokio::join!(dns(&config.api.public_url), visit(&config.overlay.endpoint, &connector), entry_points);

    let mut findings = vec![dns];
    findings.extend(certificate(config, &own));
    let address = &config.overlay.endpoint;
    findings.push(match own.failure {
        None => ok("overlay", format!("{address} takes WebSockets")),
        Some(cause) => {
            let cure = "start `pombal serve`, and let api.public_url reach it, WebSockets included";
            fail("overlay", format!("the overlay address {address} is unreachable: {cause}"), cure)
        }
    });
    if let Some(url) = &config.api.shared_url
        && let Ok(key) = config.read_key()
    {
        let cure = "check the load balancer, its certificate, and the members' /readyz";
        findings.push(history::read_through("shared url", url.as_str(), key.address(), config, cure).await);
    }
    let level = if entry_points.iter().any(|visit| visit.failure.is_none()) { Level::Warn } else { Level::Fail };
    findings.extend(config.overlay.entry_points.iter().zip(entry_points).map(|(it, visit)| match visit.failure {
        None => ok("entry point", format!("{} answers", it.endpoint)),
        Some(cause) => {
            let cure = "allow outgoing connections, or correct overlay.entry_points";
            Finding { level, ..fail("entry point", format!("{} is unreachable: {cause}", it.endpoint), cure) }
        }
    }));
    findings
}

async fn dns(url: &BaseUrl) -> Finding {
    let host = url.host();
    match timeout(TIMEOUT, lookup_host((host, url.port()))).await.map(|found| found.ok()?.next()) {
        Ok(Some(address)) => ok("dns", format!("{host} is {}", address.ip())),
        _ => fail("dns", format!("{host} does not resolve"), "add a DNS record for it, or correct api.public_url"),
    }
}

/// The files if there are any, and then what is really served. `None` for plain HTTP.
fn certificate(config: &Config, own: &Visit) -> Option<Finding> {
    const CURE: &str = "give the member a full chain for its name, from an authority that browsers trust";
    let host = config.api.public_url.host();
    let mut leaf = own.certificate.clone();
    if let Some(Certificate::Files(files)) = &config.api.certificate {
        let chain = match tls::load(files) {
            Ok(pair) => pair.cert,
            Err(error) => return Some(failure("certificate", error)),
        };
        if let Err(cause) = config.overlay.roots().and_then(|roots| certificates::verify(&chain, host, roots)) {
            return Some(fail("certificate", format!("{:?} is bad for {host}: {cause}", files.cert), CURE));
        }
        leaf = leaf.or(chain.into_iter().next());
    }
    if let Some(cause) = &own.refused_certificate {
        let is_acme = matches!(config.api.certificate, Some(Certificate::Acme { .. }));
        let cure = if is_acme { "see the member's log for how its order went" } else { CURE };
        return Some(fail("certificate", format!("{host} serves a bad certificate, or none: {cause}"), cure));
    }
    let days = (certificates::expiry(&leaf?)? - clock::now_seconds().cast_signed()) / 86_400;
    let detail = format!("good for {host}, for {days} more days");
    Some(if days < EXPIRY_DAYS_MIN { warn("certificate", detail, "renew it") } else { ok("certificate", detail) })
}

async fn visit(endpoint: &Endpoint, connector: &TlsConnector) -> Visit {
    let mut visit = Visit::default();
    let host = endpoint.host.trim_matches(['[', ']']);
    let attempt = async {
        let tcp = TcpStream::connect((host, endpoint.port)).await?;
        if !endpoint.tls {
            return upgrade(tcp, endpoint).await;
        }
        let handshake = connector.connect(host.to_owned().try_into()?, tcp).await;
        let stream = handshake.inspect_err(|error| {
            let tls_error = error.get_ref().and_then(|cause| cause.downcast_ref::<rustls::Error>());
            visit.refused_certificate = tls_error.map(ToString::to_string);
        })?;
        visit.certificate = stream.get_ref().1.peer_certificates().and_then(|chain| chain.first().cloned());
        upgrade(stream, endpoint).await
    };
    let outcome = timeout(TIMEOUT, attempt).await.context("no answer in time").flatten();
    Visit { failure: outcome.err().map(|error| error.to_string()), ..visit }
}

/// As the network's own connectivity check does.
async fn upgrade(stream: impl AsyncRead + AsyncWrite + Unpin, endpoint: &Endpoint) -> anyhow::Result<()> {
    let url = format!("ws://{}:{}/?action=connectivityProbe", endpoint.host, endpoint.port);
    match tokio_tungstenite::client_async(url, stream).await {
        Err(tungstenite::Error::Http(answer)) => bail!("it answers a WebSocket request with {}", answer.status()),
        outcome => Ok(outcome.map(drop)?),
    }
}
