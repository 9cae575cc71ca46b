//! Keeps a link to every entry point. One that is down is dialled again with backoff, without a limit on attempts.

use tracing::{info, warn};

use super::state::{EntryPointState, Peer, Timer};
use crate::{
    address::{Contact, EntryPoint, NodeId},
    limits::{ENTRY_POINT_RETRY_MAX, ENTRY_POINT_RETRY_MIN},
    timers::backoff,
};

impl Peer {
    pub(super) fn add_entry_point(&mut self, entry_point: EntryPoint) {
        if entry_point.node_id != self.me.id && !self.is_entry_point(entry_point.node_id) {
            let retry = Some(self.timers.set(self.now, Timer::EntryPoint(entry_point.node_id)));
            self.entry_points.push(EntryPointState { entry_point, failures: 0, linked_at: None, retry });
        }
    }

    pub(super) fn is_entry_point(&self, node: NodeId) -> bool {
        self.entry_point_index(node).is_some()
    }

    pub(super) fn linked_entry_points(&self) -> impl Iterator<Item = NodeId> {
        self.entry_points.iter().map(|state| state.entry_point.node_id).filter(|&id| self.links.get(id).is_some())
    }

    pub(super) fn dial_entry_point(&mut self, node: NodeId) {
        if let Some(index) = self.entry_point_index(node) {
            self.open_link(&Contact::new(node, Some(self.entry_points[index].entry_point.endpoint.clone())), true);
        }
    }

    /// Records a new link. Returns whether the node is an entry point to which we had no link.
    pub(super) fn entry_point_linked(&mut self, node: NodeId) -> bool {
        let Some(index) = self.entry_point_index(node) else { return false };
        let state = &mut self.entry_points[index];
        self.timers.cancel(state.retry.take());
        if state.linked_at.is_some() {
            return false;
        }
        state.linked_at = Some(self.now);
        info!(endpoint = %state.entry_point.endpoint, "connected to an entry point");
        true
    }

    pub(super) fn entry_point_lost(&mut self, node: NodeId, reason: &str) {
        let Some(index) = self.entry_point_index(node) else { return };
        let state = &mut self.entry_points[index];
        // A link that closes as soon as it opens counts as one more failure.
        if state.linked_at.take().is_some_and(|since| self.now >= since + ENTRY_POINT_RETRY_MAX) {
            state.failures = 0;
        }
        state.failures = state.failures.saturating_add(1);
        if state.failures == 1 || state.failures.is_multiple_of(60) {
            warn!(endpoint = %state.entry_point.endpoint, ?reason, "no connection to an entry point; trying again");
        }
        let delay = backoff(ENTRY_POINT_RETRY_MIN, ENTRY_POINT_RETRY_MAX, state.failures);
        let at = self.jittered_deadline(delay);
        let retry = self.timers.set(at, Timer::EntryPoint(node));
        self.timers.cancel(self.entry_points[index].retry.replace(retry));
    }

    fn entry_point_index(&self, node: NodeId) -> Option<usize> {
        self.entry_points.iter().position(|state| state.entry_point.node_id == node)
    }
}
