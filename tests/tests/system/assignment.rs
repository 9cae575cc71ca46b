//! Registering a provider, and finding the streams assigned to it.

use std::{collections::BTreeSet, time::Duration};

use anyhow::ensure;
use http::StatusCode;
use pombal_tests::{
    Protocol, Provider, Server, Testbed, Transport, eventually,
    publisher::{Note, Publisher},
    rpc_proxy::{Lag, Manners, RpcProxy},
    stream_path,
};
use serde_json::json;
use tokio::time::sleep;

use crate::common::{bytes_of, publish_many};

#[tokio::test]
async fn registering_again_sends_only_what_changed() {
    let testbed = Testbed::start().await;
    let sdk = &testbed.sdk;
    let provider = Provider::configure(&testbed, 3, Transport::Tls).await;
    let (address, urls) = (provider.address(), provider.urls());

    provider.register(&urls).await;
    assert_eq!(sdk.registered_urls(address).await, urls);
    let sent = sdk.transaction_count(address).await;

    provider.register(&urls).await;
    assert_eq!(sdk.transaction_count(address).await, sent);

    provider.register(&urls[..2]).await;
    assert_eq!(sdk.registered_urls(address).await, urls[..2]);
    assert_eq!(sdk.transaction_count(address).await, sent + 1);
}

#[tokio::test]
async fn registering_finishes_behind_a_balancer_whose_nodes_lag() {
    let testbed = Testbed::start().await;
    testbed.sdk.keep_mining().await;
    let guarded = Manners { estimate_lag: 2, needs_user_agent: true, needs_password: true, ..Manners::default() };
    for manners in [
        guarded.clone(),
        Manners { lag: Some(Lag { blocks: 2, share: 0.5 }), rejection: Some("already known"), ..guarded.clone() },
        Manners { rejection: Some("nonce too low"), ..guarded },
    ] {
        let rpc = RpcProxy::start_with(&testbed, manners, 1).await;
        let mut provider = Provider::configure(&testbed, 2, Transport::Tls).await;
        provider.set("POMBAL_CHAIN__RPC_URLS", &rpc.url);
        // So that every node has seen the funds arrive.
        testbed.sdk.mine(3).await;
        provider.register(&provider.urls()).await;
        assert_eq!(testbed.sdk.registered_urls(provider.address()).await, provider.urls());
        assert_eq!(testbed.sdk.transaction_count(provider.address()).await, 3);
    }
}

#[tokio::test]
async fn assignment_made_before_the_first_start_is_found() {
    let testbed = Testbed::start().await;
    let mut provider = Provider::configure(&testbed, 3, Transport::Tls).await;
    provider.register(&provider.urls()[..1]).await;
    let (_, owner) = testbed.sdk.user(Server::Own).await;
    let stream = owner.create_public_stream("/early").await;
    owner.assign_without_waiting(&stream, provider.address()).await;
    // Buries the assignment under later blocks, a second registration among them.
    let unassigned = owner.create_public_stream("/unassigned").await;
    provider.register(&provider.urls()).await;

    provider.start().await;
    for member in &provider.members {
        member.wait_for_streams(1).await;
        let reply = member.get(Protocol::Http1, &stream_path(&unassigned, "storage", 0)).await.unwrap();
        assert_eq!(reply.status, StatusCode::NOT_FOUND);
    }
    let sent = publish_many(&owner, &stream, 2).await;
    assert_eq!(provider.agreed_history(&stream, 0, sent.len()).await.messages, bytes_of(&sent));
}

/// The SDK leaves the acknowledgements' partition after each wait, and sends the next transaction before it is back in.
#[tokio::test]
async fn one_assignment_after_another_is_acknowledged() {
    let testbed = Testbed::start().await;
    let provider = Provider::launch(&testbed, 3, Transport::Tls).await;
    let (_, owner) = testbed.sdk.user(Server::None).await;
    for number in 0..8 {
        let stream = owner.create_stream(&format!("/{number}"), json!({ "partitions": 2 })).await;
        // Fails unless both partitions are acknowledged within the SDK's 30 s.
        owner.assign(&stream, provider.address()).await;
    }
}

