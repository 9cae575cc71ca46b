//! Keeps the log, and the space that expired rows leave behind, from growing.
//!
//! Each time `keep_bytes` have been written, the rows are flushed (openraft calls that a snapshot) and the log is purged
//! up to the flush before. So it is never purged past what the rows hold on disk, and a follower that was briefly away
//! still catches up from the log. A quiet log that dwarfs the rows, as after a large expiry, is purged whole: a snapshot
//! would be the cheaper way to catch up.

use std::{io, sync::Arc, time::Duration};

use openraft::async_runtime::WatchReceiver;
use tokio::time::sleep;

use crate::{error::blocking, log::Log, member::Member};

const INTERVAL: Duration = Duration::from_secs(1);
const RECLAIM_INTERVAL: Duration = Duration::from_secs(15);
/// A log that grows by less than this in a reclaim interval is quiet.
const QUIET_BYTES: u64 = 1 << 20;
/// A shorter log is not worth purging.
const LOG_BYTES_MIN: u64 = 32 << 20;
const STEP_PATIENCE: Duration = Duration::from_secs(60);

pub async fn run(member: Arc<Member>, log: Log, keep_bytes: u64) {
    tokio::join!(trim(&member, &log, keep_bytes), reclaim(&member, &log));
}

async fn trim(member: &Member, log: &Log, keep_bytes: u64) {
    let mut trimmed_at = 0;
    loop {
        sleep(INTERVAL).await;
        let written = log.bytes_written();
        if written - trimmed_at < keep_bytes {
            continue;
        }
        trimmed_at = written;
        let flushed = member.raft.metrics().borrow_watched().snapshot;
        // These fail only once Raft has stopped, which is reported elsewhere.
        if let Some(flushed) = flushed {
            let _ = member.raft.trigger().purge_log(flushed.index).await;
        }
        let _ = member.raft.trigger().snapshot().await;
    }
}

async fn reclaim(member: &Member, log: &Log) {
    loop {
        let written = log.bytes_written();
        sleep(RECLAIM_INTERVAL).await;
        if let Err(cause) = reclaim_once(member, log, log.bytes_written() - written < QUIET_BYTES).await {
            tracing::warn!("cannot reclaim disk space, and will try again: {cause}");
        }
    }
}

async fn reclaim_once(member: &Member, log: &Log, is_quiet: bool) -> io::Result<()> {
    let database = member.rows.database();
    let rows_bytes = blocking(move || database.reclaim().and_then(|()| database.stored_bytes())).await?;
    // The rows' share allows for those still in memory, and for compression.
    if !is_quiet || log.table_bytes().await? < LOG_BYTES_MIN + 4 * rows_bytes {
        return Ok(());
    }
    let (raft, applied) = (&member.raft, Some(member.rows.applied().borrow().index));
    let wait = || raft.wait(Some(STEP_PATIENCE));
    raft.trigger().snapshot().await.map_err(io::Error::other)?;
    wait().metrics(|it| it.snapshot.map(|id| id.index) >= applied, "flush").await.map_err(io::Error::other)?;
    raft.trigger().purge_log(applied.unwrap_or(0)).await.map_err(io::Error::other)?;
    wait().metrics(|it| it.purged.map(|id| id.index) >= applied, "purge").await.map_err(io::Error::other)?;
    log.compact().await
}
