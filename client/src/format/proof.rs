//! Who wrote a channel message. It is published under a pseudonym, and carries the account's proof of owning that.

use pombal_proto::{Address, SigningKey, keccak256};

use super::json::{from_hex, to_hex};

pub fn digest(pseudonym: Address) -> [u8; 32] {
    keccak256(format!("POMBO_PUB_V1|{pseudonym}").as_bytes())
}

pub fn make(account: &SigningKey, pseudonym: Address) -> String {
    to_hex(&account.sign_hash(&digest(pseudonym)))
}

/// Without a proof that names an account, the publisher speaks for itself.
pub fn author(publisher: Address, proof: Option<&str>) -> Address {
    proof.and_then(from_hex).and_then(|proof| Address::recover(&digest(publisher), &proof)).unwrap_or(publisher)
}

/// For an account, a pseudonym or one sealed message.
pub fn new_key() -> SigningKey {
    std::iter::repeat_with(|| SigningKey::from_bytes(rand::random())).find_map(Result::ok).expect("the tries never end")
}
