//! Ethereum accounts: addresses, keys, and personal-message signatures.

use std::{fmt, str::FromStr};

use keccak_asm::{Digest, Keccak256};
use secp256k1::{
    PublicKey, SecretKey,
    ecdsa::{RecoverableSignature, RecoveryId},
};

/// An account or a contract. Prints in lower case, with `0x`.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Address(pub [u8; 20]);

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("an address is 0x and 40 hex digits")]
pub struct InvalidAddress;

impl Address {
    fn of(key: &PublicKey) -> Address {
        let hash = keccak256(&key.serialize_uncompressed()[1..]);
        Address(std::array::from_fn(|i| hash[12 + i]))
    }

    /// `None` unless the bytes are a point of the curve, compressed or not.
    pub fn of_public_key(bytes: &[u8]) -> Option<Address> {
        Some(Address::of(&PublicKey::from_slice(bytes).ok()?))
    }

    /// Who signed `hash`, given `r ‖ s ‖ v` with `v` 27 or 28. A high `s` is accepted, as it is by Streamr.
    pub fn recover(hash: &[u8; 32], signature: &[u8]) -> Option<Address> {
        Some(Address::of(&recover_key(hash, signature)?))
    }
}

pub(crate) fn recover_key(hash: &[u8; 32], signature: &[u8]) -> Option<PublicKey> {
    let (compact, [v @ (27 | 28)]) = signature.split_at_checked(64)? else { return None };
    let signature = RecoverableSignature::from_compact(compact, RecoveryId::from_u8_masked(v - 27)).ok()?;
    signature.recover_ecdsa(secp256k1::Message::from_digest(*hash)).ok()
}

impl TryFrom<&[u8]> for Address {
    type Error = InvalidAddress;

    fn try_from(bytes: &[u8]) -> Result<Self, InvalidAddress> {
        bytes.try_into().map(Address).map_err(|_| InvalidAddress)
    }
}

impl FromStr for Address {
    type Err = InvalidAddress;

    fn from_str(text: &str) -> Result<Self, InvalidAddress> {
        let digits = text.strip_prefix("0x").ok_or(InvalidAddress)?;
        hex::FromHex::from_hex(digits).map(Address).map_err(|_| InvalidAddress)
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "0x{}", hex::encode(self.0))
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// An account's private key. Its `Debug` output shows the address alone.
#[derive(Clone)]
pub struct SigningKey {
    secret: SecretKey,
    address: Address,
}

/// Never quotes the key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum InvalidKey {
    #[error("a key is 64 hex digits, with or without 0x, and this has {0} characters")]
    Length(usize),
    #[error("a key is 64 hex digits, and this has other characters")]
    Digits,
    #[error("this number is not a valid secp256k1 key")]
    Range,
}

impl SigningKey {
    pub fn from_bytes(bytes: [u8; 32]) -> Result<SigningKey, InvalidKey> {
        let secret = SecretKey::from_secret_bytes(bytes).map_err(|_| InvalidKey::Range)?;
        Ok(SigningKey { address: Address::of(&PublicKey::from_secret_key(&secret)), secret })
    }

    pub fn secret_bytes(&self) -> [u8; 32] {
        self.secret.to_secret_bytes()
    }

    pub fn address(&self) -> Address {
        self.address
    }

    /// Compressed.
    pub fn public_key(&self) -> [u8; 33] {
        PublicKey::from_secret_key(&self.secret).serialize()
    }

    /// The x coordinate of the Diffie-Hellman point, not hashed. `None` unless `public_key` is a point of the curve.
    pub fn shared_secret(&self, public_key: &[u8]) -> Option<[u8; 32]> {
        secp256k1::ecdh::shared_secret_point(&PublicKey::from_slice(public_key).ok()?, &self.secret)
            .first_chunk()
            .copied()
    }

    /// `r ‖ s ‖ v`, with a low `s` and `v` 27 or 28.
    pub fn sign_hash(&self, hash: &[u8; 32]) -> [u8; 65] {
        let message = secp256k1::Message::from_digest(*hash);
        let (id, compact) = RecoverableSignature::sign_ecdsa_recoverable(message, &self.secret).serialize_compact();
        let mut signature = [27 + id.to_u8(); 65];
        signature[..64].copy_from_slice(&compact);
        signature
    }
}

impl FromStr for SigningKey {
    type Err = InvalidKey;

    fn from_str(text: &str) -> Result<Self, InvalidKey> {
        let digits = text.strip_prefix("0x").or(text.strip_prefix("0X")).unwrap_or(text);
        match digits.chars().count() {
            64 => SigningKey::from_bytes(hex::FromHex::from_hex(digits).map_err(|_| InvalidKey::Digits)?),
            length => Err(InvalidKey::Length(length)),
        }
    }
}

impl fmt::Debug for SigningKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "SigningKey({})", self.address)
    }
}

pub fn keccak256(bytes: &[u8]) -> [u8; 32] {
    Keccak256::digest(bytes).into()
}

/// The EIP-191 hash of the concatenation of `pieces`.
pub fn personal_hash(pieces: &[&[u8]]) -> [u8; 32] {
    let length: usize = pieces.iter().map(|piece| piece.len()).sum();
    let mut hasher = Keccak256::new_with_prefix(format!("\x19Ethereum Signed Message:\n{length}"));
    pieces.iter().for_each(|piece| hasher.update(piece));
    hasher.finalize().into()
}
