//! The read barrier, shared among concurrent reads.
//!
//! A round asks the leader for its read index, and then waits until this replica has applied that far. It serves only
//! the reads that were waiting before it asked: one that came later might have to see a later write.

use std::{sync::Arc, time::Duration};

use pombal_store::Store;
use tokio::sync::{mpsc, oneshot};
use tracing::{Instrument, Span};

use crate::{
    error::Unavailable,
    leader::LeaderClient,
    limits::{BARRIER_WAITERS_MAX, RETRY_PAUSE},
    peer::trace,
};

/// A waiter is told the index that it must see applied.
type Waiter = (oneshot::Sender<u64>, Span);

pub struct Barrier {
    store: Arc<Store>,
    waiters: mpsc::Sender<Waiter>,
}

impl Barrier {
    /// The handle, and the task that serves it.
    pub fn new(leader: Arc<LeaderClient>, store: Arc<Store>) -> (Barrier, impl Future<Output = ()>) {
        let (waiters, queue) = mpsc::channel(BARRIER_WAITERS_MAX);
        (Barrier { store, waiters }, run(leader, queue))
    }

    pub async fn pass(&self, timeout: Duration) -> Result<(), Unavailable> {
        let passage = async {
            let (waiter, index) = oneshot::channel();
            self.waiters.try_send((waiter, Span::current())).ok()?;
            let index = index.await.ok()?;
            let mut applied = self.store.applied();
            applied.wait_for(|applied| applied.index >= index && applied.format > 0).await.ok().map(drop)
        };
        tokio::time::timeout(timeout, passage).await.ok().flatten().ok_or(Unavailable)
    }
}

async fn run(leader: Arc<LeaderClient>, mut queue: mpsc::Receiver<Waiter>) {
    let mut round = Vec::new();
    loop {
        if round.is_empty() && queue.recv_many(&mut round, BARRIER_WAITERS_MAX).await == 0 {
            return;
        }
        while round.len() < BARRIER_WAITERS_MAX
            && let Ok(waiter) = queue.try_recv()
        {
            round.push(waiter);
        }
        match leader.read_index_as_witness().instrument(trace::first_recorded(round.iter().map(|(_, span)| span))).await
        {
            Ok(index) => round.drain(..).for_each(|(waiter, _)| _ = waiter.send(index)),
            Err(Unavailable) => {
                tokio::time::sleep(RETRY_PAUSE).await;
                round.retain(|(waiter, _)| !waiter.is_closed());
            }
        }
    }
}
