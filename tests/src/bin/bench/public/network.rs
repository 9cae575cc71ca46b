//! A network like the public one. Its nodes share hosts, a third of them cannot be dialled, every connection is slow,
//! and nodes die and are replaced.
//!
//! Stock nodes on one machine cannot hold the entries of thousands of partitions, so most nodes are peers of ours.

use std::{sync::Arc, time::Duration};

use pombal_overlay::{Config, EntryPoint, NodeId, Overlay};
use pombal_tests::{
    Testbed, free_port,
    stock::{Stock, new_address},
};
use rand::Rng;
use tokio::{net::TcpListener, task::JoinSet, time::sleep};

use super::delay::Relay;

/// How many nodes each host has.
const STOCK_HOSTS: [usize; 4] = [10, 5, 1, 1];
const OWN_HOSTS: [usize; 10] = [1, 1, 1, 1, 1, 1, 2, 2, 3, 5];
const OWN_HOSTS_REPEATED: usize = 6;
pub const CHURN_INTERVAL: Duration = Duration::from_secs(15);
/// One replaced node in this many is a stock node.
const STOCK_CHURN_SHARE: usize = 5;

pub struct PublicNetwork<'a> {
    testbed: &'a Testbed,
    pub entry_point: EntryPoint,
    _entry_point_host: StockHost,
    stock_hosts: Vec<StockHost>,
    own_nodes: Vec<OwnNode>,
    started: usize,
}

/// A process with all the host's nodes.
struct StockHost {
    _process: Stock,
    _relays: Vec<Relay>,
}

/// Dropping it closes its sockets with no goodbye.
struct OwnNode {
    overlay: Overlay,
    /// Without one, nothing listens at its address.
    relay: Option<Relay>,
    _server: JoinSet<()>,
}

impl<'a> PublicNetwork<'a> {
    pub async fn start(testbed: &'a Testbed) -> PublicNetwork<'a> {
        let (entry_point, port) = (new_address(), free_port());
        let relay = Relay::start(entry_point.endpoint.port, port).await;
        let process = Stock::spawn(testbed.folder(), &testbed.ca.file, entry_point.clone());
        process.start_behind(&entry_point, port).await;
        let mut network = PublicNetwork {
            testbed,
            entry_point,
            _entry_point_host: StockHost { _process: process, _relays: vec![relay] },
            stock_hosts: Vec::new(),
            own_nodes: Vec::new(),
            started: 0,
        };
        for size in STOCK_HOSTS {
            network.add_stock_host(size).await;
        }
        for size in OWN_HOSTS.repeat(OWN_HOSTS_REPEATED) {
            let host = NodeId::random();
            for _ in 0..size {
                let is_dialable = network.next_is_dialable();
                network.add_own_node(host, is_dialable).await;
                sleep(Duration::from_millis(200)).await;
            }
        }
        network
    }

    pub fn describe(&self) -> String {
        let hosts = STOCK_HOSTS.len() + OWN_HOSTS.len() * OWN_HOSTS_REPEATED;
        let stock: usize = STOCK_HOSTS.iter().sum();
        format!(
            "{stock} stock nodes and {} peers of ours on {hosts} hosts, and a stock entry point",
            self.own_nodes.len()
        )
    }

    /// A process for nodes that enter this network.
    pub fn new_process(&self) -> Stock {
        Stock::spawn(self.testbed.folder(), &self.testbed.ca.file, self.entry_point.clone())
    }

    /// Never ends.
    pub async fn churn(&mut self) {
        for turn in 1.. {
            sleep(CHURN_INTERVAL).await;
            if turn % STOCK_CHURN_SHARE == 0 {
                self.stock_hosts.pop();
                self.add_stock_host(1).await;
            } else {
                let dead = self.own_nodes.swap_remove(rand::rng().random_range(0..self.own_nodes.len()));
                // Half come back on the same host, as after a restart.
                let host = if turn % 2 == 0 { dead.overlay.node_id() } else { NodeId::random() };
                self.add_own_node(host, dead.relay.is_some()).await;
            }
        }
    }

    fn next_is_dialable(&mut self) -> bool {
        self.started += 1;
        !self.started.is_multiple_of(3)
    }

    async fn add_stock_host(&mut self, size: usize) {
        let (process, host, mut relays) = (self.new_process(), NodeId::random(), Vec::new());
        for _ in 0..size {
            let node_id = host.random_tie(&mut rand::rng());
            if self.next_is_dialable() {
                let (address, port) = (EntryPoint { node_id, ..new_address() }, free_port());
                relays.push(Relay::start(address.endpoint.port, port).await);
                process.start_behind(&address, port).await;
            } else {
                process.start_serverless_as(node_id).await;
            }
        }
        self.stock_hosts.push(StockHost { _process: process, _relays: relays });
    }

    async fn add_own_node(&mut self, host: NodeId, is_dialable: bool) {
        let (endpoint, port) = (new_address().endpoint, free_port());
        let listener = TcpListener::bind(("127.0.0.1", port)).await.expect("cannot listen");
        let relay = if is_dialable { Some(Relay::start(endpoint.port, port).await) } else { None };
        let (overlay, _) = Overlay::start(Config {
            node_id: host.random_tie(&mut rand::rng()),
            endpoint: Some(endpoint),
            entry_points: vec![self.entry_point.clone()],
            serve_as_entry_point: false,
            tls: Arc::new(self.testbed.ca.client_config()),
            memory: Default::default(),
            sockets_max: usize::MAX,
        });
        let (mut server, listening) = (JoinSet::new(), overlay.clone());
        server.spawn(async move { listening.listen(listener).await });
        self.own_nodes.push(OwnNode { overlay, relay, _server: server });
    }
}
