//! Calls and lookups that wait for an answer, and what to do when it comes.

use pombal_proto::overlay::dht::{Any, Entry};

use super::{
    ids::{CallId, PartitionName, RoundId},
    links::SocketId,
};
use crate::{
    address::{Contact, NodeId},
    limits::ENTRIES_PER_KEY_MAX,
    maps::HashMap,
    timers::TimerKey,
};

pub struct Call {
    pub to: NodeId,
    pub purpose: CallPurpose,
    pub timer: TimerKey,
}

/// What to do with the reply.
pub enum CallPurpose {
    Discovery(NodeId),
    Route(RouteRetry),
    Probe(Box<Duplicate>),
    Locate(RoundId),
    /// For the holders of this key.
    Explore(NodeId),
    /// Under this key.
    Store(RoundId, NodeId),
    Sample(PartitionName),
    Handshake(PartitionName, HandshakeReason),
    Update(PartitionName),
}

/// A second connection from a linked node, which waits while the first is probed.
pub struct Duplicate {
    pub socket: SocketId,
    pub probed: SocketId,
    pub contact: Contact,
    pub is_pombal: bool,
}

/// Why we sent a member a neighbour handshake.
pub enum HandshakeReason {
    /// We were looking for neighbours.
    Search,
    /// A node with no room for more neighbours accepted us, and referred us to one of its neighbours.
    Referred { by: NodeId, depth: u8 },
    /// A full neighbour asked us to take the member in its place, and waits for our answer.
    Interleave { by: NodeId, request_id: String },
}

/// A routed message that was sent to one hop, and the hops to try if that one does not take it.
pub struct RouteRetry {
    pub mode: RouteMode,
    pub body: Any,
    pub fallbacks: Vec<NodeId>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum RouteMode {
    /// To the node with the target id.
    Route,
    /// To a relay, which routes it on to the payload's target.
    Forward,
    /// Towards a key. Every hop answers.
    Lookup,
}

impl RouteMode {
    pub fn method(self) -> &'static str {
        match self {
            RouteMode::Route => "routeMessage",
            RouteMode::Forward => "forwardMessage",
            RouteMode::Lookup => "routeRequest",
        }
    }
}

/// The running lookups. The map needs no limit, because each kind of requester limits its own.
pub type Lookups = HashMap<CallId, Lookup>;

pub struct Lookup {
    pub requester: Requester,
    pub key: NodeId,
    /// Of the nodes that we sent it to.
    pub unanswered: Vec<NodeId>,
    pub nearest_to_answer: Option<NodeId>,
    pub found: LookupResult,
    pub timer: TimerKey,
}

pub enum Requester {
    Survey(PartitionName),
    /// A node that is joining through us, and waits for the answer to this request.
    JoiningNode(NodeId, String),
}

#[derive(Default)]
pub struct LookupResult {
    /// The newest entry of each creator.
    pub entries: Vec<Entry>,
    /// The nodes nearest to the key that any hop is connected to, nearest first.
    pub nearest: Vec<Contact>,
    /// Some path reached its end.
    pub is_complete: bool,
    /// Another node returned our own entry, unchanged.
    pub lists_us: bool,
}

impl LookupResult {
    pub fn add(&mut self, entry: Entry) {
        let version = |entry: &Entry| (entry.created.map(|time| (time.seconds, time.nanoseconds)), entry.deleted);
        match self.entries.iter().position(|known| known.creator == entry.creator) {
            Some(known) if version(&self.entries[known]) < version(&entry) => self.entries[known] = entry,
            None if self.entries.len() < ENTRIES_PER_KEY_MAX => self.entries.push(entry),
            _ => {}
        }
    }
}
