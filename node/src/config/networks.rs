//! The public networks, as the settings that `chain.network` fills in.

use pombal_client::networks::{self, CALLS_PER_SECOND, MAX_HEAD_AGE_SECONDS, PublicNetwork};

/// As TOML. `None` if there is no such network.
pub fn defaults(network: &str) -> Option<String> {
    if ["custom", "dev"].contains(&network) {
        return Some(String::new());
    }
    let PublicNetwork {
        chain_id,
        stream_registry,
        storage_registry,
        node_registry,
        from_block,
        rpc_urls,
        entry_points,
        ..
    } = networks::named(network)?;
    let entry_points: Vec<_> =
        entry_points.iter().map(|(id, url)| format!("{{ node_id = {id:?}, url = {url:?} }}")).collect();
    Some(format!(
        r#"
[api]
acme_directory = "https://acme-v02.api.letsencrypt.org/directory"

[chain]
chain_id = {chain_id}
stream_registry = {stream_registry:?}
storage_registry = {storage_registry:?}
node_registry = {node_registry:?}
from_block = {from_block}
max_head_age = "{MAX_HEAD_AGE_SECONDS}s"
poll_interval = "3s"
calls_per_second = {CALLS_PER_SECOND}
rpc_urls = {rpc_urls:?}

[overlay]
entry_points = [{}]
"#,
        entry_points.join(", ")
    ))
}
