//! Rows go when their stream says so, and never before.

use std::time::Duration;

use anyhow::ensure;
use bytes::Bytes;
use http::StatusCode;
use pombal_tests::{
    Account, Client, Permission, Protocol, Provider, Server, Testbed, Transport, Who, data_path, eventually,
    publisher::{DAY, Note, Publisher, now},
    stream_path,
};
use serde_json::{Value, json};

use crate::common::wait_for_failure;

/// How near to the limit rows are dated, on both sides of it. Longer than a test takes.
const MARGIN: u64 = 600_000;

const GRACE: &str = "POMBAL_RETENTION__DELETED_GRACE";

struct World {
    provider: Provider,
    owner: Client,
    account: Account,
    publisher: Publisher,
}

impl World {
    async fn start(testbed: &Testbed) -> World {
        let variables = [("POMBAL_RETENTION__INTERVAL", "1s"), (GRACE, "1h")];
        let provider = Provider::launch_with(testbed, 3, Transport::Tls, &variables).await;
        let (account, owner) = testbed.sdk.user(Server::None).await;
        World { provider, owner, account, publisher: Publisher::start(testbed).await }
    }

    /// A public stream of two partitions.
    async fn stream(&self, path: &str, storage_days: Option<u64>) -> String {
        let stream = self.owner.create_stream(path, metadata(storage_days)).await;
        self.owner.grant(&stream, Who::Everyone, Permission::Subscribe).await;
        self.assign(&stream).await;
        stream
    }

    /// Returns once every member serves the stream.
    async fn assign(&self, stream: &str) {
        self.owner.assign_without_waiting(stream, self.provider.address()).await;
        for member in &self.provider.members {
            member.wait_until_assigned(stream, 0).await;
            member.wait_for_rows(stream, 0, 0).await;
        }
    }

    /// Only a stream of the same id can show which rows a deleted one has left.
    async fn create_again(&self, path: &str) {
        self.assign(&self.owner.create_public_stream(path).await).await;
    }

    async fn publish(&self, stream: &str, partition: u32, age: u64) -> Bytes {
        let note = Note { timestamp: now() - age, ..Note::json(stream, partition, json!({ "pinned": ["a", "b"] })) };
        self.publisher.publish(&note, &self.account.signing_key()).await
    }

    /// Publishes one message of each age, oldest first, and waits until all are served.
    async fn fill(&self, stream: &str, partition: u32, ages: &[u64]) -> Vec<Bytes> {
        let mut messages = Vec::new();
        for &age in ages {
            messages.push(self.publish(stream, partition, age).await);
        }
        assert_eq!(self.provider.agreed_history(stream, partition, ages.len()).await.messages, messages);
        messages
    }

    async fn assert_too_old(&self, stream: &str, age: u64) {
        let before = self.provider.outcomes("expired").await.unwrap();
        self.publish(stream, 0, age).await;
        self.provider.wait_for_outcome("expired", before + 1).await;
    }

    /// Returns after a whole run that began after the call.
    async fn wait_for_a_run(&self) {
        let runs = async || self.provider.counted("pombal_retention_runs_total", "complete").await;
        let before = runs().await.unwrap();
        eventually("retention has run twice more", async || {
            let more = runs().await? - before;
            ensure!(more >= 2, "it has run {more} times");
            Ok(())
        })
        .await
    }

    async fn assert_rows(&self, stream: &str, partition: u32, expected: &[Bytes]) {
        for member in self.provider.running() {
            let place = format!("{stream}#{partition} on {}", member.url);
            assert_eq!(member.history(stream, partition).await.unwrap().messages, expected, "{place}");
            let totals = member.get(Protocol::Http1, &stream_path(stream, "metadata", partition)).await.unwrap();
            let totals: Value = totals.json().unwrap();
            assert_eq!(totals["totalMessages"], expected.len(), "{place}");
            assert_eq!(totals["totalBytes"], expected.iter().map(Bytes::len).sum::<usize>(), "{place}");
        }
    }

    async fn wait_until_not_found(&self, stream: &str) {
        for member in &self.provider.members {
            eventually(&format!("{stream} is not found"), async || {
                let status = member.get(Protocol::Http1, &data_path(stream, 0, "last")).await?.status;
                ensure!(status == StatusCode::NOT_FOUND, "it is {status}");
                Ok(())
            })
            .await;
        }
    }
}

fn metadata(storage_days: Option<u64>) -> Value {
    storage_days.map_or(json!({ "partitions": 2 }), |days| json!({ "partitions": 2, "storageDays": days }))
}

#[tokio::test]
async fn rows_expire_per_stream_with_any_one_member_down_and_never_early() {
    let testbed = Testbed::start_to_wait().await;
    let mut world = World::start(&testbed).await;
    let (brief, lasting) = (world.stream("/brief-1", Some(30)).await, world.stream("/lasting-1", Some(30)).await);
    let limits = [20, 10, 1];
    let ages = limits.map(|days| [days * DAY + MARGIN, days * DAY - MARGIN]).concat();
    let briefs = [world.fill(&brief, 0, &ages).await, world.fill(&brief, 1, &ages).await];
    let lastings = world.fill(&lasting, 0, &ages).await;

    let leader = world.provider.leader().await;
    for (round, days) in limits.into_iter().enumerate() {
        world.provider.members[(leader + round) % 3].kill();
        world.owner.set_metadata(&brief, metadata(Some(days))).await;
        world.wait_for_a_run().await;
        let check = async |world: &World| {
            world.assert_rows(&brief, 0, &briefs[0][2 * round + 1..]).await;
            world.assert_rows(&brief, 1, &briefs[1][2 * round + 1..]).await;
            world.assert_rows(&lasting, 0, &lastings).await;
        };
        check(&world).await;
        world.provider.start().await;
        check(&world).await;
    }

    // A longer period does not reopen the time that has been cleared.
    world.owner.set_metadata(&brief, metadata(Some(30))).await;
    world.wait_for_a_run().await;
    world.assert_too_old(&brief, 5 * DAY).await;
    world.assert_rows(&brief, 0, &briefs[0][5..]).await;
}

