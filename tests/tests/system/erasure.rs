//! What is purged is gone at once, stays gone, and takes nothing else with it.

use anyhow::ensure;
use bytes::Bytes;
use futures::future::join_all;
use pombal_proto::{
    Message, SigningKey, signature,
    wire::{ContentType, StreamMessage, stream_message::Body},
};
use pombal_tests::{
    Member, Permission, Protocol, Provider, Server, Testbed, Transport, Who,
    altered::{high_s_twin, reencode},
    eventually,
    publisher::{Note, Publisher, now},
    signed::throwaway_key,
    stream_path,
};
use serde_json::{Value, json};

/// Partition 0 of a stream that anyone may read and write.
struct Room {
    stream: String,
    admin: SigningKey,
    publisher: Publisher,
    /// What every member should serve.
    rows: Vec<Bytes>,
}

impl Room {
    async fn open(testbed: &Testbed, provider: &Provider, path: &str, storage_days: u32) -> Room {
        let (account, owner) = testbed.sdk.user(Server::None).await;
        let stream = owner.create_stream(path, json!({ "partitions": 1, "storageDays": storage_days })).await;
        owner.grant(&stream, Who::Everyone, Permission::Subscribe).await;
        owner.grant(&stream, Who::Everyone, Permission::Publish).await;
        owner.assign(&stream, provider.address()).await;
        Room { stream, admin: account.signing_key(), publisher: Publisher::start(testbed).await, rows: Vec::new() }
    }

    fn note(&self) -> Note {
        Note::json(&self.stream, 0, json!({ "text": "hello" }))
    }

    /// Publishes, and waits until that is the one change.
    async fn add(&mut self, provider: &Provider, note: &Note, author: &SigningKey) -> Bytes {
        let message = self.publisher.publish(note, author).await;
        eventually("the message is served", async || {
            ensure!(provider.members[0].history(&self.stream, 0).await?.messages.contains(&message), "it is not");
            Ok(())
        })
        .await;
        self.rows.push(message.clone());
        self.assert_rows(provider).await;
        message
    }

    async fn purge(&self, provider: &Provider, member: usize, key: &SigningKey, note: &Note) -> String {
        provider.members[member].purge(key, &self.stream, 0, &[note.target()]).await.unwrap().results().concat()
    }

    async fn assert_gone(&mut self, provider: &Provider, messages: &[&Bytes]) {
        self.rows.retain(|row| !messages.contains(&row));
        self.assert_rows(provider).await;
    }

    /// Asks all members at once, and only once.
    async fn assert_rows(&mut self, provider: &Provider) {
        self.rows.sort();
        let check = async |member: &Member| {
            let mut served = member.history(&self.stream, 0).await.unwrap().messages;
            served.sort();
            assert_eq!(served, self.rows, "on {}", member.url);
            let totals = member.get(Protocol::Http1, &stream_path(&self.stream, "metadata", 0)).await.unwrap();
            assert_eq!(totals.json::<Value>().unwrap()["totalMessages"], self.rows.len(), "on {}", member.url);
        };
        join_all(provider.members.iter().map(check)).await;
    }

    /// Sends a validly signed message, waits until it is counted under one of `outcomes`, and then sends another.
    async fn assert_kept_out(&mut self, provider: &Provider, what: &str, message: Bytes, outcomes: &[&str]) {
        signature::verify(&Message::parse(message.clone()).expect(what)).expect(what);
        let counted = async || join_all(outcomes.iter().map(|it| provider.outcomes(it))).await.into_iter().sum();
        let before: anyhow::Result<u64> = counted().await;
        let before = before.unwrap();
        self.publisher.send(&self.stream, 0, message).await;
        eventually(&format!("{what} in {} is counted as one of {outcomes:?}", self.stream), async || {
            ensure!(counted().await? > before, "it is not");
            Ok(())
        })
        .await;
        self.add(provider, &self.note(), &throwaway_key()).await;
    }
}

fn as_binary(message: &mut StreamMessage) {
    let Some(Body::Content(content)) = &mut message.body else { panic!("the message has no content") };
    content.content_type = ContentType::Binary as i32;
}

/// The signed text joins the two numbers without a separator, so …7 and 0 read the same as … and 70.
fn with_shifted_digit(message: &mut StreamMessage) {
    let id = message.id.as_mut().unwrap();
    (id.timestamp, id.sequence) = (id.timestamp / 10, (id.timestamp % 10) as i32 * 10);
}

