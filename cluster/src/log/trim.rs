//! Keeps the log between one and two times `keep_bytes` long.
//!
//! Each time that much has been written, the rows are flushed (openraft calls that a snapshot) and the log is purged up
//! to the flush before. So it is never purged past what the rows hold on disk, and a follower that was briefly away
//! still catches up from the log.

use std::time::Duration;

use openraft::async_runtime::WatchReceiver;

use crate::{log::Log, raft::Raft};

const INTERVAL: Duration = Duration::from_secs(1);

pub async fn run(raft: Raft, log: Log, keep_bytes: u64) {
    let mut trimmed_at = 0;
    loop {
        tokio::time::sleep(INTERVAL).await;
        let written = log.bytes_written();
        if written - trimmed_at < keep_bytes {
            continue;
        }
        trimmed_at = written;
        let flushed = raft.metrics().borrow_watched().snapshot;
        // These fail only once Raft has stopped, which is reported elsewhere.
        if let Some(flushed) = flushed {
            let _ = raft.trigger().purge_log(flushed.index).await;
        }
        let _ = raft.trigger().snapshot().await;
    }
}
