//! Closes sockets when they are near their limit, so that there is always room for a publisher and for a nearer holder.
//!
//! Sockets that are not links go first, then the links that nothing needs, and then the links to holders. A neighbour's
//! link is never closed.

use super::state::{Peer, SocketId};
use crate::{
    address::{Contact, NodeId},
    limits::NEIGHBORHOOD_SIZE,
};

impl Peer {
    /// Closes the socket that has done least, so that no crowd can lock publishers out.
    pub(super) fn make_room(&mut self) {
        // While silent sockets are few, they are probably honest handshakes on their way.
        let silent: Vec<SocketId> = self.links.silent_sockets().collect();
        if silent.len() > self.links.pending_max()
            && let Some(&oldest) = silent.iter().min()
        {
            self.close_socket(oldest);
            self.abort_socket(oldest);
        } else if let Some(node) = self.eviction_candidate() {
            self.evict(node);
        }
    }

    fn eviction_candidate(&self) -> Option<NodeId> {
        let kept = self.links_for_routing();
        self.links.eviction_candidate(|node| kept.contains(&node), self.now)
    }

    fn evict(&mut self, node: NodeId) {
        let Some(socket) = self.links.get(node).map(|link| link.socket) else { return };
        self.unlink(node);
        self.abort_socket(socket);
    }

    fn abort_socket(&mut self, socket: SocketId) {
        self.links.sockets.get(&socket).inspect(|socket| socket.outbox.abort());
        metrics::counter!("pombal_connections_evicted_total", "kind" => "overlay").increment(1);
    }

    /// The links through which the network reaches us: our nearest nodes, and the entry points.
    pub(super) fn links_for_routing(&self) -> Vec<NodeId> {
        self.links.by_distance(self.me.id).take(NEIGHBORHOOD_SIZE).chain(self.linked_entry_points()).collect()
    }

    /// Like [`Peer::ensure_link`], but leaves room, so that holders are not dialled only to make way again. Near the limit,
    /// the link takes the place of one that nothing needs.
    pub(super) fn ensure_holder_link(&mut self, contact: &Contact) -> bool {
        if self.links.free_sockets() > 3 * self.links.pending_max() || self.links.is_open_or_pending(contact.id) {
            return self.ensure_link(contact);
        }
        let is_unneeded = |node: &NodeId| self.links.get(*node).is_some_and(|link| link.needed_at.is_none());
        let Some(unneeded) = self.eviction_candidate().filter(is_unneeded) else { return false };
        let is_opening = self.ensure_link(contact);
        if is_opening {
            self.evict(unneeded);
        }
        is_opening
    }
}
