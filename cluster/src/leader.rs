//! The two things that only the leader can do: commit a command, and say how far the log is committed.

use std::{collections::BTreeSet, sync::Arc};

use backon::Retryable;
use openraft::{ReadPolicy, async_runtime::WatchReceiver};
use parking_lot::Mutex;
use pombal_proto::{
    archive::{self as pb, FIRST_FORMAT, Fingerprint, NewRow, command::Kind},
    memory::{Memory, Share},
};
use pombal_store::{
    Store,
    limits::{LARGE_BYTES, ROW_OVERHEAD_BYTES},
};
use tokio::sync::Semaphore;

use crate::{
    error::Unavailable,
    id::Id,
    limits::{COMMAND_BYTES_MAX, CONTROL_CALL_TIMEOUT, RETRY_UNTIL_GIVEN_UP},
    peer::{
        call::within,
        dialler::{Dialler, Traffic},
        route::Router,
        trace,
    },
    raft::{Command, Vote, vote_to_pb},
    raft_node::RaftNode,
    removal_log::Removal,
};

/// Asks whichever member leads, which may be this one.
pub struct LeaderClient {
    node: RaftNode,
    store: Arc<Store>,
    dialler: Arc<Dialler>,
    router: Arc<Router>,
    /// In every command that this process proposes.
    origin: u64,
    /// The last read index that a majority confirmed for this process, and the vote that it had before it asked.
    confirmed: Mutex<Option<(Vote, u64)>>,
    /// For commands that this member has accepted as the leader, and not yet applied. One permit a byte.
    uncommitted: Arc<Semaphore>,
}

enum Leader {
    Here,
    Elsewhere { id: u64, address: String },
}

impl LeaderClient {
    pub fn new(node: RaftNode, store: Arc<Store>, dialler: Arc<Dialler>, router: Arc<Router>, memory: Memory) -> Self {
        let uncommitted = Arc::new(Semaphore::new(memory.of(Share::Uncommitted)));
        LeaderClient { node, store, dialler, router, origin: Id::random().0, confirmed: Mutex::default(), uncommitted }
    }

    /// Zero until the cluster opens.
    pub fn active_format(&self) -> u32 {
        self.store.applied().borrow().format
    }

    /// Whether every member could apply the command. Until a new cluster opens it takes none, since its rows would be
    /// on fewer disks than its operator asked for.
    pub fn allows(&self, command: &Kind) -> bool {
        command.format() <= self.active_format() || matches!(command, Kind::Open(_))
    }

    pub async fn wait_for_quorum(&self) {
        let _ = (|| self.read_index()).retry(RETRY_UNTIL_GIVEN_UP).await;
    }

    /// Commits a command through the leader. After an error it may or may not have been committed.
    #[tracing::instrument(target = "trace", level = "debug", skip_all)]
    pub async fn propose(&self, command: Kind) -> Result<pb::Outcome, Unavailable> {
        self.ask_leader(async |leader| match leader {
            Leader::Here => self.propose_as_leader(command).await,
            Leader::Elsewhere { id, address } => {
                self.dialler.propose(&address, self.router.to(id), command).await.map_err(|_| Unavailable)
            }
        })
        .await
    }

    /// A log index that covers everything committed before this call.
    #[tracing::instrument(target = "trace", level = "debug", skip_all)]
    pub async fn read_index(&self) -> Result<u64, Unavailable> {
        self.ask_for_index(None).await
    }

    /// The same, in one round trip where this member and the leader are a majority. It does not show that the leader can
    /// commit.
    #[tracing::instrument(target = "trace", name = "read_index", level = "debug", skip_all)]
    pub async fn read_index_as_witness(&self) -> Result<u64, Unavailable> {
        if self.node.is_leader() {
            return self.ask_for_index(None).await;
        }
        // From Raft itself: its metrics may not show yet that we have voted for another.
        let vote = self.node.raft.with_raft_state(|state| *state.vote_ref()).await.map_err(|_| Unavailable)?;
        self.ask_for_index(Some(pb::Witness { member_id: self.node.id, vote: Some(vote_to_pb(vote)) })).await
    }

