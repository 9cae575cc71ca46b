//! Keeps strangers from making us dial into our own network.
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
};

use parking_lot::Mutex;
use tokio::net::lookup_host;

/// How local an address is, from least to most.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Scope {
    #[default]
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

/// At first it allows public addresses alone. Clones share what is allowed.
#[derive(Clone, Default)]
pub struct AddressRule(Arc<Mutex<Scope>>);

impl AddressRule {
    /// For an address that the operator chose. From then on, those in its scope or a less local one are allowed.
    pub fn allow_scope_of(&self, address: IpAddr) {
        let mut allowed = self.0.lock();
        *allowed = scope(address).unwrap_or_default().max(*allowed);
    }

    pub fn allows(&self, address: IpAddr) -> bool {
        scope(address).is_some_and(|scope| scope <= *self.0.lock())
    }

    pub fn allows_loopback(&self) -> bool {
        *self.0.lock() == Scope::Loopback
    }

    /// Those of the host's addresses that are allowed.
    pub async fn resolve(&self, host: &str, port: u16) -> io::Result<Vec<SocketAddr>> {
        Ok(lookup_host((host, port)).await?.filter(|address| self.allows(address.ip())).collect())
    }
}

#[cfg(test)]
mod tests {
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
}
