//! The app's backup file: the key and the state, under one password. Each call costs two scrypt derivations.

use aes::Aes256;
use aes_gcm::{
    AesGcm, KeyInit,
    aead::{Aead, consts::U16},
};
use anyhow::{Context, ensure};
use serde_json::{Value, json};

use super::{
    json::{self, Object, to_hex},
    keystore::{self, Account, Cost, WrongPassword, bytes_at, derivation_of},
};

const FORMAT: &str = "pombo-account-backup";

/// Its IV has 16 bytes, unlike all others.
type Cipher = AesGcm<Aes256, U16>;

pub struct Backup {
    pub account: Account,
    pub state: Object,
    /// We do not look inside.
    pub images: Vec<Value>,
}

pub fn is_one(file: &Value) -> bool {
    file["format"] == FORMAT
}

/// The text that a file's `encryptedData` holds.
pub fn decrypt_data(sealed: &Value, password: &str) -> anyhow::Result<String> {
    ensure!(sealed["cipher"] == "aes-256-gcm", "its cipher is {}, and not aes-256-gcm", sealed["cipher"]);
    let (cost, salt) = derivation_of(sealed)?;
    let iv = bytes_at(&sealed["cipherparams"], "iv")?;
    let iv = iv[..].try_into().ok().context("its IV does not have 16 bytes")?;
    let cipher = Cipher::new(&cost.derive::<32>(password, &salt)?.into());
    let plaintext = cipher.decrypt(iv, &bytes_at(sealed, "ciphertext")?[..]).map_err(|_| WrongPassword)?;
    Ok(String::from_utf8(plaintext)?)
}

/// A file's `encryptedData`.
pub fn encrypt_data(plaintext: &str, password: &str, salt: [u8; 32], iv: [u8; 16]) -> anyhow::Result<Value> {
    let cost = Cost::APP;
    let cipher = Cipher::new(&cost.derive::<32>(password, &salt)?.into());
    let ciphertext = cipher.encrypt(&iv.into(), plaintext.as_bytes()).ok().context("the state is too large")?;
    Ok(json!({
        "kdf": "scrypt",
        "kdfparams": { "n": cost.n, "r": cost.r, "p": cost.p, "dklen": 32, "salt": to_hex(&salt) },
        "cipher": "aes-256-gcm",
        "cipherparams": { "iv": to_hex(&iv) },
        "ciphertext": to_hex(&ciphertext),
    }))
}

impl Backup {
    pub fn open(file: &Value, password: &str) -> anyhow::Result<Backup> {
        ensure!(is_one(file), "it is not a backup of a Pombo account");
        ensure!(file["version"] == 1, "it has version {}, and this release knows only 1", file["version"]);
        let account = keystore::open(&file["keystore"], password)?;
        let contents: Value =
            json::parse(&decrypt_data(&file["encryptedData"], password)?).context("its contents are not JSON")?;
        let is_same = contents["address"].as_str().is_none_or(|it| it.parse() == Ok(account.key.address()));
        ensure!(is_same, "its key and its state belong to different accounts");
        let images = json::array(contents.get("imageBlobs")).to_vec();
        Ok(Backup { account, state: json::object(contents.get("data")), images })
    }

    /// `exported_at` is in ISO 8601.
    pub fn to_file(&self, password: &str, exported_at: &str) -> anyhow::Result<Value> {
        let Backup { account, state, images } = self;
        let address = account.key.address().to_string();
        let contents =
            json!({ "version": 1, "exportedAt": exported_at, "address": address, "data": state, "imageBlobs": images });
        Ok(json!({
            "format": FORMAT,
            "version": 1,
            "exportedAt": exported_at,
            "keystore": keystore::make(account, password, Cost::APP)?,
            "encryptedData": encrypt_data(&contents.to_string(), password, rand::random(), rand::random())?,
        }))
    }
}
