//! Answers the operator.

use std::{sync::Arc, time::Duration};

use futures::{
    StreamExt,
    stream::{self, BoxStream},
};
use pombal_proto::archive::{self as pb, change_member_request::Change};
use tokio::{sync::mpsc, time::timeout};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status};

use super::{
    backup,
    grpc::operator_server::Operator,
    server::{Answer, check_route},
    unavailable,
};
use crate::{
    erasure,
    error::blocking,
    member::Member,
    membership,
    rows::{Applied, Dump},
};

const CATCH_UP_PATIENCE: Duration = Duration::from_secs(30);
/// For reads that began before an erasure. They are then broken.
const READ_GRACE: Duration = Duration::from_secs(5);

pub struct Service(pub Arc<Member>);

impl Service {
    async fn catch_up(&self, index: u64) -> Result<(), Status> {
        let mut applied = self.0.rows.applied();
        let caught_up = timeout(CATCH_UP_PATIENCE, applied.wait_for(|applied: &Applied| applied.index >= index)).await;
        caught_up.map(drop).map_err(|_| unavailable("it is still catching up"))
    }

    /// Returns once this member has applied all that was committed before the call.
    async fn pass_barrier(&self) -> Result<(), Status> {
        let index = self.0.read_index().await.map_err(unavailable)?;
        self.catch_up(index).await
    }
}

#[tonic::async_trait]
impl Operator for Service {
    type DumpStream = BoxStream<'static, Result<pb::DumpPage, Status>>;
    type BackupStream = ReceiverStream<Result<pb::BackupPart, Status>>;

    async fn dump(&self, request: Request<pb::DumpRequest>) -> Answer<Self::DumpStream> {
        let request = request.into_inner();
        check_route(&self.0, request.route)?;
        self.pass_barrier().await?;
        let database = self.0.rows.database();
        let dump = blocking(move || Ok(Dump::new(database, &request))).await?;
        let pages = stream::try_unfold(Some(dump), async |dump| {
            let Some(mut dump) = dump else { return Ok(None) };
            let (page, dump) = blocking(move || Ok((dump.next_page()?, dump))).await?;
            let rest = (!page.is_last).then_some(dump);
            Ok(Some((page, rest)))
        });
        Ok(Response::new(pages.boxed()))
    }

    async fn backup(&self, request: Request<pb::BackupRequest>) -> Answer<Self::BackupStream> {
        let pb::BackupRequest { route, held } = request.into_inner();
        check_route(&self.0, route)?;
        self.pass_barrier().await?;
        let (rows, (parts, stream)) = (self.0.rows.clone(), mpsc::channel(2));
        tokio::task::spawn_blocking(move || {
            // If there is no room for it, the caller still misses the end.
            backup::send(rows, &held, &parts).unwrap_or_else(|cause| drop(parts.try_send(Err(cause.into()))));
        });
        Ok(Response::new(ReceiverStream::new(stream)))
    }

    async fn change_member(&self, request: Request<pb::ChangeMemberRequest>) -> Answer<pb::Blank> {
        let request = request.into_inner();
        check_route(&self.0, request.route)?;
        let id = request.member_id;
        match request.change() {
            Change::Remove => membership::remove(&self.0, id).await?,
            Change::Promote => membership::promote(&self.0, id).await?,
            Change::Lead => membership::hand_over(&self.0, Some(id).filter(|&id| id != 0)).await?,
            Change::Unknown => {
                return Err(Status::failed_precondition("the leader's release does not know that change"));
            }
        }
        Ok(Response::new(pb::Blank {}))
    }

    async fn drain_spool(&self, route: Request<pb::Route>) -> Answer<pb::Blank> {
        check_route(&self.0, Some(route.into_inner()))?;
        while timeout(CATCH_UP_PATIENCE, self.0.spool.emptied()).await.is_err() {
            self.0.read_index().await.map_err(unavailable)?;
        }
        Ok(Response::new(pb::Blank {}))
    }

    async fn scrub(&self, route: Request<pb::Route>) -> Answer<pb::Blank> {
        check_route(&self.0, Some(route.into_inner()))?;
        self.pass_barrier().await?;
        let member = self.0.clone();
        // Spawned, so that a caller that hangs up cannot make way for a second scrub beside this one.
        tokio::spawn(async move { erasure::scrub(&member, READ_GRACE).await }).await.map_err(unavailable)??;
        Ok(Response::new(pb::Blank {}))
    }

    async fn digest(&self, request: Request<pb::DigestRequest>) -> Answer<pb::DigestResponse> {
        let pb::DigestRequest { route, index } = request.into_inner();
        check_route(&self.0, route)?;
        self.catch_up(index).await?;
        let lease = self.0.rows.to_verify.lock().take_if(|lease| lease.index == index);
        let lease = lease.ok_or_else(|| unavailable("it no longer has its rows as they were then; try again"))?;
        Ok(Response::new(blocking(move || lease.read(|view| view.digest())).await?))
    }
}
