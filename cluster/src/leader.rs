//! What the crate's tasks share, and the two questions that only the leader can answer.

use std::sync::{
    Arc,
    atomic::{AtomicU32, Ordering},
};
use std::time::UNIX_EPOCH;

use bytes::Bytes;
use openraft::{ReadPolicy, async_runtime::WatchReceiver};
use pombal_proto::{
    archive::{self as pb, FORMAT, command::Kind},
    memory::Memory,
};
use tokio::sync::{Mutex, Semaphore, watch};

use crate::{
    Fellow, PeerReport, Unavailable,
    error::Alarm,
    folder::Folder,
    limits::{BULK_CALL_TIMEOUT, COMMAND_BYTES_MAX, CONTROL_CALL_TIMEOUT, PENDING_ROW_OVERHEAD_BYTES},
    log::Log,
    peer::{Lane, Peers, trace, within},
    raft::{Command, Raft, StoredMembership, membership_to_pb},
    rows::Rows,
    spool::Spool,
};

pub struct Member {
    pub id: u64,
    /// Empty for a single member.
    pub address: String,
    /// `cluster.peers`, sorted. Empty for a single member.
    pub listed_peers: Vec<String>,
    pub raft: Raft,
    pub log: Log,
    pub rows: Arc<Rows>,
    pub spool: Spool,
    pub peers: Arc<Peers>,
    /// One permit a byte.
    pub uncommitted: Arc<Semaphore>,
    /// Raft takes one change of membership at a time.
    pub admission: Mutex<()>,
    /// Held while files are scrubbed of erased rows.
    pub scrubbing: Mutex<()>,
    /// What this member tells the others about itself.
    pub note: parking_lot::Mutex<Bytes>,
    /// The same, for what changes too often to wake the others.
    pub observations: parking_lot::Mutex<Bytes>,
    pub peer_reports: parking_lot::Mutex<Vec<PeerReport>>,
    pub own_disk_pressure: AtomicU32,
    pub fellows_disk_pressure: AtomicU32,
    /// `None` until the others have been asked once.
    pub fellows: watch::Sender<Option<Vec<Fellow>>>,
    pub folder: Arc<Folder>,
    pub memory: Memory,
    pub alarm: Alarm,
}

enum Leader {
    Here,
    Elsewhere { id: u64, address: String },
}

impl Member {
    pub fn membership(&self) -> Arc<StoredMembership> {
        self.raft.server_metrics().borrow_watched().membership_config.clone()
    }

    pub fn leader_id(&self) -> Option<u64> {
        self.raft.server_metrics().borrow_watched().current_leader
    }

    /// Zero until the cluster opens.
    pub fn active_format(&self) -> u32 {
        self.rows.applied().borrow().format
    }

    /// Whether every member could apply the command. Until a new cluster opens it takes none, since its rows would be
    /// on fewer disks than its operator asked for.
    pub fn allows(&self, command: &Kind) -> bool {
        command.format() <= self.active_format() || matches!(command, Kind::Open(_))
    }

    pub fn has_log(&self) -> bool {
        self.raft.data_metrics().borrow_watched().last_log.is_some()
    }

    /// Whether another member has answered in the last few seconds.
    pub fn reaches(&self, id: u64) -> bool {
        id == self.id || self.fellows.borrow().iter().flatten().any(|fellow| fellow.id.0 == id)
    }

    pub fn disk_pressure(&self) -> u32 {
        self.own_disk_pressure.load(Ordering::Relaxed).max(self.fellows_disk_pressure.load(Ordering::Relaxed))
    }

    pub fn hello(&self) -> pb::HelloResponse {
        let applied = self.rows.applied().borrow().index;
        pb::HelloResponse {
            identity: Some(self.folder.identity()),
            format_max: FORMAT,
            peers: self.listed_peers.clone(),
            applied,
            has_log: self.has_log(),
            membership: Some(membership_to_pb(self.membership().membership())),
            leader: self.leader_id().unwrap_or(0),
            retired: self.rows.progress(|progress| progress.retired.clone()),
            note: self.note.lock().clone(),
            spool_bytes: self.spool.bytes(),
            disk_pressure: self.own_disk_pressure.load(Ordering::Relaxed),
            active_format: self.active_format(),
            clock: UNIX_EPOCH.elapsed().ok().map(|time| time.as_millis() as u64),
            observations: self.observations.lock().clone(),
        }
    }

