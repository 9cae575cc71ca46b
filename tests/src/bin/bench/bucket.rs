//! Cold files from MinIO behind a front that adds a delay, beside fetching them straight from there; and what a bucket is asked.

use std::time::{Duration, Instant};

use http::Method;
use pombal_tests::{
    Provider, Testbed, Transport, data_path, eventually, exports,
    faults::figure,
    holds,
    pombo::{Channel, Kind, Role},
    publisher::{DAY, now},
    s3::{Call, Front, Manners, Prefix, S3},
};
use tokio::time::sleep;

use crate::{
    Options,
    client::{Connection, MIB, get},
    dataset::{CHUNK_BYTES, Trio, note, sign_all},
    report::{Report, Target},
};

const DELAY: Duration = Duration::from_millis(30);
const FILE_CHUNKS: usize = (50 << 20) / CHUNK_BYTES + 1;
/// With the first, a GiB.
const MORE_FILES: u32 = 19;
/// Longer than the minute after which the search for assignments is committed.
const IDLE: Duration = Duration::from_secs(75);

pub async fn run(testbed: &Testbed, options: &Options, report: &mut Report) {
    let s3 = S3::start(testbed.folder()).await;
    let (prefix, front) =
        (s3.prefix("bench"), Front::start(&s3, Manners { delay: DELAY, ..Manners::default() }, 0).await);
    let mut provider = Provider::configure(testbed, 3, Transport::Tls).await;
    provider.register(&provider.urls()).await;
    prefix.give_to(&mut provider, &front.address, "40s");
    provider.start().await;
    let trio = Trio(provider);
    let (owner, first) = (testbed.sdk.new_account().await, now() - DAY);
    let stream = Channel::stored_by(testbed, &trio.0, &owner, Kind::Open).await.stream(Role::Messages);
    let (member, key) = (trio.follower().await, owner.signing_key());
    let mut stored = 0;
    let mut store = async |partition, files: std::ops::Range<u32>| {
        for file in files {
            let first = first + u64::from(file) * 1000;
            let chunks =
                sign_all(FILE_CHUNKS, &key, |number| note(&stream, partition, first + number as u64, CHUNK_BYTES));
            stored += chunks.iter().map(|chunk| chunk.len() as u64).sum::<u64>();
            exports::import(member, chunks).await;
        }
        sleep(Duration::from_secs(30)).await;
        let is_settled = async || {
            holds!([figure(member, "cold_bytes").await?, figure(member, "object_bytes").await?] == [stored; 2])
        };
        eventually("every chunk is cold, and in one object", is_settled).await;
        stored
    };
    store(3, 0..1).await;

    let (objects, direct) = (prefix.list("objects").await, Prefix::at(&front.address, "bench"));
    let mut reader = Connection::open(&testbed.http, &member.url).await;
    let path = data_path(&stream, 3, "from?fromTimestamp=0&format=raw");
    s3.prefix("whole").put("file", reader.body(get(&path)).await).await;
    let whole = Prefix::at(&front.address, "whole");
    let (mut first_bytes, mut to_objects, mut to_whole, mut gets) = (Vec::new(), Vec::new(), Vec::new(), 0);
    for _ in 0..options.rounds.max(5) {
        front.take_calls();
        let (start, mut first_byte, mut bytes) = (Instant::now(), None, 0);
        let take = |piece: bytes::Bytes| {
            first_byte.get_or_insert(start.elapsed());
            bytes += piece.len();
        };
        reader.send(get(&path), take).await.expect("a request failed");
        let rate = |start: Instant| bytes as f64 / MIB / start.elapsed().as_secs_f64();
        let ours = rate(start);
        gets = front.take_calls().iter().filter(|call| call.path.contains("/objects/")).count();
        first_bytes.extend(first_byte);

        let start = Instant::now();
        for (name, _) in &objects {
            direct.drain(name).await;
        }
        to_objects.push((ours, rate(start)));
        let start = Instant::now();
        whole.drain("file").await;
        to_whole.push((ours, rate(start)));
    }
    let slowest = first_bytes.into_iter().max().unwrap_or_default();
    report.value(
        "A cold 50 MiB file, 30 ms away: the slowest first byte, ms",
        Target::AtMost(150.0),
        1e3 * slowest.as_secs_f64(),
    );
    report.ratio("That file, to fetching its objects in turn", "MiB/s", Target::AtLeast(0.7), to_objects);
    report.ratio("That file, to fetching it as one object", "MiB/s", Target::AtLeast(0.7), to_whole);
    report.value("Requests to the bucket for that file", Target::None, gets as f64);

    front.take_calls();
    let before = figure(member, "cold_bytes").await.expect("it has no bucket");
    let gibs = (store(4, 1..1 + MORE_FILES).await - before) as f64 / MIB / 1024.0;
    sleep(Duration::from_secs(10)).await;
    let calls = front.take_calls();
    for (name, method) in [("Writes", Method::PUT), ("Listings and reads", Method::GET), ("Deletes", Method::DELETE)] {
        let count = calls.iter().filter(|call| call.method == method).count();
        report.value(&format!("{name} for each GiB that is stored and goes cold"), Target::None, count as f64 / gibs);
    }
    testbed.sdk.mine(10).await;
    sleep(IDLE).await;
    let calls = front.take_calls();
    report.value(
        "Writes to the bucket in 75 idle seconds",
        Target::AtMost(0.0),
        calls.iter().filter(|it| Call::is_write(it)).count() as f64,
    );
    report.value("Other requests meanwhile", Target::None, calls.iter().filter(|it| !it.is_write()).count() as f64);
}
