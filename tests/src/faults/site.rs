//! A provider whose members each have a host, a disk and a clock that can be made to fail.

use super::{Machine, Network};
use crate::{
    Provider, Testbed, Transport,
    publisher::Publisher,
    rpc_proxy::{Manners, RpcProxy},
};

/// A member's number is also that of its host and its machine.
pub struct Site {
    pub provider: Provider,
    pub network: Network,
    pub machines: Vec<Machine>,
    pub rpc: RpcProxy,
}

impl Site {
    /// Registered, but not started. The publisher is its overlay's entry point, so sites do not disturb each other.
    pub async fn build(testbed: &Testbed, size: usize) -> (Site, Publisher) {
        Site::build_with(testbed, size, Manners::default(), 0).await
    }

    /// The same, behind an RPC with these manners and this seed.
    pub async fn build_with(testbed: &Testbed, size: usize, manners: Manners, seed: u64) -> (Site, Publisher) {
        let mut provider = Provider::configure(testbed, size, Transport::Plain).await;
        provider.register(&provider.urls()).await;
        let (rpc, publisher) =
            (RpcProxy::start_with(testbed, manners, seed).await, Publisher::start_as_entry_point(testbed).await);
        let (node_id, url) = publisher.address();
        provider.set("POMBAL_CHAIN__RPC_URLS", &rpc.url);
        provider.set("POMBAL_OVERLAY__ENTRY_POINTS", &format!("[{{ node_id = \"{node_id}\", url = \"{url}\" }}]"));

        let mut network = Network::create(size, testbed.folder()).await;
        network.route(&rpc.address, None).await;
        network.route(&url, None).await;
        let mut machines = Vec::new();
        for (host, member) in provider.members.iter_mut().enumerate() {
            for address in [&member.url, &member.admin_url, &member.cluster_address] {
                network.route(address, Some(host)).await;
            }
            member.entrance = network.entrance(host);
            machines.push(Machine::install(member, testbed.folder()));
        }
        (Site { provider, network, machines, rpc }, publisher)
    }
}
