//! The public networks. The RPC URLs and entry points are those of `@streamr/config` 5.9.

pub struct PublicNetwork {
    pub name: &'static str,
    pub chain_id: u64,
    pub stream_registry: &'static str,
    pub storage_registry: &'static str,
    pub node_registry: &'static str,
    /// The block in which the storage registry was deployed.
    pub from_block: u64,
    pub rpc_urls: &'static [&'static str],
    /// Each is a node id and a URL.
    pub entry_points: &'static [(&'static str, &'static str)],
    /// The one that Pombo's apps assign unless they are told otherwise.
    pub default_provider: Option<&'static str>,
}

/// What free RPCs put up with.
pub const CALLS_PER_SECOND: u32 = 15;
/// An RPC whose newest block is older has fallen behind.
pub const MAX_HEAD_AGE_SECONDS: u64 = 60;

pub const PUBLIC: [PublicNetwork; 2] = [
    PublicNetwork {
        name: "polygon",
        chain_id: 137,
        stream_registry: "0x0D483E10612F327FC11965Fc82E90dC19b141641",
        storage_registry: "0xe8e2660CeDf2a59C917a5ED05B72df4146b58399",
        node_registry: "0x080F34fec2bc33928999Ea9e39ADc798bEF3E0d6",
        from_block: 23_586_998,
        rpc_urls: &[
            "https://polygon.drpc.org",
            "https://polygon-bor-rpc.publicnode.com",
            "https://rpc-mainnet.matic.quiknode.pro",
        ],
        entry_points: &[
            ("e5f87a7ee99b3c91e7b795b70f87ef8ba5497596", "wss://polygon-entrypoint-3.streamr.network"),
            ("6f5b53812fd9cc07f225a0b3a6aa5b96672e852e", "wss://polygon-entrypoint-4.streamr.network"),
        ],
        default_provider: Some("0xae340e799e8151f6a4999d245e466197aa217667"),
    },
    PublicNetwork {
        name: "amoy",
        chain_id: 80002,
        stream_registry: "0xE9C98bdE63248e58E9137Db8270D9675B9E34b93",
        storage_registry: "0x0f3671A9A92416E1aD32750faCf2AD4FA1b66f78",
        node_registry: "0x02fdF917f4e6Ae8F7F1bBDd28179d819E2b76820",
        from_block: 6_550_000,
        rpc_urls: &["https://polygon-amoy.drpc.org"],
        entry_points: &[
            ("d48787fc36eaed43770ec84947ef81557b19ec98", "wss://amoy-entrypoint-1.streamr.network"),
            ("24395826687b099fd735a730219ba750169c4f40", "wss://amoy-entrypoint-2.streamr.network"),
        ],
        default_provider: None,
    },
];

pub fn named(name: &str) -> Option<&'static PublicNetwork> {
    PUBLIC.iter().find(|network| network.name == name)
}
