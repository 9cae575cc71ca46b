//! Finds the providers that store a stream, without The Graph.

use ethers_core::types::BlockNumber;
use futures::{StreamExt, TryStreamExt, stream};
use pombal_proto::{Address, StreamId};
use serde::Deserialize;

use super::{Contracts, Unreachable, abi};

const CALLS_AT_ONCE: usize = 8;

pub struct Listing {
    pub provider: Address,
    /// As the provider wrote them.
    pub urls: Vec<String>,
}

#[derive(Default, Deserialize)]
struct NodeMetadata {
    urls: Vec<String>,
}

pub(super) fn urls_in(metadata: &str) -> Vec<String> {
    serde_json::from_str::<NodeMetadata>(metadata).unwrap_or_default().urls
}

/// `None` if the stream does not exist. No view lists a stream's providers, so each registered one is asked about.
pub async fn of(contracts: &Contracts, stream: &StreamId) -> Result<Option<Vec<Listing>>, Unreachable> {
    if !contracts.exists(stream, BlockNumber::Latest).await? {
        return Ok(None);
    }
    let nodes = contracts.view(contracts.settings.node_registry, "getNodes()", &[], BlockNumber::Latest).await?;
    let check = async |(provider, metadata): (Address, String)| {
        let urls = urls_in(&metadata);
        Ok(contracts.is_stored_by(stream, provider, BlockNumber::Latest).await?.then_some(Listing { provider, urls }))
    };
    let checked = stream::iter(abi::nodes(&nodes)?).map(check).buffered(CALLS_AT_ONCE);
    checked.try_filter_map(async |listing| Ok(listing)).try_collect().await.map(Some)
}
