//! Answers other members.

use std::{sync::Arc, time::Duration};

use futures::{StreamExt, stream::BoxStream};
use openraft::raft::{TransferLeaderRequest, VoteRequest};
use pombal_proto::archive::{self as pb, command::Kind, snapshot_part::Part};
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;
use tonic::{
    Request, Response, Status, Streaming,
    transport::{Server, ServerTlsConfig, server::TcpIncoming},
};
use tracing::{Instrument, debug_span};

use super::{
    grpc::{
        operator_server::OperatorServer,
        peer_server::{Peer, PeerServer},
    },
    operator, replication, required, snapshot, trace, unavailable,
};
use crate::{
    Fault, Id,
    error::blocking,
    limits::PEER_MESSAGE_BYTES_MAX,
    member::Member,
    membership,
    raft::{check_format, log_id_from_pb, log_id_to_pb, vote_from_pb, vote_to_pb},
};

/// Serves until `stop`, and until the calls under way have been answered.
pub async fn serve(
    member: Arc<Member>,
    listener: TcpListener,
    tls: ServerTlsConfig,
    stop: CancellationToken,
) -> Result<(), Fault> {
    // HTTP/2's usual window would hold a distant member to a few megabytes a second.
    let window = member.peers.dialler.window_bytes() as u32;
    let service = Service { member: member.clone(), stop: stop.clone() };
    Server::builder()
        .tls_config(tls.timeout(Duration::from_secs(10)))
        .map_err(|error| Fault::Tls(error.to_string()))?
        .http2_keepalive_interval(Some(Duration::from_secs(10)))
        .initial_stream_window_size(window)
        .initial_connection_window_size(window)
        .max_frame_size(FRAME_BYTES)
        .add_service(PeerServer::new(service).max_decoding_message_size(PEER_MESSAGE_BYTES_MAX))
        .add_service(OperatorServer::new(operator::Service(member)))
        .serve_with_incoming_shutdown(TcpIncoming::from(listener).with_nodelay(Some(true)), stop.cancelled())
        .await
        .map_err(|error| Fault::Stopped(error.to_string()))
}

const FRAME_BYTES: u32 = 256 << 10;

struct Service {
    member: Arc<Member>,
    stop: CancellationToken,
}

pub(super) type Answer<T> = Result<Response<T>, Status>;

pub(super) fn check_route(member: &Member, route: Option<pb::Route>) -> Result<(), Status> {
    let (route, ours) = (required(route)?, member.folder.identity());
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

/// A member of too old a release could never apply the log.
async fn check_format_of(member: &Member, joiner: &pb::Member) -> Result<(), Status> {
    let (theirs, active) = (member.peers.dialler.hello(&joiner.address).await?.format_max, member.active_format());
    if theirs < active {
        let refusal = format!("{} knows format {theirs} and the cluster uses {active}; upgrade it", joiner.address);
        tracing::warn!("cannot admit a member: {refusal}");
        return Err(Status::failed_precondition(refusal));
    }
    Ok(())
}

#[tonic::async_trait]
impl Peer for Service {
    type ReplicateStream = BoxStream<'static, Result<pb::ReplicateResponse, Status>>;

    async fn hello(&self, _: Request<pb::HelloRequest>) -> Answer<pb::HelloResponse> {
        Ok(Response::new(self.member.hello()))
    }

    async fn replicate(&self, request: Request<Streaming<pb::ReplicateRequest>>) -> Answer<Self::ReplicateStream> {
        let mut requests = request.into_inner();
        let first = required(requests.message().await?)?;
        check_route(&self.member, first.route)?;
        let answers = replication::receive(self.member.clone(), first, requests);
        Ok(Response::new(answers.take_until(self.stop.clone().cancelled_owned()).boxed()))
    }

    async fn transfer_leader(&self, request: Request<pb::TransferLeaderRequest>) -> Answer<pb::Blank> {
        let pb::TransferLeaderRequest { route, vote, successor, last } = request.into_inner();
        check_route(&self.member, route)?;
        let request = TransferLeaderRequest::new(vote_from_pb(required(vote)?), successor, last.map(log_id_from_pb));
        let raft = self.member.raft.clone();
        // Spawned, since openraft's caller waits only one heartbeat, and the successor may have to sync first.
        let handling = tokio::spawn(async move { raft.handle_transfer_leader(request).await });
        handling.await.map_err(unavailable)?.map_err(unavailable)?.map_err(unavailable)?;
        Ok(Response::new(pb::Blank {}))
    }

    async fn request_vote(&self, request: Request<pb::VoteRequest>) -> Answer<pb::VoteResponse> {
        let pb::VoteRequest { route, vote, last, pre_vote, leadership_transfer } = request.into_inner();
        check_route(&self.member, route)?;
        let request = VoteRequest {
            vote: vote_from_pb(required(vote)?),
            last_log_id: last.map(log_id_from_pb),
            leadership_transfer,
        };
        let response =
            if pre_vote { self.member.raft.pre_vote(request).await } else { self.member.raft.vote(request).await };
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
        check_route(&self.member, start.route)?;
        let vote = vote_from_pb(required(start.vote)?);
        let checkpoint = self.member.rows.new_checkpoint();
        tracing::info!("receiving a snapshot");
        snapshot::receive(&mut parts, &checkpoint).await.inspect_err(|status| {
            tracing::warn!("a snapshot broke off, and will be sent again: {}", super::cause(status));
        })?;
        let snapshot = blocking(|| checkpoint.into_snapshot()).await?;
        let response = self.member.raft.install_full_snapshot(vote, snapshot).await.map_err(unavailable)?;
        Ok(Response::new(pb::SnapshotResponse { vote: Some(vote_to_pb(response.vote)) }))
    }

    async fn join(&self, request: Request<pb::JoinRequest>) -> Answer<pb::JoinResponse> {
        let request = request.into_inner();
        check_route(&self.member, request.route)?;
        let joiner = required(request.member)?;
        check_format_of(&self.member, &joiner).await?;
        membership::admit(&self.member, joiner, request.voter).await?;
        Ok(Response::new(pb::JoinResponse {}))
    }

    async fn propose(&self, request: Request<pb::ProposeRequest>) -> Answer<pb::Outcome> {
        let span = trace::continuing(&request, debug_span!(target: "trace", "commit"));
        let request = request.into_inner();
        check_route(&self.member, request.route)?;
        let command = required(required(request.command)?.kind)?;
        if !self.member.allows(&command) && self.member.active_format() > 0 {
            return Err(Status::failed_precondition(
                "that needs a newer format than the cluster uses; upgrade every member first, and see `pombal status`",
            ));
        }
        let is_import = matches!(&command, Kind::Append(append) if append.rows.iter().any(|row| row.is_imported));
        if is_import && self.member.disk_pressure() > 0 {
            return Err(Status::failed_precondition(
                "a member's free space is below disk.reserve; make room, and run this again",
            ));
        }
        Ok(Response::new(self.member.propose_as_leader(command).instrument(span).await.map_err(unavailable)?))
    }

    async fn read_index(&self, request: Request<pb::ReadIndexRequest>) -> Answer<pb::ReadIndexResponse> {
        let span = trace::continuing(&request, debug_span!(target: "trace", "confirm_leadership"));
        check_route(&self.member, request.into_inner().route)?;
        Ok(Response::new(pb::ReadIndexResponse {
            index: self.member.read_index_as_leader().instrument(span).await.map_err(unavailable)?,
        }))
    }
}
