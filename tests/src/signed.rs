//! Requests signed as Pombo's apps sign them. Written apart from Pombal's own code, so that a fault cannot cancel out.

use bytes::Bytes;
use http::{Request, header::CONTENT_TYPE};
use percent_encoding::percent_decode_str;
use pombal_proto::{SigningKey, personal_hash};
use serde_json::{Value, json};

use crate::{Account, Member, Protocol, Reply, data_path, publisher::now, stream_path};

/// Who signs a request, when, and with which nonce. The requests that it makes are for [`Member::send`].
#[derive(Clone, Debug)]
pub struct Envelope {
    pub key: SigningKey,
    pub issued_at: u64,
    pub nonce: String,
}

/// The key of an account that the chain has never heard of.
pub fn throwaway_key() -> SigningKey {
    SigningKey::from_bytes(rand::random()).expect("nearly every number is a key")
}

impl Account {
    pub fn signing_key(&self) -> SigningKey {
        self.key.parse().expect("the driver makes valid keys")
    }
}

impl Envelope {
    /// Issued now, with a new nonce.
    pub fn new(key: &SigningKey) -> Envelope {
        Envelope { key: key.clone(), issued_at: now(), nonce: hex::encode(rand::random::<[u8; 16]>()) }
    }

    /// A history read. `query` is like `last?count=3`.
    pub fn read(&self, stream: &str, partition: u32, query: &str) -> Request<Bytes> {
        let (kind, parameters) = query.split_once('?').unwrap_or((query, ""));
        let signature = self.sign("read", stream, partition, &[kind.to_owned(), canonical(parameters)]);
        self.get(data_path(stream, partition, query), signature)
    }

    /// A read of the partition's totals.
    pub fn summary(&self, stream: &str, partition: u32) -> Request<Bytes> {
        let signature = self.sign("read", stream, partition, &[String::new(), String::new()]);
        self.get(stream_path(stream, "metadata", partition), signature)
    }

    /// `purpose` is `purge` or `stored`.
    pub fn post(&self, purpose: &str, stream: &str, partition: u32, targets: &[(u64, u32)]) -> Request<Bytes> {
        let lines: Vec<_> = targets.iter().map(|(timestamp, sequence)| format!("{timestamp}:{sequence}")).collect();
        let target = |(timestamp, sequence): &(u64, u32)| json!({ "timestamp": timestamp, "sequenceNumber": sequence });
        let body = json!({
            "user": self.key.address().to_string(),
            "issuedAt": self.issued_at,
            "nonce": self.nonce,
            "signature": self.sign(purpose, stream, partition, &lines),
            "targets": targets.iter().map(target).collect::<Value>(),
        });
        let request = Request::post(data_path(stream, partition, purpose)).header(CONTENT_TYPE, "application/json");
        request.body(body.to_string().into()).expect("the path is valid")
    }

    fn get(&self, path: String, signature: String) -> Request<Bytes> {
        Request::get(path)
            .header("x-pombo-user", self.key.address().to_string())
            .header("x-pombo-issued-at", self.issued_at)
            .header("x-pombo-nonce", &self.nonce)
            .header("x-pombo-signature", signature)
            .body(Bytes::new())
            .expect("the path and the nonce are valid")
    }

    fn sign(&self, purpose: &str, stream: &str, partition: u32, lines: &[String]) -> String {
        let Envelope { key, issued_at, nonce } = self;
        let lines = lines.join("\n");
        let text = format!("pombo-storage-node\n{purpose}\n{stream}\n{partition}\n{issued_at}\n{nonce}\n{lines}");
        format!("0x{}", hex::encode(key.sign_hash(&personal_hash(&[text.as_bytes()]))))
    }
}

fn canonical(query: &str) -> String {
    let decode = |text: &str| percent_decode_str(&text.replace('+', " ")).decode_utf8_lossy().into_owned();
    let pairs = query.split('&').filter(|pair| !pair.is_empty()).map(|pair| pair.split_once('=').unwrap_or((pair, "")));
    let mut pairs: Vec<_> = pairs.map(|(name, value)| (decode(name), decode(value))).collect();
    pairs.sort_by(|(one, _), (other, _)| one.encode_utf16().cmp(other.encode_utf16()));
    pairs.iter().map(|(name, value)| format!("{name}={value}")).collect::<Vec<_>>().join("&")
}

impl Member {
    /// `query` is like `last?count=3`.
    pub async fn signed_get(
        &self,
        key: &SigningKey,
        stream: &str,
        partition: u32,
        query: &str,
    ) -> anyhow::Result<Reply> {
        self.send(Protocol::Http1, &Envelope::new(key).read(stream, partition, query)).await
    }

    pub async fn purge(
        &self,
        key: &SigningKey,
        stream: &str,
        partition: u32,
        targets: &[(u64, u32)],
    ) -> anyhow::Result<Reply> {
        self.send(Protocol::Http1, &Envelope::new(key).post("purge", stream, partition, targets)).await
    }

    pub async fn stored(
        &self,
        key: &SigningKey,
        stream: &str,
        partition: u32,
        targets: &[(u64, u32)],
    ) -> anyhow::Result<Reply> {
        self.send(Protocol::Http1, &Envelope::new(key).post("stored", stream, partition, targets)).await
    }
}

impl Reply {
    /// What a purge or `stored` says of each target. Panics unless the status is 200.
    #[track_caller]
    pub fn results(self) -> Vec<String> {
        let body: Value = self.json().expect("the request was refused");
        let results = body["results"].as_array().expect("the body has no results");
        results.iter().map(|target| target["result"].as_str().expect("a target has no result").to_owned()).collect()
    }
}
