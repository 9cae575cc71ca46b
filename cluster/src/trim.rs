//! Keeps the log, and the space that expired rows leave behind, from growing.
//!
//! Each time enough bytes have been written or enough time has passed, the log is purged up to where it stood the time
//! before. So a follower that was briefly away still catches up from the log. A quiet log that dwarfs the rows, as after
//! a large expiry, is purged whole: a snapshot would be the cheaper way to catch up.

use std::{io, ops::Range, sync::Arc, time::Duration};

use openraft::async_runtime::WatchReceiver;
use pombal_store::{Database, Store};
use tokio::time::{Instant, sleep, timeout};

use crate::{
    log::Log,
    peer::transfers::Transfers,
    presence::Presence,
    raft_node::RaftNode,
    worker::{WorkError, Worked, Worker},
};

const INTERVAL: Duration = Duration::from_millis(500);
const RECLAIM_INTERVAL: Duration = Duration::from_secs(15);
/// A log that grows by less than this in a reclaim interval is quiet.
const QUIET_BYTES: u64 = 1 << 20;
/// A shorter log is not worth purging.
const LOG_BYTES_MIN: u64 = 32 << 20;
const FREE_STEP_BYTES: u64 = 16 << 20;
const FREE_PAUSE_MAX: Duration = Duration::from_millis(200);
const PURGE_TIMEOUT: Duration = Duration::from_secs(60);
const PURGE_POLL: Duration = Duration::from_millis(100);
/// After this long without an effect, a request to openraft is taken to have been ignored.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(1);

/// The log holds between one and two times each of these, whichever is less.
#[derive(Clone, Copy)]
pub struct LogKeep {
    pub bytes: u64,
    pub age: Duration,
}

#[derive(Clone)]
pub struct LogPurger {
    pub node: RaftNode,
    pub transfers: Arc<Transfers>,
    pub presence: Arc<Presence>,
}

impl LogPurger {
    /// Purges the log up to `index`, which must have been applied. That waits for a flush of the rows, and for any member
    /// that is being sent a snapshot or is catching up from one: it would otherwise need another. After `deadline` it waits
    /// for no member.
    pub async fn purge(&self, index: u64, deadline: Option<Instant>) -> io::Result<()> {
        let raft = &self.node.raft;
        let mut asked_to_flush: Option<Instant> = None;
        let mut first_asked_to_purge: Option<Instant> = None;
        loop {
            let metrics = raft.data_metrics().borrow_watched().clone();
            if index == 0 || metrics.purged.is_some_and(|purged| purged.index >= index) {
                return Ok(());
            }
            if metrics.snapshot.is_none_or(|flushed| flushed.index < index) {
                // openraft ignores the request if an earlier flush is under way.
                if asked_to_flush.is_none_or(|at| at.elapsed() > REQUEST_TIMEOUT) {
                    raft.trigger().snapshot().await.map_err(io::Error::other)?;
                    asked_to_flush = Some(Instant::now());
                }
            } else if metrics.replication.is_none()
                && first_asked_to_purge.is_some_and(|at| at.elapsed() > REQUEST_TIMEOUT)
            {
                // A leader puts off a purge of entries that it is still sending. If it then steps down, openraft never
                // comes back to that purge, and heeds only a request for more. This asks for all that has been flushed.
                raft.trigger().purge_log(u64::MAX).await.map_err(io::Error::other)?;
            } else {
                let matched = |id| Some(metrics.replication.as_ref()?.get(&id)?.map_or(0, |matched| matched.index));
                let limit = match deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                    true => index,
                    false => self.transfers.purge_limit(|id| matched(id).filter(|_| self.presence.is_live(id))),
                };
                if limit > 0 {
                    raft.trigger().purge_log(index.min(limit)).await.map_err(io::Error::other)?;
                    first_asked_to_purge.get_or_insert_with(Instant::now);
                }
            }
            sleep(PURGE_POLL).await;
        }
    }
}

pub struct TrimLog {
    store: Arc<Store>,
    log: Log,
    purger: LogPurger,
    keep: LogKeep,
    /// Where the log stood at the last trim. The next one purges up to there.
    last: Mark,
    /// The index up to which files have been removed.
    freed: u64,
}

struct Mark {
    at: Instant,
    bytes_written: u64,
    applied: u64,
}

