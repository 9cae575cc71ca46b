//! Rows from an outage are judged although the RPC no longer has the state of their time.

use std::time::{Duration, Instant};

use pombal_tests::{
    Provider, Testbed, holds,
    pombo::{Channel, Kind, Mode, Role},
    publisher::{Note, Publisher},
    rpc_proxy::{Fault, Manners, OverLimit, RpcProxy, WideRange},
    signed::throwaway_key,
};
use serde_json::json;
use tokio::time::sleep;

use crate::common::{complaints, timestamps};

/// Blocks are dated in whole seconds, and a grant counts for a message from up to five seconds before it.
const APART: Duration = Duration::from_secs(3);

#[tokio::test]
async fn a_strangers_rows_are_removed_and_those_that_may_have_been_allowed_stay_and_are_shown() {
    let testbed = Testbed::start_to_wait().await;
    let manners = Manners {
        state_depth: Some(128),
        log_range: Some((100, WideRange::Http400)),
        calls_per_second: Some((25, OverLimit::Error)),
        ..Manners::default()
    };
    let rpc = RpcProxy::start_with(&testbed, manners, 0).await;
    let mut provider = Provider::behind(&testbed, 3, &rpc).await;
    provider.start().await;
    let (sdk, publisher) = (&testbed.sdk, Publisher::start(&testbed).await);
    let (owner, member) = (sdk.new_account().await, sdk.new_account().await);
    let gated = Channel::stored_by(&testbed, &provider, &owner, Kind::Visible(Mode::Closed)).await;
    gated.gate().admit(&member).await;
    let (admin, private, owner_key) = (gated.stream(Role::Admin), gated.stream(Role::Messages), owner.signing_key());
    let [revoked_before, revoked_after, stranger] = [(); 3].map(|()| throwaway_key());
    for key in [&revoked_before, &revoked_after] {
        owner.set_publisher(&testbed, &admin, key.address(), true).await;
    }
    for stream in [&admin, &private] {
        publisher.join(stream, 0, 2).await;
    }

    rpc.fail(Fault::Down).await;
    for member in &provider.members {
        member.wait_for_gauge("pombal_chain_reachable", 0.0).await;
    }
    owner.set_publisher(&testbed, &admin, revoked_before.address(), false).await;
    sleep(APART).await;
    let [by_owner, too_late, in_time] = [(); 3].map(|()| Note::json(&admin, 0, json!("by somebody")));
    let by_member = Note { gate: Some(gated.gate().address()), ..Note::json(&private, 0, json!("before the ban")) };
    let member_key = member.signing_key();
    for (note, key) in
        [(&by_owner, &owner_key), (&too_late, &revoked_before), (&in_time, &revoked_after), (&by_member, &member_key)]
    {
        publisher.publish(note, key).await;
    }
    provider.wait_for_outcome("stored_unverified", 4).await;
    sleep(APART).await;
    owner.set_publisher(&testbed, &admin, revoked_after.address(), false).await;
    gated.gate().set_banned(&member, true).await;
    // Some of these keep their state, and the others do not.
    for _ in 0..200 {
        publisher.publish(&Note::json(&admin, 0, json!("spam")), &stranger).await;
        sdk.mine(1).await;
        sleep(Duration::from_millis(25)).await;
    }
    provider.agreed_history(&admin, 0, 203).await;

    sdk.keep_mining().await;
    rpc.recover();
    let (returned_at, calls) = (Instant::now(), rpc.calls());
    let operator = &provider.members[0];
    let are_judged = async || {
        let rows = timestamps(operator, &owner_key, &admin).await?;
        holds!(rows == [by_owner.timestamp, in_time.timestamp], "{} rows are left", rows.len())
    };
    operator.eventually("has removed the forbidden rows", are_judged).await;
    println!("they were removed after {:.1?} and {} calls", returned_at.elapsed(), rpc.calls() - calls);

    operator.wait_for_gauge("pombal_unverified_rows{state=\"waiting\"}", 0.0).await;
    operator.wait_for_gauge("pombal_unverified_rows{state=\"undecidable\"}", 2.0).await;
    assert_eq!(timestamps(operator, &owner_key, &private).await.unwrap(), [by_member.timestamp]);
    assert!(String::from_utf8_lossy(&operator.admin("/").await.unwrap()).contains("2 undecidable"));
    let found = complaints(operator).await;
    assert!(found.iter().any(|(check, text)| check == "unverified" && text.contains("2 rows")), "{found:?}");
}
