//! Node ids and network addresses. Parsing checks that each is well formed and of bounded size.

use std::{fmt, net::Ipv6Addr, str::FromStr};

use bytes::Bytes;
use pombal_proto::overlay::dht::{Address, PeerDescriptor, PeerKind};
use rand::Rng;
use sha1::{Digest, Sha1};
use url::{Host, Url};

use crate::limits::HOST_BYTES_MAX;

/// A stock node derives this much of its id from its IP address.
const HOST_PREFIX_BYTES: usize = 13;

/// A point of the network's id space: a node's id, or a key. Nodes choose their own, so it proves nothing.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct NodeId([u8; 20]);

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("a node id is 40 hexadecimal digits")]
pub struct InvalidNodeId;

impl NodeId {
    pub fn random() -> NodeId {
        NodeId(rand::random())
    }

    pub fn as_bytes(&self) -> &[u8; 20] {
        &self.0
    }

    /// The key under which a partition's members are listed.
    pub(crate) fn of_partition(partition_id: &str) -> NodeId {
        NodeId(Sha1::digest(partition_id).into())
    }

    pub(crate) fn from_wire(bytes: &[u8]) -> Option<NodeId> {
        bytes.try_into().ok().map(NodeId)
    }

    pub(crate) fn to_wire(self) -> Bytes {
        Bytes::copy_from_slice(&self.0)
    }

    /// The XOR metric. Arrays compare as big-endian numbers do.
    pub(crate) fn distance(self, other: NodeId) -> [u8; 20] {
        std::array::from_fn(|index| self.0[index] ^ other.0[index])
    }

    /// The first five and last three bytes of the distance, which are enough to rank nodes. The last bytes tell apart
    /// nodes behind one IP address, whose ids share a prefix.
    pub(crate) fn short_distance(self, other: NodeId) -> u64 {
        let [a, b, c, d, e, .., x, y, z] = self.distance(other);
        u64::from_be_bytes([a, b, c, d, e, x, y, z])
    }

    /// Whether the two are behind one IP address. Stock nodes keep distances as floating-point numbers, so to them such
    /// nodes are equally far from every key: they *tie*.
    pub(crate) fn ties_with(self, other: NodeId) -> bool {
        self.0[..HOST_PREFIX_BYTES] == other.0[..HOST_PREFIX_BYTES]
    }

    /// The same for two results of [`NodeId::short_distance`] to one key.
    pub(crate) fn distances_tie(a: u64, b: u64) -> bool {
        a >> 24 == b >> 24
    }

    /// A random id that ties with this one.
    pub fn random_tie(mut self, rng: &mut impl Rng) -> NodeId {
        rng.fill(&mut self.0[HOST_PREFIX_BYTES..]);
        self
    }

    /// The length of the prefix that the two have in common.
    pub(crate) fn common_prefix_bits(self, other: NodeId) -> usize {
        let differing = self.distance(other).into_iter().enumerate().find(|&(_, byte)| byte != 0);
        differing.map_or(160, |(index, byte)| 8 * index + byte.leading_zeros() as usize)
    }

    pub(crate) fn bit(self, index: usize) -> bool {
        self.0[index / 8] & (0x80 >> (index % 8)) != 0
    }
}

impl From<[u8; 20]> for NodeId {
    fn from(bytes: [u8; 20]) -> NodeId {
        NodeId(bytes)
    }
}

impl FromStr for NodeId {
    type Err = InvalidNodeId;

    fn from_str(text: &str) -> Result<NodeId, InvalidNodeId> {
        let mut bytes = [0; 20];
        hex::decode_to_slice(text, &mut bytes).map_err(|_| InvalidNodeId)?;
        Ok(NodeId(bytes))
    }
}

impl fmt::Display for NodeId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

impl fmt::Debug for NodeId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "NodeId({self})")
    }
}

