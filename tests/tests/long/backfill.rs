//! Backfill at the sizes that it is promised for.

use std::{
    cell::Cell,
    time::{Duration, Instant},
};

use pombal_tests::{
    Member, Protocol, Provider, Testbed, Transport, data_path, exports,
    publisher::{DAY, Note, Publisher, now},
    random_bytes,
    second_provider::{catch_up, hand_over},
};
use serde_json::{Value, json};
use tokio::time::{interval, sleep};

const STREAMS: usize = 1000;
const TEXTS_PER_STREAM: u64 = 100;
const CHUNKS_PER_STREAM: u64 = 4;
const MEMORY_LIMIT: u64 = 256 << 20;

#[tokio::test(flavor = "multi_thread")]
async fn a_second_provider_has_ten_thousand_messages_and_a_file_within_thirty_seconds() {
    let handover = hand_over(&Testbed::start().await, 10_000, 50 << 20).await;
    println!("{handover:?}");
    assert!(handover.time < Duration::from_secs(30));
}

#[tokio::test(flavor = "multi_thread")]
async fn members_that_were_down_for_a_minute_fetch_what_they_missed() {
    let missed = catch_up(&Testbed::start().await, Duration::from_secs(60)).await;
    println!("{missed} messages were missed, and fetched");
}

fn p99(mut times: Vec<Duration>) -> Duration {
    times.sort();
    times[times.len() * 99 / 100]
}

/// Sends 200 messages a second until `is_done`. Returns how long some of them took to be served, and how long reads took.
async fn live_traffic(
    publisher: &Publisher,
    stream: &str,
    member: &Member,
    is_done: impl Fn() -> bool,
) -> [Vec<Duration>; 2] {
    let key = pombal_tests::signed::throwaway_key();
    let newest = Cell::new((0, Instant::now()));
    let sending = async {
        let mut ticks = interval(Duration::from_millis(5));
        loop {
            ticks.tick().await;
            let note = Note::json(stream, 0, json!({ "text": "x".repeat(400) }));
            publisher.publish(&note, &key).await;
            newest.set((note.timestamp, Instant::now()));
        }
    };
    let watching = async {
        let (mut visible, mut reads) = (Vec::new(), Vec::new());
        let path = data_path(stream, 0, "last?count=50&format=metadata");
        while !is_done() {
            sleep(Duration::from_millis(20)).await;
            let (timestamp, sent_at) = newest.get();
            loop {
                let asked_at = Instant::now();
                let rows: Vec<Value> = member.get(Protocol::Http1, &path).await.unwrap().json().unwrap();
                reads.push(asked_at.elapsed());
                if rows.last().is_some_and(|row| row["timestamp"].as_u64() >= Some(timestamp)) {
                    break visible.push(sent_at.elapsed());
                }
                sleep(Duration::from_millis(5)).await;
            }
        }
        [visible, reads]
    };
    tokio::select! {
        times = watching => times,
        never = sending => never,
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_thousand_streams_are_fetched_within_the_memory_limit_while_live_traffic_goes_on() {
    let testbed = Testbed::start().await;
    let first = Provider::launch(&testbed, 1, Transport::Plain).await;
    let limit = [("POMBAL_MEMORY__LIMIT", &*MEMORY_LIMIT.to_string())];
    let second = Provider::launch_with(&testbed, 3, Transport::Plain, &limit).await;
    let owner = testbed.sdk.new_account().await;
    let streams = owner.create_open_streams(&testbed, "many", STREAMS, 1).await;
    let live = owner.create_open_streams(&testbed, "live", 1, 1).await;
    owner.assign(&testbed, &streams, &first).await;
    owner.assign(&testbed, &live, &second).await;
    first.members[0].wait_for_streams(STREAMS).await;
    let (key, start, chunk) = (&owner.signing_key(), now() - 120 * DAY, &bytes::Bytes::from(random_bytes(240 << 10)));
    let rows = streams.iter().flat_map(|stream| {
        (0..TEXTS_PER_STREAM + CHUNKS_PER_STREAM).map(move |number| {
            let content = if number < TEXTS_PER_STREAM { chunk.slice(..400) } else { chunk.clone() };
            Note { timestamp: start + number * DAY, ..Note::binary(stream, 0, content) }.sign(key)
        })
    });
    exports::import(&first.members[0], rows).await;
    let (leader, publisher) = (second.leader().await, Publisher::start(&testbed).await);
    let (leader, follower) = (&second.members[leader], &second.members[(leader + 1) % 3]);
    leader.wait_for_history(&live[0], "complete").await;
    publisher.join(&live[0], 0, 2).await;

    owner.assign(&testbed, &streams, &second).await;
    let (start, is_done) = (Instant::now(), Cell::new(false));
    let fetching = async {
        while leader.gauge(r#"pombal_backfill_streams{state="complete"}"#).await.unwrap() <= STREAMS as f64 {
            assert!(start.elapsed() < Duration::from_secs(900), "the fetch does not end");
            sleep(Duration::from_millis(500)).await;
        }
        is_done.set(true);
    };
    let ([visible, reads], ()) = tokio::join!(live_traffic(&publisher, &live[0], follower, || is_done.get()), fetching);
    let time = start.elapsed();

    let totals = async |member: &Member| {
        let report = member.report("streams", &["--sort", "id"]).await;
        let fetched = report["streams"].as_array().unwrap().iter().filter(|it| it["id"] != live[0]);
        Vec::from_iter(fetched.map(|it| (it["rows"].as_u64().unwrap(), it["bytes"].as_u64().unwrap())))
    };
    let fetched = totals(leader).await;
    assert!(fetched == totals(&first.members[0]).await);
    assert!(fetched.len() == STREAMS && fetched.iter().all(|it| it.0 == TEXTS_PER_STREAM + CHUNKS_PER_STREAM));
    let peak = second.members.iter().map(|member| member.peak_resident_bytes().unwrap()).max().unwrap();
    let (samples, visible, read) = (visible.len(), p99(visible), p99(reads));
    println!(
        "{} MiB in {time:.1?}, with a peak of {} MiB; of {samples} live messages, p99 until served {visible:.0?}; reads {read:.0?}",
        fetched.iter().map(|it| it.1).sum::<u64>() >> 20,
        peak >> 20
    );
    assert!(peak < MEMORY_LIMIT);
    assert!(visible < Duration::from_millis(500) && read < Duration::from_millis(250));
}
