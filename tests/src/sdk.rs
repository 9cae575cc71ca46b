//! The unmodified Streamr SDK, in a Node.js process that runs `testbed/driver.js`.

use std::{path::Path, sync::Arc, time::Duration};

use bytes::Bytes;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use crate::{driver::Driver, free_port};

#[derive(Clone)]
pub struct Sdk(Arc<Driver>);

/// A funded account. Both fields are lower-case hex with `0x`.
#[derive(Clone, Debug, Deserialize)]
pub struct Account {
    pub key: String,
    pub address: String,
}

#[derive(Clone, Copy, Debug, Serialize)]
#[serde(tag = "kind", content = "key")]
pub enum Identity<'a> {
    /// By its private key.
    Ethereum(&'a str),
    MlDsa87,
    P256,
}

/// Whether a client accepts connections. Two that do not would need WebRTC, which fails on loopback alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Server {
    Own,
    None,
}

#[derive(Clone, Copy, Debug, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Permission {
    Publish,
    Subscribe,
}

#[derive(Clone, Copy, Debug, Serialize)]
#[serde(untagged)]
pub enum Who<'a> {
    Everyone,
    User(&'a str),
}

/// A message as the SDK sent or received it.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Published {
    /// The encoded message.
    pub hex: String,
    pub timestamp: u64,
    pub sequence_number: u32,
    pub publisher_id: String,
    pub msg_chain_id: String,
    pub signature_type: u8,
}

/// A message that is signed and sent without the checks that the SDK makes before it publishes.
#[derive(Clone, Debug, Serialize)]
pub struct Forgery<'a> {
    pub key: &'a str,
    pub stream: &'a str,
    /// The partition that the message names. It travels in partition 0 regardless.
    pub partition: u32,
    /// Who it claims to be from.
    pub publisher: &'a str,
    pub erc1271: bool,
    pub content: Value,
}

/// One `StreamrClient`. It joins the network when it first needs to.
pub struct Client {
    sdk: Sdk,
    index: usize,
    pub user_id: String,
}

impl Sdk {
    pub(crate) fn spawn(folder: &Path, ca_file: &Path) -> anyhow::Result<Sdk> {
        Ok(Sdk(Arc::new(Driver::spawn("driver.js", folder, &folder.join("sdk.log"), ca_file)?)))
    }

    pub(crate) async fn call<T: DeserializeOwned>(&self, op: &str, args: Value) -> T {
        self.0.call(op, args).await
    }

    /// The configuration of a client without a server, less its `auth`.
    pub async fn config(&self) -> Value {
        self.call("config", json!({})).await
    }

    pub async fn new_account(&self) -> Account {
        self.call("newAccount", json!({})).await
    }

    pub async fn transaction_count(&self, address: &str) -> u64 {
        self.call("transactionCount", json!({ "address": address })).await
    }

    /// The address of a new ERC-1271 account that accepts `signer` and nobody else.
    pub async fn deploy_contract_account(&self, signer: &str) -> String {
        self.call("deployContractAccount", json!({ "signer": signer })).await
    }

    /// The address of a new contract from the testbed's Solidity files.
    pub(crate) async fn deploy(&self, sender: &Account, name: &str, args: Value) -> String {
        self.call("deploy", json!({ "key": sender.key, "name": name, "args": args })).await
    }

    /// Returns once the transaction is in a block. `signature` is like `mint(address,uint256)`.
    pub(crate) async fn transact(&self, sender: &Account, to: &str, signature: &str, args: Value) {
        self.call("transact", json!({ "key": sender.key, "to": to, "signature": signature, "args": args })).await
    }

    /// The same for many argument lists, all in one block.
    pub(crate) async fn transact_at_once(&self, sender: &Account, to: &str, signature: &str, calls: Vec<Value>) {
        self.call("transactAtOnce", json!({ "key": sender.key, "to": to, "signature": signature, "calls": calls }))
            .await
    }

