//! Benchmarks of the real binary beside its peers. `docs/performance.md` has the method and the figures.

mod partitions;
mod samples;
mod stock_network;

use clap::Parser;

#[derive(Parser)]
enum Benchmark {
    /// Hold many idle partitions among stock nodes that come and go
    Partitions(partitions::Options),
}

#[tokio::main]
async fn main() {
    match Benchmark::parse() {
        Benchmark::Partitions(options) => partitions::run(options).await,
    }
}