impl TrimLog {
    pub fn new(store: Arc<Store>, log: Log, purger: LogPurger, keep: LogKeep) -> TrimLog {
        TrimLog { store, log, purger, keep, last: Mark { at: Instant::now(), bytes_written: 0, applied: 0 }, freed: 0 }
    }

    /// A little at a time: a file system that frees hundreds of megabytes at once holds up every sync for seconds.
    async fn free(&self, purged: Range<u64>, cycle: Duration) -> io::Result<()> {
        let (steps, pause) = pace(self.log.table_bytes().await?.saturating_sub(self.keep.bytes), cycle);
        for step in 1..u64::from(steps) {
            self.log.free_up_to(purged.start + (purged.end - purged.start) * step / u64::from(steps)).await?;
            sleep(pause).await;
        }
        self.log.free_up_to(purged.end).await
    }
}

impl Worker for TrimLog {
    const NAME: &'static str = "trim log";

    async fn wait(&mut self) {
        sleep(INTERVAL).await;
    }

    async fn work(&mut self) -> Result<Worked, WorkError> {
        let bytes_written = self.log.bytes_written();
        if bytes_written - self.last.bytes_written < self.keep.bytes && self.last.at.elapsed() < self.keep.age {
            return Ok(Worked::Nothing);
        }
        let now = Mark { at: Instant::now(), bytes_written, applied: self.store.applied().borrow().index };
        let before = std::mem::replace(&mut self.last, now);
        let cycle = before.at.elapsed();
        self.purger.purge(before.applied, None).await?;
        let purged = std::mem::replace(&mut self.freed, before.applied)..before.applied;
        self.free(purged, cycle).await?;
        Ok(Worked::Done)
    }
}

/// In how many steps `bytes` are freed, and the pause after each. Together they take at most half as long as the last
/// cycle of the trimming did, so that no rate of ingest outruns them.
fn pace(bytes: u64, cycle: Duration) -> (u32, Duration) {
    let steps = u32::try_from(bytes / FREE_STEP_BYTES).unwrap_or(u32::MAX).max(1);
    (steps, FREE_PAUSE_MAX.min(cycle / 2 / steps))
}

pub struct ReclaimSpace {
    store: Arc<Store>,
    log: Log,
    purger: LogPurger,
    /// The log has hardly grown during the last wait.
    is_quiet: bool,
}

impl ReclaimSpace {
    pub fn new(store: Arc<Store>, log: Log, purger: LogPurger) -> ReclaimSpace {
        ReclaimSpace { store, log, purger, is_quiet: false }
    }

    async fn reclaim(&self) -> io::Result<()> {
        self.store.forget_unclaimed_view(0);
        self.store.with_database(Database::flush_new_catalog).await?;
        let rows_bytes = self.store.with_database(|rows| rows.reclaim().and_then(|()| rows.stored_bytes())).await?;
        // The rows' share allows for those still in memory, and for compression.
        if !self.is_quiet || self.log.disk_bytes().await? < LOG_BYTES_MIN + 4 * rows_bytes {
            return Ok(());
        }
        let applied = self.store.applied().borrow().index;
        timeout(PURGE_TIMEOUT, self.purger.purge(applied, None)).await??;
        self.log.compact().await
    }
}

impl Worker for ReclaimSpace {
    const NAME: &'static str = "reclaim space";

    async fn wait(&mut self) {
        let written = self.log.bytes_written();
        sleep(RECLAIM_INTERVAL).await;
        self.is_quiet = self.log.bytes_written() - written < QUIET_BYTES;
    }

    async fn work(&mut self) -> Result<Worked, WorkError> {
        self.reclaim()
            .await
            .inspect_err(|cause| tracing::warn!("cannot reclaim disk space, and will try again: {cause}"))?;
        Ok(Worked::Done)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn files_are_freed_gently_but_faster_than_they_were_written() {
        const GIB: u64 = 1 << 30;
        assert_eq!(pace(GIB, Duration::from_secs(3600)), (64, FREE_PAUSE_MAX));
        for mib_per_second in [24, 80, 500, 5000] {
            let cycle = Duration::from_secs(1024) / mib_per_second;
            let (steps, pause) = pace(GIB, cycle);
            assert!(steps * pause < cycle, "at {mib_per_second} MiB/s");
        }
        assert_eq!(pace(0, Duration::ZERO).0, 1);
    }
}
