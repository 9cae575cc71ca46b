//! Assignments and permissions are right although the RPC's logs are late, short or gone.

use std::time::{Duration, Instant};

use futures::future::join_all;
use http::StatusCode;
use pombal_tests::{
    Member, Protocol, Provider, Server, TIMEOUT, Testbed, data_path, eventually_within, holds,
    publisher::{Note, Publisher},
    rpc_proxy::{Fault, Manners, OldLogs, RpcProxy, WideRange},
    signed::throwaway_key,
};
use serde_json::json;

use crate::common::{bytes_of, complaints, publish_many};

async fn status(member: &Member, stream: &str) -> StatusCode {
    member.get(Protocol::Http1, &data_path(stream, 0, "last?count=1")).await.unwrap().status
}

async fn assert_stored(provider: &Provider, publisher: &Publisher, stream: &str) {
    let sent = publisher.publish(&Note::json(stream, 0, json!("stored")), &throwaway_key()).await;
    assert_eq!(provider.agreed_history(stream, 0, 1).await.messages, [sent]);
}

async fn admin_text(member: &Member, path: &str) -> String {
    String::from_utf8(member.admin(path).await.unwrap().into()).unwrap()
}

#[tokio::test]
async fn events_that_the_rpc_leaves_out_neither_open_a_stream_nor_hide_one() {
    let testbed = Testbed::start().await;
    let rpc = RpcProxy::start(&testbed).await;
    let mut provider = Provider::behind(&testbed, 3, &rpc).await;
    provider.start().await;
    let (owner, publisher) = (testbed.sdk.new_account().await, Publisher::start(&testbed).await);
    let streams = owner.create_open_streams(&testbed, "open", 4, 1).await;
    owner.assign(&testbed, &streams[..2], &provider).await;
    for stream in &streams[..2] {
        assert_stored(&provider, &publisher, stream).await;
    }
    let change_unseen = async |provider: &Provider, private: usize, assigned: usize| {
        owner.set_public(&testbed, &streams[private], true, false).await;
        owner.assign(&testbed, &streams[assigned..=assigned], provider).await;
        testbed.sdk.mine(38).await;
    };

    rpc.hiding_logs(async {
        change_unseen(&provider, 0, 2).await;
        let changed_at = Instant::now();
        for member in &provider.members {
            member.eventually("asks for a signature", async || holds!(status(member, &streams[0]).await == 401)).await;
        }
        println!("every member asked for a signature after {:.1?}", changed_at.elapsed());
    })
    .await;
    assert!(rpc.spoiled() > 0, "no event was left out");
    rpc.show_all_logs();
    join_all(provider.members.iter().map(|member| member.wait_for_streams(3))).await;
    assert_stored(&provider, &publisher, &streams[2]).await;

    // This time the members record those blocks as searched, and stop before the events show.
    rpc.hiding_logs(async {
        change_unseen(&provider, 1, 3).await;
        for _ in 0..4 {
            testbed.sdk.mine(100).await;
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
        provider.kill();
    })
    .await;
    rpc.show_all_logs();
    provider.start().await;
    for member in &provider.members {
        assert_eq!([status(member, &streams[0]).await, status(member, &streams[1]).await], [401; 2]);
        member.wait_for_streams(4).await;
    }
    assert_stored(&provider, &publisher, &streams[3]).await;
}

#[tokio::test]
async fn after_a_pause_longer_than_the_logs_the_head_is_followed_and_the_gap_shows_until_it_is_closed() {
    let testbed = Testbed::start().await;
    let publisher = Publisher::start(&testbed).await;
    for (old_logs, needs_log_address) in [(OldLogs::Error, true), (OldLogs::Empty, false), (OldLogs::Empty, true)] {
        let manners = Manners { log_depth: Some((100, old_logs)), needs_log_address, ..Manners::default() };
        let rpc = RpcProxy::start_with(&testbed, manners, 0).await;
        let mut provider = Provider::behind(&testbed, 1, &rpc).await;
        let owner = testbed.sdk.new_account().await;
        let streams = owner.create_open_streams(&testbed, "open", 3, 1).await;
        owner.assign(&testbed, &streams[..1], &provider).await;
        provider.start().await;
        assert_stored(&provider, &publisher, &streams[0]).await;
        provider.members[0].wait_for_gauge("pombal_chain_search_complete", 1.0).await;
        assert_eq!(admin_text(&provider.members[0], "/readyz").await, "ready\n");

        provider.members[0].stop().await;
        owner.set_public(&testbed, &streams[0], true, false).await;
        owner.assign(&testbed, &streams[1..2], &provider).await;
        testbed.sdk.mine(200).await;
        provider.start().await;
        let member = &provider.members[0];
        assert_eq!(status(member, &streams[0]).await, 401);
        owner.assign(&testbed, &streams[2..], &provider).await;
        member.wait_for_streams(2).await;

        let is_held_up = async || holds!(admin_text(member, "/readyz").await.contains("it is held up"));
        member.eventually("says that its search is held up", is_held_up).await;
        assert!(member.gauge("pombal_chain_unsearched_blocks").await.unwrap() >= 2.0);
        assert_eq!(member.gauge("pombal_chain_search_complete").await.unwrap(), 0.0);
        assert!(admin_text(member, "/").await.contains("have yet to be searched"));
        let found = complaints(member).await;
        assert!(matches!(&found[..], [(check, text)] if check == "search" && text.contains("graph_url")), "{found:?}");
        // It copies from itself, which is enough to see how it ends.
        let state = testbed.folder().join("import.json");
        let url = member.url.clone();
        let import = ["--from", &url, "--state", state.to_str().unwrap(), "--dry-run"];
        owner.set_public(&testbed, &streams[0], true, true).await;
        member.eventually("is public again", async || holds!(status(member, &streams[0]).await == 200)).await;
        assert!(member.refusal("import", &import).await.contains("streams may be missing"));

        provider.members[0].stop().await;
        provider.set("POMBAL_CHAIN__GRAPH_URL", &rpc.graph_url);
        provider.start().await;
        let member = &provider.members[0];
        member.wait_for_streams(3).await;
        member.wait_for_gauge("pombal_chain_search_complete", 1.0).await;
        assert_eq!((admin_text(member, "/readyz").await, complaints(member).await), ("ready\n".into(), vec![]));
        member.run("import", &import).await.unwrap();
    }
}

#[tokio::test]
async fn an_old_assignment_is_found_when_a_client_names_it_and_is_never_called_empty_on_a_guess() {
    let testbed = Testbed::start().await;
    let manners = Manners { log_depth: Some((100, OldLogs::Error)), ..Manners::default() };
    let rpc = RpcProxy::start_with(&testbed, manners, 0).await;
    let mut provider = Provider::behind(&testbed, 3, &rpc).await;
    let owner = testbed.sdk.new_account().await;
    let streams = owner.create_open_streams(&testbed, "old", 4, 1).await;
    owner.assign(&testbed, &streams[..3], &provider).await;
    testbed.sdk.mine(200).await;
    provider.start().await;
    let follower = &provider.members[(provider.leader().await + 1) % 3];

    assert_eq!(status(follower, &streams[0]).await, 200);
    join_all(provider.members.iter().map(|member| member.wait_for_streams(1))).await;
    assert_stored(&provider, &Publisher::start(&testbed).await, &streams[0]).await;
    let state = testbed.folder().join("import.json");
    let import = ["--from", &follower.url, "--state", state.to_str().unwrap(), "--stream", &streams[1], "--dry-run"];
    follower.run("import", &import).await.unwrap();
    join_all(provider.members.iter().map(|member| member.wait_for_streams(2))).await;

    // The no about a stream that is not ours is remembered.
    assert_eq!(status(follower, &streams[3]).await, 200);
    rpc.fail(Fault::Down).await;
    assert_eq!([status(follower, &streams[3]).await, status(follower, &streams[2]).await], [200, 503]);
    rpc.recover();
    follower.wait_until_assigned(&streams[2], 0).await;

    // Strangers who name streams get a few calls a second between them.
    let (calls, start) = (rpc.contract_calls(), Instant::now());
    let named = join_all((0..200).map(async |number| status(follower, &format!("nobody/{number}")).await)).await;
    assert!(named.iter().all(|status| [200, 503].contains(&status.as_u16())), "{named:?}");
    assert!(rpc.contract_calls() - calls <= 20 + 4 * start.elapsed().as_secs(), "{}", rpc.contract_calls() - calls);
}

#[tokio::test]
async fn the_search_believes_no_range_that_is_cut_short() {
    let testbed = Testbed::start().await;
    testbed.sdk.mine(300).await;
    let manners = Manners { log_range: Some((100, WideRange::CutShort)), ..Manners::default() };
    let rpc = RpcProxy::start_with(&testbed, manners, 0).await;
    let mut provider = Provider::behind(&testbed, 1, &rpc).await;
    let owner = testbed.sdk.new_account().await;
    let streams = owner.create_open_streams(&testbed, "old", 4, 1).await;
    for stream in streams.chunks(1) {
        owner.assign(&testbed, stream, &provider).await;
        testbed.sdk.mine(150).await;
    }
    provider.start().await;
    let member = &provider.members[0];
    member.wait_for_gauge("pombal_chain_search_complete", 1.0).await;
    member.wait_for_streams(4).await;
}

#[tokio::test]
async fn a_thousand_old_assignments_and_a_new_one_come_through_the_worst_rpc() {
    let testbed = Testbed::start_to_wait().await;
    let rpc = RpcProxy::start_with(&testbed, Manners::worst(), 1).await;
    let mut provider = Provider::behind(&testbed, 3, &rpc).await;
    provider.set_as_on_polygon(&rpc);
    let (owner, client) = testbed.sdk.user(Server::Own).await;
    // Later the entry point is busy with a thousand partitions, and a starting client gives it only a second.
    client.connect().await;
    let streams = owner.create_open_streams(&testbed, "old", 1000, 1).await;
    owner.assign(&testbed, &streams[..990], &provider).await;
    testbed.sdk.mine(400).await;
    // Too new for the subgraph, and too old for the poll of the head.
    owner.assign(&testbed, &streams[990..], &provider).await;
    testbed.sdk.mine(100).await;
    testbed.sdk.keep_mining_every(Duration::from_secs(2)).await;

    let started_at = Instant::now();
    provider.start().await;
    for member in &provider.members {
        member.wait_for_streams(1000).await;
        member.wait_for_gauge("pombal_chain_search_complete", 1.0).await;
    }
    println!("every member knew all streams after {:.1?} and {} calls", started_at.elapsed(), rpc.calls());

    // The client shares one Node.js thread with the entry point, which the members' first lookups keep fully busy.
    let have_joined = async || {
        let (mut listening, mut joining) = (0.0, 0.0);
        for member in &provider.members {
            listening += member.gauge("pombal_overlay_partitions").await?;
            joining += member.gauge("pombal_overlay_partitions_joining").await?;
        }
        holds!(listening >= 2000.0 && joining == 0.0, "{joining} of {listening} are still being joined")
    };
    eventually_within(5 * TIMEOUT, "two members have joined each partition", have_joined).await;

    let stream = client.create_public_stream("/new").await;
    client.assign(&stream, provider.address()).await;
    let sent = publish_many(&client, &stream, 3).await;
    assert_eq!(provider.agreed_history(&stream, 0, 3).await.messages, bytes_of(&sent));
    assert_eq!(testbed.sdk.resend(&stream, 0, json!({ "last": 3 })).await, sent);
    assert_eq!(provider.outcomes("stored_unverified").await.unwrap(), 0);

    let report = provider.members[0].output("doctor", &[]).await.unwrap().stdout;
    let report = String::from_utf8(report).unwrap();
    for words in ["searches logs 100 blocks at a time", "has Multicall3", "subgraph      lists 99"] {
        assert!(report.contains(words), "no {words:?} in {report}");
    }
    for secret in ["secret-graph-key", "p@ss", "p%40ss"] {
        assert!(!report.contains(secret) && provider.members.iter().all(|member| !member.log().contains(secret)));
    }
}
