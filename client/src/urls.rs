//! The URLs that providers publish, and what browsers can do with them.

use std::{net::IpAddr, str::FromStr};

use pombal_overlay::Endpoint;
use url::{Host, Url};

#[derive(Debug, thiserror::Error)]
pub enum InvalidUrl {
    #[error(transparent)]
    Syntax(url::ParseError),
    #[error("it must start with http:// or https://")]
    Scheme,
    #[error("it may not have a user, a query or a fragment")]
    HasExtras,
    #[error("others cannot dial the any-address")]
    AnyAddress,
    #[error("it may not have a path, because Streamr peers dial only a host and a port")]
    HasPath,
    #[error("{0}")]
    Endpoint(String),
}

fn ip_of<S>(host: &Host<S>) -> Option<IpAddr> {
    match *host {
        Host::Domain(_) => None,
        Host::Ipv4(ip) => Some(ip.into()),
        Host::Ipv6(ip) => Some(ip.into()),
    }
}

#[derive(Clone)]
pub struct HttpUrl(pub Url);

impl FromStr for HttpUrl {
    type Err = InvalidUrl;

    fn from_str(text: &str) -> Result<Self, InvalidUrl> {
        match Url::parse(text) {
            Ok(url) if matches!(url.scheme(), "http" | "https") => Ok(HttpUrl(url)),
            Ok(_) | Err(url::ParseError::RelativeUrlWithoutBase) => Err(InvalidUrl::Scheme),
            Err(cause) => Err(InvalidUrl::Syntax(cause)),
        }
    }
}

/// A URL to which clients append `/streams/…`.
#[derive(Clone, Debug)]
pub struct BaseUrl(Url);

impl FromStr for BaseUrl {
    type Err = InvalidUrl;

    fn from_str(text: &str) -> Result<Self, InvalidUrl> {
        let HttpUrl(url) = text.trim().parse()?;
        if url.query().is_some() || url.fragment().is_some() || !url.username().is_empty() || url.password().is_some() {
            return Err(InvalidUrl::HasExtras);
        }
        if url.host().as_ref().and_then(ip_of).is_some_and(|ip| ip.is_unspecified()) {
            return Err(InvalidUrl::AnyAddress);
        }
        Ok(BaseUrl(url))
    }
}

impl BaseUrl {
    /// Without a trailing slash, which clients would double.
    pub fn as_str(&self) -> &str {
        self.0.as_str().trim_end_matches('/')
    }

    /// `None` for an IP address.
    pub fn domain(&self) -> Option<&str> {
        self.0.domain()
    }

    /// A name, or an IP address without brackets.
    pub fn host(&self) -> &str {
        self.0.host_str().unwrap_or_default().trim_matches(['[', ']'])
    }

    pub fn port(&self) -> u16 {
        self.0.port_or_known_default().unwrap_or(443)
    }

    pub fn is_https(&self) -> bool {
        self.0.scheme() == "https"
    }

    /// Whether browsers will open a WebSocket here. They insist on TLS, except on this machine or a private network.
    pub fn suits_browsers(&self) -> bool {
        let is_near = match self.0.host() {
            Some(Host::Ipv4(ip)) => ip.is_loopback() || ip.is_private(),
            host => host == Some(Host::Domain("localhost")),
        };
        self.is_https() || is_near
    }

    /// Pombo's apps read only from such URLs.
    pub fn is_https_on_a_real_hostname(&self) -> bool {
        self.is_https() && matches!(self.0.host(), Some(Host::Domain(_))) && !self.is_loopback()
    }

    pub fn is_loopback(&self) -> bool {
        match self.0.host() {
            Some(Host::Domain(name)) => name.trim_end_matches('.').rsplit('.').next() == Some("localhost"),
            host => host.as_ref().and_then(ip_of).is_some_and(|ip| ip.is_loopback()),
        }
    }

    /// Where Streamr peers would dial it.
    pub fn endpoint(&self) -> Result<Endpoint, InvalidUrl> {
        match self.0.path() {
            "/" => self.as_str().parse::<Endpoint>().map_err(|cause| InvalidUrl::Endpoint(cause.to_string())),
            _ => Err(InvalidUrl::HasPath),
        }
    }
}