#[tokio::test]
async fn purge_is_everywhere_when_answered_and_spares_other_authors() {
    let testbed = Testbed::start().await;
    let provider = &Provider::launch(&testbed, 3, Transport::Tls).await;
    let mut room = Room::open(&testbed, provider, "/room-1", 30).await;
    let [alice, bob, carol] = [(); 3].map(|()| throwaway_key());
    let admin = room.admin.clone();

    // The leader and both followers take a turn.
    for member in 0..3 {
        let note = room.note();
        let alices = room.add(provider, &note, &alice).await;
        let bobs = room.add(provider, &note, &bob).await;
        let later = Note { timestamp: note.timestamp + 1, ..room.note() };
        room.add(provider, &later, &alice).await;

        assert_eq!(room.purge(provider, member, &carol, &note).await, "forbidden");
        room.assert_rows(provider).await;
        assert_eq!(room.purge(provider, member, &alice, &note).await, "deleted");
        room.assert_gone(provider, &[&alices]).await;
        assert_eq!(room.purge(provider, (member + 1) % 3, &alice, &note).await, "not_found");

        // Her purge closed that millisecond to her alone. An admin's closes it to all.
        let newcomers = room.add(provider, &note, &throwaway_key()).await;
        assert_eq!(room.purge(provider, member, &admin, &note).await, "deleted");
        room.assert_gone(provider, &[&bobs, &newcomers]).await;
        room.assert_kept_out(provider, "a row at a purged place", note.sign(&throwaway_key()), &["erased"]).await;
    }

    // A purge can overtake its message, which may be waiting in a spool.
    let note = room.note();
    assert_eq!(room.purge(provider, 1, &alice, &note).await, "not_found");
    room.assert_kept_out(provider, "a message after its author's purge", note.sign(&alice), &["erased"]).await;
    room.add(provider, &note, &bob).await;
    let note = room.note();
    assert_eq!(room.purge(provider, 2, &admin, &note).await, "not_found");
    room.assert_kept_out(provider, "a message after an admin's purge", note.sign(&bob), &["erased"]).await;

    // Each target gets its own answer, in the order asked.
    let notes = [room.note(), room.note(), room.note()];
    let own = room.add(provider, &notes[1], &alice).await;
    room.add(provider, &notes[0], &bob).await;
    let targets = [1, 0, 2, 1].map(|index| notes[index].target());
    let results = provider.members[0].purge(&alice, &room.stream, 0, &targets).await.unwrap().results();
    assert_eq!(results, ["deleted", "forbidden", "not_found", "not_found"]);
    room.assert_gone(provider, &[&own]).await;
}

#[tokio::test]
async fn purged_message_stays_gone_in_every_encoding_and_after_killing_all() {
    let testbed = Testbed::start().await;
    let mut provider = Provider::launch(&testbed, 3, Transport::Tls).await;
    // A shifted digit dates a message in the 1970s, which only a `-3` stream's retention can reach back to.
    let mut rooms = [
        Room::open(&testbed, &provider, "/room-1", 30).await,
        Room::open(&testbed, &provider, "/room-3", 36_500).await,
    ];
    let author = throwaway_key();

    let mut purged = Vec::new();
    for room in &mut rooms {
        let mut messages = Vec::new();
        for (age, key) in [(2000, author.clone()), (1000, room.admin.clone())] {
            let note = Note { timestamp: (now() - age) / 10 * 10 + 7, ..room.note() };
            let message = room.add(&provider, &note, &author).await;
            assert_eq!(room.purge(&provider, 1, &key, &note).await, "deleted");
            room.assert_gone(&provider, &[&message]).await;

            // Field 15, which no decoder knows.
            let padded = [&message[..], &[0x78, 0x01]].concat().into();
            room.assert_kept_out(&provider, "an unknown field", padded, &["erased"]).await;
            room.assert_kept_out(&provider, "a high s", high_s_twin(&message), &["erased"]).await;
            room.assert_kept_out(&provider, "another content type", reencode(&message, as_binary), &["erased"]).await;
            messages.push(message);
        }
        purged.push(messages);
    }

    // Until a restart, the overlay remembers the very same bytes and drops them before ingest sees them.
    provider.kill();
    provider.start().await;
    for (room, messages) in rooms.iter_mut().zip(&purged) {
        std::mem::replace(&mut room.publisher, Publisher::start(&testbed).await).stop().await;
        for message in messages {
            room.assert_kept_out(&provider, "the same bytes", message.clone(), &["erased"]).await;
        }
    }

    for (room, messages) in rooms.iter_mut().zip(&purged) {
        for message in messages {
            let shifted = reencode(message, with_shifted_digit);
            room.assert_kept_out(&provider, "a shifted digit", shifted, &["erased", "expired"]).await;
        }
    }
}
