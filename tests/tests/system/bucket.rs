//! Cold payloads in a real S3 server: reading, erasing and expiring them, and a bucket that is away, wrong or damaged.

use std::time::Duration;

use http::StatusCode;
use pombal_tests::{
    Journal, Member, Protocol, Provider, Testbed, Transport, data_path, disk_bytes, eventually, files_holding, holds,
    pombo::{Channel, Kind, Role},
    publisher::{DAY, Note, Publisher, now},
    s3::{Contents, Front, Manners, S3},
};
use serde_json::json;

use crate::common::{CHUNK_BYTES, wait_for_cold, wait_for_failure};

const EVERYTHING: &str = "from?fromTimestamp=0&format=raw";
/// The segments' size when they hold only a piece of an image.
const PIECE_ALONE: u64 = 230_000;

async fn assert_never_a_short_200(member: &Member, stream: &str) {
    if let Ok(reply) = member.get(Protocol::Http1, &data_path(stream, 0, EVERYTHING)).await {
        assert_eq!(reply.status, StatusCode::SERVICE_UNAVAILABLE);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn files_go_cold_and_are_read_erased_and_expired_through_a_rough_front() {
    let testbed = Testbed::start().await;
    let s3 = S3::start(testbed.folder()).await;
    let (prefix, front) = (s3.prefix("one"), Front::start(&s3, Manners::ROUGH, 1).await);
    let mut provider = Provider::configure(&testbed, 3, Transport::Plain).await;
    provider.register(&provider.urls()).await;
    prefix.give_to(&mut provider, &front.address, "3s");
    provider.set("POMBAL_STORAGE__LOG_AGE", "1s");
    provider.set("POMBAL_RETENTION__INTERVAL", "1s");
    provider.start().await;
    let mut journal = Journal::assign(&testbed, &provider, Publisher::start(&testbed).await).await;
    let (stream, key) = (journal.stream.clone(), provider.account.signing_key());
    let owner = testbed.sdk.new_account().await;
    let chat = Channel::stored_by(&testbed, &provider, &owner, Kind::Open).await.stream(Role::Messages);
    let piece = Note::json(&chat, 0, json!({ "image": "x".repeat(200_000) }));
    let piece = journal.publisher.publish(&piece, &owner.signing_key()).await;
    for bytes in [CHUNK_BYTES, 100, 40_000, CHUNK_BYTES] {
        journal.add(&provider, 6, bytes).await;
    }
    let replays_end = tokio::time::sleep(std::time::Duration::from_secs(11));
    wait_for_cold(&provider.members[0], &journal).await;
    for member in &provider.members {
        let segments = member.data_dir().join("segments");
        member.eventually("has freed its copies", async || holds!(disk_bytes(&segments) < PIECE_ALONE)).await;
    }
    journal.assert_served(&provider).await;
    let last = provider.members[1].get(Protocol::Http2, &data_path(&stream, 0, "last?count=14&format=raw")).await;
    assert!(last.unwrap().messages().unwrap().iter().eq(journal.rows[10..].iter().map(|(_, message)| message)));
    for (name, _) in prefix.list("").await {
        let sealed = prefix.get(&name).await.unwrap_or_default();
        let is_in = |bytes: &[u8]| memchr::memmem::find(&sealed, bytes).is_some();
        assert!(
            !is_in(stream.as_bytes()) && !journal.rows.iter().any(|(note, _)| is_in(&note.content[..32])),
            "{name}"
        );
    }

    // A new member gets the index, and no cold payload. This publisher would offer it the last chunks again, and for ten
    // seconds so would the other members.
    replays_end.await;
    std::mem::replace(&mut journal.publisher, Publisher::start(&testbed).await).stop().await;
    provider.members[2].wipe();
    provider.start().await;
    provider.wait_for_voters(&[0, 1, 2]).await;
    assert!(disk_bytes(&provider.members[2].data_dir().join("segments")) < PIECE_ALONE);
    journal.assert_served(&provider).await;

    let member = &provider.members[0];
    let erased = [7, 2].map(|place| journal.rows.remove(place).0);
    assert!(erased.iter().all(is_in_bucket(&Contents::of(&prefix, &key).await)));
    member.purge(&journal.key, &stream, 0, &erased.each_ref().map(Note::target)).await.unwrap().ok().unwrap();
    assert!(member.run("compact", &[]).await.unwrap().contains("The bucket holds no erased message"));
    let contents = Contents::of(&prefix, &key).await;
    assert!(!erased.iter().any(is_in_bucket(&contents)));
    assert!(
        journal.rows.iter().map(|(note, _)| note).filter(|note| note.content.len() > 100).all(is_in_bucket(&contents))
    );
    assert!(provider.members.iter().all(|it| files_holding(&it.data_dir(), &erased[1].content[..32]).is_empty()));
    journal.assert_served(&provider).await;
    member.run("verify", &[]).await.unwrap();

    // With the bucket away, only cold rows are out of reach. A conversation's newest images are not cold.
    front.behave(Manners::AWAY);
    let opened = member.get(Protocol::Http1, &data_path(&chat, 0, "last?count=50&format=raw")).await;
    assert_eq!(opened.unwrap().messages().unwrap(), [piece]);
    assert_never_a_short_200(member, &stream).await;
    let note = journal.note(CHUNK_BYTES);
    journal.rows.push((note.clone(), journal.publisher.publish(&note, &journal.key).await));
    let newest =
        async || member.get(Protocol::Http1, &data_path(&stream, 0, "last?count=1&format=raw")).await?.messages();
    member
        .eventually("serves a new chunk", async || holds!(newest().await?[0] == journal.rows.last().unwrap().1))
        .await;
    member.get(Protocol::Http1, &data_path(&stream, 0, "last?count=99&format=metadata")).await.unwrap().ok().unwrap();
    wait_for_failure(member, &["bucket", "does not answer (SlowDown)"]).await;
    front.behave(Manners::default());
    wait_for_cold(member, &journal).await;

    // Expired objects go by themselves, and then nothing more is written.
    let (owner, before) = (testbed.sdk.user(pombal_tests::Server::Own).await, prefix.bytes("objects").await);
    let short = owner.1.create_public_stream("/short").await;
    owner.1.assign(&short, provider.address()).await;
    for number in 0..8 {
        let note = Note { timestamp: now() - 10 * DAY + number, ..Note::binary(&short, 0, note.content.clone()) };
        journal.publisher.publish(&note, &owner.0.signing_key()).await;
    }
    let grown = async || holds!(prefix.bytes("objects").await > before + 7 * CHUNK_BYTES as u64);
    eventually("the bucket has grown", grown).await;
    owner.1.set_metadata(&short, json!({ "partitions": 1, "storageDays": 1 })).await;
    eventually("the bucket has shrunk", async || holds!(prefix.bytes("objects").await <= before)).await;
    journal.assert_served(&provider).await;
}

fn is_in_bucket(contents: &Contents) -> impl Fn(&Note) -> bool {
    |note| contents.holds(&note.content[..32])
}

#[tokio::test(flavor = "multi_thread")]
async fn a_wrong_or_damaged_bucket_is_named_and_an_import_mends_its_rows() {
    let testbed = Testbed::start().await;
    testbed.sdk.keep_mining().await;
    let s3 = S3::start(testbed.folder()).await;
    let (prefix, front) = (s3.prefix("one"), Front::start(&s3, Manners::default(), 1).await);
    let mut provider = Provider::configure(&testbed, 1, Transport::Plain).await;
    provider.register(&provider.urls()).await;
    prefix.give_to(&mut provider, &front.address, "1s");
    provider.start().await;
    let mut journal = Journal::assign(&testbed, &provider, Publisher::start(&testbed).await).await;
    journal.add(&provider, 4, CHUNK_BYTES).await;
    let member = &provider.members[0];
    wait_for_cold(member, &journal).await;
    let export = testbed.folder().join("all.export").to_string_lossy().into_owned();
    member.run("export", &[&export]).await.unwrap();

    s3.create_versioned_bucket("versioned").await;
    s3.prefix("used").put("holiday.jpg", "a picture").await;
    let mut stranger = Provider::configure(&testbed, 1, Transport::Plain).await;
    for (variable, value, words) in [
        ("AWS_SECRET_ACCESS_KEY", "wrong", "refuses the credentials (SignatureDoesNotMatch)"),
        ("POMBAL_BUCKET__URL", "s3://absent/one", "does not exist"),
        ("POMBAL_BUCKET__URL", "s3://versioned/one", "keeps the old versions"),
        ("POMBAL_BUCKET__URL", "s3://pombal/used", "holds other files"),
        ("POMBAL_BUCKET__URL", "s3://pombal/one", "belongs to another provider"),
    ] {
        s3.prefix("two").give_to(&mut stranger, &s3.address, "1s");
        stranger.set(variable, value);
        wait_for_failure(&stranger.members[0], &["bucket", words]).await;
    }
    stranger.members[0].spawn();
    stranger.members[0].wait_for_log(&["waiting for the cluster", "belongs to another provider"]).await;

    eventually("nothing is written for five seconds", async || {
        front.take_calls();
        tokio::time::sleep(Duration::from_secs(5)).await;
        holds!(front.take_calls().is_empty())
    })
    .await;
    let (name, _) = prefix.list("objects").await.remove(0);
    let sound = prefix.get(&name).await.unwrap();
    let mut flipped = sound.to_vec();
    *flipped.last_mut().unwrap() ^= 1;
    for damaged in [flipped, sound[..sound.len() - 1].to_vec()] {
        prefix.put(&name, damaged).await;
        assert_never_a_short_200(member, &journal.stream).await;
        assert!(
            member
                .refusal("export", &[&format!("{export}.2")])
                .await
                .contains(&format!("{name} in {} is damaged", prefix.url))
        );
    }
    member.wait_for_log(&[&name, "is damaged"]).await;
    prefix.delete(&name).await;
    assert_never_a_short_200(member, &journal.stream).await;
    assert!(member.refusal("verify", &[]).await.contains("the bucket lacks 1 of"));
    wait_for_failure(member, &["bucket", "lacks 1 objects"]).await;
    member.run("import", &[&export]).await.unwrap();
    journal.assert_served(&provider).await;
    member.run("verify", &[]).await.unwrap();

    // Neither an empty prefix nor none at all may pass for a history without files.
    wait_for_cold(member, &journal).await;
    provider.members[0].stop().await;
    s3.prefix("typo").give_to(&mut provider, &s3.address, "1s");
    provider.start().await;
    wait_for_failure(&provider.members[0], &["bucket", "is not where this cluster keeps its cold messages"]).await;
    assert_never_a_short_200(&provider.members[0], &journal.stream).await;
    assert_eq!(s3.prefix("typo").list("").await, []);
    provider.members[0].stop().await;
    provider.members[0].unset("POMBAL_BUCKET__");
    provider.start().await;
    wait_for_failure(&provider.members[0], &["bucket", "this member has none"]).await;
    assert_never_a_short_200(&provider.members[0], &journal.stream).await;
}
