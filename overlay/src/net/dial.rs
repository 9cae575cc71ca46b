//! Opens outbound WebSockets, to the addresses that the [`AddressRule`] allows.

use std::{io, net::SocketAddr, sync::Arc, time::Duration};

use futures::{StreamExt, stream::FuturesUnordered};
use rustls::pki_types::ServerName;
use tokio::net::{TcpStream, lookup_host};
use tokio_rustls::{TlsConnector, client::TlsStream};
use tokio_tungstenite::{WebSocketStream, client_async_with_config, tungstenite};
use tokio_util::either::Either;

use crate::{
    address::Endpoint,
    net::{
        address_rule::AddressRule,
        buffers::{Buffers, Metered},
        socket,
    },
};

/// The delay between attempts on a host's addresses, so that one which drops packets does not use up the whole timeout.
const ATTEMPT_STAGGER: Duration = Duration::from_millis(250);
const ATTEMPTS_MAX: usize = 4;

pub type Dialled = WebSocketStream<Metered<Either<TcpStream, TlsStream<TcpStream>>>>;

#[derive(Debug, thiserror::Error)]
pub enum DialError {
    #[error("the host has no address that we may dial")]
    Forbidden,
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    WebSocket(#[from] tungstenite::Error),
}

pub struct Dialler {
    tls: TlsConnector,
    pub rule: AddressRule,
}

impl Dialler {
    pub fn new(tls: Arc<rustls::ClientConfig>) -> Dialler {
        Dialler { tls: tls.into(), rule: AddressRule::default() }
    }

    /// Resolves an entry point. From then on, addresses in its scope or a less local one may be dialled.
    pub async fn allow_scope_of(&self, entry_point: &Endpoint) -> io::Result<Vec<SocketAddr>> {
        let addresses: Vec<_> = lookup_host((entry_point.bare_host(), entry_point.port)).await?.collect();
        addresses.iter().for_each(|address| self.rule.allow_scope_of(address.ip()));
        Ok(addresses)
    }

    pub async fn dial(
        &self,
        endpoint: &Endpoint,
        is_entry_point: bool,
        buffers: Buffers,
    ) -> Result<Dialled, DialError> {
        let addresses = if is_entry_point {
            self.allow_scope_of(endpoint).await?
        } else {
            self.rule.resolve(endpoint.bare_host(), endpoint.port).await?
        };
        let tcp = connect(addresses).await?;
        tcp.set_nodelay(true)?;
        let stream = if endpoint.tls {
            let name = ServerName::try_from(endpoint.bare_host().to_owned()).map_err(io::Error::other)?;
            Either::Right(self.tls.connect(name, tcp).await?)
        } else {
            Either::Left(tcp)
        };
        Ok(client_async_with_config(format!("{endpoint}/"), Metered { stream, buffers }, Some(socket::config()))
            .await?
            .0)
    }
}

async fn connect(addresses: Vec<SocketAddr>) -> Result<TcpStream, DialError> {
    let attempt = |(address, turn): (SocketAddr, u32)| async move {
        tokio::time::sleep(ATTEMPT_STAGGER * turn).await;
        TcpStream::connect(address).await
    };
    let mut attempts: FuturesUnordered<_> = addresses.into_iter().take(ATTEMPTS_MAX).zip(0..).map(attempt).collect();
    let mut failure = DialError::Forbidden;
    while let Some(result) = attempts.next().await {
        match result {
            Ok(stream) => return Ok(stream),
            Err(error) => failure = error.into(),
        }
    }
    Err(failure)
}

#[cfg(test)]
mod tests {
    use pombal_proto::connection_budget::ConnectionBudget;
    use tokio::net::TcpListener;

    use super::*;

    #[tokio::test]
    async fn a_learned_loopback_address_is_dialled_only_once_an_entry_point_is_there_too() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let port = listener.local_addr().unwrap().port();
        tokio::spawn(async move { tokio_tungstenite::accept_async(listener.accept().await.unwrap().0).await });
        let tls = rustls::ClientConfig::builder_with_provider(Arc::new(provider()))
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(rustls::RootCertStore::empty())
            .with_no_client_auth();
        let dialler = Dialler::new(Arc::new(tls));
        let at = |host: &str| Endpoint { host: host.into(), port, tls: false };
        let buffers = || Buffers::new(ConnectionBudget::new(usize::MAX, usize::MAX));

        for host in ["127.0.0.1", "localhost"] {
            assert!(matches!(dialler.dial(&at(host), false, buffers()).await, Err(DialError::Forbidden)), "{host}");
        }
        dialler.allow_scope_of(&at("127.0.0.1")).await.unwrap();
        assert!(dialler.dial(&at("127.0.0.1"), false, buffers()).await.is_ok());
    }

    #[expect(deprecated, reason = "ring has no post-quantum key exchange")]
    fn provider() -> rustls::crypto::CryptoProvider {
        rustls::crypto::ring::default_provider()
    }
}
