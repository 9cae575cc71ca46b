//! Takes erased rows off this member's disk.
//!
//! A purge only hides a row. Its bytes stay in the log, in table files, and in any checkpoint or view made before. A
//! *scrub* removes them from all of these. The spool needs none: its files go as soon as they are committed, and a row
//! that reaches the log after its erasure calls for another scrub.

use std::{io, sync::Arc, time::Duration};

use pombal_store::{Database, Store, files::blocking};
use tokio::{
    sync::Mutex,
    time::{Instant, sleep},
};

use crate::{
    log::Log,
    trim::LogPurger,
    worker::{WorkError, Worked, Worker},
};

const POLL: Duration = Duration::from_millis(100);
const LOOK_INTERVAL_MAX: Duration = Duration::from_secs(60);
/// The longest wait for reads that began before an erasure.
const READ_GRACE_MAX: Duration = Duration::from_secs(3600);

pub struct Scrubber {
    store: Arc<Store>,
    log: Log,
    purger: LogPurger,
    one_at_a_time: Mutex<()>,
}

impl Scrubber {
    pub fn new(store: Arc<Store>, log: Log, purger: LogPurger) -> Scrubber {
        Scrubber { store, log, purger, one_at_a_time: Mutex::default() }
    }

    async fn is_due(&self) -> io::Result<bool> {
        let erased_at = self.store.applied().borrow().erased_at;
        // A snapshot can bring back what this member had scrubbed and its sender had not.
        Ok(self.log.scrubbed().await? < erased_at || self.store.with_database(Database::has_unscrubbed).await?)
    }

    /// Covers every erasure that this member has applied. Older reads get `grace` to finish, and are then broken.
    pub async fn scrub(&self, grace: Duration) -> io::Result<()> {
        let _one_at_a_time = self.one_at_a_time.lock().await;
        if !self.is_due().await? {
            return Ok(());
        }
        let started = Instant::now();
        let erased_at = self.store.applied().borrow().erased_at;
        self.store.forget_unclaimed_view(erased_at);
        while started.elapsed() < grace
            && self.store.with_database(move |it| Ok(it.has_views_before(erased_at))).await?
        {
            sleep(POLL).await;
        }
        self.store.with_database(move |database| database.scrub(erased_at)).await?;
        self.purger.purge(erased_at).await?;
        self.log.compact().await?;
        loop {
            let store = self.store.clone();
            if !blocking(move || store.has_checkpoints()).await? {
                break;
            }
            sleep(POLL).await;
        }
        self.log.set_scrubbed(erased_at).await?;
        metrics::counter!("pombal_erasure_scrubs_total").increment(1);
        tracing::info!(seconds = started.elapsed().as_secs(), "took erased messages off the disk");
        Ok(())
    }
}

/// Scrubs half of `within` after an erasure, so that one scrub serves many and has time to finish.
pub struct ScrubErased {
    scrubber: Arc<Scrubber>,
    within: Duration,
    /// When the erasures that have been noticed are to be scrubbed. What is found at the start may be of any age.
    due_at: Option<Instant>,
}

impl ScrubErased {
    pub fn new(scrubber: Arc<Scrubber>, within: Duration) -> ScrubErased {
        ScrubErased { scrubber, within, due_at: Some(Instant::now()) }
    }

    async fn scrub_if_due(&mut self) -> io::Result<Worked> {
        if !self.scrubber.is_due().await? {
            self.due_at = None;
            return Ok(Worked::Nothing);
        }
        if Instant::now() < *self.due_at.get_or_insert_with(|| Instant::now() + self.within / 2) {
            return Ok(Worked::Nothing);
        }
        self.scrubber.scrub((self.within / 8).min(READ_GRACE_MAX)).await?;
        self.due_at = None;
        Ok(Worked::Done)
    }
}

impl Worker for ScrubErased {
    const NAME: &'static str = "scrub erased rows";

    async fn wait(&mut self) {
        let look_interval = (self.within / 16).clamp(POLL, LOOK_INTERVAL_MAX);
        let until_due = self.due_at.and_then(|at| at.checked_duration_since(Instant::now()));
        sleep(until_due.unwrap_or(look_interval).min(look_interval)).await;
    }

    async fn work(&mut self) -> Result<Worked, WorkError> {
        let outcome = self.scrub_if_due().await;
        Ok(outcome.inspect_err(|cause| {
            tracing::warn!("cannot take erased messages off the disk, and will try again: {cause}");
        })?)
    }
}
