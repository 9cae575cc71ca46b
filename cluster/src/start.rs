//! Starts a member: opens its folder, builds its parts, and spawns their tasks.

use std::{io, net::Ipv4Addr, path::PathBuf, sync::Arc, time::Duration};

use futures::FutureExt;
use openraft::async_runtime::WatchReceiver;
use pombal_proto::{
    Address,
    archive::{Declaration, Member, MemberSettings},
    memory::{Memory, Share},
};
use pombal_store::{Bucket, Headroom, NewestRows, files::blocking};
use tokio::net::TcpListener;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::{
    addresses::Addresses,
    barrier::Barrier,
    bucket::{self, BucketContext, BucketState},
    cluster::{Cluster, Parts},
    contact::{ContactPeers, Contacts},
    declare::DeclareSettings,
    erasure::{ScrubErased, Scrubber},
    error::{Fault, FaultLatch},
    folder::{Folder, OPERATOR, RESTORING, SPOOL},
    formation::Formation,
    free_payloads::FreePayloads,
    hello::HelloSource,
    id::Id,
    leader::LeaderClient,
    limits::PENDING_NOTES_BYTES,
    membership::MembershipChanger,
    membership_check::MembershipCheck,
    merge::{MergeHistory, Merging},
    participation::Participation,
    peer::{
        self, dialler::Dialler, network::Network, operator_service::OperatorService, peer_service::PeerService,
        route::Router, transfers::Transfers,
    },
    presence::Presence,
    raft::{self, Types},
    raft_node::RaftNode,
    repropose::ProposeAgain,
    spool::{self, DrainSpool, Spool},
    state_machine::StateMachine,
    storage::Storage,
    trim::{LogKeep, LogPurger, ReclaimSpace, TrimLog},
    upgrade::RaiseFormat,
    worker::Workers,
    writer::Writer,
};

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
    /// What the other members are told. This crate itself goes only by `erase_within` and `cold_after`.
    pub declared: MemberSettings,
    /// The free disk space that is kept for compactions.
    pub headroom: Headroom,
    pub memory: Memory,
    pub bucket: Option<Arc<Bucket>>,
    pub newest_rows: NewestRows,
}

pub struct Peering {
    pub listener: TcpListener,
    /// This member's `host:port`, as the others dial it.
    pub advertise: String,
    /// Every voter. A member that is not among them stays a learner.
    pub peers: Vec<String>,
}

