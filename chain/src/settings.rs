//! Which chain, and how to reach it.

use std::{num::NonZeroU32, time::Duration};

use pombal_proto::Address;
use url::Url;

#[derive(Clone)]
pub struct Settings {
    pub chain_id: u64,
    pub stream_registry: Address,
    pub storage_registry: Address,
    pub node_registry: Address,
    /// In order of preference. They often hold an API key, so only their hosts may be shown.
    pub rpc_urls: Vec<Url>,
    /// The Streamr subgraph. It holds an API key too.
    pub graph_url: Option<Url>,
    /// No assignment is older than this block.
    pub from_block: u64,
    /// `None` for a chain that makes blocks only when there are transactions.
    pub max_head_age: Option<Duration>,
    /// `None` sets no limit of our own.
    pub calls_per_second: Option<NonZeroU32>,
}
