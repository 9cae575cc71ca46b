//! Commits what this member has read from the chain, and takes over what the others have committed.
//!
//! Any member commits its news at once, since it may have them from a client's request that the leader never saw. The
//! record of searched blocks says that no assignment in them is missing, so it is committed only with the last of them.

use std::{sync::Arc, time::Duration};

use pombal_cluster::{
    CATALOG_UPDATE_STREAMS_MAX, Catalog, Cluster, Unavailable,
    worker::{Throttle, WorkError, Worked, Worker},
};
use pombal_proto::archive::{CatalogUpdate, ChainSearch, Observations, StreamUpdate, command::Kind};
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout},
};

use super::follower::{FollowRole, Follower};
use crate::observations::{self, OwnObservations};

const INTERVAL: Duration = Duration::from_millis(250);
/// A search that has moved on with no news is committed this rarely, to keep an idle log quiet.
const SEARCH_COMMIT_INTERVAL: Duration = Duration::from_secs(60);
const COMMIT_TIMEOUT: Duration = Duration::from_secs(5);

pub struct TakeOverFacts {
    follower: Arc<Follower>,
    cluster: Cluster,
    version: u64,
    throttle: Throttle,
}

impl TakeOverFacts {
    pub fn new(follower: Arc<Follower>, cluster: Cluster) -> TakeOverFacts {
        TakeOverFacts { follower, cluster, version: 0, throttle: Throttle::default() }
    }
}

impl Worker for TakeOverFacts {
    const NAME: &'static str = "take over facts";

    async fn wait(&mut self) {
        self.throttle.rest().await;
        self.version = self.cluster.facts_changed(self.version).await;
    }

    async fn work(&mut self) -> Result<Worked, WorkError> {
        let began_at = Instant::now();
        self.cluster.with_catalog(|catalog| self.follower.take_over(catalog));
        self.throttle.note_pass(began_at);
        Ok(Worked::Done)
    }
}

pub struct ReportProgress {
    pub follower: Arc<Follower>,
    pub cluster: Cluster,
    pub observations: OwnObservations,
}

impl Worker for ReportProgress {
    const NAME: &'static str = "report search";

    async fn wait(&mut self) {
        sleep(INTERVAL).await;
    }

    async fn work(&mut self) -> Result<Worked, WorkError> {
        self.follower.report(&self.cluster, &self.observations);
        Ok(Worked::Done)
    }
}

pub struct CommitFacts {
    follower: Arc<Follower>,
    cluster: Cluster,
    changes: watch::Receiver<()>,
    committed_at: Instant,
    has_failed: bool,
}

impl CommitFacts {
    pub fn new(follower: Arc<Follower>, cluster: Cluster) -> CommitFacts {
        let changes = follower.streams.subscribe();
        CommitFacts { follower, cluster, changes, committed_at: Instant::now(), has_failed: false }
    }

    /// A gap that opens or closes is news. A range that grows is not, and is committed only now and then.
    fn is_search_due(&self, ours: &ChainSearch) -> bool {
        let committed = self.cluster.with_catalog(|catalog| catalog.search().cloned()).unwrap_or_default();
        let mut merged = committed.clone();
        merged.merge(ours);
        let shape = |search: &ChainSearch| (search.searched.len(), search.first_registration);
        merged != committed
            && (shape(&merged) != shape(&committed) || self.committed_at.elapsed() > SEARCH_COMMIT_INTERVAL)
    }
}

impl Worker for CommitFacts {
    const NAME: &'static str = "commit facts";

    async fn wait(&mut self) {
        if std::mem::take(&mut self.has_failed) {
            sleep(INTERVAL).await;
        }
        let _ = timeout(INTERVAL, self.changes.changed()).await;
    }

    async fn work(&mut self) -> Result<Worked, WorkError> {
        let mut update = self.follower.news();
        // Until every member knows the newer format, each searches for itself.
        if Kind::CatalogUpdate(update.clone()).format() > self.cluster.active_format() {
            update.search = None;
        }
        if update.streams.is_empty() && !update.search.as_ref().is_some_and(|ours| self.is_search_due(ours)) {
            return Ok(Worked::Nothing);
        }
        let outcome = timeout(COMMIT_TIMEOUT, self.cluster.update_catalog(update.clone())).await;
        outcome.unwrap_or(Err(Unavailable)).inspect_err(|_| self.has_failed = true)?;
        self.follower.streams.note_committed(&update.streams);
        self.committed_at = Instant::now();
        // A thousand streams go in several commands, one straight after another.
        Ok(Worked::More)
    }
}

impl Follower {
    pub(super) fn take_over(&self, catalog: &Catalog) {
        self.streams.take_over(catalog.streams());
        if let Some(search) = catalog.search() {
            let mut state = self.state.lock();
            let newest_added = search.searched.iter().rev().find_map(|&range| state.scanned.gaps(range).pop());
            state.inherited = state.inherited.max(newest_added.map(|range| range.last));
            state.scanned.merge(search);
            state.searched.merge(search);
        }
    }

    /// Decides this member's duty, and publishes the state of the search: the leader's, if that does it for all.
    pub(super) fn report(&self, cluster: &Cluster, own: &OwnObservations) {
        let leaders = observations::of_leader(cluster).filter(|leaders| leaders.is_following);
        self.state.lock().has_seen_head |= leaders.is_some();
        self.state.lock().duty = match &leaders {
            None => FollowRole::Follow,
            Some(leaders) if leaders.search_obstacle.is_empty() => FollowRole::None,
            Some(_) => FollowRole::HelpSearch,
        };
        let progress = self.progress();
        let progress = Observations { is_following: progress.is_following, ..leaders.unwrap_or(progress) };
        metrics::gauge!("pombal_chain_unsearched_blocks").set(progress.unsearched_blocks as f64);
        metrics::gauge!("pombal_chain_search_complete").set(u8::from(progress.is_search_complete));
        own.update(|own| {
            *own = Observations { clock_error: own.clock_error, listening_since: own.listening_since, ..progress }
        });
    }

    /// What this member has read and not yet committed.
    pub(super) fn news(&self) -> CatalogUpdate {
        let searched = {
            let mut state = self.state.lock();
            if self.urgent.new_streams() + self.backlog.new_streams() == 0 {
                state.searched = state.scanned.clone();
            }
            state.searched.clone()
        };
        let mut streams: Vec<StreamUpdate> = self.streams.uncommitted(CATALOG_UPDATE_STREAMS_MAX + 1);
        let search = (streams.len() <= CATALOG_UPDATE_STREAMS_MAX).then_some(searched);
        streams.truncate(CATALOG_UPDATE_STREAMS_MAX);
        CatalogUpdate { streams, search, cursor: None }
    }
}
