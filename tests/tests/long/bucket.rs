//! A provider that has outgrown its disks, and then loses them.

use std::{
    cell::RefCell,
    collections::BTreeSet,
    time::{Duration, Instant},
};

use pombal_proto::keccak256;
use pombal_tests::{
    Bulk, Journal, Member, Protocol, Provider, SmallDisk, Testbed, Transport, data_path, disk_bytes, eventually_within,
    faults::figure,
    holds,
    publisher::{Note, Publisher, now},
    s3::{Contents, S3},
};
use serde_json::{Value, json};
use tokio::time::sleep;

use crate::{CHUNK_BYTES, MIB, TRANSFER_TIMEOUT};

const DISK_BYTES: u64 = 2 << 30;
const MEMORY_LIMIT_MIB: f64 = 512.0;
/// For this long a read may keep payloads that have gone cold on a disk that is short of space.
const READ_TIME_WHEN_SHORT: Duration = Duration::from_secs(60);

async fn timestamps(member: &Member, stream: &str, from: u64) -> anyhow::Result<BTreeSet<u64>> {
    let path = data_path(stream, 0, &format!("from?fromTimestamp={from}&format=metadata"));
    let rows: Vec<Value> = member.get(Protocol::Http1, &path).await?.json()?;
    Ok(rows.iter().map(|row| row["timestamp"].as_u64().unwrap()).collect())
}

