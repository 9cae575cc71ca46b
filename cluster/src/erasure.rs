//! Takes erased rows off this member's disk.
//!
//! A purge only hides a row. Its bytes stay in the log, in table files or a segment, and in any checkpoint or view made before. A
//! *scrub* removes them from all of these. The spool needs little: its files go as soon as they are committed, and a row
//! that reaches the log after its erasure calls for another scrub.

use std::{io, sync::Arc, time::Duration};

use bytesize::ByteSize;
use pombal_store::{CheckpointHandle, Database, Store, Sweep, files::blocking};
use tokio::{
    sync::Mutex,
    time::{Instant, sleep},
};

use crate::{
    bucket::BucketState,
    log::{Log, Notes},
    spool::Spool,
    trim::LogPurger,
    worker::{WorkError, Worked, Worker},
};

const POLL: Duration = Duration::from_millis(100);
const LOOK_INTERVAL_MAX: Duration = Duration::from_secs(60);
/// The longest wait for reads that began before an erasure.
const READ_GRACE_MAX: Duration = Duration::from_secs(3600);
/// The longest wait for the leader to ship the entries that a scrub takes out of the log.
const SHIPPING_GRACE: Duration = Duration::from_secs(10);

/// How long a scrub waits for what holds the erased bytes, before it breaks that off.
#[derive(Clone, Copy)]
pub struct ScrubTimeouts {
    pub reads: Duration,
    /// Snapshots and backups that are being sent.
    pub copies: Duration,
}

pub struct Scrubber {
    store: Arc<Store>,
    log: Log,
    spool: Arc<Spool>,
    purger: LogPurger,
    bucket: Option<Arc<BucketState>>,
    one_at_a_time: Mutex<()>,
}

impl Scrubber {
    pub fn new(
        store: Arc<Store>,
        log: Log,
        spool: Arc<Spool>,
        purger: LogPurger,
        bucket: Option<Arc<BucketState>>,
    ) -> Scrubber {
        Scrubber { store, log, spool, purger, bucket, one_at_a_time: Mutex::default() }
    }

