//! Finds the providers that store a stream, without The Graph.

use pombal_proto::StreamId;

use crate::{Contracts, Priority, ProviderUrls, Unreachable};

/// `None` if the stream does not exist.
pub async fn of(contracts: &Contracts, stream: &StreamId) -> Result<Option<Vec<ProviderUrls>>, Unreachable> {
    if !contracts.exists(stream).await? {
        return Ok(None);
    }
    contracts.providers_of(stream, None, Priority::Background).await.map(Some)
}
