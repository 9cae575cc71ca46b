//! Members in different places, beside etcd on the same wires. Clients are next to the member that they use.

use std::{cell::Cell, time::Duration};

use pombal_proto::SigningKey;
use pombal_tests::{
    Journal, Testbed, data_path,
    faults::{Network, Site},
    publisher::now,
    signed::Envelope,
    stream_path,
};
use tokio::time::{Instant, sleep};

use crate::{
    Options,
    client::{Connection, closed_loop, get},
    dataset::{TEXT_BYTES, Trio, note, sign_all},
    flood::flood,
    peers::Etcd,
    report::{Report, Target},
};

const ROUND_TRIP_MILLIS: u64 = 40;
const FAR_ROUND_TRIP_MILLIS: u64 = 150;
const QUIET_TIME: Duration = Duration::from_secs(30);
/// Enough that the round trips alone would allow twice the rate on loopback.
const IN_FLIGHT: usize = 4096;
const PER_SECOND_MAX: usize = 25_000;
const LAST: &str = "last?count=50";

fn set_round_trip(network: &Network, millis: u64) {
    (0..3).for_each(|host| network.delay(host, Duration::from_micros(millis * 500)));
}

/// The median milliseconds of one at a time.
async fn latency<W>(worker: &mut W, work: impl AsyncFn(&mut W)) -> f64 {
    closed_loop(std::slice::from_mut(worker), Duration::from_secs(1), work).await.1.percentile(50)
}

struct Ours {
    journal: Journal,
    /// A stream that only this key may read.
    private: (String, SigningKey),
    leader: Connection,
    follower: Connection,
}

impl Ours {
    /// Messages a second, until a follower serves them.
    async fn ingest(&mut self, time: Duration) -> f64 {
        let (Journal { stream, key, .. }, first) = (&self.journal, now() - 600_000);
        let count = PER_SECOND_MAX * time.as_secs() as usize;
        let messages = sign_all(count, key, |number| note(stream, 0, first + number as u64, TEXT_BYTES));
        flood(&self.journal, &mut self.follower, &messages, IN_FLIGHT, time).await
    }

    /// Until a follower serves a message; then a read on the leader, one on a follower, and a signed one there.
    async fn latencies(&mut self) -> [f64; 4] {
        let Ours { journal: Journal { stream, key, publisher, .. }, private, leader, follower } = self;
        let (totals, last) = (stream_path(stream, "metadata", 0), data_path(stream, 0, LAST));
        let rows = Cell::new(follower.rows(&totals).await.expect("the member does not answer"));
        let send = async |follower: &mut Connection| {
            publisher.publish(&note(stream, 0, now(), TEXT_BYTES), key).await;
            rows.set(rows.get() + 1);
            while follower.rows(&totals).await != Some(rows.get()) {}
        };
        let read = async |connection: &mut Connection| _ = connection.drain(get(&last)).await;
        let signed = async |connection: &mut Connection| {
            _ = connection.drain(Envelope::new(&private.1).read(&private.0, 0, LAST)).await
        };
        [
            latency(follower, send).await,
            latency(leader, read).await,
            latency(follower, read).await,
            latency(follower, signed).await,
        ]
    }
}

/// Its puts a second; one put; and a linearizable range on the quickest member, which is the leader, and on the slowest.
async fn measure_etcd(etcd: &Etcd, next: &Cell<usize>, time: Duration) -> (f64, [f64; 3]) {
    let put = async |(): &mut ()| etcd.put(next.replace(next.get() + 1), vec![7; 600].into()).await;
    let (rate, _) = closed_loop(&mut [(); IN_FLIGHT], time, put).await;
    let mut ranges = [0.0; 3];
    for (member, range) in ranges.iter_mut().enumerate() {
        *range = latency(&mut (), async |()| etcd.range(member, 50).await).await;
    }
    ranges.sort_by(f64::total_cmp);
    (rate, [latency(&mut (), put).await, ranges[0], ranges[2]])
}

pub async fn run(testbed: &Testbed, options: &Options, report: &mut Report) {
    let (Site { mut provider, mut network, rpc: _rpc, .. }, publisher) = Site::build(testbed, 3).await;
    let (journal, owner) = (Journal::assign(testbed, &provider, publisher).await, testbed.sdk.new_account().await);
    let private = owner.create_open_streams(testbed, "private", 1, 1).await.remove(0);
    owner.set_public(testbed, &private, false, false).await;
    owner.assign_one(testbed, &private, &provider).await;
    provider.start().await;
    let trio = Trio(provider);
    journal.publisher.join(&journal.stream, 0, 2).await;
    sleep(Duration::from_secs(2)).await;
    let (leader, follower) = (&trio.0.members[trio.0.leader().await], trio.follower().await);
    let (leader, follower) =
        tokio::join!(Connection::open(&testbed.http, &leader.url), Connection::open(&testbed.http, &follower.url));
    let mut ours = Ours { journal, private: (private, owner.signing_key()), leader, follower };

    let (mut rates, mut latencies) = (Vec::new(), Vec::new());
    for _ in 0..options.rounds {
        set_round_trip(&network, 0);
        let near = (ours.ingest(options.time()).await, ours.latencies().await);
        set_round_trip(&network, ROUND_TRIP_MILLIS);
        rates.push((ours.ingest(options.time()).await, near.0));
        latencies.push((ours.latencies().await, near.1));
    }

    set_round_trip(&network, FAR_ROUND_TRIP_MILLIS);
    let announcements = || trio.0.members[0].log().matches("the cluster has a leader").count();
    let (before, start) = (announcements(), Instant::now());
    while start.elapsed() < QUIET_TIME {
        ours.ingest(Duration::from_secs(1)).await;
        sleep(Duration::from_secs(3)).await;
    }
    let elections = announcements() - before;
    ours.journal.publisher.stop().await;
    drop(trio);

    set_round_trip(&network, ROUND_TRIP_MILLIS);
    let round_trip = network.measure_round_trip(0, 1).await.expect("the wire is broken").as_secs_f64() * 1e3;
    let (etcd, next, mut theirs) = (Etcd::start_on(Some(&mut network)).await, Cell::new(0), Vec::new());
    for _ in 0..options.rounds {
        theirs.push(measure_etcd(&etcd, &next, options.time()).await);
    }

    report.ratio("At 40 ms: ingest of 600 B, to loopback", "/s", Target::AtLeast(0.8), rates.clone());
    report.ratio(
        "At 40 ms: that, to etcd's puts",
        "/s",
        Target::None,
        rates.iter().zip(&theirs).map(|(ours, theirs)| (ours.0, theirs.0)),
    );
    let names =
        ["time until visible, to etcd's put", "a read on the leader, to etcd's", "a read on a follower, to etcd's"];
    for (index, name) in names.into_iter().enumerate() {
        let rounds = latencies.iter().zip(&theirs).map(|(ours, theirs)| (ours.0[index], theirs.1[index]));
        report.ratio(&format!("At 40 ms: {name}"), "ms", Target::None, rounds);
    }
    for (index, name, most) in
        [(1, "a read on the leader", 1.0), (2, "a read on a follower", 1.0), (3, "a signed read", 2.0)]
    {
        let rounds = latencies.iter().map(|(far, near)| (far[index] - near[index], round_trip));
        report.ratio(&format!("At 40 ms: round trips added to {name}"), "ms", Target::AtMost(most), rounds);
    }
    report.value("At 150 ms: changes of leader in 30 s of bursts", Target::AtMost(0.0), elections as f64);
}
