//! Messages from the overlay until they are readable, beside puts into etcd and NATS. Each round starts all of them empty.

use std::{
    cell::{Cell, RefCell},
    collections::VecDeque,
    time::{Duration, Instant},
};

use bytes::Bytes;
use pombal_tests::{
    Journal, Member, TIMEOUT, Testbed, holds,
    publisher::{Note, Publisher, now},
    stream_path,
};
use tokio::time::sleep;

use crate::{
    Options,
    client::{Connection, MIB, closed_loop},
    dataset::{CHUNK_BYTES, TEXT_BYTES, Trio, note, sign_all},
    flood::flood,
    peers::{Etcd, Nats},
    report::{Report, Target},
};

const STEADY_BYTES_PER_SECOND: f64 = 24.0 * MIB;

struct Work {
    name: &'static str,
    content_bytes: usize,
    in_flight: usize,
    /// A second's worth at the most that could be reached.
    per_second_max: usize,
    /// In which rates are shown, and how much of it a message is.
    unit: (&'static str, f64),
    /// As a ratio to etcd.
    target: f64,
}

const TEXT: Work = Work {
    name: "600 B",
    content_bytes: TEXT_BYTES,
    in_flight: 512,
    per_second_max: 25_000,
    unit: ("/s", 1.0),
    target: 1.75,
};
const CHUNKS: Work = Work {
    name: "240 KiB",
    content_bytes: CHUNK_BYTES,
    in_flight: 32,
    per_second_max: 800,
    unit: ("MiB/s", CHUNK_BYTES as f64 / MIB),
    target: 2.0,
};

/// Messages a second, and the three members' peak memory in MiB.
#[derive(Clone, Copy)]
struct Pace {
    rate: f64,
    memory: f64,
}

/// A publisher that is linked to both listeners, and a reader on a follower.
struct Feed {
    journal: Journal,
    reader: Connection,
    totals: String,
    trio: Trio,
}

impl Feed {
    async fn start(testbed: &Testbed) -> Feed {
        let trio = Trio::launch(testbed).await;
        let journal = Journal::assign(testbed, &trio.0, Publisher::start(testbed).await).await;
        journal.publisher.join(&journal.stream, 0, 2).await;
        // Until then all three listen.
        let has_settled = async || holds!(journal.publisher.neighbours(&journal.stream, 0) == 2);
        sleep(Duration::from_secs(1)).await;
        pombal_tests::eventually("two members listen", has_settled).await;
        let reader = Connection::open(&testbed.http, &trio.follower().await.url).await;
        Feed { totals: stream_path(&journal.stream, "metadata", 0), journal, reader, trio }
    }

    /// Also returns a message like those that it sent.
    async fn flood(mut self, work: &Work, time: Duration) -> (Pace, Bytes) {
        let (Journal { stream, key, publisher, .. }, first) = (&self.journal, now() - 600_000);
        let count = work.per_second_max * time.as_secs() as usize;
        let messages = sign_all(count, key, |number| note(stream, 0, first + number as u64, work.content_bytes));
        let pace = Pace {
            rate: flood(&self.journal, &mut self.reader, &messages, work.in_flight, time).await,
            memory: self.trio.peak_resident_bytes() as f64 / MIB,
        };
        publisher.stop().await;
        (pace, messages[0].clone())
    }

