//! Commits the spool's rows once there is a quorum again.

use std::{io, sync::Arc, time::Duration};

use futures::future::join_all;
use pombal_proto::archive::{NewRow, RowOutcome};
use pombal_store::{Store, files::blocking};
use tokio::time::{sleep, timeout};

use super::{damage::count_drained, queue::Spool};
use crate::{
    error::FaultLatch,
    leader::LeaderClient,
    limits::{DRAIN_PRECEDENCE, RETRY_PAUSE},
    peer::dialler::Dialler,
    raft_node::RaftNode,
    worker::{WorkError, Worked, Worker},
    writer::Writer,
};

const QUORUM_POLL: Duration = Duration::from_millis(200);

/// Publishers send their last few messages again to a member that comes back. Its copies would be stamped late, so it
/// holds them while a member that stayed is draining the same messages with their real times of arrival.
pub async fn let_others_drain_first(
    spool: Arc<Spool>,
    leader: Arc<LeaderClient>,
    node: RaftNode,
    dialler: Arc<Dialler>,
) {
    if !spool.is_yielding() {
        return;
    }
    // The leader that it remembers may be long gone.
    leader.wait_for_quorum().await;
    let is_draining = async |(_, address): (u64, String)| {
        dialler.hello(&address).await.is_ok_and(|it| it.spool_bytes > 0 && !it.is_yielding)
    };
    let waiting = async {
        while join_all(node.others().into_iter().map(is_draining).collect::<Vec<_>>()).await.contains(&true) {
            sleep(RETRY_PAUSE).await;
        }
    };
    let _ = timeout(DRAIN_PRECEDENCE, waiting).await;
    spool.stop_yielding();
}

/// Lets new rows go to the leader again once one answers. Never returns.
pub async fn watch_quorum(spool: Arc<Spool>, leader: Arc<LeaderClient>) {
    if spool.bytes() > 0 {
        leader.wait_for_quorum().await;
        let _ = timeout(DRAIN_PRECEDENCE, spool.drained()).await;
    }
    loop {
        spool.stalled().await;
        sleep(QUORUM_POLL).await;
        if leader.read_index().await.is_ok() {
            spool.note_quorum();
        }
    }
}

/// One file at a time.
pub struct DrainSpool {
    pub spool: Arc<Spool>,
    pub store: Arc<Store>,
    pub leader: Arc<LeaderClient>,
    pub writer: Arc<Writer<NewRow>>,
    pub latch: FaultLatch,
}

impl DrainSpool {
    async fn drain(&self, number: u64) -> io::Result<()> {
        let spool = self.spool.clone();
        let rows = self.store.with_database(move |database| {
            let mut rows = spool.read_file(number)?;
            count_drained("erased", rows.extract_if(.., |row| database.has_erased(row).unwrap_or(false)).count());
            count_drained("duplicate", rows.extract_if(.., |row| database.holds_row(row).unwrap_or(false)).count());
            Ok(rows)
        });
        for outcome in join_all(rows.await?.into_iter().map(|row| self.writer.write(row))).await {
            // The writer fails only once the member is stopping. The file then stays for the next start.
            let Ok(outcome) = outcome else { return std::future::pending().await };
            let outcome = match outcome {
                RowOutcome::Stored | RowOutcome::Replaced => "stored",
                RowOutcome::Duplicate => "duplicate",
                RowOutcome::Erased => "erased",
                RowOutcome::Expired => "expired",
                RowOutcome::Blocked => "blocked",
                RowOutcome::Invalid => "damaged",
            };
            count_drained(outcome, 1);
        }
        let spool = self.spool.clone();
        blocking(move || spool.remove_file(number)).await
    }
}

impl Worker for DrainSpool {
    const NAME: &'static str = "drain spool";

    async fn wait(&mut self) {
        if self.latch.is_raised() {
            sleep(QUORUM_POLL).await;
        }
        self.spool.oldest_file().await;
        self.leader.wait_for_quorum().await;
    }

    async fn work(&mut self) -> Result<Worked, WorkError> {
        self.drain(self.spool.oldest_file().await).await.inspect_err(|error| self.latch.fail(error))?;
        Ok(Worked::Done)
    }
}
