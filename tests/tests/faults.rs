//! Seeded schedules of faults, judged by the checker. `SEEDS` picks them, as `7` or `1-50`. The even ones
//! have a bucket, and with `BUCKET=all` every one has.

use futures::{StreamExt, stream};
use pombal_tests::{Testbed, faults::run_seed, s3::S3};

/// Any three consecutive seeds have every kind of fault between them.
const DEFAULT_SEEDS: &str = "1-3";
/// Each seed adds to the chain's state, and after some fifty a transaction has been seen to take over a minute.
const SEEDS_PER_CHAIN: usize = 24;

#[tokio::test(flavor = "multi_thread")]
async fn no_schedule_of_faults_breaks_a_promise() {
    let seeds = std::env::var("SEEDS").unwrap_or(DEFAULT_SEEDS.into());
    let (first, last) = seeds.split_once('-').unwrap_or((&seeds, &seeds));
    let [first, last] = [first, last].map(|end| end.trim().parse::<u64>().expect("SEEDS is like 7 or 1-50"));
    let at_once = std::env::var("AT_ONCE").map_or(3, |count| count.parse().expect("AT_ONCE is a number"));
    assert!(first <= last, "SEEDS names no seed");

    for seeds in Vec::from_iter(first..=last).chunks(SEEDS_PER_CHAIN) {
        run_on_one_chain(seeds, at_once).await;
    }
}

/// Panics while the testbed is alive, which keeps the members' logs and folders.
async fn run_on_one_chain(seeds: &[u64], at_once: usize) {
    let testbed = Testbed::start().await;
    testbed.sdk.keep_mining().await;
    let (s3, is_for_all) = (S3::start(testbed.folder()).await, std::env::var("BUCKET").is_ok_and(|it| it == "all"));
    let run = |&seed: &u64| run_seed(&testbed, (is_for_all || seed.is_multiple_of(2)).then_some(&s3), seed);
    let mut runs = stream::iter(seeds).map(run).buffer_unordered(at_once);
    let mut failures = Vec::new();
    while let Some(outcome) = runs.next().await {
        println!("{}", outcome.as_ref().unwrap_or_else(|failure| failure));
        failures.extend(outcome.err());
    }
    assert!(failures.is_empty(), "{} of {} seeds failed:\n{}", failures.len(), seeds.len(), failures.concat());
}