    async fn rpc(&self, method: &str, params: Value) -> Value {
        self.call("rpc", json!({ "method": method, "params": params })).await
    }

    pub async fn fund(&self, address: &str) {
        self.rpc("anvil_setBalance", json!([address, format!("{:#x}", 10u64.pow(18))])).await;
    }

    /// Adds empty blocks.
    pub async fn mine(&self, blocks: u64) {
        self.rpc("anvil_mine", json!([blocks])).await;
    }

    /// Adds a block every second from now on. Otherwise the chain grows only by transactions, and its head ages.
    pub async fn keep_mining(&self) {
        self.keep_mining_every(Duration::from_secs(1)).await
    }

    pub async fn keep_mining_every(&self, interval: Duration) {
        self.call("keepMining", json!({ "millis": interval.as_millis() as u64 })).await
    }

    /// Moves the chain's clock ahead, and adds a block that shows it.
    pub async fn skip_time(&self, time: Duration) {
        self.rpc("evm_increaseTime", json!([time.as_secs()])).await;
        self.mine(1).await;
    }

    pub async fn client(&self, identity: Identity<'_>, server: Server) -> Client {
        let port = (server == Server::Own).then(free_port);
        let (index, user_id) = self.call("newClient", json!({ "identity": identity, "port": port })).await;
        Client { sdk: self.clone(), index, user_id }
    }

    /// A new funded account and its client.
    pub async fn user(&self, server: Server) -> (Account, Client) {
        let account = self.new_account().await;
        let client = self.client(Identity::Ethereum(&account.key), server).await;
        (account, client)
    }

    /// How many times a second the SDK's validator checks this message's signature.
    pub async fn validations_per_second(&self, message: &[u8], time: Duration) -> f64 {
        self.call("validationRate", json!({ "hex": hex::encode(message), "millis": time.as_millis() as u64 })).await
    }

    pub async fn registered_urls(&self, provider: &str) -> Vec<String> {
        self.call("registeredUrls", json!({ "provider": provider })).await
    }

    /// `resend` by a new client, which has cached no URL. The SDK checks each message's signature and permission.
    pub async fn resend(&self, stream: &str, partition: u32, options: Value) -> Vec<Published> {
        self.call("resend", json!({ "stream": stream, "partition": partition, "options": options })).await
    }

    /// The same, but a provider's refusal is an error.
    pub async fn try_resend(&self, stream: &str, partition: u32, options: Value) -> Result<Vec<Published>, String> {
        self.call("tryResend", json!({ "stream": stream, "partition": partition, "options": options })).await
    }

    /// What a new subscriber delivers when just these two messages of one chain reach it live.
    pub async fn fill_gap(&self, before: &Published, after: &Published) -> Vec<Published> {
        self.call("fillGap", json!({ "before": before.hex, "after": after.hex, "port": free_port() })).await
    }
}

impl Client {
    async fn call<T: DeserializeOwned>(&self, op: &str, mut args: Value) -> T {
        args["client"] = self.index.into();
        self.sdk.call(op, args).await
    }

    /// Returns the id of a stream that only its creator may use.
    pub async fn create_stream(&self, path: &str, metadata: Value) -> String {
        self.call("createStream", json!({ "path": path, "metadata": metadata })).await
    }

    /// Returns the id of a stream of one partition that everyone may read.
    pub async fn create_public_stream(&self, path: &str) -> String {
        let stream = self.create_stream(path, json!({ "partitions": 1 })).await;
        self.grant(&stream, Who::Everyone, Permission::Subscribe).await;
        stream
    }

    pub async fn set_metadata(&self, stream: &str, metadata: Value) {
        self.call("setMetadata", json!({ "stream": stream, "metadata": metadata })).await
    }

    pub async fn grant(&self, stream: &str, who: Who<'_>, permission: Permission) {
        self.call("grant", json!({ "stream": stream, "user": who, "permission": permission })).await
    }