#[tokio::test]
async fn republished_admin_artifact_outlives_its_original_and_only_admin_streams_pass_a_year() {
    let testbed = Testbed::start_to_wait().await;
    let world = World::start(&testbed).await;

    let mut kept = Vec::new();
    for (path, asked, granted) in
        [("/unset-1", None, 180), ("/long-1", Some(1000), 365), ("/unset-3", None, 365), ("/long-3", Some(1000), 1000)]
    {
        let stream = world.stream(path, asked).await;
        world.assert_too_old(&stream, granted * DAY + MARGIN).await;
        kept.push((world.fill(&stream, 0, &[granted * DAY - MARGIN]).await, stream));
    }

    // Its owner published the same content again after eight days.
    let admin = world.stream("/room-3", Some(30)).await;
    let artifacts = world.fill(&admin, 0, &[11 * DAY, 3 * DAY]).await;
    world.owner.set_metadata(&admin, metadata(Some(10))).await;
    world.wait_for_a_run().await;

    world.assert_rows(&admin, 0, &artifacts[1..]).await;
    for (messages, stream) in kept {
        world.assert_rows(&stream, 0, &messages).await;
    }
}

#[tokio::test]
async fn deleted_stream_is_not_found_and_is_dropped_only_after_the_grace_period() {
    let testbed = Testbed::start_to_wait().await;
    let mut world = World::start(&testbed).await;
    let (doomed, revived) = (world.stream("/doomed-1", None).await, world.stream("/revived-1", None).await);
    world.fill(&doomed, 0, &[0]).await;
    // Older than the grace period, which must run from the deletion.
    let survivors = world.fill(&revived, 0, &[30 * DAY]).await;

    world.account.delete_stream(&testbed, &revived).await;
    world.wait_until_not_found(&revived).await;
    world.wait_for_a_run().await;
    world.create_again("/revived-1").await;

    world.account.delete_stream(&testbed, &doomed).await;
    world.wait_until_not_found(&doomed).await;
    let key = world.account.signing_key();
    for member in &world.provider.members {
        let replies = [
            member.signed_get(&key, &doomed, 0, "from?fromTimestamp=0").await,
            member.get(Protocol::Http1, &stream_path(&doomed, "metadata", 0)).await,
            member.purge(&key, &doomed, 0, &[(now(), 0)]).await,
            member.stored(&key, &doomed, 0, &[(now(), 0)]).await,
        ];
        assert_eq!(replies.map(|reply| reply.unwrap().status), [StatusCode::NOT_FOUND; 4]);
    }

    // The deletion has been noted, and by the new setting its grace is soon over.
    world.wait_for_a_run().await;
    world.provider.kill();
    world.provider.set(GRACE, "1s");
    world.provider.start().await;
    tokio::time::sleep(Duration::from_secs(2)).await;
    // Retention goes by the chain's time too, which moves only with a block.
    testbed.sdk.mine(1).await;
    world.wait_for_a_run().await;
    world.create_again("/doomed-1").await;
    world.assert_rows(&doomed, 0, &[]).await;
    world.assert_rows(&revived, 0, &survivors).await;
    assert!(world.provider.has_logged(&["dropped the rows of a deleted stream", &doomed, "rows=1"]));
}

#[tokio::test]
async fn when_most_streams_seem_deleted_their_rows_stay_until_the_operator_confirms() {
    let testbed = Testbed::start_to_wait().await;
    let mut world = World::start(&testbed).await;
    let paths = ["/one-1", "/two-1", "/three-1", "/four-1"];
    let mut streams = Vec::new();
    for path in paths {
        let stream = world.stream(path, None).await;
        streams.push((world.fill(&stream, 0, &[DAY, 0]).await, stream));
    }
    for (_, stream) in &streams[..3] {
        world.account.delete_stream(&testbed, stream).await;
        world.wait_until_not_found(stream).await;
    }
    world.wait_for_a_run().await;
    world.provider.kill();
    world.provider.set(GRACE, "0s");
    world.provider.start().await;
    testbed.sdk.mine(5).await;
    world.wait_for_a_run().await;

    let member = &world.provider.members[0];
    let rows = async || {
        let listed = member.report("streams", &[]).await;
        listed["streams"].as_array().unwrap().iter().map(|it| it["rows"].as_u64().unwrap()).sum::<u64>()
    };
    wait_for_failure(member, &["3 streams seem deleted", "drop-deleted"]).await;
    member.wait_for_gauge("pombal_retention_streams_held", 3.0).await;
    assert!(member.refusal("drop-deleted", &[]).await.contains("--yes"));
    assert_eq!(rows().await, 8);

    assert!(member.run("drop-deleted", &["--yes"]).await.unwrap().contains("Dropped 6 rows of 3 streams"));
    assert_eq!(rows().await, 2);
    world.assert_rows(&streams[3].1, 0, &streams[3].0).await;
    member.wait_for_gauge("pombal_retention_streams_held", 0.0).await;
    assert!(world.provider.has_logged(&["dropped the rows of a deleted stream", &streams[0].1, "rows=2"]));
}