    /// Commits a command through the leader. After an error it may or may not have been committed.
    #[tracing::instrument(target = "trace", level = "debug", skip_all)]
    pub async fn propose(&self, command: Kind) -> Result<pb::Outcome, Unavailable> {
        self.ask_leader(async |leader| match leader {
            Leader::Here => self.propose_as_leader(command).await,
            Leader::Elsewhere { id, address } => {
                let command = Some(pb::Command { kind: Some(command) });
                let request = pb::ProposeRequest { route: self.peers.route(id), command };
                let mut client = self.peers.dialler.client(&address, Lane::Bulk).map_err(|_| Unavailable)?;
                within(BULK_CALL_TIMEOUT, client.propose(trace::carrying(request))).await.map_err(|_| Unavailable)
            }
        })
        .await
    }

    /// A log index that covers everything committed before this call.
    #[tracing::instrument(target = "trace", level = "debug", skip_all)]
    pub async fn read_index(&self) -> Result<u64, Unavailable> {
        self.ask_leader(async |leader| match leader {
            Leader::Here => self.read_index_as_leader().await,
            Leader::Elsewhere { id, address } => {
                let request = pb::ReadIndexRequest { route: self.peers.route(id) };
                let mut client = self.peers.dialler.client(&address, Lane::Control).map_err(|_| Unavailable)?;
                Ok(within(CONTROL_CALL_TIMEOUT, client.read_index(trace::carrying(request)))
                    .await
                    .map_err(|_| Unavailable)?
                    .index)
            }
        })
        .await
    }

    /// Gives up as soon as the leader changes, rather than waiting for a dead one to time out.
    async fn ask_leader<T, F>(&self, ask: impl FnOnce(Leader) -> F) -> Result<T, Unavailable>
    where
        F: Future<Output = Result<T, Unavailable>>,
    {
        let id = self.leader_id().ok_or(Unavailable)?;
        let leader = match id == self.id {
            true => Leader::Here,
            false => {
                Leader::Elsewhere { id, address: self.membership().get_node(&id).ok_or(Unavailable)?.addr.clone() }
            }
        };
        let mut changes = self.raft.server_metrics();
        let replaced = async { while self.leader_id() == Some(id) && changes.changed().await.is_ok() {} };
        tokio::select! {
            answer = ask(leader) => answer,
            () = replaced => Err(Unavailable),
        }
    }

    pub async fn propose_as_leader(&self, command: Kind) -> Result<pb::Outcome, Unavailable> {
        let bytes = command.encoded_len();
        if !self.allows(&command) || bytes > COMMAND_BYTES_MAX {
            return Err(Unavailable);
        }
        let cost = (bytes + PENDING_ROW_OVERHEAD_BYTES) as u32;
        let permit = self.uncommitted.clone().acquire_many_owned(cost).await.map_err(|_| Unavailable)?;
        let raft = self.raft.clone();
        // Spawned, so that the bytes stay counted until Raft is done with them, even if the caller gives up.
        let write = tokio::spawn(async move {
            let _permit = permit;
            raft.client_write(Command(command)).await
        });
        Ok(write.await.map_err(|_| Unavailable)?.map_err(|_| Unavailable)?.data)
    }

    pub async fn read_index_as_leader(&self) -> Result<u64, Unavailable> {
        let confirmed = tokio::time::timeout(CONTROL_CALL_TIMEOUT, self.raft.get_read_log_id(ReadPolicy::ReadIndex));
        Ok(confirmed.await.map_err(|_| Unavailable)?.map_err(|_| Unavailable)?.0.index())
    }
}