    pub async fn revoke(&self, stream: &str, who: Who<'_>, permission: Permission) {
        self.call("revoke", json!({ "stream": stream, "user": who, "permission": permission })).await
    }

    /// `addToStorageNode` with `wait: true`: returns once the provider has acknowledged every partition.
    pub async fn assign(&self, stream: &str, provider: &str) {
        self.call("addToStorageNode", json!({ "stream": stream, "provider": provider, "wait": true })).await
    }

    /// Only the transaction.
    pub async fn assign_without_waiting(&self, stream: &str, provider: &str) {
        self.call("addToStorageNode", json!({ "stream": stream, "provider": provider, "wait": false })).await
    }

    pub async fn publish(&self, stream: &str, partition: u32, content: Value) -> Published {
        self.call("publish", json!({ "stream": stream, "partition": partition, "content": content })).await
    }

    /// Publishes in partition 0 on behalf of an ERC-1271 account.
    pub async fn publish_as(&self, contract: &str, stream: &str, content: Value) -> Published {
        self.call("publish", json!({ "stream": stream, "partition": 0, "content": content, "contract": contract }))
            .await
    }

    /// Subscribes to partition 0, and returns once there is a neighbour.
    pub async fn subscribe(&self, stream: &str) {
        self.call("subscribe", json!({ "stream": stream })).await
    }

    /// The content of every message that its subscriptions have delivered.
    pub async fn delivered(&self) -> Vec<Value> {
        self.call("delivered", json!({})).await
    }

    /// Subscribes to a partition, for [`Client::next_pombo`].
    pub async fn listen(&self, stream: &str, partition: u32) {
        self.call("listen", json!({ "stream": stream, "partition": partition })).await
    }

    /// The next row's `author` and `message`, as JavaScript reads them. `secret` has a `password`, an inbox's `key`, or nothing.
    pub async fn next_pombo(&self, secret: Value) -> Value {
        let next = async || {
            self.call::<Option<Value>>("nextPombo", secret.clone()).await.ok_or(anyhow::anyhow!("nothing has come"))
        };
        crate::eventually("the SDK delivers a message", next).await
    }

    /// Publishes as JavaScript writes it. `secret` has a `password`, the public key to seal it `to`, or nothing.
    pub async fn send_pombo(&self, from: &Account, stream: &str, partition: u32, message: Value, mut secret: Value) {
        let args = json!({ "key": from.key, "stream": stream, "partition": partition, "message": message });
        args.as_object().into_iter().flatten().for_each(|(name, value)| secret[name] = value.clone());
        self.call("sendPombo", secret).await
    }

    /// Enters the network, which it otherwise does when it first publishes.
    pub async fn connect(&self) {
        self.call("connect", json!({})).await
    }

    /// Publishes in partitions 0 to `count` - 1 at the same moment.
    pub async fn publish_in_all(&self, stream: &str, count: u32) -> Vec<Published> {
        self.call("publishInAll", json!({ "stream": stream, "count": count })).await
    }

    pub async fn inject(&self, forgery: Forgery<'_>) -> Published {
        self.call("inject", json!({ "draft": forgery, "via": 0 })).await
    }
}

impl Published {
    pub fn bytes(&self) -> Bytes {
        hex::decode(&self.hex).expect("the driver writes hex").into()
    }

    /// Its place, as the options of a resend name it.
    pub fn position(&self) -> Value {
        json!({ "timestamp": self.timestamp, "sequenceNumber": self.sequence_number })
    }
}

impl<'a> Forgery<'a> {
    /// A properly signed message for partition 0, to be spoiled by changing fields.
    pub fn by(signer: &'a Account, stream: &'a str, content: Value) -> Forgery<'a> {
        Forgery { key: &signer.key, stream, partition: 0, publisher: &signer.address, erc1271: false, content }
    }
}
