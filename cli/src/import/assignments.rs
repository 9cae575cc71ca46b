//! Which streams an import is about, when the cluster may not know all of its assignments yet.

use futures::{StreamExt, stream};
use pombal_chain::Priority;
use pombal_proto::{StreamId, archive::StreamUpdate};

use super::Importer;
use crate::{
    config::Config,
    facts,
    observations::{self, describe_gap},
};

const READINGS_AT_ONCE: usize = 100;

impl Importer {
    /// Asks the chain about those of these streams that the catalog lacks, and adds the ones that are assigned to us. A
    /// stream that the chain gives no answer on stays unknown, which the import then reports.
    pub async fn look_up(&mut self, config: &Config, streams: Vec<StreamId>) -> anyhow::Result<()> {
        let unknown: Vec<_> = streams.into_iter().filter(|id| self.facts(id.as_str()).is_none()).collect();
        let Some(chain) = config.chain.as_ref().filter(|_| !unknown.is_empty()) else { return Ok(()) };
        let contracts = chain.contracts(config.read_key()?.address())?;
        let read = async |id: StreamId| {
            let facts = facts::read(&contracts, &id, Priority::Background).await.ok().filter(|facts| facts.assigned)?;
            Some(StreamUpdate { stream_id: id.to_string(), facts: Some(facts) })
        };
        let readings: Vec<_> = stream::iter(unknown).map(read).buffer_unordered(READINGS_AT_ONCE).collect().await;
        let assigned: Vec<_> = readings.into_iter().flatten().collect();
        if !assigned.is_empty() {
            // Even in a dry run: any reader's request would have the same effect.
            self.operator.update_catalog(assigned).await?;
            self.inventory = self.operator.inventory().await?;
        }
        Ok(())
    }
}

/// What the cluster's search for assignments has yet to do. `None` if it is complete, or the members do not say.
pub async fn search_gap(operator: &pombal_cluster::Operator) -> anyhow::Result<Option<String>> {
    Ok(observations::of_search(&operator.status().await?).as_ref().and_then(describe_gap))
}
