//! Raises the cluster's format once every member supports a newer one.
//!
//! The *active format* is part of the replicated state. The leader refuses any command that needs a newer one, so
//! members of two releases apply the same log in the same way, and an upgrade can be taken back while it is half done.
//! When all members, learners too, answer that they know a newer format, the leader commits it. Each member then marks
//! its data folder, and older releases refuse that folder.

use std::{sync::Arc, time::Duration};

use futures::future::join_all;
use pombal_proto::archive::{FORMAT, Open, command::Kind};
use pombal_store::{Store, files::blocking};
use tokio::time::timeout;

use crate::{
    error::FaultLatch,
    folder::Folder,
    leader::LeaderClient,
    peer::dialler::Dialler,
    raft_node::RaftNode,
    worker::{WorkError, Worked, Worker},
};

const INTERVAL: Duration = Duration::from_secs(1);

/// The newest format that every member knows. `None` while one of them does not answer.
pub async fn common_format(node: &RaftNode, dialler: &Dialler) -> Option<u32> {
    let ask = async |(id, address): (u64, String)| Some(dialler.hello_from(id, &address).await?.format_max);
    let calls: Vec<_> = node.others().into_iter().map(ask).collect();
    join_all(calls).await.into_iter().try_fold(FORMAT, |common, theirs| Some(common.min(theirs?)))
}

pub struct RaiseFormat {
    pub node: RaftNode,
    pub dialler: Arc<Dialler>,
    pub leader: Arc<LeaderClient>,
    pub store: Arc<Store>,
    pub folder: Arc<Folder>,
    pub latch: FaultLatch,
}

impl Worker for RaiseFormat {
    const NAME: &'static str = "raise format";

    async fn wait(&mut self) {
        let marked = self.folder.identity().format;
        // A member that could not mark its folder is stopping, and must not keep trying on that disk.
        if self.latch.is_raised() || (marked == FORMAT && self.leader.active_format() == FORMAT) {
            return std::future::pending().await;
        }
        let _ = timeout(INTERVAL, self.store.applied().wait_for(|applied| applied.format > marked)).await;
    }

    async fn work(&mut self) -> Result<Worked, WorkError> {
        let active = self.leader.active_format();
        if active > self.folder.identity().format {
            let folder = self.folder.clone();
            blocking(move || folder.raise_format(active)).await.inspect_err(|error| self.latch.fail(error))?;
            return Ok(Worked::Done);
        }
        // A new cluster gets its first format from `formation`, when all of its peers vote.
        if active == 0 || !self.node.is_leader() {
            return Ok(Worked::Nothing);
        }
        let common = common_format(&self.node, &self.dialler).await;
        let Some(format) = common.filter(|&common| common > active) else { return Ok(Worked::Nothing) };
        self.leader.propose_as_leader(Kind::Open(Open { format })).await?;
        tracing::info!(format, "every member supports a newer format, and the cluster now uses it");
        Ok(Worked::More)
    }
}
