//! Promises that take gigabytes to check. `make test-long` runs them.

use std::time::Duration;

use pombal_proto::keccak256;
use pombal_tests::{Bulk, Protocol, Provider, Testbed, Transport};
use tokio::time::{interval, sleep};

const MIB: f64 = (1 << 20) as f64;
const HISTORY_BYTES: usize = 1 << 30;
const GROWTH_BYTES_MAX: u64 = 64 << 20;

/// Long enough for a server without back-pressure to read far more than the limit ahead.
const STALL: Duration = Duration::from_secs(10);
/// Holds the reader below 30 MiB/s.
const PAUSE_PER_MESSAGE: Duration = Duration::from_millis(8);

#[tokio::test]
async fn gigabyte_range_to_a_slow_reader_costs_under_64_mib_of_memory() {
    let testbed = Testbed::start().await;
    let mut provider = Provider::launch(&testbed, 1, Transport::Tls).await;
    let bulk = Bulk::publish(&testbed, &provider, HISTORY_BYTES).await;

    for protocol in Protocol::BOTH {
        // A new process, so that the read cannot hide in memory that earlier work left allocated.
        provider.members[0].stop().await;
        provider.start().await;
        let member = &provider.members[0];
        let before = member.resident_bytes().unwrap();
        let mut peak = before;

        let sampling = async {
            let mut ticks = interval(Duration::from_millis(20));
            loop {
                ticks.tick().await;
                peak = peak.max(member.resident_bytes().unwrap());
            }
        };
        let reading = async {
            let mut download = bulk.download(member, protocol).await;
            let mut bytes = 0;
            for (index, hash) in bulk.hashes.iter().enumerate() {
                let message = download.next_message().await.expect("the transfer broke");
                let message = message.unwrap_or_else(|| panic!("the body ended after {index} messages"));
                assert_eq!(keccak256(&message), *hash, "message {index} differs");
                bytes += message.len();
                sleep(if index % 2000 == 0 { STALL } else { PAUSE_PER_MESSAGE }).await;
            }
            assert!(download.next_message().await.expect("the transfer broke").is_none(), "there are more messages");
            bytes
        };
        let bytes = tokio::select! {
            bytes = reading => bytes,
            never = sampling => never,
        };

        let growth = peak - before;
        println!(
            "{protocol:?}: {:.0} MiB read; resident memory grew by {:.1} MiB, from {:.1} MiB",
            bytes as f64 / MIB,
            growth as f64 / MIB,
            before as f64 / MIB
        );
        assert!(bytes >= HISTORY_BYTES);
        assert!(growth < GROWTH_BYTES_MAX);
    }
}
