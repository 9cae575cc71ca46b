//! Sending transactions, with their cost shown first.
//!
//! Behind a balancer, each request may reach a node that has yet to see our last transaction. Such a node gives a nonce
//! that is used up, and finds that a change cannot be made. So nonces are counted here, an estimate is only a hint, and a
//! change is made when its receipt or its effect shows.

use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use async_trait::async_trait;
use ethers_core::{
    types::{BlockNumber, H160, H256, Signature, TransactionRequest, U256, transaction::eip2718::TypedTransaction},
    utils::format_ether,
};
use ethers_providers::Middleware;
use pombal_proto::{Address, SigningKey, keccak256};
use tokio::time::{Instant, sleep};

use crate::{Change, Contracts, Priority, Public, Registry, Unreachable, change::node_metadata};

const RECEIPT_TIMEOUT: Duration = Duration::from_secs(180);
/// How long a transaction that a node has turned down may still turn out to have been taken by another.
const REJECTED_RECEIPT_TIMEOUT: Duration = Duration::from_secs(10);
const RECEIPT_POLL: Duration = Duration::from_millis(500);
/// An earlier run has sent at most this many transactions that a lagging node may not have seen.
const NONCES_SKIPPED_MAX: usize = 8;
/// Polygon's gas price moves quickly, and an underpriced transaction waits for good.
const MARGIN_PERCENT: u64 = 130;

/// In the chain's native coin.
#[derive(Clone, Debug)]
pub struct Quote {
    /// The most that each change may cost.
    pub costs: Vec<String>,
    pub total: String,
    pub balance: String,
    pub is_affordable: bool,
    /// Of gas. No transaction pays more than has been shown.
    price: U256,
}

impl Quote {
    /// For a registry that charges nothing.
    pub fn free(changes: &[Change]) -> Quote {
        let zero = || "0".to_owned();
        let costs = vec![zero(); changes.len()];
        Quote { costs, total: zero(), balance: zero(), is_affordable: true, price: U256::zero() }
    }
}

/// Told of each change once it is made, with its transaction's hash. That is `None` if there was none to send.
pub type Progress<'a> = &'a (dyn Fn(&Change, Option<&str>) + Sync);

/// The registries, as an account that changes them sees them.
#[async_trait]
pub trait WritableRegistry: Registry {
    /// As the provider has registered them. `None` if it is not registered.
    async fn registered_urls(&self, provider: Address) -> Result<Option<Vec<String>>, Unreachable>;

    async fn quote(&self, account: Address, changes: &[Change]) -> anyhow::Result<Quote>;

    /// In order, and each only once the one before is in a block.
    async fn make(
        &self,
        key: &SigningKey,
        changes: &[Change],
        quote: &Quote,
        progress: Progress<'_>,
    ) -> anyhow::Result<()>;
}

#[async_trait]
impl WritableRegistry for Contracts {
    async fn registered_urls(&self, provider: Address) -> Result<Option<Vec<String>>, Unreachable> {
        Ok(self.node(provider).await?.map(|node| node.urls()))
    }

    async fn quote(&self, account: Address, changes: &[Change]) -> anyhow::Result<Quote> {
        let rpc = self.ethers();
        let price = with_margin(rpc.get_gas_price().await?);
        let balance = rpc.get_balance(H160(account.0), None).await?;
        let mut costs = Vec::new();
        for change in changes {
            let gas = rpc.estimate_gas(&self.request(account, change).into(), None).await;
            costs.push(with_margin(gas.unwrap_or(change.usual_gas().into())).saturating_mul(price));
        }
        let total = costs.iter().fold(U256::zero(), |sum, &cost| sum.saturating_add(cost));
        let costs = costs.into_iter().map(coins).collect();
        Ok(Quote { costs, total: coins(total), balance: coins(balance), is_affordable: balance >= total, price })
    }

