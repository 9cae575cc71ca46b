//! Raft's calls to other members.
//!
//! The time limits are our own: openraft suggests one heartbeat interval, which a batch of rows cannot always meet.

use std::{collections::HashMap, sync::Arc, time::Duration};

use futures::{
    FutureExt, Stream, StreamExt, TryStreamExt,
    future::BoxFuture,
    stream::{self, BoxStream},
};
use openraft::{
    BasicNode, RaftNetworkFactory, RaftNetworkV2,
    errors::{RPCError, ReplicationClosed, StreamingError, Unreachable},
    network::{Backoff, RPCOption},
    raft::{
        AppendEntriesRequest, AppendEntriesResponse, SnapshotResponse, StreamAppendError, StreamAppendResult,
        TransferLeaderRequest, TransferLeaderResponse, VoteRequest, VoteResponse,
    },
};
use pombal_proto::archive as pb;
use tokio::time::sleep;
use tonic::Status;

use super::{
    call::{cause, required, unavailable, within},
    dialler::{Dialler, Traffic},
    link::{Link, Remote},
    replication,
    route::Router,
    snapshot,
    transfers::Transfers,
};
use crate::{
    addresses::Addresses,
    limits::{CONTROL_CALL_TIMEOUT, HEARTBEAT},
    raft::{Types, Vote, log_id_from_pb, log_id_to_pb, vote_from_pb, vote_to_pb},
    state_machine::{Snapshot, Source},
};

/// After a transfer that broke off. Each try costs a flush, and may cost a read of every row.
const SNAPSHOT_RETRY_PAUSE: Duration = Duration::from_secs(2);

pub struct Network {
    dialler: Arc<Dialler>,
    addresses: Arc<Addresses>,
    router: Arc<Router>,
    transfers: Arc<Transfers>,
    remotes: HashMap<u64, Arc<Remote>>,
}

impl Network {
    pub fn new(
        dialler: Arc<Dialler>,
        addresses: Arc<Addresses>,
        router: Arc<Router>,
        transfers: Arc<Transfers>,
    ) -> Network {
        Network { dialler, addresses, router, transfers, remotes: HashMap::new() }
    }
}

impl RaftNetworkFactory<Types> for Network {
    type Network = Link;

    async fn new_client(&mut self, member_id: u64, node: &BasicNode) -> Link {
        Link {
            member_id,
            recorded_address: node.addr.clone(),
            addresses: self.addresses.clone(),
            dialler: self.dialler.clone(),
            router: self.router.clone(),
            transfers: self.transfers.clone(),
            remote: self.remotes.entry(member_id).or_default().clone(),
        }
    }
}

impl Link {
    async fn send_snapshot(&self, vote: Vote, snapshot: Snapshot) -> Result<Vote, Status> {
        let Link { dialler, transfers, member_id, .. } = self;
        let address = &self.address();
        // openraft tries again and again while a member is down, which must cost next to nothing.
        let hello = dialler.hello(address).await?;
        if hello.trouble() == pb::Trouble::Merging || required(hello.identity)?.member_id != *member_id {
            return Err(unavailable("that member is no longer there"));
        }
        let sending = transfers.begin(*member_id, snapshot.meta.last_log_id.map_or(0, |id| id.index));
        tracing::info!(to = address, "sending a snapshot");
        let start =
            pb::snapshot_part::Start { route: self.router.with_all_epochs(*member_id), vote: Some(vote_to_pb(vote)) };
        match snapshot::send(self.client(Traffic::Bulk)?, start, snapshot.snapshot).await {
            Ok(response) => {
                sending.finish();
                Ok(vote_from_pb(required(response.vote)?))
            }
            Err(status) => {
                drop(sending);
                tracing::warn!(to = address, "a snapshot broke off, and will be sent again: {}", cause(&status));
                sleep(SNAPSHOT_RETRY_PAUSE).await;
                Err(status)
            }
        }
    }

    async fn request_vote(&self, request: VoteRequest<Types>, pre_vote: bool) -> Result<VoteResponse<Types>, Status> {
        let request = pb::VoteRequest {
            route: self.route(),
            vote: Some(vote_to_pb(request.vote)),
            last: request.last_log_id.map(log_id_to_pb),
            pre_vote,
            leadership_transfer: request.leadership_transfer,
        };
        let mut client = self.client(Traffic::Control)?;
        let response = self.note(within(CONTROL_CALL_TIMEOUT, client.request_vote(request)).await)?;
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
    type SnapshotData = Source;

    async fn append_entries(
        &mut self,
        request: AppendEntriesRequest<Types>,
        option: RPCOption,
    ) -> Result<AppendEntriesResponse<Types>, RPCError<Types>> {
        let answer = RaftNetworkV2::stream_append(self, stream::iter([request]), option).await?.try_next().await?;
        Ok(match required(answer).map_err(unreachable)? {
            Ok(_) => AppendEntriesResponse::Success,
            Err(StreamAppendError::Conflict(_)) => AppendEntriesResponse::Conflict,
            Err(StreamAppendError::HigherVote(vote)) => AppendEntriesResponse::HigherVote(vote),
        })
    }

    fn stream_append<'s, S>(
        &'s mut self,
        requests: S,
        _: RPCOption,
    ) -> BoxFuture<'s, Result<BoxStream<'s, Result<StreamAppendResult<Types>, RPCError<Types>>>, RPCError<Types>>>
    where
        S: Stream<Item = AppendEntriesRequest<Types>> + Send + Unpin + 'static,
    {
        let answers = async move {
            let answers = replication::send(self, requests).await.map_err(unreachable)?;
            Ok(answers.map_err(|status| unreachable(status).into()).boxed())
        };
        answers.boxed()
    }

    async fn transfer_leader(
        &mut self,
        request: TransferLeaderRequest<Types>,
        _: RPCOption,
    ) -> Result<TransferLeaderResponse<Types>, RPCError<Types>> {
        let request = pb::TransferLeaderRequest {
            route: self.route(),
            vote: Some(vote_to_pb(*request.from_leader())),
            successor: *request.to_node_id(),
            last: request.last_log_id().copied().map(log_id_to_pb),
        };
        let mut client = self.client(Traffic::Control).map_err(unreachable)?;
        self.note(within(CONTROL_CALL_TIMEOUT, client.transfer_leader(request)).await).map_err(unreachable)?;
        Ok(Ok(()))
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
        tokio::select! {
            closed = cancel => Err(closed.into()),
            vote = self.send_snapshot(vote, snapshot) => Ok(SnapshotResponse::new(vote.map_err(unreachable)?)),
        }
    }

    fn backoff(&self) -> Option<Backoff> {
        Some(Backoff::new(std::iter::repeat(HEARTBEAT)))
    }
}
