//! Log entries from leader to follower, on one stream, without waiting for each answer.
//!
//! A follower that has forgotten entries which it had acknowledged could undo committed writes, and openraft's leader
//! does not survive meeting one. So each request says what was acknowledged, and such a follower leaves instead of
//! answering. Nor does a follower take entries that contradict what it has applied.

use std::{collections::VecDeque, io, sync::Arc};

use futures::{
    Stream, StreamExt,
    stream::{self, BoxStream},
};
use openraft::raft::{AppendEntriesRequest, StreamAppendError, StreamAppendResult};
use pombal_proto::archive::{self as pb, replicate_response};
use prost::Message;
use tokio::{
    sync::{mpsc, oneshot},
    time::{Instant, sleep_until},
};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Status, Streaming};

use super::{
    call::{required, unavailable, within},
    dialler::Traffic,
    link::Link,
    route::{Router, forked},
};
use crate::{
    id::Id,
    limits::{BULK_CALL_TIMEOUT, PIPELINE_MESSAGES_MAX},
    raft::{Types, Vote, entry_from_pb, entry_to_pb, log_id_from_pb, log_id_to_pb, vote_from_pb, vote_to_pb},
    raft_node::RaftNode,
};

type Request = AppendEntriesRequest<Types>;
type Answer = Result<StreamAppendResult<Types>, Status>;

/// openraft's requests are polled only from here, never by the connection, so they are let go of with the pipeline.
struct Pipeline<'a, S> {
    link: &'a Link,
    vote: Vote,
    requests: S,
    /// Bounded by `unanswered`. `None` once the requests have ended.
    wire: Option<mpsc::UnboundedSender<pb::ReplicateRequest>>,
    /// The size of each, and when it was sent.
    unanswered: VecDeque<(usize, Instant)>,
}

pub async fn send<S>(link: &Link, mut requests: S) -> Result<BoxStream<'_, Answer>, Status>
where
    S: Stream<Item = Request> + Send + Unpin + 'static,
{
    // A heartbeat is a stream of one.
    let traffic = if requests.size_hint().1 == Some(1) { Traffic::Control } else { Traffic::Bulk };
    let Some(first) = requests.next().await else { return Ok(stream::empty().boxed()) };
    let (wire, outgoing) = mpsc::unbounded_channel();
    let mut pipeline = Pipeline { link, vote: first.vote, requests, wire: Some(wire), unanswered: VecDeque::new() };
    pipeline.push(first, link.route());
    let mut client = link.client(traffic)?;
    let responses =
        link.note(within(BULK_CALL_TIMEOUT, client.replicate(UnboundedReceiverStream::new(outgoing))).await)?;
    let answers = stream::try_unfold((pipeline, responses), |(mut pipeline, mut responses)| async {
        Ok(pipeline.next_answer(&mut responses).await?.map(|answer| (answer, (pipeline, responses))))
    });
    Ok(answers.boxed())
}

