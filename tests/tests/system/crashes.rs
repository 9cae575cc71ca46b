//! SIGKILL loses nothing that was served.

use pombal_tests::{Provider, Server, Testbed, Transport};

use crate::common::{bytes_of, publish_many};

#[tokio::test]
async fn two_members_serve_and_store_on_when_the_leader_is_killed() {
    let testbed = Testbed::start().await;
    let mut provider = Provider::launch(&testbed, 3, Transport::Tls).await;
    let (_, owner) = testbed.sdk.user(Server::None).await;
    let stream = owner.create_public_stream("/chat").await;
    owner.assign(&stream, provider.address()).await;
    let mut sent = publish_many(&owner, &stream, 5).await;
    let before = provider.agreed_history(&stream, 0, sent.len()).await;

    let leader = provider.leader().await;
    provider.members[leader].kill();
    // At once, so that these arrive during the election.
    sent.extend(publish_many(&owner, &stream, 5).await);
    assert_ne!(provider.leader().await, leader);
    sent.extend(publish_many(&owner, &stream, 5).await);

    let after = provider.agreed_history(&stream, 0, sent.len()).await;
    assert_eq!(after.messages, bytes_of(&sent));
    assert!(after.stored_at.starts_with(&before.stored_at), "{:?} became {:?}", before.stored_at, after.stored_at);

    provider.start().await;
    assert_eq!(provider.members[leader].history(&stream, 0).await.unwrap(), after);
}

#[tokio::test]
async fn every_served_row_survives_killing_all_three_members() {
    let testbed = Testbed::start().await;
    let mut provider = Provider::launch(&testbed, 3, Transport::Tls).await;
    let (_, owner) = testbed.sdk.user(Server::Own).await;
    let stream = owner.create_public_stream("/chat").await;
    owner.assign(&stream, provider.address()).await;

    let mut sent = publish_many(&owner, &stream, 30).await;
    // One member's word is enough, and the others get no time to catch up.
    let served = provider.members[2].wait_for_rows(&stream, 0, sent.len()).await;
    provider.kill();
    assert_eq!(served.messages, bytes_of(&sent));

    provider.start().await;
    for member in &provider.members {
        assert_eq!(member.history(&stream, 0).await.unwrap(), served, "on {}", member.url);
    }

    sent.extend(publish_many(&owner, &stream, 1).await);
    assert_eq!(provider.agreed_history(&stream, 0, sent.len()).await.messages, bytes_of(&sent));
}
