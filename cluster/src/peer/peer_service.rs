//! Answers other members.

use std::sync::Arc;

use futures::{StreamExt, stream::BoxStream};
use openraft::raft::{TransferLeaderRequest, VoteRequest};
use pombal_proto::archive::{self as pb, command::Kind, snapshot_part::Part};
use pombal_store::{Store, files::blocking};
use tokio_util::sync::CancellationToken;
use tonic::{Request, Response, Status, Streaming};
use tracing::{Instrument, debug_span};

use super::{
    call::{Answer, cause, required, unavailable},
    dialler::Dialler,
    grpc::peer_server::Peer,
    replication,
    route::Router,
    snapshot, trace,
};
use crate::{
    hello::HelloSource,
    leader::LeaderClient,
    membership::MembershipChanger,
    presence::Presence,
    raft::{log_id_from_pb, log_id_to_pb, vote_from_pb, vote_to_pb},
    raft_node::RaftNode,
    state_machine,
};

pub struct PeerService {
    pub node: RaftNode,
    pub router: Arc<Router>,
    pub store: Arc<Store>,
    pub dialler: Arc<Dialler>,
    pub leader: Arc<LeaderClient>,
    pub membership: Arc<MembershipChanger>,
    pub presence: Arc<Presence>,
    pub hello: Arc<HelloSource>,
    pub stop: CancellationToken,
}

impl PeerService {
    /// A member of too old a release could never apply the log.
    async fn check_format_of(&self, joiner: &pb::Member) -> Result<(), Status> {
        let theirs = self.dialler.hello(&joiner.address).await?.format_max;
        let active = self.leader.active_format();
        if theirs < active {
            let refusal = format!("{} knows format {theirs} and the cluster uses {active}; upgrade it", joiner.address);
            tracing::warn!("cannot admit a member: {refusal}");
            return Err(Status::failed_precondition(refusal));
        }
        Ok(())
    }
}

#[tonic::async_trait]
impl Peer for PeerService {
    type ReplicateStream = BoxStream<'static, Result<pb::ReplicateResponse, Status>>;

    async fn hello(&self, request: Request<pb::HelloRequest>) -> Answer<pb::HelloResponse> {
        if let Some(pb::Member { id, address }) = request.into_inner().caller {
            self.node.addresses.set_announced(id, address);
        }
        Ok(Response::new(self.hello.hello()))
    }

    async fn replicate(&self, request: Request<Streaming<pb::ReplicateRequest>>) -> Answer<Self::ReplicateStream> {
        let mut requests = request.into_inner();
        let first = required(requests.message().await?)?;
        self.router.check(first.route.as_ref())?;
        let answers = replication::receive(&self.node, self.router.clone(), first, requests);
        Ok(Response::new(answers.take_until(self.stop.clone().cancelled_owned()).boxed()))
    }

    async fn transfer_leader(&self, request: Request<pb::TransferLeaderRequest>) -> Answer<pb::Blank> {
        let pb::TransferLeaderRequest { route, vote, successor, last } = request.into_inner();
        self.router.check(route.as_ref())?;
        let request = TransferLeaderRequest::new(vote_from_pb(required(vote)?), successor, last.map(log_id_from_pb));
        let raft = self.node.raft.clone();
        // Spawned, since openraft's caller waits only one heartbeat, and the successor may have to sync first.
        let handling = tokio::spawn(async move { raft.handle_transfer_leader(request).await });
        handling.await.map_err(unavailable)?.map_err(unavailable)?.map_err(unavailable)?;
        Ok(Response::new(pb::Blank {}))
    }

    async fn request_vote(&self, request: Request<pb::VoteRequest>) -> Answer<pb::VoteResponse> {
        let pb::VoteRequest { route, vote, last, pre_vote, leadership_transfer } = request.into_inner();
        self.router.check(route.as_ref())?;
        let request = VoteRequest {
            vote: vote_from_pb(required(vote)?),
            last_log_id: last.map(log_id_from_pb),
            leadership_transfer,
        };
        let response =
            if pre_vote { self.node.raft.pre_vote(request).await } else { self.node.raft.vote(request).await };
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
        self.router.check(start.route.as_ref())?;
        let vote = vote_from_pb(required(start.vote)?);
        let checkpoint = self.store.empty_checkpoint();
        tracing::info!("receiving a snapshot");
        snapshot::receive(&mut parts, &checkpoint).await.inspect_err(|status| {
            tracing::warn!("a snapshot broke off, and will be sent again: {}", cause(status));
        })?;
        let snapshot = blocking(|| state_machine::received(checkpoint)).await?;
        let response = self.node.raft.install_full_snapshot(vote, snapshot).await.map_err(unavailable)?;
        Ok(Response::new(pb::SnapshotResponse { vote: Some(vote_to_pb(response.vote)) }))
    }

    async fn join(&self, request: Request<pb::JoinRequest>) -> Answer<pb::JoinResponse> {
        let request = request.into_inner();
        self.router.check(request.route.as_ref())?;
        let joiner = required(request.member)?;
        self.check_format_of(&joiner).await?;
        self.membership.admit(joiner, request.voter).await?;
        Ok(Response::new(pb::JoinResponse {}))
    }

    async fn propose(&self, request: Request<pb::ProposeRequest>) -> Answer<pb::Outcome> {
        let span = trace::continuing(&request, debug_span!(target: "trace", "commit"));
        let request = request.into_inner();
        self.router.check(request.route.as_ref())?;
        let command = required(required(request.command)?.kind)?;
        if !self.leader.allows(&command) && self.leader.active_format() > 0 {
            return Err(Status::failed_precondition(
                "that needs a newer format than the cluster uses; upgrade every member first, and see `pombal status`",
            ));
        }
        let is_import = matches!(&command, Kind::Append(append) if append.rows.iter().any(|row| row.is_imported));
        if is_import && self.presence.disk_pressure() > 0 {
            return Err(Status::failed_precondition(
                "a member's free space is below disk.reserve; make room, and run this again",
            ));
        }
        Ok(Response::new(self.leader.propose_as_leader(command).instrument(span).await.map_err(unavailable)?))
    }

    async fn read_index(&self, request: Request<pb::ReadIndexRequest>) -> Answer<pb::ReadIndexResponse> {
        let span = trace::continuing(&request, debug_span!(target: "trace", "confirm_leadership"));
        let lineage = self.router.check_recipient(request.get_ref().route.as_ref())?;
        if let Some((witness, theirs)) = request.get_ref().witness.zip(lineage)
            && self.router.check_lineage(lineage).is_ok()
            && let Some(index) = self.leader.read_index_with(witness, theirs.applied).instrument(span.clone()).await
        {
            return Ok(Response::new(pb::ReadIndexResponse { index }));
        }
        let index = self.leader.read_index_as_leader().instrument(span).await.map_err(unavailable)?;
        // Afterwards, so that a caller that has forked learns that a majority is on this side.
        self.router.check_lineage(lineage)?;
        Ok(Response::new(pb::ReadIndexResponse { index }))
    }
}
