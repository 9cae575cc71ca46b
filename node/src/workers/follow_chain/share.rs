//! Commits what this member has read from the chain, and takes over what the others have committed.
//!
//! Any member commits its news at once, since it may have them from a client's request that the leader never saw. The
//! record of searched blocks vouches for the facts, so it is committed only with the last of them.

use std::time::Duration;

use pombal_cluster::{CATALOG_UPDATE_STREAMS_MAX, Catalog, Cluster};
use pombal_proto::archive::{CatalogUpdate, ChainSearch, Observations, StreamUpdate, command::Kind};
use tokio::time::{Instant, sleep, timeout};

use super::{Duty, Follower};
use crate::observations::{self, OwnObservations};

const INTERVAL: Duration = Duration::from_millis(250);
/// A search that has moved on with no news is committed this rarely, to keep an idle log quiet.
const SEARCH_COMMIT_INTERVAL: Duration = Duration::from_secs(60);
const COMMIT_TIMEOUT: Duration = Duration::from_secs(5);

impl Follower {
    pub(super) async fn share(&self, cluster: &Cluster, observations: &OwnObservations) {
        let take_over = async {
            let mut version = 0;
            loop {
                version = cluster.facts_changed(version).await;
                cluster.with_catalog(|catalog| self.take_over(catalog));
            }
        };
        let report = async {
            loop {
                self.report(cluster, observations);
                sleep(INTERVAL).await;
            }
        };
        tokio::join!(take_over, report, self.commit_news(cluster));
    }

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
        self.state.lock().duty = match &leaders {
            None => Duty::Follow,
            Some(leaders) if leaders.search_obstacle.is_empty() => Duty::None,
            Some(_) => Duty::HelpSearch,
        };
        let progress = self.progress();
        let progress = Observations { is_following: progress.is_following, ..leaders.unwrap_or(progress) };
        metrics::gauge!("pombal_chain_unsearched_blocks").set(progress.unsearched_blocks as f64);
        metrics::gauge!("pombal_chain_search_complete").set(u8::from(progress.is_search_complete));
        own.update(|own| *own = Observations { clock_error: own.clock_error, ..progress });
    }

    async fn commit_news(&self, cluster: &Cluster) {
        let mut changes = self.streams.subscribe();
        let mut committed_at = Instant::now();
        loop {
            let _ = timeout(INTERVAL, changes.changed()).await;
            let mut update = self.news();
            // Until every member knows the newer format, each searches for itself.
            if Kind::CatalogUpdate(update.clone()).format() > cluster.active_format() {
                update.search = None;
            }
            let committed = cluster.with_catalog(|catalog| catalog.search().cloned()).unwrap_or_default();
            let is_search_due = update.search.as_ref().is_some_and(|ours| {
                let mut merged = committed.clone();
                merged.merge(ours);
                // A gap that opens or closes is news. A range that grows is not.
                let shape = |it: &ChainSearch| (it.searched.len(), it.first_registration);
                merged != committed
                    && (shape(&merged) != shape(&committed) || committed_at.elapsed() > SEARCH_COMMIT_INTERVAL)
            });
            if update.streams.is_empty() && !is_search_due {
                continue;
            }
            match timeout(COMMIT_TIMEOUT, cluster.update_catalog(update.clone())).await {
                Ok(Ok(())) => {
                    self.streams.note_committed(&update.streams);
                    committed_at = Instant::now();
                    // A thousand streams go in several commands, one straight after another.
                    changes.mark_changed();
                }
                _ => sleep(INTERVAL).await,
            }
        }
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
