//! Which messages are stored.
//!
//! The order is structure, assignment, signature, content, time, chain. All but the last are local, so they hold
//! through an outage too.

use std::time::Duration;

use bytes::Bytes;
use pombal_chain::Gate;
use pombal_proto::{
    Address, Message,
    archive::{ContentKind, NewRow, RowIndex, RowOutcome, StreamFacts},
    limits::{KEY_ID_BYTES_MAX, TIMESTAMP_MIN},
    signature::{self, Signed},
    wire::{ContentType, Encryption},
};

use super::{
    ChainAnswer,
    model::{Role, gate_of},
    retention::Retention,
};

/// The times between which a message may be dated.
#[derive(Clone, Copy, Debug)]
pub struct Window {
    pub max_ahead: Duration,
    pub retention: Retention,
}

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
    Expired,
    MissingPermission,
    ReadOnly,
    Blocked,
    NotListed,
    OverQuota,
    DiskReserve,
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
            Refusal::Expired => "expired",
            Refusal::ReadOnly => "read_only",
            Refusal::Blocked => "blocked",
            Refusal::NotListed => "not_listed",
            Refusal::OverQuota => "over_quota",
            Refusal::DiskReserve => "disk_reserve",
        }
    }
}

/// What a row that has gone through the log is counted as.
pub fn label_of(outcome: RowOutcome) -> &'static str {
    match outcome {
        RowOutcome::Stored | RowOutcome::Replaced => "stored",
        RowOutcome::Duplicate => "duplicate",
        RowOutcome::Erased => "erased",
        RowOutcome::Expired => Refusal::Expired.label(),
        RowOutcome::Blocked => Refusal::Blocked.label(),
        RowOutcome::Invalid => Refusal::Malformed.label(),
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
    window: &Window,
) -> Result<Candidate, Refusal> {
    let content = message.content().ok_or(Refusal::NotContent)?;
    let facts = facts.filter(|facts| facts.assigned).ok_or(Refusal::NotAssigned)?;
    if message.part.partition >= facts.partitions {
        return Err(Refusal::InvalidPartition);
    }
    let signed = signature::verify(&message).map_err(|_| Refusal::InvalidSignature)?;
    let kind = content.kind();
    // These fields are not signed, and no client could read such a copy.
    let is_known = ContentType::try_from(content.content_type).is_ok()
        && Encryption::try_from(content.encryption).is_ok()
        && content.key_id.as_ref().is_none_or(|id| id.len() <= KEY_ID_BYTES_MAX);
    // Only encrypted messages carry a next key. In a plain one it is a place to hide the real content, so that a few
    // digits of the header pass for JSON.
    let is_decoy = kind == ContentKind::Json && content.next_key.is_some();
    if kind == ContentKind::BrokenJson || !is_known || is_decoy {
        return Err(Refusal::InvalidContent);
    }
    if Duration::from_millis(message.timestamp.saturating_sub(arrived_at)) > window.max_ahead {
        return Err(Refusal::DatedAhead);
    }
    if message.timestamp
        < window.retention.cutoff(message.part.stream.as_str(), facts.storage_days, arrived_at).max(TIMESTAMP_MIN)
    {
        return Err(Refusal::Expired);
    }
    let bytes = message.unpadded();
    Ok(Candidate { message: Message { bytes, ..message }, signed, kind, arrived_at })
}

impl Candidate {
    /// The reverse of [`Candidate::to_row`]. It verifies a signature, and gives `None` only for a damaged row.
    pub fn from_row(row: NewRow) -> Option<Candidate> {
        let message = Message::parse(row.message).ok()?;
        let index = row.index?;
        let signed = signature::verify(&message).ok()?;
        let arrived_at = index.stored_at?.cast_unsigned();
        Some(Candidate { message, signed, kind: index.content_kind(), arrived_at })
    }

