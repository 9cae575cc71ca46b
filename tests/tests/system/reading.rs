//! What was published comes back, to those who may have it.

use http::StatusCode;
use pombal_proto::{Draft, StreamId, wire::ContentType};
use pombal_tests::{
    Journal, Member, Permission, Protocol, Provider, Server, Testbed, Transport, Who, data_path,
    publisher::{Note, Publisher, now},
    signed::throwaway_key,
    stream_path,
};
use serde_json::{Value, json};

use crate::common::{bytes_of, publish_many};

#[tokio::test]
async fn stock_publishers_messages_come_back_alike_from_each_of_three_members() {
    let testbed = Testbed::start().await;
    let sdk = &testbed.sdk;
    let provider = Provider::launch(&testbed, 3, Transport::Tls).await;
    let (_, owner) = sdk.user(Server::Own).await;
    let (_, publisher) = sdk.user(Server::None).await;
    let stream = owner.create_stream("/chat", json!({ "partitions": 2 })).await;
    owner.grant(&stream, Who::Everyone, Permission::Subscribe).await;
    owner.grant(&stream, Who::User(&publisher.user_id), Permission::Publish).await;
    owner.assign(&stream, provider.address()).await;

    let sent = publish_many(&publisher, &stream, 6).await;
    let aside = publisher.publish(&stream, 1, json!({ "in": "another partition" })).await;

    let history = provider.agreed_history(&stream, 0, sent.len()).await;
    assert_eq!(history.messages, bytes_of(&sent));
    assert_eq!(provider.agreed_history(&stream, 1, 1).await.messages, [aside.bytes()]);
    let now = now();
    for (message, stored_at) in sent.iter().zip(&history.stored_at) {
        assert!((message.timestamp..=now).contains(stored_at), "{stored_at} is no time of arrival for {message:?}");
    }

    for format in ["raw", "object", "metadata"] {
        let path = data_path(&stream, 0, &format!("last?count=100&format={format}"));
        let expected = provider.members[0].get(Protocol::Http1, &path).await.unwrap().ok().unwrap();
        for member in &provider.members {
            for protocol in Protocol::BOTH {
                let body = member.get(protocol, &path).await.unwrap().ok().unwrap();
                assert_eq!(body, expected, "{format} from {} over {protocol:?}", member.url);
            }
        }
        if format == "object" {
            let rows: Vec<Value> = serde_json::from_slice(&expected).unwrap();
            assert_eq!(rows.len(), sent.len());
            for (number, row) in rows.iter().enumerate() {
                assert_eq!(row["content"], json!({ "number": number }));
                assert_eq!(row["storedAt"], history.stored_at[number]);
            }
        }
    }

    // The SDK picks among the registered URLs at random, so each member in turn is the only one.
    for url in provider.urls() {
        provider.register(&[url]).await;
        assert_eq!(sdk.registered_urls(provider.address()).await, [url]);

        assert_eq!(sdk.resend(&stream, 0, json!({ "last": 4 })).await, sent[2..], "last from {url}");
        assert_eq!(sdk.resend(&stream, 0, json!({ "from": sent[1].position() })).await, sent[1..], "from from {url}");
        let range = json!({ "from": sent[1].position(), "to": sent[3].position() });
        assert_eq!(sdk.resend(&stream, 0, range).await, sent[1..=3], "range from {url}");
        assert_eq!(sdk.fill_gap(&sent[0], &sent[5]).await, sent, "gap fill from {url}");
    }
}

#[tokio::test]
async fn single_member_serves_over_plain_http_and_keeps_its_rows_across_a_restart() {
    let testbed = Testbed::start().await;
    let mut provider = Provider::launch(&testbed, 1, Transport::Plain).await;
    let (_, owner) = testbed.sdk.user(Server::None).await;
    let stream = owner.create_public_stream("/chat").await;
    owner.assign(&stream, provider.address()).await;

    let sent = publish_many(&owner, &stream, 3).await;
    let history = provider.agreed_history(&stream, 0, sent.len()).await;
    assert_eq!(testbed.sdk.resend(&stream, 0, json!({ "last": 10 })).await, sent);

    provider.members[0].stop().await;
    provider.start().await;
    assert_eq!(provider.members[0].history(&stream, 0).await.unwrap(), history);
}

