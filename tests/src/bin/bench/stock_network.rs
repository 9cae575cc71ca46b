//! Ten stock nodes, a process each, of which some come and go, and probes of how well they serve each other.

use std::{
    cell::Cell,
    time::{Duration, Instant},
};

use futures::future::join_all;
use pombal_overlay::NodeId;
use pombal_proto::{StreamId, StreamPart};
use pombal_tests::{
    Testbed,
    stock::{Stock, new_address, unsigned_message},
};
use rand::Rng;
use serde_json::json;
use tokio::time::sleep;

use crate::samples::Samples;

/// The number of a process's only node.
pub const NODE: usize = 0;

const TRANSIENT: usize = 7;
const CHURN_INTERVAL: Duration = Duration::from_secs(30);

pub struct StockNetwork {
    reader: Stock,
    sender: Stock,
    receiver: Stock,
    receiver_id: NodeId,
    transient: Vec<Stock>,
    killed_at: Cell<Instant>,
    /// The sender and the receiver are always in it.
    shared: StreamPart,
}

#[derive(Default)]
pub struct Service {
    /// A third node fetches the list of a partition that the receiver has just joined.
    pub lookups: Samples,
    /// The sender's first message in that partition.
    pub first_deliveries: Samples,
    /// A message in the shared partition.
    pub deliveries: Samples,
}

pub fn new_process(testbed: &Testbed) -> Stock {
    Stock::spawn(testbed.folder(), &testbed.ca.file, testbed.entry_point())
}

pub async fn new_node(testbed: &Testbed) -> Stock {
    let stock = new_process(testbed);
    stock.start_with_server().await;
    stock
}

pub fn unused_partition() -> StreamPart {
    format!("0x{}/probe", NodeId::random()).parse::<StreamId>().expect("the id is valid").part(0)
}

impl StockNetwork {
    pub async fn start(testbed: &Testbed, shared: StreamPart) -> StockNetwork {
        let (receiver, address) = (new_process(testbed), new_address());
        receiver.start_at(&address).await;
        let (reader, sender, mut transient) = (new_node(testbed).await, new_node(testbed).await, Vec::new());
        while transient.len() < TRANSIENT {
            transient.push(new_node(testbed).await);
        }
        join_all([&sender, &receiver].map(|stock| stock.ask::<()>("join", NODE, &shared))).await;
        StockNetwork {
            reader,
            sender,
            receiver,
            receiver_id: address.node_id,
            transient,
            killed_at: Instant::now().into(),
            shared,
        }
    }

    /// Probes about once a second, and meanwhile kills and replaces a node twice a minute.
    pub async fn observe(&mut self, testbed: &Testbed, length: Duration) -> Service {
        let (end, mut transient) = (Instant::now() + length, std::mem::take(&mut self.transient));
        let churning = async {
            sleep(CHURN_INTERVAL / 2).await;
            while Instant::now() < end {
                transient.swap_remove(rand::rng().random_range(0..TRANSIENT));
                self.killed_at.set(Instant::now());
                let left = end.saturating_duration_since(Instant::now());
                transient.push(tokio::join!(new_node(testbed), sleep(CHURN_INTERVAL.min(left))).0);
            }
        };
        let mut service = Service::default();
        let probing = async {
            while Instant::now() < end {
                self.probe(&mut service).await;
            }
        };
        tokio::join!(churning, probing);
        self.transient = transient;
        service
    }

    async fn probe(&self, service: &mut Service) {
        let part = unused_partition();
        self.receiver.ask::<()>("join", NODE, &part).await;
        sleep(Duration::from_secs(1)).await;

        let start = Instant::now();
        let is_listed = self.reader.has("listed", NODE, &part, self.receiver_id).await;
        self.record(&mut service.lookups, "lookup", start, is_listed);

        for (part, samples) in [(&part, &mut service.first_deliveries), (&self.shared, &mut service.deliveries)] {
            let (message, start) = (unsigned_message(part, 100), Instant::now());
            self.sender.broadcast(NODE, &message).await;
            let arrives = self.receiver.call("arrives", json!({ "node": NODE, "message": hex::encode(message) })).await;
            self.record(samples, "delivery", start, arrives);
        }
        join_all([&self.sender, &self.receiver].map(|stock| stock.ask::<()>("leave", NODE, &part))).await;
    }

    fn record(&self, samples: &mut Samples, what: &str, start: Instant, has_succeeded: bool) {
        samples.record(start.elapsed(), has_succeeded);
        if !has_succeeded {
            let (time, since) = (start.elapsed(), start.saturating_duration_since(self.killed_at.get()));
            eprintln!("  (a {what} failed after {time:.1?}; it began {since:.1?} after a node was killed)");
        }
    }

    /// Of the nodes that stay, which hold their share of everyone's entries.
    pub fn mean_processor_time(&self) -> Duration {
        [&self.reader, &self.sender, &self.receiver].map(Stock::processor_time).iter().sum::<Duration>() / 3
    }
}
