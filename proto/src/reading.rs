//! The several ways to read one signature.
//!
//! Streamr signs neither the content type, the encryption fields nor the boundaries between fields. So a relay can turn a
//! message into others that are just as well signed, and nobody can prove which one was sent. Each is a *reading*. Copies
//! that differ only in their encoding, or in the form of their signature, are the same reading.
//!
//! Replicas use all this while they apply the log, so it is part of format 2.

use bytes::Bytes;
use prost::Message as _;

use crate::{
    Message,
    account::keccak256,
    archive::ContentKind,
    limits::TIMESTAMP_MIN,
    signature::has_low_s,
    wire::{self, Content, ContentType, Encryption, SignatureScheme},
};

/// The length of the random chain ids that the SDK and Pombo's apps choose.
const USUAL_CHAIN_ID_BYTES: usize = 20;
/// Room for a small field that a later release of the SDK may add.
const UNKNOWN_BYTES_MAX: usize = 64;

/// Any content can be marked as binary, and as encrypted under any number of key ids. So the rarer marks come first, and a
/// relay cannot fill the set with readings that are as likely as a plain original.
enum ContentClass {
    Json,
    Binary,
    /// Whatever its type, which nobody without the key can check.
    Encrypted,
}

impl Message {
    /// With the fields that we know, in the order and the form in which real clients write them.
    pub(crate) fn to_wire(&self) -> wire::StreamMessage {
        wire::StreamMessage {
            id: Some(wire::MessageId {
                stream_id: self.part.stream.to_string(),
                partition: self.part.partition.cast_signed(),
                timestamp: self.timestamp.cast_signed(),
                sequence: self.sequence.cast_signed(),
                publisher: self.publisher.clone(),
                chain_id: self.chain_id.clone(),
            }),
            previous: self.previous,
            signature: self.signature.clone(),
            scheme: self.scheme.unwrap_or_default().into(),
            body: Some(self.body.clone()),
        }
    }

    /// The received bytes or, if they are padded, the message without the padding.
    pub fn unpadded(&self) -> Bytes {
        let bare = self.to_wire();
        match self.bytes.len() > bare.encoded_len() + UNKNOWN_BYTES_MAX {
            true => bare.encode_to_vec().into(),
            false => self.bytes.clone(),
        }
    }

    /// Whether a real client would have encoded and signed it in just this way.
    pub fn is_canonical(&self) -> bool {
        let is_recoverable = !matches!(self.scheme, Some(SignatureScheme::MlDsa87 | SignatureScheme::P256));
        (!is_recoverable || has_low_s(&self.signature)) && self.bytes == self.to_wire().encode_to_vec()
    }

    /// Zero if it names no key.
    pub fn keys_hash(&self) -> u64 {
        let Some(Content { key_id: key_id @ Some(_), next_key, .. }) = self.content() else { return 0 };
        let keys = Content { key_id: key_id.clone(), next_key: next_key.clone(), ..Content::default() };
        keccak256(&keys.encode_to_vec()).first_chunk().copied().map_or(0, u64::from_be_bytes)
    }

    /// Two messages that have one [digest](crate::signature::Signed::digest) are the same reading if this is equal.
    pub fn reading_hash(&self) -> [u8; 16] {
        let mut unsigned = wire::StreamMessage { signature: Bytes::new(), ..self.to_wire() };
        // The digest covers the content, so its length says all that may differ.
        if let Some(wire::stream_message::Body::Content(content)) = &mut unsigned.body {
            content.data = Bytes::copy_from_slice(&(content.data.len() as u64).to_be_bytes());
        }
        let hash = blake3::hash(&unsigned.encode_to_vec());
        std::array::from_fn(|i| hash.as_bytes()[i])
    }

    /// How unlike the messages of real clients this reading is. The likeliest has the lowest number.
    ///
    /// `kind` is that of its content, and `signer` the account that signed, if one did.
    pub fn oddness(&self, kind: ContentKind, signer: &[u8]) -> u32 {
        let no_content = Content::default();
        let content = self.content().unwrap_or(&no_content);
        let is_encrypted = content.encryption != Encryption::None as i32;
        let is_json = content.content_type == ContentType::Json as i32;
        // Things that no real client does.
        let oddities = [
            self.chain_id.len() != USUAL_CHAIN_ID_BYTES,
            self.chain_id.contains(char::is_control),
            self.previous.is_some_and(|previous| previous.timestamp < TIMESTAMP_MIN.cast_signed()),
            self.scheme == Some(SignatureScheme::Legacy),
            self.scheme == Some(SignatureScheme::Erc1271) && self.publisher == signer,
            kind == ContentKind::BrokenJson,
            !is_encrypted && (content.key_id.is_some() || content.next_key.is_some()),
        ];
        let class = match (is_encrypted, is_json) {
            (false, true) => ContentClass::Json,
            (false, false) => ContentClass::Binary,
            (true, _) => ContentClass::Encrypted,
        };
        // Digits can be moved out of a previous reference, but hardly ever into one.
        let lacks_previous = self.previous.is_none();
        u32::from_be_bytes([0, oddities.into_iter().map(u8::from).sum(), class as u8, lacks_previous.into()])
    }
}
