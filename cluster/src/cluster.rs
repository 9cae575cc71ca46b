//! The crate's handle: starting a member, using it, and stopping it.

use std::{
    io,
    net::Ipv4Addr,
    path::PathBuf,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use bytes::Bytes;
use futures::FutureExt;
use openraft::async_runtime::WatchReceiver;
use pombal_proto::{
    Address, Message, StreamPart,
    archive::{CatalogUpdate, NewRow, Nonce, RowOutcome, command::Kind},
    memory::{Memory, Share},
};
use prost::Message as _;
use tokio::{
    net::TcpListener,
    sync::{Mutex, Semaphore, watch},
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tonic::transport::ServerTlsConfig;

use crate::{
    Appended, Catalog, Fault, Fellow, HeldRows, LogKeep, PeerReport, Reader, Status, StorageError, Unavailable,
    backup::RESTORING,
    barrier::Barrier,
    erasure,
    error::{Alarm, blocking},
    folder::{Folder, LOG, OPERATOR, SPOOL},
    formation,
    limits::ROW_BYTES_MAX,
    log::{Log, trim},
    member::Member,
    membership,
    peer::{self, Dialler, Network, Peers},
    presence,
    raft::{self, Raft},
    rows::{Rows, StateMachine, key},
    spool::{self, Spool},
    status, upgrade,
    writer::Writer,
};

/// How long calls from other members may hold up a shutdown.
const SHUTDOWN_PATIENCE: Duration = Duration::from_secs(2);

pub struct Settings {
    pub data_dir: PathBuf,
    pub provider: Address,
    /// What members prove to each other that they know.
    pub secret: Vec<u8>,
    /// `None` for a single member.
    pub peering: Option<Peering>,
    /// A member that is further behind than this much log is sent a snapshot.
    pub log_keep: LogKeep,
    pub spool_bytes_max: u64,
    /// How long erased rows may stay on disk.
    pub erase_within: Duration,
    pub memory: Memory,
}

pub struct Peering {
    pub listener: TcpListener,
    /// This member's `host:port`, as the others dial it.
    pub advertise: String,
    /// Every voter. A member that is not among them stays a learner.
    pub peers: Vec<String>,
}

/// One member of the replicated archive. Clones share it.
#[derive(Clone)]
pub struct Cluster(pub(crate) Arc<Running>);

pub(crate) struct Running {
    pub member: Arc<Member>,
    pub nonces: Writer<Nonce>,
    barrier: Barrier,
    writer: Arc<Writer<NewRow>>,
    stop: CancellationToken,
    tasks: TaskTracker,
}

impl Cluster {
    /// Opens the data folder and returns. Founding or joining a cluster goes on in the background.
    pub async fn start(settings: Settings) -> Result<Cluster, Fault> {
        let Settings { data_dir, provider, secret, peering, log_keep, spool_bytes_max, erase_within, memory } =
            settings;
        let (server_tls, client_tls) = peer::tls::configs(&secret)?;
        if tokio::fs::try_exists(data_dir.join(RESTORING)).await.unwrap_or(false) {
            return Err(Fault::HalfRestored(data_dir));
        }
        let alarm = Alarm::new(&data_dir);
        let (folder, log, rows) = open_folder(data_dir.clone(), provider, memory, alarm.clone()).await?;
        let failed = |cause| Fault::at_start(&data_dir, cause);
        let spool_folder = data_dir.join(SPOOL);
        let spool_alarm = alarm.clone();
        let (spool, spool_requests) =
            blocking(move || Spool::open(&spool_folder, spool_bytes_max, spool_alarm)).await.map_err(failed)?;

        let Peering { listener, advertise: address, peers: mut listed_peers } = match peering {
            Some(peering) => peering,
            None => listen_for_operator(&folder).await.map_err(failed)?,
        };
        listed_peers.sort();
        listed_peers.dedup();
        let id = folder.identity().member_id;
        let peers = Arc::new(Peers::new(folder.clone(), Dialler::new(client_tls, memory)));
        let raft =
            Raft::new(id, Arc::new(raft::config()), Network(peers.clone()), log.clone(), StateMachine(rows.clone()))
                .await
                .map_err(|error| Fault::at_start(&data_dir, error))?;
        let has_company = raft
            .with_raft_state(move |state| state.membership_state.effective().nodes().any(|(&it, _)| it != id))
            .await;
        if address.is_empty() && has_company == Ok(true) {
            let _ = raft.shutdown().await;
            return Err(Fault::NotAlone(data_dir));
        }

        let member = Arc::new(Member {
            id,
            address,
            listed_peers,
            raft,
            log,
            rows,
            spool,
            peers,
            uncommitted: Arc::new(Semaphore::new(memory.of(Share::Uncommitted))),
            admission: Mutex::default(),
            scrubbing: Mutex::default(),
            note: Default::default(),
            observations: Default::default(),
            peer_reports: Default::default(),
            own_disk_pressure: Default::default(),
            fellows_disk_pressure: Default::default(),
            fellows: watch::Sender::default(),
            folder,
            memory,
            alarm,
        });
        let (stop, tasks) = (CancellationToken::new(), TaskTracker::new());
        let (barrier, barrier_task) = Barrier::new(member.clone());
        let (writer, writer_task) = Writer::new(member.clone());
        let (nonces, nonces_task) = Writer::new(member.clone());
        let writer = Arc::new(writer);
        let jobs = [
            nonces_task.boxed(),
            barrier_task.boxed(),
            spool::let_others_drain_first(member.clone()).then(|()| writer_task).boxed(),
            spool::run(member.clone(), spool_requests, writer.clone()).boxed(),
            trim::run(member.clone(), log_keep).boxed(),
            erasure::run(member.clone(), erase_within).boxed(),
            presence::run(member.clone()).boxed(),
            upgrade::run(member.clone()).boxed(),
        ];
        for job in jobs {
            tasks.spawn(stop.clone().run_until_cancelled_owned(job));
        }
        tasks.spawn(supervise(member.clone(), listener, server_tls, stop.clone()));
        tasks.close();
        Ok(Cluster(Arc::new(Running { member, nonces, barrier, writer, stop, tasks })))
    }

    /// Resolves once the row is synced: on a majority or, if that takes over 2 s, in this member's spool. Fails only if
    /// this member stops first. The caller bounds the bytes that wait here.
    pub async fn append(&self, row: NewRow) -> Result<Appended, Unavailable> {
        if row.encoded_len() > ROW_BYTES_MAX {
            return Ok(Appended::Committed(RowOutcome::Invalid));
        }
        self.0.member.spool.commit_or_keep(&self.0.writer, row).await
    }

    /// This member's disk for rows that may not be committed yet.
    pub fn held_rows(&self) -> Arc<HeldRows> {
        self.0.member.spool.held.clone()
    }

    /// Whether this replica has a verified row with exactly these bytes. This reads the disk.
    pub fn blocking_holds(&self, message: &Message) -> bool {
        self.0.member.alarm.check(self.0.member.rows.database().holds(message)).unwrap_or(false)
    }

    /// Whether this replica knows that the row has been erased. This reads the disk.
    pub fn blocking_has_erased(&self, row: &NewRow) -> bool {
        self.0.member.alarm.check(self.0.member.rows.database().has_erased(row)).unwrap_or(false)
    }

    /// For each partition, the timestamp of this replica's newest row, or zero.
    pub async fn newest_rows(&self, parts: &[StreamPart]) -> Result<Vec<u64>, StorageError> {
        let key_of = |catalog: &Catalog, part: &StreamPart| {
            Some(key::partition(catalog.entry(part.stream.as_str())?.number, part.partition))
        };
        let keys: Vec<_> = self.with_catalog(|catalog| parts.iter().map(|part| key_of(catalog, part)).collect());
        Ok(self.0.member.rows.with_database(move |database| database.newest_rows(&keys)).await?)
    }

    /// One attempt, for at most [`crate::CATALOG_UPDATE_STREAMS_MAX`] streams.
    pub async fn update_catalog(&self, update: CatalogUpdate) -> Result<(), Unavailable> {
        self.0.member.propose(Kind::CatalogUpdate(update)).await.map(drop)
    }

    /// Waits until this replica holds everything that was committed before the call.
    pub async fn barrier(&self, patience: Duration) -> Result<(), Unavailable> {
        self.0.barrier.pass(patience).await
    }

    /// Passes the barrier first.
    pub async fn reader(&self, stream: &str, patience: Duration) -> Result<Reader, Unavailable> {
        self.barrier(patience).await?;
        Ok(self.stale_reader(stream))
    }

    /// This replica as it is, which may lack rows that others have served, and show rows that have been erased.
    pub fn stale_reader(&self, stream: &str) -> Reader {
        Reader::new(self.0.member.rows.database(), stream)
    }

    /// This replica's catalog, which may be behind. Commands wait while `look` runs, so it must not wait for a lock
    /// whose holder may call this.
    pub fn with_catalog<T>(&self, look: impl FnOnce(&Catalog) -> T) -> T {
        look(&self.0.member.rows.database().catalog.read())
    }

    pub fn is_leader(&self) -> bool {
        self.0.member.raft.is_leader()
    }

    /// `None` if this member knows of none.
    pub fn leader(&self) -> Option<crate::Id> {
        self.0.member.leader_id().map(crate::Id)
    }

    /// The format that the cluster uses, as far as this replica knows. Zero until it opens.
    pub fn active_format(&self) -> u32 {
        self.0.member.active_format()
    }

    /// Waits until the streams' facts or the search for assignments may differ from version `seen`, and returns the new
    /// version.
    pub async fn facts_changed(&self, seen: u64) -> u64 {
        let mut applied = self.0.member.rows.applied();
        // It cannot fail, since `self` holds the sender.
        applied.wait_for(|applied| applied.facts_version != seen).await.map_or(seen, |applied| applied.facts_version)
    }

    /// Asks every member how far it has got, for up to a second.
    pub async fn status(&self) -> Status {
        status::gather(&self.0.member.peers.dialler, self.0.member.hello()).await
    }

    pub fn member_id(&self) -> crate::Id {
        crate::Id(self.0.member.id)
    }

    /// What the other members learn as this one's [`Fellow::note`], within a second.
    pub fn set_note(&self, note: Bytes) {
        *self.0.member.note.lock() = note;
    }

    /// What the other members learn as this one's [`PeerReport::observations`], within a second.
    pub fn set_observations(&self, observations: Bytes) {
        *self.0.member.observations.lock() = observations;
    }

    /// The last word of each other member that answers.
    pub fn peer_reports(&self) -> Vec<PeerReport> {
        self.0.member.peer_reports.lock().clone()
    }

    /// How far this member's free space has fallen into its reserve. The others learn it within a second.
    pub fn set_disk_pressure(&self, pressure: u32) {
        self.0.member.own_disk_pressure.store(pressure, Ordering::Relaxed);
    }

    /// The highest among the members that answer, since every row goes to every disk.
    pub fn disk_pressure(&self) -> u32 {
        self.0.member.disk_pressure()
    }

    /// The other members that answer. `None` for the first second or so.
    pub fn fellows(&self) -> watch::Receiver<Option<Vec<Fellow>>> {
        self.0.member.fellows.subscribe()
    }

    /// By what this member alone can see: a lack of quorum is no ill health, since a restart would not cure it.
    pub fn is_healthy(&self) -> bool {
        !self.0.member.alarm.is_raised() && !self.0.member.log.is_stuck()
    }

    /// Resolves if the member cannot go on. Call [`Cluster::shutdown`] then.
    pub async fn fault(&self) -> Fault {
        self.0.member.alarm.raised().await
    }

    /// Stands in no more elections, and hands over the leadership if it has it and another voter is there to take it.
    pub async fn step_down(&self) {
        let member = &self.0.member;
        member.raft.runtime_config().elect(false);
        if member.raft.is_leader()
            && let Err(status) = membership::hand_over(member, None).await
        {
            tracing::debug!("keeping the leadership: {}", status.message());
        }
    }

    /// Stops the member, and flushes the rows so that the next start has nothing to apply again.
    pub async fn shutdown(&self) -> Result<(), StorageError> {
        self.0.stop.cancel();
        let _ = self.0.member.raft.shutdown().await;
        let _ = tokio::time::timeout(SHUTDOWN_PATIENCE, self.0.tasks.wait()).await;
        let database = self.0.member.rows.database();
        Ok(blocking(move || database.flush()).await?)
    }
}

pub(crate) async fn open_folder(
    path: PathBuf,
    provider: Address,
    memory: Memory,
    alarm: Alarm,
) -> Result<(Arc<Folder>, Log, Arc<Rows>), Fault> {
    let open = move || {
        let failed = |cause: io::Error| Fault::at_start(&path, cause);
        let folder = Folder::open(&path, provider)?;
        if folder.cluster_id().is_some() && Rows::generations(&path).map_err(failed)?.is_empty() {
            return Err(Fault::Incomplete { folder: path, part: "rows" });
        }
        let log = Log::open(&path.join(LOG), memory).map_err(failed)?;
        Ok((Arc::new(folder), log, Arc::new(Rows::open(&path, memory, alarm).map_err(failed)?)))
    };
    tokio::task::spawn_blocking(open).await.map_err(|error| Fault::Stopped(error.to_string()))?
}

/// A single member has no port in its settings, so it takes any on loopback and notes it in its folder.
async fn listen_for_operator(folder: &Folder) -> io::Result<Peering> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
    tokio::fs::write(folder.path.join(OPERATOR), listener.local_addr()?.to_string()).await?;
    Ok(Peering { listener, advertise: String::new(), peers: Vec::new() })
}

/// Runs the parts that can fail. The server goes on after a fault, so that the member can still hand over its work.
async fn supervise(member: Arc<Member>, listener: TcpListener, tls: ServerTlsConfig, stop: CancellationToken) {
    let raise = |outcome: Result<(), Fault>| outcome.unwrap_or_else(|fault| member.alarm.raise(fault));
    let serve = peer::server::serve(member.clone(), listener, tls, stop.clone());
    let form = async { stop.run_until_cancelled(formation::run(member.clone())).await.unwrap_or(Ok(())) };
    let watch_raft = async {
        let mut changes = member.raft.server_metrics();
        let mut announced = None;
        // The channel closes when Raft stops.
        while changes.changed().await.is_ok() {
            let leader = member.leader_id();
            if let Some(id) = leader.filter(|_| leader != announced) {
                tracing::info!(leader = %crate::Id(id), here = id == member.id, "the cluster has a leader");
            }
            announced = leader;
        }
        if let Err(fatal) = member.raft.is_initialized().await
            && !stop.is_cancelled()
        {
            member.alarm.fail(fatal);
        }
    };
    tokio::join!(serve.map(raise), form.map(raise), watch_raft);
}
