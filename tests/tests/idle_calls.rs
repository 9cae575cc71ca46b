//! What an idle provider costs at a metered RPC. It runs in real time, so `make test-idle-calls` takes over an hour.

use std::time::{Duration, Instant};

use pombal_tests::{
    Provider, Testbed,
    rpc_proxy::{Manners, RpcProxy, WideRange},
};
use tokio::time::sleep;

const STREAMS: usize = 1000;
const CALLS_PER_DAY_MAX: f64 = 60_000.0;
/// The longest cycle of reading old blocks again is 32 minutes, and the catalog is compared every 20.
const DEFAULT_MINUTES: u64 = 64;
/// The fastest that Polygon makes them.
const BLOCK_INTERVAL: Duration = Duration::from_millis(1500);

#[tokio::test]
async fn three_idle_members_with_a_thousand_streams_make_at_most_60_000_calls_a_day() {
    let minutes = std::env::var("MINUTES").map_or(DEFAULT_MINUTES, |text| text.parse().expect("MINUTES is a number"));
    let testbed = Testbed::start().await;
    let manners = Manners { log_range: Some((100, WideRange::Http400)), ..Manners::default() };
    let rpc = RpcProxy::start_with(&testbed, manners, 0).await;
    let mut provider = Provider::behind(&testbed, 3, &rpc).await;
    provider.set_as_on_polygon(&rpc);
    let owner = testbed.sdk.new_account().await;
    let streams = owner.create_open_streams(&testbed, "idle", STREAMS, 1).await;
    owner.assign(&testbed, &streams, &provider).await;
    testbed.sdk.mine(200).await;
    testbed.sdk.keep_mining_every(BLOCK_INTERVAL).await;
    provider.start().await;
    for member in &provider.members {
        member.wait_for_streams(STREAMS).await;
        member.wait_for_gauge("pombal_chain_search_complete", 1.0).await;
    }
    println!("the start took {} calls", rpc.calls());

    let (start, before) = (Instant::now(), rpc.calls());
    let per_day = || (rpc.calls() - before) as f64 * 86_400.0 / start.elapsed().as_secs_f64();
    for minute in 1..=minutes {
        sleep(Duration::from_secs(60)).await;
        if minute % 8 == 0 || minute == minutes {
            println!("after {minute} minutes: {} calls, or {:.0} a day", rpc.calls() - before, per_day());
        }
    }
    for member in &provider.members {
        let calls = async |kind| member.metric("pombal_chain_calls_total", &format!("kind=\"{kind}\"")).await.unwrap();
        let role = if member.gauge("pombal_cluster_is_leader").await.unwrap() > 0.0 { "leader" } else { "follower" };
        println!(
            "{role}: {} logs, {} contract calls, {} others",
            calls("logs").await,
            calls("call").await,
            calls("other").await
        );
        assert_eq!(member.gauge("pombal_chain_reachable").await.unwrap(), 1.0);
    }
    assert!(per_day() <= CALLS_PER_DAY_MAX);
}
