//! Keeps the log, and the space that expired rows leave behind, from growing.
//!
//! Each time enough bytes have been written or enough time has passed, the log is purged up to where it stood the time
//! before. So a follower that was briefly away still catches up from the log. A quiet log that dwarfs the rows, as after
//! a large expiry, is purged whole: a snapshot would be the cheaper way to catch up.

use std::{io, ops::Range, sync::Arc, time::Duration};

use openraft::async_runtime::WatchReceiver;
use tokio::time::{Instant, sleep, timeout};

use crate::member::Member;

const INTERVAL: Duration = Duration::from_millis(500);
const RECLAIM_INTERVAL: Duration = Duration::from_secs(15);
/// A log that grows by less than this in a reclaim interval is quiet.
const QUIET_BYTES: u64 = 1 << 20;
/// A shorter log is not worth purging.
const LOG_BYTES_MIN: u64 = 32 << 20;
const FREE_STEP_BYTES: u64 = 16 << 20;
const FREE_PAUSE_MAX: Duration = Duration::from_millis(200);
const PURGE_PATIENCE: Duration = Duration::from_secs(60);
const PURGE_POLL: Duration = Duration::from_millis(100);

/// The log holds between one and two times each of these, whichever is less.
#[derive(Clone, Copy)]
pub struct LogKeep {
    pub bytes: u64,
    pub age: Duration,
}

pub async fn run(member: Arc<Member>, keep: LogKeep) {
    tokio::join!(trim(&member, keep), reclaim(&member));
}

/// Purges the log up to `index`, which must have been applied. That waits for a flush of the rows, and for any member
/// that is being sent a snapshot or is catching up from one: it would otherwise need another.
pub async fn purge(member: &Member, index: u64) -> io::Result<()> {
    let raft = &member.raft;
    let mut asked_to_flush: Option<Instant> = None;
    loop {
        let metrics = raft.data_metrics().borrow_watched().clone();
        if index == 0 || metrics.purged.is_some_and(|purged| purged.index >= index) {
            return Ok(());
        }
        if metrics.snapshot.is_none_or(|flushed| flushed.index < index) {
            // openraft ignores the request if an earlier flush is under way.
            if asked_to_flush.is_none_or(|at| at.elapsed() > 10 * PURGE_POLL) {
                raft.trigger().snapshot().await.map_err(io::Error::other)?;
                asked_to_flush = Some(Instant::now());
            }
        } else {
            let matched = |id| Some(metrics.replication.as_ref()?.get(&id)?.map_or(0, |matched| matched.index));
            let limit = member.peers.transfers.purge_limit(|id| matched(id).filter(|_| member.reaches(id)));
            if limit > 0 {
                raft.trigger().purge_log(index.min(limit)).await.map_err(io::Error::other)?;
            }
        }
        sleep(PURGE_POLL).await;
    }
}

async fn trim(member: &Member, keep: LogKeep) {
    let (mut written, mut at, mut index, mut freed) = (0, Instant::now(), 0, 0);
    loop {
        sleep(INTERVAL).await;
        if member.log.bytes_written() - written < keep.bytes && at.elapsed() < keep.age {
            continue;
        }
        let older = std::mem::replace(&mut index, member.rows.applied().borrow().index);
        let cycle = at.elapsed();
        (written, at) = (member.log.bytes_written(), Instant::now());
        // These fail only once Raft has stopped or the disk has failed, which is reported elsewhere.
        let _ = purge(member, older).await;
        let _ = member.alarm.check(free(member, std::mem::replace(&mut freed, older)..older, keep, cycle).await);
    }
}

/// A little at a time: a file system that frees hundreds of megabytes at once holds up every sync for seconds.
async fn free(member: &Member, purged: Range<u64>, keep: LogKeep, cycle: Duration) -> io::Result<()> {
    let (steps, pause) = pace(member.log.table_bytes().await?.saturating_sub(keep.bytes), cycle);
    for step in 1..u64::from(steps) {
        member.log.free_up_to(purged.start + (purged.end - purged.start) * step / u64::from(steps)).await?;
        sleep(pause).await;
    }
    member.log.free_up_to(purged.end).await
}

/// In how many steps `bytes` are freed, and the pause after each. Together they take at most half as long as the last
/// cycle of the trimming did, so that no rate of ingest outruns them.
fn pace(bytes: u64, cycle: Duration) -> (u32, Duration) {
    let steps = u32::try_from(bytes / FREE_STEP_BYTES).unwrap_or(u32::MAX).max(1);
    (steps, FREE_PAUSE_MAX.min(cycle / 2 / steps))
}

async fn reclaim(member: &Member) {
    loop {
        let written = member.log.bytes_written();
        sleep(RECLAIM_INTERVAL).await;
        member.rows.forget_unclaimed_view();
        let is_quiet = member.log.bytes_written() - written < QUIET_BYTES;
        if let Err(cause) = member.alarm.check(reclaim_once(member, is_quiet).await) {
            tracing::warn!("cannot reclaim disk space, and will try again: {cause}");
        }
    }
}

async fn reclaim_once(member: &Member, is_quiet: bool) -> io::Result<()> {
    let rows_bytes = member.rows.with_database(|rows| rows.reclaim().and_then(|()| rows.stored_bytes())).await?;
    // The rows' share allows for those still in memory, and for compression.
    if !is_quiet || member.log.table_bytes().await? < LOG_BYTES_MIN + 4 * rows_bytes {
        return Ok(());
    }
    let applied = member.rows.applied().borrow().index;
    timeout(PURGE_PATIENCE, purge(member, applied)).await??;
    member.log.compact().await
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
