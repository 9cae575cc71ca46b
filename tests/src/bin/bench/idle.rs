//! What the costliest of three members uses while nothing happens.

use std::time::{Duration, Instant};

use pombal_tests::Testbed;
use tokio::time::sleep;

use crate::{
    Options,
    client::MIB,
    dataset::Trio,
    report::{Report, Target},
};

pub async fn run(testbed: &Testbed, options: &Options, report: &mut Report) {
    let idle = Trio::launch(testbed).await;
    sleep(Duration::from_secs(3)).await;
    let (times, start) = (|| idle.0.members.iter().map(|member| member.processor_time()), Instant::now());
    let before: Vec<_> = times().collect();
    sleep(10 * options.time()).await;
    let busiest = times().zip(before).map(|(after, before)| after - before).max().unwrap_or_default();
    report.value("An idle member, % of a core", Target::AtMost(0.5), 100.0 * busiest.div_duration_f64(start.elapsed()));
    let largest = idle.0.members.iter().map(|member| member.resident_bytes().expect("it has exited")).max();
    report.value("An idle member, MiB", Target::AtMost(50.0), largest.unwrap_or(0) as f64 / MIB);
}
