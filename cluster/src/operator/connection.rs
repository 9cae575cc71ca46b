//! Finding the members and their leader, and the commands that are about them.

use std::{fs, path::Path, time::Duration};

use backon::{ConstantBuilder, Retryable};
use bytes::Bytes;
use futures::future::join_all;
use pombal_proto::{
    archive::{self as pb, change_member_request::Change, command::Kind},
    memory::Memory,
};
use tokio::time::Instant;
use tonic::Code;

use crate::{
    error::OperatorError,
    folder::OPERATOR,
    id::Id,
    limits::BULK_CALL_TIMEOUT,
    peer::{
        self,
        call::{cause, within},
        dialler::{Dialler, Traffic},
    },
    status::{self, MemberStatus, Status},
    succession::cluster_of,
};

/// Long enough for an election or two.
const RETRY_TIMEOUT: Duration = Duration::from_secs(20);
const RETRY: ConstantBuilder = ConstantBuilder::new().with_delay(Duration::from_millis(250)).without_max_times();

/// One member's rows, at the index that all were asked about.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Digest {
    pub rows: u64,
    pub sha256: Bytes,
}

/// What came of asking each member.
pub type ByMember<T> = Vec<(MemberStatus, Result<T, OperatorError>)>;

pub struct Operator {
    pub(super) dialler: Dialler,
    pub(super) addresses: Vec<String>,
    /// Where the last command was committed.
    pub(super) leader: parking_lot::Mutex<Option<(String, pb::Route)>>,
}

impl From<tonic::Status> for OperatorError {
    fn from(status: tonic::Status) -> OperatorError {
        match status.code() {
            Code::FailedPrecondition => OperatorError::Refused(cause(&status)),
            _ => OperatorError::Unreachable(cause(&status)),
        }
    }
}

pub(super) fn route(status: &Status, member: Id) -> pb::Route {
    pb::Route {
        format: status.format,
        cluster_id: status.cluster_id.map_or(0, |id| id.0),
        member_id: member.0,
        lineage: None,
    }
}

impl Operator {
    /// `addresses` are members' `cluster.advertise`. Nothing is dialled yet.
    pub fn new(secret: &[u8], addresses: Vec<String>) -> Result<Operator, OperatorError> {
        let (_, tls) = peer::tls::configs(secret)?;
        Ok(Operator { dialler: Dialler::new(tls, Memory::MIN, None), addresses, leader: Default::default() })
    }

    /// For a member that has no peers, and so no address but the one it notes in its folder.
    pub fn of_single(secret: &[u8], data_dir: &Path) -> Result<Operator, OperatorError> {
        let address = fs::read_to_string(data_dir.join(OPERATOR)).map_err(|cause| {
            OperatorError::Unreachable(format!(
                "no member runs in {data_dir:?} ({cause}); start `pombal serve`, or check data_dir"
            ))
        })?;
        Operator::new(secret, vec![address])
    }

    /// As the leader sees it or, if there is none, as the first member that answers does.
    pub async fn status(&self) -> Result<Status, OperatorError> {
        let answers = join_all(self.addresses.iter().map(|address| self.dialler.hello(address))).await;
        let mut hellos = self.addresses.iter().zip(&answers).filter_map(|(at, it)| Some((at, it.as_ref().ok()?)));
        let best =
            hellos.clone().find(|(_, hello)| hello.identity.as_ref().is_some_and(|it| it.member_id == hello.leader));
        let is_informed =
            |(_, hello): &(_, &pb::HelloResponse)| hello.has_log && hello.trouble() != pb::Trouble::Merging;
        let Some((address, hello)) = best.or(hellos.clone().find(is_informed)).or(hellos.next()) else {
            let cause = answers.iter().find_map(|answer| answer.as_ref().err()).map(cause).unwrap_or_default();
            let tried = self.addresses.join(", ");
            return Err(OperatorError::Unreachable(format!(
                "no member answers at {tried} ({cause}); start `pombal serve`, or check the key"
            )));
        };
        let mut status = status::gather(&self.dialler, hello.clone()).await;
        status.members.iter_mut().filter(|it| it.address.is_empty()).for_each(|it| it.address.clone_from(address));
        let clusters =
            self.addresses.iter().zip(&answers).filter_map(|(at, it)| Some((at, cluster_of(it.as_ref().ok()?)?)));
        status.outsiders =
            clusters.filter(|(_, id)| Some(*id) != status.cluster_id).map(|(at, id)| (at.clone(), id)).collect();
        Ok(status)
    }

