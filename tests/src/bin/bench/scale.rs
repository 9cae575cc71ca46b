//! Whether ten times the rows make reads or a start any slower.

use std::time::{Duration, Instant};

use pombal_tests::{
    Testbed, data_path,
    publisher::{DAY, now},
};
use tokio::time::sleep;

use crate::{
    Options,
    client::{Connection, MIB, closed_loop, get},
    dataset::{TEXT_BYTES, Trio, import, note, sign_all},
    report::{Report, Target},
};

const PARTITIONS: usize = 100;
const ROWS_PER_IMPORT: usize = 500_000;
const MEMORY_LIMIT_MIB: f64 = 1024.0;

pub async fn run(testbed: &Testbed, options: &Options, report: &mut Report) {
    let (mut trio, owner, first) = (Trio::launch(testbed).await, testbed.sdk.new_account().await, now() - 10 * DAY);
    let streams = owner.create_open_streams(testbed, "scale", 1, PARTITIONS as u32).await;
    owner.assign(testbed, &streams, &trio.0).await;
    let (stream, key, mut stored, mut sizes, mut peak) = (&streams[0], owner.signing_key(), 0, Vec::new(), 0);
    for rows in [options.rows / 10, options.rows] {
        while stored < rows {
            let count = ROWS_PER_IMPORT.min(rows - stored);
            let make =
                |number| note(stream, (number % PARTITIONS) as u32, first + (stored + number) as u64, TEXT_BYTES);
            import(&trio.0.members[0], sign_all(count, &key, make)).await;
            stored += count;
        }
        let mut rounds = Vec::new();
        for _ in 0..options.rounds {
            peak =
                trio.0.members.iter().map(|it| it.peak_resident_bytes().expect("it has exited")).fold(peak, u64::max);
            let follower = (trio.0.leader().await + 1) % 3;
            let member = &mut trio.0.members[follower];
            member.stop().await;
            let start = Instant::now();
            member.spawn();
            while member.admin("/readyz").await.is_err() {
                assert!(!member.has_ended(), "the member has exited");
                sleep(Duration::from_millis(5)).await;
            }
            let start_up = start.elapsed();

            // From anywhere in the history, so that no cache has it.
            let page = async |connection: &mut Connection| {
                let (partition, end) = (rand::random_range(0..PARTITIONS), rand::random_range(50 * PARTITIONS..rows));
                let query = format!("last?count=50&toTimestamp={}", first + end as u64);
                connection.drain(get(&data_path(stream, partition as u32, &query))).await;
            };
            let (_, samples) =
                closed_loop(&mut Connection::many(&testbed.http, &member.url, 1).await, options.time(), page).await;
            rounds.push([1e3 * samples.percentile(50), 1e3 * start_up.as_secs_f64()]);
        }
        sizes.push(rounds);
    }
    for (index, (what, unit)) in [("A page of 50", "µs"), ("Start-up", "ms")].into_iter().enumerate() {
        let rounds = sizes[1].iter().zip(&sizes[0]).map(|(large, small)| (large[index], small[index]));
        report.ratio(
            &format!("{what} at {} rows, to a tenth of them", options.rows),
            unit,
            Target::AtMost(1.5),
            rounds,
        );
    }
    report.value("A member's peak memory meanwhile, MiB", Target::AtMost(MEMORY_LIMIT_MIB), peak as f64 / MIB);
}
