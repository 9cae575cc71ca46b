//! One stream cannot take the provider from the others.

use std::time::Duration;

use anyhow::ensure;
use pombal_tests::{
    Journal, Provider, Server, SmallDisk, Testbed, Transport, eventually, holds,
    publisher::{DAY, Note, Publisher, now},
    signed::throwaway_key,
};
use serde_json::json;

const CHUNK_BYTES: usize = 240 << 10;

#[tokio::test]
async fn a_stream_or_an_owner_stops_at_its_quota_and_goes_on_when_there_is_room() {
    let testbed = Testbed::start().await;
    let variables = [("POMBAL_QUOTA__STREAM_BYTES", "1MiB"), ("POMBAL_QUOTA__OWNER_PARTITIONS", "5")];
    let provider = Provider::launch_with(&testbed, 1, Transport::Plain, &variables).await;
    let mut flood = Journal::assign(&testbed, &provider, Publisher::start(&testbed).await).await;
    let mut chat = Journal::assign(&testbed, &provider, Publisher::start(&testbed).await).await;
    let member = &provider.members[0];

    flood.add(&provider, 4, CHUNK_BYTES).await;
    flood.publisher.publish(&flood.note(CHUNK_BYTES), &flood.key).await;
    provider.wait_for_outcome("over_quota", 1).await;
    chat.add(&provider, 1, CHUNK_BYTES).await;
    let listed = member.report("streams", &["--sort", "rows"]).await;
    let first = &listed["streams"][0];
    assert_eq!(
        [&first["id"], &first["rows"], &first["state"]],
        [&json!(flood.stream), &json!(4), &json!("over quota")]
    );

    let target = flood.rows.remove(0).0.target();
    member.purge(&flood.key, &flood.stream, 0, &[target]).await.unwrap().results();
    flood.add(&provider, 1, CHUNK_BYTES).await;

    let owner = testbed.sdk.new_account().await;
    owner.assign(&testbed, &owner.create_open_streams(&testbed, "wide", 2, 4).await, &provider).await;
    let is_held_to_five = async || {
        ensure!(member.gauge("pombal_quota_partitions_refused").await? == 3.0);
        // The two journals, and the acknowledgements.
        ensure!(member.status().await?.overlay.partitions == 5 + 3);
        Ok(())
    };
    member.eventually("listens on five of the owner's eight partitions", is_held_to_five).await;
    assert!(member.run("streams", &[]).await.unwrap().contains("the quotas on partitions leave it 1 of its 4"));
}

