//! The crate's handle: using a member, and stopping it.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use pombal_proto::{
    Address, Message, StreamPart,
    archive::{BackfillNote, CatalogUpdate, MemberSettings, NewRow, Nonce, RowOutcome, command::Kind},
};
use pombal_store::{Catalog, Reader, StorageError, Store, files::blocking};
use prost::Message as _;
use tokio::sync::watch;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::{
    barrier::Barrier,
    error::{Fault, FaultLatch, Unavailable},
    hello::HelloSource,
    id::Id,
    leader::LeaderClient,
    limits::ROW_BYTES_MAX,
    log::Log,
    membership::MembershipChanger,
    peer::dialler::Dialler,
    presence::{LivePeer, PeerReport, Presence},
    raft_node::RaftNode,
    spool::{Appended, HeldRows, Spool},
    status::{self, Status},
    worker::Workers,
    writer::Writer,
};

/// How long calls from other members may hold up a shutdown.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(2);

/// One member of the replicated archive. Clones share it.
#[derive(Clone)]
pub struct Cluster(pub(crate) Arc<Parts>);

/// What the handle's own methods use. No part is given this.
pub(crate) struct Parts {
    pub provider: Address,
    pub node: RaftNode,
    pub log: Log,
    pub store: Arc<Store>,
    pub spool: Arc<Spool>,
    pub dialler: Arc<Dialler>,
    pub leader: Arc<LeaderClient>,
    pub membership: Arc<MembershipChanger>,
    pub presence: Arc<Presence>,
    pub hello: Arc<HelloSource>,
    pub barrier: Barrier,
    pub writer: Arc<Writer<NewRow>>,
    pub nonces: Arc<Writer<Nonce>>,
    pub backfill_notes: Arc<Writer<BackfillNote>>,
    pub workers: Workers,
    pub latch: FaultLatch,
    pub stop: CancellationToken,
    pub tasks: TaskTracker,
}

impl Cluster {
    /// This member's background jobs. Its owner may add its own.
    pub fn workers(&self) -> &Workers {
        &self.0.workers
    }

    /// Commits the row or, without a quorum within 2 s, syncs it to this member's spool. If that is full, the row is dropped.
    /// Fails only if this member stops first. The caller bounds the bytes that wait here.
    pub async fn append(&self, row: NewRow) -> Result<Appended, Unavailable> {
        if row.encoded_len() > ROW_BYTES_MAX {
            return Ok(Appended::Committed(RowOutcome::Invalid));
        }
        self.0.spool.commit_or_keep(&self.0.writer, row).await
    }

    /// For a row that can be had again, and so is never spooled. It waits for as long as there is no quorum.
    pub async fn commit(&self, row: NewRow) -> Result<RowOutcome, Unavailable> {
        if row.encoded_len() > ROW_BYTES_MAX { Ok(RowOutcome::Invalid) } else { self.0.writer.write(row).await }
    }

    /// Resolves once this replica has applied the note. It waits for as long as there is no quorum.
    pub async fn note_backfill(&self, note: BackfillNote) -> Result<(), Unavailable> {
        let index = self.0.backfill_notes.write(note).await?;
        self.0.store.wait_until_applied(index).await;
        Ok(())
    }

    /// This member's disk for rows that may not be committed yet.
    pub fn held_rows(&self) -> Arc<HeldRows> {
        self.0.spool.held.clone()
    }

    /// Whether this replica has a verified row with exactly these bytes. This reads the disk.
    pub fn blocking_holds(&self, message: &Message) -> bool {
        self.0.store.with_database_blocking(|database| database.holds(message)).unwrap_or(false)
    }

    /// Whether this replica knows that the row has been erased. This reads the disk.
    pub fn blocking_has_erased(&self, row: &NewRow) -> bool {
        self.0.store.with_database_blocking(|database| database.has_erased(row)).unwrap_or(false)
    }

    /// For each partition, the timestamp of this replica's newest row, or zero.
    pub async fn newest_rows(&self, parts: &[StreamPart]) -> Result<Vec<u64>, StorageError> {
        let parts = parts.to_vec();
        Ok(self.0.store.with_database(move |database| database.newest_rows(&parts)).await?)
    }

    /// One attempt, for at most [`crate::CATALOG_UPDATE_STREAMS_MAX`] streams.
    pub async fn update_catalog(&self, update: CatalogUpdate) -> Result<(), Unavailable> {
        self.0.leader.propose(Kind::CatalogUpdate(update)).await.map(drop)
    }

    /// Waits until this replica holds everything that was committed before the call.
    pub async fn barrier(&self, timeout: Duration) -> Result<(), Unavailable> {
        self.0.barrier.pass(timeout).await
    }

    /// Passes the barrier first.
    pub async fn reader(&self, stream: &str, timeout: Duration) -> Result<Reader, Unavailable> {
        self.barrier(timeout).await?;
        Ok(self.stale_reader(stream))
    }

    /// Whether it has its place among the members: as a voter if it is meant to be one, and in place of its former self.
    pub fn is_placed(&self) -> bool {
        self.0.node.participation.is_placed()
    }

