//! Only what the signature and the chain allow is stored.
//!
//! A test first sees a refusal counted, or a later message stored, and only then looks for the refused message.
//! Otherwise it would pass while that message was still on its way.

use pombal_tests::{Forgery, Identity, Permission, Provider, Server, Testbed, Transport, Who};
use serde_json::json;

use crate::common::bytes_of;

#[tokio::test]
async fn forged_unpermitted_and_misplaced_messages_are_on_no_member() {
    let testbed = Testbed::start().await;
    let provider = Provider::launch(&testbed, 3, Transport::Tls).await;
    let (account, owner) = testbed.sdk.user(Server::Own).await;
    let stranger = testbed.sdk.new_account().await;
    let stream = owner.create_public_stream("/chat").await;
    owner.assign(&stream, provider.address()).await;

    // By the same route as the bad ones, which shows that the route works.
    let first = owner.inject(Forgery::by(&account, &stream, json!("first"))).await;
    provider.agreed_history(&stream, 0, 1).await;

    owner.inject(Forgery { publisher: &account.address, ..Forgery::by(&stranger, &stream, json!("forged")) }).await;
    owner.inject(Forgery { partition: 7, ..Forgery::by(&account, &stream, json!("misplaced")) }).await;
    owner.inject(Forgery::by(&stranger, &stream, json!("unpermitted"))).await;
    provider.wait_for_outcome("invalid_signature", 1).await;
    provider.wait_for_outcome("missing_permission", 1).await;

    let last = owner.inject(Forgery::by(&account, &stream, json!("last"))).await;
    assert_eq!(provider.agreed_history(&stream, 0, 2).await.messages, bytes_of([&first, &last]));
    assert_eq!(provider.agreed_history(&stream, 7, 0).await.messages, bytes_of([]));
}

#[tokio::test]
async fn post_quantum_p256_and_contract_signatures_are_judged_at_ingest() {
    let testbed = Testbed::start().await;
    let sdk = &testbed.sdk;
    let provider = Provider::launch(&testbed, 1, Transport::Tls).await;
    let (account, owner) = sdk.user(Server::Own).await;
    let stream = owner.create_public_stream("/chat").await;
    owner.assign(&stream, provider.address()).await;

    let mut sent = Vec::new();
    for identity in [Identity::MlDsa87, Identity::P256] {
        let publisher = sdk.client(identity, Server::Own).await;
        owner.grant(&stream, Who::User(&publisher.user_id), Permission::Publish).await;
        sent.push(publisher.publish(&stream, 0, json!({ "signed": identity })).await);
    }

    let (signer, signers_client) = sdk.user(Server::Own).await;
    let contract = sdk.deploy_contract_account(&signer.address).await;
    owner.grant(&stream, Who::User(&contract), Permission::Publish).await;
    sent.push(signers_client.publish_as(&contract, &stream, json!({ "signed": "by the contract's signer" })).await);
    assert_eq!(sent.iter().map(|message| message.signature_type).collect::<Vec<_>>(), [3, 4, 2]);
    provider.agreed_history(&stream, 0, sent.len()).await;

    // The owner may publish, but not as the contract, even just after it accepted somebody else.
    let refused = Forgery::by(&account, &stream, json!({ "signed": "by another" }));
    owner.inject(Forgery { publisher: &contract, erc1271: true, ..refused }).await;
    provider.wait_for_outcome("invalid_signature", 1).await;

    assert_eq!(provider.agreed_history(&stream, 0, sent.len()).await.messages, bytes_of(&sent));
    assert_eq!(sdk.resend(&stream, 0, json!({ "last": 10 })).await, sent);
}

#[tokio::test]
async fn later_grants_revocations_and_partitions_take_effect() {
    let testbed = Testbed::start().await;
    let provider = Provider::launch(&testbed, 1, Transport::Tls).await;
    let (_, owner) = testbed.sdk.user(Server::Own).await;
    let guest = testbed.sdk.new_account().await;
    let stream = owner.create_public_stream("/chat").await;
    owner.assign(&stream, provider.address()).await;

    owner.inject(Forgery::by(&guest, &stream, json!("too early"))).await;
    provider.wait_for_outcome("missing_permission", 1).await;

    owner.grant(&stream, Who::User(&guest.address), Permission::Publish).await;
    let welcome = owner.inject(Forgery::by(&guest, &stream, json!("welcome"))).await;
    provider.agreed_history(&stream, 0, 1).await;

    // A member that knows of the new partition has read the chain past the revocation.
    owner.revoke(&stream, Who::User(&guest.address), Permission::Publish).await;
    owner.set_metadata(&stream, json!({ "partitions": 2 })).await;
    provider.members[0].wait_until_assigned(&stream, 1).await;
    owner.inject(Forgery::by(&guest, &stream, json!("too late"))).await;
    let beyond = owner.publish(&stream, 1, json!({ "in": "the new partition" })).await;
    provider.wait_for_outcome("missing_permission", 2).await;

    assert_eq!(provider.agreed_history(&stream, 0, 1).await.messages, [welcome.bytes()]);
    assert_eq!(provider.agreed_history(&stream, 1, 1).await.messages, [beyond.bytes()]);
}
