//! Gathers rows into commands, and sends each until it is committed.
//!
//! There is no timer: a lone row goes at once, and rows that arrive while earlier commands are under way share the next.

use std::sync::Arc;

use futures::{StreamExt, stream::FuturesUnordered};
use pombal_proto::archive::{Append, NewRow, RowOutcome, command::Kind};
use prost::Message;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot};

use crate::{
    Unavailable,
    limits::{
        PENDING_BYTES_MAX, PENDING_ROW_OVERHEAD_BYTES, PROPOSAL_BYTES, PROPOSALS_IN_FLIGHT_MAX, RETRY_PAUSE,
        ROW_BYTES_MAX,
    },
    member::Member,
};

struct Pending {
    row: NewRow,
    outcome: oneshot::Sender<RowOutcome>,
    cost: OwnedSemaphorePermit,
}

pub struct Writer {
    /// Bounded by `budget`.
    queue: mpsc::UnboundedSender<Pending>,
    budget: Arc<Semaphore>,
}

impl Writer {
    /// The handle, and the task that serves it.
    pub fn new(member: Arc<Member>) -> (Writer, impl Future<Output = ()>) {
        let (queue, pending) = mpsc::unbounded_channel();
        (Writer { queue, budget: Arc::new(Semaphore::new(PENDING_BYTES_MAX)) }, run(member, pending))
    }

    /// Fails only once the member has stopped.
    pub async fn append(&self, row: NewRow) -> Result<RowOutcome, Unavailable> {
        let bytes = row.encoded_len();
        if bytes > ROW_BYTES_MAX {
            return Ok(RowOutcome::Invalid);
        }
        let cost = self.budget.clone().acquire_many_owned((bytes + PENDING_ROW_OVERHEAD_BYTES) as u32);
        let (outcome, committed) = oneshot::channel();
        self.queue
            .send(Pending { row, outcome, cost: cost.await.map_err(|_| Unavailable)? })
            .map_err(|_| Unavailable)?;
        committed.await.map_err(|_| Unavailable)
    }
}

async fn run(member: Arc<Member>, mut queue: mpsc::UnboundedReceiver<Pending>) {
    let mut in_flight = FuturesUnordered::new();
    loop {
        tokio::select! {
            Some(()) = in_flight.next() => {}
            Some(first) = queue.recv(), if in_flight.len() < PROPOSALS_IN_FLIGHT_MAX => {
                let mut bytes = first.cost.num_permits();
                let mut batch = vec![first];
                while bytes < PROPOSAL_BYTES && let Ok(next) = queue.try_recv() {
                    bytes += next.cost.num_permits();
                    batch.push(next);
                }
                in_flight.push(commit(&member, batch));
            }
            else => return,
        }
    }
}

async fn commit(member: &Member, batch: Vec<Pending>) {
    let outcome = loop {
        let rows = batch.iter().map(|pending| pending.row.clone()).collect();
        match member.propose(Kind::Append(Append { rows })).await {
            Ok(outcome) => break outcome,
            Err(Unavailable) => tokio::time::sleep(RETRY_PAUSE).await,
        }
    };
    for (pending, outcome) in batch.into_iter().zip(outcome.rows()) {
        let _ = pending.outcome.send(outcome);
    }
}
