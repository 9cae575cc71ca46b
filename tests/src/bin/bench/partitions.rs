//! What idle partitions cost a member and a stock node, and whether first messages still arrive.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use pombal_proto::StreamId;
use pombal_tests::{
    Account, Member, Provider, Testbed, Transport,
    publisher::{Note, Publisher},
    stock::Stock,
};
use rand::seq::SliceRandom;
use serde_json::json;
use tokio::time::sleep;

use crate::{
    gauges::Wait,
    stock_network::{NODE, Service, StockNetwork, new_node, new_process, unused_partition},
};

/// The most that a stream can have.
const PARTITIONS_PER_STREAM: u32 = 100;
const STOCK_PARTITIONS: usize = 500;
/// Joining costs more than staying.
const SETTLING: Duration = Duration::from_secs(15);
const JOIN_TIMEOUT: Duration = Duration::from_secs(900);

/// A publisher is replaced after this many, as browsers come and go.
const MESSAGES_PER_PUBLISHER: usize = 15;
const MESSAGE_PAUSE: Duration = Duration::from_millis(700);
/// A stock node holds a message back for ten seconds while it has no neighbour.
const LINGER: Duration = Duration::from_secs(15);

#[derive(clap::Args)]
pub struct Options {
    /// In the last phase. Those before have a tenth and a quarter
    #[arg(long, default_value_t = 20_000)]
    partitions: usize,
    /// How long the last phase lasts. The others take a sixth of it
    #[arg(long, default_value_t = 600)]
    seconds: u64,
    /// Peers of ours that join for the last phase, since eleven stock nodes on one machine cannot hold its entries
    #[arg(long, default_value_t = 90)]
    own_holders: usize,
    /// Count first messages on a network like the public one instead: with shared hosts, firewalls, delays and churn
    #[arg(long)]
    public: bool,
    /// How many first messages are sent there
    #[arg(long, default_value_t = 2000, requires = "public")]
    messages: usize,
}

struct Bench {
    testbed: Testbed,
    network: StockNetwork,
    owner: Account,
    publishers: Stock,
}

pub async fn run(Options { partitions, seconds, own_holders: own_holder_count, public, messages }: Options) {
    if public {
        return crate::public::run(partitions, messages).await;
    }
    let (long, short) = (Duration::from_secs(seconds), Duration::from_secs(seconds / 6));
    let testbed = Testbed::start().await;
    let owner = testbed.sdk.new_account().await;
    let shared = owner.create_open_streams(&testbed, "shared", 1, 1).await;
    let count = partitions / PARTITIONS_PER_STREAM as usize;
    let streams = owner.create_open_streams(&testbed, "idle", count, PARTITIONS_PER_STREAM).await;
    let network = StockNetwork::start(&testbed, shared[0].parse::<StreamId>().expect("the id is valid").part(0)).await;
    let mut bench = Bench { publishers: new_process(&testbed), testbed, network, owner };

    let stock_cost = bench.stock_cost(short).await;

    let like_the_stock_node = &streams[..STOCK_PARTITIONS / PARTITIONS_PER_STREAM as usize];
    bench.serve_beside_cluster(&[&shared, like_the_stock_node].concat(), short).await;

    // One member holds them all, where each of three would hold two thirds.
    let mut provider = Provider::configure(&bench.testbed, 1, Transport::Tls).await;
    provider.set("POMBAL_LOG", "warn");
    provider.set("POMBAL_QUOTA__OWNER_PARTITIONS", &partitions.to_string());
    provider.register(&provider.urls()).await;
    provider.start().await;
    let (mut assigned, mut costs, mut own_holders) = (0, Vec::new(), Vec::new());
    for (step, length) in [(count / 10, short), (count / 4, short), (count, long)] {
        while step == count && own_holders.len() < own_holder_count {
            own_holders.push(Publisher::start(&bench.testbed).await);
            sleep(Duration::from_millis(500)).await;
        }
        let new = &streams[std::mem::replace(&mut assigned, step)..step];
        bench.owner.assign(&bench.testbed, new, &provider).await;
        costs.push(bench.hold(&provider.members[0], new, step * PARTITIONS_PER_STREAM as usize, length).await);
    }
    let (least, most) = (costs[0], costs[2]);
    println!("\nten times the partitions cost {:.1} times the processor time (target: at most 10)", most / least);
    let ratio = stock_cost / (most / partitions as f64);
    println!("an idle partition costs a stock node {ratio:.0} times what it costs a member (target: at least 20)");
}

fn report(phase: &str, Service { lookups, first_deliveries, deliveries }: &Service) {
    println!("\n{phase}\n  stock lookups: {lookups}");
    println!("  stock first deliveries: {first_deliveries}\n  stock deliveries: {deliveries}");
}

