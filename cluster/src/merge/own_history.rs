//! A member leaves when its history is no longer the cluster's. It then merges that history into the cluster's. Only when
//! all of it is committed does it give up its own copy, and stop so as to join afresh.
//!
//! Nothing here changes the data folder before the end. After a restart the member finds again that it has to leave.

use std::{sync::Arc, time::Duration};

use futures::future::join_all;
use pombal_proto::archive::{self as pb, Append, NewRow, command::Kind};
use pombal_store::{Store, files::blocking};
use tokio::time::sleep;

use super::steps::{Destination, Merge, Merged};
use crate::{
    error::{Fault, FaultLatch},
    folder::Folder,
    id::Id,
    limits::BULK_CALL_TIMEOUT,
    log::Log,
    peer::{
        call::{cause, within},
        dialler::Dialler,
    },
    raft_node::RaftNode,
    worker::{WorkError, Worked, Worker},
};

const RETRY_PAUSE: Duration = Duration::from_millis(500);

/// The parts of a member that [`MergeHistory`] uses.
pub struct Merging {
    /// `cluster.peers`.
    pub listed_peers: Vec<String>,
    pub node: RaftNode,
    pub dialler: Arc<Dialler>,
    pub folder: Arc<Folder>,
    pub store: Arc<Store>,
    pub log: Log,
    pub latch: FaultLatch,
}

/// The leader of the cluster that this member has to merge into.
struct RemoteLeader {
    listed_peers: Vec<String>,
    node: RaftNode,
    dialler: Arc<Dialler>,
    /// Where the last call went, if it succeeded.
    known: Option<(String, pb::Route)>,
}

impl RemoteLeader {
    /// Its address and its route. The route has no lineage, as the operator's has none.
    async fn find(&mut self) -> Result<(String, pb::Route), WorkError> {
        if let Some(leader) = self.known.take() {
            return Ok(leader);
        }
        let RemoteLeader { listed_peers, node, dialler, .. } = self;
        let Id(destination) = node.participation.left().await;
        let ask = async |address: String| {
            let hello = dialler.hello(&address).await.ok()?;
            // The destination may itself have been recovered since.
            let cluster_id = hello.identity?.cluster_id;
            if cluster_id != destination && !hello.predecessors.contains(&destination) {
                return None;
            }
            let leader = hello.membership?.members.into_iter().find(|member| member.id == hello.leader)?;
            let route = pb::Route { format: hello.active_format, cluster_id, member_id: leader.id, lineage: None };
            Some((leader.address, route)).filter(|_| leader.id != node.id)
        };
        let addresses = node.others().into_iter().map(|(_, address)| address).chain(listed_peers.iter().cloned());
        let leaders: Vec<_> = join_all(addresses.map(ask).collect::<Vec<_>>()).await.into_iter().flatten().collect();
        // Members can disagree for a while, so each try may follow another.
        let chosen = leaders.get(rand::random_range(0..leaders.len().max(1))).cloned();
        Ok(chosen
            .ok_or_else(|| format!("cluster {} has no leader; start a majority of its voters", Id(destination)))?)
    }
}

impl Destination for RemoteLeader {
    async fn wants(&mut self, rows: Vec<NewRow>) -> Result<Vec<bool>, WorkError> {
        let (address, route) = self.find().await?;
        let request = pb::CompareRequest { route: Some(route.clone()), rows };
        let mut client = self.dialler.operator(&address)?;
        let answer = within(BULK_CALL_TIMEOUT, client.compare(request)).await.map_err(|status| cause(&status))?;
        self.known = Some((address, route));
        Ok(answer.is_wanted)
    }

    async fn commit(&mut self, command: Kind) -> Result<pb::Outcome, WorkError> {
        let (address, route) = self.find().await?;
        let outcome = self.dialler.propose(&address, Some(route.clone()), command).await.map_err(|it| cause(&it))?;
        self.known = Some((address, route));
        Ok(outcome)
    }
}

pub struct MergeHistory {
    parts: Merging,
    leader: RemoteLeader,
    /// `None` until the member has left.
    merge: Option<Merge>,
}

impl MergeHistory {
    pub fn new(parts: Merging) -> MergeHistory {
        let (listed_peers, node, dialler) = (parts.listed_peers.clone(), parts.node.clone(), parts.dialler.clone());
        MergeHistory { parts, leader: RemoteLeader { listed_peers, node, dialler, known: None }, merge: None }
    }

    async fn finish(&mut self, Merged { added_rows, refused_rows, erased_rows }: Merged) -> Result<Worked, WorkError> {
        // Even with nothing left to send, the cluster must be there before this copy goes.
        self.leader.commit(Kind::Append(Append::default())).await?;
        let Merging { folder, latch, .. } = &self.parts;
        let marked = folder.clone();
        blocking(move || marked.mark_merged()).await.inspect_err(|error| latch.fail(error))?;
        tracing::info!(added_rows, refused_rows, erased_rows, "merged what this member knew into the cluster");
        latch.raise(Fault::Merged(folder.path.clone()));
        Ok(Worked::Done)
    }
}

impl Worker for MergeHistory {
    const NAME: &'static str = "merge history";

    async fn wait(&mut self) {
        self.parts.node.participation.left().await;
        if self.parts.latch.is_raised() {
            return std::future::pending().await;
        }
        if self.merge.is_some() {
            sleep(RETRY_PAUSE).await;
        }
    }

    async fn work(&mut self) -> Result<Worked, WorkError> {
        let Merging { node, store, log, .. } = &self.parts;
        if self.merge.is_none() {
            let _ = node.raft.shutdown().await;
        }
        let merge = self.merge.get_or_insert_with(|| Merge::new(store.clone(), Some(log.clone())));
        match merge.step(&mut self.leader).await? {
            None => Ok(Worked::More),
            Some(merged) => self.finish(merged).await,
        }
    }
}
