//! A signed request is good once per provider.

use bytes::Bytes;
use futures::future::join_all;
use http::{Request, StatusCode};
use pombal_tests::{
    Member, Permission, Protocol, Provider, Server, Testbed, Transport, Who, data_path, eventually,
    publisher::{Note, Publisher, now},
    signed::{Envelope, throwaway_key},
};
use serde_json::{Value, json};

const SPENT: &str = "Nonce already used";

async fn assert_served(member: &Member, request: &Request<Bytes>) {
    let reply = member.send(Protocol::Http1, request).await.unwrap();
    assert_eq!(reply.status, StatusCode::OK, "{request:?} on {}: {reply:?}", member.url);
}

async fn assert_refused_everywhere(provider: &Provider, request: &Request<Bytes>, reason: &str) {
    for member in &provider.members {
        let reply = member.send(Protocol::Http1, request).await.unwrap();
        assert_eq!(reply.status, StatusCode::UNAUTHORIZED, "{request:?} on {}: {reply:?}", member.url);
        assert_eq!(serde_json::from_slice::<Value>(&reply.body).unwrap()["error"], reason, "{request:?}");
    }
}

#[tokio::test]
async fn replayed_request_gets_401_on_every_member_and_after_killing_all() {
    let testbed = Testbed::start().await;
    let mut provider = Provider::launch(&testbed, 3, Transport::Tls).await;
    let (account, owner) = testbed.sdk.user(Server::None).await;
    let (key, friend) = (account.signing_key(), throwaway_key());
    let stream = owner.create_stream("/diary", json!({ "partitions": 1 })).await;
    let public = owner.create_public_stream("/news").await;
    owner.assign(&stream, provider.address()).await;
    owner.assign(&public, provider.address()).await;
    let note = Note::json(&stream, 0, json!({ "text": "secret" }));
    Publisher::start(&testbed).await.publish(&note, &key).await;
    provider.wait_for_outcome("stored", 1).await;

    let one_of_each_kind = || {
        [
            Envelope::new(&key).read(&stream, 0, "last?format=raw&count=5"),
            Envelope::new(&key).summary(&stream, 0),
            Envelope::new(&key).post("stored", &stream, 0, &[note.target()]),
            Envelope::new(&key).post("purge", &stream, 0, &[(note.timestamp - 1, 0)]),
        ]
    };
    let mut spent = Vec::new();
    for member in &provider.members {
        for request in one_of_each_kind() {
            assert_served(member, &request).await;
            assert_refused_everywhere(&provider, &request, SPENT).await;
            spent.push(request);
        }
    }

    // Twice to each member, all at once.
    for request in one_of_each_kind() {
        let copies = provider.members.iter().flat_map(|member| Protocol::BOTH.map(|it| member.send(it, &request)));
        let mut statuses: Vec<_> = join_all(copies).await.into_iter().map(|it| it.unwrap().status.as_u16()).collect();
        statuses.sort();
        assert_eq!(statuses, [200, 401, 401, 401, 401, 401], "{request:?}");
    }

    // A nonce is the user's, whatever it signs, and is no other user's.
    let envelope = Envelope::new(&key);
    assert_served(&provider.members[0], &envelope.read(&stream, 0, "last")).await;
    assert_refused_everywhere(&provider, &envelope.post("purge", &stream, 0, &[note.target()]), SPENT).await;
    let friends = Envelope { key: friend.clone(), ..envelope }.read(&stream, 0, "last");
    assert_eq!(provider.members[1].send(Protocol::Http1, &friends).await.unwrap().status, StatusCode::FORBIDDEN);
    // Neither does a refusal spend it.
    owner.grant(&stream, Who::User(&friend.address().to_string()), Permission::Subscribe).await;
    eventually("the friend may read", async || provider.members[1].send(Protocol::Http1, &friends).await?.ok()).await;
    assert_refused_everywhere(&provider, &friends, SPENT).await;

    // A read that needs no signature ignores it.
    let needless = Envelope::new(&key).read(&public, 0, "last");
    for member in &provider.members {
        assert_served(member, &needless).await;
    }

    // Nonces need not be kept for ever only because old and altered requests fail without them.
    for issued_at in [now() - 310_000, now() + 360_000] {
        let request = Envelope { issued_at, ..Envelope::new(&key) }.read(&stream, 0, "last");
        assert_refused_everywhere(&provider, &request, "Request is too old or too far in the future").await;
    }
    let (mut renewed, mut widened) = (spent[0].clone(), Envelope::new(&key).read(&stream, 0, "last?count=1"));
    renewed.headers_mut().insert("x-pombo-nonce", "0123456789abcdef".parse().unwrap());
    *widened.uri_mut() = data_path(&stream, 0, "last?count=2").parse().unwrap();
    for request in [renewed, widened] {
        assert_refused_everywhere(&provider, &request, "Signature does not belong to the claimed user").await;
    }

    // One member's answer is enough, and the others get no time to catch up.
    let newest = Envelope::new(&key).read(&stream, 0, "last");
    assert_served(&provider.members[2], &newest).await;
    provider.kill();
    provider.start().await;
    for request in spent.iter().chain([&newest]) {
        assert_refused_everywhere(&provider, request, SPENT).await;
    }
    for member in &provider.members {
        assert_eq!(member.stored(&key, &stream, 0, &[note.target()]).await.unwrap().results(), ["present"]);
    }
}
