//! Device sync and file transfers, by the requests that Pombo's apps make.

use std::collections::BTreeMap;

use anyhow::ensure;
use bytes::{Buf, Bytes};
use futures::{StreamExt, future::join_all, stream};
use http::StatusCode;
use pombal_proto::{Message, SigningKey};
use pombal_tests::{
    Member, Protocol, Provider, Testbed, Transport, data_path, eventually,
    pombo::{Channel, Kind, Role},
    publisher::{Note, Publisher},
    random_bytes,
    signed::{Envelope, throwaway_key},
    stream_path,
};
use serde_json::{Value, json};
use tokio::task::spawn_blocking;

const FILE_BYTES: usize = 50 << 20;
/// A chunk is its number in four bytes, and then its part of the file.
const CHUNK_BYTES: usize = 240 << 10;
const CHUNK_PARTITIONS: u32 = 9;
/// Chunks sent before waiting for them to be stored. The network drops what a neighbour has no room for.
const WINDOW: usize = 27;

/// Returns the key of a new account, and the id of the first stream of its new channel.
async fn create(testbed: &Testbed, provider: &Provider, kind: Kind) -> (SigningKey, String) {
    let owner = testbed.sdk.new_account().await;
    (owner.signing_key(), Channel::stored_by(testbed, provider, &owner, kind).await.stream(Role::Messages))
}

#[tokio::test]
async fn two_devices_sync_through_their_inbox_and_nobody_else_reads_it() {
    let testbed = Testbed::start().await;
    let provider = Provider::launch(&testbed, 3, Transport::Tls).await;
    let (key, inbox) = create(&testbed, &provider, Kind::Inbox).await;
    // Has an inbox, though not this one.
    let (neighbour, _) = create(&testbed, &provider, Kind::Inbox).await;
    let devices = [Publisher::start(&testbed).await, Publisher::start(&testbed).await];

    for (partition, query) in [(1, "last?count=60&format=raw"), (2, "last?count=200&format=raw")] {
        let (mut sent, mut writers) = (Vec::new(), Vec::new());
        for (device, others_member) in devices.iter().zip(&provider.members) {
            // The devices are each other's neighbours too, so one neighbour would not prove that a member listens.
            device.join(&inbox, partition, 2).await;
            let piece = || json!({ "v": 2, "ct": hex::encode(random_bytes(100 << 10)) });
            for content in [piece(), piece(), json!({ "v": 2, "pieces": 2 })] {
                let writer = throwaway_key();
                sent.push(device.publish(&Note::json(&inbox, partition, content), &writer).await);
                writers.push(writer);
            }
            let received = eventually("the other device has the snapshot", async || {
                let received = others_member.signed_get(&key, &inbox, partition, query).await?.messages()?;
                ensure!(received.len() >= sent.len(), "it has {} of {} messages", received.len(), sent.len());
                Ok(received)
            })
            .await;
            assert!(received == sent, "partition {partition} came back changed");
        }

        let queries = [query, "last?format=metadata", "from?fromTimestamp=0", "range?fromTimestamp=0&toTimestamp=9"];
        for member in &provider.members {
            let paths = queries.map(|query| data_path(&inbox, partition, query));
            for path in paths.iter().chain([&stream_path(&inbox, "metadata", partition)]) {
                assert_eq!(member.get(Protocol::Http2, path).await.unwrap().status, StatusCode::UNAUTHORIZED, "{path}");
            }
            for other in [&neighbour, &writers[0], &provider.account.signing_key()] {
                let reads = queries.map(|query| Envelope::new(other).read(&inbox, partition, query));
                for request in reads.iter().chain([&Envelope::new(other).summary(&inbox, partition)]) {
                    let reply = member.send(Protocol::Http2, request).await.unwrap();
                    assert_eq!(reply.status, StatusCode::FORBIDDEN, "{request:?}");
                }
            }
        }
    }
}

/// A file on its way into nine partitions of a stream.
struct Transfer<'a> {
    provider: &'a Provider,
    stream: String,
    first_partition: u32,
    writer: SigningKey,
}

