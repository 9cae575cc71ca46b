//! Writes a copy of the index to the bucket, and deletes the older copies and changes.
//!
//! That keeps a restore short, and it is how erased and expired text leaves the bucket. One leadership uploads each table
//! file once. A file is never shared between leaderships, so a leader that has been deposed cannot delete one from under
//! its successor.

use std::{
    collections::HashMap,
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use futures::{StreamExt, stream};
use pombal_proto::archive::{BucketCheckpoint, bucket_checkpoint::File};
use pombal_store::{Checkpoint, files::blocking};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::{
    context::BucketContext,
    job::BucketJob,
    leadership::{BackupProgress, Leadership},
};
use crate::{
    error::Unavailable,
    raft::Vote,
    worker::{WorkError, Worked},
};

/// A restore fetches and applies at most about this much.
const CHANGES_COUNT_MAX: usize = 1000;
const CHANGES_BYTES_MAX: u64 = 256 << 20;
/// Long enough for a retention run to end, and for its rows to leave the table files.
const EXPIRY_WAIT: Duration = Duration::from_secs(30);
/// A checkpoint is read through before it replaces a sound one. That is slow for a large index, so it is done at most this often.
const CHECK_INTERVAL: Duration = Duration::from_secs(6 * 3600);
/// Most files are small. The large ones are held back by the memory that uploads may take.
const UPLOADS_AT_ONCE: usize = 16;
const POLL: Duration = Duration::from_millis(100);

pub struct TakeCheckpoint {
    context: Arc<BucketContext>,
    /// The leadership and the number of the backup for which the next two hold.
    writing_for: Option<(Vote, u64)>,
    /// Table files, by name.
    uploaded: HashMap<String, File>,
    checked_at: Option<Instant>,
}

fn is_due(backup: &BackupProgress) -> bool {
    backup.checkpoint.is_none()
        || backup.has_leftovers
        || backup.count >= CHANGES_COUNT_MAX
        || backup.bytes >= CHANGES_BYTES_MAX
        || backup.expiry_at.is_some_and(|at| at.elapsed() > EXPIRY_WAIT)
}

impl TakeCheckpoint {
    pub fn new(context: Arc<BucketContext>) -> TakeCheckpoint {
        TakeCheckpoint { context, writing_for: None, uploaded: HashMap::new(), checked_at: None }
    }

    async fn write(&mut self, leadership: &Leadership, number: u64, scrubbed: u64) -> Result<(), WorkError> {
        let context = self.context.clone();
        let generation = leadership.claim.generation;
        let (count, bytes) = {
            let backup = leadership.backup.lock();
            (backup.count, backup.bytes)
        };
        let (log_index, files) = self.upload_files(leadership).await?;
        self.wait_for_shipping(leadership, number, log_index).await?;
        let lineage = Some(context.store.with_catalog(|catalog| catalog.lineage().newest(1)));
        let checkpoint = BucketCheckpoint { log_index, files, scrubbed, lineage, ..Default::default() };
        context.confirm_before_writing(leadership).await?;
        context.bucket.put_checkpoint(generation, &checkpoint).await?;

        // Whatever is listed before these two checks is not a successor's.
        let history = context.bucket.history().await?;
        context.confirm_leadership().await?;
        context.confirm(leadership).await?;
        self.uploaded.retain(|_, file| checkpoint.files.contains(file));
        {
            let mut backup = leadership.backup.lock();
            if backup.number != number || context.node.vote() != leadership.vote {
                return Err(Unavailable.into());
            }
            (backup.checkpoint, backup.has_leftovers) = (Some(checkpoint.clone()), true);
            (backup.count, backup.bytes) = (backup.count - count, backup.bytes - bytes);
        }
        for names in history.superseded_by(generation, &checkpoint) {
            context.bucket.delete(names).await?;
        }
        leadership.backup.lock().has_leftovers = false;
        tracing::info!(log_index, "wrote a checkpoint to the bucket");
        Ok(())
    }

    async fn wait_for_shipping(&self, leadership: &Leadership, number: u64, index: u64) -> Result<(), Unavailable> {
        loop {
            let (is_same_chain, whole) = {
                let backup = leadership.backup.lock();
                (backup.number == number, backup.whole)
            };
            if !is_same_chain || self.context.state.leadership().is_none_or(|now| !std::ptr::eq(&*now, leadership)) {
                return Err(Unavailable);
            } else if whole >= index {
                return Ok(());
            }
            sleep(POLL).await;
        }
    }

    /// Returns the log index that they stand at.
    async fn upload_files(&mut self, leadership: &Leadership) -> Result<(u64, Vec<File>), WorkError> {
        let context = self.context.clone();
        let store = context.store.clone();
        let needs_check = self.checked_at.is_none_or(|at| at.elapsed() > CHECK_INTERVAL);
        let prepare = move || -> std::io::Result<(Checkpoint, u64, Vec<PathBuf>)> {
            let checkpoint = store.checkpoint()?;
            if needs_check {
                store.faults().check(checkpoint.check(&CancellationToken::new()))?;
            }
            let log_index = checkpoint.progress()?.log_index();
            let paths = std::fs::read_dir(&checkpoint.path)?.map(|entry| entry.map(|it| it.path()));
            let paths = paths.collect::<Result<_, _>>()?;
            Ok((checkpoint, log_index, paths))
        };
        let (checkpoint, log_index, paths) = blocking(prepare).await?;
        checkpoint.let_payloads_go();
        if needs_check {
            self.checked_at = Some(Instant::now());
        }
        let name_of = |path: &PathBuf| path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let (old, new): (Vec<_>, Vec<_>) = paths.into_iter().partition(|it| self.uploaded.contains_key(&name_of(it)));
        let mut files: Vec<_> = old.iter().map(|path| self.uploaded[&name_of(path)].clone()).collect();
        context.confirm_before_writing(leadership).await?;
        let uploads: Vec<_> =
            new.iter().map(|it| context.bucket.put_checkpoint_file(leadership.claim.generation, it)).collect();
        let mut uploads = stream::iter(uploads).buffer_unordered(UPLOADS_AT_ONCE);
        while let Some(file) = checkpoint.recalled.run_until_cancelled(uploads.next()).await.flatten() {
            let file = file?;
            // The other files keep their names, and change.
            if file.name.ends_with(".sst") {
                self.uploaded.insert(file.name.clone(), file.clone());
            }
            files.push(file);
        }
        checkpoint.check_wanted()?;
        Ok((log_index, files))
    }
}

impl BucketJob for TakeCheckpoint {
    const NAME: &'static str = "take checkpoint";
    const RETRY_PAUSE: Duration = Duration::from_secs(1);

    async fn step(&mut self) -> Result<Worked, WorkError> {
        let context = self.context.clone();
        let Some(leadership) = context.state.leadership() else { return Ok(Worked::Nothing) };
        let (number, is_due, scrubbed) = {
            let backup = leadership.backup.lock();
            (backup.number, is_due(&backup), backup.checkpoint.as_ref().map_or(0, |it| it.scrubbed))
        };
        if !is_due && (context.applied().erased_at <= scrubbed || context.scrubbed().await? <= scrubbed) {
            return Ok(Worked::Nothing);
        }
        if self.writing_for.replace((leadership.vote, number)) != self.writing_for {
            (self.uploaded, self.checked_at) = (HashMap::new(), None);
        }
        let _writing = leadership.writing_checkpoint.lock().await;
        // First, so that no object of changes which outlasts this checkpoint reaches back to before the scrub.
        let scrubbed = context.scrubbed().await?;
        self.wait_for_shipping(&leadership, number, context.applied().index).await?;
        let covered = std::mem::take(&mut leadership.backup.lock().expiry_at);
        let outcome = self.write(&leadership, number, scrubbed).await;
        if outcome.is_err() && covered.is_some() {
            leadership.backup.lock().expiry_at = covered;
        }
        outcome.map(|()| Worked::Done)
    }
}
