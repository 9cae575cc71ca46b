//! `docs/openapi.json` says what the server does, and nothing that it does not.

mod document;

use std::collections::BTreeSet;

use anyhow::ensure;
use bytes::Bytes;
use futures::future::join_all;
use http::{Method, Request, header::CONTENT_TYPE};
use pombal_tests::{
    Member, Protocol, Provider, Server, Testbed, Transport, data_path, eventually,
    publisher::{Note, Publisher},
    signed::{Envelope, throwaway_key},
    stream_path,
};
use serde_json::{Value, json};

use self::document::Document;

fn get(path: &str) -> Request<Bytes> {
    Request::get(path).body(Bytes::new()).unwrap()
}

#[tokio::test]
async fn every_operation_parameter_and_status_in_the_openapi_file_is_real() {
    let document = Document::load();
    assert_eq!(document.root["info"]["version"], env!("CARGO_PKG_VERSION"));
    let testbed = Testbed::start_to_wait().await;
    let mut provider = Provider::launch(&testbed, 3, Transport::Tls).await;
    let (account, owner) = testbed.sdk.user(Server::None).await;
    let key = account.signing_key();
    let stream = owner.create_stream("/room-1", json!({ "partitions": 1 })).await;
    let deleted = owner.create_public_stream("/deleted-1").await;
    owner.assign(&stream, provider.address()).await;
    owner.assign(&deleted, provider.address()).await;
    account.delete_stream(&testbed, &deleted).await;

    // An encrypted message, a binary one and a JSON one.
    let encrypted = owner.publish(&stream, 0, json!({ "text": "secret" })).await;
    provider.wait_for_outcome("stored", 1).await;
    let publisher = Publisher::start(&testbed).await;
    let notes = [Note::binary(&stream, 0, vec![0xab].into()), Note::json(&stream, 0, json!({ "text": "hello" }))];
    publisher.join(&stream, 0, 2).await;
    for note in &notes {
        publisher.publish(note, &key).await;
    }
    let member = &provider.members[0];
    eventually("the member has caught up", async || {
        ensure!(member.signed_get(&key, &stream, 0, "last?count=9&format=raw").await?.messages()?.len() == 3);
        ensure!(member.get(Protocol::Http1, &data_path(&deleted, 0, "last")).await?.status == 404);
        Ok(())
    })
    .await;

    let (start, end, author) = (encrypted.timestamp, notes[1].timestamp, &account.address);
    let from = format!("fromTimestamp={start}&fromSequenceNumber=0&publisherId={author}");
    let (to, chain) = (format!("toTimestamp={end}&toSequenceNumber=0"), &encrypted.msg_chain_id);
    for (query, count) in [
        (format!("last?count=9&{to}"), 3),
        (format!("from?{from}"), 3),
        (format!("range?{from}&{to}&msgChainId={chain}"), 1),
    ] {
        for format in ["object", "metadata", "raw"] {
            let request = Envelope::new(&key).read(&stream, 0, &format!("{query}&format={format}"));
            let reply = document.exchange(member, request, 200).await;
            assert_eq!(reply.headers[CONTENT_TYPE] == "application/octet-stream", format == "raw");
            let rows = if format == "raw" {
                reply.messages().unwrap().len()
            } else {
                reply.json::<Vec<Value>>().unwrap().len()
            };
            assert_eq!(rows, count, "{query} as {format}");
        }
    }

    let targets = [notes[0].target(), (end + 1, 0)];
    let signed = |key, stream: &str| {
        let envelope = || Envelope::new(key);
        let queries = ["last", "from?fromTimestamp=0", "range?fromTimestamp=0&toTimestamp=1"];
        let reads = queries.map(|query| envelope().read(stream, 0, query));
        let posts = ["stored", "purge"].map(|purpose| envelope().post(purpose, stream, 0, &targets));
        reads.into_iter().chain([envelope().summary(stream, 0)]).chain(posts).collect::<Vec<_>>()
    };
    let stranger = throwaway_key();
    for request in signed(&stranger, &stream) {
        let status = if request.method() == Method::GET { 403 } else { 200 };
        document.exchange(member, request, status).await;
    }
    for request in signed(&key, &stream) {
        document.exchange(member, request.clone(), 200).await;
        document.exchange(member, request, 401).await;
    }
    for request in signed(&key, &deleted) {
        document.exchange(member, request, 404).await;
    }
    let (capabilities, storage) = (get("/capabilities"), get(&stream_path(&stream, "storage", 0)));
    for request in [&capabilities, &storage] {
        document.exchange(member, request.clone(), 200).await;
    }
    document.exchange(member, get(&stream_path(&stream, "storage", 1)), 404).await;

    for request in signed(&key, &stream).into_iter().chain([capabilities, storage]) {
        let preflight = Request::options(request.uri().path()).header("access-control-request-headers", "x-pombo-user");
        let preflight = preflight.body(Bytes::new()).unwrap();
        document.exchange(member, preflight.clone(), 204).await;

        for mut oversized in [request.clone(), preflight] {
            *oversized.body_mut() = vec![b' '; (64 << 10) + 1].into();
            document.exchange(member, oversized.clone(), 413).await;
            *oversized.body_mut() = Bytes::new();
            oversized.headers_mut().insert("x-padding", "a".repeat(32 << 10).parse().unwrap());
            document.exchange(member, oversized, 431).await;
        }
        if let Some((before, after)) = request.uri().to_string().split_once("/partitions/0") {
            let mut misplaced = request.clone();
            *misplaced.uri_mut() = format!("{before}/partitions/first{after}").parse().unwrap();
            document.exchange(member, misplaced, 400).await;
        }
    }

    provider.members[1..].iter_mut().for_each(Member::kill);
    let without_quorum = signed(&key, &stream).into_iter();
    join_all(without_quorum.map(|request| document.exchange(&provider.members[0], request, 503))).await;

    assert_eq!(document.unseen.into_inner(), BTreeSet::new(), "the file lists these, and no exchange showed them");
}