#[tokio::test]
async fn private_stream_is_stored_but_never_served_unsigned() {
    let testbed = Testbed::start().await;
    let provider = Provider::launch(&testbed, 1, Transport::Tls).await;
    let member = &provider.members[0];
    let (account, owner) = testbed.sdk.user(Server::Own).await;
    let private = owner.create_stream("/room-1", json!({ "partitions": 1 })).await;
    // A Pombo channel's `-3` stream is open to everyone by design.
    let open = owner.create_stream("/room-3", json!({ "partitions": 1 })).await;
    // A gate outranks a public permission.
    let description = json!({ "g": testbed.sdk.deploy_contract_account(&owner.user_id).await }).to_string();
    let gated = owner.create_stream("/gated-1", json!({ "partitions": 1, "description": description })).await;
    owner.grant(&gated, Who::Everyone, Permission::Subscribe).await;
    for stream in [&private, &open, &gated] {
        owner.assign(stream, provider.address()).await;
    }

    let secret = owner.publish(&private, 0, json!({ "text": "secret" })).await;
    provider.wait_for_outcome("stored", 1).await;
    let notice = owner.publish(&open, 0, json!({ "text": "notice" })).await;
    assert_eq!(member.wait_for_rows(&open, 0, 1).await.messages, [notice.bytes()]);

    for stream in [&private, &gated] {
        let mut paths = vec![stream_path(stream, "metadata", 0)];
        for query in ["last?count=9", "from?fromTimestamp=0", "range?fromTimestamp=0&toTimestamp=9000000000000"] {
            paths.extend(["raw", "object", "metadata"].map(|f| data_path(stream, 0, &format!("{query}&format={f}"))));
        }
        for path in paths {
            let reply = member.get(Protocol::Http2, &path).await.unwrap();
            assert_eq!(reply.status, StatusCode::UNAUTHORIZED, "{path}");
            assert!(serde_json::from_slice::<Value>(&reply.body).unwrap()["error"].is_string(), "{path}");
        }
    }

    // The row was there all along.
    let signed = member.signed_get(&account.signing_key(), &private, 0, "last?format=raw").await.unwrap();
    assert_eq!(signed.messages().unwrap(), [secret.bytes()]);
    owner.grant(&private, Who::Everyone, Permission::Subscribe).await;
    assert_eq!(member.wait_for_rows(&private, 0, 1).await.messages, [secret.bytes()]);
}

#[tokio::test]
async fn private_stream_is_open_while_signed_reads_are_off() {
    let testbed = Testbed::start().await;
    let variables = [("POMBAL_API__SIGNED_READS", "false")];
    let mut provider = Provider::launch_with(&testbed, 3, Transport::Tls, &variables).await;
    let (account, owner) = testbed.sdk.user(Server::None).await;
    let stream = owner.create_stream("/room-1", json!({ "partitions": 1 })).await;
    owner.assign(&stream, provider.address()).await;
    let note = Note::json(&stream, 0, json!({ "text": "hello" }));
    let message = Publisher::start(&testbed).await.publish(&note, &account.signing_key()).await;
    let features = async |member: &Member| {
        let capabilities: Value = member.get(Protocol::Http1, "/capabilities").await.unwrap().json().unwrap();
        let mut features: Vec<String> = serde_json::from_value(capabilities["features"].clone()).unwrap();
        features.sort();
        features
    };

    assert_eq!(provider.agreed_history(&stream, 0, 1).await.messages, [message]);
    for member in &provider.members {
        assert_eq!(features(member).await, ["lastBefore", "metadata", "purge", "stored", "storedAt"]);
        let totals = member.get(Protocol::Http1, &stream_path(&stream, "metadata", 0)).await.unwrap();
        assert_eq!(totals.json::<Value>().unwrap()["totalMessages"], 1);
        // Erasing takes the same rights as ever.
        let purge = member.purge(&throwaway_key(), &stream, 0, &[note.target()]).await.unwrap();
        assert_eq!(purge.results(), ["forbidden"]);
    }

    provider.kill();
    provider.set("POMBAL_API__SIGNED_READS", "true");
    provider.start().await;
    for member in &provider.members {
        assert_eq!(features(member).await, ["lastBefore", "metadata", "purge", "signedReads", "stored", "storedAt"]);
        let reply = member.get(Protocol::Http1, &data_path(&stream, 0, "last")).await.unwrap();
        assert_eq!(reply.status, StatusCode::UNAUTHORIZED);
    }
}