/// Reads at most `count` of the messages.
async fn assert_equal(bulk: &Bulk, member: &Member, count: usize) {
    let (mut start, mut download) = (Instant::now(), bulk.download(member, Protocol::Http1).await);
    for (index, hash) in bulk.hashes.iter().enumerate().take(count) {
        let mut message = download.next_message().await;
        if message.is_err() && start.elapsed() > READ_TIME_WHEN_SHORT && member.log().contains("outlived the rows") {
            println!("the member cut the read off at message {index}, to free its disk");
            member.clear_log();
            (start, download) = (Instant::now(), bulk.download_from(index, member, Protocol::Http1).await);
            message = download.next_message().await;
        }
        let message = message.expect("the transfer broke");
        assert_eq!(message.map(|message| keccak256(&message)), Some(*hash), "message {index} differs");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn twenty_gigabytes_fit_disks_of_two_and_outlast_them() {
    let history_bytes = std::env::var("HISTORY_GIB").map_or(20, |gib| gib.parse::<usize>().unwrap()) << 30;
    let testbed = Testbed::start().await;
    let s3 = S3::start(testbed.folder()).await;
    let prefix = s3.prefix("large");
    let mut provider = Provider::configure(&testbed, 3, Transport::Plain).await;
    provider.register(&provider.urls()).await;
    // Nothing gets this old. Payloads go cold because the disks fill.
    prefix.give_to(&mut provider, &s3.address, "1d");
    provider.set("POMBAL_MEMORY__LIMIT", &format!("{MEMORY_LIMIT_MIB}MiB"));
    provider.set("POMBAL_RETENTION__INTERVAL", "5s");
    let mut disks = Vec::new();
    for member in &provider.members {
        disks.push(SmallDisk::create(&member.data_dir(), DISK_BYTES).await);
    }
    provider.start().await;

    // No provider can take messages faster than its bucket does, for longer than its disks last.
    let little_is_left = async || holds!(figure(&provider.members[0], "unshipped_bytes").await? < 200 << 20);
    let keeps_up = async || eventually_within(TRANSFER_TIMEOUT, "the bucket keeps up", &little_is_left).await;
    let (start, first) = (Instant::now(), now() - 10 * pombal_tests::publisher::DAY);
    let bulk = Bulk::publish_paced(&testbed, &provider, history_bytes, first, keeps_up).await;
    let rate = |start: Instant| history_bytes as f64 / MIB / start.elapsed().as_secs_f64();
    println!("stored {} GiB at {:.0} MiB/s", history_bytes >> 30, rate(start));
    let start = Instant::now();
    assert_equal(&bulk, &provider.members[1], usize::MAX).await;
    let peaks: Vec<f64> = provider.members.iter().map(|it| it.peak_resident_bytes().unwrap() as f64 / MIB).collect();
    println!("read all of it back at {:.0} MiB/s; peak MiB: {peaks:.0?}", rate(start));
    assert!(peaks.iter().all(|&peak| peak < MEMORY_LIMIT_MIB));

    provider.members[2].kill();
    disks[2].empty();
    let start = Instant::now();
    provider.start().await;
    provider.wait_for_voters(&[0, 1, 2]).await;
    let (took, copied) = (start.elapsed(), disk_bytes(&provider.members[2].data_dir().join("segments")));
    let cold = figure(&provider.members[2], "cold_bytes").await.unwrap();
    let warm = (bulk.hashes.len() * (CHUNK_BYTES + 1024)) as u64 - cold;
    println!(
        "replaced a member in {took:.1?}; it copied {:.0} MiB, and {:.0} MiB were not cold",
        copied as f64 / MIB,
        warm as f64 / MIB
    );
    assert!(took < Duration::from_secs(30) && copied <= warm);
    assert_equal(&bulk, &provider.members[2], 1000).await;

    let journal = Journal::assign(&testbed, &provider, Publisher::start(&testbed).await).await;
    lose_every_disk_under_load(&mut provider, &disks, &journal).await;
    let member = &provider.members[1];
    assert_equal(&bulk, member, 1000).await;

    let key = provider.account.signing_key();
    let names = async || BTreeSet::from_iter(prefix.list("objects").await.into_iter().map(|(name, _)| name));
    let start = Instant::now();
    member.run("erase", &[&bulk.stream, "--at", &first.to_string(), "--yes"]).await.unwrap();
    member.run("compact", &[]).await.unwrap();
    let (took, mut found) = (start.elapsed(), [0, 0]);
    for name in names().await {
        for payload in Contents::of_object(&prefix, &key, &name).await {
            let timestamp = pombal_proto::Message::parse(payload).unwrap().timestamp;
            (0..2).filter(|&place| timestamp == first + place as u64).for_each(|place| found[place] += 1);
        }
    }
    println!("erased a cold message in {took:.1?}; objects hold it {} times, and its neighbour {}", found[0], found[1]);
    assert_eq!(found, [0, 1]);
    let index_bytes = prefix.bytes("").await - prefix.bytes("objects").await;
    println!("the copy of the index has {} bytes for each chunk", index_bytes / bulk.hashes.len() as u64);

    let (start, before) = (Instant::now(), prefix.bytes("").await);
    bulk.owner.set_metadata(&bulk.stream, json!({ "partitions": 1, "storageDays": 1 })).await;
    let after = eventually_within(TRANSFER_TIMEOUT, "the bucket shrinks", async || {
        sleep(Duration::from_secs(2)).await;
        let bytes = prefix.bytes("").await;
        holds!(bytes < before - history_bytes as u64 / 100 * 99).map(|()| bytes)
    })
    .await;
    println!(
        "the bucket shrank from {:.0} to {:.0} MiB in {:.0?}",
        before as f64 / MIB,
        after as f64 / MIB,
        start.elapsed()
    );
    member.run("verify", &[]).await.unwrap();
}

async fn lose_every_disk_under_load(provider: &mut Provider, disks: &[SmallDisk], journal: &Journal) {
    let Journal { stream, key, publisher, .. } = journal;
    publisher.join(stream, 0, 2).await;
    let (sent, mut erased) = (RefCell::new(Vec::new()), BTreeSet::new());
    let chunk = journal.note(CHUNK_BYTES).content;
    let load = async {
        for number in 0.. {
            let note = Note::binary(stream, 0, chunk.slice(..if number % 2 == 0 { CHUNK_BYTES } else { 400 }));
            publisher.publish(&note, key).await;
            sent.borrow_mut().push(note.timestamp);
            sleep(Duration::from_millis(10)).await;
        }
    };
    let takedowns = async {
        sleep(Duration::from_secs(15)).await;
        let member = &provider.members[0];
        erased.extend(sent.borrow()[10..20].to_vec());
        let targets: Vec<_> = erased.iter().map(|&timestamp| (timestamp, 0)).collect();
        member.purge(key, stream, 0, &targets).await.unwrap().ok().unwrap();
        member.run("block", &["spammer.eth", "--yes"]).await.unwrap();
        sleep(Duration::from_secs(10) + Duration::from_millis(rand::random_range(0..3000))).await;
    };
    tokio::select! {
        () = takedowns => {}
        () = load => {}
    }
    provider.kill();
    let (lost_at, start) = (now(), Instant::now());
    // It would offer its last messages again.
    publisher.stop().await;
    disks.iter().for_each(SmallDisk::empty);

    provider.members[0].run("restore", &["--from-bucket"]).await.unwrap();
    provider.start().await;
    let restored = timestamps(&provider.members[2], stream, 0).await.unwrap();
    let (took, newest) = (start.elapsed(), *restored.last().unwrap());
    println!("served again {took:.1?} after the loss of every disk, without the last {} ms", lost_at - newest);
    assert!(took < Duration::from_secs(60) && lost_at - newest <= 10_000);
    // Two listeners may commit neighbouring messages in either order, so the very end can be ragged.
    let expected = sent.take().into_iter().filter(|it| *it < newest - 1000 && !erased.contains(it));
    assert!(restored.iter().copied().filter(|it| *it < newest - 1000).eq(expected), "it does not show one moment");
    let all = provider.members[1].get(Protocol::Http1, &data_path(stream, 0, "from?fromTimestamp=0&format=raw")).await;
    assert_eq!(all.unwrap().messages().unwrap().len(), restored.len());
    assert_eq!(provider.members[0].report("streams", &[]).await["blocked"], json!(["spammer.eth"]));
}
