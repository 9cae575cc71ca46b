//! Calls and lookups that wait for an answer, and what to do when it comes.

use pombal_proto::overlay::dht::{Any, Entry};

use super::ids::{CallId, Name, RoundId};
use crate::{
    address::{Contact, NodeId},
    limits::ENTRIES_PER_KEY_MAX,
    maps::HashMap,
    timers::TimerKey,
};

pub struct Call {
    pub to: NodeId,
    pub purpose: Purpose,
    pub timer: TimerKey,
}

/// What to do with the reply.
pub enum Purpose {
    Explore(NodeId),
    Route(Retry),
    Store(RoundId),
    Handshake(Name, Motive),
    Update(Name),
}

/// Why we called a member.
pub enum Motive {
    Own,
    /// A full node accepted us and sent us on to one of its neighbours.
    Referred {
        by: NodeId,
        depth: u8,
    },
    /// A full neighbour asked us to take the member in its place, and waits for our answer.
    Interleave {
        by: NodeId,
        request_id: String,
    },
}

/// A message on its way to one hop, and the hops to try if that one declines.
pub struct Retry {
    pub mode: Mode,
    pub body: Any,
    pub fallbacks: Vec<NodeId>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    /// To the node with the target id.
    Route,
    /// To a relay, which routes it on to the payload's target.
    Forward,
    /// Towards a key. Every hop answers.
    Lookup,
}

impl Mode {
    pub fn method(self) -> &'static str {
        match self {
            Mode::Route => "routeMessage",
            Mode::Forward => "forwardMessage",
            Mode::Lookup => "routeRequest",
        }
    }
}

/// Every kind of asker limits its lookups.
pub type Lookups = HashMap<CallId, Lookup>;

pub struct Lookup {
    pub asker: Asker,
    pub key: NodeId,
    /// Paths that have yet to say that nobody is closer.
    pub open_paths: usize,
    pub found: Found,
    pub timer: TimerKey,
}

pub enum Asker {
    Survey(Name),
    /// A node that is joining through us, and waits for the answer to this request.
    Newcomer(NodeId, String),
}

#[derive(Default)]
pub struct Found {
    /// The newest of each creator.
    pub entries: Vec<Entry>,
    /// The nodes nearest to the key that any hop is connected to, nearest first.
    pub nearest: Vec<Contact>,
    /// Some path reached its end.
    pub is_complete: bool,
    /// Another node gave our own entry, unchanged.
    pub lists_us: bool,
}

impl Found {
    pub fn add(&mut self, entry: Entry) {
        let age = |entry: &Entry| (entry.created.map(|time| (time.seconds, time.nanoseconds)), entry.deleted);
        match self.entries.iter().position(|known| known.creator == entry.creator) {
            Some(known) if age(&self.entries[known]) < age(&entry) => self.entries[known] = entry,
            None if self.entries.len() < ENTRIES_PER_KEY_MAX => self.entries.push(entry),
            _ => {}
        }
    }
}