impl Transfer<'_> {
    fn partitions(&self) -> impl Iterator<Item = u32> + Clone {
        self.first_partition..self.first_partition + CHUNK_PARTITIONS
    }

    fn member(&self, partition: u32) -> &Member {
        &self.provider.members[partition as usize % 3]
    }

    /// Sends each chunk once. `confirm` fails until the given chunks of one partition are stored.
    async fn upload(
        &self,
        publisher: &Publisher,
        file: &[u8],
        confirm: impl AsyncFn(u32, &[&Note]) -> anyhow::Result<()>,
    ) -> Vec<Note> {
        let warm_up = async |partition| {
            publisher.publish(&Note::binary(&self.stream, partition, vec![0].into()), &self.writer).await
        };
        join_all(self.partitions().map(warm_up)).await;

        let confirm_all = async |notes: &[Note]| {
            for partition in self.partitions() {
                let theirs: Vec<_> = notes.iter().filter(|note| note.partition == partition).collect();
                if !theirs.is_empty() {
                    eventually("the chunks are stored", async || confirm(partition, &theirs).await).await;
                }
            }
        };
        let mut notes = Vec::new();
        for ((number, data), partition) in (0u32..).zip(file.chunks(CHUNK_BYTES - 4)).zip(self.partitions().cycle()) {
            let note = Note::binary(&self.stream, partition, [&number.to_be_bytes(), data].concat().into());
            publisher.publish(&note, &self.writer).await;
            notes.push(note);
            if notes.len() % WINDOW == 0 {
                confirm_all(&notes[notes.len() - WINDOW..]).await;
            }
        }
        confirm_all(&notes).await;
        notes
    }

    /// Reads one range of each partition, five at a time. `contents` makes the request.
    async fn download(&self, notes: &[Note], contents: impl AsyncFn(u32, &str) -> Vec<Bytes>) -> Vec<u8> {
        let (from, to) = (notes[0].timestamp - 30_000, notes[notes.len() - 1].timestamp + 60_000);
        let query = format!("range?fromTimestamp={from}&toTimestamp={to}");
        let ranges = stream::iter(self.partitions()).map(|partition| contents(partition, &query)).buffered(5);
        let mut chunks = ranges.concat().await;
        assert_eq!(chunks.len(), notes.len() + CHUNK_PARTITIONS as usize, "chunks and warm-up messages");
        chunks.retain(|chunk| chunk.len() > 1);
        let numbered: BTreeMap<_, _> = chunks.into_iter().map(|mut chunk| (chunk.get_u32(), chunk)).collect();
        numbered.into_values().collect::<Vec<_>>().concat()
    }
}

#[tokio::test]
async fn fifty_mebibyte_file_comes_back_byte_for_byte_from_a_channel_and_from_an_inbox() {
    let testbed = Testbed::start().await;
    let provider = &Provider::launch(&testbed, 3, Transport::Tls).await;
    let publisher = Publisher::start(&testbed).await;
    let file = random_bytes(FILE_BYTES);

    let (writer, stream) = create(&testbed, provider, Kind::Open).await;
    let channel = Transfer { provider, stream, first_partition: 3, writer };
    let reply = async |partition, query: &str| {
        channel.member(partition).get(Protocol::Http2, &data_path(&channel.stream, partition, query)).await
    };
    let by_metadata = async |partition, notes: &[&Note]| {
        let (from, to) = (notes[0].timestamp - 1500, notes[notes.len() - 1].timestamp + 1500);
        let query = format!("range?fromTimestamp={from}&toTimestamp={to}&format=metadata");
        let rows: Vec<Value> = reply(partition, &query).await?.json()?;
        for note in notes {
            let row = rows.iter().find(|row| row["timestamp"] == note.timestamp);
            let Some(row) = row else { anyhow::bail!("partition {partition} lacks {}", note.timestamp) };
            assert_eq!(row["publisherId"], channel.writer.address().to_string());
            assert_eq!(row["size"], note.content.len());
        }
        Ok(())
    };
    let as_objects = async |partition, query: &str| {
        let content = |row: &Value| {
            assert_eq!(row["contentType"], 1);
            hex::decode(row["content"].as_str().unwrap()).expect("the content is not bare hex").into()
        };
        let reply = reply(partition, query).await.unwrap();
        // Decoding takes seconds. On the test's one thread it would stall the other downloads until the members cut them.
        spawn_blocking(move || reply.json::<Vec<Value>>().unwrap().iter().map(content).collect()).await.unwrap()
    };
    let notes = channel.upload(&publisher, &file, by_metadata).await;
    assert_eq!(notes.len(), 214);
    assert!(channel.download(&notes, as_objects).await == file, "the channel's file came back changed");

    // The sender of a DM cannot read the inbox, and knows only the throwaway key that wrote the chunks.
    let (recipient, stream) = create(&testbed, provider, Kind::Inbox).await;
    let dm = Transfer { provider, stream, first_partition: 4, writer: throwaway_key() };
    let stored = async |key: &SigningKey, partition, targets: &[(u64, u32)]| {
        dm.member(partition).stored(key, &dm.stream, partition, targets).await.unwrap().results()
    };
    let by_stored = async |partition, notes: &[&Note]| {
        let results = stored(&dm.writer, partition, &notes.iter().map(|it| it.target()).collect::<Vec<_>>()).await;
        ensure!(results == vec!["present"; notes.len()], "partition {partition} says {results:?}");
        Ok(())
    };
    let as_raw = async |partition, query: &str| {
        let query = format!("{query}&format=raw");
        let reply = dm.member(partition).signed_get(&recipient, &dm.stream, partition, &query).await.unwrap();
        let content = |message| Message::parse(message).unwrap().content().unwrap().data.clone();
        reply.messages().unwrap().into_iter().map(content).collect()
    };
    let notes = dm.upload(&publisher, &file, by_stored).await;
    assert!(dm.download(&notes, as_raw).await == file, "the DM's file came back changed");

    // The second chunk is in the next partition.
    let targets = [notes[0].target(), notes[1].target()];
    assert_eq!(stored(&dm.writer, 4, &targets).await, ["present", "absent"]);
    assert_eq!(stored(&recipient, 4, &targets).await, ["present", "absent"]);
    assert_eq!(stored(&throwaway_key(), 4, &targets).await, ["absent", "absent"]);
    let reply = dm.member(4).signed_get(&dm.writer, &dm.stream, 4, "last").await.unwrap();
    assert_eq!(reply.status, StatusCode::FORBIDDEN);
}
