//! What the bucket's workers share.

use std::{
    collections::HashSet,
    io,
    sync::{Arc, atomic::AtomicUsize},
    time::{Duration, UNIX_EPOCH},
};

use futures::future::join_all;
use parking_lot::Mutex;
use pombal_proto::archive::{
    HelloResponse, ObjectChange, PayloadTotals,
    command::Kind,
    object_change::{self, Ids},
};
use pombal_store::{
    Applied, Bucket, BucketError, Catalog, LargeRow, NewestRows, OBJECTS_MAX, PayloadView, Store, files::blocking,
};
use tokio::time::Instant;

use super::{leadership::Leadership, report::BucketState};
use crate::{
    folder::Folder, leader::LeaderClient, log::Log, peer::dialler::Dialler, presence::Presence, raft_node::RaftNode,
    worker::WorkError,
};

/// How long a confirmation of the claim counts for writes. A write under a lost claim only leaves a stray object.
const CONFIRMATION_LIFE: Duration = Duration::from_secs(1);

pub struct BucketContext {
    pub bucket: Arc<Bucket>,
    pub state: Arc<BucketState>,
    pub store: Arc<Store>,
    pub log: Log,
    pub node: RaftNode,
    pub leader: Arc<LeaderClient>,
    pub dialler: Arc<Dialler>,
    pub folder: Arc<Folder>,
    pub presence: Arc<Presence>,
    /// This member's own setting.
    pub cold_after: Option<Duration>,
    pub newest_rows: NewestRows,
    /// The staged objects that this process is still writing.
    pub uploading: Mutex<HashSet<u64>>,
    /// How many operators are waiting for the workers.
    pub waiting_operators: AtomicUsize,
}

/// What the voters' `bucket.cold_after` come to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Tiering {
    /// The longest among them.
    After(Duration),
    /// Only some say "never", or have no bucket. One member's slip must not fill every disk, so nothing moves either way.
    Paused,
    Never,
}

impl BucketContext {
    pub fn applied(&self) -> Applied {
        *self.store.applied().borrow()
    }

    pub fn totals(&self) -> PayloadTotals {
        self.store.with_catalog(Catalog::payload_totals)
    }

    /// Runs `read` off the async threads.
    pub async fn read_view<T: Send + 'static>(
        &self,
        view: &PayloadView,
        read: impl FnOnce(&PayloadView) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let view = view.clone();
        blocking(move || read(&view)).await
    }

    pub async fn commit(&self, change: object_change::Kind) -> Result<(), WorkError> {
        self.leader.propose_as_leader(Kind::Objects(ObjectChange { kind: Some(change) })).await?;
        Ok(())
    }

    /// In commands of bounded work.
    pub async fn commit_for(&self, ids: &[u64], change: fn(Ids) -> object_change::Kind) -> Result<(), WorkError> {
        for ids in ids.chunks(OBJECTS_MAX) {
            self.commit(change(Ids { ids: ids.to_vec() })).await?;
        }
        Ok(())
    }

    /// Fails unless a majority still follows this member, and returns once it has applied all that is committed.
    pub async fn confirm_leadership(&self) -> Result<(), WorkError> {
        let index = self.leader.read_index_as_leader().await?;
        self.store.wait_until_applied(index).await;
        Ok(())
    }

    /// To be called before anything is deleted, and after a write that a restore must see.
    pub async fn confirm(&self, leadership: &Leadership) -> Result<(), BucketError> {
        let asked_at = Instant::now();
        match self.bucket.confirm(leadership.claim).await {
            Err(error @ (BucketError::OtherCluster { .. } | BucketError::Elsewhere { .. })) => {
                self.state.set_leadership(None);
                Err(error)
            }
            outcome => outcome.map(|()| *leadership.confirmed_at.lock() = Some(asked_at)),
        }
    }

    pub async fn confirm_before_writing(&self, leadership: &Leadership) -> Result<(), BucketError> {
        let is_fresh = leadership.confirmed_at.lock().is_some_and(|at| at.elapsed() < CONFIRMATION_LIFE);
        if is_fresh { Ok(()) } else { self.confirm(leadership).await }
    }

    /// This member's table files hold nothing that was erased up to this index.
    pub async fn scrubbed(&self) -> io::Result<u64> {
        let notes = self.log.notes.clone();
        // A snapshot can bring back what this member had scrubbed and its sender had not.
        let read = move |database: &pombal_store::Database| {
            let scrubbed = notes.scrubbed()?;
            Ok(if database.has_unscrubbed_up_to(scrubbed)? { 0 } else { scrubbed })
        };
        self.store.with_database(read).await
    }

    pub fn tiering(&self) -> Tiering {
        let mut settings = self.store.with_catalog(|catalog| {
            let others = self.node.others_settings(catalog);
            Vec::from_iter(others.map(|settings| settings.cold_after.map(Duration::from_millis)))
        });
        settings.push(self.cold_after);
        match settings.iter().flatten().max() {
            None => Tiering::Never,
            Some(_) if settings.contains(&None) => Tiering::Paused,
            Some(&longest) => Tiering::After(longest),
        }
    }

    pub async fn is_short_of_space(&self) -> io::Result<bool> {
        let store = self.store.clone();
        Ok(self.presence.disk_pressure() > 0 || blocking(move || store.is_short_of_space()).await?)
    }

    /// Payloads that were received before this time are old enough to go cold. A disk that is filling up does not wait.
    pub async fn cold_before(&self) -> io::Result<u64> {
        let Tiering::After(age) = self.tiering() else { return Ok(0) };
        let now = UNIX_EPOCH.elapsed().unwrap_or_default();
        Ok(if self.is_short_of_space().await? { u64::MAX } else { now.saturating_sub(age).as_millis() as u64 })
    }

    /// Splits rows that are old enough into those that go cold, and those that clients need when they open a stream.
    pub async fn spare_recent_text(
        &self,
        view: &PayloadView,
        mut rows: Vec<LargeRow>,
    ) -> io::Result<[Vec<LargeRow>; 2]> {
        // Or a stranger could fill the disks with them.
        if rows.is_empty() || self.presence.disk_pressure() > 0 {
            return Ok([rows, Vec::new()]);
        }
        let newest = self.newest_rows;
        self.read_view(view, move |view| view.take_recent_text(&mut rows, newest).map(|recent| [rows, recent])).await
    }

    /// Of the other members that answer.
    pub async fn hellos(&self) -> Vec<HelloResponse> {
        let ask = async |(id, address): (u64, String)| self.dialler.hello_from(id, &address).await;
        let live = self.node.others().into_iter().filter(|(id, _)| self.presence.is_live(*id));
        join_all(live.map(ask).collect::<Vec<_>>()).await.into_iter().flatten().collect()
    }
}
