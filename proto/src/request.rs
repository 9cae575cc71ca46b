//! Requests that a Pombo user signs: what the signature covers, and whether it holds.
//!
//! The signed text names no provider. So a provider that sees a request can replay it at another, until it is too old.

use crate::{Address, SigningKey, keccak256, personal_hash};

/// How far a request's time may be from ours, either way.
pub const AGE_MILLIS_MAX: u64 = 300_000;
pub const TARGETS_MAX: usize = 100;
/// In UTF-16 units, as JavaScript counts.
const NONCE_LENGTHS: std::ops::RangeInclusive<usize> = 8..=128;

/// The headers of a signed read: the user, the time, the nonce and the signature.
pub const HEADERS: [&str; 4] = ["x-pombo-user", "x-pombo-issued-at", "x-pombo-nonce", "x-pombo-signature"];

/// What is being asked.
#[derive(Clone, Debug)]
pub struct Subject<'a> {
    purpose: &'a str,
    stream: &'a str,
    partition: i64,
    details: String,
}

impl<'a> Subject<'a> {
    /// `kind` is `last`, `from` or `range`, or empty for a partition's summary. `query` is decoded, in the order sent.
    pub fn read(stream: &'a str, partition: i64, kind: &str, mut query: Vec<(String, String)>) -> Subject<'a> {
        query.sort_by(|(a, _), (b, _)| a.encode_utf16().cmp(b.encode_utf16()));
        let pairs: Vec<String> = query.iter().map(|(name, value)| format!("{name}={value}")).collect();
        Subject { purpose: "read", stream, partition, details: format!("{kind}\n{}", pairs.join("&")) }
    }

    /// `purpose` is `purge` or `stored`. A target is a timestamp and a sequence number.
    pub fn targets(purpose: &'a str, stream: &'a str, partition: i64, targets: &[(i64, i64)]) -> Subject<'a> {
        let lines: Vec<String> =
            targets.iter().map(|(timestamp, sequence)| format!("{timestamp}:{sequence}")).collect();
        Subject { purpose, stream, partition, details: lines.join("\n") }
    }

    fn hash(&self, issued_at: f64, nonce: &str) -> [u8; 32] {
        let Subject { purpose, stream, partition, details } = self;
        let text = format!("pombo-storage-node\n{purpose}\n{stream}\n{partition}\n{issued_at}\n{nonce}\n{details}");
        personal_hash(&[text.as_bytes()])
    }
}

/// Who claims to ask, as sent.
#[derive(Clone, Debug)]
pub struct Envelope {
    pub user: String,
    /// Milliseconds. JavaScript clients may send any number.
    pub issued_at: f64,
    pub nonce: String,
    pub signature: String,
}

/// A request whose signature holds. Whether its nonce is new is the cluster's question.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct VerifiedRequest {
    pub user: Address,
    pub issued_at: u64,
    /// Of the user and the nonce alone, so that one nonce is good for one request of any kind.
    pub nonce_digest: [u8; 16],
}

/// The texts are those that clients know.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Rejection {
    #[error("Request must carry user, issuedAt, nonce and signature")]
    Incomplete,
    #[error("Request is too old or too far in the future")]
    Untimely,
    #[error("Invalid signature")]
    Unrecoverable,
    #[error("Signature does not belong to the claimed user")]
    WrongUser,
    #[error("Nonce already used")]
    Replayed,
}

impl Envelope {
    pub fn sign(subject: &Subject<'_>, key: &SigningKey, now_millis: u64, nonce: String) -> Envelope {
        let issued_at = now_millis as f64;
        let signature = format!("0x{}", hex::encode(key.sign_hash(&subject.hash(issued_at, &nonce))));
        Envelope { user: key.address().to_string(), issued_at, nonce, signature }
    }

    pub fn verify(&self, subject: &Subject<'_>, now_millis: u64) -> Result<VerifiedRequest, Rejection> {
        // NaN would pass every comparison with the clock, and so never grow old.
        if !self.issued_at.is_finite() || !NONCE_LENGTHS.contains(&self.nonce.encode_utf16().count()) {
            return Err(Rejection::Incomplete);
        }
        // With a line break the nonce could swallow the first target: a new nonce, under the same signature.
        if self.nonce.contains('\n') {
            return Err(Rejection::Incomplete);
        }
        if (self.issued_at - now_millis as f64).abs() > AGE_MILLIS_MAX as f64 {
            return Err(Rejection::Untimely);
        }
        let user: Address = self.user.parse().map_err(|_| Rejection::Unrecoverable)?;
        let signature = plain_signature(&self.signature).ok_or(Rejection::Unrecoverable)?;
        let signer = Address::recover(&subject.hash(self.issued_at, &self.nonce), &signature);
        if signer.ok_or(Rejection::Unrecoverable)? != user {
            return Err(Rejection::WrongUser);
        }
        let digest = keccak256(&[&user.0, self.nonce.as_bytes()].concat());
        Ok(VerifiedRequest { user, issued_at: self.issued_at as u64, nonce_digest: std::array::from_fn(|i| digest[i]) })
    }
}