impl<S: Stream<Item = Request> + Unpin> Pipeline<'_, S> {
    /// Only the first request of a stream needs a route.
    fn push(&mut self, request: Request, route: Option<pb::Route>) {
        let acknowledged = self.link.remote.acknowledged.lock().filter(|(vote, _)| *vote == self.vote);
        let request = pb::ReplicateRequest {
            route,
            vote: Some(vote_to_pb(request.vote)),
            previous: request.prev_log_id.map(log_id_to_pb),
            entries: request.entries.into_iter().map(entry_to_pb).collect(),
            committed: request.leader_commit.map(log_id_to_pb),
            acknowledged: acknowledged.map(|(_, id)| log_id_to_pb(id)),
        };
        self.unanswered.push_back((request.encoded_len(), Instant::now()));
        // If the connection is gone, the responses say why.
        if let Some(wire) = &self.wire {
            let _ = wire.send(request);
        }
    }

    async fn next_answer(
        &mut self,
        responses: &mut Streaming<pb::ReplicateResponse>,
    ) -> Result<Option<StreamAppendResult<Types>>, Status> {
        while self.wire.is_some() || !self.unanswered.is_empty() {
            let bytes: usize = self.unanswered.iter().map(|(bytes, _)| bytes).sum();
            let has_room = bytes < self.link.dialler.window_bytes() && self.unanswered.len() < PIPELINE_MESSAGES_MAX;
            let oldest = self.unanswered.front().map(|&(_, sent_at)| sent_at);
            tokio::select! {
                biased;
                response = responses.message() => {
                    self.unanswered.pop_front();
                    return self.read(response?.ok_or_else(|| unavailable("the follower hung up"))?).map(Some);
                }
                request = self.requests.next(), if has_room && self.wire.is_some() => match request {
                    Some(request) => self.push(request, None),
                    None => self.wire = None,
                },
                () = sleep_until(oldest.unwrap_or_else(Instant::now) + BULK_CALL_TIMEOUT), if oldest.is_some() => {
                    return Err(Status::deadline_exceeded("the follower does not answer"));
                }
            }
        }
        Ok(None)
    }

    fn read(&self, response: pb::ReplicateResponse) -> Answer {
        Ok(match required(response.result)? {
            replicate_response::Result::Success(success) => {
                let matched = success.matched.map(log_id_from_pb);
                if let Some(matched) = matched {
                    self.link.note_progress(matched);
                    let mut acknowledged = self.link.remote.acknowledged.lock();
                    let newest = acknowledged.get_or_insert((self.vote, matched));
                    if *newest < (self.vote, matched) {
                        *newest = (self.vote, matched);
                    }
                }
                Ok(matched)
            }
            replicate_response::Result::Conflict(at) => Err(StreamAppendError::Conflict(log_id_from_pb(at))),
            replicate_response::Result::HigherVote(vote) => Err(StreamAppendError::HigherVote(vote_from_pb(vote))),
        })
    }
}

fn decode(router: &Router, request: pb::ReplicateRequest) -> Result<Request, Status> {
    if router.store.with_catalog(|catalog| router.forked_leader.has_sent(&request, catalog.lineage())) {
        return Err(forked());
    }
    Ok(AppendEntriesRequest {
        vote: vote_from_pb(required(request.vote)?),
        prev_log_id: request.previous.map(log_id_from_pb),
        entries: request.entries.into_iter().map(entry_from_pb).collect::<io::Result<_>>()?,
        leader_commit: request.committed.map(log_id_from_pb),
    })
}

/// The follower's side. The route of `first` has been checked.
pub fn receive(
    node: &RaftNode,
    router: Arc<Router>,
    first: pb::ReplicateRequest,
    rest: Streaming<pb::ReplicateRequest>,
) -> BoxStream<'static, Result<pb::ReplicateResponse, Status>> {
    // Entries can be forgotten only across a restart, which ends the stream, so the first request's word is enough.
    let acknowledged = first.acknowledged.map(|id| id.index);
    let (refusal, mut refused) = oneshot::channel();
    let checking = router.clone();
    let requests = stream::iter([Ok(first)]).chain(rest).scan(Some(refusal), move |refusal, request| {
        let request = request
            .and_then(|it| decode(&checking, it))
            .map_err(|status| refusal.take().map(|refusal| refusal.send(status)));
        std::future::ready(request.ok())
    });
    let answers = node.raft.stream_append(requests).boxed().map(move |answer| {
        let result = match answer.map_err(unavailable)? {
            Ok(matched) => {
                router.participation.note_leader_heard();
                replicate_response::Result::Success(replicate_response::Success { matched: matched.map(log_id_to_pb) })
            }
            Err(StreamAppendError::Conflict(at)) if Some(at.index) <= acknowledged => {
                let reason = "this member lacks entries that it had acknowledged, as an old copy of its folder would";
                router.participation.leave(Id(router.folder.identity().cluster_id), reason);
                return Err(unavailable(reason));
            }
            Err(StreamAppendError::Conflict(at)) => replicate_response::Result::Conflict(log_id_to_pb(at)),
            Err(StreamAppendError::HigherVote(vote)) => replicate_response::Result::HigherVote(vote_to_pb(vote)),
        };
        Ok(pb::ReplicateResponse { result: Some(result) })
    });
    answers.chain(stream::poll_fn(move |_| refused.try_recv().ok().map(Err).into())).boxed()
}