    async fn with_notes<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Notes) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let notes = self.log.notes.clone();
        blocking(move || work(&notes)).await
    }

    fn erased_at(&self) -> u64 {
        self.store.applied().borrow().erased_at
    }

    /// The age of the oldest erasure that has yet to be scrubbed.
    async fn oldest_unscrubbed(&self) -> io::Result<Option<Duration>> {
        let erased_at = self.erased_at();
        // A snapshot can bring back what this member had scrubbed and its sender had not.
        if self.with_notes(Notes::scrubbed).await? < erased_at
            || self.store.with_database(Database::has_unscrubbed).await?
        {
            self.with_notes(Notes::note_erasure).await?;
        }
        Ok(self.log.notes.unscrubbed_for())
    }

    /// Covers every erasure that this member has applied.
    pub async fn scrub(&self, timeouts: ScrubTimeouts) -> io::Result<()> {
        let _one_at_a_time = self.one_at_a_time.lock().await;
        if self.oldest_unscrubbed().await?.is_none() {
            return Ok(());
        }
        let started = Instant::now();
        let copies_deadline = started + timeouts.copies;
        let erased_at = self.erased_at();
        self.store.forget_unclaimed_view(erased_at);
        while started.elapsed() < timeouts.reads
            && self.store.with_database(move |it| Ok(it.has_views_before(erased_at))).await?
        {
            sleep(POLL).await;
        }
        self.store.with_database(move |database| database.begin_scrub(erased_at)).await?;
        while started.elapsed() < SHIPPING_GRACE && self.bucket.as_ref().is_some_and(|it| it.is_shipping(erased_at)) {
            sleep(POLL).await;
        }
        // The log first, which makes room for the rest.
        self.purger.purge(erased_at, Some(copies_deadline)).await?;
        self.log.free_up_to(erased_at).await?;
        self.log.compact().await?;
        self.scrub_segments(Instant::now() + timeouts.reads, copies_deadline).await?;
        self.scrub_tables(erased_at, copies_deadline).await?;
        // A checkpoint that is made from here on is clean, and is not waited for.
        self.wait_for_checkpoints(copies_deadline).await;
        let spool = self.spool.clone();
        blocking(move || spool.remove_damaged_files()).await?;

        let store = self.store.clone();
        self.with_notes(move |notes| {
            notes.set_scrubbed(erased_at)?;
            let has_more = store.applied().borrow().erased_at > erased_at;
            notes.set_unscrubbed_for(has_more.then(|| started.elapsed()))
        })
        .await?;
        metrics::counter!("pombal_erasure_scrubs_total").increment(1);
        tracing::info!(seconds = started.elapsed().as_secs(), "took erased messages off the disk");
        Ok(())
    }

    /// Nothing says which unused payloads were copies of an erased one, so all of them go.
    async fn scrub_segments(&self, reads_deadline: Instant, copies_deadline: Instant) -> io::Result<()> {
        let mut waiting = None;
        loop {
            let store = self.store.clone();
            let sweep = move || {
                if waiting.is_some() && Instant::now() >= reads_deadline {
                    store.close_views_older_than(Duration::ZERO);
                }
                store.sweep(Sweep::Thorough, waiting)
            };
            waiting = match blocking(sweep).await? {
                segments if segments.is_empty() => return Ok(()),
                segments => Some(segments),
            };
            if Instant::now() >= copies_deadline {
                self.store.checkpoints().iter().for_each(CheckpointHandle::recall);
            }
            sleep(POLL).await;
        }
    }

    /// It takes no step that might fill the disk.
    async fn scrub_tables(&self, erased_at: u64, copies_deadline: Instant) -> io::Result<()> {
        loop {
            let store = self.store.clone();
            let measure = move |database: &Database| Ok((database.scrub_step_bytes()?, store.free_bytes()?));
            let (needed, free) = self.store.with_database(measure).await?;
            if free >= needed {
                if !self.store.with_database(move |database| database.scrub_step(erased_at)).await? {
                    return Ok(());
                }
            } else if self.store.checkpoints().is_empty() {
                let [needed, free] = [needed, free].map(ByteSize);
                return Err(io::Error::other(format!(
                    "that needs {needed} of free disk space, and there is {free}; make room"
                )));
            } else {
                // They keep the files that earlier steps have replaced.
                self.wait_for_checkpoints(copies_deadline).await;
            }
        }
    }

    async fn wait_for_checkpoints(&self, deadline: Instant) {
        let checkpoints = self.store.checkpoints();
        while !checkpoints.iter().all(CheckpointHandle::is_removed) {
            if Instant::now() >= deadline {
                checkpoints.iter().for_each(CheckpointHandle::recall);
            }
            sleep(POLL).await;
        }
    }
}

/// Scrubs half of `erasure.within` after an erasure, so that one scrub serves many and has time to finish.
pub struct ScrubErased {
    scrubber: Arc<Scrubber>,
    own_within: Duration,
    /// What is found at the start may have been erased on the other members long ago.
    is_first_look: bool,
}

impl ScrubErased {
    pub fn new(scrubber: Arc<Scrubber>, within: Duration) -> ScrubErased {
        ScrubErased { scrubber, own_within: within, is_first_look: true }
    }

    /// The shortest among the other voters' and this member's own.
    fn within(&self) -> Duration {
        let node = &self.scrubber.purger.node;
        self.scrubber.store.with_catalog(|catalog| {
            let others = node.others_settings(catalog);
            others.map(|settings| Duration::from_millis(settings.erase_within)).fold(self.own_within, Duration::min)
        })
    }

    async fn scrub_if_due(&mut self) -> io::Result<Worked> {
        let is_first_look = std::mem::take(&mut self.is_first_look);
        let within = self.within();
        let due = self.scrubber.oldest_unscrubbed().await?.filter(|&age| is_first_look || age >= within / 2);
        let Some(age) = due.filter(|_| !self.scrubber.purger.node.participation.has_left()) else {
            return Ok(Worked::Nothing);
        };
        let timeouts =
            ScrubTimeouts { reads: (within / 8).min(READ_GRACE_MAX), copies: (within / 4 * 3).saturating_sub(age) };
        self.scrubber.scrub(timeouts).await?;
        Ok(Worked::Done)
    }
}

impl Worker for ScrubErased {
    const NAME: &'static str = "scrub erased rows";

    async fn wait(&mut self) {
        sleep((self.within() / 16).clamp(POLL, LOOK_INTERVAL_MAX)).await;
    }

    async fn work(&mut self) -> Result<Worked, WorkError> {
        let outcome = self.scrub_if_due().await;
        Ok(outcome.inspect_err(|cause| {
            tracing::warn!("cannot take erased messages off the disk, and will try again: {cause}");
        })?)
    }
}