    async fn ask_for_index(&self, witness: Option<pb::Witness>) -> Result<u64, Unavailable> {
        self.ask_leader(async |leader| match leader {
            Leader::Here => self.read_index_as_leader().await,
            Leader::Elsewhere { id, address } => {
                let request = pb::ReadIndexRequest { route: self.router.to(id), witness };
                let mut client = self.dialler.client(&address, Traffic::Control).map_err(|_| Unavailable)?;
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
        let id = self.node.leader_id().ok_or(Unavailable)?;
        let leader = match id == self.node.id {
            true => Leader::Here,
            false => Leader::Elsewhere { id, address: self.node.address_of(id).ok_or(Unavailable)? },
        };
        let mut changes = self.node.raft.server_metrics();
        let replaced = async { while self.node.leader_id() == Some(id) && changes.changed().await.is_ok() {} };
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
        let cost = (bytes + ROW_OVERHEAD_BYTES) as u32;
        let permit = self.uncommitted.clone().acquire_many_owned(cost).await.map_err(|_| Unavailable)?;
        let raft = self.node.raft.clone();
        let mut command = Command { kind: command, origin: self.origin };
        let has_segments = self.active_format() > FIRST_FORMAT;
        // Spawned, so that the bytes stay counted until Raft is done with them, even if the caller gives up.
        let write = tokio::spawn(async move {
            let _permit = permit;
            if let Kind::Append(append) = &mut command.kind {
                append.rows.iter_mut().for_each(|row| take_fingerprint(row, has_segments));
            }
            let removal = Removal::of(&command.kind);
            let outcome = raft.client_write(command).await.map_err(|_| Unavailable)?.data;
            removal.inspect(|removal| removal.log(&outcome));
            Ok(outcome)
        });
        write.await.map_err(|_| Unavailable)?
    }

    pub async fn read_index_as_leader(&self) -> Result<u64, Unavailable> {
        let vote = self.node.vote();
        let confirmed =
            tokio::time::timeout(CONTROL_CALL_TIMEOUT, self.node.raft.get_read_log_id(ReadPolicy::ReadIndex));
        let index = confirmed.await.map_err(|_| Unavailable)?.map_err(|_| Unavailable)?.0.index();
        *self.confirmed.lock() = Some((vote, index));
        // A majority has just answered, so a member that is ready never shows as stalled.
        self.node.participation.set_stalled(false);
        Ok(index)
    }

    /// An index without asking anyone, if the witness and this member are a majority.
    ///
    /// Both still held this leader's vote after the reads began, so no later leader had been elected by then. That is all that
    /// a round of heartbeats would show. `applied` is how far the witness has got: more than we have committed means that
    /// our folder is an old one.
    pub async fn read_index_with(&self, witness: pb::Witness, applied: u64) -> Option<u64> {
        // The first index under each vote comes from Raft, which knows what earlier leaders may have committed.
        let (vote, first_index) =
            (*self.confirmed.lock()).filter(|(vote, _)| witness.vote == Some(vote_to_pb(*vote)))?;
        let own = self.node.id;
        let committed = self.node.raft.with_raft_state(move |state| {
            let configs = state.membership_state.effective().membership().get_joint_config();
            let is_leading = state.server_state.is_leader() && *state.vote_ref() == vote;
            state
                .local_committed()
                .map(|id| id.index)
                .filter(|_| is_leading && are_majority(configs, [own, witness.member_id]))
        });
        let index = committed.await.ok()??.max(first_index);
        (applied <= index).then_some(index)
    }
}

/// During a change of members there are two sets of voters, and they have to be a majority of both.
fn are_majority(configs: &[BTreeSet<u64>], members: [u64; 2]) -> bool {
    !configs.is_empty()
        && configs.iter().all(|voters| 2 * voters.iter().filter(|id| members.contains(id)).count() > voters.len())
}

/// Once, here, for all members. It takes well under a millisecond for a whole command.
fn take_fingerprint(row: &mut NewRow, has_segments: bool) {
    let bytes = row.message.len();
    let index =
        row.index.as_ref().filter(|it| has_segments && bytes >= LARGE_BYTES && it.message_bytes as usize == bytes);
    (row.fingerprint, row.place) = (index.map(|index| Fingerprint::of(&row.message, index)), None);
}

#[test]
fn a_leader_and_a_witness_are_a_majority_only_of_up_to_three_voters() {
    for (configs, members, expected) in [
        (&[&[1, 2, 3][..]][..], [1, 2], true),
        (&[&[1, 2, 3]], [1, 4], false),
        (&[&[1, 2, 3]], [1, 1], false),
        (&[&[1, 2, 3, 4]], [1, 2], false),
        (&[&[1, 2, 3], &[1, 3, 4]], [1, 2], false),
        (&[&[1, 2, 3], &[1, 2, 4]], [1, 2], true),
    ] {
        let configs: Vec<_> = configs.iter().map(|voters| voters.iter().copied().collect()).collect();
        assert_eq!(are_majority(&configs, members), expected, "{configs:?} {members:?}");
    }
}
