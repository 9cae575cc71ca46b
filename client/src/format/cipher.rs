//! AES-256-GCM and HKDF, as the app uses them: no associated data, and the tag after the ciphertext.

use aes_gcm::{Aes256Gcm, KeyInit, aead::Aead};
use ring::hkdf::{HKDF_SHA256, Salt};

pub fn encrypt(key: &[u8; 32], iv: &[u8; 12], plaintext: &[u8]) -> Vec<u8> {
    Aes256Gcm::new(key.into()).encrypt(iv.into(), plaintext).expect("it is far below the limit of 64 GiB")
}

pub fn decrypt(key: &[u8; 32], iv: &[u8], ciphertext: &[u8]) -> Option<Vec<u8>> {
    Aes256Gcm::new(key.into()).decrypt(iv.try_into().ok()?, ciphertext).ok()
}

pub fn derive_key(secret: &[u8], salt: &str) -> [u8; 32] {
    let mut key = [0; 32];
    let extracted = Salt::new(HKDF_SHA256, salt.as_bytes()).extract(secret);
    extracted.expand(&[b"aes-256-gcm"], HKDF_SHA256).and_then(|it| it.fill(&mut key)).expect("it is one block");
    key
}
