//! What a message's signature covers, and whether it holds.
//!
//! The payload is fields joined without separators, and it leaves out the content type, the encryption and the key
//! id. One signature can therefore be valid for several encodings of a message. They all share one [`Signed::digest`].

use std::borrow::Cow;

use ml_dsa::MlDsa87;
use p256::ecdsa::signature::Verifier;

use crate::{
    Address, Message,
    account::{keccak256, personal_hash},
    wire::{Content, Encryption, SignatureScheme, stream_message::Body},
};

/// The signed bytes, in three pieces so that large content is not copied.
pub struct Payload<'a> {
    head: Vec<u8>,
    content: Cow<'a, [u8]>,
    tail: Vec<u8>,
}

impl<'a> Payload<'a> {
    pub fn of(message: &'a Message) -> Payload<'a> {
        let Message { part, timestamp, sequence, chain_id, .. } = message;
        let publisher = hex::encode(&message.publisher);
        let mut head = format!("{}{}{timestamp}{sequence}0x{publisher}{chain_id}", part.stream, part.partition);
        if let Some(previous) = message.previous {
            head += &format!("{}{}", previous.timestamp, previous.sequence);
        }
        let (content, tail) = match &message.body {
            Body::Content(content) if message.scheme == Some(SignatureScheme::Legacy) => legacy_pieces(content),
            Body::Content(content) => {
                let next_key = content.next_key.as_ref().map(|key| [key.id.as_bytes(), &key.data].concat());
                (Cow::Borrowed(&content.data[..]), next_key.unwrap_or_default())
            }
            Body::KeyRequest(request) => {
                let fields = [request.request_id.as_bytes(), &request.recipient, &request.public_key].concat();
                (fields.into(), request.key_ids.concat().into_bytes())
            }
            Body::KeyResponse(response) => {
                let keys = response.keys.iter().flat_map(|key| [key.id.as_bytes(), &key.data].concat());
                ([response.request_id.as_bytes(), &response.recipient].concat().into(), keys.collect())
            }
        };
        Payload { head: head.into_bytes(), content, tail }
    }

    pub fn pieces(&self) -> [&[u8]; 3] {
        [&self.head, &self.content, &self.tail]
    }
}

fn legacy_pieces(content: &Content) -> (Cow<'_, [u8]>, Vec<u8>) {
    let encrypted = content.encryption != Encryption::None as i32;
    let text = if encrypted { hex::encode(&content.data) } else { content.text().into_owned() };
    let next_key = content.next_key.as_ref().map(|key| serde_json::json!([key.id, hex::encode(&key.data)]).to_string());
    (text.into_bytes().into(), next_key.unwrap_or_default().into_bytes())
}

/// A signature that holds, as far as can be told without the chain.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Signed {
    /// Identifies the payload together with its signer.
    pub digest: [u8; 16],
    /// The account that signed. P-256 and ML-DSA keys are not accounts.
    pub signer: Option<Address>,
    /// Present if a contract has the last word.
    pub contract_check: Option<ContractCheck>,
}

/// The ERC-1271 question that remains: `isValidSignature(hash, signature)` on `contract`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ContractCheck {
    pub contract: Address,
    pub hash: [u8; 32],
    pub signer: Address,
    /// Whether `s` is low. Contracts often refuse the high twin, so an answer on one says nothing of the other.
    pub canonical: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the signature is not the publisher's")]
pub struct InvalidSignature;

/// Half the order of secp256k1, big-endian.
const HALF_ORDER: [u8; 32] = [
    0x7f, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0x5d, 0x57, 0x6e,
    0x73, 0x57, 0xa4, 0x50, 0x1d, 0xdf, 0xe9, 0x2f, 0x46, 0x68, 0x1b, 0x20, 0xa0,
];

/// For a secp256k1 signature. Anyone can turn one into its twin with a high `s`, which recovers to the same account.
pub(crate) fn has_low_s(signature: &[u8]) -> bool {
    signature.get(32..64).is_some_and(|s| *s <= HALF_ORDER[..])
}

/// Takes tens of microseconds at the least: call it off the async threads.
pub fn verify(message: &Message) -> Result<Signed, InvalidSignature> {
    let payload = Payload::of(message);
    let hash = personal_hash(&payload.pieces());
    let Message { publisher, signature, .. } = message;
    let recover = || Address::recover(&hash, signature).ok_or(InvalidSignature);
    let (signer, contract_check) = match message.scheme.ok_or(InvalidSignature)? {
        SignatureScheme::Legacy | SignatureScheme::Evm => match recover()? {
            signer if signer.0 == publisher[..] => (Some(signer), None),
            _ => return Err(InvalidSignature),
        },
        SignatureScheme::Erc1271 => {
            let contract = Address::try_from(&publisher[..]).map_err(|_| InvalidSignature)?;
            let signer = recover()?;
            (Some(signer), Some(ContractCheck { contract, hash, signer, canonical: has_low_s(signature) }))
        }
        SignatureScheme::MlDsa87 => {
            verify_ml_dsa(publisher, &payload.pieces().concat(), signature).ok_or(InvalidSignature)?;
            (None, None)
        }
        SignatureScheme::P256 => {
            verify_p256(publisher, &payload.pieces().concat(), signature).ok_or(InvalidSignature)?;
            (None, None)
        }
    };
    // Where there is no account, the signing key is the publisher id, which the payload already holds.
    let identity = keccak256(&[&hash[..], signer.as_ref().map_or(&[][..], |signer| &signer.0)].concat());
    Ok(Signed { digest: std::array::from_fn(|i| identity[i]), signer, contract_check })
}

/// The compressed public key of the account that signed.
pub fn signer_key(message: &Message) -> Option<[u8; 33]> {
    Some(crate::account::recover_key(&personal_hash(&Payload::of(message).pieces()), &message.signature)?.serialize())
}

fn verify_ml_dsa(key: &[u8], payload: &[u8], signature: &[u8]) -> Option<()> {
    let signature = ml_dsa::Signature::<MlDsa87>::try_from(signature).ok()?;
    let key = ml_dsa::VerifyingKey::<MlDsa87>::decode(key.try_into().ok()?);
    key.verify_with_context(payload, &[], &signature).then_some(())
}

fn verify_p256(key: &[u8], payload: &[u8], signature: &[u8]) -> Option<()> {
    let signature = p256::ecdsa::Signature::from_slice(signature).ok()?;
    p256::ecdsa::VerifyingKey::from_sec1_bytes(key).ok()?.verify(payload, &signature).ok()
}
