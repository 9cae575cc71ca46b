//! The table of connections, and what we know about each. `handshake` opens and closes them.
//!
//! - A *socket* is a WebSocket, in any state.
//! - A *pending link* is an attempt to connect to a node. It holds the frames that wait for the connection.
//! - A *link* is a socket whose handshake is complete.

use std::{
    sync::{Arc, atomic::AtomicUsize},
    time::Instant,
};

use bytes::Bytes;

use super::ids::PartitionName;
use crate::{
    address::{Contact, Endpoint, NodeId},
    limits::{
        CONNECT_TIMEOUT, DIALLING_SHARE, HOLDER_BACKOFF, HOLDER_RESPONSE_TIMEOUT, HOLDERS_MAX, ITEM_OVERHEAD_BYTES,
        LOCK_IDLE_TIMEOUT, NEAREST_NODES, PENDING_LINK_BYTES_MAX, SLOW_DIAL, STORES_PER_HOLDER_MAX,
    },
    maps::{HashMap, HashSet},
    outbox::Outbox,
    routing_table::RoutingTable,
    timers::TimerKey,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct SocketId(u64);

/// A request to the driver to open a socket. The driver cancels the dial if the outbox closes first.
pub struct Dial {
    pub socket: SocketId,
    pub outbox: Arc<Outbox>,
    pub endpoint: Endpoint,
    /// Configured by the operator, not learned from a peer.
    pub is_entry_point: bool,
}

#[derive(Default)]
pub struct Links {
    pub sockets: HashMap<SocketId, Socket>,
    pub pending: HashMap<NodeId, PendingLink>,
    open: HashMap<NodeId, Link>,
    /// The keys of `open`.
    table: RoutingTable,
    pub unreachable_until: HashMap<NodeId, Instant>,
    pub dials: Vec<Dial>,
    pub sockets_max: usize,
    sockets_made: u64,
    queued_bytes: Arc<AtomicUsize>,
    queued_bytes_max: usize,
}

pub struct Socket {
    pub outbox: Arc<Outbox>,
    pub role: Role,
    pub timer: Option<TimerKey>,
}

#[derive(Clone, Copy)]
pub enum Role {
    Accepted,
    Dialled(NodeId),
    /// A socket keeps this role after a newer one replaces it, so that frames in flight are still handled.
    Linked(NodeId),
    /// Its handshake names a linked node, and waits until we know whether that link is alive.
    Duplicate,
    ConnectivityCheck,
    Closing,
}

pub struct PendingLink {
    pub contact: Contact,
    pub since: Instant,
    /// One of us has asked the other to dial, so asking again would be no use.
    pub is_dial_back_requested: bool,
    /// The link is to be locked once it is open.
    pub is_needed: bool,
    /// Absent while we wait for the node to dial us.
    pub socket: Option<SocketId>,
    pub frames: Vec<Bytes>,
    pub bytes: usize,
    pub timer: TimerKey,
}

pub struct Link {
    pub contact: Contact,
    /// The node says that it runs Pombal.
    pub is_pombal: bool,
    /// We have paused reading from it, so missing replies are not its fault.
    pub paused: bool,
    /// The partitions in which it is our neighbour.
    pub partitions: HashSet<PartitionName>,
    pub socket: SocketId,
    pub outbox: Arc<Outbox>,
    pub we_dialled: bool,
    pub since: Instant,
    /// When we last needed the link for the DHT. While this is set, we have locked it: we have asked the node to keep
    /// it open.
    pub needed_at: Option<Instant>,
    /// The node has asked us to keep the link open.
    pub is_locked: bool,
    pub store_health: StoreHealth,
    /// When we last asked it about the nodes around it.
    pub explored_at: Option<Instant>,
}

/// How a node has been answering our requests to store.
#[derive(Default)]
pub struct StoreHealth {
    unanswered: usize,
    /// Since when we have been waiting for its next answer.
    waiting_since: Option<Instant>,
    backoff_until: Option<Instant>,
}

impl StoreHealth {
    fn is_responsive(&self, now: Instant) -> bool {
        self.unanswered < STORES_PER_HOLDER_MAX
            && self.waiting_since.is_none_or(|since| now < since + HOLDER_RESPONSE_TIMEOUT)
            && self.backoff_until.is_none_or(|until| until <= now)
    }
}

impl Links {
    pub fn new(sockets_max: usize, queued_bytes_max: usize) -> Links {
        Links { sockets_max, queued_bytes_max, ..Links::default() }
    }

    /// How many links may be opening at one time. The limits on sockets lie this far apart.
    pub fn pending_max(&self) -> usize {
        self.sockets_max.div_ceil(DIALLING_SHARE)
    }

    /// How many more sockets there may be.
    pub fn free_sockets(&self) -> usize {
        self.sockets_max.saturating_sub(self.sockets.len())
    }

    pub fn count(&self) -> usize {
        self.open.len()
    }

    pub fn get(&self, node: NodeId) -> Option<&Link> {
        self.open.get(&node)
    }

    pub fn get_mut(&mut self, node: NodeId) -> Option<&mut Link> {
        self.open.get_mut(&node)
    }

    pub fn is_open_or_pending(&self, node: NodeId) -> bool {
        self.open.contains_key(&node) || self.pending.contains_key(&node)
    }

    pub fn table(&self) -> &RoutingTable {
        &self.table
    }

    pub fn insert(&mut self, link: Link) {
        self.table.insert(link.contact.id);
        self.open.insert(link.contact.id, link);
    }

    pub fn remove(&mut self, node: NodeId) -> Option<Link> {
        self.table.remove(node);
        self.open.remove(&node)
    }

    /// Every linked node, nearest to `target` first.
    pub fn by_distance(&self, target: NodeId) -> impl Iterator<Item = NodeId> {
        self.table.by_distance(target)
    }

    pub fn count_nearer(&self, target: NodeId, than: NodeId, at_most: usize) -> usize {
        self.by_distance(target).take(at_most).take_while(|id| id.distance(target) < than.distance(target)).count()
    }

    /// The nearest nodes that answer our store requests in time. If none does, the nearest nodes.
    pub fn responsive(&self, key: NodeId, count: usize, now: Instant) -> Vec<NodeId> {
        let candidates = self.by_distance(key).take(4 * NEAREST_NODES);
        let chosen: Vec<_> =
            candidates.filter(|id| self.open[id].store_health.is_responsive(now)).take(count).collect();
        if chosen.is_empty() { self.by_distance(key).take(count).collect() } else { chosen }
    }

    /// Like [`Links::responsive`], with the nodes that tie with them.
    pub fn responsive_with_ties(&self, key: NodeId, count: usize, now: Instant) -> Vec<NodeId> {
        let mut chosen = self.responsive(key, count, now);
        if let Some(&last) = chosen.last() {
            let farther = self.by_distance(key).skip_while(|&id| id != last).skip(1);
            let tied = farther.take_while(|id| id.ties_with(last)).take(HOLDERS_MAX - count);
            chosen.extend(tied.filter(|id| self.open[id].store_health.is_responsive(now)));
        }
        chosen
    }

    /// Whether a link to `node` would make it one of the `count` holders of `key`, or one that ties with them.
    pub fn would_hold(&self, key: NodeId, node: NodeId, count: usize) -> bool {
        self.by_distance(key).nth(count - 1).is_none_or(|last| {
            node.distance(key) < last.distance(key)
                || node.ties_with(last) && self.count_nearer(key, node, HOLDERS_MAX) < HOLDERS_MAX
        })
    }

    /// The responsive nodes nearest to `key` with their ties, and any nearer nodes whose links are still pending. Nearest
    /// first.
    pub fn choose_holders(&self, key: NodeId, count: usize, now: Instant) -> Vec<NodeId> {
        let mut chosen = self.responsive_with_ties(key, count, now);
        let farthest = chosen.get(count - 1).map(|id| id.distance(key));
        let is_promising = |it: &PendingLink| it.bytes < PENDING_LINK_BYTES_MAX / 2 && now < it.since + SLOW_DIAL;
        let pending = self.pending.iter().filter(|(_, pending)| is_promising(pending)).map(|(&id, _)| id);
        let mut nearer: Vec<NodeId> = pending.filter(|id| farthest.is_none_or(|it| id.distance(key) < it)).collect();
        nearer.sort_unstable_by_key(|id| id.distance(key));
        chosen.extend(nearer.into_iter().take(count));
        chosen.sort_unstable_by_key(|id| id.distance(key));
        chosen
    }

    /// Like [`Links::choose_holders`], without the linked nodes that pending ones displace. Those were only on the way to
    /// the key. The nearest of them stays, in case the pending links fail.
    pub fn choose_first_holders(&self, key: NodeId, count: usize, now: Instant) -> Vec<NodeId> {
        let mut chosen = self.choose_holders(key, count, now);
        let nearest_linked = chosen.iter().copied().find(|id| self.open.contains_key(id));
        if let Some(&last) = chosen.get(count - 1) {
            chosen.retain(|&id| {
                id.distance(key) < last.distance(key) || id.ties_with(last) || Some(id) == nearest_linked
            });
        }
        chosen
    }

    pub fn note_store_sent(&mut self, node: NodeId, now: Instant) {
        if let Some(Link { store_health, .. }) = self.open.get_mut(&node) {
            store_health.unanswered += 1;
            store_health.waiting_since.get_or_insert(now);
        }
    }

    pub fn note_store_ended(&mut self, node: NodeId, is_stored: bool, now: Instant) {
        if let Some(Link { store_health, .. }) = self.open.get_mut(&node) {
            store_health.unanswered = store_health.unanswered.saturating_sub(1);
            store_health.waiting_since = (store_health.unanswered > 0).then_some(now);
            store_health.backoff_until = (!is_stored).then_some(now + HOLDER_BACKOFF);
        }
    }

    /// The best link to close, among those that no partition needs. A link that has only just opened goes last, since its
    /// node may be about to join one. Before it go the links that the DHT needs, and before those the locked ones.
    pub fn eviction_candidate(&self, is_kept: impl Fn(NodeId) -> bool, now: Instant) -> Option<NodeId> {
        let unused = || self.open.iter().filter(|(id, it)| it.partitions.is_empty() && !is_kept(**id));
        let is_new = |link: &Link| link.needed_at.is_none() && now < link.since + CONNECT_TIMEOUT;
        // Many new links that do nothing are a crowd, which must not displace the holders.
        let spares_new = unused().filter(|(_, link)| is_new(link)).count() <= self.pending_max();
        let worth = |link: &Link| (spares_new && is_new(link), link.needed_at, link.is_locked, link.since);
        unused().min_by_key(|(_, link)| worth(link)).map(|(&id, _)| id)
    }

    /// The sockets that are not links and that we are not dialling: callers that have sent no handshake, probes, and
    /// sockets that are slow to close.
    pub fn silent_sockets(&self) -> impl Iterator<Item = SocketId> {
        let is_silent = |socket: &Socket| !matches!(socket.role, Role::Linked(_) | Role::Dialled(_));
        self.sockets.iter().filter(move |(_, it)| is_silent(it) && !it.outbox.is_aborted()).map(|(&id, _)| id)
    }

    /// Marks the links that have not been needed for `LOCK_IDLE_TIMEOUT` as unneeded, and returns their nodes.
    pub fn release_unneeded(&mut self, is_kept: impl Fn(NodeId) -> bool, now: Instant) -> Vec<NodeId> {
        let is_stale = |at: &mut Instant| *at + LOCK_IDLE_TIMEOUT <= now;
        let others = self.open.iter_mut().filter(|(id, _)| !is_kept(**id));
        others.filter_map(|(&id, link)| link.needed_at.take_if(is_stale).map(|_| id)).collect()
    }

    /// Whether the frame was queued, on a link or for one that is opening. Never dials.
    pub fn send(&mut self, to: NodeId, frame: Bytes) -> bool {
        if let Some(link) = self.open.get(&to) {
            return link.outbox.push(frame);
        }
        let cost = frame.len() + ITEM_OVERHEAD_BYTES;
        let Some(pending) = self.pending.get_mut(&to).filter(|it| it.bytes + cost <= PENDING_LINK_BYTES_MAX) else {
            return false;
        };
        pending.bytes += cost;
        pending.frames.push(frame);
        true
    }

    pub fn sweep(&mut self, now: Instant) {
        self.unreachable_until.retain(|_, until| *until > now);
    }

    pub fn add_socket(&mut self, role: Role) -> (SocketId, Arc<Outbox>) {
        self.sockets_made += 1;
        let id = SocketId(self.sockets_made);
        let outbox = Arc::new(Outbox::new(self.queued_bytes.clone(), self.queued_bytes_max));
        self.sockets.insert(id, Socket { outbox: outbox.clone(), role, timer: None });
        (id, outbox)
    }
}
