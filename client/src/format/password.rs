//! A protected channel's encryption. Every message has a salt of its own, and so costs a derivation: call these off the async
//! threads.

use std::num::NonZeroU32;

use base64::{Engine, prelude::BASE64_STANDARD};
use ring::pbkdf2;

use super::cipher;

const ROUNDS: NonZeroU32 = NonZeroU32::new(310_000).unwrap();
const TAG_BYTES: usize = 16;

pub fn derive_key(password: &str, salt: &[u8; 16]) -> [u8; 32] {
    let mut key = [0; 32];
    pbkdf2::derive(pbkdf2::PBKDF2_HMAC_SHA256, ROUNDS, salt, password.as_bytes(), &mut key);
    key
}

/// The message's content is this text, as a JSON string.
pub fn encrypt(password: &str, plaintext: &str) -> String {
    encrypt_with(password, plaintext, rand::random(), rand::random())
}

/// The salt and the IV must never have been used together.
pub fn encrypt_with(password: &str, plaintext: &str, salt: [u8; 16], iv: [u8; 12]) -> String {
    let ciphertext = cipher::encrypt(&derive_key(password, &salt), &iv, plaintext.as_bytes());
    BASE64_STANDARD.encode([&salt[..], &iv, &ciphertext].concat())
}

/// What has not even the right shape costs no derivation.
pub fn decrypt(password: &str, content: &str) -> Option<String> {
    let bytes = BASE64_STANDARD.decode(content).ok()?;
    let (salt, rest) = bytes.split_first_chunk()?;
    let (iv, ciphertext) = rest.split_first_chunk::<12>().filter(|(_, rest)| rest.len() >= TAG_BYTES)?;
    String::from_utf8(cipher::decrypt(&derive_key(password, salt), iv, ciphertext)?).ok()
}
