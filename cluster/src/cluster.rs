//! The crate's handle: starting a member, using it, and stopping it.

use std::{io, path::PathBuf, sync::Arc, time::Duration};

use openraft::async_runtime::WatchReceiver;
use pombal_proto::{
    Address,
    archive::{CatalogEntry, CatalogUpdate, NewRow, Nonce, RowIndex, RowOutcome, command::Kind},
};
use prost::Message;
use tokio::{
    net::TcpListener,
    sync::{Mutex, Semaphore, watch},
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::{
    Catalog, Fault, Position, Query, Scan, Status, StorageError, Summary, Unavailable,
    barrier::Barrier,
    error::blocking,
    folder::Folder,
    formation,
    limits::{ROW_BYTES_MAX, UNCOMMITTED_BYTES_MAX},
    log::{Log, trim},
    member::Member,
    peer::{self, Network, Peers},
    raft::{self, Raft},
    rows::{self, Database, Rows, StateMachine, key},
    status,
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
    pub log_keep_bytes: u64,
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
    writer: Writer<NewRow>,
    fault: watch::Receiver<Option<Fault>>,
    stop: CancellationToken,
    tasks: TaskTracker,
}

impl Cluster {
    /// Opens the data folder and returns. Founding or joining a cluster goes on in the background.
    pub async fn start(settings: Settings) -> Result<Cluster, Fault> {
        let Settings { data_dir, provider, secret, peering, log_keep_bytes } = settings;
        let (server_tls, client_tls) = peer::tls::configs(&secret).map_err(|error| Fault::Tls(error.to_string()))?;
        let opened = tokio::task::spawn_blocking(move || open_folder(data_dir, provider)).await;
        let (folder, log, rows) = opened.map_err(|error| Fault::Stopped(error.to_string()))??;

        let (listener, address, mut listed_peers) = match peering {
            Some(Peering { listener, advertise, peers }) => (Some(listener), advertise, peers),
            None => (None, String::new(), Vec::new()),
        };
        listed_peers.sort();
        listed_peers.dedup();
        let id = folder.identity().member_id;
        let peers = Arc::new(Peers::new(folder.clone(), client_tls));
        let raft =
            Raft::new(id, Arc::new(raft::config()), Network(peers.clone()), log.clone(), StateMachine(rows.clone()))
                .await
                .map_err(|error| Fault::Folder { folder: folder.path.clone(), cause: error.to_string() })?;
        let has_company = raft
            .with_raft_state(move |state| state.membership_state.effective().nodes().any(|(&it, _)| it != id))
            .await;
        if listener.is_none() && has_company == Ok(true) {
            let _ = raft.shutdown().await;
            return Err(Fault::NotAlone(folder.path.clone()));
        }

        let uncommitted = Arc::new(Semaphore::new(UNCOMMITTED_BYTES_MAX));
        let admission = Mutex::new(());
        let member = Arc::new(Member { id, address, listed_peers, raft, rows, peers, uncommitted, admission, folder });
        let (stop, tasks) = (CancellationToken::new(), TaskTracker::new());
        let (report, fault) = watch::channel(None);
        let (barrier, barrier_task) = Barrier::new(member.clone());
        let (writer, writer_task) = Writer::new(member.clone());
        let (nonces, nonces_task) = Writer::new(member.clone());
        tasks.spawn(stop.clone().run_until_cancelled_owned(nonces_task));
        tasks.spawn(stop.clone().run_until_cancelled_owned(barrier_task));
        tasks.spawn(stop.clone().run_until_cancelled_owned(writer_task));
        tasks.spawn(stop.clone().run_until_cancelled_owned(trim::run(member.clone(), log, log_keep_bytes)));
        tasks.spawn(supervise(member.clone(), listener.map(|listener| (listener, server_tls)), stop.clone(), report));
        tasks.close();
        Ok(Cluster(Arc::new(Running { member, nonces, barrier, writer, fault, stop, tasks })))
    }

    /// Resolves once the row is synced on a majority, however long that takes. Fails only if this member stops first.
    pub async fn append(&self, row: NewRow) -> Result<RowOutcome, Unavailable> {
        if row.encoded_len() > ROW_BYTES_MAX {
            return Ok(RowOutcome::Invalid);
        }
        self.0.writer.write(row).await
    }

    /// One attempt, for at most [`crate::CATALOG_UPDATE_STREAMS_MAX`] streams.
    pub async fn update_catalog(&self, update: CatalogUpdate) -> Result<(), Unavailable> {
        self.0.member.propose(Kind::CatalogUpdate(update)).await.map(drop)
    }

    /// Waits until this replica holds everything that was committed before the call.
    pub async fn barrier(&self, patience: Duration) -> Result<(), Unavailable> {
        self.0.barrier.pass(patience).await
    }

    /// Passes the barrier, which is the only way to the rows.
    pub async fn reader(&self, stream: &str, patience: Duration) -> Result<Reader, Unavailable> {
        self.barrier(patience).await?;
        Ok(self.current_reader(stream))
    }

    pub(crate) fn current_reader(&self, stream: &str) -> Reader {
        let database = self.0.member.rows.database();
        let entry = database.catalog.read().streams.get(stream).cloned();
        Reader { database, entry }
    }

    /// This replica's catalog, which may be behind. Commands wait while `look` runs.
    pub fn with_catalog<T>(&self, look: impl FnOnce(&Catalog) -> T) -> T {
        look(&self.0.member.rows.database().catalog.read())
    }

    pub fn is_leader(&self) -> bool {
        self.0.member.raft.is_leader()
    }

    /// Asks every member how far it has got, for up to a second.
    pub async fn status(&self) -> Status {
        status::gather(&self.0.member).await
    }

    /// Resolves if the member cannot go on. Call [`Cluster::shutdown`] then.
    pub async fn fault(&self) -> Fault {
        let fault = self.0.fault.clone().wait_for(Option::is_some).await.ok().and_then(|fault| fault.clone());
        match fault {
            Some(fault) => fault,
            None => std::future::pending().await,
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

fn open_folder(path: PathBuf, provider: Address) -> Result<(Arc<Folder>, Log, Arc<Rows>), Fault> {
    let failed = |cause: io::Error| Fault::Folder { folder: path.clone(), cause: cause.to_string() };
    let folder = Folder::open(&path, provider)?;
    if folder.cluster_id().is_some() && Rows::generations(&path).map_err(failed)?.is_empty() {
        return Err(Fault::Incomplete { folder: path, part: "rows" });
    }
    let log = Log::open(&path.join("log")).map_err(failed)?;
    Ok((Arc::new(folder), log, Arc::new(Rows::open(&path).map_err(failed)?)))
}

/// Runs the parts that can fail, and reports the first that does.
async fn supervise(
    member: Arc<Member>,
    server: Option<(TcpListener, tonic::transport::ServerTlsConfig)>,
    stop: CancellationToken,
    report: watch::Sender<Option<Fault>>,
) {
    let serve = async {
        let Some((listener, tls)) = server else { return Ok(()) };
        peer::server::serve(member.clone(), listener, tls, stop.cancelled()).await
    };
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
        match member.raft.is_initialized().await {
            Err(fatal) if !stop.is_cancelled() => Err(Fault::Stopped(fatal.to_string())),
            _ => Ok(()),
        }
    };
    if let Err(fault) = tokio::try_join!(serve, form, watch_raft) {
        report.send_replace(Some(fault));
    }
}

/// One stream on a replica that is known to be current.
///
/// The catalog is consulted once. So a stream that was absent when access was judged stays empty, even if its first
/// rows arrive a moment later.
pub struct Reader {
    database: Arc<Database>,
    entry: Option<CatalogEntry>,
}

impl Reader {
    pub fn entry(&self) -> Option<&CatalogEntry> {
        self.entry.as_ref()
    }

    pub fn scan(self, partition: u32, query: Query) -> Scan {
        match self.entry {
            Some(entry) => Scan::new(self.database, key::partition(entry.number, partition), query),
            None => Scan::empty(),
        }
    }

    /// For each position, whether it has a row that `counts`. Only the index is read.
    pub async fn find(
        self,
        partition: u32,
        positions: Vec<Position>,
        counts: impl Fn(&RowIndex) -> bool + Send + 'static,
    ) -> Result<Vec<bool>, StorageError> {
        let Some(entry) = self.entry else { return Ok(vec![false; positions.len()]) };
        Ok(blocking(move || rows::find(self.database, key::partition(entry.number, partition), &positions, counts))
            .await?)
    }

    pub async fn summary(self, partition: u32) -> Result<Summary, StorageError> {
        let Some(entry) = self.entry else { return Ok(Summary::default()) };
        Ok(blocking(move || rows::summarize(self.database, key::partition(entry.number, partition))).await?)
    }
}
