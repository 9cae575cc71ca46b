//! How many first messages a member stores on a network like the public one.

mod delay;
mod network;

use std::time::{Duration, Instant};

use futures::{StreamExt, future::join_all, stream};
use pombal_proto::{SigningKey, StreamId, StreamPart};
use pombal_tests::{Member, Provider, Testbed, Transport, free_port, publisher::Note, stock::Stock};
use rand::seq::SliceRandom;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde_json::json;
use tokio::time::sleep;

use self::{
    delay::{DELAYS, Relay},
    network::{CHURN_INTERVAL, PublicNetwork},
};
use crate::gauges::Wait;

const PARTITIONS_PER_STREAM: u32 = 100;
/// One message in this many is from a publisher that joined before the member.
const EARLY_SHARE: usize = 10;
/// By then a stock node has stopped looking for other members.
const HEAD_START: Duration = Duration::from_secs(70);
const MESSAGES_PER_PUBLISHER: usize = 20;
const PUBLISHERS_AT_ONCE: usize = 5;
const MESSAGE_PAUSE: Duration = Duration::from_millis(700);
/// A stock node holds a message back for ten seconds while it has no neighbour.
const LINGER: Duration = Duration::from_secs(12);
const JOIN_TIMEOUT: Duration = Duration::from_secs(1800);

pub async fn run(partitions: usize, messages: usize) {
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).expect("cannot raise the limit on open files");
    let testbed = Testbed::start().await;
    let owner = testbed.sdk.new_account().await;
    let count = partitions / PARTITIONS_PER_STREAM as usize;
    let streams = owner.create_open_streams(&testbed, "idle", count, PARTITIONS_PER_STREAM).await;
    let ids = streams.iter().map(|id| id.parse::<StreamId>().expect("the id is valid"));
    let mut parts: Vec<_> = ids.flat_map(|id| (0..PARTITIONS_PER_STREAM).map(move |it| id.part(it))).collect();
    parts.shuffle(&mut rand::rng());
    let (early, late) = parts[..messages].split_at(messages / EARLY_SHARE);

    let mut network = PublicNetwork::start(&testbed).await;
    println!("{}", network.describe());
    println!("{DELAYS:?} of delay each way, and a node replaced every {CHURN_INTERVAL:?}");
    let mut provider = Provider::configure(&testbed, 1, Transport::Plain).await;
    provider.register(&provider.urls()).await;
    owner.assign(&testbed, &streams, &provider).await;
    let (public_port, entry_point) = (free_port(), &network.entry_point);
    let own_port = provider.members[0].url.rsplit(':').next().and_then(|port| port.parse().ok()).expect("no port");
    let _relay = Relay::start(public_port, own_port).await;
    provider.set("POMBAL_LOG", "warn");
    provider.set("POMBAL_QUOTA__OWNER_PARTITIONS", &partitions.to_string());
    provider.set("POMBAL_API__PUBLIC_URL", &format!("http://127.0.0.1:{public_port}"));
    let entry_points = format!(r#"[{{ node_id = "{}", url = "{}" }}]"#, entry_point.node_id, entry_point.endpoint);
    provider.set("POMBAL_OVERLAY__ENTRY_POINTS", &entry_points);

    let (early_publishers, late_publishers, key) = (network.new_process(), network.new_process(), owner.signing_key());
    let measuring = async {
        let mut early_nodes = Vec::new();
        for batch in early.chunks(MESSAGES_PER_PUBLISHER) {
            let node = early_publishers.start_serverless().await;
            for part in batch {
                early_publishers.ask::<()>("join", node, part).await;
                sleep(MESSAGE_PAUSE / 4).await;
            }
            early_nodes.push((node, batch));
        }
        sleep(HEAD_START).await;
        provider.start().await;
        let member = &provider.members[0];
        let (announced, searched) = Wait::since(Instant::now(), JOIN_TIMEOUT).until_joined(member, parts.len()).await;
        println!("{} partitions announced after {announced:.0} s", parts.len());
        println!("and searched for publishers that came first after {searched:.0} s");

        let (start, before) = (Instant::now(), member.processor_time());
        join_all(early_nodes.into_iter().map(|(node, batch)| publish(&early_publishers, node, batch, &key))).await;
        report("from publishers that came first", count_stored(member, early).await, early.len());
        let publish_as_newcomer = async |batch| {
            publish(&late_publishers, late_publishers.start_serverless().await, batch, &key).await;
        };
        stream::iter(late.chunks(MESSAGES_PER_PUBLISHER))
            .for_each_concurrent(PUBLISHERS_AT_ONCE, publish_as_newcomer)
            .await;
        let cores = (member.processor_time() - before).div_duration_f64(start.elapsed());
        report("from publishers that came later", count_stored(member, late).await, late.len());
        report("in all (target: 99.9%)", count_stored(member, &parts[..messages]).await, messages);
        report_member(member, cores).await;
    };
    tokio::select! {
        () = measuring => {}
        () = network.churn() => {}
    }
}

/// One message to each partition. The node then stops.
async fn publish(publishers: &Stock, node: usize, parts: &[StreamPart], key: &SigningKey) {
    for part in parts {
        publishers.broadcast(node, &Note::json(part.stream.as_str(), part.partition, json!({})).sign(key)).await;
        sleep(MESSAGE_PAUSE).await;
    }
    sleep(LINGER).await;
    publishers.call::<()>("stop", json!({ "node": node })).await;
}

async fn count_stored(member: &Member, parts: &[StreamPart]) -> usize {
    let mut stored = 0;
    for part in parts {
        stored += member.history(part.stream.as_str(), part.partition).await.expect("cannot read").messages.len();
    }
    stored
}

fn report(which: &str, stored: usize, sent: usize) {
    println!("first messages stored {which}: {stored} of {sent}, {:.2}%", 100.0 * stored as f64 / sent as f64);
}

async fn report_member(member: &Member, cores: f64) {
    let peak = member.peak_resident_bytes().expect("the member has exited") >> 20;
    let connections = member.gauge("pombal_overlay_connections").await.expect("no metrics");
    println!("the member: {:.1}% of a core, {peak} MiB at the peak, {connections} connections", cores * 100.0);
    for name in ["surveys", "samples"] {
        let mut counts = Vec::new();
        for outcome in ["listed", "not_listed", "no_answer"] {
            let count = member.metric(&format!("pombal_overlay_{name}_total"), &format!("outcome=\"{outcome}\"")).await;
            counts.push(format!("{} {outcome}", count.expect("no metrics")));
        }
        println!("its {name}: {}", counts.join(", "));
    }
}