    /// Tries until `ask` succeeds or is refused for good, on whoever leads.
    pub(super) async fn ask_leader<T>(
        &self,
        ask: impl AsyncFn(&str, pb::Route) -> Result<T, tonic::Status>,
    ) -> Result<(Status, T), OperatorError> {
        let deadline = Instant::now() + RETRY_TIMEOUT;
        // The outer error is that no member answers at all, which is not waited out.
        let attempt = async || {
            let status = match self.status().await {
                Ok(status) => status,
                Err(error) => return Ok(Err(error)),
            };
            let leader = status.members.iter().find(|member| Some(member.id) == status.leader);
            let no_leader =
                || OperatorError::Unreachable("the cluster has no leader; start a majority of its voters".into());
            let leader = leader.ok_or_else(no_leader)?;
            let answer = ask(&leader.address, route(&status, leader.id)).await?;
            Ok(Ok((status, answer)))
        };
        let may_pass =
            |error: &OperatorError| matches!(error, OperatorError::Unreachable(_)) && Instant::now() <= deadline;
        (|| attempt()).retry(RETRY).when(may_pass).await?
    }

    /// The status, once its leader has shown that it still has a majority.
    pub async fn confirmed_status(&self) -> Result<Status, OperatorError> {
        let read_index = async |address: &str, route| {
            let request = pb::ReadIndexRequest { route: Some(route), witness: None };
            within(BULK_CALL_TIMEOUT, self.dialler.client(address, Traffic::Control)?.read_index(request)).await
        };
        Ok(self.ask_leader(read_index).await?.0)
    }

    async fn change(&self, change: Change, Id(member_id): Id) -> Result<(), OperatorError> {
        let ask = async |address: &str, route| {
            let request = pb::ChangeMemberRequest { route: Some(route), change: change.into(), member_id };
            within(BULK_CALL_TIMEOUT, self.dialler.operator(address)?.change_member(request)).await
        };
        self.ask_leader(ask).await.map(drop)
    }

    pub async fn remove(&self, member: Id) -> Result<(), OperatorError> {
        self.change(Change::Remove, member).await
    }

    pub async fn promote(&self, member: Id) -> Result<(), OperatorError> {
        self.change(Change::Promote, member).await
    }

    /// With `None`, to the voter that is furthest on.
    pub async fn transfer_leader(&self, to: Option<Id>) -> Result<(), OperatorError> {
        self.change(Change::Lead, to.unwrap_or(Id(0))).await
    }

    /// Returns once what has been erased is in no file of the members that answer. It has no time limit.
    pub async fn compact(&self) -> Result<ByMember<()>, OperatorError> {
        let status = self.confirmed_status().await?;
        // Every spool first, since draining one can put an erased row into every log again.
        let drained =
            self.ask_each(&status, async |at, route| self.dialler.operator(at)?.drain_spool(route).await).await;
        let scrubbed = self.ask_each(&status, async |at, route| self.dialler.operator(at)?.scrub(route).await).await;
        let both = drained.into_iter().zip(scrubbed);
        Ok(both.map(|((member, drained), (_, scrubbed))| (member, drained.and(scrubbed).map(drop))).collect())
    }

    /// Whether the members have a bucket, and the cluster's format lets them use it.
    async fn has_bucket(&self) -> Result<bool, OperatorError> {
        let status = self.status().await?;
        Ok(status.format > pb::FIRST_FORMAT && status.members.iter().any(|member| member.bucket.is_some()))
    }

    /// Returns once what has been erased is in none of the bucket's objects, with false if there is no bucket.
    pub async fn compact_bucket(&self) -> Result<bool, OperatorError> {
        let ask = async |address: &str, route| self.dialler.operator(address)?.scrub_bucket(route).await;
        Ok(self.has_bucket().await? && self.ask_leader(ask).await.map(|_| true)?)
    }

    /// Has the bucket listed, and compared with the objects that the rows name. `None` if there is no bucket.
    pub async fn survey_bucket(&self) -> Result<Option<pb::PayloadTotals>, OperatorError> {
        let ask = async |address: &str, route| self.dialler.operator(address)?.survey_bucket(route).await;
        Ok(if self.has_bucket().await? { Some(self.ask_leader(ask).await?.1.into_inner()) } else { None })
    }

    /// A log index, and each member's digest as of that index.
    pub async fn digests(&self) -> Result<(u64, ByMember<Digest>), OperatorError> {
        let mark =
            async |address: &str, route| self.dialler.propose(address, Some(route), Kind::Verify(pb::Blank {})).await;
        let (status, pb::Outcome { index, .. }) = self.ask_leader(mark).await?;
        let digest = async |address: &str, route| {
            let response =
                self.dialler.operator(address)?.digest(pb::DigestRequest { route: Some(route), index }).await?;
            Ok(response.map(|pb::DigestResponse { rows, sha256 }| Digest { rows, sha256 }))
        };
        Ok((index, self.ask_each(&status, digest).await))
    }

    async fn ask_each<T>(
        &self,
        status: &Status,
        ask: impl AsyncFn(&str, pb::Route) -> Result<tonic::Response<T>, tonic::Status>,
    ) -> ByMember<T> {
        let one = async |member: &MemberStatus| {
            let answer = match member.applied {
                Some(_) => ask(&member.address, route(status, member.id)).await.map_err(OperatorError::from),
                None => Err(OperatorError::Unreachable("it does not answer".into())),
            };
            (member.clone(), answer.map(tonic::Response::into_inner))
        };
        join_all(status.members.iter().map(one)).await
    }
}