#[tokio::test]
async fn commands_set_one_tenants_quota_and_the_list_of_owners_on_every_member() {
    let testbed = Testbed::start().await;
    let variables = [("POMBAL_QUOTA__STREAM_BYTES", "1MiB")];
    let mut provider = Provider::launch_with(&testbed, 3, Transport::Plain, &variables).await;
    let mut friend = Journal::assign(&testbed, &provider, Publisher::start(&testbed).await).await;
    let mut stranger = Journal::assign(&testbed, &provider, Publisher::start(&testbed).await).await;
    let [(ours, listed), (theirs, other)] =
        [&friend, &stranger].map(|it| (it.stream.clone(), it.stream.split('/').next().unwrap().to_owned()));
    let refusal = async |provider: &Provider, stream: &str| {
        let report = provider.members[2].report("streams", &[]).await;
        report["streams"].as_array().unwrap().iter().find(|it| it["id"] == stream).unwrap()["refusal"].clone()
    };

    let member = &provider.members[0];
    for (size, cause) in [("50", "with its unit"), ("0GiB", "pombal block")] {
        let output = member.output("quota", &[&ours, size]).await.unwrap();
        assert!(!output.status.success() && String::from_utf8(output.stderr).unwrap().contains(cause));
    }
    member.run("quota", &[&ours, "3 MiB"]).await.unwrap();
    friend.add(&provider, 6, CHUNK_BYTES).await;
    stranger.add(&provider, 2, CHUNK_BYTES).await;
    assert!(member.refusal("quota", &[&other, "100KiB"]).await.contains("will be dropped"));
    member.run("quota", &[&other, "100KiB", "--yes"]).await.unwrap();
    assert_eq!(refusal(&provider, &theirs).await, "its owner has reached its quota of 100.0 KiB");
    stranger.publisher.publish(&stranger.note(CHUNK_BYTES), &stranger.key).await;
    provider.wait_for_outcome("over_quota", 1).await;
    member.run("quota", &[&other, "default"]).await.unwrap();

    assert!(member.refusal("owners", &["only-listed"]).await.contains("the list is empty"));
    member.run("owners", &["add", &listed.to_uppercase()]).await.unwrap();
    assert!(member.refusal("owners", &["only-listed"]).await.contains(&theirs));
    member.run("owners", &["only-listed", "--yes"]).await.unwrap();
    member
        .eventually("leaves the stranger's stream", async || holds!(stranger.publisher.neighbours(&theirs, 0) == 0))
        .await;

    provider.kill();
    provider.start().await;
    let member = &provider.members[1];
    assert_eq!(member.report("owners", &["list"]).await, json!({ "only_listed": true, "owners": [listed] }));
    assert_eq!(member.report("quota", &[]).await["quotas"][0]["quota_bytes"], 3 << 20);
    assert_eq!(refusal(&provider, &theirs).await, "its owner is not listed");
    assert_eq!(refusal(&provider, &ours).await, json!(null));
    member.wait_for_gauge("pombal_quota_partitions_refused", 1.0).await;
    assert_eq!(member.history(&theirs, 0).await.unwrap().messages.len(), 2);

    member.run("owners", &["anyone"]).await.unwrap();
    stranger.publisher.join(&theirs, 0, 2).await;
    stranger.add(&provider, 1, 100).await;
    assert_eq!(member.audit().await.len(), 6);
    member.run("verify", &[]).await.unwrap();
}

#[tokio::test]
async fn a_flood_stops_at_the_reserve_of_the_smallest_disk_and_all_else_goes_on() {
    let testbed = Testbed::start().await;
    let mut provider = Provider::configure(&testbed, 3, Transport::Plain).await;
    for (variable, value) in [
        ("STORAGE__LOG_KEEP", "2MiB"),
        ("MEMORY__LIMIT", "256MiB"),
        ("RETENTION__INTERVAL", "1s"),
        ("DISK__RESERVE", "160MiB"),
    ] {
        provider.set(&format!("POMBAL_{variable}"), value);
    }
    let _disk = SmallDisk::create(&provider.members[2].data_dir(), 224 << 20).await;
    provider.register(&provider.urls()).await;
    provider.start().await;
    let mut chat = Journal::assign(&testbed, &provider, Publisher::start(&testbed).await).await;
    let (owner, client) = testbed.sdk.user(Server::None).await;
    let (flood, key) = (client.create_public_stream("/flood").await, owner.signing_key());
    client.assign(&flood, provider.address()).await;
    chat.add(&provider, 2, 100).await;

    let (content, start) = (chat.note(CHUNK_BYTES).content, now() - 10 * DAY);
    let mut refused = 0;
    for timestamp in start..start + 2000 {
        chat.publisher.publish(&Note { timestamp, ..Note::binary(&flood, 0, content.clone()) }, &key).await;
        tokio::time::sleep(Duration::from_millis(25)).await;
        refused = provider.outcomes("disk_reserve").await.unwrap();
        if refused >= 40 {
            break;
        }
    }
    assert!(refused >= 40, "only {refused} were refused");
    chat.add(&provider, 2, 100).await;
    let target = chat.rows.remove(0).0.target();
    assert_eq!(provider.members[2].purge(&chat.key, &chat.stream, 0, &[target]).await.unwrap().results(), ["deleted"]);
    chat.assert_served(&provider).await;

    client.set_metadata(&flood, json!({ "partitions": 1, "storageDays": 1 })).await;
    let has_room = async || holds!(provider.members[2].gauge("pombal_disk_free_bytes").await? > f64::from(180 << 20));
    eventually("expiry has made room on the small disk", has_room).await;
    let is_stored = async || {
        let message = chat.publisher.publish(&Note::json(&flood, 0, json!("again")), &key).await;
        tokio::time::sleep(Duration::from_millis(500)).await;
        holds!(provider.members[2].history(&flood, 0).await?.messages.contains(&message))
    };
    eventually("the stream is stored again", is_stored).await;
}