/// Any form that wallets make, as `r ‖ s ‖ v` with `v` 27 or 28.
fn plain_signature(text: &str) -> Option<Vec<u8>> {
    let mut bytes = hex::decode(text.strip_prefix("0x")?).ok()?;
    let top_of_s = *bytes.get(32)? >> 7;
    let parity = match bytes.get(64..)? {
        // EIP-2098 keeps the parity in the top bit of s.
        [] => top_of_s,
        [v @ (0 | 1)] if top_of_s == 0 => *v,
        [v @ (27 | 28 | 35..)] if top_of_s == 0 => (v - 27) % 2,
        _ => return None,
    };
    bytes[32] &= 0x7f;
    bytes.truncate(64);
    bytes.push(27 + parity);
    Some(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOW: u64 = 1_789_000_000_000;

    fn pairs(query: &[(&str, &str)]) -> Vec<(String, String)> {
        query.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect()
    }

    #[test]
    fn the_query_is_sorted_by_utf_16_and_repeats_keep_their_order() {
        let query = pairs(&[("\u{ff5e}", "1"), ("x", "b"), ("😀", "2"), ("x", "a"), ("count", "a/b+c")]);
        assert_eq!(Subject::read("s", 0, "last", query).details, "last\ncount=a/b+c&x=b&x=a&😀=2&\u{ff5e}=1");
        assert_eq!(Subject::read("s", 0, "", Vec::new()).details, "\n");
    }

    #[test]
    fn every_wallets_form_of_a_signature_is_one_nonce() {
        let key = SigningKey::from_bytes([7; 32]).unwrap();
        let subject = Subject::targets("purge", "s", 1, &[(5, 0)]);
        for nonce in 0..16 {
            let envelope = Envelope::sign(&subject, &key, NOW, format!("nonce {nonce:02}"));
            let verified = envelope.verify(&subject, NOW).unwrap();
            let bytes = hex::decode(&envelope.signature[2..]).unwrap();
            let mut compact = bytes[..64].to_vec();
            let parity = bytes[64] - 27;
            let mut forms = [0, 35, 37].map(|base| [&compact[..], &[base + parity]].concat()).to_vec();
            compact[32] |= parity << 7;
            forms.push(compact);
            for form in forms {
                let user = format!("0x{}", envelope.user[2..].to_uppercase());
                let other = Envelope { signature: format!("0x{}", hex::encode(form)), user, ..envelope.clone() };
                assert_eq!(other.verify(&subject, NOW), Ok(verified));
            }
        }
    }

    #[test]
    fn rejections() {
        let key = SigningKey::from_bytes([7; 32]).unwrap();
        let subject = Subject::targets("purge", "s", 1, &[(5, 0)]);
        let good = Envelope::sign(&subject, &key, NOW, "12345678".into());
        assert!(good.verify(&subject, NOW + AGE_MILLIS_MAX).is_ok());
        assert_eq!(good.verify(&subject, NOW + AGE_MILLIS_MAX + 1), Err(Rejection::Untimely));
        assert_eq!(good.verify(&subject, NOW - AGE_MILLIS_MAX - 1), Err(Rejection::Untimely));
        assert_eq!(good.verify(&Subject::targets("stored", "s", 1, &[(5, 0)]), NOW), Err(Rejection::WrongUser));
        let both = Envelope::sign(&Subject::targets("purge", "s", 1, &[(4, 0), (5, 0)]), &key, NOW, good.nonce.clone());
        for (bad, rejection) in [
            (Envelope { nonce: "12345678\n4:0".into(), ..both }, Rejection::Incomplete),
            (Envelope { issued_at: f64::NAN, ..good.clone() }, Rejection::Incomplete),
            (Envelope { nonce: "1234567".into(), ..good.clone() }, Rejection::Incomplete),
            (Envelope { nonce: "😀".repeat(65), ..good.clone() }, Rejection::Incomplete),
            (Envelope { user: "me".into(), ..good.clone() }, Rejection::Unrecoverable),
            (Envelope { signature: "0x".into(), ..good.clone() }, Rejection::Unrecoverable),
            (Envelope { signature: good.signature[..100].into(), ..good.clone() }, Rejection::Unrecoverable),
            (Envelope { signature: format!("{}1d", &good.signature[..130]), ..good.clone() }, Rejection::Unrecoverable),
            (Envelope { nonce: "87654321".into(), ..good.clone() }, Rejection::WrongUser),
        ] {
            assert_eq!(bad.verify(&subject, NOW), Err(rejection), "{bad:?}");
        }
    }
}
