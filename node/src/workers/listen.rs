//! Keeps the overlay in this member's share of the assigned partitions. [`crate::policy::listeners`] has the rule.
//!
//! A member vouches only for what it has finished joining, so a handover always joins before it leaves. Its word counts
//! only for partitions that it is known to have heard of, so all members join a new one, and the spare ones leave later.

use std::{
    cmp::Reverse,
    collections::{HashMap, HashSet, VecDeque},
    sync::Arc,
    time::Duration,
};

use futures::{StreamExt, stream::FuturesUnordered};
use parking_lot::RwLock;
use pombal_cluster::{Cluster, Fellow};
use pombal_overlay::{NodeId, Overlay};
use pombal_proto::{SigningKey, StreamId, StreamPart, archive::Duty};
use prost::Message;
use tokio::time::{MissedTickBehavior, interval};
use tokio_util::sync::CancellationToken;

use super::acknowledge::Acknowledger;
use crate::{
    policy::{
        listeners::{self, Pledge, Turn},
        quota::Quotas,
    },
    streams::Streams,
};

/// Enough for any one stream's partitions to wait side by side.
const ACKNOWLEDGEMENTS_AT_ONCE: usize = 128;
const VOUCH_INTERVAL: Duration = Duration::from_millis(250);

/// The partitions in which another member is to propose before this one.
#[derive(Clone, Default)]
pub struct Deferred(Arc<RwLock<HashSet<StreamPart>>>);

impl Deferred {
    pub fn contains(&self, part: &StreamPart) -> bool {
        self.0.read().contains(part)
    }
}

struct Assigned {
    seed: u64,
    /// The first version of the assignments that had it.
    since: u64,
    is_joined: bool,
}

struct Peer {
    pledge: Pledge,
    node_id: Option<NodeId>,
    /// The newest version of our assignments that it has been seen to share.
    agreed: u64,
}

pub struct Listener {
    cluster: Cluster,
    overlay: Overlay,
    deferred: Deferred,
    quotas: Quotas,
    leaving: CancellationToken,
    assigned: HashMap<StreamPart, Assigned>,
    version: u64,
    /// The version that the overlay last followed. Partitions that are newer than this are joined first.
    shared_out: u64,
    /// Of `assigned`, in any order.
    digest: u64,
    peers: Vec<Peer>,
    duty: Duty,
}

fn duty_of(fellow: &Fellow) -> Duty {
    Duty::decode(fellow.note.clone()).unwrap_or_default()
}

/// Resolves once every other member that stays vouches for its partitions without this one.
pub async fn handed_over(cluster: &Cluster) {
    let own = cluster.member_id().0;
    let has_taken_over = |duty: Duty| duty.is_leaving || !(duty.roster.is_empty() || duty.roster.contains(&own));
    let _ = cluster.fellows().wait_for(|fellows| fellows.iter().flatten().map(duty_of).all(has_taken_over)).await;
}

impl Listener {
    /// Once `leaving` is cancelled it vouches for nothing, but stays where it is.
    pub fn new(
        cluster: Cluster,
        overlay: Overlay,
        deferred: Deferred,
        quotas: Quotas,
        leaving: CancellationToken,
    ) -> Listener {
        let duty = Duty { node_id: overlay.node_id().as_bytes().to_vec().into(), ..Duty::default() };
        let (assigned, peers) = (HashMap::new(), Vec::new());
        Listener {
            cluster,
            overlay,
            deferred,
            quotas,
            leaving,
            assigned,
            version: 0,
            shared_out: 1,
            digest: 0,
            peers,
            duty,
        }
    }

    /// Takes what is known now as acknowledged before the restart, and returns the task that follows changes.
    pub fn start(mut self, streams: &Streams, key: SigningKey) -> impl Future<Output = ()> + use<> {
        let acknowledger = Acknowledger::new(self.overlay.clone(), key);
        let (mut changes, streams) = (streams.subscribe(), streams.clone());
        self.assign(&streams, &acknowledger.outlet);

        async move {
            let mut fellows = self.cluster.fellows();
            let _ = fellows.wait_for(Option::is_some).await;
            let mut ticks = interval(VOUCH_INTERVAL);
            ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
            let (mut unacknowledged, mut acknowledging) = (VecDeque::new(), FuturesUnordered::new());
            fellows.mark_changed();
            loop {
                while acknowledging.len() < ACKNOWLEDGEMENTS_AT_ONCE
                    && let Some(part) = unacknowledged.pop_front()
                {
                    acknowledging.push(acknowledger.acknowledge(part));
                }
                tokio::select! {
                    biased;
                    Ok(()) = fellows.changed() => {}
                    _ = ticks.tick() => {
                        self.vouch();
                        continue;
                    }
                    Ok(()) = changes.changed() => {
                        let new = self.assign(&streams, &acknowledger.outlet);
                        for part in new.iter().filter(|part| part.partition == 0) {
                            tracing::info!(stream = ?part.stream.as_str(), "storing a stream");
                        }
                        unacknowledged.retain(|part| self.assigned.contains_key(part));
                        // The newest first: nobody waits for the thousands that a search has just found.
                        new.into_iter().for_each(|part| unacknowledged.push_front(part));
                    }
                    Some(()) = acknowledging.next() => continue,
                }
                self.meet(fellows.borrow_and_update().as_deref().unwrap_or_default());
                self.share_out(&acknowledger.outlet).await;
            }
        }
    }

