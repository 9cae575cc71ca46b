//! Decrypts a prefix as `docs/formats.md` describes it. Written apart from Pombal's own code, so that a fault there cannot
//! cancel out.

use bytes::Bytes;
use pombal_proto::SigningKey;
use prost::encoding::{WireType, decode_key, decode_varint};
use ring::{
    aead::{AES_256_GCM, Aad, LessSafeKey, Nonce},
    hkdf::{HKDF_SHA256, Salt},
};

use super::Prefix;

const NONCE_BYTES: usize = 12;
const TAG_BYTES: usize = 16;
/// A message's other fields are shorter than this, and a large one's content is longer.
const HEAD_BYTES: usize = 8 << 10;

pub struct Contents {
    /// The messages in all objects, with any copies.
    pub payloads: Vec<Bytes>,
    /// Everything else, by name.
    pub others: Vec<(String, Bytes)>,
    pub object_count: usize,
}

fn key_of(provider: &SigningKey, name: &str) -> LessSafeKey {
    let master = Salt::new(HKDF_SHA256, b"pombal bucket").extract(&provider.secret_bytes());
    LessSafeKey::new(master.expand(&[name.as_bytes()], &AES_256_GCM).unwrap().into())
}

/// The cipher is its own inverse, so this decrypts without knowing the block's end or its context.
fn decrypt(key: &LessSafeKey, block: &[u8], bytes: usize) -> Vec<u8> {
    let (nonce, rest) = block.split_at(NONCE_BYTES);
    let mut plain = rest[..bytes.min(rest.len())].to_vec();
    let nonce = Nonce::try_assume_unique_for_key(nonce).unwrap();
    let _ = key.seal_in_place_separate_tag(nonce, Aad::empty(), &mut plain).unwrap();
    plain
}

/// From its first fields. Its content comes last.
fn message_bytes(head: &[u8]) -> usize {
    let mut rest = head;
    loop {
        let (_, kind) = decode_key(&mut rest).expect("an object does not decrypt");
        let number = decode_varint(&mut rest).expect("an object does not decrypt") as usize;
        match kind {
            WireType::LengthDelimited if number > rest.len() => return head.len() - rest.len() + number,
            WireType::LengthDelimited => rest = &rest[number..],
            _ => {}
        }
    }
}

impl Contents {
    pub async fn of(prefix: &Prefix, provider: &SigningKey) -> Contents {
        let mut contents = Contents { payloads: Vec::new(), others: Vec::new(), object_count: 0 };
        for (name, _) in prefix.list("").await {
            let (key, Some(sealed)) = (key_of(provider, &name), prefix.get(&name).await) else { continue };
            if name.starts_with("objects/") {
                contents.object_count += 1;
                contents.payloads.extend(payloads_in(&key, &sealed));
            } else {
                let (nonce, rest) = sealed.split_at(NONCE_BYTES);
                let (nonce, mut rest) = (Nonce::try_assume_unique_for_key(nonce).unwrap(), rest.to_vec());
                let plain =
                    key.open_in_place(nonce, Aad::empty(), &mut rest).unwrap_or_else(|_| panic!("{name} is damaged"));
                contents.others.push((name, Bytes::copy_from_slice(plain)));
            }
        }
        contents
    }

    /// The messages in one object.
    pub async fn of_object(prefix: &Prefix, provider: &SigningKey, name: &str) -> Vec<Bytes> {
        prefix.get(name).await.map(|sealed| payloads_in(&key_of(provider, name), &sealed)).unwrap_or_default()
    }

    pub fn holds(&self, bytes: &[u8]) -> bool {
        let all = self.payloads.iter().chain(self.others.iter().map(|(_, plain)| plain));
        all.into_iter().any(|plain| memchr::memmem::find(plain, bytes).is_some())
    }
}

fn payloads_in(key: &LessSafeKey, mut rest: &[u8]) -> Vec<Bytes> {
    let mut payloads = Vec::new();
    while !rest.is_empty() {
        let bytes = message_bytes(&decrypt(key, rest, HEAD_BYTES));
        payloads.push(decrypt(key, rest, bytes).into());
        rest = &rest[NONCE_BYTES + bytes + TAG_BYTES..];
    }
    payloads
}
