//! Strangers with fresh keys cannot turn an RPC's rate limit into an outage.

use std::time::Instant;

use futures::future::join_all;
use pombal_proto::SigningKey;
use pombal_tests::{
    Provider, Testbed, eventually, holds,
    pombo::{Channel, Kind, Mode, Role},
    publisher::{Note, Publisher},
    random_bytes,
    rpc_proxy::{Manners, OverLimit, RpcProxy},
    signed::throwaway_key,
};
use serde_json::json;

use crate::common::{may_read, timestamps};

const FLOOD_MESSAGES: usize = 1000;

async fn metered(testbed: &Testbed, calls_per_second: u32, lacks_multicall: bool) -> RpcProxy {
    let calls_per_second = Some((calls_per_second, OverLimit::Http429));
    RpcProxy::start_with(testbed, Manners { calls_per_second, lacks_multicall, ..Manners::default() }, 0).await
}

/// Fails unless the note becomes the stream's last row, and `expected` are then all of them.
async fn store(provider: &Provider, publisher: &Publisher, note: Note, key: &SigningKey, expected: &mut Vec<u64>) {
    publisher.publish(&note, key).await;
    expected.push(note.timestamp);
    eventually("an honest message is stored", async || {
        let rows = timestamps(&provider.members[0], key, &note.stream).await.expect("an honest read was refused");
        assert!(rows.iter().all(|row| expected.contains(row)), "a stranger's message is served");
        holds!(rows == *expected)
    })
    .await;
}

async fn flood_under_fresh_keys(lacks_multicall: bool) {
    let testbed = Testbed::start().await;
    let rpc = metered(&testbed, 25, lacks_multicall).await;
    let mut provider = Provider::behind(&testbed, 3, &rpc).await;
    provider.start().await;
    let (sdk, publisher) = (&testbed.sdk, Publisher::start(&testbed).await);
    let (owner, other_owner, author) = (sdk.new_account().await, sdk.new_account().await, throwaway_key());
    let gated = Channel::stored_by(&testbed, &provider, &other_owner, Kind::Visible(Mode::Closed)).await;
    let streams = owner.create_open_streams(&testbed, "flooded", 1, 1).await;
    let (flooded, private) = (&streams[0], gated.stream(Role::Messages));
    owner.set_public(&testbed, flooded, false, true).await;
    owner.set_publisher(&testbed, flooded, author.address(), true).await;
    owner.assign(&testbed, &streams, &provider).await;
    let members = [sdk.new_account().await, sdk.new_account().await, sdk.new_account().await];
    for member in &members {
        gated.gate().admit(member).await;
    }
    publisher.join(flooded, 0, 2).await;

    for _ in 0..FLOOD_MESSAGES {
        publisher.publish(&Note::json(flooded, 0, json!("spam")), &throwaway_key()).await;
    }
    // No member has heard of any of these keys either.
    let (mut flooded_rows, mut private_rows) = (Vec::new(), Vec::new());
    for member in &members {
        let (key, start) = (member.signing_key(), Instant::now());
        store(&provider, &publisher, Note::json(flooded, 0, json!("honest")), &author, &mut flooded_rows).await;
        let note = Note { gate: Some(gated.gate().address()), ..Note::json(&private, 0, json!("honest")) };
        store(&provider, &publisher, note, &key, &mut private_rows).await;
        assert_eq!(join_all(provider.members.iter().map(|it| may_read(it, &key, &private))).await, [true; 3]);
        println!("two honest messages and their reads took {:.1?}", start.elapsed());
    }

    // At a call each, the last of them would take minutes.
    let refused = if lacks_multicall { 100 } else { FLOOD_MESSAGES };
    provider.wait_for_outcome("missing_permission", refused as u64).await;
    assert_eq!(timestamps(&provider.members[1], &author, flooded).await.unwrap(), flooded_rows);
    assert_eq!(provider.outcomes("stored_unverified").await.unwrap(), 0);
    assert!(!lacks_multicall || rpc.spoiled() > 0, "the limit was never reached");
}

#[tokio::test]
async fn a_flood_under_fresh_keys_is_refused_and_holds_up_nobody() {
    flood_under_fresh_keys(false).await;
}

#[tokio::test]
async fn the_same_without_multicall() {
    flood_under_fresh_keys(true).await;
}

#[tokio::test]
async fn messages_that_wait_for_the_chain_go_to_disk_survive_a_restart_and_stop_no_other_stream() {
    const BYTES: usize = 200 << 10;
    let testbed = Testbed::start_to_wait().await;
    let rpc = metered(&testbed, 5, true).await;
    let mut provider = Provider::behind(&testbed, 1, &rpc).await;
    // Strangers in one owner's streams get 4 MiB of memory, and 8 MiB of disk.
    provider.set("POMBAL_MEMORY__LIMIT", "256MiB");
    provider.set("POMBAL_STORAGE__SPOOL_MAX", "64MiB");
    let (owner, other_owner) = (testbed.sdk.new_account().await, testbed.sdk.new_account().await);
    let (flooded, other) = (
        owner.create_open_streams(&testbed, "flooded", 1, 1).await,
        other_owner.create_open_streams(&testbed, "other", 1, 1).await,
    );
    owner.set_public(&testbed, &flooded[0], false, true).await;
    other_owner.set_public(&testbed, &other[0], false, true).await;
    let newcomer = throwaway_key();
    owner.set_publisher(&testbed, &flooded[0], newcomer.address(), true).await;
    owner.assign(&testbed, &flooded, &provider).await;
    other_owner.assign(&testbed, &other, &provider).await;
    provider.start().await;
    let publisher = Publisher::start(&testbed).await;
    publisher.join(&other[0], 0, 1).await;

    let send = async |provider: &Provider, key: &SigningKey| {
        let received = async || provider.counted("pombal_overlay_messages_total", "new").await.unwrap();
        let (note, before) = (Note::binary(&flooded[0], 0, random_bytes(BYTES).into()), received().await);
        publisher.publish(&note, key).await;
        while received().await == before {}
        note.timestamp
    };
    let on_disk = async || provider.members[0].gauge("pombal_ingest_waiting_bytes{place=\"disk\"}").await.unwrap();
    while on_disk().await < 5.0 * BYTES as f64 {
        send(&provider, &throwaway_key()).await;
    }
    let mut expected = vec![send(&provider, &newcomer).await];
    while provider.outcomes("waiting_full").await.unwrap() == 0 {
        send(&provider, &throwaway_key()).await;
    }
    let note = Note::json(&other[0], 0, json!("elsewhere"));
    store(&provider, &publisher, note, &other_owner.signing_key(), &mut Vec::new()).await;
    expected.push(send(&provider, &owner.signing_key()).await);

    provider.members[0].stop().await;
    publisher.stop().await;
    rpc.change_manners(|manners| manners.calls_per_second = None);
    provider.start().await;
    let member = &provider.members[0];
    provider.wait_for_outcome("missing_permission", 1).await;
    member.wait_for_gauge("pombal_ingest_waiting_bytes{place=\"disk\"}", 0.0).await;
    assert_eq!(timestamps(member, &newcomer, &flooded[0]).await.unwrap(), expected);
}
