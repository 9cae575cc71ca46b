//! Two members listen on each partition, so losing or restarting one loses nothing.

use std::{
    cell::{Cell, RefCell},
    fs,
    time::Duration,
};

use anyhow::ensure;
use http::StatusCode;
use pombal_tests::{
    Journal, Member, Protocol, Provider, Server, Testbed, Transport, data_path, eventually, free_address, holds,
    publisher::Publisher,
};
use serde_json::json;
use tokio::time::sleep;

use crate::common::bytes_of;

/// Each running member is also in the partition for acknowledgements.
async fn wait_for_two_listeners(provider: &Provider, partitions: usize) {
    eventually("two members listen on each partition", async || {
        let mut joined = Vec::new();
        for member in provider.running() {
            joined.push(member.status().await?.overlay.announced.saturating_sub(1));
        }
        ensure!(joined.iter().sum::<usize>() == 2 * partitions && !joined.contains(&0), "they are in {joined:?}");
        Ok(())
    })
    .await;
}

/// Goes on to the next member if one cannot be reached, as clients do. Any answer must be a 200.
async fn read_rotating(members: &[Member], stream: &str, turn: usize) {
    let path = data_path(stream, 0, "last?count=5");
    for member in members.iter().cycle().skip(turn).take(members.len()) {
        if let Ok(reply) = member.get(Protocol::Http1, &path).await {
            return assert_eq!(reply.status, StatusCode::OK, "from {}: {reply:?}", member.url);
        }
    }
    panic!("no member answers");
}

#[tokio::test]
async fn killing_each_member_in_turn_and_a_rolling_restart_lose_no_message_and_fail_no_read() {
    const PARTITIONS: u32 = 24;
    const BUSY: u32 = 4;
    let testbed = Testbed::start().await;
    let mut provider = Provider::launch(&testbed, 3, Transport::Tls).await;
    let (_, owner) = testbed.sdk.user(Server::None).await;
    let stream = owner.create_public_stream("/chat").await;
    owner.set_metadata(&stream, json!({ "partitions": PARTITIONS })).await;
    owner.assign(&stream, provider.address()).await;
    wait_for_two_listeners(&provider, PARTITIONS as usize).await;

    let (sent, is_over) = (RefCell::new(vec![Vec::new(); BUSY as usize]), Cell::new(false));
    let count = || sent.borrow().iter().map(Vec::len).sum::<usize>();
    let publishing = async {
        while !is_over.get() {
            let partition = count() as u32 % BUSY;
            let message = owner.publish(&stream, partition, json!({ "number": count() })).await;
            sent.borrow_mut()[partition as usize].push(message);
            sleep(Duration::from_millis(30)).await;
        }
    };
    let remotes: Vec<Member> = provider.members.iter().map(Member::remote).collect();
    let reading = async {
        for turn in (0..3).cycle().take_while(|_| !is_over.get()) {
            read_rotating(&remotes, &stream, turn).await;
            sleep(Duration::from_millis(30)).await;
        }
    };
    let faults = async {
        let flow = async || {
            let goal = count() + 5 * BUSY as usize;
            eventually("more is published", async || (count() >= goal).then_some(()).ok_or(anyhow::anyhow!("not yet")))
                .await;
        };
        flow().await;
        for victim in 0..3 {
            provider.members[victim].kill();
            wait_for_two_listeners(&provider, PARTITIONS as usize).await;
            flow().await;
            provider.start().await;
            wait_for_two_listeners(&provider, PARTITIONS as usize).await;
        }
        // As Kubernetes does it: the next goes as soon as the last is ready. The leader is first, so that one is stopped.
        let leader = provider.leader().await;
        for victim in (0..3).map(|step| (leader + step) % 3) {
            provider.members[victim].stop().await;
            let status = provider.running().next().unwrap().status().await.unwrap();
            let successor = status.leader_address().expect("the leadership was not handed over");
            assert_ne!(successor, provider.members[victim].cluster_address);
            provider.start().await;
        }
        flow().await;
        is_over.set(true);
    };
    tokio::join!(publishing, reading, faults);

    for (partition, sent) in (0..).zip(sent.take()) {
        assert_eq!(provider.agreed_history(&stream, partition, sent.len()).await.messages, bytes_of(&sent));
    }
    assert!(provider.members.iter().all(|member| !member.log().contains("stopping before the other members")));
}

#[tokio::test]
async fn members_that_restart_while_the_entry_points_are_down_are_still_found() {
    let testbed = Testbed::start().await;
    let mut provider = Provider::launch(&testbed, 3, Transport::Plain).await;
    let mut journal = Journal::assign(&testbed, &provider, Publisher::start(&testbed).await).await;
    let files: Vec<_> = provider.members.iter().map(|member| member.data_dir().join("known-nodes")).collect();
    eventually("the first member has saved a node", async || {
        holds!(fs::read_to_string(&files[0])?.contains(&testbed.entry_point_url))
    })
    .await;

    provider.kill();
    // The other two have to ask the first.
    files[1..].iter().for_each(|file| fs::write(file, "").unwrap());
    let dead = format!(r#"[{{ node_id = "{}", url = "ws://{}" }}]"#, "1".repeat(40), free_address());
    provider.set("POMBAL_OVERLAY__ENTRY_POINTS", &dead);
    provider.start().await;
    for member in &provider.members {
        member.wait_for_gauge("pombal_overlay_entries_found_ratio", 1.0).await;
    }
    journal.add(&provider, 1, 100).await;
}
