//! The kinds of value that settings have, beyond the standard library's.

use std::{
    net::{Ipv4Addr, Ipv6Addr},
    str::FromStr,
};

use pombal_overlay::EntryPoint;
use toml::Value;
use url::Host;

use super::source::scalar;

/// `host:port`, in lower case so that members' lists compare equal.
pub struct HostPort(pub String);

impl FromStr for HostPort {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (host, port) = text.rsplit_once(':').ok_or("it has no port")?;
        let host = Host::parse(host).map_err(|_| "it is not a host name or IP address followed by a port")?;
        let port = port.parse::<std::num::NonZeroU16>().map_err(|_| "its port is not a number from 1 to 65535")?;
        if host == Host::<String>::Ipv4(Ipv4Addr::UNSPECIFIED) || host == Host::<String>::Ipv6(Ipv6Addr::UNSPECIFIED) {
            return Err("others cannot dial the any-address");
        }
        Ok(HostPort(format!("{host}:{port}")))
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