impl Cluster {
    /// Opens the data folder and returns. Founding or joining a cluster goes on in the background.
    pub async fn start(settings: Settings) -> Result<Cluster, Fault> {
        let Settings {
            data_dir,
            provider,
            secret,
            peering,
            log_keep,
            spool_bytes_max,
            declared,
            headroom,
            memory,
            bucket,
            newest_rows,
        } = settings;
        let (server_tls, client_tls) = peer::tls::configs(&secret)?;
        if tokio::fs::try_exists(data_dir.join(RESTORING)).await.unwrap_or(false) {
            return Err(Fault::HalfRestored(data_dir));
        }
        let latch = FaultLatch::new(&data_dir);
        let storage = Storage::open(&data_dir, provider, memory, headroom, bucket.clone(), &latch).await?;
        let failed = |cause| Fault::at_start(&data_dir, &cause);
        storage.apply_committed().await.map_err(failed)?;
        let spool_folder = data_dir.join(SPOOL);
        let faults = latch.reporter();
        let (spool, spool_task) =
            blocking(move || Spool::open(&spool_folder, spool_bytes_max, &secret, faults)).await.map_err(failed)?;
        let Peering { listener, advertise: address, peers: mut listed_peers } = match peering {
            Some(peering) => peering,
            None => listen_for_operator(&storage.folder).await.map_err(failed)?,
        };
        listed_peers.sort();
        listed_peers.dedup();

        let member_id = storage.folder.identity().member_id;
        let dialler =
            Arc::new(Dialler::new(client_tls, memory, Some(Member { id: member_id, address: address.clone() })));
        let transfers = Arc::new(Transfers::default());
        let participation = Arc::new(Participation::default());
        let addresses = Arc::new(Addresses::default());
        addresses.set_answered(member_id, &address);
        let router = Arc::new(Router {
            folder: storage.folder.clone(),
            store: storage.store.clone(),
            participation: participation.clone(),
            forked_leader: Default::default(),
        });
        let network = Network::new(dialler.clone(), addresses.clone(), router.clone(), transfers.clone());
        let raft = start_raft(&storage, network, address.is_empty(), &latch).await?;
        let node = RaftNode {
            id: member_id,
            raft,
            addresses,
            participation: participation.clone(),
            listed_voters: listed_peers.len(),
        };
        let Storage { folder, log, store } = storage;

        let presence = Arc::new(Presence::default());
        let leader = Arc::new(LeaderClient::new(node.clone(), store.clone(), dialler.clone(), router.clone(), memory));
        let membership =
            Arc::new(MembershipChanger::new(node.clone(), store.clone(), dialler.clone(), presence.clone()));
        let purger = LogPurger { node: node.clone(), transfers, presence: presence.clone() };
        let bucket_context = bucket.clone().map(|bucket| {
            Arc::new(BucketContext {
                bucket,
                state: Arc::new(BucketState::new(node.clone())),
                store: store.clone(),
                log: log.clone(),
                node: node.clone(),
                leader: leader.clone(),
                dialler: dialler.clone(),
                folder: folder.clone(),
                presence: presence.clone(),
                cold_after: declared.cold_after.map(Duration::from_millis),
                newest_rows,
                uploading: Default::default(),
                waiting_operators: Default::default(),
            })
        });
        let bucket_state = bucket_context.as_ref().map(|it| it.state.clone());
        let scrubber =
            Arc::new(Scrubber::new(store.clone(), log.clone(), spool.clone(), purger.clone(), bucket_state.clone()));
        let (barrier, barrier_task) = Barrier::new(leader.clone(), store.clone());
        let (writer, writer_task) = Writer::new(leader.clone(), memory.of(Share::Pending));
        let (nonces, nonces_task) = Writer::new(leader.clone(), PENDING_NOTES_BYTES);
        let (backfill_notes, backfill_notes_task) = Writer::new(leader.clone(), PENDING_NOTES_BYTES);
        let erase_within = Duration::from_millis(declared.erase_within);
        let declaration = Declaration { member_id, settings: Some(declared) };
        let hello = Arc::new(HelloSource {
            bucket: bucket_state,
            notes: log.notes.clone(),
            declaration: declaration.clone(),
            listed_peers: listed_peers.clone(),
            node: node.clone(),
            folder: folder.clone(),
            store: store.clone(),
            spool: spool.clone(),
            presence: presence.clone(),
        });

        let workers = Workers::default();
        let contact = ContactPeers::new(Contacts {
            listed_peers: listed_peers.clone(),
            own_address: address.clone(),
            presence: presence.clone(),
            node: node.clone(),
            dialler: dialler.clone(),
            router: router.clone(),
            spool: spool.clone(),
            membership_check: MembershipCheck {
                node: node.clone(),
                dialler: dialler.clone(),
                router: router.clone(),
                latch: latch.clone(),
            },
        });
        let merge = MergeHistory::new(Merging {
            listed_peers: listed_peers.clone(),
            node: node.clone(),
            dialler: dialler.clone(),
            folder: folder.clone(),
            store: store.clone(),
            log: log.clone(),
            latch: latch.clone(),
        });
        let declare = DeclareSettings { declaration, store: store.clone(), leader: leader.clone(), participation };
        let formation = Formation {
            bucket,
            router: router.clone(),
            address,
            listed_peers,
            node: node.clone(),
            folder: folder.clone(),
            dialler: dialler.clone(),
            leader: leader.clone(),
            membership: membership.clone(),
        };
        let drain = DrainSpool {
            spool: spool.clone(),
            store: store.clone(),
            leader: leader.clone(),
            writer: writer.clone(),
            latch: latch.clone(),
        };
        let raise_format = RaiseFormat {
            node: node.clone(),
            dialler: dialler.clone(),
            leader: leader.clone(),
            store: store.clone(),
            folder: folder.clone(),
            latch: latch.clone(),
        };
        let others_first = spool::let_others_drain_first(spool.clone(), leader.clone(), node.clone(), dialler.clone());
        let spool_latch = latch.clone();
        let jobs = [
            nonces_task.boxed(),
            backfill_notes_task.boxed(),
            barrier_task.boxed(),
            others_first.then(|()| writer_task).boxed(),
            spool_task.run().map(move |outcome| outcome.unwrap_or_else(|error| spool_latch.fail(&error))).boxed(),
            spool::watch_quorum(spool.clone(), leader.clone()).boxed(),
            latch.clone().raise_on_error(formation.run()).boxed(),
            workers.run(drain).boxed(),
            workers.run(TrimLog::new(store.clone(), log.clone(), purger.clone(), log_keep)).boxed(),
            workers.run(ReclaimSpace::new(store.clone(), log.clone(), purger)).boxed(),
            workers.run(ScrubErased::new(scrubber.clone(), erase_within)).boxed(),
            workers.run(FreePayloads::new(store.clone())).boxed(),
            workers.run(contact).boxed(),
            workers.run(raise_format).boxed(),
            workers.run(declare).boxed(),
            workers.run(merge).boxed(),
            workers.run(ProposeAgain { overwritten: log.overwritten.clone(), leader: leader.clone() }).boxed(),
        ];
        let stop = CancellationToken::new();
        let tasks = TaskTracker::new();
        for job in jobs
            .into_iter()
            .chain(bucket_context.iter().flat_map(|bucket_context| bucket::jobs(bucket_context, &workers)))
        {
            tasks.spawn(stop.clone().run_until_cancelled_owned(job));
        }

        // The server goes on after a fault, so that the member can still hand over its work.
        let peer_service = PeerService {
            node: node.clone(),
            router: router.clone(),
            store: store.clone(),
            dialler: dialler.clone(),
            leader: leader.clone(),
            membership: membership.clone(),
            presence: presence.clone(),
            hello: hello.clone(),
            stop: stop.clone(),
        };
        let operator_service = OperatorService {
            router,
            store: store.clone(),
            leader: leader.clone(),
            membership: membership.clone(),
            spool: spool.clone(),
            scrubber,
            bucket_context,
        };
        let server = peer::server::serve(peer_service, operator_service, listener, server_tls, stop.clone());
        tasks.spawn(latch.clone().raise_on_error(server));
        tasks.spawn(watch_raft(node.clone(), latch.clone(), stop.clone()));
        tasks.close();

        Ok(Cluster(Arc::new(Parts {
            provider,
            node,
            log,
            store,
            spool,
            dialler,
            leader,
            membership,
            presence,
            hello,
            barrier,
            writer,
            nonces,
            backfill_notes,
            workers,
            latch,
            stop,
            tasks,
        })))
    }
}

