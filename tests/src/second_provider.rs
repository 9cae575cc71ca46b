//! A channel that gains a second provider, and a provider that comes back from a time without listeners.

use std::{
    cell::Cell,
    time::{Duration, Instant},
};

use bytes::Bytes;
use http::StatusCode;
use serde_json::{Value, json};
use tokio::time::sleep;

use crate::{
    Member, Protocol, Provider, Published, Testbed, Transport, data_path, eventually, exports, holds,
    pombo::{Channel, Kind, Role},
    publisher::{DAY, Note, Publisher, now},
    random_bytes,
    signed::throwaway_key,
};

const CHUNK_BYTES: usize = 240 << 10;
const CHUNK_PARTITIONS: usize = 9;

/// A partition, and all that it should hold.
struct Expected {
    stream: String,
    partition: u32,
    messages: Vec<Bytes>,
}

/// What came of adding the second provider.
#[derive(Debug)]
pub struct Handover {
    /// From the first assignment until it served everything.
    pub time: Duration,
    /// Its answers meanwhile.
    pub whole_answers: usize,
    pub refusals: usize,
}

/// A conversation of 100 days, one file, and the owner's snapshot and challenge.
fn history(channel: &Channel, messages: usize, file_bytes: usize) -> Vec<Expected> {
    let (author, owner) = (throwaway_key(), channel.owner.signing_key());
    let (conversation, admin) = (channel.stream(Role::Messages), channel.stream(Role::Admin));
    let (start, uploaded_at) = (now() - 100 * DAY, now() - 3 * DAY);
    let partition = |stream: &str, partition, messages| Expected { stream: stream.to_owned(), partition, messages };
    let text = |stream: &str, partition, timestamp, key| {
        Note { timestamp, ..Note::json(stream, partition, json!({ "text": "x".repeat(300) })) }.sign(key)
    };
    let texts =
        (0..messages as u64).map(|it| text(&conversation, 0, start + it * 100 * DAY / messages as u64, &author));
    let mut all = vec![
        partition(&admin, 0, vec![text(&admin, 0, start, &owner)]),
        partition(&admin, 2, vec![text(&admin, 2, start, &owner)]),
        partition(&conversation, 0, texts.collect()),
    ];
    for (first, number) in (0..CHUNK_PARTITIONS).zip(3..) {
        let chunk = |index: usize| {
            let note = Note::binary(&conversation, number, random_bytes(CHUNK_BYTES).into());
            Note { timestamp: uploaded_at + 160 * index as u64, ..note }.sign(&author)
        };
        let chunks = (first..file_bytes.div_ceil(CHUNK_BYTES)).step_by(CHUNK_PARTITIONS).map(chunk);
        all.push(partition(&conversation, number, chunks.collect()));
    }
    all
}

/// Whether the member has answered. Panics on a 200 that is short, and on any refusal but a 503.
async fn read_whole(member: &Member, Expected { stream, partition, messages }: &Expected, last: Option<usize>) -> bool {
    let query = last.map_or("from?fromTimestamp=0".to_owned(), |count| format!("last?count={count}"));
    let reply = member.get(Protocol::Http1, &data_path(stream, *partition, &format!("{query}&format=raw"))).await;
    let reply = reply.expect("cannot read");
    if reply.status == StatusCode::SERVICE_UNAVAILABLE {
        return false;
    }
    let served = reply.messages().expect("it is refused");
    let expected = &messages[messages.len().saturating_sub(last.unwrap_or(usize::MAX))..];
    assert!(served == expected, "{query} of {stream}#{partition} has {} rows for {}", served.len(), expected.len());
    true
}

fn assert_resent(resent: &[Published], expected: &[Bytes]) {
    let is_equal = resent.iter().map(Published::bytes).eq(expected.iter().cloned());
    assert!(is_equal, "the SDK got {} messages for {}, or others", resent.len(), expected.len());
}

