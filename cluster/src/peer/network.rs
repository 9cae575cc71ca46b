//! Raft's calls to other members.
//!
//! The time limits are our own: openraft suggests one heartbeat interval, which a batch of rows cannot always meet.

use std::{sync::Arc, time::Duration};

use openraft::{
    BasicNode, RaftNetworkFactory, RaftNetworkV2,
    errors::{RPCError, ReplicationClosed, StreamingError, Unreachable},
    network::{Backoff, RPCOption},
    raft::{AppendEntriesRequest, AppendEntriesResponse, SnapshotResponse, VoteRequest, VoteResponse},
};
use pombal_proto::archive::{self as pb, replicate_response};
use tonic::Status;

use super::{Lane, Peers, required, snapshot, within};
use crate::{
    limits::{BULK_CALL_TIMEOUT, CONTROL_CALL_TIMEOUT, HEARTBEAT},
    raft::{Types, Vote, entry_to_pb, log_id_from_pb, log_id_to_pb, vote_from_pb, vote_to_pb},
    rows::{Checkpoint, Snapshot},
};

pub struct Network(pub Arc<Peers>);

impl RaftNetworkFactory<Types> for Network {
    type Network = Link;

    async fn new_client(&mut self, member_id: u64, node: &BasicNode) -> Link {
        Link { peers: self.0.clone(), member_id, address: node.addr.clone() }
    }
}

pub struct Link {
    peers: Arc<Peers>,
    member_id: u64,
    address: String,
}

impl Link {
    async fn replicate(&self, request: AppendEntriesRequest<Types>) -> Result<AppendEntriesResponse<Types>, Status> {
        let (lane, limit): (Lane, Duration) = match request.entries.is_empty() {
            true => (Lane::Control, CONTROL_CALL_TIMEOUT),
            false => (Lane::Bulk, BULK_CALL_TIMEOUT),
        };
        let request = pb::ReplicateRequest {
            route: self.peers.route(self.member_id),
            vote: Some(vote_to_pb(request.vote)),
            previous: request.prev_log_id.map(log_id_to_pb),
            entries: request.entries.into_iter().map(entry_to_pb).collect(),
            committed: request.leader_commit.map(log_id_to_pb),
        };
        let response = within(limit, self.peers.client(&self.address, lane)?.replicate(request)).await?;
        Ok(match required(response.result)? {
            replicate_response::Result::Success(_) => AppendEntriesResponse::Success,
            replicate_response::Result::Partial(partial) => {
                AppendEntriesResponse::PartialSuccess(partial.matched.map(log_id_from_pb))
            }
            replicate_response::Result::Conflict(_) => AppendEntriesResponse::Conflict,
            replicate_response::Result::HigherVote(vote) => AppendEntriesResponse::HigherVote(vote_from_pb(vote)),
        })
    }

    async fn request_vote(&self, request: VoteRequest<Types>, pre_vote: bool) -> Result<VoteResponse<Types>, Status> {
        let request = pb::VoteRequest {
            route: self.peers.route(self.member_id),
            vote: Some(vote_to_pb(request.vote)),
            last: request.last_log_id.map(log_id_to_pb),
            pre_vote,
            leadership_transfer: request.leadership_transfer,
        };
        let mut client = self.peers.client(&self.address, Lane::Control)?;
        let response = within(CONTROL_CALL_TIMEOUT, client.request_vote(request)).await?;
        Ok(VoteResponse::new(
            vote_from_pb(required(response.vote)?),
            response.last.map(log_id_from_pb),
            response.granted,
        ))
    }
}

fn unreachable(status: Status) -> Unreachable<Types> {
    Unreachable::new(&status)
}

impl RaftNetworkV2<Types> for Link {
    type SnapshotData = Checkpoint;

    async fn append_entries(
        &mut self,
        request: AppendEntriesRequest<Types>,
        _: RPCOption,
    ) -> Result<AppendEntriesResponse<Types>, RPCError<Types>> {
        Ok(self.replicate(request).await.map_err(unreachable)?)
    }

    async fn vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        Ok(self.request_vote(request, false).await.map_err(unreachable)?)
    }

    async fn pre_vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        Ok(self.request_vote(request, true).await.map_err(unreachable)?)
    }

    async fn full_snapshot(
        &mut self,
        vote: Vote,
        snapshot: Snapshot,
        cancel: impl Future<Output = ReplicationClosed> + Send + 'static,
        _: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        let start = pb::snapshot_part::Start { route: self.peers.route(self.member_id), vote: Some(vote_to_pb(vote)) };
        let client = self.peers.client(&self.address, Lane::Bulk).map_err(unreachable)?;
        tokio::select! {
            closed = cancel => Err(closed.into()),
            sent = snapshot::send(client, start, &snapshot.snapshot) => {
                let vote = sent.and_then(|response| required(response.vote)).map_err(unreachable)?;
                Ok(SnapshotResponse::new(vote_from_pb(vote)))
            }
        }
    }

    fn backoff(&self) -> Option<Backoff> {
        Some(Backoff::new(std::iter::repeat(HEARTBEAT)))
    }
}
