//! Checks that publishers can find us, by looking as a joining browser does.
//!
//! Our own surveys start at the nodes that we have stored at, so they find our entry even where nobody else would. A
//! *sample* has an entry point fetch the list of one random partition instead. One sample runs at a time.

use pombal_proto::overlay::dht::{ExternalFetchRequest, ExternalFetchResponse};
use rand::seq::IteratorRandom;

use super::state::{CallPurpose, PartitionName, Peer, Priority, Timer};
use crate::{
    address::NodeId,
    limits::{SAMPLE_PERIOD, SAMPLE_PERIOD_AFTER_MISS, SAMPLE_TIMEOUT},
    rpc::{Body, service},
};

impl Peer {
    pub(super) fn sample(&mut self) {
        match self.choose_sample() {
            Some((name, key, node)) => {
                let request = ExternalFetchRequest { key: key.to_wire() }.pack();
                let purpose = CallPurpose::Sample(name);
                self.call(node, service::LAYER_0, "externalFetchData", request, SAMPLE_TIMEOUT, purpose);
            }
            None => self.schedule_sample(false),
        }
    }

    /// A partition, its key, and the node to ask.
    fn choose_sample(&mut self) -> Option<(PartitionName, NodeId, NodeId)> {
        let (name, partition) = self.partitions.iter().choose(&mut self.rng)?;
        if !partition.is_join_complete {
            return None;
        }
        let mut nodes: Vec<NodeId> = self.linked_entry_points().collect();
        if nodes.is_empty() {
            // Every stock node answers as an entry point does.
            let is_stock = |node: &NodeId| self.links.get(*node).is_some_and(|link| !link.is_pombal && link.we_dialled);
            nodes.extend(self.links.by_distance(self.me.id).filter(is_stock));
        }
        let node = nodes.into_iter().choose(&mut self.rng)?;
        Some((name.clone(), partition.key, node))
    }

    pub(super) fn sample_answered(&mut self, name: &PartitionName, response: Option<ExternalFetchResponse>) {
        let own = Some(self.me.to_wire().pack());
        let is_listed = response.map(|it| it.entries.iter().any(|entry| !entry.deleted && entry.data == own));
        // A partition that has been left meanwhile is rightly not listed.
        if self.partitions.get(name).is_none_or(|partition| !partition.is_join_complete) {
            return self.schedule_sample(false);
        }
        let outcome = is_listed.map_or("no_answer", |is_listed| if is_listed { "listed" } else { "not_listed" });
        metrics::counter!("pombal_overlay_samples_total", "outcome" => outcome).increment(1);
        is_listed.into_iter().for_each(|is_listed| self.samples.record(is_listed));
        let is_miss = is_listed == Some(false);
        if is_miss {
            self.announce(name, Priority::Normal);
            self.survey(name, Priority::Normal);
        }
        self.schedule_sample(is_miss || self.samples.is_unfindable);
    }

    fn schedule_sample(&mut self, is_urgent: bool) {
        let at = self.jittered_deadline(if is_urgent { SAMPLE_PERIOD_AFTER_MISS } else { SAMPLE_PERIOD });
        self.timers.set(at, Timer::Sample);
    }
}
