//! Without a quorum, messages wait in the spool and reads are refused.

use std::time::{Duration, Instant};

use anyhow::ensure;
use http::StatusCode;
use pombal_tests::{
    Protocol, Provider, Server, Testbed, Transport, data_path, eventually, files_holding,
    publisher::{Note, Publisher, now},
};
use serde_json::json;
use tokio::time::sleep;

/// `make test-long` makes the outage a minute.
fn outage() -> Duration {
    Duration::from_secs(std::env::var("OUTAGE_SECONDS").map_or(6, |seconds| seconds.parse().unwrap()))
}

#[tokio::test]
async fn what_a_lone_survivor_received_appears_later_with_its_arrival_time() {
    let testbed = Testbed::start().await;
    let mut provider = Provider::launch(&testbed, 3, Transport::Tls).await;
    let (account, owner) = testbed.sdk.user(Server::None).await;
    let (key, publisher) = (account.signing_key(), Publisher::start(&testbed).await);
    let stream = owner.create_public_stream("/chat").await;
    owner.assign(&stream, provider.address()).await;
    provider.members[0].wait_until_assigned(&stream, 0).await;
    publisher.join(&stream, 0, 2).await;

    provider.members[1].kill();
    provider.members[2].kill();
    // Each message, and the times between which the survivor must have received it.
    let mut sent = Vec::new();
    for restart in ["SIGKILL", "SIGTERM"] {
        let survivor = &mut provider.members[0];
        survivor
            .eventually("listens alone", async || {
                let status = survivor.status().await?;
                ensure!(status.overlay.announced == 2 && publisher.neighbours(&stream, 0) == 1, "{status:?}");
                Ok(())
            })
            .await;
        let started = Instant::now();
        while started.elapsed() < outage() / 2 {
            let (before, message) = (now(), publisher.publish(&Note::json(&stream, 0, json!(sent.len())), &key).await);
            survivor
                .eventually("spools it", async || {
                    ensure!(!files_holding(&survivor.data_dir().join("spool"), &message).is_empty(), "not yet");
                    Ok(())
                })
                .await;
            sent.push((message, before..=now()));
            sleep(Duration::from_millis(100)).await;
        }
        assert!(survivor.admin("/healthz").await.is_ok() && survivor.admin("/readyz").await.is_err());
        if restart == "SIGKILL" {
            survivor.kill();
        } else {
            survivor.stop().await;
        }
        survivor.spawn();
    }

    let back_at = now();
    provider.start().await;
    let history = provider.agreed_history(&stream, 0, sent.len()).await;
    assert_eq!(history.messages, Vec::from_iter(sent.iter().map(|(message, _)| message.clone())));
    for (stored_at, (_, arrival)) in history.stored_at.iter().zip(&sent) {
        assert!(arrival.contains(stored_at) && *stored_at < back_at, "{stored_at} is not in {arrival:?}");
    }
    provider.wait_for_voters(&[0, 1, 2]).await;
}

#[tokio::test]
async fn stale_reads_are_opt_in_marked_and_public_only_and_a_stop_spools_what_is_pending() {
    let testbed = Testbed::start().await;
    let mut provider = Provider::configure(&testbed, 3, Transport::Tls).await;
    provider.set("POMBAL_API__SERVE_STALE", "true");
    provider.register(&provider.urls()).await;
    provider.start().await;
    let (account, owner) = testbed.sdk.user(Server::None).await;
    let (key, publisher) = (account.signing_key(), Publisher::start(&testbed).await);
    let public = owner.create_public_stream("/public").await;
    let private = owner.create_stream("/private", json!({ "partitions": 1 })).await;
    for stream in [&private, &public] {
        owner.assign(stream, provider.address()).await;
    }
    let first = publisher.publish(&Note::json(&public, 0, json!(1)), &key).await;
    provider.agreed_history(&public, 0, 1).await;
    let query = "last?count=9&format=raw";
    let read = async |provider: &Provider, member: usize| {
        provider.members[member].get(Protocol::Http1, &data_path(&public, 0, query)).await.unwrap()
    };
    assert!(!read(&provider, 0).await.headers.contains_key("pombal-stale"));

    provider.members[1].kill();
    provider.members[2].kill();
    let (stale, refused) = tokio::join!(read(&provider, 0), provider.members[0].signed_get(&key, &private, 0, query));
    assert_eq!(stale.headers["pombal-stale"], "true");
    assert_eq!(stale.messages().unwrap(), std::slice::from_ref(&first));
    assert_eq!(refused.unwrap().status, StatusCode::SERVICE_UNAVAILABLE);

    // The signal comes while this message still waits for its commit.
    let received = async |provider: &Provider| {
        provider.members[0].metric("pombal_overlay_messages_total", r#"outcome="new""#).await
    };
    let before = received(&provider).await.unwrap();
    let second = publisher.publish(&Note::json(&public, 0, json!(2)), &key).await;
    eventually("it has arrived", async || {
        ensure!(received(&provider).await? > before, "it has not");
        Ok(())
    })
    .await;
    provider.members[0].stop().await;
    provider.members[1].set("POMBAL_API__SERVE_STALE", "false");
    provider.members[1].spawn();
    provider.members[1].eventually("is up", async || provider.members[1].admin("/healthz").await).await;
    assert_eq!(read(&provider, 1).await.status, StatusCode::SERVICE_UNAVAILABLE);

    provider.start().await;
    assert_eq!(provider.agreed_history(&public, 0, 2).await.messages, [first, second]);
}
