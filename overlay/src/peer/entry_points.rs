//! Keeps a link to every entry point, and tries again for ever when one is down.

use tracing::{info, warn};

use super::state::{Gateway, Peer, Timer};
use crate::{
    address::{Contact, EntryPoint, NodeId},
    limits::{ENTRY_POINT_RETRY_MAX, ENTRY_POINT_RETRY_MIN},
    timers::backoff,
};

impl Peer {
    pub(super) fn add_entry_point(&mut self, entry_point: EntryPoint) {
        if entry_point.node_id != self.me.id && !self.is_entry_point(entry_point.node_id) {
            let retry = Some(self.timers.set(self.now, Timer::EntryPoint(entry_point.node_id)));
            self.gateways.push(Gateway { entry_point, failures: 0, linked_at: None, retry });
        }
    }

    pub(super) fn is_entry_point(&self, node: NodeId) -> bool {
        self.gateway(node).is_some()
    }

    pub(super) fn linked_entry_points(&self) -> impl Iterator<Item = NodeId> {
        self.gateways.iter().map(|gateway| gateway.entry_point.node_id).filter(|&id| self.links.get(id).is_some())
    }

    pub(super) fn dial_entry_point(&mut self, node: NodeId) {
        if let Some(index) = self.gateway(node) {
            self.open(&Contact::new(node, Some(self.gateways[index].entry_point.endpoint.clone())), true);
        }
    }

    /// Whether the node is an entry point that we were without.
    pub(super) fn entry_point_linked(&mut self, node: NodeId) -> bool {
        let Some(index) = self.gateway(node) else { return false };
        let gateway = &mut self.gateways[index];
        self.timers.cancel(gateway.retry.take());
        if gateway.linked_at.is_some() {
            return false;
        }
        gateway.linked_at = Some(self.now);
        info!(endpoint = %gateway.entry_point.endpoint, "connected to an entry point");
        true
    }

    pub(super) fn entry_point_lost(&mut self, node: NodeId, reason: &str) {
        let Some(index) = self.gateway(node) else { return };
        let gateway = &mut self.gateways[index];
        // A link that closes as soon as it opens counts as one more failure.
        if gateway.linked_at.take().is_some_and(|since| self.now >= since + ENTRY_POINT_RETRY_MAX) {
            gateway.failures = 0;
        }
        gateway.failures = gateway.failures.saturating_add(1);
        if gateway.failures == 1 || gateway.failures.is_multiple_of(60) {
            warn!(endpoint = %gateway.entry_point.endpoint, ?reason, "no connection to an entry point; trying again");
        }
        let delay = backoff(ENTRY_POINT_RETRY_MIN, ENTRY_POINT_RETRY_MAX, gateway.failures);
        let at = self.in_about(delay);
        let retry = self.timers.set(at, Timer::EntryPoint(node));
        self.timers.cancel(self.gateways[index].retry.replace(retry));
    }

    fn gateway(&self, node: NodeId) -> Option<usize> {
        self.gateways.iter().position(|gateway| gateway.entry_point.node_id == node)
    }
}
