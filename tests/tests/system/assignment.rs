//! Registering a provider, and finding the streams assigned to it.

use http::StatusCode;
use pombal_tests::{Protocol, Provider, Server, Testbed, Transport, stream_path};

use crate::{bytes_of, publish_many};

#[tokio::test]
async fn registering_again_sends_only_what_changed() {
    let testbed = Testbed::start().await;
    let sdk = &testbed.sdk;
    let provider = Provider::configure(&testbed, 3, Transport::Tls).await;
    let (address, urls) = (provider.address(), provider.urls());

    provider.register(&urls).await;
    assert_eq!(sdk.registered_urls(address).await, urls);
    let sent = sdk.transaction_count(address).await;

    provider.register(&urls).await;
    assert_eq!(sdk.transaction_count(address).await, sent);

    provider.register(&urls[..2]).await;
    assert_eq!(sdk.registered_urls(address).await, urls[..2]);
    assert_eq!(sdk.transaction_count(address).await, sent + 1);
}

#[tokio::test]
async fn assignment_made_before_the_first_start_is_found() {
    let testbed = Testbed::start().await;
    let mut provider = Provider::configure(&testbed, 3, Transport::Tls).await;
    provider.register(&provider.urls()[..1]).await;
    let (_, owner) = testbed.sdk.user(Server::Own).await;
    let stream = owner.create_public_stream("/early").await;
    owner.assign_without_waiting(&stream, provider.address()).await;
    // Buries the assignment under later blocks, a second registration among them.
    let unassigned = owner.create_public_stream("/unassigned").await;
    provider.register(&provider.urls()).await;

    provider.start().await;
    for member in &provider.members {
        member.wait_until_assigned(&stream, 0).await;
        let reply = member.get(Protocol::Http1, &stream_path(&unassigned, "storage", 0)).await.unwrap();
        assert_eq!(reply.status, StatusCode::NOT_FOUND);
    }
    let sent = publish_many(&owner, &stream, 2).await;
    assert_eq!(provider.agreed_history(&stream, 0, sent.len()).await.messages, bytes_of(&sent));
}

/// The SDK leaves the acknowledgements' partition after each wait, and sends the next transaction before it is back in.
#[tokio::test]
async fn one_assignment_after_another_is_acknowledged() {
    let testbed = Testbed::start().await;
    let provider = Provider::launch(&testbed, 3, Transport::Tls).await;
    let (_, owner) = testbed.sdk.user(Server::None).await;
    for number in 0..8 {
        let stream = owner.create_stream(&format!("/{number}"), serde_json::json!({ "partitions": 2 })).await;
        // Fails unless both partitions are acknowledged within the SDK's 30 s.
        owner.assign(&stream, provider.address()).await;
    }
}
