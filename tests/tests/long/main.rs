//! Promises that take gigabytes or minutes to check. `make test-long` runs them.

mod backfill;
mod bucket;

use std::{
    cell::Cell,
    time::{Duration, Instant},
};

use http::StatusCode;
use pombal_proto::keccak256;
use pombal_tests::{
    Bulk, Journal, Protocol, Provider, Testbed, Transport, data_path, disk_bytes, eventually, eventually_within,
    faults::Site,
    holds,
    migration::Migration,
    old_node::Manners,
    publisher::{DAY, Note, Publisher, now},
    stock::Stock,
    stream_path,
};
use rustix::process::Signal;
use serde_json::{Value, json};
use tokio::time::{interval, sleep};

const MIB: f64 = (1 << 20) as f64;
const HISTORY_BYTES: usize = 1 << 30;
const GROWTH_BYTES_MAX: u64 = 64 << 20;

/// Long enough for a server without back-pressure to read far more than the limit ahead.
const STALL: Duration = Duration::from_secs(10);
/// Holds the reader below 30 MiB/s.
const PAUSE_PER_MESSAGE: Duration = Duration::from_millis(8);

const EXPIRING_BYTES: usize = 2 << 30;
const SHRINK_TIMEOUT: Duration = Duration::from_secs(600);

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
    let variables = [("POMBAL_RETENTION__INTERVAL", "5s")];
    let provider = Provider::launch_with(&testbed, 3, Transport::Tls, &variables).await;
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
    while !is_small(&after) && start.elapsed() < SHRINK_TIMEOUT {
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

const CHUNK_BYTES: usize = 240 << 10;
/// For a step that moves gigabytes.
const TRANSFER_TIMEOUT: Duration = Duration::from_secs(1800);

async fn rows(member: &pombal_tests::Member, stream: &str) -> anyhow::Result<u64> {
    let totals: Value = member.get(Protocol::Http1, &stream_path(stream, "metadata", 0)).await?.json()?;
    Ok(totals["totalMessages"].as_u64().unwrap())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_wiped_first_member_rejoins_five_gigabytes_over_a_slow_link_with_one_snapshot() {
    const ROWS: u64 = (5 << 30) / CHUNK_BYTES as u64 + 1;
    let testbed = Testbed::start().await;
    let (Site { mut provider, network, machines: _machines, rpc: _rpc }, publisher) = Site::build(&testbed, 3).await;
    let journal = Journal::assign(&testbed, &provider, publisher).await;
    let Journal { stream, key, publisher, .. } = &journal;
    let content = journal.note(CHUNK_BYTES).content;
    let send = async || publisher.publish(&Note::binary(stream, 0, content.clone()), key).await;

    // Filled as a cluster of one, which is several times quicker, and then grown.
    provider.list_peers(&[0]);
    provider.members[0].spawn();
    provider.members[0].wait_until_assigned(stream, 0).await;
    for sent in 1..=ROWS {
        send().await;
        if sent % 16 == 0 || sent == ROWS {
            let awaited = if sent == ROWS { sent } else { sent.saturating_sub(32) };
            eventually_within(TRANSFER_TIMEOUT, "the rows are stored", async || {
                holds!(rows(&provider.members[0], stream).await? >= awaited)
            })
            .await;
        }
    }
    provider.list_peers(&[0, 1, 2]);
    for member in &mut provider.members[1..] {
        member.spawn();
        eventually_within(TRANSFER_TIMEOUT, "the new member is ready", async || member.admin("/readyz").await).await;
    }
    provider.wait_for_voters(&[0, 1, 2]).await;
    let cluster_id = provider.members[0].status().await.unwrap().cluster_id;
    assert!(disk_bytes(&provider.members[1].data_dir()) >= 5 << 30);

    // So that the writes during the transfer would push the snapshot's index out of the log, were it not held back.
    provider.set("POMBAL_STORAGE__LOG_KEEP", "16MiB");
    for member in [1, 2] {
        provider.members[member].stop().await;
        provider.start().await;
    }
    provider.members[0].wipe();
    network.delay(0, Duration::from_millis(100));
    provider.members[0].spawn();
    let (start, sent, refusals) = (Instant::now(), Cell::new(ROWS), Cell::new(0));
    let [newcomer, other, _] = &provider.members[..] else { unreachable!() };
    let writing = async {
        loop {
            send().await;
            sent.set(sent.get() + 1);
            sleep(Duration::from_millis(120)).await;
        }
    };
    let rejoining = eventually_within(TRANSFER_TIMEOUT, "the wiped member votes again", async || {
        let known = rows(other, stream).await?;
        let reply =
            newcomer.get(Protocol::Http1, &data_path(stream, 0, "from?fromTimestamp=0&format=metadata")).await?;
        refusals.set(refusals.get() + u64::from(reply.status == StatusCode::SERVICE_UNAVAILABLE));
        assert!(matches!(reply.status, StatusCode::OK | StatusCode::SERVICE_UNAVAILABLE), "{reply:?}");
        let served = reply.json::<Vec<serde::de::IgnoredAny>>()?.len() as u64;
        assert!(served >= known, "a 200 had {served} rows after another member had shown {known}");
        let status = other.status().await?;
        holds!(status.members.len() == 3 && status.members.iter().all(|it| matches!(&*it.role, "leader" | "follower")))
    });
    tokio::select! {
        () = rejoining => {}
        never = writing => never,
    }

    let snapshots = newcomer.gauge("pombal_cluster_snapshots_received_total").await.unwrap();
    let peaks: Vec<f64> = provider.members.iter().map(|it| it.peak_resident_bytes().unwrap() as f64 / MIB).collect();
    println!(
        "rejoined in {} s with {snapshots} snapshot, while {:.0} MiB were written and {} reads refused; peak MiB: {peaks:.0?}",
        start.elapsed().as_secs(),
        ((sent.get() - ROWS) * CHUNK_BYTES as u64) as f64 / MIB,
        refusals.get(),
    );
    assert!(snapshots == 1.0 && peaks[0] < 512.0 && refusals.get() > 0);
    assert_eq!(newcomer.status().await.unwrap().cluster_id, cluster_id);
    newcomer.eventually("has every message", async || holds!(rows(newcomer, stream).await? == sent.get())).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn memory_stays_within_its_setting_when_the_disks_cannot_keep_up() {
    const OFFERED_BYTES_PER_SECOND: usize = 24 << 20;
    const LENGTH: Duration = Duration::from_secs(60);
    let testbed = Testbed::start().await;
    for limit in [256, 1024] {
        let (Site { mut provider, machines, network: _network, rpc: _rpc }, publisher) = Site::build(&testbed, 3).await;
        let journal = Journal::assign(&testbed, &provider, publisher).await;
        let Journal { stream, key, publisher, .. } = &journal;
        provider.set("POMBAL_MEMORY__LIMIT", &format!("{limit}MiB"));
        provider.start().await;
        publisher.join(stream, 0, 2).await;
        machines.iter().for_each(|machine| machine.delay_syncs(Duration::from_millis(200)));

        let content = journal.note(CHUNK_BYTES).content;
        let mut ticks = interval(Duration::from_secs_f64(CHUNK_BYTES as f64 / OFFERED_BYTES_PER_SECOND as f64));
        let (start, mut offered) = (Instant::now(), 0);
        while start.elapsed() < LENGTH {
            ticks.tick().await;
            publisher.send_now(stream, 0, Note::binary(stream, 0, content.clone()).sign(key));
            offered += 1;
        }
        let rate = (offered * CHUNK_BYTES) as f64 / start.elapsed().as_secs_f64();
        machines.iter().for_each(|machine| machine.delay_syncs(Duration::ZERO));
        provider.wait_for_voters(&[0, 1, 2]).await;

        let stored = rows(&provider.members[0], stream).await.unwrap();
        let peaks: Vec<f64> =
            provider.members.iter().map(|it| it.peak_resident_bytes().unwrap() as f64 / MIB).collect();
        println!(
            "limit {limit} MiB: {:.1} MiB/s offered, {stored} of {offered} chunks stored; peak MiB: {peaks:.0?}",
            rate / MIB
        );
        assert!(rate > 0.98 * OFFERED_BYTES_PER_SECOND as f64, "this machine cannot offer the load");
        assert!(stored > 0 && peaks.iter().all(|&peak| peak < f64::from(limit)));
        publisher.stop().await;
    }
}

/// A measurement. That no such read fails is checked by the system tests.
#[tokio::test]
async fn a_leaders_death_delays_reads() {
    let testbed = Testbed::start().await;
    let mut provider = Provider::launch(&testbed, 3, Transport::Tls).await;
    let mut journal = Journal::assign(&testbed, &provider, Publisher::start(&testbed).await).await;
    let mut delays = Vec::new();
    for _ in 0..20 {
        journal.add(&provider, 1, 100).await;
        let leader = provider.leader().await;
        provider.members[leader].kill();
        let killed_at = Instant::now();
        for served in futures::future::join_all(provider.running().map(|member| rows(member, &journal.stream))).await {
            assert_eq!(served.unwrap(), journal.rows.len() as u64);
        }
        delays.push(killed_at.elapsed());
        provider.start().await;
    }
    delays.sort();
    println!(
        "over 20 deaths, reads waited {:.2?} at the least, {:.2?} in the middle, {:.2?} at the most",
        delays[0], delays[10], delays[19]
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_million_rows_import_in_half_a_gigabyte_though_the_import_is_killed_halfway() {
    const ROWS: usize = 1_000_002;
    let testbed = Testbed::start().await;
    let variables = [("POMBAL_MEMORY__LIMIT", "512MiB")];
    let provider = Provider::launch_with(&testbed, 3, Transport::Tls, &variables).await;
    let mut migration = Migration::prepare(&testbed, &provider, ROWS).await;
    let member = &provider.members[0];
    migration.purge_ahead(member, 1000).await;
    migration.old.behave(Manners { truncates: 0.05, breaks: 0.02, ..Manners::default() });

    let (start, stored) = (Instant::now(), Cell::new(0.0));
    let watching = async {
        loop {
            stored.set(member.gauge("pombal_stored_rows").await.unwrap());
            sleep(Duration::from_millis(200)).await;
        }
    };
    let (killed, first_peak) = tokio::select! {
        outcome = migration.import(member, &[], || stored.get() >= ROWS as f64 / 2.0) => outcome,
        never = watching => never,
    };
    let (report, second_peak) = migration.import(member, &[], || false).await;
    let (elapsed, counts) = (start.elapsed(), &report.unwrap()["streams"][&migration.stream]);

    let members = provider.members.iter().map(|it| it.peak_resident_bytes().unwrap());
    let peaks: Vec<f64> =
        [first_peak.max(second_peak)].into_iter().chain(members).map(|bytes| bytes as f64 / MIB).collect();
    println!("imported in {elapsed:.0?}: {counts}; peak MiB of the import and the members: {peaks:.0?}");
    assert!(killed.is_none() && peaks.iter().all(|&peak| peak < 512.0));
    assert!(counts["present"].as_u64().unwrap() < ROWS as u64 / 5, "it started over");
    assert_eq!(migration.assert_arrived(&provider.members[2], true).await, ROWS - migration.left_out.len());
    member.run("verify", &[]).await.unwrap();
}

#[tokio::test]
async fn a_publisher_that_came_first_and_was_cut_off_while_we_started_is_stored() {
    const PARTITIONS: usize = 5000;
    let testbed = Testbed::start().await;
    let mut provider = Provider::configure(&testbed, 1, Transport::Plain).await;
    provider.set("POMBAL_QUOTA__OWNER_PARTITIONS", &PARTITIONS.to_string());
    provider.register(&provider.urls()).await;
    let owner = testbed.sdk.new_account().await;
    let streams = owner.create_open_streams(&testbed, "idle", PARTITIONS / 100, 100).await;
    owner.assign(&testbed, &streams, &provider).await;

    let stock = Stock::spawn(testbed.folder(), &testbed.ca.file, testbed.entry_point());
    let node = stock.start_serverless().await;
    // Enough that the member first tries some of them while the publisher is cut off.
    let parts = streams.iter().map(|stream| stream.parse::<pombal_proto::StreamId>().unwrap().part(0));
    let parts: Vec<_> = parts.collect();
    for part in &parts {
        stock.ask::<()>("join", node, part).await;
    }
    sleep(Duration::from_secs(70)).await;

    stock.signal(Signal::STOP);
    provider.start().await;
    let member = &provider.members[0];
    // With the partition in which it acknowledges assignments.
    member.wait_for_gauge("pombal_overlay_partitions_announced", (PARTITIONS + 1) as f64).await;
    sleep(Duration::from_secs(15)).await;
    stock.signal(Signal::CONT);
    // Without early surveys, a partition's next turn would be up to 17 minutes away. Whether the member is there within the
    // ten seconds for which a publisher holds a message depends on the machine, so the overlay's simulation checks that.
    for part in &parts {
        eventually(&format!("the publisher is found in {part}"), async || {
            holds!(!stock.ask::<Vec<String>>("neighbors", node, part).await.is_empty(), "it has no neighbour")
        })
        .await;
        stock.broadcast(node, &Note::json(part.stream.as_str(), 0, json!({})).sign(&owner.signing_key())).await;
    }
    for part in &parts {
        member.wait_for_rows(part.stream.as_str(), 0, 1).await;
    }
}
