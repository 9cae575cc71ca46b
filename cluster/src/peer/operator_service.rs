//! Answers the operator.

use std::{sync::Arc, time::Duration};

use futures::{
    StreamExt,
    stream::{self, BoxStream},
};
use pombal_proto::archive::{self as pb, change_member_request::Change};
use pombal_store::{Applied, Dump, Store, files::blocking};
use tokio::{runtime::Handle, sync::mpsc, time::timeout};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status};

use super::{
    backup,
    call::{Answer, unavailable},
    grpc::operator_server::Operator,
    route::Router,
};
use crate::{
    bucket::{self, BucketContext},
    erasure::{ScrubTimeouts, Scrubber},
    error::Unavailable,
    leader::LeaderClient,
    membership::MembershipChanger,
    spool::Spool,
    worker::WorkError,
};

const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(30);
/// The operator is waiting.
const COMPACT_TIMEOUTS: ScrubTimeouts =
    ScrubTimeouts { reads: Duration::from_secs(5), copies: Duration::from_secs(30) };

pub struct OperatorService {
    pub router: Arc<Router>,
    pub store: Arc<Store>,
    pub leader: Arc<LeaderClient>,
    pub membership: Arc<MembershipChanger>,
    pub spool: Arc<Spool>,
    pub scrubber: Arc<Scrubber>,
    pub bucket_context: Option<Arc<BucketContext>>,
}

/// Only the loss of the leadership is worth another try.
fn bucket_failed(error: WorkError) -> Status {
    if error.is::<Unavailable>() { unavailable(error) } else { Status::failed_precondition(error.to_string()) }
}

impl OperatorService {
    fn bucket_context(&self) -> Result<&BucketContext, Status> {
        let cure = "the leader has no bucket; give every member the same [bucket] settings";
        self.bucket_context.as_deref().ok_or_else(|| Status::failed_precondition(cure))
    }

    async fn scrub_disk(&self) -> Result<(), Status> {
        let scrubber = self.scrubber.clone();
        // Spawned, so that a caller that hangs up cannot make way for a second scrub beside this one.
        Ok(tokio::spawn(async move { scrubber.scrub(COMPACT_TIMEOUTS).await }).await.map_err(unavailable)??)
    }

    async fn catch_up(&self, index: u64) -> Result<(), Status> {
        let mut applied = self.store.applied();
        let caught_up = timeout(CATCH_UP_TIMEOUT, applied.wait_for(|applied: &Applied| applied.index >= index)).await;
        caught_up.map(drop).map_err(|_| unavailable("it is still catching up"))
    }

    /// Returns once this member has applied all that was committed before the call.
    async fn pass_barrier(&self) -> Result<(), Status> {
        let index = self.leader.read_index().await.map_err(unavailable)?;
        self.catch_up(index).await
    }
}

#[tonic::async_trait]
impl Operator for OperatorService {
    type DumpStream = BoxStream<'static, Result<pb::DumpPage, Status>>;
    type BackupStream = ReceiverStream<Result<pb::BackupPart, Status>>;

    async fn dump(&self, request: Request<pb::DumpRequest>) -> Answer<Self::DumpStream> {
        let request = request.into_inner();
        self.router.check(request.route.as_ref())?;
        self.pass_barrier().await?;
        let database = self.store.database();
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
        let pb::BackupRequest { route, held, held_payloads } = request.into_inner();
        self.router.check(route.as_ref())?;
        self.pass_barrier().await?;
        let store = self.store.clone();
        let (parts, stream) = mpsc::channel(2);
        tokio::task::spawn_blocking(move || {
            if let Err(cause) = backup::send(&store, &held, &held_payloads.into_iter().collect(), &parts) {
                // If it cannot be told why, the caller still misses the end.
                let _ = Handle::current().block_on(timeout(CATCH_UP_TIMEOUT, parts.send(Err(cause.into()))));
            }
        });
        Ok(Response::new(ReceiverStream::new(stream)))
    }

    async fn compare(&self, request: Request<pb::CompareRequest>) -> Answer<pb::CompareResponse> {
        let pb::CompareRequest { route, rows } = request.into_inner();
        self.router.check(route.as_ref())?;
        let is_wanted = self.store.with_database(move |it| it.wants(&rows)).await?;
        Ok(Response::new(pb::CompareResponse { is_wanted }))
    }

    async fn change_member(&self, request: Request<pb::ChangeMemberRequest>) -> Answer<pb::Blank> {
        let request = request.into_inner();
        self.router.check(request.route.as_ref())?;
        let id = request.member_id;
        match request.change() {
            Change::Remove => self.membership.remove(id).await?,
            Change::Promote => self.membership.promote(id).await?,
            Change::Lead => self.membership.hand_over(Some(id).filter(|&id| id != 0)).await?,
            Change::Unknown => {
                return Err(Status::failed_precondition("the leader's release does not know that change"));
            }
        }
        Ok(Response::new(pb::Blank {}))
    }

    async fn drain_spool(&self, route: Request<pb::Route>) -> Answer<pb::Blank> {
        self.router.check(Some(route.get_ref()))?;
        while timeout(CATCH_UP_TIMEOUT, self.spool.emptied()).await.is_err() {
            self.leader.read_index().await.map_err(unavailable)?;
        }
        Ok(Response::new(pb::Blank {}))
    }

    async fn scrub(&self, route: Request<pb::Route>) -> Answer<pb::Blank> {
        self.router.check(Some(route.get_ref()))?;
        self.pass_barrier().await?;
        self.scrub_disk().await?;
        Ok(Response::new(pb::Blank {}))
    }

    async fn scrub_bucket(&self, route: Request<pb::Route>) -> Answer<pb::Blank> {
        self.router.check(Some(route.get_ref()))?;
        let bucket_context = self.bucket_context()?;
        self.pass_barrier().await?;
        let erased_at = self.store.applied().borrow().erased_at;
        self.scrub_disk().await?;
        bucket::scrub(bucket_context, erased_at).await.map_err(bucket_failed)?;
        Ok(Response::new(pb::Blank {}))
    }

    async fn survey_bucket(&self, route: Request<pb::Route>) -> Answer<pb::PayloadTotals> {
        self.router.check(Some(route.get_ref()))?;
        Ok(Response::new(bucket::survey_now(self.bucket_context()?).await.map_err(bucket_failed)?))
    }

    async fn digest(&self, request: Request<pb::DigestRequest>) -> Answer<pb::DigestResponse> {
        let pb::DigestRequest { route, index } = request.into_inner();
        self.router.check(route.as_ref())?;
        self.catch_up(index).await?;
        let lease = self.store.take_view_to_verify(index);
        let lease = lease.ok_or_else(|| unavailable("it no longer has its rows as they were then; try again"))?;
        Ok(Response::new(blocking(move || lease.digest()).await?))
    }
}
