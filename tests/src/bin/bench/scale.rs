//! Whether ten times the rows make reads or a start any slower.

use std::time::{Duration, Instant};

use pombal_tests::{
    Testbed, data_path, exports,
    publisher::{DAY, now},
};
use tokio::time::sleep;

use crate::{
    Options,
    client::{Connection, MIB, closed_loop, get},
    dataset::{TEXT_BYTES, Trio, note, sign_all},
    report::{Report, Target},
};

const PARTITIONS: usize = 100;
const ROWS_PER_IMPORT: usize = 500_000;
const MEMORY_LIMIT_MIB: f64 = 1024.0;

struct History {
    trio: Trio,
    stream: String,
    first_timestamp: u64,
    rows: usize,
    peak_bytes: u64,
}

impl History {
    /// Restarts a follower and reads from it. Returns a page's time in µs, and the start's in ms.
    async fn measure(&mut self, testbed: &Testbed, time: Duration) -> [f64; 2] {
        let peaks = self.trio.0.members.iter().map(|it| it.peak_resident_bytes().expect("it has exited"));
        self.peak_bytes = peaks.fold(self.peak_bytes, u64::max);
        let follower = (self.trio.0.leader().await + 1) % 3;
        let member = &mut self.trio.0.members[follower];
        member.stop().await;
        let start = Instant::now();
        member.spawn();
        while member.admin("/readyz").await.is_err() {
            assert!(!member.has_ended(), "the member has exited");
            sleep(Duration::from_millis(5)).await;
        }
        let start_up = start.elapsed();

        // From anywhere in the history, so that none of the member's caches has it.
        let page = async |connection: &mut Connection| {
            let (partition, end) = (rand::random_range(0..PARTITIONS), rand::random_range(50 * PARTITIONS..self.rows));
            let query = format!("last?count=50&toTimestamp={}", self.first_timestamp + end as u64);
            connection.drain(get(&data_path(&self.stream, partition as u32, &query))).await;
        };
        let (_, samples) = closed_loop(&mut Connection::many(&testbed.http, &member.url, 1).await, time, page).await;
        [1e3 * samples.percentile(50), 1e3 * start_up.as_secs_f64()]
    }
}

pub async fn run(testbed: &Testbed, options: &Options, report: &mut Report) {
    let (trio, owner, first) = (Trio::launch(testbed).await, testbed.sdk.new_account().await, now() - 10 * DAY);
    let streams = owner.create_open_streams(testbed, "scale", 1, PARTITIONS as u32).await;
    owner.assign(testbed, &streams, &trio.0).await;
    let (stream, key) = (&streams[0], owner.signing_key());
    let mut history = History { trio, stream: stream.clone(), first_timestamp: first, rows: 0, peak_bytes: 0 };
    let (mut busy, mut rested) = (Vec::new(), Vec::new());
    for rows in [options.rows / 10, options.rows] {
        while history.rows < rows {
            let (start, count) = (first + history.rows as u64, ROWS_PER_IMPORT.min(rows - history.rows));
            let make = |number| note(stream, (number % PARTITIONS) as u32, start + number as u64, TEXT_BYTES);
            exports::import(&history.trio.0.members[0], sign_all(count, &key, make)).await;
            history.rows += count;
        }
        // What is left to merge depends on where the import happened to end, so the target is for members at rest.
        busy.push(history.measure(testbed, options.time()).await);
        let mut rounds = Vec::new();
        for _ in 0..options.rounds {
            history.trio.wait_until_at_rest().await;
            rounds.push(history.measure(testbed, options.time()).await);
        }
        rested.push(rounds);
    }
    for (index, (what, unit)) in [("A page of 50", "µs"), ("Start-up", "ms")].into_iter().enumerate() {
        let name = format!("{what} at {} rows, to a tenth of them", options.rows);
        let rounds = rested[1].iter().zip(&rested[0]).map(|(large, small)| (large[index], small[index]));
        report.ratio(&name, unit, Target::AtMost(1.5), rounds);
        let name = format!("{what} straight after the import, likewise");
        report.ratio(&name, unit, Target::None, [(busy[1][index], busy[0][index])]);
    }
    let peak = history.peak_bytes as f64 / MIB;
    report.value("A member's peak memory meanwhile, MiB", Target::AtMost(MEMORY_LIMIT_MIB), peak);
}