    pub fn to_row(&self, unverified: bool) -> NewRow {
        let &Candidate { ref message, ref signed, kind, arrived_at } = self;
        let index = RowIndex {
            stored_at: Some(arrived_at.cast_signed()),
            signer: signed.signer.map(|signer| Bytes::copy_from_slice(&signer.0)).unwrap_or_default(),
            message_bytes: message.bytes.len() as u32,
            content_bytes: message.content().map_or(0, |content| content.data.len() as u32),
            content_kind: kind as i32,
            is_bare_json: kind == ContentKind::Json
                && message.content().is_some_and(|content| !content.text().trim_start().starts_with(['{', '[', '"'])),
            is_derivable: signed.contract_check.is_some_and(|check| !check.canonical || check.contract == check.signer),
            publisher: message.publisher.clone(),
            chain_id: message.chain_id.clone(),
            unverified,
            keys_hash: message.keys_hash(),
            reading: 0,
            is_later_reading: false,
        };
        NewRow {
            stream_id: message.part.stream.to_string(),
            partition: message.part.partition,
            timestamp: message.timestamp,
            sequence: message.sequence,
            digest: Bytes::copy_from_slice(&signed.digest),
            index: Some(index),
            message: message.bytes.clone(),
            ..NewRow::default()
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Store,
    /// An outage must not erase history, so ingest gives the benefit of the doubt.
    StoreUnverified,
    Refuse(Refusal),
}

/// What the chain says about a message. A question that does not apply to it counts as `Yes`.
#[derive(Clone, Copy, Debug)]
pub struct Answers {
    pub may_publish: ChainAnswer,
    /// An ERC-1271 publisher, about the signature.
    pub contract_accepts: ChainAnswer,
    /// The read-only rule.
    pub may_speak: ChainAnswer,
}

pub fn judge(Answers { may_publish, contract_accepts, may_speak }: Answers) -> Verdict {
    match [may_publish, contract_accepts, may_speak] {
        [ChainAnswer::No, _, _] => Verdict::Refuse(Refusal::MissingPermission),
        [_, ChainAnswer::No, _] => Verdict::Refuse(Refusal::InvalidSignature),
        [_, _, ChainAnswer::No] => Verdict::Refuse(Refusal::ReadOnly),
        [ChainAnswer::Yes, ChainAnswer::Yes, ChainAnswer::Yes] => Verdict::Store,
        _ => Verdict::StoreUnverified,
    }
}

/// The gate that may reserve this stream for its staff. Only a conversation can be: members still react and ask for keys.
pub fn reserving_gate(stream: &str, facts: &StreamFacts) -> Option<Address> {
    gate_of(facts).filter(|_| Role::of(stream) == Some(Role::Conversation))
}

/// Under a Sealed gate the signer tells nothing, and holding the shared key is what restricts publishing.
pub fn reserves_for_staff(gate: &Gate) -> bool {
    gate.read_only && !gate.sealed
}

#[cfg(test)]
mod tests {
    use pombal_proto::{
        Draft, SigningKey,
        wire::{EncryptedKey, stream_message::Body},
    };

    use super::*;

    const DAY: u64 = 86_400_000;
    const NOW: u64 = 1_789_000_000_000;

    #[test]
    fn local_checks() {
        let check = |alter_draft: fn(&mut Draft), alter_message: fn(&mut Message), assigned| {
            let mut draft = Draft {
                part: "a/b#1".parse().unwrap(),
                timestamp: NOW + 60,
                sequence: 0,
                chain_id: "c".into(),
                content_type: ContentType::Json,
                content: "{}".into(),
            };
            alter_draft(&mut draft);
            let mut message = Message::parse(draft.sign(&SigningKey::from_bytes([7; 32]).unwrap())).unwrap();
            alter_message(&mut message);
            let facts = StreamFacts { assigned, partitions: 2, storage_days: Some(1.0), ..Default::default() };
            let retention = Retention { default_days: 180, max_days: 365, deleted_grace: Duration::ZERO };
            check_locally(message, Some(&facts), NOW, &Window { max_ahead: Duration::from_millis(60), retention }).err()
        };
        assert_eq!(check(|_| {}, |_| {}, true), None);
        assert_eq!(check(|it| it.timestamp = NOW - DAY, |_| {}, true), None);
        assert_eq!(check(|it| it.timestamp = NOW - DAY - 1, |_| {}, true), Some(Refusal::Expired));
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
        let decoy = |message: &mut Message| {
            if let Body::Content(content) = &mut message.body {
                content.next_key = Some(EncryptedKey { id: String::new(), data: content.data.clone() });
                content.data = message.chain_id.split_off(1).into();
            }
        };
        assert_eq!(check(|it| it.chain_id.push('7'), decoy, true), Some(Refusal::InvalidContent));
    }

    #[test]
    fn a_no_refuses_and_silence_does_not() {
        use ChainAnswer::*;
        for ([may_publish, contract_accepts, may_speak], verdict) in [
            ([Yes, Yes, Yes], Verdict::Store),
            ([Unreachable, Yes, Yes], Verdict::StoreUnverified),
            ([Yes, Unreachable, Yes], Verdict::StoreUnverified),
            ([Yes, Yes, Unreachable], Verdict::StoreUnverified),
            ([No, Unreachable, Yes], Verdict::Refuse(Refusal::MissingPermission)),
            ([Unreachable, No, Yes], Verdict::Refuse(Refusal::InvalidSignature)),
            ([Unreachable, Unreachable, No], Verdict::Refuse(Refusal::ReadOnly)),
        ] {
            assert_eq!(judge(Answers { may_publish, contract_accepts, may_speak }), verdict);
        }
    }

    #[test]
    fn only_a_visible_read_only_gate_reserves_and_only_the_conversation() {
        let (owner, facts) = (Address([1; 20]), StreamFacts { gate: vec![2; 20].into(), ..Default::default() });
        assert_eq!(
            ["a/b-1", "a/b-4", "a/b-5"].map(|id| reserving_gate(id, &facts)),
            [Some(Address([2; 20])), None, None]
        );
        assert_eq!(reserving_gate("a/b-1", &StreamFacts::default()), None);
        let gates =
            [(true, false), (true, true), (false, false)].map(|(read_only, sealed)| Gate { owner, read_only, sealed });
        assert_eq!(gates.each_ref().map(reserves_for_staff), [true, false, false]);
    }
}
