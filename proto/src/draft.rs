//! Making and signing a message.

use bytes::Bytes;
use prost::Message as _;

use crate::{
    Address, Message, SigningKey, StreamPart,
    account::personal_hash,
    signature::Payload,
    wire::{self, ContentType, SignatureScheme, stream_message::Body},
};

/// An unencrypted message to be signed, which starts a chain of its own.
#[derive(Clone, Debug)]
pub struct Draft {
    pub part: StreamPart,
    pub timestamp: u64,
    pub sequence: u32,
    pub chain_id: String,
    pub content_type: ContentType,
    pub content: Bytes,
}

impl Draft {
    /// A JSON message in a chain of its own, since relays drop what looks old within a chain.
    pub fn json(part: StreamPart, timestamp: u64, chain_id: [u8; 10], content: String) -> Draft {
        let (chain_id, content_type) = (hex::encode(chain_id), ContentType::Json);
        Draft { part, timestamp, sequence: 0, chain_id, content_type, content: content.into() }
    }

    /// The encoded message, published and signed by `key`.
    pub fn sign(self, key: &SigningKey) -> Bytes {
        self.sign_with(key, key.address(), SignatureScheme::Evm)
    }

    /// The encoded message, published by an ERC-1271 contract and signed by `key`.
    pub fn sign_for(self, contract: Address, key: &SigningKey) -> Bytes {
        self.sign_with(key, contract, SignatureScheme::Erc1271)
    }

    fn sign_with(self, key: &SigningKey, publisher: Address, scheme: SignatureScheme) -> Bytes {
        let content =
            wire::Content { data: self.content, content_type: self.content_type as i32, ..Default::default() };
        let message = Message {
            bytes: Bytes::new(),
            part: self.part,
            timestamp: self.timestamp,
            sequence: self.sequence,
            publisher: Bytes::copy_from_slice(&publisher.0),
            chain_id: self.chain_id,
            previous: None,
            signature: Bytes::new(),
            scheme: Some(scheme),
            body: Body::Content(content),
        };
        let signature = key.sign_hash(&personal_hash(&Payload::of(&message).pieces()));
        Message { signature: Bytes::copy_from_slice(&signature), ..message }.to_wire().encode_to_vec().into()
    }
}
