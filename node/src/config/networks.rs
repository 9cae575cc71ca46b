//! The public networks, as the settings that `chain.network` fills in.
//!
//! The RPC URLs and entry points are those of `@streamr/config` 5.9.

/// The Streamr contracts on Polygon, from the block in which the storage registry was deployed.
const POLYGON: &str = r#"
[api]
acme_directory = "https://acme-v02.api.letsencrypt.org/directory"

[chain]
chain_id = 137
stream_registry = "0x0D483E10612F327FC11965Fc82E90dC19b141641"
storage_registry = "0xe8e2660CeDf2a59C917a5ED05B72df4146b58399"
node_registry = "0x080F34fec2bc33928999Ea9e39ADc798bEF3E0d6"
from_block = 23586998
max_head_age = "60s"
poll_interval = "3s"
calls_per_second = 15
rpc_urls = ["https://polygon.drpc.org", "https://polygon-bor-rpc.publicnode.com", "https://rpc-mainnet.matic.quiknode.pro"]

[overlay]
entry_points = [
  { node_id = "e5f87a7ee99b3c91e7b795b70f87ef8ba5497596", url = "wss://polygon-entrypoint-3.streamr.network" },
  { node_id = "6f5b53812fd9cc07f225a0b3a6aa5b96672e852e", url = "wss://polygon-entrypoint-4.streamr.network" },
]
"#;

const AMOY: &str = r#"
[api]
acme_directory = "https://acme-v02.api.letsencrypt.org/directory"

[chain]
chain_id = 80002
stream_registry = "0xE9C98bdE63248e58E9137Db8270D9675B9E34b93"
storage_registry = "0x0f3671A9A92416E1aD32750faCf2AD4FA1b66f78"
node_registry = "0x02fdF917f4e6Ae8F7F1bBDd28179d819E2b76820"
from_block = 6550000
max_head_age = "60s"
poll_interval = "3s"
calls_per_second = 15
rpc_urls = ["https://polygon-amoy.drpc.org"]

[overlay]
entry_points = [
  { node_id = "d48787fc36eaed43770ec84947ef81557b19ec98", url = "wss://amoy-entrypoint-1.streamr.network" },
  { node_id = "24395826687b099fd735a730219ba750169c4f40", url = "wss://amoy-entrypoint-2.streamr.network" },
]
"#;

pub fn defaults(network: &str) -> Option<&'static str> {
    match network {
        "polygon" => Some(POLYGON),
        "amoy" => Some(AMOY),
        "custom" | "dev" => Some(""),
        _ => None,
    }
}