    async fn make(
        &self,
        key: &SigningKey,
        changes: &[Change],
        quote: &Quote,
        progress: Progress<'_>,
    ) -> anyhow::Result<()> {
        let mut sender = Sender { contracts: self, key, price: quote.price, next_nonce: U256::zero() };
        for change in changes {
            let hash = sender.carry_out(change).await.with_context(|| format!("cannot {change}"))?;
            progress(change, hash.as_deref());
        }
        Ok(())
    }
}

impl Contracts {
    fn request(&self, account: Address, change: &Change) -> TransactionRequest {
        let (contract, data) = change.encode(&self.settings);
        TransactionRequest::new().from(H160(account.0)).to(H160(contract.0)).data(data)
    }

    /// Whether the chain is as the account's change would leave it.
    pub(crate) async fn shows(&self, account: Address, change: &Change) -> Result<bool, Unreachable> {
        let state = |stream| async move { Ok::<_, Unreachable>(self.stream(stream, Priority::Known).await?.state) };
        let queue_key = &Priority::Known.into();
        Ok(match change {
            Change::Create { stream, .. } => self.exists(stream).await?,
            Change::SetMetadata { stream, metadata } => {
                state(stream).await?.is_some_and(|state| state.metadata.as_ref() == Some(metadata))
            }
            Change::LetAnyoneSubscribe(stream) => state(stream).await?.is_some_and(|it| Public::of(&it).may_subscribe),
            Change::SetPublic(grants) => {
                let mut are_all_set = true;
                for (stream, public) in grants {
                    are_all_set &= state(stream).await?.is_some_and(|state| Public::of(&state) == *public);
                }
                are_all_set
            }
            Change::AddProvider { stream, provider } => self.is_stored_by(stream, *provider, queue_key).await?,
            Change::RemoveProvider { stream, provider } => !self.is_stored_by(stream, *provider, queue_key).await?,
            Change::PublishUrls(urls) => {
                let registered = self.node(account).await?.and_then(|node| serde_json::from_str(&node.metadata).ok());
                registered == Some(node_metadata(urls))
            }
        })
    }
}

fn with_margin(amount: U256) -> U256 {
    amount.saturating_mul(MARGIN_PERCENT.into()) / 100
}

fn coins(amount: U256) -> String {
    format_ether(amount).trim_end_matches('0').trim_end_matches('.').to_owned()
}

/// Sends the changes of one plan, in order.
struct Sender<'a> {
    contracts: &'a Contracts,
    key: &'a SigningKey,
    price: U256,
    /// No lower nonce is free.
    next_nonce: U256,
}

impl Sender<'_> {
    /// Waits until the change is made, and returns its transaction's hash. `None` if an earlier run had done it after all.
    async fn carry_out(&mut self, change: &Change) -> anyhow::Result<Option<String>> {
        let rpc = self.contracts.ethers();
        let account = self.key.address();
        let request = self.contracts.request(account, change).gas(self.gas_for(change).await?).gas_price(self.price);
        let counted = rpc.get_transaction_count(H160(account.0), Some(BlockNumber::Pending.into())).await?;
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
            if self.contracts.shows(account, change).await? {
                // Whether this nonce was free is for the next change's count to say.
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

    async fn gas_for(&self, change: &Change) -> anyhow::Result<U256> {
        let rpc = self.contracts.ethers();
        let account = self.key.address();
        ensure!(rpc.get_gas_price().await? <= self.price, "gas has become dearer than was shown; run this again");
        let gas = match rpc.estimate_gas(&self.contracts.request(account, change).into(), None).await {
            // The node may not have seen the stream created yet.
            Err(_) if change.needs_stream() => change.usual_gas().into(),
            estimate => estimate.map_err(|error| anyhow!("{error}")).context("the chain refuses it")?,
        };
        let gas = with_margin(gas);
        let balance = rpc.get_balance(H160(account.0), None).await?;
        let cost = gas.saturating_mul(self.price);
        ensure!(
            balance >= cost,
            "{account} has {} and this may cost {}; send it more of the native coin of chain {}, and run this again",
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
