//! The real registries, through ethers-providers.

use std::{
    sync::atomic::{AtomicU64, Ordering},
    time::Duration,
};

use anyhow::bail;
use async_trait::async_trait;
use bytes::Bytes;
use ethers_core::{
    abi::Token,
    types::{BlockNumber, Filter, H160, H256, Log, TransactionRequest},
};
use ethers_providers::{Middleware, Provider, ProviderError, RpcError};
use pombal_proto::{Address, StreamId};
use tokio::time::{Instant, timeout_at};

use super::{
    At, Event, Head, Question, Registry, StreamState, Subject, Unreachable, Until, abi, forever_if,
    rpc::{Failure, Sighting, Transport},
};
use crate::{config, policy::model::Gate};

/// Ample for a gate that asks a token, and too little for a hostile contract to tie up the RPC.
const STRANGERS_GAS_MAX: u64 = 1_000_000;
const IS_VALID_SIGNATURE: &str = "isValidSignature(bytes32,bytes)";
/// What a user holds in their own right, without what the public holds.
const OWN_PERMISSIONS: &str = "getDirectPermissionsForUserId(string,bytes)";
const START_CHECK_PATIENCE: Duration = Duration::from_secs(2);

pub struct Contracts {
    pub(super) rpc: Provider<Transport>,
    pub(super) settings: config::Chain,
    provider: Address,
    highest_block: AtomicU64,
    /// How many blocks the RPC has been willing to search at once, for each kind of search.
    events_span: AtomicU64,
    assignments_span: AtomicU64,
}

impl From<ProviderError> for Unreachable {
    fn from(error: ProviderError) -> Unreachable {
        Unreachable(error.to_string())
    }
}

impl Contracts {
    pub fn new(settings: config::Chain, provider: Address) -> anyhow::Result<Contracts> {
        let transport = Transport::new(
            settings.rpc_urls.clone(),
            settings.chain_id,
            settings.max_head_age,
            crate::tls::client(None)?,
        );
        Ok(Contracts {
            rpc: Provider::new(transport),
            settings,
            provider,
            highest_block: AtomicU64::new(0),
            events_span: AtomicU64::new(u32::MAX.into()),
            assignments_span: AtomicU64::new(u32::MAX.into()),
        })
    }

    /// Fails if the chain contradicts the settings. Silence does not: a member must be able to start in an outage.
    pub async fn check_settings(&self) -> anyhow::Result<()> {
        let deadline = Instant::now() + START_CHECK_PATIENCE;
        if let Some(failure) = self.rpc.as_ref().wrong_chain(deadline).await {
            bail!("{failure}; correct chain.rpc_urls or chain.chain_id");
        }
        for (key, contract) in [
            ("chain.stream_registry", self.settings.stream_registry),
            ("chain.storage_registry", self.settings.storage_registry),
            ("chain.node_registry", self.settings.node_registry),
        ] {
            if let Ok(Ok(code)) = timeout_at(deadline, self.rpc.get_code(H160(contract.0), None)).await
                && code.is_empty()
            {
                bail!("there is no contract at {contract} on chain {}; correct {key}", self.settings.chain_id);
            }
        }
        Ok(())
    }

    /// Each RPC URL's host, and what came of asking it alone.
    pub async fn probe(&self) -> Vec<(String, Result<Sighting, Failure>)> {
        self.rpc.as_ref().probe().await
    }

    /// Calls a registry's view. None that we use reverts for a stream that exists.
    pub(super) async fn view(
        &self,
        contract: Address,
        function: &str,
        arguments: &[Token],
        block: impl Into<BlockNumber>,
    ) -> Result<Bytes, ProviderError> {
        let call = TransactionRequest::new().to(H160(contract.0)).data(abi::call(function, arguments));
        Ok(self.rpc.call(&call.into(), Some(block.into().into())).await?.0)
    }

    pub(super) async fn exists(&self, stream: &StreamId, block: impl Into<BlockNumber>) -> Result<bool, Unreachable> {
        abi::boolean(&self.view(self.settings.stream_registry, "exists(string)", &[abi::string(stream)], block).await?)
    }

    pub(super) async fn is_stored_by(
        &self,
        stream: &StreamId,
        provider: Address,
        block: impl Into<BlockNumber>,
    ) -> Result<bool, Unreachable> {
        let arguments = [abi::string(stream), abi::address(provider)];
        abi::boolean(
            &self.view(self.settings.storage_registry, "isStorageNodeOf(string,address)", &arguments, block).await?,
        )
    }

