//! Finds the providers that store a stream, without The Graph.

use futures::{StreamExt, TryStreamExt, stream};
use pombal_proto::{Address, StreamId};
use serde::Deserialize;

use crate::{Contracts, Priority, Unreachable, abi};

const QUESTIONS_AT_ONCE: usize = 100;

pub struct ProviderUrls {
    pub provider: Address,
    /// As the provider wrote them.
    pub urls: Vec<String>,
}

#[derive(Default, Deserialize)]
struct NodeMetadata {
    urls: Vec<String>,
}

pub(crate) fn urls_in(metadata: &str) -> Vec<String> {
    serde_json::from_str::<NodeMetadata>(metadata).unwrap_or_default().urls
}

/// `None` if the stream does not exist. No view lists a stream's providers, so each registered one is asked about.
pub async fn of(contracts: &Contracts, stream: &StreamId) -> Result<Option<Vec<ProviderUrls>>, Unreachable> {
    if !contracts.exists(stream).await? {
        return Ok(None);
    }
    let queue_key = Priority::Background.about(stream);
    let nodes = contracts.view(contracts.settings.node_registry, abi::getNodesCall {}, &queue_key).await?;
    let check = async |node: abi::Node| {
        let provider = Address(node.provider.into());
        let is_storing = contracts.is_stored_by(stream, provider, &queue_key).await?;
        Ok(is_storing.then(|| ProviderUrls { provider, urls: urls_in(&node.metadata) }))
    };
    let checked = stream::iter(nodes).map(check).buffered(QUESTIONS_AT_ONCE);
    checked.try_filter_map(async |found| Ok(found)).try_collect().await.map(Some)
}
