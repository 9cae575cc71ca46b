//! What this member has seen of the chain, its own clock and the listeners. The other members, the admin port and `doctor` read it.

use std::sync::Arc;

use parking_lot::Mutex;
use pombal_cluster::{Cluster, Status};
use pombal_proto::archive::Observations;
use prost::Message;

#[derive(Clone)]
pub struct OwnObservations {
    cluster: Cluster,
    current: Arc<Mutex<Observations>>,
}

impl OwnObservations {
    pub fn new(cluster: Cluster) -> OwnObservations {
        OwnObservations { cluster, current: Arc::default() }
    }

    pub fn get(&self) -> Observations {
        self.current.lock().clone()
    }

    pub fn update(&self, change: impl FnOnce(&mut Observations)) {
        let mut current = self.current.lock();
        change(&mut current);
        self.cluster.set_observations(current.encode_to_vec().into());
    }
}

/// `None` on the leader, and while no leader answers.
pub fn of_leader(cluster: &Cluster) -> Option<Observations> {
    let leader = cluster.leader()?;
    Observations::decode(cluster.peer_reports().into_iter().find(|report| report.id == leader)?.observations).ok()
}

/// The earliest time since which another member knows that every partition has had a listener.
pub fn others_listening_since(cluster: &Cluster) -> Option<u64> {
    let reports = cluster.peer_reports().into_iter().filter_map(|it| Observations::decode(it.observations).ok());
    reports.map(|observations| observations.listening_since).filter(|&since| since != 0).min()
}

/// The leader's time since which every partition has had a listener. Zero if it has none, or there is no leader.
pub fn listening_since(status: &Status) -> u64 {
    let leader = status.members.iter().find(|member| Some(member.id) == status.leader);
    leader.and_then(|it| Observations::decode(it.observations.clone()).ok()).map_or(0, |it| it.listening_since)
}

/// The word of the member whose search has got furthest. `None` if no member says anything of it.
pub fn of_search(status: &Status) -> Option<Observations> {
    let reports = status.members.iter().filter(|member| !member.observations.is_empty());
    let observations = reports.filter_map(|member| Observations::decode(member.observations.clone()).ok());
    observations.max_by_key(|it| (it.is_following, it.is_search_complete))
}

/// How far the search for assignments has got, in words. `None` if it is complete.
pub fn describe_gap(observations: &Observations) -> Option<String> {
    let Observations { is_search_complete, unsearched_blocks, newest_gap, search_obstacle, .. } = observations;
    let progress = match newest_gap {
        _ if *is_search_complete => return None,
        Some(gap) => {
            let first = gap.first;
            let last = gap.last;
            format!("{unsearched_blocks} blocks have yet to be searched for assignments, next {first} to {last}")
        }
        None => "the search for assignments has not finished".to_owned(),
    };
    Some(if search_obstacle.is_empty() {
        progress
    } else {
        format!("{progress}, and it is held up: {search_obstacle}")
    })
}

/// What is wrong with a member's clock, in words. `None` if nothing is.
pub fn describe_clock_error(millis: i64) -> Option<String> {
    let side = if millis > 0 { "fast" } else { "slow" };
    (millis != 0).then(|| format!("{} s {side}", (millis.unsigned_abs() + 500) / 1000))
}
