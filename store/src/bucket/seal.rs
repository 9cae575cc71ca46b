//! Encryption. Each name has a key of its own, so an object that is moved to another name does not open.
//!
//! A sealed block is a random nonce, the AES-256-GCM ciphertext, and its tag.

use bytes::Bytes;
use ring::{
    aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey},
    hkdf::{HKDF_SHA256, Prk, Salt},
};

const TAG_BYTES: usize = 16;
/// By how much a sealed block is longer than its plain text.
pub const OVERHEAD_BYTES: usize = NONCE_LEN + TAG_BYTES;

#[derive(Clone)]
pub struct Keys(Prk);

pub struct Key(LessSafeKey);

impl Keys {
    pub fn derive(secret: &[u8]) -> Keys {
        Keys(Salt::new(HKDF_SHA256, b"pombal bucket").extract(secret))
    }

    pub fn of(&self, name: &str) -> Key {
        let info = [name.as_bytes()];
        let key = self.0.expand(&info, &AES_256_GCM).expect("one key is within what HKDF can give");
        Key(LessSafeKey::new(UnboundKey::from(key)))
    }
}

impl Key {
    /// Appends the block to `sealed`. It opens only with the same `context`.
    pub fn seal(&self, plain: &[u8], context: &[u8], sealed: &mut Vec<u8>) {
        let nonce: [u8; NONCE_LEN] = rand::random();
        sealed.reserve(plain.len() + OVERHEAD_BYTES);
        sealed.extend(nonce);
        let start = sealed.len();
        sealed.extend_from_slice(plain);
        let nonce = Nonce::assume_unique_for_key(nonce);
        let tag = self.0.seal_in_place_separate_tag(nonce, Aad::from(context), &mut sealed[start..]);
        sealed.extend_from_slice(tag.expect("a block is far below the cipher's limit").as_ref());
    }

    /// `None` if it is damaged, or was sealed under another key.
    pub fn open(&self, mut block: Vec<u8>, context: &[u8]) -> Option<Bytes> {
        let (nonce, rest) = block.split_first_chunk_mut()?;
        let length = self.0.open_in_place(Nonce::assume_unique_for_key(*nonce), Aad::from(context), rest).ok()?.len();
        Some(Bytes::from(block).slice(NONCE_LEN..NONCE_LEN + length))
    }
}

#[test]
fn a_block_opens_only_whole_and_under_its_own_secret_name_and_context() {
    let key = Keys::derive(b"secret").of("a");
    let mut block = Vec::new();
    key.seal(b"some text", b"hash", &mut block);
    assert_eq!(key.open(block.clone(), b"hash").unwrap(), &b"some text"[..]);
    assert_eq!(key.open(block.clone(), b"other"), None);
    assert_eq!(Keys::derive(b"secret").of("b").open(block.clone(), b"hash"), None);
    assert_eq!(Keys::derive(b"other").of("a").open(block.clone(), b"hash"), None);
    for at in 0..block.len() {
        let mut flipped = block.clone();
        flipped[at] ^= 1;
        assert_eq!((key.open(flipped, b"hash"), key.open(block[..at].to_vec(), b"hash")), (None, None));
    }
}