    /// Whether its history has turned out not to be the cluster's. It then serves nothing, and stops with
    /// [`Fault::Merged`] once the cluster has all that it knows.
    pub fn is_merging(&self) -> bool {
        self.0.node.participation.has_left()
    }

    /// How long the oldest erased message that may still be on this member's disk has been there.
    pub fn unscrubbed_for(&self) -> Duration {
        self.0.log.notes.unscrubbed_for().unwrap_or_default()
    }

    /// This replica as it is, which may lack rows that others have served, and show rows that have been erased.
    pub fn stale_reader(&self, stream: &str) -> Reader {
        self.0.store.reader(stream)
    }

    /// This replica's catalog, which may be behind. Commands wait while `look` runs, so it must not wait for a lock
    /// whose holder may call this.
    pub fn with_catalog<T>(&self, look: impl FnOnce(&Catalog) -> T) -> T {
        self.0.store.with_catalog(look)
    }

    /// What the other voters have declared, as far as it bears on this member's rules.
    pub fn others_settings<'a>(&self, catalog: &'a Catalog) -> impl Iterator<Item = &'a MemberSettings> + use<'a> {
        self.0.node.others_settings(catalog)
    }

    pub fn is_leader(&self) -> bool {
        self.0.node.is_leader()
    }

    /// `None` if this member knows of none.
    pub fn leader(&self) -> Option<Id> {
        self.0.node.leader_id().map(Id)
    }

    /// The format that the cluster uses, as far as this replica knows. Zero until it opens.
    pub fn active_format(&self) -> u32 {
        self.0.leader.active_format()
    }

    /// Waits until the streams' facts or the search for assignments may differ from version `seen`, and returns the new
    /// version.
    pub async fn facts_changed(&self, seen: u64) -> u64 {
        let mut applied = self.0.store.applied();
        // It cannot fail, since `self` holds the sender.
        applied.wait_for(|applied| applied.facts_version != seen).await.map_or(seen, |applied| applied.facts_version)
    }

    /// Asks every member how far it has got, for up to a second.
    pub async fn status(&self) -> Status {
        status::gather(&self.0.dialler, self.0.hello.hello()).await
    }

    pub fn provider(&self) -> Address {
        self.0.provider
    }

    pub fn member_id(&self) -> Id {
        Id(self.0.node.id)
    }

    /// What the other members learn as this one's [`LivePeer::note`], within a second.
    pub fn set_note(&self, note: Bytes) {
        self.0.presence.update_own(|own| own.note = note);
    }

    /// What the other members learn as this one's [`PeerReport::observations`], within a second.
    pub fn set_observations(&self, observations: Bytes) {
        self.0.presence.update_own(|own| own.observations = observations);
    }

    /// The last word of each other member that answers.
    pub fn peer_reports(&self) -> Vec<PeerReport> {
        self.0.presence.reports()
    }

    /// How far this member's free space has fallen into its reserve. The others learn it within a second.
    pub fn set_disk_pressure(&self, pressure: u32) {
        self.0.presence.update_own(|own| own.disk_pressure = pressure);
    }

    /// The highest among the members that answer, since every row goes to every disk.
    pub fn disk_pressure(&self) -> u32 {
        self.0.presence.disk_pressure()
    }

    /// The other members that answer. `None` for the first second or so.
    pub fn live_peers(&self) -> watch::Receiver<Option<Vec<LivePeer>>> {
        self.0.presence.live_peers()
    }

    /// Whether a majority of the voters answer, this member included.
    pub fn reaches_majority(&self) -> bool {
        let membership = self.0.node.membership();
        let answers = |&id: &u64| id == self.0.node.id || self.0.presence.is_live(id);
        2 * membership.voter_ids().filter(answers).count() > membership.voter_ids().count()
    }

    /// By what this member alone can see: a lack of quorum is no ill health, since a restart would not cure it.
    pub fn is_healthy(&self) -> bool {
        !self.0.latch.is_raised() && !self.0.log.is_stuck()
    }

    /// Resolves if the member cannot go on. Call [`Cluster::shutdown`] then.
    pub async fn fault(&self) -> Fault {
        self.0.latch.raised().await
    }

    /// Stands in no more elections, and hands over the leadership if it has it and another voter is there to take it.
    pub async fn step_down(&self) {
        self.0.node.raft.runtime_config().elect(false);
        if self.is_leader()
            && let Err(status) = self.0.membership.hand_over(None).await
        {
            tracing::debug!("keeping the leadership: {}", status.message());
        }
    }

    /// Stops the member, and flushes the rows so that the next start has nothing to apply again.
    pub async fn shutdown(&self) -> Result<(), StorageError> {
        self.0.stop.cancel();
        let _ = self.0.node.raft.shutdown().await;
        let _ = tokio::time::timeout(SHUTDOWN_TIMEOUT, self.0.tasks.wait()).await;
        let database = self.0.store.database();
        Ok(blocking(move || database.flush()).await?)
    }
}
