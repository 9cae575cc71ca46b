//! Judges messages on their structure and signature alone, with no network.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Read},
    path::Path,
};

use anyhow::{Context, anyhow, bail};
use pombal_proto::{
    Malformed, Message, frame,
    limits::MESSAGE_BYTES_MAX,
    signature::{self, Signed},
    wire::stream_message::Body,
};
use serde_json::{Value, json};

use crate::terminal::say_json;

pub fn run(file: Option<&Path>) -> anyhow::Result<()> {
    match file.filter(|file| *file != Path::new("-")) {
        Some(file) => inspect(BufReader::new(File::open(file).with_context(|| format!("cannot read {file:?}"))?)),
        None => inspect(io::stdin().lock()),
    }
}

/// A bad message costs only its own line. Input that ends inside a frame is an error, after the whole frames before it.
fn inspect(mut input: impl BufRead) -> anyhow::Result<()> {
    let mut offset = 0;
    while let Some(&first) = input.fill_buf().context("cannot read the input")?.first() {
        if offset == 0 && matches!(first, b'[' | b'{') {
            bail!("the input looks like JSON; fetch it with format=raw");
        }
        let cut_short =
            || anyhow!("the input ends inside the frame at byte {offset}; it is cut short, or not format=raw");
        let mut header = [0; frame::HEADER_BYTES];
        input.read_exact(&mut header).map_err(|_| cut_short())?;
        let length = frame::message_length(header);
        let mut body = input.by_ref().take(length as u64);
        let mut bytes = Vec::new();
        if length > MESSAGE_BYTES_MAX {
            io::copy(&mut body, &mut io::sink())?;
        } else {
            body.read_to_end(&mut bytes)?;
        }
        if body.limit() > 0 {
            return Err(cut_short());
        }
        let parsed =
            if length > MESSAGE_BYTES_MAX { Err(Malformed::TooLarge(length)) } else { Message::parse(bytes.into()) };
        let mut line = match parsed {
            Ok(message) => describe(&message),
            Err(cause) => json!({ "verdict": "malformed", "reason": cause.to_string() }),
        };
        line["offset"] = offset.into();
        say_json(&line)?;
        offset += frame::HEADER_BYTES + length;
    }
    Ok(())
}

pub fn describe(message: &Message) -> Value {
    let signed = signature::verify(message).ok();
    let verdict = match signed {
        None => "invalid_signature",
        Some(Signed { contract_check: Some(_), .. }) => "ask_contract",
        Some(_) => "valid",
    };
    let body = match message.body {
        Body::Content(_) => "content",
        Body::KeyRequest(_) => "keyRequest",
        Body::KeyResponse(_) => "keyResponse",
    };
    json!({
        "verdict": verdict,
        "signer": signed.as_ref().and_then(|signed| signed.signer).map(|signer| signer.to_string()),
        "hash": signed.and_then(|signed| signed.contract_check).map(|check| format!("0x{}", hex::encode(check.hash))),
        "streamId": message.part.stream.as_str(),
        "streamPartition": message.part.partition,
        "timestamp": message.timestamp,
        "sequenceNumber": message.sequence,
        "publisherId": format!("0x{}", hex::encode(&message.publisher)),
        "msgChainId": message.chain_id,
        "signatureType": message.scheme.map(i32::from),
        "body": body,
        "contentBytes": message.content().map(|content| content.data.len()),
    })
}
