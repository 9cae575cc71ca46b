//! Keeps the overlay in this member's share of the assigned partitions. [`crate::policy::listeners`] has the rule.
//!
//! A member claims only the partitions that it has finished joining. So in a handover, one joins before the other leaves.
//! Another member's claim counts only for partitions that it is known to have heard of. So all members join a new partition
//! at first, and the spare ones leave later.

use std::{cmp::Reverse, collections::HashMap, sync::Arc, time::Duration};

use pombal_cluster::{
    Cluster, LivePeer,
    worker::{Throttle, WorkError, Worked, Worker, ticks},
};
use pombal_overlay::{Endpoint, NodeId, Overlay};
use pombal_proto::{SigningKey, StreamId, StreamPart, archive::Duty};
use prost::Message;
use tokio::{
    sync::watch,
    task::coop::consume_budget,
    time::{Instant, Interval, timeout},
};
use tokio_util::sync::CancellationToken;

use super::acknowledge::Acknowledger;
use crate::{
    agreed::AgreedSettings,
    clock,
    deferred::Deferred,
    observations::{OwnObservations, others_listening_since},
    policy::{
        continuity::{Continuity, Listeners},
        listeners::{self, ListenerClaim, Turn},
    },
    streams::Streams,
};

const CLAIM_INTERVAL: Duration = Duration::from_millis(250);
/// For finding out which partitions to join first. None is joined meanwhile, and the claim is not renewed.
const ORDERING_TIMEOUT: Duration = Duration::from_secs(1);

/// For each assigned stream, how many of its partitions are stored. It is zero for a stream that is refused.
pub type PartitionCounts = Arc<HashMap<StreamId, u32>>;

struct Assigned {
    seed: u64,
    /// The first version of the assignments that had it.
    since: u64,
    is_joined: bool,
    is_deferred: bool,
}

struct Peer {
    claim: ListenerClaim,
    node_id: Option<NodeId>,
    endpoint: Option<Endpoint>,
    /// The newest version of our assignments that it has been seen to share.
    agreed: u64,
}

pub struct Listener {
    cluster: Cluster,
    overlay: Overlay,
    deferred: Deferred,
    settings: AgreedSettings,
    leaving: CancellationToken,
    /// Each stream's partitions, in their order.
    assigned: HashMap<StreamId, Vec<Assigned>>,
    counts: PartitionCounts,
    /// The same, once the overlay has been told to join them.
    joined_counts: watch::Sender<PartitionCounts>,
    continuity: Continuity,
    observations: OwnObservations,
    version: u64,
    /// The version that the overlay last followed. Partitions that are newer than this are joined first.
    shared_out: u64,
    /// Of `assigned`, in any order.
    digest: u64,
    peers: Vec<Peer>,
    duty: Duty,
    streams: Streams,
    stream_changes: watch::Receiver<()>,
    has_new_assignments: bool,
    /// Holds back only the reaction to new assignments. A member that is lost cannot wait.
    throttle: Throttle,
    live_peers: watch::Receiver<Option<Vec<LivePeer>>>,
    claim_ticks: Interval,
    acknowledger: Acknowledger,
}

fn duty_of(live: &LivePeer) -> Duty {
    Duty::decode(live.note.clone()).unwrap_or_default()
}

/// Resolves once every other member that stays claims its partitions without this one.
pub async fn handed_over(cluster: &Cluster) {
    let own = cluster.member_id().0;
    let has_taken_over = |duty: Duty| duty.is_leaving || !(duty.roster.is_empty() || duty.roster.contains(&own));
    let _ =
        cluster.live_peers().wait_for(|live_peers| live_peers.iter().flatten().map(duty_of).all(has_taken_over)).await;
}

impl Worker for Listener {
    const NAME: &'static str = "share partitions";

    /// Until the members or the assignments change, it renews its claim and sends acknowledgements.
    async fn wait(&mut self) {
        // Until the other members have had a moment to answer, it would join every partition.
        if self.live_peers.borrow().is_none() {
            let _ = self.live_peers.wait_for(Option::is_some).await;
            return;
        }
        loop {
            let reassigned = async {
                self.throttle.rest().await;
                self.stream_changes.changed().await
            };
            tokio::select! {
                biased;
                Ok(()) = self.live_peers.changed() => return,
                _ = self.claim_ticks.tick() => self.publish_claim(),
                Ok(()) = reassigned => {
                    self.has_new_assignments = true;
                    return;
                }
                () = self.acknowledger.send_next() => {}
            }
        }
    }

