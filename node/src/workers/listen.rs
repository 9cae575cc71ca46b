//! Keeps the overlay in this member's share of the assigned partitions. [`crate::policy::listeners`] has the rule.
//!
//! A member claims only the partitions that it has finished joining. So in a handover, one joins before the other leaves.
//! Another member's claim counts only for partitions that it is known to have heard of. So all members join a new partition
//! at first, and the spare ones leave later.

use std::{
    cmp::Reverse,
    collections::{HashMap, HashSet, VecDeque},
    sync::Arc,
    time::Duration,
};

use futures::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};
use pombal_cluster::{
    Cluster, LivePeer,
    worker::{WorkError, Worked, Worker, ticks},
};
use pombal_overlay::{Endpoint, NodeId, Overlay};
use pombal_proto::{SigningKey, StreamId, StreamPart, archive::Duty};
use prost::Message;
use tokio::{sync::watch, time::Interval};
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

/// Enough for any one stream's partitions to wait side by side.
const ACKNOWLEDGEMENTS_AT_ONCE: usize = 128;
const CLAIM_INTERVAL: Duration = Duration::from_millis(250);

/// For each assigned stream, how many of its partitions are stored. It is zero for a stream that is refused.
pub type PartitionCounts = Arc<HashMap<StreamId, u32>>;

struct Assigned {
    seed: u64,
    /// The first version of the assignments that had it.
    since: u64,
    is_joined: bool,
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
    assigned: HashMap<StreamPart, Assigned>,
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
    live_peers: watch::Receiver<Option<Vec<LivePeer>>>,
    claim_ticks: Interval,
    acknowledger: Arc<Acknowledger>,
    unacknowledged: VecDeque<StreamPart>,
    acknowledging: FuturesUnordered<BoxFuture<'static, ()>>,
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
            self.start_acknowledgements();
            tokio::select! {
                biased;
                Ok(()) = self.live_peers.changed() => return,
                _ = self.claim_ticks.tick() => self.publish_claim(),
                Ok(()) = self.stream_changes.changed() => {
                    self.has_new_assignments = true;
                    return;
                }
                Some(()) = self.acknowledging.next() => {}
            }
        }
    }

    async fn work(&mut self) -> Result<Worked, WorkError> {
        if std::mem::take(&mut self.has_new_assignments) {
            let new = self.assign();
            for part in new.iter().filter(|part| part.partition == 0) {
                tracing::info!(stream = ?part.stream.as_str(), "storing a stream");
            }
            self.unacknowledged.retain(|part| self.assigned.contains_key(part));
            // The newest first: nobody waits for the thousands that a search has just found.
            new.into_iter().for_each(|part| self.unacknowledged.push_front(part));
        }
        let live_peers = self.live_peers.borrow_and_update().clone().unwrap_or_default();
        self.note_peers(&live_peers);
        self.share_out().await;
        self.joined_counts
            .send_if_modified(|counts| !Arc::ptr_eq(&std::mem::replace(counts, self.counts.clone()), &self.counts));
        Ok(Worked::Done)
    }
}

impl Listener {
    /// Takes the assignments that are known now as acknowledged before the restart. Once `leaving` is cancelled it claims
    /// nothing, but stays where it is.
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
            acknowledger: Arc::new(Acknowledger::new(overlay.clone(), key)),
            stream_changes: streams.subscribe(),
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
            unacknowledged: VecDeque::new(),
            acknowledging: FuturesUnordered::new(),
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

    fn start_acknowledgements(&mut self) {
        while self.acknowledging.len() < ACKNOWLEDGEMENTS_AT_ONCE
            && let Some(part) = self.unacknowledged.pop_front()
        {
            let acknowledger = self.acknowledger.clone();
            self.acknowledging.push(async move { acknowledger.acknowledge(part).await }.boxed());
        }
    }

    /// Returns the partitions that are new.
    fn assign(&mut self) -> Vec<StreamPart> {
        let assigned = self.streams.assigned();
        let shares = self.partition_shares(&assigned);
        let count = |part: &StreamPart| shares.get(&part.stream).copied().unwrap_or(0);
        for (part, _) in self.assigned.extract_if(|part, _| part.partition >= count(part)) {
            if part != self.acknowledger.outlet {
                self.overlay.leave(&part);
            }
        }
        self.version += 1;
        self.counts =
            Arc::new(assigned.iter().map(|(id, _)| (id.clone(), shares.get(id).copied().unwrap_or(0))).collect());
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
            assigned().filter(|(id, _)| catalog.is_wanted(id)).map(|stream| (age(stream.0), stream)).collect()
        });
        wanted.sort_unstable_by_key(|&(age, (id, _))| (age, id.as_str()));
        let shares = self.settings.rules().quotas.share_partitions(wanted.into_iter().map(|(_, stream)| stream));
        let refused = assigned().map(|(_, count)| count).sum::<u32>() - shares.values().sum::<u32>();
        metrics::gauge!("pombal_quota_partitions_refused").set(refused);
        metrics::gauge!("pombal_streams_assigned").set(assigned().count() as f64);
        shares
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
        let mut deferred = HashSet::new();
        let mut backlog = Vec::new();
        for (part, assigned) in &mut self.assigned {
            let informed = self.peers.iter().filter(|peer| peer.agreed >= assigned.since);
            let turn = listeners::turn(assigned.seed, own, informed.map(|peer| &peer.claim));
            if turn != Turn::First {
                deferred.insert(part.clone());
            }
            let stays = assigned.is_joined && (self.leaving.is_cancelled() || *part == self.acknowledger.outlet);
            let is_wanted = turn != Turn::Away || stays;
            match (std::mem::replace(&mut assigned.is_joined, is_wanted), is_wanted) {
                (false, true) if assigned.since > self.shared_out => self.overlay.join(part.clone()),
                (false, true) => backlog.push(part.clone()),
                (true, false) => self.overlay.leave(part),
                _ => {}
            }
        }
        self.deferred.replace(deferred);
        self.shared_out = self.version;

        // Thousands take a while to join, and the next message most likely comes where the last ones did.
        let newest = self.cluster.newest_rows(&backlog).await.unwrap_or_else(|_| vec![0; backlog.len()]);
        let mut backlog: Vec<_> = backlog.into_iter().zip(newest).collect();
        backlog.sort_by_key(|&(_, newest)| Reverse(newest));
        backlog.into_iter().for_each(|(part, _)| self.overlay.join_low_priority(part));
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
