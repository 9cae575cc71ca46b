//! Our share of layer 0: holding entries, and routing for others.

use std::time::{Duration, Instant};

use anyhow::ensure;
use pombal_overlay::{EntryPoint, NodeId};
use pombal_tests::{eventually, stock::new_address};

use crate::scene::{ENTRY, Scene};

/// An address whose node id is nearer to partition 0's key than any other.
async fn beside_the_key(stock: &Scene) -> EntryPoint {
    let mut id = *stock.ask::<String>("key", ENTRY).await.parse::<NodeId>().unwrap().as_bytes();
    id[19] ^= 1;
    EntryPoint { node_id: id.into(), ..new_address() }
}

/// A lookup that misses an answer takes four seconds or ten, every time.
async fn fetch_without_a_time_out(stock: &Scene, node: usize, listed: impl Fn(&[String]) -> bool) {
    eventually(&format!("stock node {node} fetches the list without waiting for a time-out"), async || {
        let started = Instant::now();
        let list: Vec<String> = stock.ask("listed", node).await;
        ensure!(listed(&list), "it got {list:?}");
        ensure!(started.elapsed() < Duration::from_secs(1), "it took {:?}", started.elapsed());
        Ok(())
    })
    .await;
}

#[tokio::test]
async fn stock_lookups_complete_with_us_beside_the_key() {
    let stock = Scene::with_entry_point().await;
    let (writer, reader) = (stock.start_with_server().await, stock.start_with_server().await);
    let ours = stock.ours_at(beside_the_key(&stock).await).await;
    for node in [ENTRY, writer, reader] {
        stock.comes_to_have("connections", node, ours.id(), true).await;
    }

    assert!(stock.has("store", writer, ours.id()).await, "we are one of the holders");
    fetch_without_a_time_out(&stock, reader, |list| list.len() == 1).await;
}

#[tokio::test]
async fn among_thirty_nodes_we_need_no_entry_point() {
    let stock = Scene::with_entry_point().await;
    let mut nodes = Vec::new();
    for _ in 0..27 {
        nodes.push(stock.start_with_server().await);
    }
    let (holder, mut listener) = (stock.ours_at(beside_the_key(&stock).await).await, stock.ours().await);
    eventually("both have explored the network", async || {
        let links = [&holder, &listener].map(|ours| ours.overlay.status().connections);
        ensure!(links.iter().all(|&count| count >= 8), "they have {links:?} links");
        Ok(())
    })
    .await;
    stock.ask::<()>("stop", ENTRY).await;

    listener.join(1).await;
    let id = listener.id().to_string();
    for &node in &nodes {
        fetch_without_a_time_out(&stock, node, |list| list.contains(&id)).await;
    }
    let sent = crate::scene::message(1);
    stock.broadcast(nodes[0], &sent).await;
    assert_eq!(listener.next().await, sent);
}
