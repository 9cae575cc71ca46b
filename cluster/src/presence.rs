//! Which other members answer, and what they say of themselves.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use bytes::Bytes;
use futures::future::join_all;
use tokio::time::{Instant, sleep};
use tonic::Code;

use crate::{Fault, Id, member::Member};

const INTERVAL: Duration = Duration::from_millis(400);
/// With the interval and a call's time limit, a silent member is given up within 3 s.
const SILENCE_MAX: Duration = Duration::from_millis(1500);

/// Another member, which has answered in the last 3 s.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fellow {
    pub id: Id,
    /// What it last passed to [`crate::Cluster::set_note`].
    pub note: Bytes,
}

/// What another member said in its last answer.
#[derive(Clone, Debug)]
pub struct PeerReport {
    pub id: Id,
    /// Its machine's clock in milliseconds since the epoch, and when, by our monotonic clock, it showed that.
    pub clock: Option<(u64, std::time::Instant)>,
    /// What it last passed to [`crate::Cluster::set_observations`].
    pub observations: Bytes,
}

pub async fn run(member: Arc<Member>) {
    let mut heard = BTreeMap::<u64, (Instant, Bytes, PeerReport)>::new();
    loop {
        let (membership, cluster_id) = (member.membership(), member.folder.identity().cluster_id);
        let others = membership.nodes().filter(|(id, _)| **id != member.id);
        let ask = async |(id, address): (u64, String)| {
            let asked_at = Instant::now();
            let answer = member.peers.dialler.hello(&address).await;
            (id, answer, asked_at + asked_at.elapsed() / 2)
        };
        let calls: Vec<_> = others.map(|(&id, node)| ask((id, node.addr.clone()))).collect();
        let (mut pressure, mut before) = (0, std::mem::take(&mut heard));
        for (id, answer, answered_at) in join_all(calls).await {
            match answer {
                Ok(hello)
                    if hello.identity.as_ref().is_some_and(|it| (it.cluster_id, it.member_id) == (cluster_id, id)) =>
                {
                    if hello.retired.contains(&member.id) {
                        member.alarm.raise(Fault::Removed(member.folder.path.clone()));
                    }
                    pressure = hello.disk_pressure.max(pressure);
                    let clock = hello.clock.map(|clock| (clock, answered_at.into_std()));
                    let report = PeerReport { id: Id(id), clock, observations: hello.observations };
                    heard.insert(id, (Instant::now(), hello.note, report));
                }
                // Silence may be a hiccup. A refusal, or another member at its address, is not.
                Err(status) if status.code() == Code::DeadlineExceeded => {
                    heard.extend(before.remove_entry(&id).filter(|(_, (at, ..))| at.elapsed() < SILENCE_MAX));
                }
                _ => {}
            }
        }
        member.fellows_disk_pressure.store(pressure, std::sync::atomic::Ordering::Relaxed);
        *member.peer_reports.lock() = heard.values().map(|(.., report)| report.clone()).collect();
        let fellows = Some(heard.iter().map(|(&id, (_, note, _))| Fellow { id: Id(id), note: note.clone() }).collect());
        member.fellows.send_if_modified(|known| std::mem::replace(known, fellows) != *known);
        sleep(INTERVAL).await;
    }
}
