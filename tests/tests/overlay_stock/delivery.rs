//! Messages between stock nodes and ours.

use std::time::{Duration, Instant};

use anyhow::ensure;
use futures::future::join_all;
use pombal_tests::eventually;
use serde_json::{Value, json};
use tokio::time::sleep;

use crate::scene::{ENTRY, STREAM, Scene, message, part};

#[tokio::test]
async fn a_link_outlives_three_updates() {
    let mut stock = Scene::with_entry_point().await;
    let mut ours = stock.ours().await;
    ours.join(1).await;
    let node = stock.start_serverless().await;
    let first = message(1);
    stock.broadcast(node, &first).await;
    assert_eq!(ours.next().await, first);
    stock.comes_to_have("neighbors", node, ours.id(), true).await;

    // The rest is idle.
    stock.turn = None;
    let started = Instant::now();
    while started.elapsed() < Duration::from_secs(38) {
        assert!(stock.has("neighbors", node, ours.id()).await, "dropped after {:?}", started.elapsed());
        assert_eq!(ours.overlay.neighbor_count(&part(0)), 1, "after {:?}", started.elapsed());
        sleep(Duration::from_millis(50)).await;
    }
}

#[tokio::test]
async fn three_peers_get_first_messages_of_twelve_partitions_even_with_one_dead_and_listed() {
    let stock = Scene::with_entry_point().await;
    let mut peers = vec![stock.ours().await, stock.ours().await, stock.ours().await];
    join_all(peers.iter().map(|peer| peer.join(12))).await;
    stock.first_messages_reach(&mut peers, 12).await;

    let dead = peers.remove(0).id();
    stock.first_messages_reach(&mut peers, 12).await;

    peers.push(stock.ours().await);
    peers[2].join(12).await;
    assert!(stock.has("listed", ENTRY, dead).await);
    stock.first_messages_reach(&mut peers, 12).await;
}

#[tokio::test]
async fn a_serverless_publisher_that_came_first_is_found_and_later_told_that_we_leave() {
    let stock = Scene::with_entry_point().await;
    let node = stock.start_serverless().await;
    stock.ask::<()>("join", node).await;
    eventually("the publisher is listed", async || {
        ensure!(!stock.ask::<Vec<String>>("listed", ENTRY).await.is_empty());
        Ok(())
    })
    .await;
    let early = message(1);
    stock.broadcast(node, &early).await;

    let mut ours = stock.ours().await;
    ours.join(1).await;
    assert_eq!(ours.next().await, early);
    stock.comes_to_have("neighbors", node, ours.id(), true).await;

    ours.overlay.leave(&part(0));
    stock.comes_to_have("listed", ENTRY, ours.id(), false).await;
    stock.comes_to_have("neighbors", node, ours.id(), false).await;
    assert!(stock.has("connections", node, ours.id()).await);
    ours.overlay.shutdown().await;
    stock.comes_to_have("connections", node, ours.id(), false).await;
}

#[tokio::test]
async fn an_sdk_subscriber_accepts_a_signed_message_published_just_before_it_came() {
    let stock = Scene::with_entry_point().await;
    let ours = stock.ours().await;
    ours.join(1).await;
    let client = stock.new_client(STREAM).await;
    let args = json!({ "client": client, "stream": STREAM, "partition": 0, "content": { "from": "pombal" } });
    let signed = hex::decode(stock.call::<String>("sign", args.clone()).await).unwrap();

    ours.overlay.publish(&part(0), signed.into()).unwrap();
    stock.call::<()>("subscribe", args.clone()).await;
    eventually("the subscriber has it", async || {
        ensure!(stock.call::<Value>("delivered", args.clone()).await == json!([{ "from": "pombal" }]));
        Ok(())
    })
    .await;
}

#[tokio::test]
async fn two_stock_nodes_linked_only_through_us_hear_each_other_up_to_the_largest_frame() {
    let stock = Scene::with_entry_point().await;
    let mut ours = stock.ours().await;
    ours.join(1).await;
    // Without servers they could meet only by WebRTC, which finds no route on loopback.
    let [a, b] = [stock.start_serverless().await, stock.start_serverless().await];
    for node in [a, b] {
        stock.ask::<()>("join", node).await;
        stock.comes_to_have("neighbors", node, ours.id(), true).await;
    }
    for (from, to) in [(a, b), (b, a)] {
        let sent = message(240 << 10);
        stock.broadcast(from, &sent).await;
        assert_eq!(ours.next().await, sent);
        stock.comes_to_have("received", to, hex::encode(sent), true).await;
        assert_eq!(stock.ask::<Vec<String>>("neighbors", to).await, [ours.id().to_string()]);
    }

    let largest =
        ((1 << 20) - 600..1 << 20).rev().map(message).find(|it| ours.overlay.publish(&part(0), it.clone()).is_ok());
    stock.comes_to_have("received", a, hex::encode(largest.unwrap()), true).await;
}
