//! The transactions that make a key a storage provider.

use pombal_proto::Address;

use crate::{Change, Contracts, assignments_stream};

/// What is still to be done. The node record comes last, since it is what lets others assign streams to us.
pub async fn plan(contracts: &Contracts, provider: Address, urls: &[&str]) -> anyhow::Result<Vec<Change>> {
    let stream = assignments_stream(provider);
    let mut left = Vec::new();
    for change in [
        Change::Create { stream: stream.clone(), metadata: r#"{"partitions":1}"#.into() },
        Change::LetAnyoneSubscribe(stream),
        Change::PublishUrls(urls.iter().map(|url| url.to_string()).collect()),
    ] {
        if !contracts.shows(provider, &change).await? {
            left.push(change);
        }
    }
    Ok(left)
}
