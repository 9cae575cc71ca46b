//! What a provider of many channels costs, beside one of a tenth as many.
//!
//! One member holds all partitions, where each of three would hold two thirds. Peers of ours hold its entries, since stock
//! nodes on one machine cannot keep up.

use std::time::{Duration, Instant};

use futures::future::join_all;
use pombal_tests::{
    Account, Member, Provider, Testbed, exports,
    publisher::{DAY, Publisher, now},
    rpc_proxy::RpcProxy,
};
use rand::seq::IndexedRandom;
use tokio::time::sleep;

use crate::{
    Options,
    client::MIB,
    dataset::{TEXT_BYTES, note, sign_all},
    gauges::Wait,
    report::{Report, Target},
};

const STREAMS_PER_CHANNEL: usize = 3;
const PARTITIONS_PER_CHANNEL: usize = 18;
const HOLDERS: usize = 24;
const GROWTH: usize = 10;
/// Every entry is stored again in this time.
const STEADY_TIME: Duration = Duration::from_secs(45);
const FIRST_MESSAGES: usize = 100;
const STEP_TIMEOUT: Duration = Duration::from_secs(1800);
/// The default of `memory.limit`.
const MEMORY_LIMIT_MIB: f64 = 1024.0;

/// A name, a unit and a figure.
type Cost = (&'static str, &'static str, f64);

struct Site<'a> {
    testbed: &'a Testbed,
    rpc: RpcProxy,
    provider: Provider,
    account: Account,
    publisher: Publisher,
}

impl Site<'_> {
    fn member(&self) -> &Member {
        &self.provider.members[0]
    }

    /// The member is stopped meanwhile, so that it finds them all at once.
    async fn grow(&mut self, added: usize, channels: usize) -> Vec<Cost> {
        self.account.create_many_channels(self.testbed, added, &self.provider).await;
        let (start, calls) = (Instant::now(), self.rpc.calls());
        self.provider.start().await;
        let streams = (channels * STREAMS_PER_CHANNEL) as f64;
        let found = Wait::since(start, STEP_TIMEOUT)
            .until(self.member(), "pombal_streams_assigned", |count| count == streams)
            .await;
        let is_settled = async || self.member().metric("pombal_backfill_streams", "state=\"complete\"").await;
        while !is_settled().await.is_ok_and(|count| count as f64 == streams) {
            assert!(start.elapsed() < STEP_TIMEOUT, "some streams' other providers are never looked for");
            sleep(Duration::from_millis(250)).await;
        }
        let for_each_added = |cost: f64| cost * channels as f64 / added as f64;
        vec![
            ("finding new channels", "s", for_each_added(found)),
            ("that, and looking for their other providers", "s", for_each_added(start.elapsed().as_secs_f64())),
            ("the RPC calls for both", "calls", for_each_added((self.rpc.calls() - calls) as f64)),
        ]
    }

    async fn restart(&mut self, channels: usize) -> Vec<Cost> {
        self.provider.members[0].stop().await;
        let (start, partitions) = (Instant::now(), channels * PARTITIONS_PER_CHANNEL);
        self.provider.start().await;
        let (member, ready) = (self.member(), start.elapsed().as_secs_f64());
        let (announced, searched) = Wait::since(start, STEP_TIMEOUT).until_joined(member, partitions).await;
        vec![
            ("start-up", "s", ready),
            ("the time until all partitions are announced", "s", announced),
            ("the time until all are searched for publishers", "s", searched),
        ]
    }

    async fn idle(&self) -> Vec<Cost> {
        let (start, used, calls) = (Instant::now(), self.member().processor_time(), self.rpc.calls());
        sleep(STEADY_TIME).await;
        vec![
            (
                "idle processor time",
                "% of a core",
                100.0 * (self.member().processor_time() - used).div_duration_f64(start.elapsed()),
            ),
            ("idle RPC calls", "a minute", (self.rpc.calls() - calls) as f64 * 60.0 / start.elapsed().as_secs_f64()),
        ]
    }

    async fn partitions(&self) -> Vec<(String, u32)> {
        let listing = self.member().report("streams", &[]).await;
        let of_stream = |stream: &serde_json::Value| {
            let id = stream["id"].as_str().expect("no id").to_owned();
            (0..stream["partitions"].as_u64().expect("no count") as u32).map(move |partition| (id.clone(), partition))
        };
        listing["streams"].as_array().expect("no streams").iter().flat_map(of_stream).collect()
    }

    /// Every partition has a row that is due.
    async fn expire(&self, partitions: &[(String, u32)]) -> Vec<Cost> {
        // Time enough for the import, which would refuse rows that have expired.
        let due_at = now() + 5000 + partitions.len() as u64 / 3;
        let row = |number: usize| note(&partitions[number].0, partitions[number].1, due_at - DAY, TEXT_BYTES);
        let (member, key) = (self.member(), self.account.signing_key());
        let others = member.gauge("pombal_stored_rows").await.expect("no metrics");
        exports::import(member, sign_all(partitions.len(), &key, row)).await;
        let all = others + partitions.len() as f64;
        Wait::since(Instant::now(), STEP_TIMEOUT).until(member, "pombal_stored_rows", |rows| rows == all).await;
        sleep(Duration::from_millis(due_at.saturating_sub(now()) + 2000)).await;
        // Retention goes by the chain's time too.
        self.testbed.sdk.mine(1).await;
        let calls = self.rpc.calls();
        Wait::since(Instant::now(), STEP_TIMEOUT).until(member, "pombal_stored_rows", |rows| rows < all).await;
        let took =
            Wait::since(Instant::now(), STEP_TIMEOUT).until(member, "pombal_stored_rows", |rows| rows == others).await;
        vec![
            ("a retention run with every partition due", "s", took),
            ("its RPC calls", "calls", (self.rpc.calls() - calls) as f64),
        ]
    }

    /// Returns how many were stored.
    async fn send_first_messages(&self, partitions: &[(String, u32)]) -> usize {
        let open: Vec<_> = partitions.iter().filter(|(id, _)| !id.ends_with("-3")).collect();
        let (member, key) = (self.member(), self.account.signing_key());
        let send = async |(id, partition): &&(String, u32)| {
            self.publisher.publish(&note(id, *partition, now(), TEXT_BYTES), &key).await;
            sleep(Duration::from_secs(5)).await;
            member.messages(id, *partition).await.expect("cannot read").len().min(1)
        };
        join_all(open.choose_multiple(&mut rand::rng(), FIRST_MESSAGES).map(send)).await.iter().sum()
    }

    /// Also returns the peak memory in MiB, and how many first messages were stored.
    async fn measure(&mut self, added: usize, channels: usize) -> (Vec<Cost>, f64, usize) {
        let peak = |site: &Site| site.member().peak_resident_bytes().expect("the member has exited") as f64 / MIB;
        let mut costs = self.grow(added, channels).await;
        let first_peak = peak(self);
        costs.extend(self.restart(channels).await);
        let partitions = self.partitions().await;
        costs.extend(self.expire(&partitions).await);
        costs.extend(self.idle().await);
        let stored = self.send_first_messages(&partitions).await;
        let peak = peak(self).max(first_peak);
        costs.push(("peak memory", "MiB", peak));
        self.provider.members[0].stop().await;
        (costs, peak, stored)
    }
}

