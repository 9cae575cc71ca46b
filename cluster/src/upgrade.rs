//! Raises the cluster's format once every member supports a newer one.
//!
//! The *active format* is part of the replicated state. The leader refuses any command that needs a newer one, so
//! members of two releases apply the same log in the same way, and an upgrade can be taken back while it is half done.
//! When all members, learners too, answer that they know a newer format, the leader commits it. Each member then marks
//! its data folder, and older releases refuse that folder.

use std::{sync::Arc, time::Duration};

use futures::future::join_all;
use pombal_proto::archive::{FORMAT, Open, command::Kind};
use tokio::time::sleep;

use crate::{error::blocking, member::Member};

const INTERVAL: Duration = Duration::from_secs(1);

/// The newest format that every member knows. `None` while one of them does not answer.
pub async fn common_format(member: &Member) -> Option<u32> {
    let ask = async |(id, address): (u64, String)| {
        let hello = member.peers.dialler.hello(&address).await.ok()?;
        (hello.identity?.member_id == id).then_some(hello.format_max)
    };
    let membership = member.membership();
    let others = membership.nodes().filter(|(id, _)| **id != member.id);
    let calls: Vec<_> = others.map(|(&id, node)| ask((id, node.addr.clone()))).collect();
    join_all(calls).await.into_iter().try_fold(FORMAT, |common, theirs| Some(common.min(theirs?)))
}

/// Returns once this release's own format is active and the folder is marked, or if the disk fails.
pub async fn run(member: Arc<Member>) {
    tokio::join!(propose_newer_formats(&member), mark_folder(&member));
}

async fn propose_newer_formats(member: &Member) {
    while member.active_format() < FORMAT {
        sleep(INTERVAL).await;
        // A new cluster gets its first format from `formation`, when all of its peers vote.
        let active = member.active_format();
        if active > 0
            && member.raft.is_leader()
            && let Some(format) = common_format(member).await.filter(|&common| common > active)
            && member.propose_as_leader(Kind::Open(Open { format })).await.is_ok()
        {
            tracing::info!(format, "every member supports a newer format, and the cluster now uses it");
        }
    }
}

async fn mark_folder(member: &Member) {
    let mut applied = member.rows.applied();
    while member.folder.identity().format < FORMAT {
        let marked = member.folder.identity().format;
        let Ok(format) = applied.wait_for(|it| it.format > marked).await.map(|it| it.format) else { return };
        let folder = member.folder.clone();
        if let Err(error) = blocking(move || folder.raise_format(format)).await {
            return member.alarm.fail(error);
        }
    }
}
