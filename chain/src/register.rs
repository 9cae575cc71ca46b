//! The transactions that make a key a storage provider.
//!
//! Behind a balancer, each request may reach a node that has yet to see our last transaction. Such a node gives a nonce
//! that is used up, and finds that a step cannot be made. So nonces are counted here, an estimate is only a hint, and a
//! step is done when its receipt or its effect shows.

use std::time::Duration;

use alloy_sol_types::SolCall;
use anyhow::{Context, anyhow, bail, ensure};
use ethers_core::{
    types::{BlockNumber, H160, H256, Signature, TransactionRequest, U256, transaction::eip2718::TypedTransaction},
    utils::format_ether,
};
use ethers_providers::Middleware;
use pombal_proto::{Address, SigningKey, keccak256};
use tokio::time::{Instant, sleep};

use crate::{Contracts, Priority, abi, assignments_stream, registry::ASSIGNMENTS_PATH};

const RECEIPT_TIMEOUT: Duration = Duration::from_secs(180);
/// How long a transaction that a node has turned down may still turn out to have been taken by another.
const REJECTED_RECEIPT_TIMEOUT: Duration = Duration::from_secs(10);
const RECEIPT_POLL: Duration = Duration::from_millis(500);
/// An earlier run has sent at most this many transactions that a lagging node may not have seen.
const NONCES_SKIPPED_MAX: usize = 3;
/// Polygon's gas price moves quickly, and an underpriced transaction waits for good.
const MARGIN_PERCENT: u64 = 130;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum StepKind {
    CreateStream,
    OpenStream,
    PublishUrls,
}

/// In the chain's native coin.
pub struct Quote {
    /// The most that each step may cost.
    pub costs: Vec<String>,
    pub total: String,
    pub balance: String,
    pub is_affordable: bool,
    pub price: GasPrice,
}

/// What the operator has been shown. No transaction pays more.
#[derive(Clone, Copy)]
pub struct GasPrice(U256);

pub struct Step {
    pub description: String,
    pub kind: StepKind,
    contract: Address,
    data: Vec<u8>,
}

/// What is still to be done. The node record comes last, since it is what lets others assign streams to us.
pub async fn plan(contracts: &Contracts, provider: Address, urls: &[&str]) -> anyhow::Result<Vec<Step>> {
    let streams = contracts.settings.stream_registry;
    let nodes = contracts.settings.node_registry;
    let stream = assignments_stream(provider);
    let mut steps = Vec::new();

    let exists = contracts.exists(&stream).await?;
    if !exists {
        let call = abi::createStreamCall { path: ASSIGNMENTS_PATH.into(), metadata: r#"{"partitions":1}"#.into() };
        steps.push(Step {
            description: format!("create the stream {stream}"),
            kind: StepKind::CreateStream,
            contract: streams,
            data: call.abi_encode(),
        });
    }

    // A deleted stream still reports its old grants, which creating it again voids.
    let is_public = abi::hasPublicPermissionCall { id: stream.to_string(), permission: abi::SUBSCRIBE };
    if !exists || !contracts.view(streams, is_public, &Priority::Known.into()).await? {
        steps.push(Step {
            description: "let anyone subscribe to it".into(),
            kind: StepKind::OpenStream,
            contract: streams,
            data: abi::grantPublicPermissionCall { id: stream.to_string(), permission: abi::SUBSCRIBE }.abi_encode(),
        });
    }

    let registered = contracts.node(provider).await?.and_then(|node| serde_json::from_str(&node.metadata).ok());
    let metadata = serde_json::json!({ "urls": urls });
    if registered.as_ref() != Some(&metadata) {
        steps.push(Step {
            description: format!("publish the URLs {}", urls.join(", ")),
            kind: StepKind::PublishUrls,
            contract: nodes,
            data: abi::createOrUpdateNodeSelfCall { metadata: metadata.to_string() }.abi_encode(),
        });
    }
    Ok(steps)
}

/// As the provider has registered them. `None` if it is not registered.
pub async fn registered_urls(contracts: &Contracts, provider: Address) -> anyhow::Result<Option<Vec<String>>> {
    Ok(contracts.node(provider).await?.map(|node| node.urls()))
}

fn with_margin(amount: U256) -> U256 {
    amount.saturating_mul(MARGIN_PERCENT.into()) / 100
}

fn coins(amount: U256) -> String {
    format_ether(amount).trim_end_matches('0').trim_end_matches('.').to_owned()
}

impl Step {
    fn request(&self, provider: Address) -> TransactionRequest {
        TransactionRequest::new().from(H160(provider.0)).to(H160(self.contract.0)).data(self.data.clone())
    }

    /// Stands in for an estimate that fails.
    fn usual_gas(&self) -> U256 {
        match self.kind {
            StepKind::CreateStream => 420_000.into(),
            StepKind::OpenStream | StepKind::PublishUrls => 150_000.into(),
        }
    }
}

pub async fn quote(contracts: &Contracts, provider: Address, steps: &[Step]) -> anyhow::Result<Quote> {
    let rpc = contracts.ethers();
    let price = with_margin(rpc.get_gas_price().await?);
    let balance = rpc.get_balance(H160(provider.0), None).await?;
    let mut costs = Vec::new();
    for step in steps {
        let gas = rpc.estimate_gas(&step.request(provider).into(), None).await.unwrap_or(step.usual_gas());
        costs.push(with_margin(gas).saturating_mul(price));
    }
    let total = costs.iter().fold(U256::zero(), |sum, &cost| sum.saturating_add(cost));
    let costs = costs.into_iter().map(coins).collect();
    let is_affordable = balance >= total;
    Ok(Quote { costs, total: coins(total), balance: coins(balance), is_affordable, price: GasPrice(price) })
}

/// Sends the steps of one plan, in order.
pub struct Sender<'a> {
    contracts: &'a Contracts,
    key: &'a SigningKey,
    urls: &'a [&'a str],
    price: U256,
    /// No lower nonce is free.
    next_nonce: U256,
}