/// `is_single` is whether the settings name no other member.
async fn start_raft(
    storage: &Storage,
    network: Network,
    is_single: bool,
    latch: &FaultLatch,
) -> Result<openraft::Raft<Types, StateMachine>, Fault> {
    let Storage { folder, log, store } = storage;
    let id = folder.identity().member_id;
    let machine = StateMachine { store: store.clone(), notes: log.notes.clone() };
    let started = openraft::Raft::new(id, Arc::new(raft::config()), network, log.clone(), machine);
    // openraft passes errors on as text. If it was damage or a full disk, the log or the store has said so itself.
    let other = |error: &dyn ToString| Fault::Folder { folder: folder.path.clone(), cause: error.to_string() };
    let raft = started.await.map_err(|error| latch.fault().unwrap_or_else(|| other(&error)))?;
    let has_others =
        raft.with_raft_state(move |state| state.membership_state.effective().nodes().any(|(&it, _)| it != id)).await;
    if is_single && has_others == Ok(true) {
        let _ = raft.shutdown().await;
        return Err(Fault::NotAlone(folder.path.clone()));
    }
    Ok(raft)
}

/// A single member has no port in its settings, so it takes any on loopback and notes it in its folder.
async fn listen_for_operator(folder: &Folder) -> io::Result<Peering> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
    tokio::fs::write(folder.path.join(OPERATOR), listener.local_addr()?.to_string()).await?;
    Ok(Peering { listener, advertise: String::new(), peers: Vec::new() })
}

/// Logs each new leader, and stops the member if Raft stops by itself.
async fn watch_raft(node: RaftNode, latch: FaultLatch, stop: CancellationToken) {
    let mut changes = node.raft.server_metrics();
    let mut announced = None;
    // The channel closes when Raft stops.
    while changes.changed().await.is_ok() {
        let leader = node.leader_id();
        if let Some(id) = leader.filter(|_| leader != announced) {
            tracing::info!(leader = %Id(id), here = id == node.id, "the cluster has a leader");
        }
        announced = leader;
    }
    if let Err(fatal) = node.raft.is_initialized().await
        && !stop.is_cancelled()
        && !node.participation.has_left()
    {
        latch.raise(Fault::Stopped(fatal.to_string()));
    }
}
