//! The kinds of value that settings have, beyond the standard library's.

use std::{net::IpAddr, str::FromStr};

use pombal_overlay::{Endpoint, EntryPoint};
use toml::Value;
use url::{Host, Url};

use super::source::scalar;

/// `host:port`, in lower case so that members' lists compare equal.
pub struct HostPort(pub String);

impl FromStr for HostPort {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (host, port) = text.rsplit_once(':').ok_or("it has no port")?;
        let host = Host::parse(host).map_err(|_| "it is not a host name or IP address followed by a port")?;
        let port = port.parse::<std::num::NonZeroU16>().map_err(|_| "its port is not a number from 1 to 65535")?;
        if ip_of(&host).is_some_and(|ip| ip.is_unspecified()) {
            return Err("others cannot dial the any-address");
        }
        Ok(HostPort(format!("{host}:{port}")))
    }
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
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match Url::parse(text) {
            Ok(url) if matches!(url.scheme(), "http" | "https") => Ok(HttpUrl(url)),
            Ok(_) | Err(url::ParseError::RelativeUrlWithoutBase) => {
                Err("it must start with http:// or https://".into())
            }
            Err(cause) => Err(cause.to_string()),
        }
    }
}

/// A URL to which clients append `/streams/…`.
#[derive(Clone, Debug)]
pub struct BaseUrl(Url);

impl FromStr for BaseUrl {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let HttpUrl(url) = text.trim().parse()?;
        if url.query().is_some() || url.fragment().is_some() || !url.username().is_empty() || url.password().is_some() {
            return Err("it may not have a user, a query or a fragment".into());
        }
        if url.host().as_ref().and_then(ip_of).is_some_and(|ip| ip.is_unspecified()) {
            return Err("others cannot dial the any-address".into());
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

    pub fn endpoint(&self) -> Result<Endpoint, String> {
        match self.0.path() {
            "/" => self.as_str().parse::<Endpoint>().map_err(|cause| cause.to_string()),
            _ => Err("it may not have a path, because Streamr peers dial only a host and a port".into()),
        }
    }
}

pub fn entry_point(value: &Value) -> Result<EntryPoint, String> {
    let table = value.as_table().ok_or("it is not a table")?;
    if let Some(key) = table.keys().find(|key| !matches!(key.as_str(), "node_id" | "url")) {
        return Err(format!("{key:?} is neither node_id nor url"));
    }
    let field = |key| table.get(key).ok_or_else(|| format!("it has no {key}"));
    Ok(EntryPoint { node_id: scalar(field("node_id")?)?, endpoint: scalar(field("url")?)? })
}
