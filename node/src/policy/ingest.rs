//! Which messages are stored.
//!
//! The order is structure, assignment, signature, content, time, chain. All but the last are local, so they hold
//! through an outage too.

use std::time::Duration;

use bytes::Bytes;
use pombal_proto::{
    Message,
    archive::{ContentKind, NewRow, RowIndex, StreamFacts},
    signature::{self, Signed},
    wire::{ContentType, Encryption},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    Malformed,
    /// A key request or response: relayed, never stored.
    NotContent,
    NotAssigned,
    InvalidPartition,
    InvalidSignature,
    InvalidContent,
    DatedAhead,
    MissingPermission,
}

impl Refusal {
    pub fn label(self) -> &'static str {
        match self {
            Refusal::Malformed => "malformed",
            Refusal::NotContent => "not_content",
            Refusal::NotAssigned => "not_assigned",
            Refusal::InvalidPartition => "invalid_partition",
            Refusal::InvalidSignature => "invalid_signature",
            Refusal::InvalidContent => "invalid_content",
            Refusal::DatedAhead => "dated_ahead",
            Refusal::MissingPermission => "missing_permission",
        }
    }
}

/// A message that has passed every local check.
pub struct Candidate {
    pub message: Message,
    pub signed: Signed,
    pub kind: ContentKind,
    pub arrived_at: u64,
}

/// Verifies a signature, so it belongs off the async threads.
pub fn check_locally(
    message: Message,
    facts: Option<&StreamFacts>,
    arrived_at: u64,
    max_ahead: Duration,
) -> Result<Candidate, Refusal> {
    let content = message.content().ok_or(Refusal::NotContent)?;
    let facts = facts.filter(|facts| facts.assigned).ok_or(Refusal::NotAssigned)?;
    if message.part.partition >= facts.partitions {
        return Err(Refusal::InvalidPartition);
    }
    let signed = signature::verify(&message).map_err(|_| Refusal::InvalidSignature)?;
    let kind = content.kind();
    // No client can read such a copy, and it would take the place of the real one: these fields are not signed.
    let is_known =
        ContentType::try_from(content.content_type).is_ok() && Encryption::try_from(content.encryption).is_ok();
    if kind == ContentKind::BrokenJson || !is_known {
        return Err(Refusal::InvalidContent);
    }
    if Duration::from_millis(message.timestamp.saturating_sub(arrived_at)) > max_ahead {
        return Err(Refusal::DatedAhead);
    }
    Ok(Candidate { message, signed, kind, arrived_at })
}

impl Candidate {
    pub fn into_row(self, unverified: bool) -> NewRow {
        let Candidate { message, signed, kind, arrived_at } = self;
        let index = RowIndex {
            stored_at: Some(arrived_at.cast_signed()),
            signer: signed.signer.map(|signer| Bytes::copy_from_slice(&signer.0)).unwrap_or_default(),
            message_bytes: message.bytes.len() as u32,
            content_bytes: message.content().map_or(0, |content| content.data.len() as u32),
            content_kind: kind as i32,
            publisher: message.publisher,
            chain_id: message.chain_id,
            unverified,
        };
        NewRow {
            stream_id: message.part.stream.to_string(),
            partition: message.part.partition,
            timestamp: message.timestamp,
            sequence: message.sequence,
            digest: Bytes::copy_from_slice(&signed.digest),
            index: Some(index),
            message: message.bytes,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ChainAnswer {
    Yes,
    No,
    Unreachable,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Store,
    /// An outage must not erase history, so ingest gives the benefit of the doubt.
    StoreUnverified,
    Refuse(Refusal),
}

/// `contract` is the answer of an ERC-1271 publisher about the signature, and `Yes` for any other message.
pub fn judge(publish: ChainAnswer, contract: ChainAnswer) -> Verdict {
    match (publish, contract) {
        (ChainAnswer::No, _) => Verdict::Refuse(Refusal::MissingPermission),
        (_, ChainAnswer::No) => Verdict::Refuse(Refusal::InvalidSignature),
        (ChainAnswer::Yes, ChainAnswer::Yes) => Verdict::Store,
        (ChainAnswer::Unreachable, _) | (_, ChainAnswer::Unreachable) => Verdict::StoreUnverified,
    }
}

#[cfg(test)]
mod tests {
    use pombal_proto::{Draft, SigningKey, wire::stream_message::Body};

    use super::*;

    #[test]
    fn local_checks() {
        let check = |alter_draft: fn(&mut Draft), alter_message: fn(&mut Message), assigned| {
            let mut draft = Draft {
                part: "a/b#1".parse().unwrap(),
                timestamp: 1060,
                sequence: 0,
                chain_id: "c".into(),
                content_type: ContentType::Json,
                content: "{}".into(),
            };
            alter_draft(&mut draft);
            let mut message = Message::parse(draft.sign(&SigningKey::from_bytes([7; 32]).unwrap())).unwrap();
            alter_message(&mut message);
            let facts = StreamFacts { assigned, partitions: 2, ..Default::default() };
            check_locally(message, Some(&facts), 1000, Duration::from_millis(60)).err()
        };
        assert_eq!(check(|_| {}, |_| {}, true), None);
        assert_eq!(check(|it| it.timestamp = 0, |_| {}, true), None);
        assert_eq!(check(|it| (it.content_type, it.content) = (ContentType::Binary, "{".into()), |_| {}, true), None);
        assert_eq!(check(|_| {}, |_| {}, false), Some(Refusal::NotAssigned));
        assert_eq!(check(|it| it.part.partition = 2, |_| {}, true), Some(Refusal::InvalidPartition));
        assert_eq!(check(|_| {}, |it| it.sequence = 1, true), Some(Refusal::InvalidSignature));
        assert_eq!(check(|it| it.content = "{".into(), |_| {}, true), Some(Refusal::InvalidContent));
        assert_eq!(check(|it| it.timestamp += 1, |_| {}, true), Some(Refusal::DatedAhead));
        assert_eq!(check(|_| {}, |it| it.body = Body::KeyRequest(Default::default()), true), Some(Refusal::NotContent));
        let unknown_type = |message: &mut Message| {
            if let Body::Content(content) = &mut message.body {
                content.content_type = 7;
            }
        };
        assert_eq!(check(|_| {}, unknown_type, true), Some(Refusal::InvalidContent));
    }

    #[test]
    fn a_no_refuses_and_silence_does_not() {
        use ChainAnswer::*;
        assert_eq!(judge(Yes, Yes), Verdict::Store);
        assert_eq!(judge(Yes, Unreachable), Verdict::StoreUnverified);
        assert_eq!(judge(Unreachable, Yes), Verdict::StoreUnverified);
        assert_eq!(judge(Unreachable, No), Verdict::Refuse(Refusal::InvalidSignature));
        assert_eq!(judge(No, Unreachable), Verdict::Refuse(Refusal::MissingPermission));
    }
}
