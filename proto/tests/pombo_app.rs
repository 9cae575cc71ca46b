//! Signed requests and envelopes against the test data of Pombo's web app.
//!
//! That data is not ours to ship. `make test-pombo-vectors DIR=<the app's docs folder>` runs this.

use pombal_proto::{
    Message,
    request::{Envelope, HEADERS, Subject},
    signature,
    wire::{self, stream_message::Body},
};
use prost::Message as _;
use serde_json::Value;

fn vectors(name: &str) -> Vec<Value> {
    let dir = std::env::var("POMBO_VECTORS").expect("POMBO_VECTORS must name the folder");
    let file: Value = serde_json::from_slice(&std::fs::read(format!("{dir}/{name}-vectors.json")).unwrap()).unwrap();
    let vectors = file["vectors"].as_array().unwrap().clone();
    assert!(!vectors.is_empty());
    vectors
}

fn text(value: &Value) -> String {
    value.as_str().unwrap().to_owned()
}

fn number(value: &Value) -> i64 {
    value.as_i64().unwrap()
}

fn assert_verifies(envelope: &Envelope, subject: &Subject<'_>) {
    let verified =
        envelope.verify(subject, envelope.issued_at as u64).unwrap_or_else(|why| panic!("{subject:?}: {why}"));
    assert_eq!(verified.user.to_string(), envelope.user.to_lowercase());
}

#[test]
fn signed_reads() {
    for case in vectors("STORAGE-signed-read") {
        let [user, issued_at, nonce, signature] = HEADERS.map(|name| text(&case["headers"][name]));
        let url = text(&case["url"]);
        let stream = text(&case["streamId"]);
        let kind = text(&case["resendType"]);
        let query = form_urlencoded::parse(url.split_once('?').unwrap_or_default().1.as_bytes()).into_owned().collect();
        let subject = Subject::read(&stream, number(&case["partition"]), &kind, query);
        assert_verifies(&Envelope { user, issued_at: issued_at.parse().unwrap(), nonce, signature }, &subject);
    }
}

#[test]
fn purges_and_stored_checks() {
    for purpose in ["purge", "stored"] {
        for case in vectors(&format!("STORAGE-{purpose}")) {
            let body = &case["body"];
            let stream = text(&case["streamId"]);
            let targets = body["targets"].as_array().unwrap().iter();
            let targets: Vec<_> = targets.map(|it| (number(&it["timestamp"]), number(&it["sequenceNumber"]))).collect();
            let [user, nonce, signature] = ["user", "nonce", "signature"].map(|key| text(&body[key]));
            let envelope = Envelope { user, issued_at: body["issuedAt"].as_f64().unwrap(), nonce, signature };
            assert_verifies(&envelope, &Subject::targets(purpose, &stream, number(&case["partition"]), &targets));
        }
    }
}

#[test]
fn message_envelopes() {
    let bytes = |value: &Value| hex::decode(text(value).trim_start_matches("0x")).unwrap().into();
    for case in vectors("GATED-CHANNELS-envelope") {
        let place = |it: &Value| wire::MessageRef {
            timestamp: number(&it["timestamp"]),
            sequence: number(&it["sequenceNumber"]) as i32,
        };
        let id = wire::MessageId {
            stream_id: text(&case["streamId"]),
            partition: number(&case["streamPartition"]) as i32,
            timestamp: place(&case).timestamp,
            sequence: place(&case).sequence,
            publisher: bytes(&case["publisherId"]),
            chain_id: text(&case["msgChainId"]),
        };
        let message = wire::StreamMessage {
            id: Some(id),
            previous: case["prevMsgRef"].is_object().then(|| place(&case["prevMsgRef"])),
            signature: bytes(&case["signatureHex"]),
            scheme: number(&case["signatureType"]) as i32,
            body: Some(Body::Content(wire::Content { data: bytes(&case["contentHex"]), ..Default::default() })),
        };
        let signed = signature::verify(&Message::parse(message.encode_to_vec().into()).unwrap()).unwrap();
        assert_eq!(signed.signer.unwrap().to_string(), case["expectedSigner"], "{}", case["name"]);
    }
}
