//! A native peer of the Streamr Network: it joins partitions, receives what is published in them, and publishes.
//!
//! A publisher never addresses a storage node. It looks up the members of a partition, connects to a few, and sends
//! each message once. So the peer's main work is to be listed in every joined partition before a publisher arrives.
//!
//! # What it promises
//!
//! - A joined partition stays announced, even when connections are lost and entry points restart.
//! - A message that reaches a socket and names a joined partition reaches the [`Inbox`] once, with its bytes unchanged.
//!   A full inbox slows the sockets down and drops nothing.
//! - Every queue and table is bounded (see `limits.rs`).
//! - A malformed frame is skipped, and affects no other frame or connection.
//!
//! # How it works
//!
//! The protocol has three layers, which share one WebSocket per pair of nodes:
//!
//! - *Layer 0* is a Kademlia distributed hash table (DHT) of all nodes. It routes small messages, and stores a list of
//!   members for each partition.
//! - *Layer 1* is a small contact table for each partition, through which its members find each other.
//! - *Delivery* connects each member to a few neighbours, and floods messages from neighbour to neighbour.
//!
//! All decisions are made in `peer`, a state machine with no sockets and no clock. Tests can therefore run whole
//! networks of it from a seed. `net` moves its bytes. `handle` joins the two with one lock and one timer task, and is
//! the public API. The other modules are data structures and framing, and know nothing of `peer`.
//!
//! # Terms
//!
//! | Term | Meaning |
//! |---|---|
//! | stock node | A node that runs Streamr's own software, unmodified |
//! | link | A connection whose handshake is complete. There is at most one to each node |
//! | member | A node that has joined a given partition |
//! | neighbour | A member with which we exchange that partition's messages |
//! | cluster peer | Another server of our own Pombal cluster |
//! | entry | A DHT record that lists one member under one partition's key |
//! | holder | A node that stores an entry. The holders are the nodes nearest to the key, by XOR distance |
//! | tie | Nodes behind one IP address tie: to a stock node, they are equally near to every key |
//! | announcement | Storing our entry for a partition at its holders |
//! | survey | A lookup of a joined partition's member list |
//! | sample | The same, made for us by an entry point, to check that publishers find us |
//!
//! # What it leaves out
//!
//! - Authentication. Node ids prove nothing, and signatures are not checked here, so the inbox holds whatever anyone
//!   sent.
//! - Retransmission. The network does not repeat a message, so one that is published while we have no neighbour is lost
//!   to us.
//! - WebRTC, proxies and Plumtree. A peer with a public `wss` address needs none of them to receive messages.

mod address;
mod dedup;
mod handle;
mod inbox;
mod limits;
mod maps;
mod net;
mod outbox;
mod peer;
mod replay;
mod routing_table;
mod rpc;
mod store;
mod timers;

pub use address::{Endpoint, EntryPoint, InvalidEndpoint, InvalidNodeId, NodeId};
pub use handle::{Config, Overlay};
pub use inbox::{Inbox, Received};
pub use net::address_rule::AddressRule;
#[cfg(fuzzing)]
pub use peer::fuzzing;
pub use peer::{PublishError, Status};