    async fn work(&mut self) -> Result<Worked, WorkError> {
        let began_at = Instant::now();
        let has_new_assignments = std::mem::take(&mut self.has_new_assignments);
        if has_new_assignments {
            let new = self.assign();
            for part in new.iter().filter(|part| part.partition == 0) {
                tracing::info!(stream = ?part.stream.as_str(), "storing a stream");
            }
            self.acknowledger.add(new);
        }
        let live_peers = self.live_peers.borrow_and_update().clone().unwrap_or_default();
        self.note_peers(&live_peers);
        self.share_out().await;
        self.joined_counts
            .send_if_modified(|counts| !Arc::ptr_eq(&std::mem::replace(counts, self.counts.clone()), &self.counts));
        if has_new_assignments {
            self.throttle.note_pass(began_at);
        }
        Ok(Worked::Done)
    }
}

impl Listener {
    /// Assignments that are known already are not acknowledged again. Once `leaving` is cancelled, it withdraws its claim
    /// but stays in its partitions.
    pub fn new(
        cluster: Cluster,
        overlay: Overlay,
        streams: Streams,
        key: SigningKey,
        settings: AgreedSettings,
        observations: OwnObservations,
        leaving: CancellationToken,
    ) -> Listener {
        let mut live_peers = cluster.live_peers();
        live_peers.mark_changed();
        let mut listener = Listener {
            duty: Duty {
                node_id: overlay.node_id().as_bytes().to_vec().into(),
                endpoint: overlay.endpoint().map(Endpoint::to_string).unwrap_or_default(),
                ..Duty::default()
            },
            acknowledger: Acknowledger::new(overlay.clone(), key),
            stream_changes: streams.subscribe_to_assignments(),
            live_peers,
            cluster,
            overlay,
            streams,
            settings,
            leaving,
            deferred: Deferred::default(),
            assigned: HashMap::new(),
            counts: PartitionCounts::default(),
            joined_counts: watch::Sender::default(),
            continuity: Continuity::default(),
            observations,
            version: 0,
            shared_out: 1,
            digest: 0,
            peers: Vec::new(),
            claim_ticks: ticks(CLAIM_INTERVAL),
            has_new_assignments: false,
            throttle: Throttle::default(),
        };
        listener.assign();
        listener
    }

    pub fn deferred(&self) -> Deferred {
        self.deferred.clone()
    }

    pub fn partition_counts(&self) -> watch::Receiver<PartitionCounts> {
        self.joined_counts.subscribe()
    }

    /// Returns the partitions that are new.
    fn assign(&mut self) -> Vec<StreamPart> {
        let counts = Arc::new(self.partitions_to_store());
        self.version += 1;
        let mut has_dropped_any = false;
        self.assigned.retain(|id, partitions| {
            let count = counts.get(id).copied().unwrap_or(0);
            for (partition, dropped) in (count..).zip(partitions.drain(partitions.len().min(count as usize)..)) {
                let part = id.part(partition);
                if part != self.acknowledger.assignments_part {
                    self.overlay.leave(&part);
                }
                self.deferred.set(&part, false);
                self.digest ^= dropped.seed;
                has_dropped_any = true;
            }
            count > 0
        });
        if has_dropped_any {
            self.acknowledger.keep_only(|part| counts.get(&part.stream).is_some_and(|&count| part.partition < count));
        }
        let mut new = Vec::new();
        for (id, &count) in counts.iter().filter(|(_, count)| **count > 0) {
            let partitions = self.assigned.entry(id.clone()).or_default();
            for part in (partitions.len() as u32..count).map(|partition| id.part(partition)) {
                let seed = listeners::seed(&part);
                partitions.push(Assigned { seed, since: self.version, is_joined: false, is_deferred: false });
                self.digest ^= seed;
                new.push(part);
            }
        }
        self.counts = counts;
        new
    }

    /// How many partitions of each assigned stream are to be stored.
    fn partitions_to_store(&self) -> HashMap<StreamId, u32> {
        let assigned = self.streams.assigned();
        let wanted = self.cluster.with_catalog(|catalog| {
            let number = |id: &StreamId| catalog.entry(id.as_str()).map(|entry| entry.number);
            let wanted = assigned.iter().filter(|(id, _)| catalog.is_wanted(id));
            wanted.map(|(id, partitions)| (number(id), id, *partitions)).collect()
        });
        let shares = self.settings.rules().quotas.share_partitions(wanted);
        let refused = assigned.iter().map(|(_, count)| count).sum::<u32>() - shares.values().sum::<u32>();
        metrics::gauge!("pombal_quota_partitions_refused").set(refused);
        metrics::gauge!("pombal_streams_assigned").set(assigned.len() as f64);
        assigned.iter().map(|(id, _)| (id.clone(), shares.get(id).copied().unwrap_or(0))).collect()
    }

