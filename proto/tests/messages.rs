//! Messages against the golden vectors, and against random damage.

use std::collections::BTreeMap;

use bytes::Bytes;
use pombal_proto::{
    Draft, Malformed, Message, SigningKey,
    archive::ContentKind,
    limits::{CHAIN_ID_BYTES_MAX, MESSAGE_BYTES_MAX, TIMESTAMP_MAX},
    signature::{self, Payload, Signed},
    wire::{Content, ContentType},
};
use proptest::{
    collection::vec,
    prelude::*,
    sample::{Index, select},
    test_runner::{Config, RngSeed},
};
use serde_json::Value;

fn vectors() -> Vec<Value> {
    let file: Value = serde_json::from_str(include_str!("../../tests/vectors/messages.json")).unwrap();
    file["messages"].as_array().unwrap().clone()
}

fn bytes_of(case: &Value) -> Bytes {
    hex::decode(case["bytesHex"].as_str().unwrap()).unwrap().into()
}

fn signed(name: &str) -> Signed {
    let case = vectors().into_iter().find(|case| case["name"] == name).unwrap();
    signature::verify(&Message::parse(bytes_of(&case)).unwrap()).unwrap()
}

#[test]
fn payloads_are_the_sdks() {
    let mut compared = 0;
    for case in vectors() {
        if let Some(expected) = case["signaturePayloadHex"].as_str() {
            let message = Message::parse(bytes_of(&case)).unwrap();
            assert_eq!(hex::encode(Payload::of(&message).pieces().concat()), expected, "{}", case["name"]);
            compared += 1;
        }
    }
    assert_eq!(compared, 59);
}

#[test]
fn every_encoding_of_a_message_has_one_digest_and_no_two_messages_share_one() {
    let mut originals = std::collections::HashSet::new();
    for case in vectors().iter().filter(|case| case["verdict"] == "valid") {
        let name = case["name"].as_str().unwrap();
        match case["derivedFrom"].as_str() {
            Some(original) => assert_eq!(signed(name).digest, signed(original).digest, "{name}"),
            None => assert!(originals.insert(signed(name).digest), "{name}"),
        }
    }
}

#[test]
fn a_high_s_is_not_canonical() {
    assert!(signed("erc1271-json").contract_check.unwrap().canonical);
    assert!(!signed("erc1271-high-s").contract_check.unwrap().canonical);
}

#[test]
fn json_is_judged_by_grammar_alone() {
    let kind = |data: &[u8]| Content { data: Bytes::copy_from_slice(data), ..Default::default() }.kind();
    let deep = "[".repeat(100_000) + &"]".repeat(100_000);
    for data in [&br#""\ud800""#[..], "\u{feff}{}".as_bytes(), b"1e999", b" null\n", b"\"\xff\"", deep.as_bytes()] {
        assert_eq!(kind(data), ContentKind::Json, "{}", String::from_utf8_lossy(data));
    }
    for data in ["", "{", "1 2", "1,2", "{}],[{}", "01", "\"\n\"", "\"\\x\"", "NaN", "[1,]", "\u{feff}\u{feff}1"] {
        assert_eq!(kind(data.as_bytes()), ContentKind::BrokenJson, "{data}");
    }
}

#[test]
fn limits_are_exact() {
    let key = SigningKey::from_bytes([7; 32]).unwrap();
    let draft = Draft {
        part: "a/b#1".parse().unwrap(),
        timestamp: TIMESTAMP_MAX as u64,
        sequence: 0,
        chain_id: "c".repeat(CHAIN_ID_BYTES_MAX),
        content_type: ContentType::Binary,
        content: Bytes::new(),
    };
    let message = Message::parse(draft.clone().sign(&key)).unwrap();
    assert_eq!(signature::verify(&message).unwrap().signer, Some(key.address()));

    let refusal = |draft: Draft| Message::parse(draft.sign(&key)).unwrap_err();
    assert!(matches!(refusal(Draft { timestamp: draft.timestamp + 1, ..draft.clone() }), Malformed::Number(_)));
    assert!(matches!(
        refusal(Draft { chain_id: draft.chain_id.clone() + "c", ..draft.clone() }),
        Malformed::ChainId(_)
    ));
    assert!(matches!(refusal(Draft { content: vec![0; MESSAGE_BYTES_MAX].into(), ..draft }), Malformed::TooLarge(_)));
}

#[derive(Clone, Copy, Debug)]
enum Damage {
    Overwrite,
    Insert,
    Truncate,
}

#[test]
fn damage_never_panics_and_never_forges() {
    let kind = select(&[Damage::Overwrite, Damage::Insert, Damage::Truncate]);
    let edits = vec((kind, any::<Index>(), any::<u8>()), 1..4);
    let names = ["evm-json-prev", "evm-aes-new-key", "legacy-aes-new-key", "evm-key-request", "evm-key-response"];
    let originals = BTreeMap::from(names.map(|name| {
        let case = vectors().into_iter().find(|case| case["name"] == name).unwrap();
        (name, (bytes_of(&case), signed(name).digest))
    }));
    let config = Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::with_cases(5000) };
    proptest!(config, |(name in select(names.to_vec()), edits in edits)| {
        let (original, digest) = &originals[name];
        let mut bytes = original.to_vec();
        for (kind, at, byte) in edits {
            let at = at.index(bytes.len());
            match kind {
                Damage::Overwrite => bytes[at] = byte,
                Damage::Insert => bytes.insert(at, byte),
                Damage::Truncate => bytes.truncate(at + 1),
            }
        }
        if let Ok(message) = Message::parse(bytes.into())
            && let Ok(signed @ Signed { contract_check: None, .. }) = signature::verify(&message)
        {
            prop_assert_eq!(&signed.digest, digest);
        }
    });
}
