//! Opens outbound WebSockets, and keeps other nodes from making us dial into our own network.
//!
//! Any node can send us any address. So each IP address has a scope: public, private or loopback, in that order. Public
//! addresses are always allowed. A narrower scope is allowed only once an entry point has resolved to that scope or a
//! narrower one, because the operator chose the entry points. Link-local and multicast addresses from other nodes are
//! never allowed.
//!
//! The check is made after DNS resolution, and the checked address is the one dialled. A name therefore cannot resolve
//! differently in between. Ports are not restricted.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use futures::{StreamExt, stream::FuturesUnordered};
use parking_lot::Mutex;
use rustls::pki_types::ServerName;
use tokio::net::{TcpStream, lookup_host};
use tokio_rustls::{TlsConnector, client::TlsStream};
use tokio_tungstenite::{WebSocketStream, client_async_with_config, tungstenite};
use tokio_util::either::Either;

use crate::{
    address::Endpoint,
    net::{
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

/// How local an address is, from least to most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Scope {
    Public,
    Private,
    Loopback,
}

/// `None` for addresses where no peer listens, such as the link-local ones of cloud metadata services.
fn scope(address: IpAddr) -> Option<Scope> {
    match address.to_canonical() {
        IpAddr::V4(address) => match address.octets() {
            [127, ..] => Some(Scope::Loopback),
            [0, ..] | [169, 254, ..] | [224..=255, ..] => None,
            [10, ..] | [172, 16..=31, ..] | [192, 168, ..] => Some(Scope::Private),
            [100, 64..=127, ..] | [192, 0, 0, _] | [198, 18..=19, ..] => Some(Scope::Private),
            _ => Some(Scope::Public),
        },
        IpAddr::V6(address) => match address.segments() {
            _ if address.is_loopback() => Some(Scope::Loopback),
            // NAT64 and 6to4 carry an IPv4 address inside.
            [0x64, 0xff9b, 0, 0, 0, 0, high, low] | [0x2002, high, low, ..] => {
                scope(Ipv4Addr::from(u32::from(high) << 16 | u32::from(low)).into())
            }
            [0x2000..=0x3fff, ..] => Some(Scope::Public),
            [0xfc00..=0xfdff, ..] => Some(Scope::Private),
            _ => None,
        },
    }
}

pub struct Dialler {
    tls: TlsConnector,
    allowed: Mutex<Scope>,
}

impl Dialler {
    pub fn new(tls: Arc<rustls::ClientConfig>) -> Dialler {
        Dialler { tls: tls.into(), allowed: Mutex::new(Scope::Public) }
    }

    /// Resolves an entry point. From then on, addresses in its scope or a less local one may be dialled.
    pub async fn allow_scope_of(&self, entry_point: &Endpoint) -> io::Result<Vec<SocketAddr>> {
        let addresses = resolve(entry_point).await?;
        let mut allowed = self.allowed.lock();
        *allowed = addresses.iter().filter_map(|address| scope(address.ip())).fold(*allowed, Scope::max);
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
            let mut addresses = resolve(endpoint).await?;
            let allowed = *self.allowed.lock();
            addresses.retain(|address| scope(address.ip()).is_some_and(|scope| scope <= allowed));
            addresses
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

async fn resolve(endpoint: &Endpoint) -> io::Result<Vec<SocketAddr>> {
    Ok(lookup_host((endpoint.bare_host(), endpoint.port)).await?.collect())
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

    #[test]
    fn addresses_are_classed_by_how_close_they_lie() {
        for (addresses, expected) in [
            ("203.0.113.7 172.32.0.1 2001:db8::1 64:ff9b::cb00:7107", Some(Scope::Public)),
            ("10.0.0.1 172.31.0.1 192.168.1.1 100.64.0.1 fd00::1 ::ffff:10.0.0.1 2002:a00:1::", Some(Scope::Private)),
            ("127.0.0.1 127.9.9.9 ::1 ::ffff:127.0.0.1 64:ff9b::7f00:1", Some(Scope::Loopback)),
            ("0.0.0.0 169.254.0.1 224.0.0.1 255.255.255.255 :: fe80::1 ff02::1", None),
        ] {
            for address in addresses.split(' ') {
                assert_eq!(scope(address.parse().unwrap()), expected, "{address}");
            }
        }
    }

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
