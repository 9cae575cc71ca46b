//! History that a provider lacks comes from the stream's other providers, whatever those are like.

use std::time::Duration;

use bytes::Bytes;
use futures::FutureExt;
use http::StatusCode;
use pombal_tests::{
    Member, Protocol, Provider, Server, Testbed, Transport,
    bad_source::{BadSource, Misdeed},
    data_path, exports, holds,
    migration::Migration,
    old_node::Manners,
    publisher::{DAY, Note, now},
    rpc_proxy::{self, RpcProxy},
    second_provider::{catch_up, hand_over},
    signed::throwaway_key,
    stream_path,
};
use serde_json::json;
use tokio::{net::TcpListener, sync::watch};

const FETCHED: &str = "pombal_backfill_messages_total";

#[tokio::test(flavor = "multi_thread")]
async fn a_second_provider_never_answers_short_and_can_take_over() {
    hand_over(&Testbed::start().await, 300, 2 << 20).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn members_that_were_all_down_fetch_what_they_missed_but_nothing_erased() {
    assert!(catch_up(&Testbed::start().await, Duration::from_secs(1)).await > 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn old_nodes_that_cut_their_answers_give_every_row_that_ingest_would_take() {
    let testbed = Testbed::start().await;
    let provider = Provider::launch(&testbed, 1, Transport::Plain).await;
    let member = &provider.members[0];
    let flaky = Manners { truncates: 0.1, breaks: 0.05, ..Manners::default() };
    let fetch = async |lacks_metadata, is_open| {
        let (mut migration, _) = Migration::create(&testbed, 450).await;
        let Migration { owner, stream, old, left_out } = &mut migration;
        old.behave(Manners { lacks_metadata, ..flaky });
        if is_open {
            owner.set_public(&testbed, stream, true, true).await;
        } else {
            let rows = old.partitions().iter().flatten().filter(|row| row.publisher != owner.address);
            left_out.extend(rows.map(|row| row.message.clone()));
        }
        owner.assign_one(&testbed, stream, &Provider::stand_in(&testbed, &[&old.url]).await).await;
        owner.assign_one(&testbed, stream, &provider).await;
        member.wait_for_history(stream, "complete").await;
        assert!(migration.old.faults() > 0);
        migration.assert_arrived(member, false).await
    };
    let (from_open, from_closed) = tokio::join!(fetch(false, true), fetch(true, false));
    assert!(from_open == 449 && (100..200).contains(&from_closed), "{from_open} and {from_closed}");
    for outcome in ["invalid_signature", "missing_permission"] {
        assert!(provider.counted(FETCHED, outcome).await.unwrap() > 0, "{outcome}");
    }
}

async fn status(member: &Member, stream: &str, query: &str) -> StatusCode {
    member.get(Protocol::Http1, &data_path(stream, 0, query)).await.unwrap().status
}

/// Well signed, but for another stream.
fn misplaced(_: &str, timestamp: u64) -> Bytes {
    let note = Note::binary(&format!("0x{}/other", "ab".repeat(20)), 0, vec![0; 900 << 10].into());
    Note { timestamp, ..note }.sign(&throwaway_key())
}

#[tokio::test(flavor = "multi_thread")]
async fn bad_sources_cost_little_and_reads_wait_only_for_one_that_answers() {
    let testbed = Testbed::start().await;
    let provider = Provider::launch_with(&testbed, 1, Transport::Plain, &[("POMBAL_MEMORY__LIMIT", "512MiB")]).await;
    let (member, owner) = (&provider.members[0], testbed.sdk.new_account().await);
    let streams = owner.create_open_streams(&testbed, "fetched", 7, 1).await;
    let [.., slow, alone] = &streams[..] else { unreachable!() };

    let start = now() - 100 * DAY;
    let row = |day| Note { timestamp: start + day * DAY, ..Note::json(slow, 0, json!(day)) }.sign(&owner.signing_key());
    let (rows, (release, is_released)) = (Vec::from_iter((0..100).map(row)), watch::channel(false));
    let elsewhere = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let misdeeds = [
        (Misdeed::Stalls, "stall"),
        (Misdeed::Endless, "do not add up"),
        (Misdeed::Forges(misplaced), "too many bytes"),
        (Misdeed::Redirects(format!("http://{}/", elsewhere.local_addr().unwrap())), "302"),
        (Misdeed::Bomb, "do not add up"),
        (Misdeed::Delays(rows.clone(), start + DAY, is_released), ""),
    ];
    let mut sources = Vec::new();
    for ((misdeed, _), stream) in misdeeds.iter().zip(&streams) {
        let source = BadSource::start(misdeed.clone()).await;
        owner.assign_one(&testbed, stream, &Provider::stand_in(&testbed, &[&source.url]).await).await;
        sources.push(source);
    }
    owner.assign(&testbed, &streams, &provider).await;
    assert_eq!(status(member, alone, "from?fromTimestamp=0").await, StatusCode::OK);

    // The newest rows come first, and are served while the oldest are awaited.
    let newest = data_path(slow, 0, "last?count=3&format=raw");
    let served = member.eventually("has the newest", async || member.get(Protocol::Http1, &newest).await?.messages());
    assert!(served.await == rows[97..]);
    let recent = format!("from?fromTimestamp={}", start + 99 * DAY);
    let summary = stream_path(slow, "metadata", 0);
    let statuses = tokio::join!(
        status(member, slow, &recent),
        status(member, slow, "last?count=101"),
        status(member, slow, "from?fromTimestamp=0"),
        async { member.get(Protocol::Http1, &summary).await.unwrap().status },
    );
    assert_eq!(<[_; 4]>::from(statuses).map(|status| status.as_u16()), [200, 503, 503, 503]);
    member.wait_for_history(slow, "fetching").await;
    release.send_replace(true);
    assert!(member.eventually("has all", async || member.messages(slow, 0).await).await == rows);

    for ((_, cause), stream) in misdeeds.iter().zip(&streams).take(5) {
        let line = member.wait_for_history(stream, "incomplete").await;
        assert!(line["history_obstacle"].as_str().unwrap().contains(cause) && line["rows"] == 0, "{line}");
        assert_eq!(status(member, stream, "from?fromTimestamp=0").await, StatusCode::OK);
    }
    assert!(elsewhere.accept().now_or_never().is_none(), "the redirect was followed");
    let requests: Vec<_> = sources.iter().map(BadSource::requests).collect();
    assert!(requests.iter().all(|count| (1..400).contains(count)), "{requests:?}");
    assert!(member.peak_resident_bytes().unwrap() < 256 << 20);
    assert_eq!(provider.counted(FETCHED, "stored").await.unwrap(), 100);
    let page = String::from_utf8(member.admin("/").await.unwrap().into()).unwrap();
    assert!(page.contains("5 incomplete") && page.contains("it answers 302"), "{page}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_comparison_fetches_only_what_is_lacking_and_within_the_quota() {
    let testbed = Testbed::start().await;
    let often = [("POMBAL_BACKFILL__COMPARE_INTERVAL", "500ms")];
    let off = [("POMBAL_BACKFILL__ENABLED", "false")];
    let (ours, other) = tokio::join!(
        Provider::launch_with(&testbed, 1, Transport::Plain, &often),
        Provider::launch_with(&testbed, 1, Transport::Plain, &off)
    );
    let (member, theirs) = (&ours.members[0], &other.members[0]);
    let (owner, client) = testbed.sdk.user(Server::None).await;
    let stream = client.create_public_stream("/compared").await;
    let private = client.create_stream("/private", json!({ "partitions": 1 })).await;
    for provider in [&other, &ours] {
        owner.assign(&testbed, &[stream.clone(), private.clone()], provider).await;
    }
    assert_eq!(theirs.wait_for_history(&stream, "incomplete").await["history_obstacle"], "backfill.enabled is false");
    member.wait_for_history(&stream, "complete").await;
    let since = member.wait_for_history(&private, "private").await["history_since"].as_u64().unwrap();
    assert!((now() - 600_000..now()).contains(&since));
    assert!(member.run("streams", &[]).await.unwrap().contains("private, since 20"));

    // An import reaches no listener, so nothing tells our member that it has missed these.
    let row = |bytes| Note::binary(&stream, 0, vec![7; bytes].into()).sign(&owner.signing_key());
    let mut rows = Vec::new();
    for _ in 0..2 {
        rows.extend([row(100), row(100)]);
        exports::import(theirs, rows.clone()).await;
        member.eventually("has them", async || holds!(member.messages(&stream, 0).await? == rows)).await;
    }
    assert_eq!(ours.counted(FETCHED, "stored").await.unwrap(), 4);
    assert_eq!(ours.counted(FETCHED, "duplicate").await.unwrap(), 0);

    member.run("quota", &[&stream, "100KiB", "--yes"]).await.unwrap();
    rows.push(row(200 << 10));
    exports::import(theirs, rows.clone()).await;
    let line = member.wait_for_history(&stream, "incomplete").await;
    assert!(line["history_obstacle"].as_str().unwrap().contains("over_quota") && line["rows"] == 4, "{line}");
    member.run("quota", &[&stream, "1MiB"]).await.unwrap();
    member.eventually("has it", async || holds!(member.messages(&stream, 0).await? == rows)).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_lone_provider_serves_a_new_stream_although_listing_the_providers_takes_longer_than_a_read_waits() {
    const OTHERS: usize = 12;
    let testbed = Testbed::start().await;
    for _ in 0..OTHERS {
        Provider::stand_in(&testbed, &["https://store.example.org"]).await;
    }
    let rpc =
        RpcProxy::start_with(&testbed, rpc_proxy::Manners { lacks_multicall: true, ..Default::default() }, 0).await;
    let mut provider = Provider::behind(&testbed, 1, &rpc).await;
    provider.set("POMBAL_CHAIN__CALLS_PER_SECOND", "6");
    provider.start().await;
    let (member, owner) = (&provider.members[0], testbed.sdk.new_account().await);
    let streams = owner.create_open_streams(&testbed, "new", 1, 1).await;
    owner.assign(&testbed, &streams, &provider).await;
    member.wait_until_assigned(&streams[0], 0).await;

    let is_served = async || {
        let reply = member.get(Protocol::Http1, &data_path(&streams[0], 0, "last?count=1")).await?;
        holds!(reply.status == StatusCode::OK, "{reply:?}")
    };
    member.eventually("serves the stream", is_served).await;
    let before = rpc.contract_calls();
    for _ in 0..20 {
        assert_eq!(status(member, &streams[0], "last?count=1").await, StatusCode::OK);
    }
    // At most what is left of the leader's own listing.
    assert!(rpc.contract_calls() - before < 2 * OTHERS as u64, "{}", rpc.contract_calls() - before);
}
