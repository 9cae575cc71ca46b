//! Writes the log's committed entries to the bucket, without their large payloads.

use std::{
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use pombal_proto::archive::{FIRST_FORMAT, LogEntry, command::Kind, log_entry::Payload};
use pombal_store::{PayloadView, bucket::ChangesName};
use tokio::time::Instant;

use super::{
    context::BucketContext,
    job::BucketJob,
    leadership::{BackupProgress, Leadership},
    take_over::take_over,
};
use crate::worker::{WorkError, Worked};

/// Each write is billed. With the wait for a payload's upload, this keeps a restore within ten seconds of the log.
const INTERVAL: Duration = Duration::from_secs(3);
/// An object of changes is closed once it has this many bytes.
const CHANGES_BYTES: usize = 2 << 20;

pub struct ShipChanges {
    context: Arc<BucketContext>,
    next_write: Instant,
}

fn is_expiry(entry: &LogEntry) -> bool {
    matches!(&entry.payload, Some(Payload::Command(command)) if matches!(command.kind, Some(Kind::Expire(_))))
}

impl ShipChanges {
    pub fn new(context: Arc<BucketContext>) -> ShipChanges {
        ShipChanges { context, next_write: Instant::now() }
    }

    async fn ship(&mut self, leadership: &Leadership) -> Result<Worked, WorkError> {
        let context = &*self.context;
        if skip_idle_entries(context, &mut leadership.backup.lock())
            || (Instant::now() < self.next_write && context.waiting_operators.load(Ordering::Relaxed) == 0)
        {
            return Ok(Worked::Nothing);
        }
        let began_at = Instant::now();
        let (number, written, read, whole_before) = {
            let backup = leadership.backup.lock();
            (backup.number, backup.written, backup.read, backup.whole)
        };
        let (progress, whole) =
            context.read_view(&context.store.payload_view(), PayloadView::shipping_progress).await?;
        let lineage = context.store.with_catalog(|catalog| catalog.lineage().clone());
        let entries = context.log.read_applied(read + 1, progress.changed_at + 1, CHANGES_BYTES).await?;
        // A snapshot may have overtaken entries that were never committed.
        let is_ours = !entries.iter().any(|entry| lineage.contradicts_entry(entry));
        let Some(last) = entries.last().and_then(|entry| entry.id).filter(|_| is_ours).map(|id| id.index) else {
            tracing::info!(
                "the log no longer reaches back to the bucket's backup, so that starts from a new checkpoint"
            );
            let mut backup = leadership.backup.lock();
            *backup = backup.restarted_at(context.applied().index);
            return Ok(Worked::Done);
        };
        let is_all = last == progress.changed_at;
        let name = ChangesName { after: written, last, whole: if is_all { whole } else { whole_before }.min(last) };
        let has_expiry = entries.iter().any(is_expiry);
        context.confirm_before_writing(leadership).await?;
        let bytes = context.bucket.put_changes(leadership.claim.generation, name, entries, lineage.newest(1)).await?;
        context.confirm(leadership).await?;

        let mut backup = leadership.backup.lock();
        if backup.number == number {
            (backup.written, backup.read, backup.whole) = (last, last, name.whole);
            (backup.count, backup.bytes) = (backup.count + 1, backup.bytes + bytes);
            backup.expiry_at = backup.expiry_at.or(has_expiry.then(Instant::now));
        }
        if is_all {
            self.next_write = began_at + INTERVAL;
        }
        Ok(if is_all { Worked::Done } else { Worked::More })
    }
}

/// Returns whether the backup has every change that it must not miss.
fn skip_idle_entries(context: &BucketContext, backup: &mut BackupProgress) -> bool {
    context.store.progress(|progress| {
        let is_idle = progress.changed_at <= backup.read;
        if is_idle {
            backup.read = backup.read.max(progress.log_index());
            if progress.payloads.is_none_or(|totals| totals.unshipped_bytes == 0) {
                backup.whole = backup.read;
            }
        }
        is_idle
    })
}

impl BucketJob for ShipChanges {
    const NAME: &'static str = "ship changes";
    const RETRY_PAUSE: Duration = Duration::from_secs(2);

    async fn step(&mut self) -> Result<Worked, WorkError> {
        let context = self.context.clone();
        match context.state.leadership() {
            Some(leadership) => self.ship(&leadership).await,
            None if context.node.is_leader() && context.applied().format > FIRST_FORMAT => {
                context.state.set_leadership(Some(Arc::new(take_over(&context).await?)));
                Ok(Worked::More)
            }
            None => Ok(Worked::Nothing),
        }
    }
}