impl<'a> Sender<'a> {
    pub fn new(contracts: &'a Contracts, key: &'a SigningKey, urls: &'a [&'a str], price: GasPrice) -> Sender<'a> {
        Sender { contracts, key, urls, price: price.0, next_nonce: U256::zero() }
    }

    /// Waits until the step is done, and returns its transaction's hash. `None` if an earlier run had done it after all.
    pub async fn carry_out(&mut self, step: &Step) -> anyhow::Result<Option<String>> {
        let rpc = self.contracts.ethers();
        let provider = self.key.address();
        let request = step.request(provider).gas(self.gas_for(step).await?).gas_price(self.price);
        let counted = rpc.get_transaction_count(H160(provider.0), Some(BlockNumber::Pending.into())).await?;
        self.next_nonce = self.next_nonce.max(counted);

        for _ in 0..=NONCES_SKIPPED_MAX {
            let raw = self.sign(request.clone().nonce(self.next_nonce));
            self.next_nonce += U256::one();
            let hash = H256(keccak256(&raw));
            let rejection = rpc.send_raw_transaction(raw).await.err().map(|error| error.to_string());
            // RPCs have no codes for these.
            let says = |words: &str| rejection.as_ref().is_some_and(|text| text.to_lowercase().contains(words));
            let is_taken =
                rejection.is_none() || ["already known", "known transaction", "already imported"].into_iter().any(says);
            if self.is_mined(hash, if is_taken { RECEIPT_TIMEOUT } else { REJECTED_RECEIPT_TIMEOUT }).await? {
                return Ok(Some(format!("{hash:#x}")));
            }
            if !plan(self.contracts, provider, self.urls).await?.iter().any(|left| left.kind == step.kind) {
                // Whether this nonce was free is for the next step's count to say.
                self.next_nonce -= U256::from(u8::from(!says("nonce too low")));
                return Ok(None);
            }
            ensure!(
                !is_taken,
                "transaction {hash:#x} is not mined after {RECEIPT_TIMEOUT:?}; run this again once it is"
            );
            if !says("nonce too low") {
                bail!("{}; run this again to go on from here", rejection.unwrap_or_default());
            }
        }
        bail!("the RPC finds every nonce too low; if something else is using this key, stop it, and run this again")
    }

    async fn gas_for(&self, step: &Step) -> anyhow::Result<U256> {
        let rpc = self.contracts.ethers();
        let provider = self.key.address();
        ensure!(rpc.get_gas_price().await? <= self.price, "gas has become dearer than was shown; run this again");
        let gas = match rpc.estimate_gas(&step.request(provider).into(), None).await {
            // Only this step depends on another, and the node may not have seen the stream created yet.
            Err(_) if step.kind == StepKind::OpenStream => step.usual_gas(),
            estimate => estimate.map_err(|error| anyhow!("{error}")).context("the chain refuses it")?,
        };
        let gas = with_margin(gas);
        let balance = rpc.get_balance(H160(provider.0), None).await?;
        let cost = gas.saturating_mul(self.price);
        ensure!(
            balance >= cost,
            "{provider} has {} and this may cost {}; send it more of the native coin of chain {}, and run this again",
            coins(balance),
            coins(cost),
            self.contracts.settings.chain_id,
        );
        Ok(gas)
    }

    fn sign(&self, request: TransactionRequest) -> ethers_core::types::Bytes {
        let chain_id = self.contracts.settings.chain_id;
        let transaction: TypedTransaction = request.chain_id(chain_id).into();
        let signature = self.key.sign_hash(&transaction.sighash().0);
        transaction.rlp_signed(&Signature {
            r: U256::from_big_endian(&signature[..32]),
            s: U256::from_big_endian(&signature[32..64]),
            // EIP-155.
            v: chain_id.saturating_mul(2).saturating_add(35 + u64::from(signature[64] - 27)),
        })
    }

    async fn is_mined(&self, hash: H256, timeout: Duration) -> anyhow::Result<bool> {
        let deadline = Instant::now() + timeout;
        while Instant::now() < deadline {
            if let Ok(Some(receipt)) = self.contracts.ethers().get_transaction_receipt(hash).await {
                ensure!(receipt.status == Some(1.into()), "transaction {hash:#x} was mined and failed; run this again");
                return Ok(true);
            }
            sleep(RECEIPT_POLL).await;
        }
        Ok(false)
    }
}
