//! Promises that take gigabytes to check. `make test-long` runs them.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::Path,
    time::{Duration, Instant},
};

use pombal_proto::keccak256;
use pombal_tests::{
    Bulk, Protocol, Provider, Testbed, Transport,
    publisher::{DAY, now},
};
use serde_json::json;
use tokio::time::{interval, sleep};

const MIB: f64 = (1 << 20) as f64;
const HISTORY_BYTES: usize = 1 << 30;
const GROWTH_BYTES_MAX: u64 = 64 << 20;

/// Long enough for a server without back-pressure to read far more than the limit ahead.
const STALL: Duration = Duration::from_secs(10);
/// Holds the reader below 30 MiB/s.
const PAUSE_PER_MESSAGE: Duration = Duration::from_millis(8);

const EXPIRING_BYTES: usize = 2 << 30;
const SHRINK_PATIENCE: Duration = Duration::from_secs(600);

#[tokio::test]
async fn gigabyte_range_to_a_slow_reader_costs_under_64_mib_of_memory() {
    let testbed = Testbed::start().await;
    let mut provider = Provider::launch(&testbed, 1, Transport::Tls).await;
    let bulk = Bulk::publish(&testbed, &provider, HISTORY_BYTES).await;

    for protocol in Protocol::BOTH {
        // A new process, so that the read cannot hide in memory that earlier work left allocated.
        provider.members[0].stop().await;
        provider.start().await;
        let member = &provider.members[0];
        let before = member.resident_bytes().unwrap();
        let mut peak = before;

        let sampling = async {
            let mut ticks = interval(Duration::from_millis(20));
            loop {
                ticks.tick().await;
                peak = peak.max(member.resident_bytes().unwrap());
            }
        };
        let reading = async {
            let mut download = bulk.download(member, protocol).await;
            let mut bytes = 0;
            for (index, hash) in bulk.hashes.iter().enumerate() {
                let message = download.next_message().await.expect("the transfer broke");
                let message = message.unwrap_or_else(|| panic!("the body ended after {index} messages"));
                assert_eq!(keccak256(&message), *hash, "message {index} differs");
                bytes += message.len();
                sleep(if index % 2000 == 0 { STALL } else { PAUSE_PER_MESSAGE }).await;
            }
            assert!(download.next_message().await.expect("the transfer broke").is_none(), "there are more messages");
            bytes
        };
        let bytes = tokio::select! {
            bytes = reading => bytes,
            never = sampling => never,
        };

        let growth = peak - before;
        println!(
            "{protocol:?}: {:.0} MiB read; resident memory grew by {:.1} MiB, from {:.1} MiB",
            bytes as f64 / MIB,
            growth as f64 / MIB,
            before as f64 / MIB
        );
        assert!(bytes >= HISTORY_BYTES);
        assert!(growth < GROWTH_BYTES_MAX);
    }
}

#[tokio::test]
async fn data_folders_shrink_below_a_tenth_by_themselves_after_two_gigabytes_expire() {
    let testbed = Testbed::start().await;
    let mut provider = Provider::configure(&testbed, 3, Transport::Tls).await;
    provider.set("POMBAL_RETENTION__INTERVAL", "5s");
    provider.register(&provider.urls()).await;
    provider.start().await;
    let bulk = Bulk::publish_from(&testbed, &provider, EXPIRING_BYTES, now() - 10 * DAY).await;
    for member in &provider.members {
        // A read waits until the member has applied everything.
        bulk.download(member, Protocol::Http1).await;
    }
    let sizes = || provider.members.iter().map(|member| disk_bytes(&member.data_dir())).collect::<Vec<_>>();
    let before = sizes();
    assert!(before.iter().all(|&bytes| bytes >= EXPIRING_BYTES as u64), "the folders hold only {before:?} bytes");

    bulk.owner.set_metadata(&bulk.stream, json!({ "partitions": 1, "storageDays": 1 })).await;
    let start = Instant::now();
    // A tenth of the content, which is stricter than a tenth of a folder that also held it in its log.
    let is_small = |sizes: &[u64]| sizes.iter().all(|&bytes| bytes < EXPIRING_BYTES as u64 / 10);
    let mut after = sizes();
    while !is_small(&after) && start.elapsed() < SHRINK_PATIENCE {
        sleep(Duration::from_secs(1)).await;
        after = sizes();
    }

    let seconds = start.elapsed().as_secs();
    for (index, (before, after)) in before.iter().zip(&after).enumerate() {
        let (before, after) = (*before as f64 / MIB, *after as f64 / MIB);
        println!(
            "member {index}: {before:.0} MiB on disk, and {after:.1} MiB {seconds} s after storageDays was lowered"
        );
    }
    assert!(is_small(&after));
    for member in &provider.members {
        assert_eq!(member.history(&bulk.stream, 0).await.unwrap().messages.len(), 0);
    }
}

/// Allocated space, as `du` counts it. Files may vanish meanwhile.
fn disk_bytes(path: &Path) -> u64 {
    let inside: u64 = fs::read_dir(path).into_iter().flatten().flatten().map(|entry| disk_bytes(&entry.path())).sum();
    inside + path.metadata().map_or(0, |metadata| metadata.blocks() * 512)
}
