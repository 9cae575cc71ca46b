//! Answers other members.

use std::{fmt::Display, io, sync::Arc, time::Duration};

use openraft::raft::{AppendEntriesRequest, AppendEntriesResponse, VoteRequest};
use pombal_proto::archive::{self as pb, FORMAT, replicate_response, snapshot_part::Part};
use tokio::net::TcpListener;
use tonic::{
    Request, Response, Status, Streaming,
    transport::{Server, ServerTlsConfig, server::TcpIncoming},
};

use super::{
    grpc::peer_server::{Peer, PeerServer},
    required, snapshot,
};
use crate::{
    Fault, Id,
    error::blocking,
    formation,
    limits::PEER_MESSAGE_BYTES_MAX,
    member::Member,
    raft::{check_format, entry_from_pb, log_id_from_pb, log_id_to_pb, vote_from_pb, vote_to_pb},
};

/// Serves until `stop` resolves and the calls under way have been answered.
pub async fn serve(
    member: Arc<Member>,
    listener: TcpListener,
    tls: ServerTlsConfig,
    stop: impl Future<Output = ()>,
) -> Result<(), Fault> {
    Server::builder()
        .tls_config(tls.timeout(Duration::from_secs(10)))
        .map_err(|error| Fault::Tls(error.to_string()))?
        .http2_keepalive_interval(Some(Duration::from_secs(10)))
        .serve_with_incoming_shutdown(
            PeerServer::new(Service(member)).max_decoding_message_size(PEER_MESSAGE_BYTES_MAX),
            TcpIncoming::from(listener).with_nodelay(Some(true)),
            stop,
        )
        .await
        .map_err(|error| Fault::Stopped(error.to_string()))
}

struct Service(Arc<Member>);

type Answer<T> = Result<Response<T>, Status>;

impl Service {
    fn check(&self, route: Option<pb::Route>) -> Result<(), Status> {
        let (route, ours) = (required(route)?, self.0.folder.identity());
        check_format("the call", route.format)?;
        if ours.cluster_id == 0 || (route.cluster_id, route.member_id) != (ours.cluster_id, ours.member_id) {
            return Err(Status::failed_precondition(format!(
                "the call is for member {} of cluster {}, and this is member {} of cluster {}",
                Id(route.member_id),
                Id(route.cluster_id),
                Id(ours.member_id),
                Id(ours.cluster_id),
            )));
        }
        Ok(())
    }
}

fn unavailable(error: impl Display) -> Status {
    Status::unavailable(error.to_string())
}

#[tonic::async_trait]
impl Peer for Service {
    async fn hello(&self, _: Request<pb::HelloRequest>) -> Answer<pb::HelloResponse> {
        Ok(Response::new(pb::HelloResponse {
            identity: Some(self.0.folder.identity()),
            format_max: FORMAT,
            peers: self.0.listed_peers.clone(),
            applied: self.0.rows.applied().borrow().index,
        }))
    }

    async fn replicate(&self, request: Request<pb::ReplicateRequest>) -> Answer<pb::ReplicateResponse> {
        let request = request.into_inner();
        self.check(request.route)?;
        let request = AppendEntriesRequest {
            vote: vote_from_pb(required(request.vote)?),
            prev_log_id: request.previous.map(log_id_from_pb),
            entries: request.entries.into_iter().map(entry_from_pb).collect::<io::Result<_>>()?,
            leader_commit: request.committed.map(log_id_from_pb),
        };
        let result = match self.0.raft.append_entries(request).await.map_err(unavailable)? {
            AppendEntriesResponse::Success => replicate_response::Result::Success(pb::Blank {}),
            AppendEntriesResponse::PartialSuccess(matched) => {
                replicate_response::Result::Partial(replicate_response::Partial { matched: matched.map(log_id_to_pb) })
            }
            AppendEntriesResponse::Conflict => replicate_response::Result::Conflict(pb::Blank {}),
            AppendEntriesResponse::HigherVote(vote) => replicate_response::Result::HigherVote(vote_to_pb(vote)),
        };
        Ok(Response::new(pb::ReplicateResponse { result: Some(result) }))
    }

    async fn request_vote(&self, request: Request<pb::VoteRequest>) -> Answer<pb::VoteResponse> {
        let pb::VoteRequest { route, vote, last, pre_vote, leadership_transfer } = request.into_inner();
        self.check(route)?;
        let request = VoteRequest {
            vote: vote_from_pb(required(vote)?),
            last_log_id: last.map(log_id_from_pb),
            leadership_transfer,
        };
        let response = if pre_vote { self.0.raft.pre_vote(request).await } else { self.0.raft.vote(request).await };
        let response = response.map_err(unavailable)?;
        Ok(Response::new(pb::VoteResponse {
            vote: Some(vote_to_pb(response.vote)),
            last: response.last_log_id.map(log_id_to_pb),
            granted: response.vote_granted,
        }))
    }

    async fn install_snapshot(&self, request: Request<Streaming<pb::SnapshotPart>>) -> Answer<pb::SnapshotResponse> {
        let mut parts = request.into_inner();
        let Part::Start(start) = snapshot::next_part(&mut parts).await? else {
            return Err(Status::invalid_argument("a snapshot begins with its start"));
        };
        self.check(start.route)?;
        let vote = vote_from_pb(required(start.vote)?);
        let checkpoint = self.0.rows.new_checkpoint();
        snapshot::receive(&mut parts, &checkpoint).await?;
        let snapshot = blocking(|| checkpoint.into_snapshot()).await?;
        let response = self.0.raft.install_full_snapshot(vote, snapshot).await.map_err(unavailable)?;
        Ok(Response::new(pb::SnapshotResponse { vote: Some(vote_to_pb(response.vote)) }))
    }

    async fn join(&self, request: Request<pb::JoinRequest>) -> Answer<pb::JoinResponse> {
        let request = request.into_inner();
        self.check(request.route)?;
        // Spawned, so that a caller that hangs up cannot leave the membership half changed.
        let admission = tokio::spawn(formation::admit(self.0.clone(), required(request.member)?, request.voter));
        admission.await.map_err(unavailable)?.map_err(unavailable)?;
        Ok(Response::new(pb::JoinResponse {}))
    }

    async fn propose(&self, request: Request<pb::ProposeRequest>) -> Answer<pb::Outcome> {
        let request = request.into_inner();
        self.check(request.route)?;
        let command = required(required(request.command)?.kind)?;
        Ok(Response::new(self.0.propose_as_leader(command).await.map_err(unavailable)?))
    }

    async fn read_index(&self, request: Request<pb::ReadIndexRequest>) -> Answer<pb::ReadIndexResponse> {
        self.check(request.into_inner().route)?;
        Ok(Response::new(pb::ReadIndexResponse { index: self.0.read_index_as_leader().await.map_err(unavailable)? }))
    }
}
