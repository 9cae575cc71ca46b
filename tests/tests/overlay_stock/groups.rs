//! A partition's members as they come, go and split.

use std::collections::HashSet;

use anyhow::ensure;
use bytes::Bytes;
use pombal_tests::{
    eventually,
    stock::{describe, new_address},
};
use serde_json::json;

use crate::scene::{ENTRY, Ours, Scene, message, part};

#[tokio::test]
async fn we_get_into_a_full_group_and_stay_in_it_as_it_grows() {
    let stock = Scene::with_entry_point().await;
    let mut nodes = vec![ENTRY];
    for _ in 0..4 {
        nodes.push(stock.start_with_server().await);
    }
    for &node in &nodes {
        stock.ask::<()>("join", node).await;
    }
    for &node in &nodes {
        eventually("the stock node is full", async || {
            ensure!(stock.ask::<Vec<String>>("neighbors", node).await.len() == 4);
            Ok(())
        })
        .await;
    }

    // From here on, every link is made by an interleave.
    let mut ours = stock.ours().await;
    ours.join(1).await;
    for _ in 0..3 {
        nodes.push(stock.start_with_server().await);
        stock.ask::<()>("join", nodes[nodes.len() - 1]).await;
    }
    eventually("both ends agree on our links", async || {
        let mut links = 0;
        for &node in &nodes {
            let neighbors: Vec<String> = stock.ask("neighbors", node).await;
            ensure!(neighbors.len() >= 3, "node {node} has {neighbors:?}");
            links += usize::from(neighbors.contains(&ours.id().to_string()));
        }
        let counted = ours.overlay.neighbor_count(&part(0));
        ensure!(links >= 3 && links == counted, "they count {links} and we count {counted}");
        Ok(())
    })
    .await;

    let own = message(1);
    ours.overlay.publish(&part(0), own.clone()).unwrap();
    for &node in &nodes {
        stock.comes_to_have("received", node, hex::encode(&own), true).await;
        let sent = message(1);
        stock.broadcast(node, &sent).await;
        assert_eq!(ours.next().await, sent, "neither an echo nor a duplicate comes between");
    }
}

/// Waits until every member has three neighbours or more.
async fn settle(stock: &Scene, nodes: &[usize], peers: &[Ours]) {
    eventually("every member has its neighbours", async || {
        let mut counts: Vec<_> = peers.iter().map(|peer| peer.overlay.neighbor_count(&part(0))).collect();
        for &node in nodes {
            counts.push(stock.ask::<Vec<String>>("neighbors", node).await.len());
        }
        ensure!(counts.iter().all(|&count| count >= 3), "they have {counts:?}");
        Ok(())
    })
    .await;
}

#[tokio::test]
async fn eight_members_lose_nothing_while_others_come_and_go() {
    let stock = Scene::with_entry_point().await;
    let (mut nodes, mut peers) = (Vec::new(), Vec::new());
    for _ in 0..4 {
        nodes.push(stock.start_with_server().await);
        stock.ask::<()>("join", nodes[nodes.len() - 1]).await;
        peers.push(stock.ours().await);
        peers[peers.len() - 1].join(1).await;
    }

    // The first two of each kind stay throughout. A stock node leaves properly, and one of ours just dies.
    let mut sent = Vec::new();
    for round in 0..6 {
        settle(&stock, &nodes, &peers).await;
        let mut publish = async |count| {
            for _ in 0..count {
                sent.push(message(1));
                stock.broadcast(nodes[0], &sent[sent.len() - 1]).await;
            }
        };
        publish(10).await;
        if round % 2 == 0 {
            stock.ask::<()>("stop", nodes[2]).await;
            publish(10).await;
            let newcomer = stock.start_with_server().await;
            stock.ask::<()>("join", newcomer).await;
            publish(10).await;
            nodes.remove(2);
            nodes.push(newcomer);
        } else {
            peers.remove(2);
            publish(10).await;
            peers.push(stock.ours().await);
            peers[3].overlay.join(part(0));
            publish(10).await;
        }
    }

    for message in &sent {
        stock.comes_to_have("received", nodes[1], hex::encode(message), true).await;
    }
    for peer in &mut peers[..2] {
        let mut missing: HashSet<&Bytes> = sent.iter().collect();
        while !missing.is_empty() {
            assert!(missing.remove(&peer.next().await), "a message came twice");
        }
    }
}

#[tokio::test]
async fn two_groups_made_apart_merge() {
    let mut stock = Scene::with_entry_point().await;
    let mut peers = [stock.ours().await, stock.ours().await];
    for peer in &peers {
        peer.join(1).await;
    }
    let (first, mut apart) = (new_address(), Vec::new());
    for address in [first.clone(), new_address()] {
        let node = stock.start_at(&address).await;
        let args = json!({ "node": node, "part": part(0).to_string(), "peers": [describe(&first)] });
        stock.call::<()>("joinThrough", args).await;
        apart.push(node);
    }
    stock.comes_to_have("neighbors", apart[1], first.node_id, true).await;
    assert_eq!(peers.each_ref().map(|peer| peer.overlay.neighbor_count(&part(0))), [1, 1]);

    // The stock group never reads the list, so the move has to be ours. The rest is mostly waiting.
    stock.ask::<Vec<String>>("store", apart[0]).await;
    stock.turn = None;
    eventually("the groups are linked", async || {
        ensure!(peers.iter().any(|peer| peer.overlay.neighbor_count(&part(0)) > 1));
        Ok(())
    })
    .await;
    let sent = message(1);
    stock.broadcast(apart[1], &sent).await;
    for peer in &mut peers {
        assert_eq!(peer.next().await, sent);
    }
}

#[tokio::test]
async fn a_killed_peer_gets_back_in_with_its_old_id_or_a_new_one() {
    let stock = Scene::with_entry_point().await;
    let publisher = stock.start_serverless().await;
    let address = new_address();
    let renamed = pombal_overlay::EntryPoint { node_id: new_address().node_id, ..address.clone() };
    for address in [address.clone(), address, renamed] {
        let mut ours = stock.ours_at(address).await;
        ours.join(1).await;
        stock.ask::<()>("join", publisher).await;
        eventually("we are linked to the publisher", async || {
            ensure!(ours.overlay.neighbor_count(&part(0)) == 1 && stock.has("neighbors", publisher, ours.id()).await);
            Ok(())
        })
        .await;
        let sent = message(1);
        stock.broadcast(publisher, &sent).await;
        while ours.next().await != sent {}

        // Frees the port.
        ours.server.abort();
        let _ = (&mut ours.server).await;
    }
}
