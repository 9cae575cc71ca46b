//! Sealed messages: DMs, and an account's snapshots to itself. Only the recipient learns who sent one.

use base64::{Engine, prelude::BASE64_STANDARD};
use pombal_proto::{Address, SigningKey, keccak256};
use serde::Deserialize;

use super::{
    cipher,
    json::{self, from_hex, to_hex},
};

const SALT: &str = "pombo-dm-sealed-v2";
const OLD_SALT: &str = "pombo-dm-e2e-v1";

/// A message's content. The old form has neither `v` nor `epk`.
#[derive(Clone, Debug, Deserialize)]
pub struct Envelope {
    v: Option<f64>,
    epk: Option<String>,
    ct: String,
    iv: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Opened {
    pub sender: Address,
    /// A JSON object.
    pub text: String,
}

/// `ephemeral_key` is as the envelope has it.
pub fn digest(recipient: Address, ephemeral_key: &str) -> [u8; 32] {
    keccak256(format!("POMBO_DM_BIND_V2|{recipient}|{ephemeral_key}").as_bytes())
}

pub fn derive_key(own: &SigningKey, public_key: &[u8]) -> Option<[u8; 32]> {
    Some(cipher::derive_key(&own.shared_secret(public_key)?, SALT))
}

/// The content of a message that `ephemeral` is to sign, and that must be its only one. `object` is the text of a JSON
/// object with at least one field. `None` unless `recipient` is a public key.
pub fn seal(
    sender: &SigningKey,
    recipient: &[u8],
    ephemeral: &SigningKey,
    iv: [u8; 12],
    object: &str,
) -> Option<String> {
    let epk = to_hex(&ephemeral.public_key());
    let proof = to_hex(&sender.sign_hash(&digest(Address::of_public_key(recipient)?, &epk)));
    let plaintext = format!(r#"{{"p":"{proof}",{}"#, object.strip_prefix('{')?);
    let ciphertext = cipher::encrypt(&derive_key(ephemeral, recipient)?, &iv, plaintext.as_bytes());
    let [ct, iv] = [&ciphertext[..], &iv].map(|bytes| BASE64_STANDARD.encode(bytes));
    Some(format!(r#"{{"v":2,"epk":"{epk}","ct":"{ct}","iv":"{iv}","e":"aes-256-gcm"}}"#))
}

impl Envelope {
    /// It is then keyed by the sender's account, whose public key [`Envelope::open_old`] needs.
    pub fn is_old(&self) -> bool {
        self.v.is_none() && self.epk.is_none()
    }

    fn decrypt(&self, key: &[u8; 32]) -> Option<String> {
        let [iv, ciphertext] = [&self.iv, &self.ct].map(|text| BASE64_STANDARD.decode(text).ok());
        String::from_utf8(cipher::decrypt(key, &iv?, &ciphertext?)?).ok()
    }

    /// Anyone can seal a message to us. Only the sender says who did.
    pub fn open(&self, recipient: &SigningKey) -> Option<Opened> {
        #[derive(Deserialize)]
        struct Proven {
            p: String,
        }
        let epk = self.epk.as_deref().filter(|_| self.v == Some(2.0))?;
        let text = self.decrypt(&derive_key(recipient, &from_hex(epk)?)?)?;
        let proof = from_hex(&json::parse::<Proven>(&text)?.p)?;
        Some(Opened { sender: Address::recover(&digest(recipient.address(), epk), &proof)?, text })
    }

    pub fn open_old(&self, recipient: &SigningKey, sender_key: &[u8]) -> Option<Opened> {
        let text = self.decrypt(&cipher::derive_key(&recipient.shared_secret(sender_key)?, OLD_SALT))?;
        Some(Opened { sender: Address::of_public_key(sender_key)?, text })
    }
}
