//! Gathers small things, such as rows or nonces, into commands, and sends each until it is committed.
//!
//! There is no timer: a lone item goes at once, and those that arrive while earlier commands are under way share the next.

use std::sync::Arc;

use futures::{StreamExt, stream::FuturesUnordered};
use pombal_proto::archive::{
    Append, BackfillNote, BackfillNotes, NewRow, Nonce, Outcome, RowOutcome, SpendNonces, command::Kind,
};
use pombal_store::limits::ROW_OVERHEAD_BYTES;
use prost::Message;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot};
use tracing::{Instrument, Span};

use crate::{
    error::Unavailable,
    leader::LeaderClient,
    limits::{PROPOSAL_BYTES, RETRY_PAUSE},
    peer::trace,
};

pub trait Item: Message + Clone {
    type Result;
    /// Beyond these, only a full batch is sent without waiting for another to be committed.
    const PARTIAL_PROPOSALS_MAX: usize;

    fn command(items: Vec<Self>) -> Kind;

    /// One for each of the command's items, in their order. Any further ones are passed over.
    fn results(outcome: Outcome) -> impl Iterator<Item = Self::Result>;
}

impl Item for NewRow {
    type Result = RowOutcome;
    const PARTIAL_PROPOSALS_MAX: usize = 2;

    fn command(rows: Vec<NewRow>) -> Kind {
        Kind::Append(Append { rows })
    }

    fn results(outcome: Outcome) -> impl Iterator<Item = RowOutcome> {
        outcome.rows.into_iter().map(|row| row.try_into().unwrap_or(RowOutcome::Invalid))
    }
}

impl Item for Nonce {
    /// The log index at which it was spent, if it was new.
    type Result = Option<u64>;
    /// A proposal costs far more than its nonces. So, like the barrier, they go one round at a time.
    const PARTIAL_PROPOSALS_MAX: usize = 1;

    fn command(nonces: Vec<Nonce>) -> Kind {
        Kind::SpendNonces(SpendNonces { nonces })
    }

    fn results(outcome: Outcome) -> impl Iterator<Item = Option<u64>> {
        outcome.fresh.into_iter().map(move |fresh| fresh.then_some(outcome.index))
    }
}

impl Item for BackfillNote {
    /// The log index at which it was applied.
    type Result = u64;
    const PARTIAL_PROPOSALS_MAX: usize = 1;

    fn command(notes: Vec<BackfillNote>) -> Kind {
        Kind::Backfill(BackfillNotes { notes })
    }

    fn results(outcome: Outcome) -> impl Iterator<Item = u64> {
        std::iter::repeat(outcome.index)
    }
}

struct Pending<T: Item> {
    item: T,
    result: oneshot::Sender<T::Result>,
    cost: OwnedSemaphorePermit,
    span: Span,
}

pub struct Writer<T: Item> {
    /// Bounded by `budget`.
    queue: mpsc::UnboundedSender<Pending<T>>,
    budget: Arc<Semaphore>,
}

impl<T: Item> Writer<T> {
    /// The handle, and the task that serves it. Writers wait while `bytes_max` are uncommitted.
    pub fn new(leader: Arc<LeaderClient>, bytes_max: usize) -> (Arc<Writer<T>>, impl Future<Output = ()>) {
        let (queue, pending) = mpsc::unbounded_channel();
        let budget = Arc::new(Semaphore::new(bytes_max));
        (Arc::new(Writer { queue, budget }), run(leader, pending))
    }

    /// Fails only once the member has stopped. An item whose caller gives up may or may not be committed.
    pub async fn write(&self, item: T) -> Result<T::Result, Unavailable> {
        let cost = self.budget.clone().acquire_many_owned((item.encoded_len() + ROW_OVERHEAD_BYTES) as u32);
        let (result, committed) = oneshot::channel();
        self.queue
            .send(Pending { item, result, cost: cost.await.map_err(|_| Unavailable)?, span: Span::current() })
            .map_err(|_| Unavailable)?;
        committed.await.map_err(|_| Unavailable)
    }
}

async fn run<T: Item>(leader: Arc<LeaderClient>, mut queue: mpsc::UnboundedReceiver<Pending<T>>) {
    let mut in_flight = FuturesUnordered::new();
    let mut batch = Vec::new();
    let mut bytes = 0;
    loop {
        let mut next = tokio::select! {
            Some(()) = in_flight.next() => None,
            next = queue.recv() => match next {
                None => return,
                next => next,
            },
        };
        while let Some(pending) = next {
            bytes += pending.cost.num_permits();
            batch.push(pending);
            next = if bytes < PROPOSAL_BYTES { queue.try_recv().ok() } else { None };
        }
        if bytes >= PROPOSAL_BYTES || (bytes > 0 && in_flight.len() < T::PARTIAL_PROPOSALS_MAX) {
            in_flight.push(commit(&leader, std::mem::take(&mut batch)));
            bytes = 0;
        }
    }
}

async fn commit<T: Item>(leader: &LeaderClient, mut batch: Vec<Pending<T>>) {
    while !batch.is_empty() {
        let command = T::command(batch.iter().map(|pending| pending.item.clone()).collect());
        match leader.propose(command).instrument(trace::first_recorded(batch.iter().map(|pending| &pending.span))).await
        {
            Ok(outcome) => {
                batch.drain(..).zip(T::results(outcome)).for_each(|(pending, result)| _ = pending.result.send(result));
            }
            Err(Unavailable) => {
                tokio::time::sleep(RETRY_PAUSE).await;
                batch.retain(|pending| !pending.result.is_closed());
            }
        }
    }
}