/// A WebSocket server. The protocol has no place for a path.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Endpoint {
    /// A name or an IP address, as in a URL: IPv6 addresses are in brackets.
    pub host: String,
    pub port: u16,
    pub tls: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum InvalidEndpoint {
    #[error("not a URL: {0}")]
    Url(#[from] url::ParseError),
    #[error("the URL must start with ws://, wss://, http:// or https://")]
    Scheme,
    #[error("the URL must name a host and a port other than 0")]
    Address,
    #[error("the URL may hold only a host and a port, since peers always connect to the path /")]
    Extra,
}

impl Endpoint {
    /// The host without IPv6 brackets, as resolvers and certificates need it.
    pub(crate) fn bare_host(&self) -> &str {
        self.host.strip_prefix('[').and_then(|host| host.strip_suffix(']')).unwrap_or(&self.host)
    }

    fn url_host(&self) -> String {
        let host = self.bare_host();
        if host.contains(':') { format!("[{host}]") } else { host.to_owned() }
    }

    fn from_wire(address: &Address) -> Option<Endpoint> {
        let port = u16::try_from(address.port).ok().filter(|&port| port != 0)?;
        if !(1..=HOST_BYTES_MAX).contains(&address.host.len()) {
            return None;
        }
        let endpoint = Endpoint { host: address.host.clone(), port, tls: address.tls };
        let is_name = endpoint.host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_".contains(&byte));
        (is_name || endpoint.bare_host().parse::<Ipv6Addr>().is_ok()).then_some(endpoint)
    }
}

impl FromStr for Endpoint {
    type Err = InvalidEndpoint;

    fn from_str(text: &str) -> Result<Endpoint, InvalidEndpoint> {
        let url = Url::parse(text)?;
        let tls = match url.scheme() {
            "ws" | "http" => false,
            "wss" | "https" => true,
            _ => return Err(InvalidEndpoint::Scheme),
        };
        let has_user = !url.username().is_empty() || url.password().is_some();
        if has_user || url.path() != "/" || url.query().is_some() || url.fragment().is_some() {
            return Err(InvalidEndpoint::Extra);
        }
        let host = url.host().as_ref().map(Host::to_string).ok_or(InvalidEndpoint::Address)?;
        let port = url.port_or_known_default().ok_or(InvalidEndpoint::Address)?;
        Endpoint::from_wire(&Address { host, port: port.into(), tls }).ok_or(InvalidEndpoint::Address)
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://{}:{}", if self.tls { "wss" } else { "ws" }, self.url_host(), self.port)
    }
}

/// A node through which we can enter the network.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EntryPoint {
    pub node_id: NodeId,
    pub endpoint: Endpoint,
}

/// The parts of a peer descriptor that we keep. It is a copy, so it does not keep the received frame in memory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Contact {
    pub id: NodeId,
    /// Absent for a node without a server, which has to dial us.
    pub endpoint: Option<Endpoint>,
    kind: PeerKind,
    region: Option<u32>,
    ipv4: Option<u32>,
}

impl Contact {
    pub fn new(id: NodeId, endpoint: Option<Endpoint>) -> Contact {
        Contact { id, endpoint, kind: PeerKind::Node, region: None, ipv4: None }
    }

    pub fn from_wire(descriptor: &PeerDescriptor) -> Option<Contact> {
        Some(Contact {
            id: NodeId::from_wire(&descriptor.node_id)?,
            endpoint: descriptor.websocket.as_ref().and_then(Endpoint::from_wire),
            kind: descriptor.kind(),
            region: descriptor.region,
            ipv4: descriptor.ipv4,
        })
    }

    pub fn to_wire(&self) -> PeerDescriptor {
        let address = |at: &Endpoint| Address { host: at.url_host(), port: at.port.into(), tls: at.tls };
        PeerDescriptor {
            node_id: self.id.to_wire(),
            kind: self.kind.into(),
            websocket: self.endpoint.as_ref().map(address),
            region: self.region,
            ipv4: self.ipv4,
            public_key: None,
            signature: None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_partition_is_listed_under_the_key_that_stock_nodes_use() {
        let key = NodeId::of_partition("0x1111111111111111111111111111111111111111/t-1#0");
        assert_eq!(key.to_string(), "0f77020f953ed8739729adfd4a91d04f171c40b7");
    }

    #[test]
    fn a_node_id_is_forty_hex_digits() {
        let id = NodeId::random();
        assert_eq!(id.to_string().parse(), Ok(id));
        for text in ["", "ee", &"e".repeat(41), &"g".repeat(40), &"é".repeat(20)] {
            assert_eq!(text.parse::<NodeId>(), Err(InvalidNodeId));
        }
    }

    #[test]
    fn urls_become_endpoints() {
        for (url, endpoint) in [
            ("https://A.example.org", "wss://a.example.org:443"),
            ("wss://a.example.org:8443/", "wss://a.example.org:8443"),
            ("http://127.0.0.1", "ws://127.0.0.1:80"),
            ("ws://[::1]:9", "ws://[::1]:9"),
        ] {
            assert_eq!(url.parse::<Endpoint>().unwrap().to_string(), endpoint);
        }
        for url in ["a.example.org", "ftp://a", "ws://a:0", "ws://a/path", "ws://user@a", "ws://a?query", "ws://"] {
            assert!(url.parse::<Endpoint>().is_err(), "{url}");
        }
    }

    #[test]
    fn a_peer_with_an_unusable_address_counts_as_having_none() {
        let long = "a".repeat(254);
        for (host, port) in [("a/b", 1), ("a\r\nb", 1), ("a@b", 1), ("", 1), (&long, 1), ("a", 0), ("a", 65_537)] {
            let websocket = Some(Address { host: host.into(), port, tls: false });
            let descriptor = PeerDescriptor { node_id: NodeId::random().to_wire(), websocket, ..Default::default() };
            assert_eq!(Contact::from_wire(&descriptor).unwrap().endpoint, None, "{host:?}:{port}");
        }
    }
}