    /// Returns the MiB/s that were held, the longest that a chunk was sent and not readable, and the most that one member
    /// wrote for each byte of them.
    async fn steady(mut self, bytes: f64) -> (f64, Duration, f64) {
        let Journal { stream, key, publisher, .. } = &self.journal;
        let (count, content) = ((bytes / CHUNK_BYTES as f64) as usize, note(stream, 0, 0, CHUNK_BYTES).content);
        let (start, unseen) = (Instant::now(), RefCell::new(VecDeque::new()));
        let sending = async {
            let mut ticks =
                tokio::time::interval(Duration::from_secs_f64(CHUNK_BYTES as f64 / STEADY_BYTES_PER_SECOND));
            for _ in 0..count {
                let due = ticks.tick().await;
                unseen.borrow_mut().push_back(due);
                publisher.send_now(stream, 0, Note::binary(stream, 0, content.clone()).sign(key));
            }
        };
        let watching = async {
            let (mut seen, mut longest) = (0, Duration::ZERO);
            while seen < count && longest < TIMEOUT {
                sleep(Duration::from_millis(50)).await;
                let readable = self.reader.rows(&self.totals).await.unwrap_or(seen);
                longest = unseen.borrow().front().map_or(longest, |due| longest.max(due.elapsed()));
                unseen.borrow_mut().drain(..readable - std::mem::replace(&mut seen, readable));
            }
            (seen, longest)
        };
        let ((), (seen, longest)) = tokio::join!(sending, watching);
        publisher.stop().await;
        let (stored, elapsed) = ((seen * CHUNK_BYTES) as f64, start.elapsed());
        self.trio.wait_until_at_rest().await;
        let written = self.trio.0.members.iter().map(Member::written_bytes).max().unwrap_or(0);
        (stored / MIB / elapsed.as_secs_f64(), longest, written as f64 / stored)
    }
}

async fn etcd(work: &Work, message: &Bytes, time: Duration) -> Pace {
    let (etcd, next) = (Etcd::start().await, Cell::new(0));
    let put = async |(): &mut ()| etcd.put(next.replace(next.get() + 1), message.clone()).await;
    let (rate, _) = closed_loop(&mut vec![(); work.in_flight], time, put).await;
    Pace { rate, memory: etcd.peak_resident_bytes() as f64 / MIB }
}

/// Returns each round's memory, ours and etcd's.
async fn race(testbed: &Testbed, options: &Options, report: &mut Report, work: &Work) -> Vec<(f64, f64)> {
    let (mut rounds, mut memories) = (Vec::new(), Vec::new());
    for _ in 0..options.rounds {
        let (ours, message) = Feed::start(testbed).await.flood(work, options.time()).await;
        let etcd = etcd(work, &message, options.time()).await;
        let nats = Nats::start().await.publish(&message, work.in_flight, options.time()).await.expect("NATS failed");
        let sdk = testbed.sdk.validations_per_second(&message, options.time() / 3).await;
        rounds.push((ours.rate, [etcd.rate, nats, sdk]));
        memories.push((ours.memory, etcd.memory));
    }
    let peers = [
        ("etcd's puts", Target::AtLeast(work.target)),
        ("NATS, which does not sync", Target::None),
        ("the SDK's validator alone", Target::None),
    ];
    let (unit, each) = work.unit;
    for (index, (peer, target)) in peers.into_iter().enumerate() {
        let rates = rounds.iter().map(|(ours, theirs)| (ours * each, theirs[index] * each));
        report.ratio(&format!("Ingest of {}, to {peer}", work.name), unit, target, rates);
    }
    memories
}

pub async fn text(testbed: &Testbed, options: &Options, report: &mut Report) {
    race(testbed, options, report, &TEXT).await;
}

pub async fn chunks(testbed: &Testbed, options: &Options, report: &mut Report) {
    let memories = race(testbed, options, report, &CHUNKS).await;
    report.ratio("Memory of three members meanwhile, to etcd's", "MiB", Target::AtMost(0.5), memories);

    let (rate, longest, written) = Feed::start(testbed).await.steady(options.steady_gib * 1024.0 * MIB).await;
    report.value(
        &format!("24 MiB/s offered for {} GiB: MiB/s stored", options.steady_gib),
        Target::AtLeast(23.5),
        rate,
    );
    report.value("Meanwhile, the longest that a chunk was invisible, s", Target::AtMost(2.0), longest.as_secs_f64());
    report.value("Bytes written to a member's disk for each of their bytes", Target::AtMost(1.3), written);
}
