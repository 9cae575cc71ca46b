//! What the tests of several promises share.

use bytes::Bytes;
use http::StatusCode;
use pombal_proto::SigningKey;
use pombal_tests::{Client, Journal, Member, Published, eventually, holds};
use serde::Deserialize;
use serde_json::{Value, json};

pub const EVERY_ROW: &str = "from?fromTimestamp=0&format=metadata";
pub const CHUNK_BYTES: usize = 240 << 10;

pub fn bytes_of<'a>(messages: impl IntoIterator<Item = &'a Published>) -> Vec<Bytes> {
    messages.into_iter().map(Published::bytes).collect()
}

/// Publishes in partition 0, in one chain.
pub async fn publish_many(publisher: &Client, stream: &str, count: usize) -> Vec<Published> {
    let mut messages = Vec::new();
    for number in 0..count {
        messages.push(publisher.publish(stream, 0, json!({ "number": number })).await);
    }
    messages
}

/// Of every row in partition 0.
pub async fn timestamps(member: &Member, key: &SigningKey, stream: &str) -> anyhow::Result<Vec<u64>> {
    #[derive(Deserialize)]
    struct Row {
        timestamp: u64,
    }

    let rows: Vec<Row> = member.signed_get(key, stream, 0, EVERY_ROW).await?.json()?;
    Ok(rows.iter().map(|row| row.timestamp).collect())
}

/// Panics unless the answer is 200 or 403.
pub async fn may_read(member: &Member, key: &SigningKey, stream: &str) -> bool {
    let reply = member.signed_get(key, stream, 0, "last?count=1").await.unwrap();
    assert!(matches!(reply.status, StatusCode::OK | StatusCode::FORBIDDEN), "a read of {stream} got {reply:?}");
    reply.status == StatusCode::OK
}

/// `pombal doctor`'s checks that do not pass, each as its name and its text.
pub async fn complaints(member: &Member) -> Vec<(String, String)> {
    let output = member.output("doctor", &["--json"]).await.unwrap();
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    let checks = report["checks"].as_array().unwrap();
    assert_eq!(output.status.success(), checks.iter().all(|it| it["level"] != "fail"));
    let text = |it: &Value| {
        (it["check"].as_str().unwrap().to_owned(), format!("{} {}", it["detail"], it["cure"].as_str().unwrap()))
    };
    checks.iter().filter(|it| it["level"] != "ok").map(text).collect()
}

/// Waits until `pombal doctor` fails, with all of these words in one check.
pub async fn wait_for_failure(member: &Member, words: &[&str]) {
    let has_failed = async || {
        let output = member.output("doctor", &[]).await?;
        let printed = String::from_utf8(output.stdout)?;
        let is_it = |line: &str| line.starts_with("FAIL") && words.iter().all(|word| line.contains(word));
        holds!(output.status.code() == Some(1) && printed.lines().any(is_it), "{printed}")
    };
    eventually(&format!("{} fails doctor with {words:?}", member.url), has_failed).await;
}

/// Until `pombal streams` says that only the bucket holds the journal's large messages.
pub async fn wait_for_cold(member: &Member, journal: &Journal) {
    let large: usize = journal.rows.iter().map(|(_, message)| message.len()).filter(|&bytes| bytes >= 32 << 10).sum();
    let is_cold = async || {
        let report = member.report("streams", &[]).await;
        let stream = report["streams"].as_array().unwrap().iter().find(|it| it["id"] == journal.stream);
        holds!(stream.is_some_and(|it| it["cold_bytes"] == large), "{report}")
    };
    member.eventually("has only cold payloads", is_cold).await;
}
