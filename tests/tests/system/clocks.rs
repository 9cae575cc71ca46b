//! A member with a wrong clock goes by the others' time, or by the chain's, and says so.

use pombal_tests::{
    Provider, Testbed, Transport,
    faults::Machine,
    publisher::{Note, Publisher, now},
    signed::throwaway_key,
};
use serde_json::json;

use crate::common::{complaints, timestamps};

const PARTITIONS: u32 = 12;
/// The chain tells the time to a second or two.
const STAMP_ERROR_MILLIS_MAX: u64 = 4000;

/// The first member's clock is off by `skews[0]` from its start, and then jumps to each of the others.
async fn stamps_and_checks_stay_right(size: usize, skews: [i64; 2]) {
    let testbed = Testbed::start_to_wait().await;
    let mut provider = Provider::configure(&testbed, size, Transport::Plain).await;
    provider.register(&provider.urls()).await;
    provider.set("POMBAL_CHAIN__MAX_HEAD_AGE", "60s");
    let machine = Machine::install(&mut provider.members[0], testbed.folder());
    machine.skew_clock(skews[0]);
    let (owner, publisher) = (testbed.sdk.new_account().await, Publisher::start(&testbed).await);
    let streams = owner.create_open_streams(&testbed, "closed", skews.len(), PARTITIONS).await;
    for stream in &streams {
        owner.set_public(&testbed, stream, false, true).await;
    }
    owner.assign(&testbed, &streams, &provider).await;
    testbed.sdk.keep_mining().await;
    provider.start().await;
    let (wrong, key) = (&provider.members[0], owner.signing_key());

    for (stream, skew) in streams.iter().zip(skews) {
        for partition in 0..PARTITIONS {
            publisher.join(stream, partition, size.min(2)).await;
        }
        machine.skew_clock(skew);
        let (refused, first) = (provider.outcomes("missing_permission").await.unwrap(), now());
        for partition in 0..PARTITIONS {
            for _ in 0..10 {
                publisher.publish(&Note::json(stream, partition, json!("forbidden")), &throwaway_key()).await;
            }
            publisher.publish(&Note::json(stream, partition, json!("honest")), &key).await;
        }
        provider.wait_for_outcome("missing_permission", refused + 10 * u64::from(PARTITIONS)).await;
        for partition in 0..PARTITIONS {
            let stored_at = provider.agreed_history(stream, partition, 1).await.stored_at;
            let right = first - STAMP_ERROR_MILLIS_MAX..now() + STAMP_ERROR_MILLIS_MAX;
            assert!(matches!(stored_at[..], [stamp] if right.contains(&stamp)), "{stored_at:?} is not in {right:?}");
        }
        assert_eq!(provider.outcomes("stored_unverified").await.unwrap(), 0);

        let offset = wrong.gauge("pombal_clock_offset_seconds").await.unwrap();
        assert!((offset - skew as f64).abs() < 4.0, "{offset}");
        let side = if skew > 0 { "fast" } else { "slow" };
        // Asked from a machine whose own clock is right.
        let found = complaints(&provider.members[size - 1].remote()).await;
        assert!(found.iter().any(|(check, text)| check == "clocks" && text.contains(side)), "{found:?}");
        assert!(String::from_utf8_lossy(&wrong.admin("/").await.unwrap()).contains(&format!("s {side}")));
    }
    assert!(wrong.log().contains("this machine's clock is"));

    // A signed request is good for five minutes either side, of the right time.
    owner.set_public(&testbed, &streams[0], false, false).await;
    let unsigned = async || pombal_tests::holds!(wrong.history(&streams[0], 0).await.is_err());
    wrong.eventually("asks for a signature", unsigned).await;
    assert_eq!(timestamps(wrong, &key, &streams[0]).await.unwrap().len(), 1);

    machine.skew_clock(0);
    wrong.wait_for_gauge("pombal_clock_offset_seconds", 0.0).await;
}

#[tokio::test]
async fn one_member_of_three_goes_by_the_other_two() {
    stamps_and_checks_stay_right(3, [90, -7200]).await;
}

#[tokio::test]
async fn a_single_member_goes_by_the_chain() {
    stamps_and_checks_stay_right(1, [90, -7200]).await;
}