pub async fn run(testbed: &Testbed, options: &Options, report: &mut Report) {
    let entry_point = Publisher::start_as_entry_point(testbed).await;
    let mut holders = Vec::new();
    while holders.len() < HOLDERS {
        holders.push(Publisher::start_beside(testbed, &entry_point).await);
    }
    let (rpc, (node_id, url)) = (RpcProxy::start(testbed).await, entry_point.address());
    let mut provider = Provider::behind(testbed, 1, &rpc).await;
    for (variable, value) in [
        ("POMBAL_OVERLAY__ENTRY_POINTS", format!(r#"[{{ node_id = "{node_id}", url = "{url}" }}]"#).as_str()),
        ("POMBAL_LOG", "warn"),
        // As on Polygon.
        ("POMBAL_CHAIN__POLL_INTERVAL", "3s"),
        ("POMBAL_CHAIN__CALLS_PER_SECOND", "15"),
        ("POMBAL_RETENTION__INTERVAL", "20s"),
    ] {
        provider.set(variable, value);
    }
    let (account, publisher) = (testbed.sdk.new_account().await, Publisher::start_beside(testbed, &entry_point).await);
    let mut site = Site { testbed, rpc, provider, account, publisher };

    let (many, few) = (options.many_channels, options.many_channels / GROWTH);
    let (small, ..) = site.measure(few, few).await;
    let (large, peak, stored) = site.measure(many - few, many).await;
    for ((name, unit, large), (.., small)) in large.into_iter().zip(small) {
        report.ratio(
            &format!("{many} channels, to {few}: {name}"),
            unit,
            Target::AtMost(GROWTH as f64),
            [(large, small)],
        );
    }
    report.value(&format!("{many} channels: peak memory, MiB"), Target::AtMost(MEMORY_LIMIT_MIB), peak);
    let all = Target::AtLeast(FIRST_MESSAGES as f64);
    report.value(&format!("{many} channels: of {FIRST_MESSAGES} first messages, those stored"), all, stored as f64);
}
