//! One member's settings delete, drop and open nothing that the others would keep.

use http::StatusCode;
use pombal_tests::{
    Journal, Protocol, Provider, Testbed, Transport, data_path, eventually, holds,
    publisher::{DAY, Note, Publisher, now},
};

use crate::common::{complaints, wait_for_failure};

async fn wait_for_two_retention_runs(provider: &Provider) {
    let runs = async || provider.counted("pombal_retention_runs_total", "complete").await;
    let before = runs().await.unwrap();
    eventually("retention has run twice more", async || holds!(runs().await? >= before + 2)).await
}

#[tokio::test]
async fn where_members_differ_the_most_careful_value_holds_and_doctor_names_them() {
    let testbed = Testbed::start().await;
    let mut provider = Provider::configure(&testbed, 3, Transport::Plain).await;
    provider.set("POMBAL_RETENTION__INTERVAL", "500ms");
    provider.members[..2].iter_mut().for_each(|member| member.set("POMBAL_RETENTION__DEFAULT_DAYS", "365"));
    let careless = [
        ("retention.max_days", "30"),
        ("retention.deleted_grace", "1s"),
        ("ingest.max_ahead", "1s"),
        ("quota.stream_bytes", "1KiB"),
        ("quota.owner_bytes", "1KiB"),
        ("disk.reserve", "900TiB"),
        ("api.signed_reads", "false"),
        ("api.serve_stale", "true"),
        ("chain.access_ttl", "1h"),
    ];
    for (key, value) in careless {
        provider.members[2].set(&format!("POMBAL_{}", key.replace('.', "__").to_uppercase()), value);
    }
    provider.register(&provider.urls()).await;
    provider.start().await;
    let addresses: Vec<_> = provider.members.iter().map(|member| member.cluster_address.clone()).collect();
    let days =
        format!("retention.default_days is 365 on {} and {}, but 180 on {}", addresses[0], addresses[1], addresses[2]);
    wait_for_failure(&provider.members[0], &[&days]).await;
    let said = complaints(&provider.members[2]).await;
    for (key, _) in careless {
        assert!(said.iter().any(|(_, text)| text.contains(key) && text.contains(&addresses[2])), "{key}: {said:?}");
    }
    provider.members[1].wait_for_gauge("pombal_settings_differing", careless.len() as f64 + 1.0).await;
    assert!(str::from_utf8(&provider.members[2].admin("/").await.unwrap()).unwrap().contains(&days));

    // With one of the others down, the careless member both leads and listens.
    let mut journal = Journal::assign(&testbed, &provider, Publisher::start(&testbed).await).await;
    provider.members[0].run("member", &["transfer-leader", &addresses[2]]).await.unwrap();
    provider.members[1].kill();
    journal.publisher.join(&journal.stream, 0, 2).await;
    for timestamp in [now() - 300 * DAY, now() - 100 * DAY, now() + 600_000] {
        let note = Note { timestamp, ..journal.note(2000) };
        journal.rows.push((note.clone(), journal.publisher.publish(&note, &journal.key).await));
    }
    journal.assert_served(&provider).await;
    wait_for_two_retention_runs(&provider).await;
    journal.assert_served(&provider).await;
    for outcome in ["expired", "over_quota", "disk_reserve", "dated_ahead"] {
        assert_eq!(provider.outcomes(outcome).await.unwrap(), 0, "{outcome}");
    }

    let owner = testbed.sdk.new_account().await;
    let private = owner.create_open_streams(&testbed, "private", 1, 1).await.remove(0);
    owner.set_public(&testbed, &private, true, false).await;
    owner.assign_one(&testbed, &private, &provider).await;
    let status = async |provider: &Provider, stream: &str| {
        provider.members[2].get(Protocol::Http1, &data_path(stream, 0, "last")).await.unwrap().status
    };
    provider.members[2].wait_until_assigned(&private, 0).await;
    assert_eq!(status(&provider, &private).await, StatusCode::UNAUTHORIZED);
    provider.members[0].kill();
    assert_eq!(status(&provider, &journal.stream).await, StatusCode::SERVICE_UNAVAILABLE);

    // Nor does it get its way as the only voter of a recovered cluster.
    provider.kill();
    provider.members[2].run("member", &["recover", "--yes"]).await.unwrap();
    provider.members[2].spawn();
    provider.members[2].wait_until_ready().await;
    wait_for_two_retention_runs(&provider).await;
    journal.assert_served(&provider).await;
    assert_eq!(status(&provider, &private).await, StatusCode::UNAUTHORIZED);

    // Once all agree, the shorter period holds.
    provider.kill();
    provider.set("POMBAL_RETENTION__DEFAULT_DAYS", "180");
    provider.start().await;
    journal.rows.remove(0);
    let has_expired = async || holds!(provider.has_logged(&["expired rows", &journal.stream, "rows=1"]));
    eventually("the expiry is logged", has_expired).await;
    journal.assert_served(&provider).await;
}

#[tokio::test]
async fn a_member_that_is_set_to_another_registry_does_not_run_beside_the_others() {
    let testbed = Testbed::start().await;
    let mut provider = Provider::launch(&testbed, 3, Transport::Plain).await;
    // Not even while one of them is down.
    for member in &provider.members {
        member.wait_for_declaration().await;
    }
    provider.members[2].wait_until_ready().await;
    provider.members[0].kill();
    let member = &mut provider.members[2];
    member.kill();
    // Another contract, since an address without code is refused anyway.
    let contract = testbed.sdk.deploy_contract_account(&provider.account.address).await;
    member.set("POMBAL_CHAIN__STORAGE_REGISTRY", &contract);
    member.spawn();
    let said = member.last_words().await;
    assert!(said.contains("chain.storage_registry is") && said.contains("on most voters"), "{said}");
}
