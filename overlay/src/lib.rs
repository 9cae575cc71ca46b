//! A native peer of the Streamr Network: join partitions, receive what is published in them, publish.
//!
//! Three layers share one WebSocket per pair of nodes. Layer 0 is a distributed hash table, which routes small
//! messages and lists each partition's members. Layer 1 lets the members of one partition meet. Delivery links each
//! member to a few neighbours and floods messages along those links.
//!
//! What the peer promises:
//!
//! - A joined partition stays announced, through lost connections and entry points that come and go.
//! - A message that reaches a socket reaches the [`Inbox`] once, with its bytes unchanged, if it names a joined
//!   partition. A full inbox slows the sockets down and drops nothing.
//! - Every queue and table is bounded (see `limits.rs`), and a malformed frame costs only itself.
//!
//! What it does not: node ids prove nothing and signatures are not checked here, so the inbox holds whatever anyone
//! sent. The network never repeats a message, so one published while we have no neighbour is lost to us.
//!
//! All decisions are made in `peer`, a state machine without sockets or a clock. `net` moves its bytes, and `handle`
//! ties the two together with one lock and one timer.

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
#[cfg(fuzzing)]
pub use peer::fuzzing;
pub use peer::{PublishError, Status};