/// Adds a provider of three members to a channel under constant reads, and then removes the first.
pub async fn hand_over(testbed: &Testbed, messages: usize, file_bytes: usize) -> Handover {
    let (mut first, second) =
        tokio::join!(Provider::launch(testbed, 1, Transport::Tls), Provider::launch(testbed, 3, Transport::Tls));
    let owner = testbed.sdk.new_account().await;
    let channel = Channel::stored_by(testbed, &first, &owner, Kind::Protected).await;
    let history = history(&channel, messages, file_bytes);
    exports::import(&first.members[0], history.iter().flat_map(|it| it.messages.clone())).await;
    let (conversation, texts) = (&history[2].stream, &history[2].messages);

    let start = Instant::now();
    channel.assign(&second).await;
    let (time, whole_answers, refusals) = (Cell::new(None), Cell::new(0), Cell::new(0));
    let read_all = async |member: &Member, last| {
        let answers = futures::future::join_all(history.iter().map(|it| read_whole(member, it, last))).await;
        let whole = answers.iter().filter(|is_whole| **is_whole).count();
        whole_answers.update(|count| count + whole);
        refusals.update(|count| count + answers.len() - whole);
        whole == answers.len()
    };
    let by_http = async {
        let is_whole = async || {
            let [one, other, _] = &second.members[..] else { unreachable!() };
            let (_, is_whole) = tokio::join!(read_all(one, Some(50)), read_all(other, None));
            holds!(is_whole)
        };
        eventually("the second provider serves everything", is_whole).await;
        time.set(Some(start.elapsed()));
    };
    // It picks one of the two at random.
    let by_sdk = async {
        while time.get().is_none() {
            match testbed.sdk.try_resend(conversation, 0, json!({ "last": 50 })).await {
                Ok(resent) => assert_resent(&resent, &texts[texts.len() - 50..]),
                Err(error) => assert!(error.contains("still being fetched"), "{error}"),
            }
            assert!(read_whole(&first.members[0], &history[2], Some(50)).await);
        }
    };
    tokio::join!(by_http, by_sdk);
    let time = time.get().expect("it has been set");
    let handover = Handover { time, whole_answers: whole_answers.get(), refusals: refusals.get() };

    let streams: Vec<_> = channel.kind.stored_roles().map(|role| channel.stream(role)).collect();
    for stream in &streams {
        second.members[0].wait_for_history(stream, "complete").await;
    }
    owner.unassign(testbed, &streams, &first).await;
    first.kill();
    for member in &second.members {
        assert!(read_all(member, None).await);
    }
    for Expected { stream, partition, messages } in &history[1..4] {
        assert_resent(&testbed.sdk.resend(stream, *partition, json!({ "from": { "timestamp": 0 } })).await, messages);
    }
    let listed =
        second.members[0].get(Protocol::Http1, &data_path(conversation, 0, "last?count=50&format=metadata")).await;
    let listed: Vec<Value> = listed.and_then(|reply| reply.json()).expect("it is refused");
    assert!(listed.len() == 50 && listed.iter().all(|row| row.get("storedAt").is_none()), "{listed:?}");
    second.members[0].run("verify", &[]).await.expect("the replicas differ");
    handover
}

/// Kills all three members of one provider for `downtime`, while messages keep coming to another. Returns how many did.
pub async fn catch_up(testbed: &Testbed, downtime: Duration) -> usize {
    let (other, mut ours) =
        tokio::join!(Provider::launch(testbed, 1, Transport::Plain), Provider::launch(testbed, 3, Transport::Plain));
    let (owner, publisher) = (testbed.sdk.new_account().await, Publisher::start(testbed).await);
    let streams = owner.create_open_streams(testbed, "both", 1, 1).await;
    let (stream, key, theirs) = (&streams[0], owner.signing_key(), &other.members[0]);
    owner.assign(testbed, &streams, &other).await;
    owner.assign(testbed, &streams, &ours).await;
    ours.members[0].wait_for_history(stream, "complete").await;

    let notes = [0, 1, 2].map(|number| Note::json(stream, 0, json!({ "before": number })));
    let mut sent = Vec::new();
    for note in &notes {
        sent.push(publisher.publish(note, &key).await);
    }
    theirs.wait_for_rows(stream, 0, 3).await;
    let stored_at = ours.agreed_history(stream, 0, 3).await.stored_at;
    // The first is erased at both, and the second only at ours.
    for (member, note) in [(theirs, &notes[0]), (&ours.members[0], &notes[0]), (&ours.members[0], &notes[1])] {
        let results = member.purge(&key, stream, 0, &[note.target()]).await.expect("cannot purge").results();
        assert_eq!(results, ["deleted"]);
    }

    ours.kill();
    let start = Instant::now();
    while start.elapsed() < downtime {
        sent.push(publisher.publish(&Note::json(stream, 0, json!({ "meanwhile": sent.len() })), &key).await);
        sleep(Duration::from_millis(50)).await;
    }
    assert!(theirs.wait_for_rows(stream, 0, sent.len() - 1).await.messages == sent[1..]);
    // It would hand its last messages to the members that come back.
    publisher.stop().await;
    // So would the other provider, until it has started afresh.
    let mut other = other;
    other.kill();
    other.start().await;

    ours.start().await;
    ours.members[0].wait_for_history(stream, "complete").await;
    for member in &ours.members {
        assert!(member.messages(stream, 0).await.expect("cannot read") == sent[2..], "{} differs", member.url);
    }
    let listed =
        ours.members[0].get(Protocol::Http1, &data_path(stream, 0, "from?fromTimestamp=0&format=metadata")).await;
    let listed: Vec<Value> = listed.and_then(|reply| reply.json()).expect("it is refused");
    assert_eq!(listed[0]["storedAt"], stored_at[2]);
    assert!(listed[1..].iter().all(|row| row.get("storedAt").is_none()), "{listed:?}");
    sent.len() - notes.len()
}