#[tokio::test]
async fn messages_sent_just_after_an_assignment_or_a_rise_in_partitions_are_stored() {
    let testbed = Testbed::start().await;
    let provider = Provider::launch(&testbed, 3, Transport::Tls).await;
    let (owner, client) = testbed.sdk.user(Server::None).await;
    let streams = owner.create_open_streams(&testbed, "new", 1, 12).await;
    let stream = &streams[0];
    client.connect().await;

    owner.assign(&testbed, &streams, &provider).await;
    sleep(Duration::from_secs(1)).await;
    for (partition, sent) in (0..).zip(client.publish_in_all(stream, 12).await) {
        assert_eq!(provider.agreed_history(stream, partition, 1).await.messages, [sent.bytes()]);
    }

    // A client keeps the count that it first saw.
    let (_, newcomer) = testbed.sdk.user(Server::None).await;
    newcomer.connect().await;
    client.set_metadata(stream, json!({ "partitions": 13 })).await;
    sleep(Duration::from_secs(5)).await;
    let sent = newcomer.publish(stream, 12, json!({})).await;
    assert_eq!(provider.agreed_history(stream, 12, 1).await.messages, [sent.bytes()]);
}

#[tokio::test]
async fn twenty_streams_assigned_in_one_block_are_all_acknowledged() {
    let testbed = Testbed::start().await;
    let provider = Provider::launch(&testbed, 3, Transport::Tls).await;
    let (owner, client) = testbed.sdk.user(Server::None).await;
    let streams = owner.create_open_streams(&testbed, "batch", 20, 3).await;
    client.subscribe(&format!("{}/assignments", provider.address())).await;

    owner.assign(&testbed, &streams, &provider).await;
    let parts: BTreeSet<_> =
        streams.iter().flat_map(|id| (0..3).map(move |partition| format!("{id}#{partition}"))).collect();
    eventually("every partition is acknowledged", async || {
        let contents = client.delivered().await;
        let named: BTreeSet<_> = contents.iter().filter_map(|it| Some(it["streamPart"].as_str()?.to_owned())).collect();
        ensure!(named == parts, "{} of {} are", named.len(), parts.len());
        Ok(())
    })
    .await;
    let heard_from_each_other =
        async || pombal_tests::holds!(provider.counted("pombal_overlay_messages_total", "new").await? > 0);
    eventually("the members hear each other's acknowledgements", heard_from_each_other).await;
    assert_eq!(provider.outcomes("not_assigned").await.unwrap(), 0);
}

#[tokio::test]
async fn hundreds_of_streams_come_in_one_block_and_go_in_another() {
    let testbed = Testbed::start().await;
    let provider = Provider::launch(&testbed, 1, Transport::Plain).await;
    let (member, owner) = (&provider.members[0], testbed.sdk.new_account().await);
    let streams = owner.create_open_streams(&testbed, "many", 300, 1).await;
    let is_in = async |count: usize| {
        let overlay = member.status().await?.overlay;
        // One more is for acknowledgements.
        ensure!((overlay.partitions, overlay.announced) == (count + 1, count + 1), "{overlay:?}");
        Ok(())
    };

    owner.assign(&testbed, &streams, &provider).await;
    member.eventually("is in every partition", async || is_in(300).await).await;
    let publisher = Publisher::start(&testbed).await;
    let sent = publisher.publish(&Note::json(&streams[299], 0, json!({})), &owner.signing_key()).await;
    assert_eq!(member.wait_for_rows(&streams[299], 0, 1).await.messages, [sent]);

    owner.unassign(&testbed, &streams[1..], &provider).await;
    member.eventually("has left all but one", async || is_in(1).await).await;
    let reply = member.get(Protocol::Http1, &stream_path(&streams[299], "storage", 0)).await.unwrap();
    assert_eq!(reply.status, StatusCode::NOT_FOUND);
}