#[tokio::test]
async fn last_with_an_upper_bound_pages_back_through_the_whole_history() {
    let testbed = Testbed::start().await;
    let provider = Provider::launch(&testbed, 3, Transport::Tls).await;
    let (account, owner) = testbed.sdk.user(Server::None).await;
    let stream = owner.create_public_stream("/chat").await;
    owner.assign(&stream, provider.address()).await;

    // Three to a millisecond, so that pages end inside one.
    let (publisher, start) = (Publisher::start(&testbed).await, now());
    let mut sent = Vec::new();
    for number in 0..23 {
        let draft = Draft {
            part: stream.parse::<StreamId>().unwrap().part(0),
            timestamp: start + u64::from(number / 3) * 10,
            sequence: number % 3,
            chain_id: number.to_string(),
            content_type: ContentType::Json,
            content: number.to_string().into(),
        };
        let message = draft.sign(&account.signing_key());
        publisher.send(&stream, 0, message.clone()).await;
        sent.push(message);
    }
    assert_eq!(provider.agreed_history(&stream, 0, sent.len()).await.messages, sent);

    let mut members = provider.members.iter().cycle();
    let mut last = async |query: String| {
        let path = data_path(&stream, 0, &format!("last?{query}"));
        members.next().unwrap().get(Protocol::Http1, &path).await.unwrap()
    };
    // The bound is included, so each page ends with the oldest row of the page before.
    let mut bound = String::new();
    for expected in [18..23, 14..19, 10..15, 6..11, 2..7, 0..3, 0..1] {
        let page = last(format!("count=5&format=raw{bound}")).await.messages().unwrap();
        assert_eq!(page, sent[expected.clone()], "{bound}");
        let rows: Vec<Value> = last(format!("count=5{bound}")).await.json().unwrap();
        assert_eq!(rows.iter().map(|row| row["content"].clone()).collect::<Value>(), expected.collect::<Value>());
        bound = format!("&toTimestamp={}&toSequenceNumber={}", rows[0]["timestamp"], rows[0]["sequenceNumber"]);
    }

    for (to, expected) in [(start + 10, 2..6), (start + 19, 2..6), (start - 1, 0..0), (start + 1000, 19..23)] {
        let page = last(format!("count=4&format=raw&toTimestamp={to}")).await.messages().unwrap();
        assert_eq!(page, sent[expected], "up to {to}, from {start}");
    }
    assert_eq!(last("toTimestamp=yesterday".to_owned()).await.status, StatusCode::BAD_REQUEST);
}

#[tokio::test]
async fn a_repeated_last_follows_every_new_row_and_purge() {
    let testbed = Testbed::start().await;
    let provider = Provider::launch(&testbed, 3, Transport::Plain).await;
    let mut journal = Journal::assign(&testbed, &provider, Publisher::start(&testbed).await).await;
    let assert_current = async |journal: &Journal| {
        for (member, count) in provider.members.iter().flat_map(|member| [2, 9, 2, 9].map(|count| (member, count))) {
            let path = data_path(&journal.stream, 0, &format!("last?count={count}&format=raw"));
            let served = member.get(Protocol::Http1, &path).await.unwrap().messages().unwrap();
            let expected = &journal.rows[journal.rows.len().saturating_sub(count)..];
            assert!(served.iter().eq(expected.iter().map(|(_, message)| message)), "{count} from {}", member.url);
        }
    };
    for _ in 0..3 {
        journal.add(&provider, 1, 100).await;
        assert_current(&journal).await;
    }
    let (note, _) = journal.rows.remove(1);
    let reply = provider.members[0].purge(&journal.key, &journal.stream, 0, &[note.target()]).await.unwrap();
    assert_eq!(reply.results(), ["deleted"]);
    assert_current(&journal).await;
}