impl Bench {
    /// The share of a core that one idle partition adds to a stock node.
    async fn stock_cost(&mut self, length: Duration) -> f64 {
        let node = new_node(&self.testbed).await;
        let mut cores = Vec::new();
        for partitions in [0, STOCK_PARTITIONS] {
            for _ in 0..partitions {
                node.ask::<()>("join", NODE, &unused_partition()).await;
                sleep(Duration::from_millis(40)).await;
            }
            sleep(SETTLING).await;
            let (start, before) = (Instant::now(), node.processor_time());
            let service = self.network.observe(&self.testbed, length).await;
            let share = (node.processor_time() - before).div_duration_f64(start.elapsed());
            report(&format!("without Pombal, and a stock node in {partitions} idle partitions"), &service);
            println!("  that node: {:.1}% of a core", share * 100.0);
            cores.push(share);
        }
        (cores[1] - cores[0]) / STOCK_PARTITIONS as f64
    }

    /// Joining is reported apart, because its lookups take all the processor time that the stock nodes get on one machine.
    async fn serve_beside_cluster(&mut self, streams: &[String], length: Duration) {
        let cluster = Provider::launch(&self.testbed, 3, Transport::Tls).await;
        self.owner.assign(&self.testbed, streams, &cluster).await;
        let service = self.network.observe(&self.testbed, length).await;
        report(&format!("while three members join {STOCK_PARTITIONS} idle partitions and the shared one"), &service);

        for member in &cluster.members {
            Wait::since(Instant::now(), JOIN_TIMEOUT).until_joined(member, 1).await;
        }
        sleep(SETTLING).await;
        report("after they have joined", &self.network.observe(&self.testbed, length).await);
    }

    /// Returns the member's share of a core, which includes the first messages and all its other work.
    async fn hold(&mut self, member: &Member, new_streams: &[String], partitions: usize, length: Duration) -> f64 {
        let start = Instant::now();
        let surveys = async |outcome| {
            member.metric("pombal_overlay_surveys_total", &format!("outcome=\"{outcome}\"")).await.expect("no metrics")
        };
        let (_, joining) = Wait::since(start, JOIN_TIMEOUT).until_joined(member, partitions).await;
        let count_surveys = async || [surveys("listed").await, surveys("not_listed").await, surveys("no_answer").await];
        let surveys_before = count_surveys().await;

        let stores = async || {
            member.metric("pombal_overlay_announcements_total", "outcome=\"stored\"").await.expect("no metrics")
        };
        let (stores_before, stock_before) = (stores().await, self.network.mean_processor_time());
        let (start, before) = (Instant::now(), member.processor_time());
        let sending = send_first_messages(&self.publishers, &self.owner, new_streams, length);
        let (service, sent) = tokio::join!(self.network.observe(&self.testbed, length), sending);
        let elapsed = start.elapsed();
        let cores = (member.processor_time() - before).div_duration_f64(elapsed);
        let stock_cores = (self.network.mean_processor_time() - stock_before).div_duration_f64(elapsed);
        let store_rate = (stores().await - stores_before) as f64 / elapsed.as_secs_f64();

        let mut stored = 0;
        for Note { stream, partition, .. } in &sent {
            stored += member.history(stream, *partition).await.expect("cannot read").messages.len();
        }
        let peak = member.peak_resident_bytes().expect("the member has exited") >> 20;
        report(&format!("with one member in {partitions} partitions, for {} s", length.as_secs()), &service);
        println!("  a stock holder: {:.1}% of a core", stock_cores * 100.0);
        println!("  the member: joined in {joining:.0} s, {:.1}% of a core, {peak} MiB at the peak", cores * 100.0);
        println!("  entries stored: {store_rate:.0}/s");
        let surveys_after = count_surveys().await;
        let [listed, unlisted, unanswered] = [0, 1, 2].map(|outcome| surveys_after[outcome] - surveys_before[outcome]);
        println!("  own entries read back: {listed} found, {unlisted} missing, {unanswered} unanswered");
        println!(
            "  first messages stored: {stored} of {}, {:.2}%",
            sent.len(),
            100.0 * stored as f64 / sent.len() as f64
        );
        cores
    }
}

/// From stock nodes without a server, one message to each of many random partitions.
async fn send_first_messages(publishers: &Stock, owner: &Account, streams: &[String], length: Duration) -> Vec<Note> {
    let mut cold: Vec<_> = streams.iter().flat_map(|id| (0..PARTITIONS_PER_STREAM).map(move |it| (id, it))).collect();
    cold.shuffle(&mut rand::rng());
    let (start, key, mut sent, mut lingering) = (Instant::now(), owner.signing_key(), Vec::new(), VecDeque::new());
    let stop = async |node: usize| publishers.call::<()>("stop", json!({ "node": node })).await;
    for batch in cold.chunks(MESSAGES_PER_PUBLISHER).take_while(|_| start.elapsed() + LINGER < length) {
        let node = publishers.start_serverless().await;
        for &(stream, partition) in batch {
            let note = Note::json(stream, partition, json!({}));
            publishers.broadcast(node, &note.sign(&key)).await;
            sent.push(note);
            sleep(MESSAGE_PAUSE).await;
            if let Some((old, _)) = lingering.pop_front_if(|(_, end)| *end < Instant::now()) {
                stop(old).await;
            }
        }
        lingering.push_back((node, Instant::now() + LINGER));
    }
    for (node, end) in lingering {
        tokio::time::sleep_until(end.into()).await;
        stop(node).await;
    }
    sent
}
