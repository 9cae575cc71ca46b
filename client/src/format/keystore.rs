//! An account's key under a password, as an Ethereum keystore of version 3. Each call costs a scrypt derivation.

use aes::{Aes128, Aes256};
use anyhow::{Context, bail, ensure};
use ctr::{
    Ctr128BE,
    cipher::{KeyIvInit, StreamCipher},
};
use pombal_proto::{SigningKey, keccak256};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use unicode_normalization::UnicodeNormalization;

use super::{
    json::{self, Object},
    proof::new_key,
};

/// Twice what geth uses, and four times what the app does.
const MEMORY_BYTES_MAX: u128 = 512 << 20;
const PARALLELISM_MAX: u32 = 16;

#[derive(Debug, thiserror::Error)]
#[error("the password is wrong, or the file is damaged")]
pub struct WrongPassword;

/// Of scrypt.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Cost {
    pub n: u64,
    pub r: u32,
    pub p: u32,
}

impl Cost {
    pub const APP: Cost = Cost { n: 1 << 17, r: 8, p: 1 };
    /// OWASP rates it as equal to the app's. It takes 8 MiB instead of 128, which matters to a command that runs often.
    pub const DEVICE: Cost = Cost { n: 1 << 13, r: 8, p: 10 };

    /// The cost comes from a file, so it is bounded.
    pub fn derive<const N: usize>(self, password: &str, salt: &[u8]) -> anyhow::Result<[u8; N]> {
        let Cost { n, r, p } = self;
        let is_bounded = 128 * u128::from(n) * u128::from(r) <= MEMORY_BYTES_MAX && p <= PARALLELISM_MAX && r <= 64;
        ensure!(
            is_bounded,
            "its scrypt cost (n {n}, r {r}, p {p}) is over the limit of 512 MiB, r 64 and p {PARALLELISM_MAX}"
        );
        let params = (n > 1 && n.is_power_of_two()).then(|| scrypt::Params::new(n.ilog2() as u8, r, p).ok());
        let mut key = [0; N];
        scrypt::scrypt(password.as_bytes(), salt, &params.flatten().context("its scrypt cost is invalid")?, &mut key)
            .ok()
            .context("no key of that length can be derived")?;
        Ok(key)
    }
}

/// A key, and the recovery phrase that ethers may have kept with it.
#[derive(Clone)]
pub struct Account {
    pub key: SigningKey,
    pub phrase: Option<Phrase>,
}

impl Account {
    pub fn random() -> Account {
        Account { key: new_key(), phrase: None }
    }
}

#[derive(Clone, PartialEq)]
pub struct Phrase {
    pub entropy: Vec<u8>,
    /// Of `x-ethers`, such as its path and its language.
    pub fields: Object,
}

pub(super) fn bytes_at(value: &Value, name: &str) -> anyhow::Result<Vec<u8>> {
    value[name].as_str().and_then(json::from_hex).with_context(|| format!("its {name} is missing, or is not hex"))
}

/// The cost and the salt of an object with `kdf` and `kdfparams`.
pub(super) fn derivation_of(value: &Value) -> anyhow::Result<(Cost, Vec<u8>)> {
    if value["kdf"] != "scrypt" {
        bail!("its key derivation is {}, and only scrypt is supported", value["kdf"]);
    }
    let parameters = &value["kdfparams"];
    Ok((Cost::deserialize(parameters).context("its kdfparams are incomplete")?, bytes_at(parameters, "salt")?))
}

fn apply<C: KeyIvInit + StreamCipher>(key: &[u8], iv: &[u8], mut data: Vec<u8>) -> anyhow::Result<Vec<u8>> {
    C::new_from_slices(key, iv).ok().context("an IV has the wrong length")?.apply_keystream(&mut data);
    Ok(data)
}

/// The first quarter encrypts the key, the second proves the password, and the rest encrypts the phrase.
fn derive(password: &str, cost: Cost, salt: &[u8]) -> anyhow::Result<[u8; 64]> {
    cost.derive(&password.nfkc().collect::<String>(), salt)
}

fn mac(derived: &[u8; 64], ciphertext: &[u8]) -> [u8; 32] {
    keccak256(&[&derived[16..32], ciphertext].concat())
}

pub fn open(keystore: &Value, password: &str) -> anyhow::Result<Account> {
    let crypto = keystore.get("Crypto").or(keystore.get("crypto")).filter(|_| keystore["version"] == 3);
    let crypto = crypto.context("it is not a keystore of version 3")?;
    ensure!(crypto["cipher"] == "aes-128-ctr", "its cipher is {}, and not aes-128-ctr", crypto["cipher"]);
    let ((cost, salt), ciphertext) = (derivation_of(crypto)?, bytes_at(crypto, "ciphertext")?);
    let derived = derive(password, cost, &salt)?;
    ensure!(bytes_at(crypto, "mac")? == mac(&derived, &ciphertext), WrongPassword);
    let secret = apply::<Ctr128BE<Aes128>>(&derived[..16], &bytes_at(&crypto["cipherparams"], "iv")?, ciphertext)?;
    let key = SigningKey::from_bytes(secret.try_into().ok().context("its key does not have 32 bytes")?)?;

    let extra = &keystore["x-ethers"];
    let phrase = match extra.get("mnemonicCiphertext") {
        None => None,
        Some(_) => {
            let (iv, ciphertext) = (bytes_at(extra, "mnemonicCounter")?, bytes_at(extra, "mnemonicCiphertext")?);
            let mut fields = json::object(Some(extra));
            fields.retain(|name, _| !name.starts_with("mnemonic"));
            Some(Phrase { entropy: apply::<Ctr128BE<Aes256>>(&derived[32..], &iv, ciphertext)?, fields })
        }
    };
    Ok(Account { key, phrase })
}

pub fn make(Account { key, phrase }: &Account, password: &str, cost: Cost) -> anyhow::Result<Value> {
    let (salt, iv): ([u8; 32], [u8; 16]) = rand::random();
    let derived = derive(password, cost, &salt)?;
    let ciphertext = apply::<Ctr128BE<Aes128>>(&derived[..16], &iv, key.secret_bytes().into())?;
    let mut keystore = json!({
        "address": hex::encode(key.address().0),
        "id": uuid::Builder::from_random_bytes(rand::random()).into_uuid().to_string(),
        "version": 3,
        "Crypto": {
            "cipher": "aes-128-ctr",
            "cipherparams": { "iv": hex::encode(iv) },
            "ciphertext": hex::encode(&ciphertext),
            "kdf": "scrypt",
            "kdfparams": { "salt": hex::encode(salt), "n": cost.n, "dklen": 32, "p": cost.p, "r": cost.r },
            "mac": hex::encode(mac(&derived, &ciphertext)),
        },
    });
    if let Some(Phrase { entropy, mut fields }) = phrase.clone() {
        let iv: [u8; 16] = rand::random();
        let ciphertext = apply::<Ctr128BE<Aes256>>(&derived[32..], &iv, entropy)?;
        fields.insert("mnemonicCounter".into(), hex::encode(iv).into());
        fields.insert("mnemonicCiphertext".into(), hex::encode(ciphertext).into());
        keystore["x-ethers"] = fields.into();
    }
    Ok(keystore)
}
