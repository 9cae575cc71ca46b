use std::process::Output;

use pombal_proto::{frame, limits::MESSAGE_BYTES_MAX, wire};
use prost::Message;
use serde_json::Value;

use crate::pombal;

fn vectors() -> Vec<Value> {
    let file: Value = serde_json::from_str(include_str!("../../../tests/vectors/messages.json")).unwrap();
    file["messages"].as_array().unwrap().clone()
}

fn frames(cases: &[Value]) -> Vec<u8> {
    let mut raw = Vec::new();
    cases.iter().for_each(|case| frame::write(&mut raw, &hex::decode(case["bytesHex"].as_str().unwrap()).unwrap()));
    raw
}

fn inspect(raw: &[u8]) -> (Vec<Value>, Output) {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, raw).unwrap();
    let output = pombal().arg("inspect").arg(file.path()).output().unwrap();
    (str::from_utf8(&output.stdout).unwrap().lines().map(|line| serde_json::from_str(line).unwrap()).collect(), output)
}

#[test]
fn every_golden_message_gets_its_verdict() {
    let cases = vectors();
    let (lines, output) = inspect(&frames(&cases));
    assert!(output.status.success());
    assert_eq!((lines.len(), cases.len()), (65, 65));
    for (line, case) in lines.iter().zip(&cases) {
        let (name, contract) = (&case["name"], &case["erc1271"]);
        if contract["recoveredSigner"].is_string() {
            assert_eq!(line["verdict"], "ask_contract", "{name}");
            assert_eq!(line["signer"], contract["recoveredSigner"], "{name}");
            assert_eq!(line["hash"], format!("0x{}", contract["hashHex"].as_str().unwrap()), "{name}");
        } else {
            assert_eq!(line["verdict"], case["verdict"], "{name}");
        }
        if case["verdict"] != "malformed" {
            for key in ["streamId", "streamPartition", "timestamp", "sequenceNumber", "publisherId", "msgChainId"] {
                assert_eq!(line[key], case["fields"][key], "{name} {key}");
            }
        }
    }
}

#[test]
fn a_bad_frame_costs_only_itself_and_a_cut_is_an_error() {
    let good = frames(&vectors()[..1]);
    let mut raw = Vec::new();
    frame::write(&mut raw, &vec![0; MESSAGE_BYTES_MAX + 1]);
    frame::write(&mut raw, &[]);
    raw.extend(&good);
    for cut in [2, good.len() - 1] {
        let (lines, output) = inspect(&[&raw, &good[..cut]].concat());
        assert_eq!(lines.iter().map(|line| &line["verdict"]).collect::<Vec<_>>(), ["malformed", "malformed", "valid"]);
        assert_eq!(output.status.code(), Some(1));
        assert!(String::from_utf8(output.stderr).unwrap().contains(&format!("inside the frame at byte {}", raw.len())));
    }

    let (lines, output) = inspect(b"");
    assert!(lines.is_empty() && output.status.success());
    for json in ["[]", r#"[{"streamId":"a/b"}]"#, r#"{"error":"Not found"}"#] {
        assert!(String::from_utf8(inspect(json.as_bytes()).1.stderr).unwrap().contains("looks like JSON"), "{json}");
    }
}

#[test]
fn characters_that_would_steer_a_terminal_are_printed_as_escapes() {
    let chain_id = "a\u{9b}2J\u{202e}b";
    let mut message = wire::StreamMessage::decode(&frames(&vectors()[..1])[frame::HEADER_BYTES..]).unwrap();
    message.id.as_mut().unwrap().chain_id = chain_id.into();
    let mut raw = Vec::new();
    frame::write(&mut raw, &message.encode_to_vec());

    let (lines, output) = inspect(&raw);
    assert_eq!(lines[0]["msgChainId"], chain_id);
    assert!(output.stdout.is_ascii());
}