#[tokio::test]
async fn purges_that_match_nothing_are_no_way_round_a_quota_or_a_block() {
    let testbed = Testbed::start().await;
    let provider =
        Provider::launch_with(&testbed, 1, Transport::Plain, &[("POMBAL_QUOTA__STREAM_BYTES", "35KB")]).await;
    let mut journal = Journal::assign(&testbed, &provider, Publisher::start(&testbed).await).await;
    journal.add(&provider, 1, 100).await;
    let (member, stream, start) = (&provider.members[0], &journal.stream, now());
    let tombstones_after_purging = async |from: u64, requests: u64| {
        for first in (0..requests).map(|request| from + 100 * request) {
            let targets = Vec::from_iter((first..first + 100).map(|timestamp| (timestamp, 0)));
            assert_eq!(member.purge(&journal.key, stream, 0, &targets).await.unwrap().results(), ["not_found"; 100]);
        }
        let said = String::from_utf8(member.output("export", &["--tombstones-only"]).await.unwrap().stderr).unwrap();
        said.split(' ').nth(4).unwrap().parse::<u32>().unwrap()
    };
    assert_eq!(tombstones_after_purging(start + 365 * DAY, 1).await, 0);
    assert_eq!(tombstones_after_purging(start - DAY, 1).await, 100);
    member.run("block", &[stream, "--yes"]).await.unwrap();
    assert_eq!(tombstones_after_purging(start - 2 * DAY, 3).await, 100);
    member.run("unblock", &[stream]).await.unwrap();
    assert_eq!(tombstones_after_purging(start - 3 * DAY, 10).await, 300);

    // They have left no room for this, but a row can still be erased.
    journal.publisher.publish(&journal.note(5000), &journal.key).await;
    provider.wait_for_outcome("over_quota", 1).await;
    let repeated = [journal.rows[0].0.target(); 2];
    assert_eq!(member.purge(&journal.key, stream, 0, &repeated).await.unwrap().results(), ["deleted", "not_found"]);
    assert!(provider.has_logged(&["purged rows for a client", stream, "rows=1"]));
}

#[tokio::test]
async fn a_position_that_strangers_have_crowded_is_still_purged_whole() {
    const CROWD: usize = 4500;
    let testbed = Testbed::start().await;
    let provider = Provider::launch(&testbed, 1, Transport::Plain).await;
    let (owner, publisher) = (testbed.sdk.new_account().await, Publisher::start(&testbed).await);
    let streams = owner.create_open_streams(&testbed, "open", 1, 1).await;
    owner.assign(&testbed, &streams, &provider).await;
    let (stream, member, [stranger, author, nobody]) =
        (&streams[0], &provider.members[0], [(); 3].map(|()| throwaway_key()));
    let note = Note::json(stream, 0, json!(1));
    for count in 1..=CROWD {
        publisher.publish(&note, if count % 1500 == 0 { &author } else { &stranger }).await;
        if count % 500 == 0 {
            provider.wait_for_outcome("stored", count as u64).await;
        }
    }
    for (key, result, left) in
        [(&nobody, "forbidden", CROWD), (&author, "deleted", CROWD - 3), (&owner.signing_key(), "deleted", 0)]
    {
        assert_eq!(member.purge(key, stream, 0, &[note.target(); 100]).await.unwrap().results()[0], result);
        assert_eq!(member.history(stream, 0).await.unwrap().messages.len(), left);
    }
}
