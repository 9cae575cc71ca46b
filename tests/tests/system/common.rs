//! What the tests of several promises share.

use bytes::Bytes;
use http::StatusCode;
use pombal_proto::{Address, SigningKey, wire::StreamMessage};
use pombal_tests::{Client, Member, Published};
use prost::Message;
use serde::Deserialize;
use serde_json::{Value, json};

pub const EVERY_ROW: &str = "from?fromTimestamp=0&format=metadata";

/// The order of secp256k1, as its high and low halves.
const ORDER: (u128, u128) = (0xffffffff_ffffffff_ffffffff_fffffffe, 0xbaaedce6_af48a03b_bfd25e8c_d0364141);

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

/// Panics unless the change shows in the bytes.
pub fn reencode(message: &Bytes, change: impl FnOnce(&mut StreamMessage)) -> Bytes {
    let mut decoded = StreamMessage::decode(message.clone()).unwrap();
    change(&mut decoded);
    let encoded = Bytes::from(decoded.encode_to_vec());
    assert_ne!(encoded, message);
    encoded
}

/// The same message with the other signature that recovers to its signer: `n − s`, and the other `v`.
pub fn high_s_twin(message: &Bytes) -> Bytes {
    reencode(message, |message| {
        let signature = &message.signature;
        let half = |start: usize| u128::from_be_bytes(signature[start..start + 16].try_into().unwrap());
        let (low, borrow) = ORDER.1.overflowing_sub(half(48));
        let high = ORDER.0 - half(32) - u128::from(borrow);
        let v = if signature[64] == 27 { 28 } else { 27 };
        let twin = [&signature[..32], &high.to_be_bytes(), &low.to_be_bytes(), &[v]].concat();
        assert_eq!(Address::recover(&[1; 32], &twin), Address::recover(&[1; 32], signature));
        message.signature = twin.into();
    })
}
