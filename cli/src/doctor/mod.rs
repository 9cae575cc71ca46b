//! `pombal doctor`: looks at a member's settings, its machine and the chain, and leaves nothing changed.

mod bucket;
mod chain;
mod cluster;
mod finding;
mod history;
mod machine;
mod members;
mod network;

use pombal_node::config::Config;

pub use self::finding::{Finding, Level};

pub async fn examine(config: &Config) -> Vec<Finding> {
    let (chain, network, bucket, cluster) = tokio::join!(
        chain::examine(config),
        network::examine(config),
        bucket::examine(config),
        cluster::examine(config)
    );
    [vec![machine::key(config), machine::disk(config)], bucket, chain, network, cluster].into_iter().flatten().collect()
}
