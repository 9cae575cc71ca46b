//! Finds out which streams are assigned to the provider, and keeps their facts in step with the chain.
//!
//! Nothing that is read here is believed. An event, the subgraph's list or the passing of time only marks a stream as
//! *stale*, and its state is then read afresh. So the order of events does not matter, and an event that a reorganisation
//! takes back is one more reason to look. These workers run side by side:
//!
//! - [`head`] reads the newest blocks' events, and [`reread`] reads them again later in case the RPC left some out;
//! - [`search`] looks for assignments in the blocks that were skipped, and [`subgraph`] asks for the list of them;
//! - [`compare`] marks every stream now and then, whatever the events say;
//! - [`refresh`] reads the state of the streams that those have marked;
//! - [`share`] commits what has been learned, and takes over what other members have.
//!
//! The leader does this for all. Another member does it only while it has no leader, or the leader's RPC fails.

mod compare;
mod events;
mod follower;
mod head;
mod refresh;
mod reread;
mod search;
mod share;
mod stale;
mod subgraph;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use futures::{
    FutureExt,
    future::{BoxFuture, join_all},
};
use pombal_cluster::{Cluster, worker::Workers};

pub use self::follower::Follower;
use self::{
    compare::CompareCatalog,
    head::FollowHead,
    refresh::RefreshStale,
    reread::RereadEvents,
    search::SearchLogs,
    share::{CommitFacts, ReportProgress, TakeOverFacts},
    subgraph::AskSubgraph,
};
use crate::observations::OwnObservations;

/// Takes over the catalog, and returns the task that goes on from there.
pub fn start(follower: Follower, cluster: &Cluster, observations: OwnObservations) -> impl Future<Output = ()> + use<> {
    let follower = Arc::new(follower);
    cluster.with_catalog(|catalog| follower.take_over(catalog));
    follower.report(cluster, &observations);
    let workers = cluster.workers();
    let mut tasks = read_chain(&follower, workers);
    tasks.extend([
        workers.run(TakeOverFacts::new(follower.clone(), cluster.clone())).boxed(),
        workers.run(ReportProgress { follower: follower.clone(), cluster: cluster.clone(), observations }).boxed(),
        workers.run(CommitFacts::new(follower, cluster.clone())).boxed(),
    ]);
    // One task for all, so that no worker sees another's change to the shared state half made.
    join_all(tasks).map(drop)
}

/// The workers that need no cluster.
fn read_chain(follower: &Arc<Follower>, workers: &Workers) -> Vec<BoxFuture<'static, ()>> {
    vec![
        workers.run(FollowHead::new(follower.clone())).boxed(),
        workers.run(RereadEvents::new(follower.clone())).boxed(),
        workers.run(SearchLogs::new(follower.clone())).boxed(),
        workers.run(AskSubgraph::new(follower.clone())).boxed(),
        workers.run(CompareCatalog::new(follower.clone())).boxed(),
        workers.run(RefreshStale::new(follower.clone())).boxed(),
    ]
}
