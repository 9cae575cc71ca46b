//! Finds the nodes that should hold our entries, and links to them.
//!
//! A stock node never frees a key that it has held, and each one slows it down. So before an entry is first stored, we
//! *locate* its key: we ask the nearest node that we know for nearer ones, until it names none.
//!
//! Later, each holder is asked now and then about a key that it holds, and about the nodes behind its own IP address. An
//! answer names five nodes at most, so it takes several to find all that tie. A link to a better holder makes `announce`
//! store there.

use pombal_proto::overlay::dht::ClosestPeersResponse;

use super::state::{CallPurpose, Locating, PartitionName, Peer, RoundId};
use crate::{
    address::{Contact, NodeId},
    limits::{CALL_TIMEOUT, EXPLORE_PERIOD, LOCATE_CALL_TIMEOUT, LOCATE_CALLS_MAX, LOCATE_TIMEOUT, NEAREST_NODES},
};

impl Peer {
    /// Ends in [`Peer::store_entry`].
    pub(super) fn locate(&mut self, id: RoundId, name: PartitionName, key: NodeId) {
        self.ask_nearest(id, Locating { name, key, started: self.now, answered: Vec::new(), unanswered: Vec::new() });
    }

    fn ask_nearest(&mut self, id: RoundId, locating: Locating) {
        let Locating { key, started, ref answered, ref unanswered, .. } = locating;
        let may_go_on = self.now < started + LOCATE_TIMEOUT && answered.len() + unanswered.len() < LOCATE_CALLS_MAX;
        let holders = self.links.choose_holders(key, self.holders_wanted(), self.now);
        let nearest = holders.into_iter().find(|node| !unanswered.contains(node));
        match nearest.filter(|node| may_go_on && !answered.iter().any(|it| it.ties_with(*node))) {
            Some(node) => {
                self.call_for_closest_peers(node, key, LOCATE_CALL_TIMEOUT, CallPurpose::Locate(id));
                self.announcer.locating.insert(id, locating);
            }
            None => self.store_entry(id, locating.name),
        }
    }

    pub(super) fn locate_answered(&mut self, id: RoundId, node: NodeId, response: Option<ClosestPeersResponse>) {
        let Some(mut locating) = self.announcer.locating.remove(&id) else { return };
        match response {
            Some(response) => {
                locating.answered.push(node);
                self.link_to_holders(locating.key, response);
            }
            None => locating.unanswered.push(node),
        }
        self.ask_nearest(id, locating);
        self.start_rounds();
    }

    pub(super) fn explore_around(&mut self, holder: NodeId, key: NodeId) {
        let Some(link) = self.links.get_mut(holder) else { return };
        if link.explored_at.is_none_or(|at| at + EXPLORE_PERIOD <= self.now) {
            link.explored_at = Some(self.now);
            for target in [key, holder.random_tie(&mut self.rng)] {
                self.call_for_closest_peers(holder, target, CALL_TIMEOUT, CallPurpose::Explore(key));
            }
        }
    }

    pub(super) fn link_to_holders(&mut self, key: NodeId, response: ClosestPeersResponse) {
        let wanted = self.holders_wanted();
        for contact in response.peers.iter().take(NEAREST_NODES).filter_map(Contact::from_wire) {
            if self.links.would_hold(key, contact.id, wanted) {
                self.ensure_holder_link(&contact);
            }
        }
    }
}
