//! `pombal doctor`: looks at a member's settings, its machine and the chain, and changes nothing.

mod chain;
mod finding;
mod history;
mod machine;
mod members;
mod network;

use pombal_node::config::Config;

pub use self::finding::{Finding, Level};

pub async fn examine(config: &Config) -> Vec<Finding> {
    let (chain, network, cluster) =
        tokio::join!(chain::examine(config), network::examine(config), machine::cluster(config));
    [machine::key(config), machine::disk(config)].into_iter().chain(chain).chain(network).chain(cluster).collect()
}