    /// Returns the partitions that are new.
    fn assign(&mut self, streams: &Streams, outlet: &StreamPart) -> Vec<StreamPart> {
        let assigned = streams.assigned();
        let shares = self.partition_shares(&assigned);
        let count = |part: &StreamPart| shares.get(&part.stream).copied().unwrap_or(0);
        for (part, _) in self.assigned.extract_if(|part, _| part.partition >= count(part)) {
            if part != *outlet {
                self.overlay.leave(&part);
            }
        }
        self.version += 1;
        let parts = shares.iter().flat_map(|(id, &count)| (0..count).map(|partition| id.part(partition)));
        let new: Vec<_> = parts.filter(|part| !self.assigned.contains_key(part)).collect();
        for part in &new {
            self.assigned
                .insert(part.clone(), Assigned { seed: listeners::seed(part), since: self.version, is_joined: false });
        }
        self.digest = self.assigned.values().fold(0, |digest, it| digest ^ it.seed);
        new
    }

    /// How many partitions of each assigned stream are to be stored.
    fn partition_shares<'a>(&self, assigned: &'a [(StreamId, u32)]) -> HashMap<&'a StreamId, u32> {
        let assigned = || assigned.iter().map(|(id, partitions)| (id, *partitions));
        let mut wanted: Vec<_> = self.cluster.with_catalog(|catalog| {
            let age = |id: &StreamId| catalog.entry(id.as_str()).map_or(u64::MAX, |entry| entry.number);
            assigned().filter(|(id, _)| !catalog.is_blocked(id)).map(|stream| (age(stream.0), stream)).collect()
        });
        wanted.sort_unstable_by_key(|&(age, (id, _))| (age, id.as_str()));
        let shares = self.quotas.share_partitions(wanted.into_iter().map(|(_, stream)| stream));
        let refused = assigned().map(|(_, count)| count).sum::<u32>() - shares.values().sum::<u32>();
        metrics::gauge!("pombal_quota_partitions_refused").set(refused);
        metrics::gauge!("pombal_streams_assigned").set(assigned().count() as f64);
        shares
    }

    fn meet(&mut self, fellows: &[Fellow]) {
        let peer = |fellow: &Fellow| {
            let Duty { node_id, roster, assignments, .. } = duty_of(fellow);
            let node_id = <[u8; 20]>::try_from(&node_id[..]).ok().map(NodeId::from);
            // A member that has restarted has a new node id, and may have forgotten recent assignments.
            let before = self.peers.iter().find(|it| (it.pledge.member, it.node_id) == (fellow.id.0, node_id));
            let agreed = if assignments == self.digest { self.version } else { before.map_or(0, |it| it.agreed) };
            Peer { pledge: Pledge { member: fellow.id.0, roster }, node_id, agreed }
        };
        self.peers = fellows.iter().map(peer).collect();
        self.overlay.set_fellows(self.peers.iter().filter_map(|peer| peer.node_id));
    }

    async fn share_out(&mut self, outlet: &StreamPart) {
        let (own, mut deferred, mut backlog) = (self.cluster.member_id().0, HashSet::new(), Vec::new());
        for (part, assigned) in &mut self.assigned {
            let informed = self.peers.iter().filter(|peer| peer.agreed >= assigned.since);
            let turn = listeners::turn(assigned.seed, own, informed.map(|peer| &peer.pledge));
            if turn != Turn::First {
                deferred.insert(part.clone());
            }
            let stays = assigned.is_joined && (self.leaving.is_cancelled() || part == outlet);
            let is_wanted = turn != Turn::Away || stays;
            match (std::mem::replace(&mut assigned.is_joined, is_wanted), is_wanted) {
                (false, true) if assigned.since > self.shared_out => self.overlay.join(part.clone()),
                (false, true) => backlog.push(part.clone()),
                (true, false) => self.overlay.leave(part),
                _ => {}
            }
        }
        *self.deferred.0.write() = deferred;
        self.shared_out = self.version;

        // Thousands take a while to join, and the next message most likely comes where the last ones did.
        let newest = self.cluster.newest_rows(&backlog).await.unwrap_or_else(|_| vec![0; backlog.len()]);
        let mut backlog: Vec<_> = backlog.into_iter().zip(newest).collect();
        backlog.sort_by_key(|&(_, newest)| Reverse(newest));
        backlog.into_iter().for_each(|(part, _)| self.overlay.join_in_turn(part));
    }

    fn vouch(&mut self) {
        let overlay = self.overlay.status();
        self.duty.is_leaving = self.leaving.is_cancelled();
        // Publishers cannot find a member whose entries have lapsed, however well the other members reach it.
        if self.duty.is_leaving || overlay.lapsed * 10 > overlay.partitions {
            self.duty.roster.clear();
        } else if overlay.joining == 0 {
            let vouching = self.peers.iter().filter(|peer| !peer.pledge.roster.is_empty());
            self.duty.roster = vouching.map(|peer| peer.pledge.member).chain([self.cluster.member_id().0]).collect();
            self.duty.assignments = self.digest;
        }
        self.cluster.set_note(self.duty.encode_to_vec().into());
    }
}
