//! Benchmarks of the real binary beside its peers. `docs/performance.md` has the method and the figures.

mod bucket;
mod client;
mod dataset;
mod distance;
mod flood;
mod gauges;
mod idle;
mod ingest;
mod partitions;
mod peers;
mod public;
mod reads;
mod report;
mod samples;
mod scale;
mod scenarios;
mod size;
mod stock_network;
mod user;

use std::{path::PathBuf, time::Duration};

use clap::{Args, Parser};
use pombal_tests::Testbed;

use self::report::Report;

const PARTS: [&str; 10] =
    ["idle", "text", "chunks", "reads", "distance", "bucket", "client", "scenarios", "scale", "size"];

#[derive(Parser)]
enum Benchmark {
    /// Measure ingest and reads beside etcd, NATS and nginx
    Speed(Options),
    /// Hold many idle partitions among stock nodes that come and go
    Partitions(partitions::Options),
}

#[derive(Args)]
struct Options {
    /// Only these parts
    #[arg(value_parser = PARTS)]
    parts: Vec<String>,
    /// How often each ratio is measured
    #[arg(long, default_value_t = 3)]
    rounds: usize,
    /// How long each measurement lasts
    #[arg(long, default_value_t = 3)]
    seconds: u64,
    /// The GiB that are sent at a steady 24 MiB/s
    #[arg(long, default_value_t = 5.0)]
    steady_gib: f64,
    /// The scenarios' channels. There are five inboxes for each
    #[arg(long, default_value_t = 20)]
    channels: usize,
    /// The rows of the larger history
    #[arg(long, default_value_t = 10_000_000)]
    rows: usize,
    /// The channels of the larger provider. A multiple of 50
    #[arg(long, default_value_t = 10_000)]
    many_channels: usize,
    /// Where the figures go, as JSON and as a chart beside it
    #[arg(long, default_value = "bench.json")]
    out: PathBuf,
}

impl Options {
    fn time(&self) -> Duration {
        Duration::from_secs(self.seconds)
    }
}

#[tokio::main]
async fn main() {
    match Benchmark::parse() {
        Benchmark::Partitions(options) => partitions::run(options).await,
        Benchmark::Speed(options) => speed(options).await,
    }
}

async fn speed(options: Options) {
    let (testbed, mut report) = (Testbed::start().await, Report::default());
    for part in PARTS {
        match part {
            _ if !options.parts.is_empty() && !options.parts.iter().any(|named| named == part) => continue,
            "idle" => idle::run(&testbed, &options, &mut report).await,
            "text" => ingest::text(&testbed, &options, &mut report).await,
            "chunks" => ingest::chunks(&testbed, &options, &mut report).await,
            "reads" => reads::run(&testbed, &options, &mut report).await,
            "distance" => distance::run(&testbed, &options, &mut report).await,
            "bucket" => bucket::run(&testbed, &options, &mut report).await,
            "client" => user::run(&testbed, &options, &mut report).await,
            "scenarios" => scenarios::run(&testbed, &options, &mut report).await,
            "size" => size::run(&testbed, &options, &mut report).await,
            _ => scale::run(&testbed, &options, &mut report).await,
        }
        report.write(&options.out).expect("cannot write the figures");
    }
}
