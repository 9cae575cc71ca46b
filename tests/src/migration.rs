//! A provider's history on an old node, and the check that an import has brought all of it.

use std::{process::Stdio, time::Duration};

use bytes::Bytes;
use pombal_proto::SigningKey;
use rand::{Rng, SeedableRng, rngs::StdRng};
use serde_json::{Value, json};

use crate::{
    Account, Client, Member, Protocol, Provider, Server, Testbed, data_path,
    old_node::{BUCKET_ROWS, OldNode, OldRow},
    process::memory,
    publisher::{DAY, Note, now},
    signed::throwaway_key,
};

const PARTITIONS: u32 = 3;
const COMPARED_MILLIS: usize = 2 * DAY as usize;

pub struct Migration {
    pub owner: Account,
    pub stream: String,
    pub old: OldNode,
    /// Old rows that must not arrive, by their bytes.
    pub left_out: Vec<Bytes>,
}

/// Mostly chat, with a file chunk now and then. A fifth share their millisecond with the row before.
fn history(stream: &str, partition: u32, count: usize, authors: &[SigningKey]) -> Vec<OldRow> {
    let mut rng = StdRng::seed_from_u64(partition.into());
    let (mut timestamp, step) = (now() - 100 * DAY, 180 * DAY / count as u64);
    let mut row = |number: usize| {
        let before = timestamp;
        timestamp += if rng.random_ratio(1, 5) { 0 } else { rng.random_range(1..step) };
        if number % BUCKET_ROWS == 1 {
            timestamp = before + rng.random_range(1..50_000);
        }
        let mut content = vec![0; if number % 1000 == 500 { 240 << 10 } else { rng.random_range(20..900) }];
        rng.fill(&mut content[..]);
        let author = &authors[rng.random_range(0..authors.len())];
        let message = Note { timestamp, ..Note::binary(stream, partition, content.into()) }.sign(author);
        let stored_at = timestamp + rng.random_range(1..100_000);
        OldRow { timestamp, sequence: 0, publisher: author.address().to_string(), message, stored_at }
    };
    (0..count).map(&mut row).collect()
}

impl Migration {
    /// The stream is public and assigned. Of its three authors, two may no longer publish, and one row is forged.
    pub async fn prepare(testbed: &Testbed, provider: &Provider, rows: usize) -> Migration {
        let (migration, client) = Migration::create(testbed, rows).await;
        client.assign(&migration.stream, provider.address()).await;
        let member = &provider.members[0];
        let has_facts =
            async || crate::holds!(member.report("streams", &[]).await.to_string().contains(&migration.stream));
        member.eventually("lists the stream", has_facts).await;
        migration
    }

    /// The same, assigned to nobody. With the owner's client.
    pub async fn create(testbed: &Testbed, rows: usize) -> (Migration, Client) {
        let (owner, client) = testbed.sdk.user(Server::None).await;
        let stream = client.create_public_stream("/old").await;
        client.set_metadata(&stream, json!({ "partitions": PARTITIONS })).await;
        let authors = [owner.signing_key(), throwaway_key(), throwaway_key()];
        let (id, each) = (&stream, rows.div_ceil(PARTITIONS as usize));
        let mut partitions: Vec<_> = std::thread::scope(|scope| {
            let authors = &authors;
            let threads: Vec<_> =
                (0..PARTITIONS).map(|it| scope.spawn(move || history(id, it, each, authors))).collect();
            threads.into_iter().map(|thread| thread.join().expect("signing does not fail")).collect()
        });

        let mut forged = partitions[1][7].message.to_vec();
        let content_end = forged.len() - 8;
        forged[content_end] ^= 1;
        partitions[1][7].message = forged.into();
        let left_out = vec![partitions[1][7].message.clone()];
        (Migration { owner, stream, old: OldNode::start(partitions).await, left_out }, client)
    }

    /// Erases a place at the new provider, before its rows are there.
    pub async fn purge_ahead(&mut self, member: &Member, row: usize) {
        let (rows, key) = (&self.old.partitions()[0], self.owner.signing_key());
        let timestamp = rows[row].timestamp;
        member.purge(&key, &self.stream, 0, &[(timestamp, 0)]).await.expect("cannot purge").results();
        self.left_out.extend(rows.iter().filter(|row| row.timestamp == timestamp).map(|row| row.message.clone()));
    }

    /// Runs the import until it ends or `should_kill`. Returns its report if it ended, and its peak memory.
    pub async fn import(&self, member: &Member, args: &[&str], should_kill: impl Fn() -> bool) -> (Option<Value>, u64) {
        let mut command = tokio::process::Command::from(member.pombal("import"));
        command
            .current_dir(member.settings_file().with_file_name(""))
            .args(["--json", "--from", &self.old.url])
            .args(args);
        let mut child = command.stdout(Stdio::piped()).kill_on_drop(true).spawn().expect("cannot run pombal");
        let (id, mut peak) = (child.id().expect("it has just started"), 0);
        while child.try_wait().expect("it is our child").is_none() {
            peak = memory(id, "VmHWM:").unwrap_or(peak);
            if should_kill() {
                child.kill().await.expect("cannot kill it");
                return (None, peak);
            }
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        let output = child.wait_with_output().await.expect("it has ended");
        assert!(output.status.success(), "the import ended with {}", output.status);
        (Some(serde_json::from_slice(&output.stdout).expect("it did not print JSON")), peak)
    }

    /// Compares every row's bytes and `storedAt`, which is absent without `has_stamps`. Returns how many there are.
    pub async fn assert_arrived(&self, member: &Member, has_stamps: bool) -> usize {
        let mut count = 0;
        for (partition, rows) in (0..).zip(self.old.partitions()) {
            for from in (rows[0].timestamp..=rows[rows.len() - 1].timestamp).step_by(COMPARED_MILLIS) {
                let to = from + COMPARED_MILLIS as u64 - 1;
                let read = async |format| {
                    let query = format!("range?fromTimestamp={from}&toTimestamp={to}&format={format}");
                    member.get(Protocol::Http1, &data_path(&self.stream, partition, &query)).await.expect("cannot read")
                };
                let stamps: Vec<Value> = read("metadata").await.json().expect("it is refused");
                let messages = read("raw").await.messages().expect("it is refused");
                let mut served: Vec<_> =
                    messages.into_iter().zip(stamps.iter().map(|row| row["storedAt"].as_u64())).collect();
                let span = &rows
                    [rows.partition_point(|it| it.timestamp < from)..rows.partition_point(|it| it.timestamp <= to)];
                let kept = span.iter().filter(|row| !self.left_out.contains(&row.message));
                let mut expected: Vec<_> =
                    kept.map(|row| (row.message.clone(), has_stamps.then_some(row.stored_at))).collect();
                served.sort();
                expected.sort();
                assert!(
                    served == expected,
                    "partition {partition} from {from} has {} rows for {}, or others",
                    served.len(),
                    expected.len()
                );
                count += served.len();
            }
        }
        count
    }
}
