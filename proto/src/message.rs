//! A stream message that is well formed. Whether it is well signed is [`crate::signature`]'s question.

use std::borrow::Cow;

use bytes::Bytes;
use prost::Message as _;

use crate::{
    InvalidStream, StreamId, StreamPart,
    archive::ContentKind,
    limits::{CHAIN_ID_BYTES_MAX, MESSAGE_BYTES_MAX, TIMESTAMP_MAX},
    wire::{self, ContentType, Encryption, SignatureScheme, stream_message::Body},
};

/// The received bytes and their decoded fields, which share one buffer.
#[derive(Clone, Debug)]
pub struct Message {
    pub bytes: Bytes,
    pub part: StreamPart,
    pub timestamp: u64,
    pub sequence: u32,
    pub publisher: Bytes,
    pub chain_id: String,
    pub previous: Option<wire::MessageRef>,
    pub signature: Bytes,
    /// `None` for a number that names no scheme.
    pub scheme: Option<SignatureScheme>,
    pub body: Body,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Malformed {
    #[error("the message has {0} bytes, over the limit of {MESSAGE_BYTES_MAX}")]
    TooLarge(usize),
    #[error("not a stream message: {0}")]
    Protobuf(#[from] prost::DecodeError),
    #[error("the message has no {0}")]
    Missing(&'static str),
    #[error(transparent)]
    Stream(#[from] InvalidStream),
    #[error("the chain id has {0} bytes, over the limit of {CHAIN_ID_BYTES_MAX}")]
    ChainId(usize),
    #[error("the {0} is negative or too large")]
    Number(&'static str),
    #[error("the previous message is not earlier than this one")]
    Order,
}

impl Message {
    pub fn parse(bytes: Bytes) -> Result<Message, Malformed> {
        if bytes.len() > MESSAGE_BYTES_MAX {
            return Err(Malformed::TooLarge(bytes.len()));
        }
        let wire = wire::StreamMessage::decode(bytes.clone())?;
        let id = wire.id.ok_or(Malformed::Missing("id"))?;
        let body = wire.body.ok_or(Malformed::Missing("body"))?;
        let stream: StreamId = id.stream_id.parse()?;
        let partition = u32::try_from(id.partition).map_err(|_| Malformed::Number("partition"))?;
        let (timestamp, sequence) = position(id.timestamp, id.sequence)?;
        if id.chain_id.len() > CHAIN_ID_BYTES_MAX {
            return Err(Malformed::ChainId(id.chain_id.len()));
        }
        if let Some(previous) = wire.previous
            && position(previous.timestamp, previous.sequence)? >= (timestamp, sequence)
        {
            return Err(Malformed::Order);
        }
        if let Body::Content(content) = &body
            && content.encryption == Encryption::Aes as i32
            && content.key_id.is_none()
        {
            return Err(Malformed::Missing("key id for its encrypted content"));
        }
        Ok(Message {
            bytes,
            part: stream.part(partition),
            timestamp,
            sequence,
            publisher: id.publisher,
            chain_id: id.chain_id,
            previous: wire.previous,
            signature: wire.signature,
            scheme: SignatureScheme::try_from(wire.scheme).ok(),
            body,
        })
    }

    /// `None` for a key request or response.
    pub fn content(&self) -> Option<&wire::Content> {
        match &self.body {
            Body::Content(content) => Some(content),
            Body::KeyRequest(_) | Body::KeyResponse(_) => None,
        }
    }
}

fn position(timestamp: i64, sequence: i32) -> Result<(u64, u32), Malformed> {
    if !(0..=TIMESTAMP_MAX).contains(&timestamp) {
        return Err(Malformed::Number("timestamp"));
    }
    Ok((timestamp.cast_unsigned(), sequence.try_into().map_err(|_| Malformed::Number("sequence number"))?))
}

impl wire::Content {
    /// The content as a JavaScript client decodes it: without a leading BOM, and with U+FFFD for invalid bytes.
    pub fn text(&self) -> Cow<'_, str> {
        let bytes = self.data.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&self.data);
        // The lossy decoder is several times slower, even on valid text.
        str::from_utf8(bytes).map_or_else(|_| String::from_utf8_lossy(bytes), Cow::Borrowed)
    }

    /// JSON is judged by grammar alone, so lone surrogates, huge numbers and deep nesting all pass.
    pub fn kind(&self) -> ContentKind {
        if self.content_type != ContentType::Json as i32 || self.encryption != Encryption::None as i32 {
            ContentKind::Opaque
        } else if serde_json::from_str::<serde::de::IgnoredAny>(&self.text()).is_ok() {
            ContentKind::Json
        } else {
            ContentKind::BrokenJson
        }
    }
}
