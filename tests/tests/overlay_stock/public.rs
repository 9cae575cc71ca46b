//! What the public network adds: many nodes behind one IP address, and connections that die unnoticed.

use std::time::Duration;

use pombal_overlay::{EntryPoint, NodeId};
use pombal_tests::stock::{Stock, new_address};
use rustix::process::Signal;
use serde_json::json;
use tokio::time::sleep;

use crate::scene::{ENTRY, Scene, message, part};

#[tokio::test]
async fn with_ten_nodes_on_the_nearest_host_each_holds_our_entry_and_every_fetch_finds_it() {
    let stock = Scene::with_entry_point().await;
    let mut host = *stock.ask::<String>("key", ENTRY).await.parse::<NodeId>().unwrap().as_bytes();
    host[2] ^= 1;
    let (mut tied, mut others) = (Vec::new(), vec![ENTRY]);
    for _ in 0..10 {
        let node_id = NodeId::from(host).random_tie(&mut rand::rng());
        tied.push(stock.start_at(&EntryPoint { node_id, ..new_address() }).await);
    }
    for _ in 0..4 {
        others.push(stock.start_with_server().await);
    }
    let ours = stock.ours().await;
    ours.join(1).await;
    for &node in &tied {
        stock.comes_to_have("held", node, ours.id(), true).await;
    }
    for node in others {
        assert!(stock.has("listed", node, ours.id()).await, "stock node {node} does not find us");
    }
}

#[tokio::test]
async fn a_member_that_has_stopped_looking_gets_us_into_its_table() {
    let stock = Scene::with_entry_point().await;
    let member = stock.start_serverless().await;
    // Listed, but it never reads the list.
    let args = json!({ "node": member, "part": part(0).to_string(), "peers": [] });
    stock.call::<()>("joinThrough", args).await;
    stock.ask::<Vec<String>>("store", member).await;
    let ours = stock.ours().await;
    ours.join(1).await;
    stock.comes_to_have("contacts", member, ours.id(), true).await;
}

#[tokio::test]
async fn a_phone_that_changes_network_is_heard_although_its_old_socket_looks_alive() {
    // With these ids, the tie-break favours the old connection at our peer and the new one at the entry point.
    let [our_id, phone_id, entry_id] = [0x11, 0xee, 0x80].map(|byte| NodeId::from([byte; 20]));
    let stock = Scene::with_entry_point_as(entry_id).await;
    let mut ours = stock.ours_at(EntryPoint { node_id: our_id, ..new_address() }).await;
    ours.join(1).await;

    let [before, after] =
        [(); 2].map(|()| Stock::spawn(stock.folder.path(), &stock.ca.file, stock.entry_point.clone()));
    // So that the second process has loaded, and starts its node at once.
    after.ask::<String>("key", 0, &part(0)).await;
    for phone in [&before, &after] {
        let (node, sent) = (phone.start_serverless_as(phone_id).await, message(1));
        phone.broadcast(node, &sent).await;
        assert_eq!(ours.next().await, sent);
        // A younger link is not probed.
        sleep(Duration::from_secs(2)).await;
        phone.signal(Signal::STOP);
    }
}