    /// The first word that a stranger's contract answers. `None` if it fails, or has no code.
    async fn word(
        &self,
        contract: Address,
        function: &str,
        arguments: &[Token],
        block: BlockNumber,
    ) -> Result<Option<H256>, Unreachable> {
        let call =
            TransactionRequest::new().to(H160(contract.0)).gas(STRANGERS_GAS_MAX).data(abi::call(function, arguments));
        match self.rpc.call(&call.into(), Some(block.into())).await {
            Ok(answer) => Ok(answer.first_chunk().copied().map(H256)),
            Err(error) if error.is_error_response() => Ok(None),
            Err(error) => Err(error.into()),
        }
    }

    /// RPCs cap searches in many ways and words, so any failure halves the span, and success slowly widens it again.
    async fn search(
        &self,
        filter: Filter,
        span: &AtomicU64,
        mut from: u64,
        to: u64,
    ) -> Result<Vec<Event>, Unreachable> {
        let mut events = Vec::new();
        while from <= to {
            let allowed = span.load(Ordering::Relaxed);
            let blocks = allowed.min(to - from + 1);
            match self.rpc.get_logs(&filter.clone().from_block(from).to_block(from + blocks - 1)).await {
                Ok(logs) => {
                    events.extend(logs.iter().filter_map(|log| self.event(log)));
                    from += blocks;
                    span.fetch_max(blocks + blocks / 8 + 1, Ordering::Relaxed);
                }
                Err(_) if blocks > 1 => {
                    // Unless nothing is answered at all: an outage is not to be waited out once for each halving.
                    self.head().await?;
                    span.store(blocks / 2, Ordering::Relaxed);
                }
                Err(error) => return Err(error.into()),
            }
        }
        Ok(events)
    }

    fn provider_topic(&self) -> H256 {
        H160(self.provider.0).into()
    }

    fn event(&self, log: &Log) -> Option<Event> {
        let is_about_us = log.topics.get(1) == Some(&self.provider_topic());
        let subject = match Address(log.address.0) {
            contract if contract == self.settings.stream_registry => Subject::Stream(abi::stream_id(&log.data)?),
            _ if !is_about_us => return None,
            contract if contract == self.settings.storage_registry => Subject::Assignment(abi::stream_id(&log.data)?),
            _ => Subject::Registration,
        };
        Some(Event { block: log.block_number?.as_u64(), block_hash: log.block_hash?.0, subject })
    }
}

#[async_trait]
impl Registry for Contracts {
    fn first_block(&self) -> u64 {
        self.settings.from_block
    }

    async fn head(&self) -> Result<Head, Unreachable> {
        let block = self.rpc.get_block(BlockNumber::Latest).await?.unwrap_or_default();
        let (Some(number), Some(hash)) = (block.number, block.hash) else {
            return Err(Unreachable("the RPC has no newest block".into()));
        };
        if self.rpc.as_ref().is_too_old(block.timestamp.low_u64()) {
            self.rpc.as_ref().doubt_heads();
            return Err(Unreachable("the RPC's newest block is older than chain.max_head_age".into()));
        }
        if self.highest_block.fetch_max(number.as_u64(), Ordering::Relaxed) > number.as_u64() {
            // It lags behind one that we have used before.
            self.rpc.as_ref().rotate();
        }
        Ok(Head { number: number.as_u64(), hash: hash.0, timestamp: block.timestamp.low_u64() })
    }

    async fn events(&self, from: u64, to: u64) -> Result<Vec<Event>, Unreachable> {
        let config::Chain { stream_registry, storage_registry, node_registry, .. } = self.settings;
        let contracts = [stream_registry, storage_registry, node_registry].map(|contract| H160(contract.0));
        let events =
            [abi::ADDED, abi::REMOVED, abi::NODE_UPDATED, abi::NODE_REMOVED].into_iter().chain(abi::STREAM_EVENTS);
        let filter = Filter::new().address(contracts.to_vec()).topic0(events.map(abi::topic).collect::<Vec<_>>());
        self.search(filter, &self.events_span, from, to).await
    }