    fn note_peers(&mut self, live_peers: &[LivePeer]) {
        let peer = |live: &LivePeer| {
            let Duty { node_id, roster, assignments, endpoint, .. } = duty_of(live);
            let node_id = <[u8; 20]>::try_from(&node_id[..]).ok().map(NodeId::from);
            // A member that has restarted has a new node id, and may have forgotten recent assignments.
            let before = self.peers.iter().find(|it| (it.claim.member, it.node_id) == (live.id.0, node_id));
            let agreed = if assignments == self.digest { self.version } else { before.map_or(0, |it| it.agreed) };
            Peer {
                claim: ListenerClaim { member: live.id.0, roster },
                node_id,
                endpoint: endpoint.parse().ok(),
                agreed,
            }
        };
        let peers: Vec<_> = live_peers.iter().map(peer).collect();
        for before in std::mem::replace(&mut self.peers, peers) {
            let is_there =
                self.peers.iter().any(|it| (it.claim.member, it.node_id) == (before.claim.member, before.node_id));
            if !is_there && !before.claim.roster.is_empty() {
                self.continuity.note_lost_member(clock::now_millis());
            }
        }
        self.overlay
            .set_cluster_peers(self.peers.iter().filter_map(|peer| Some((peer.node_id?, peer.endpoint.clone()))));
    }

    async fn share_out(&mut self) {
        let own = self.cluster.member_id().0;
        let is_leaving = self.leaving.is_cancelled();
        let mut backlog = Vec::new();
        for (id, partitions) in &mut self.assigned {
            for (partition, assigned) in (0..).zip(partitions) {
                let part = id.part(partition);
                let informed = self.peers.iter().filter(|peer| peer.agreed >= assigned.since);
                let turn = listeners::turn(assigned.seed, own, informed.map(|peer| &peer.claim));
                if std::mem::replace(&mut assigned.is_deferred, turn != Turn::First) != assigned.is_deferred {
                    self.deferred.set(&part, assigned.is_deferred);
                }
                let stays = assigned.is_joined && (is_leaving || part == self.acknowledger.assignments_part);
                let is_wanted = turn != Turn::Away || stays;
                match (std::mem::replace(&mut assigned.is_joined, is_wanted), is_wanted) {
                    (false, true) if assigned.since > self.shared_out => self.overlay.join(part),
                    (false, true) => backlog.push(part),
                    (true, false) => self.overlay.leave(&part),
                    _ => {}
                }
            }
            consume_budget().await;
        }
        self.shared_out = self.version;

        // Thousands take a while to join, and the next message most likely comes where the last ones did.
        let newest = timeout(ORDERING_TIMEOUT, self.cluster.newest_rows(&backlog)).await.ok().and_then(Result::ok);
        let newest = newest.into_iter().flatten().chain(std::iter::repeat(0));
        let mut backlog: Vec<_> = backlog.into_iter().zip(newest).collect();
        backlog.sort_by_key(|&(_, newest)| Reverse(newest));
        for (part, _) in backlog {
            self.overlay.join_low_priority(part);
            consume_budget().await;
        }
    }

    fn publish_claim(&mut self) {
        let overlay = self.overlay.status();
        self.duty.is_leaving = self.leaving.is_cancelled();
        // Publishers cannot find a member whose entries have lapsed or are misplaced, however well the other members reach it.
        if self.duty.is_leaving || overlay.lapsed * 10 > overlay.partitions || overlay.is_unfindable {
            self.duty.roster.clear();
        } else if overlay.joining == 0 {
            let claiming = self.peers.iter().filter(|peer| !peer.claim.roster.is_empty());
            self.duty.roster = claiming.map(|peer| peer.claim.member).chain([self.cluster.member_id().0]).collect();
            self.duty.assignments = self.digest;
        }
        self.cluster.set_note(self.duty.encode_to_vec().into());

        let listeners = Listeners {
            is_own_listening: !self.duty.roster.is_empty() && overlay.connections > 0,
            is_own_joining: overlay.joining > 0,
            is_another_listening: self.peers.iter().any(|peer| !peer.claim.roster.is_empty()),
        };
        let since = self.continuity.observe(clock::now_millis(), listeners, || others_listening_since(&self.cluster));
        self.observations.update(|own| own.listening_since = since.unwrap_or(0));
    }
}
