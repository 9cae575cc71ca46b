//! Reads a list of payloads from the bucket, in order.
//!
//! Payloads that lie side by side in an object are a *run*, and cost one request. A few runs are asked for ahead, so that
//! their latency passes while an earlier one is read. No payload is held before it is wanted: a slow reader leaves them
//! in the socket, and one that pauses gives its requests up.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use bytes::Bytes;
use futures::TryStreamExt;
use tokio::{
    sync::{OwnedSemaphorePermit, mpsc, oneshot},
    time::timeout,
};
use tokio_util::task::AbortOnDropHandle;

use super::{
    client::{Body, Bucket},
    error::BucketError,
    objects::object_name,
    seal::OVERHEAD_BYTES,
};
use crate::location::Remote;

const RUNS_OPEN_MAX: usize = 4;
const PAUSE_MAX: Duration = Duration::from_secs(5);
/// For each payload. A long answer outlives the client's own retries, so one that breaks is asked for again from here.
const ATTEMPTS_MAX: usize = 3;

type Answer = Result<Bytes, BucketError>;

pub struct ColdReader {
    bucket: Option<Arc<Bucket>>,
    unread: VecDeque<Remote>,
    /// They cover the first of the unread payloads.
    runs: VecDeque<Run>,
}

struct Run {
    unread: usize,
    wanted: mpsc::Sender<oneshot::Sender<Answer>>,
    _task: AbortOnDropHandle<()>,
}

fn end_of(remote: &Remote) -> u64 {
    remote.offset + u64::from(remote.bytes) + OVERHEAD_BYTES as u64
}

impl ColdReader {
    /// It asks for nothing yet.
    pub fn new(bucket: Option<Arc<Bucket>>, payloads: Vec<Remote>) -> ColdReader {
        ColdReader { bucket, unread: payloads.into(), runs: VecDeque::new() }
    }

    /// `None` after the last.
    pub async fn next(&mut self) -> Result<Option<Bytes>, BucketError> {
        if self.unread.is_empty() {
            return Ok(None);
        }
        let bucket = self.bucket.clone().ok_or(BucketError::NotSet)?;
        let mut attempts = 0;
        while let Some(run) = self.open_runs(&bucket) {
            let (want, answer) = oneshot::channel();
            let _ = run.wanted.send(want).await;
            match answer.await {
                Ok(Ok(payload)) => {
                    run.unread -= 1;
                    self.runs.pop_front_if(|run| run.unread == 0);
                    self.unread.pop_front();
                    return Ok(Some(payload));
                }
                Ok(Err(BucketError::Unreachable { .. })) if attempts + 1 < ATTEMPTS_MAX => attempts += 1,
                Ok(Err(error)) => return Err(error),
                // The run has waited too long for its reader.
                Err(_) => {}
            }
            self.runs.clear();
        }
        Ok(None)
    }

    /// Returns the first.
    fn open_runs(&mut self, bucket: &Arc<Bucket>) -> Option<&mut Run> {
        let mut covered: usize = self.runs.iter().map(|run| run.unread).sum();
        while self.runs.len() < RUNS_OPEN_MAX && covered < self.unread.len() {
            let permit = bucket.open_answers.clone().try_acquire_owned().ok();
            if permit.is_none() && covered > 0 {
                break;
            }
            let mut payloads = vec![self.unread[covered].clone()];
            // Without a permit nothing may stay open, so it asks only for the payload that is wanted now.
            for next in self.unread.range(covered + 1..).take_while(|_| permit.is_some()) {
                if payloads.last().is_none_or(|last| (last.object, end_of(last)) != (next.object, next.offset)) {
                    break;
                }
                payloads.push(next.clone());
            }
            covered += payloads.len();
            let (wanted, wants) = mpsc::channel(1);
            let unread = payloads.len();
            let task = AbortOnDropHandle::new(tokio::spawn(serve_run(bucket.clone(), payloads, wants, permit)));
            self.runs.push_back(Run { unread, wanted, _task: task });
        }
        self.runs.front_mut()
    }
}

async fn serve_run(
    bucket: Arc<Bucket>,
    payloads: Vec<Remote>,
    mut wants: mpsc::Receiver<oneshot::Sender<Answer>>,
    _permit: Option<OwnedSemaphorePermit>,
) {
    let (Some(first), Some(last)) = (payloads.first(), payloads.last()) else { return };
    let name = object_name(first.object);
    let range = first.offset..end_of(last);
    let mut body = match (bucket.get_range(&name, range.clone()).await, &bucket.previous) {
        (Err(BucketError::Missing { .. }), Some(previous)) => previous.get_range(&name, range).await,
        (body, _) => body,
    };
    let key = bucket.keys.of(&name);
    let mut surplus = Bytes::new();
    for payload in &payloads {
        let Ok(Some(want)) = timeout(PAUSE_MAX, wants.recv()).await else { return };
        let block = match &mut body {
            Ok(body) => read_block(body, &mut surplus, payload.bytes as usize + OVERHEAD_BYTES).await,
            Err(error) => Err(error.clone()),
        };
        let _ = want.send(block.and_then(|block| key.open(block, &payload.hash).ok_or_else(|| bucket.damaged(&name))));
    }
    // Reading to the end lets the connection be used again.
    if let Ok(body) = &mut body {
        let _ = body.try_next().await;
    }
}

/// It is short if the body ends.
async fn read_block(body: &mut Body, surplus: &mut Bytes, bytes: usize) -> Result<Vec<u8>, BucketError> {
    let mut block = Vec::with_capacity(bytes);
    loop {
        block.extend_from_slice(&surplus.split_to(surplus.len().min(bytes - block.len())));
        match if block.len() < bytes { body.try_next().await? } else { None } {
            Some(more) => *surplus = more,
            None => return Ok(block),
        }
    }
}