    async fn assignments(&self, from: u64, to: u64) -> Result<Vec<Event>, Unreachable> {
        let filter = Filter::new()
            .address(H160(self.settings.storage_registry.0))
            .topic0([abi::ADDED, abi::REMOVED].map(abi::topic).to_vec())
            .topic1(self.provider_topic());
        self.search(filter, &self.assignments_span, from, to).await
    }

    async fn stream(&self, stream: &StreamId, block: u64) -> Result<Option<StreamState>, Unreachable> {
        let Some(metadata) = self.metadata(stream, block).await? else { return Ok(None) };
        let with_everyone = [abi::string(stream), Token::Bytes(vec![0; 20])];
        let public = async {
            abi::permission(&self.view(self.settings.stream_registry, OWN_PERMISSIONS, &with_everyone, block).await?)
        };
        let (assigned, public) = tokio::try_join!(self.is_stored_by(stream, self.provider, block), public)?;
        let (public_publish_until, public_subscribe_until) = (public.publish_until, public.subscribe_until);
        Ok(Some(StreamState { metadata, assigned, public_publish_until, public_subscribe_until }))
    }

    async fn metadata(&self, stream: &StreamId, block: u64) -> Result<Option<String>, Unreachable> {
        // Asked apart, because some RPCs drop the reason of the revert that would tell us.
        if !self.exists(stream, block).await? {
            return Ok(None);
        }
        let id = [abi::string(stream)];
        abi::text(&self.view(self.settings.stream_registry, "getStreamMetadata(string)", &id, block).await?).map(Some)
    }

    async fn block_time(&self, block: u64) -> Result<u64, Unreachable> {
        let found = self.rpc.get_block(block).await?;
        Ok(found.ok_or_else(|| Unreachable(format!("the RPC does not have block {block}")))?.timestamp.low_u64())
    }

    async fn ask(&self, question: &Question, at: At) -> Result<Until, Unreachable> {
        let block = match at {
            At::Latest => BlockNumber::Latest,
            At::Block(number) => number.into(),
        };
        let permission = async |function, stream: &StreamId, user: &[u8]| {
            let arguments = [abi::string(stream), Token::Bytes(user.to_vec())];
            match self.view(self.settings.stream_registry, function, &arguments, block).await {
                Ok(permission) => abi::permission(&permission),
                // The stream has been deleted.
                Err(error) if error.is_error_response() => Ok(abi::Permission::default()),
                Err(error) => Err(error.into()),
            }
        };
        let flag = async |gate: &Address, function, user: &Address| {
            let answer = self.word(*gate, function, &[abi::address(*user)], block).await?;
            Ok(forever_if(answer == Some(H256::from_low_u64_be(1))))
        };
        match question {
            Question::Publish { stream, user } => {
                Ok(permission("getPermissionsForUserId(string,bytes)", stream, user).await?.publish_until)
            }
            Question::Subscribe { stream, user } => {
                Ok(permission(OWN_PERMISSIONS, stream, &user.0).await?.subscribe_until)
            }
            Question::Delete { stream, user } => {
                Ok(forever_if(permission(OWN_PERMISSIONS, stream, &user.0).await?.can_delete))
            }
            Question::Access { gate, user } => flag(gate, "checkAccess(address)", user).await,
            Question::Moderator { gate, user } => flag(gate, "moderators(address)", user).await,
            Question::Banned { gate, user } => flag(gate, "banned(address)", user).await,
            Question::Signature { check, signature } => {
                let arguments = [Token::FixedBytes(check.hash.to_vec()), Token::Bytes(signature.to_vec())];
                let answer = self.word(check.contract, IS_VALID_SIGNATURE, &arguments, block).await?;
                // ERC-1271's "yes" is the function's own selector, padded.
                let yes = [&abi::selector(IS_VALID_SIGNATURE)[..], &[0; 28]].concat();
                Ok(forever_if(answer.is_some_and(|word| word.as_bytes() == yes)))
            }
        }
    }

    async fn gate(&self, gate: Address) -> Result<Option<Gate>, Unreachable> {
        let view = |function| self.word(gate, function, &[], BlockNumber::Latest);
        Ok(match tokio::try_join!(view("owner()"), view("readOnly()"), view("wireIdentity()"))? {
            (Some(owner), Some(read_only), Some(identity)) => Some(Gate {
                owner: Address(H160::from(owner).0),
                read_only: !read_only.is_zero(),
                sealed: !identity.is_zero(),
            }),
            _ => None,
        })
    }
}
