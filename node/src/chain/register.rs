//! The transactions that make a key a storage provider.

use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use ethers_core::{
    abi::Token,
    types::{BlockNumber, H160, Signature, TransactionRequest, U256, transaction::eip2718::TypedTransaction},
    utils::format_ether,
};
use ethers_providers::Middleware;
use pombal_proto::{Address, SigningKey, keccak256};
use tokio::time::Instant;

use super::{ASSIGNMENTS_PATH, Contracts, abi, assignments_stream};

const RECEIPT_PATIENCE: Duration = Duration::from_secs(180);
const RECEIPT_POLL: Duration = Duration::from_millis(500);
/// Polygon's gas price moves quickly, and an underpriced transaction waits for good.
const MARGIN_PERCENT: u64 = 130;

/// Ample for any of the steps. It stands in for an estimate that fails because an earlier step is not done yet.
const GAS_GUESS: u64 = 150_000;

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
    let (streams, nodes) = (contracts.settings.stream_registry, contracts.settings.node_registry);
    let stream = assignments_stream(provider);
    let mut steps = Vec::new();

    let exists = contracts.exists(&stream, BlockNumber::Latest).await?;
    if !exists {
        let arguments = [abi::string(ASSIGNMENTS_PATH), abi::string(r#"{"partitions":1}"#)];
        let data = abi::call("createStream(string,string)", &arguments);
        steps.push(Step {
            description: format!("create the stream {stream}"),
            kind: StepKind::CreateStream,
            contract: streams,
            data,
        });
    }

    // A deleted stream still reports its old grants, which creating it again voids.
    let subscribe = [abi::string(&stream), Token::Uint(abi::SUBSCRIBE.into())];
    let is_public =
        contracts.view(streams, "hasPublicPermission(string,uint8)", &subscribe, BlockNumber::Latest).await?;
    if !exists || !abi::boolean(&is_public)? {
        let data = abi::call("grantPublicPermission(string,uint8)", &subscribe);
        steps.push(Step {
            description: "let anyone subscribe to it".into(),
            kind: StepKind::OpenStream,
            contract: streams,
            data,
        });
    }

    let registered = node_metadata(contracts, provider).await?;
    let metadata = serde_json::json!({ "urls": urls });
    if serde_json::from_str::<serde_json::Value>(&registered).ok().as_ref() != Some(&metadata) {
        let data = abi::call("createOrUpdateNodeSelf(string)", &[abi::string(metadata)]);
        steps.push(Step {
            description: format!("publish the URLs {}", urls.join(", ")),
            kind: StepKind::PublishUrls,
            contract: nodes,
            data,
        });
    }
    Ok(steps)
}

/// As the provider has registered them. `None` if it is not registered.
pub async fn registered_urls(contracts: &Contracts, provider: Address) -> anyhow::Result<Option<Vec<String>>> {
    let metadata = node_metadata(contracts, provider).await?;
    Ok((!metadata.is_empty()).then(|| super::providers::urls_in(&metadata)))
}

/// Empty if the provider is not registered.
async fn node_metadata(contracts: &Contracts, provider: Address) -> anyhow::Result<String> {
    let nodes = contracts.settings.node_registry;
    let node = contracts.view(nodes, "getNode(address)", &[abi::address(provider)], BlockNumber::Latest).await?;
    Ok(abi::node_metadata(&node)?)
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
}

pub async fn quote(contracts: &Contracts, provider: Address, steps: &[Step]) -> anyhow::Result<Quote> {
    let rpc = &contracts.rpc;
    let (price, balance) = (with_margin(rpc.get_gas_price().await?), rpc.get_balance(H160(provider.0), None).await?);
    let mut costs = Vec::new();
    for step in steps {
        let gas = rpc.estimate_gas(&step.request(provider).into(), None).await.unwrap_or(GAS_GUESS.into());
        costs.push(with_margin(gas).saturating_mul(price));
    }
    let total = costs.iter().fold(U256::zero(), |sum, &cost| sum.saturating_add(cost));
    let (costs, is_affordable) = (costs.into_iter().map(coins).collect(), balance >= total);
    Ok(Quote { costs, total: coins(total), balance: coins(balance), is_affordable, price: GasPrice(price) })
}

/// Sends the step's transaction, waits until it is mined, and returns its hash.
pub async fn carry_out(
    contracts: &Contracts,
    key: &SigningKey,
    step: &Step,
    GasPrice(price): GasPrice,
) -> anyhow::Result<String> {
    let (rpc, chain_id, provider) = (&contracts.rpc, contracts.settings.chain_id, key.address());
    let sender = H160(provider.0);
    let request = step.request(provider);

    ensure!(rpc.get_gas_price().await? <= price, "gas has become dearer than was shown; run this again");
    let balance = rpc.get_balance(sender, None).await?;
    let fund = format!("send it some of the native coin of chain {chain_id} (0.1 is plenty) and run this again");
    let gas = with_margin(rpc.estimate_gas(&request.clone().into(), None).await.context("the chain refuses it")?);
    let cost = gas.saturating_mul(price);
    ensure!(balance >= cost, "{provider} has {} and this may cost {}; {fund}", coins(balance), coins(cost));

    let nonce = rpc.get_transaction_count(sender, Some(BlockNumber::Pending.into())).await?;
    let transaction: TypedTransaction = request.gas(gas).gas_price(price).nonce(nonce).chain_id(chain_id).into();
    let signature = key.sign_hash(&transaction.sighash().0);
    let raw = transaction.rlp_signed(&Signature {
        r: U256::from_big_endian(&signature[..32]),
        s: U256::from_big_endian(&signature[32..64]),
        // EIP-155.
        v: chain_id.saturating_mul(2).saturating_add(35 + u64::from(signature[64] - 27)),
    });
    let hash = keccak256(&raw);
    let name = format!("0x{}", hex::encode(hash));
    rpc.send_raw_transaction(raw).await.map_err(|error| anyhow!("{error}; run this again to go on from here"))?;

    let deadline = Instant::now() + RECEIPT_PATIENCE;
    while Instant::now() < deadline {
        if let Ok(Some(receipt)) = rpc.get_transaction_receipt(hash).await {
            ensure!(receipt.status == Some(1.into()), "transaction {name} was mined and failed; run this again");
            return Ok(name);
        }
        tokio::time::sleep(RECEIPT_POLL).await;
    }
    bail!("transaction {name} is not mined after {RECEIPT_PATIENCE:?}; run this again once it is")
}
