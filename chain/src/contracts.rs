//! The real registries and gates.

use std::{sync::Arc, time::Duration};

use alloy_primitives::U256;
use alloy_sol_types::SolCall;
use anyhow::bail;
use async_trait::async_trait;
use backon::{ConstantBuilder, Retryable};
use bytes::Bytes;
use ethers_core::types::{H160, H256, U64};
use ethers_providers::{Middleware, Provider};
use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use pombal_proto::{Address, StreamId, archive::BlockRange};
use serde::Deserialize;
use serde_json::json;
use tokio::{
    sync::Mutex,
    time::{Instant, timeout_at},
};

use crate::{
    At, ChainTime, EventPage, Gate, Head, Listing, LogQuery, Priority, ProviderUrls, Question, QueueKey, Registry,
    Settings, StreamReading, StreamState, Subject, Unreachable, Until, abi, assignments_stream, forever_if,
    logs::Logs,
    rpc::{
        Answers, BatchKey, Failure, Refusal, Rpc, View,
        http::{self, Server},
    },
    subgraph::Subgraph,
    time,
};

const START_CHECK_TIMEOUT: Duration = Duration::from_secs(2);
/// Behind a balancer, the next request may reach a node that has the block.
const RETRY_ON_ANOTHER_NODE: ConstantBuilder =
    ConstantBuilder::new().with_delay(Duration::from_millis(200)).with_max_times(2);
/// Long enough for a node that is two blocks behind.
const RETRY_UNTIL_CAUGHT_UP: ConstantBuilder =
    ConstantBuilder::new().with_delay(Duration::from_millis(500)).with_max_times(10);
/// Registering takes up to three transactions. A key that had registered, left and come back would have sent more.
const FIRST_REGISTRATION_NONCE_MAX: u64 = 2;
/// How long before its registration a provider's assignments stream is looked for.
const REGISTRATION_BLOCKS: u64 = 200;
/// A subgraph that is further ahead of the RPCs than this indexes another chain.
const SUBGRAPH_LEAD_BLOCKS_MAX: u64 = 1000;
/// The streams that are looked up in this time share one list of the registered providers.
const PROVIDER_LIST_LIFETIME: Duration = Duration::from_secs(2);
const PROVIDERS_ASKED_AT_ONCE: usize = 100;

pub struct Contracts {
    pub(crate) rpc: Rpc,
    pub(crate) logs: Logs,
    pub(crate) settings: Settings,
    subgraph: Option<Subgraph>,
    provider: Address,
    /// Shared by the readings of many streams, where there is no Multicall3 to tell the block. With when it was asked for.
    shared_head: Mutex<Option<(Instant, u64)>>,
    /// With when it came.
    provider_list: Mutex<Option<(Instant, Arc<[ProviderUrls]>)>>,
}

#[derive(Deserialize)]
struct Header {
    timestamp: U64,
}

#[derive(Deserialize)]
struct Transaction {
    from: H160,
    nonce: U64,
}

fn is_refusal(failure: &Failure) -> bool {
    matches!(failure, Failure::Refused(_))
}

fn seconds(expiration: U256) -> u64 {
    expiration.saturating_to()
}

impl Contracts {
    /// `now_millis` tells the time by which a head's age is judged. This needs a Tokio runtime, and calls nothing yet.
    pub fn new(
        settings: Settings,
        provider: Address,
        tls: rustls::ClientConfig,
        now_millis: fn() -> u64,
    ) -> anyhow::Result<Contracts> {
        let client = http::client(tls)?;
        let rpc = Rpc::new(&settings, &client, now_millis);
        Ok(Contracts {
            logs: Logs::new(rpc.clone(), &settings, provider),
            subgraph: settings.graph_url.clone().map(|url| Subgraph(Server::new(client, url))),
            rpc,
            settings,
            provider,
            shared_head: Mutex::default(),
            provider_list: Mutex::default(),
        })
    }

    pub(crate) fn ethers(&self) -> Provider<Rpc> {
        Provider::new(self.rpc.clone())
    }

    /// Fails if the chain contradicts the settings. Silence does not: a member must be able to start in an outage.
    pub async fn check_settings(&self) -> anyhow::Result<()> {
        let deadline = Instant::now() + START_CHECK_TIMEOUT;
        if let Some(failure) = self.rpc.endpoints().wrong_chain(deadline).await {
            bail!("{failure}; correct chain.rpc_urls or chain.chain_id");
        }
        for (key, contract) in [
            ("chain.stream_registry", self.settings.stream_registry),
            ("chain.storage_registry", self.settings.storage_registry),
            ("chain.node_registry", self.settings.node_registry),
        ] {
            if let Ok(Ok(code)) = timeout_at(deadline, self.ethers().get_code(H160(contract.0), None)).await
                && code.is_empty()
            {
                bail!("there is no contract at {contract} on chain {}; correct {key}", self.settings.chain_id);
            }
        }
        Ok(())
    }

    /// Calls a registry's view. `None` is a revert.
    async fn try_view<C: SolCall>(
        &self,
        registry: Address,
        call: C,
        at: At,
        queue_key: &QueueKey,
    ) -> Result<Option<C::Return>, Unreachable> {
        let data = self.rpc.view(queue_key, BatchKey { stranger: None, at }, View::of(registry, &call)).await?;
        data.map(|data| abi::decode::<C>(&data)).transpose()
    }

    /// Calls a registry's view that never reverts, at the newest block.
    pub(crate) async fn view<C: SolCall>(
        &self,
        registry: Address,
        call: C,
        queue_key: &QueueKey,
    ) -> Result<C::Return, Unreachable> {
        let answer = self.try_view(registry, call, At::Latest, queue_key).await?;
        answer.map_or_else(|| abi::decode::<C>(&[]), Ok)
    }

    pub(crate) async fn exists(&self, stream: &StreamId) -> Result<bool, Unreachable> {
        let call = abi::existsCall { id: stream.to_string() };
        self.view(self.settings.stream_registry, call, &Priority::Known.about(stream)).await
    }

    pub(crate) async fn is_stored_by(
        &self,
        stream: &StreamId,
        provider: Address,
        queue_key: &QueueKey,
    ) -> Result<bool, Unreachable> {
        let call = abi::isStorageNodeOfCall { id: stream.to_string(), provider: abi::address(provider) };
        self.view(self.settings.storage_registry, call, queue_key).await
    }

    /// No view lists a stream's providers, so each registered one is asked about.
    pub(crate) async fn providers_of(
        &self,
        stream: &StreamId,
        except: Option<Address>,
        priority: Priority,
    ) -> Result<Vec<ProviderUrls>, Unreachable> {
        let registered = &self.registered_providers().await?;
        let queue_key = &priority.about(stream);
        let check = |at: usize| async move {
            let candidate = &registered[at];
            let is_storing =
                Some(candidate.provider) != except && self.is_stored_by(stream, candidate.provider, queue_key).await?;
            Ok(is_storing.then(|| candidate.clone()))
        };
        let checked = stream::iter(0..registered.len()).map(check).buffered(PROVIDERS_ASKED_AT_ONCE);
        checked.try_filter_map(|found| std::future::ready(Ok(found))).try_collect().await
    }

    async fn registered_providers(&self) -> Result<Arc<[ProviderUrls]>, Unreachable> {
        let mut shared = self.provider_list.lock().await;
        if let Some((_, list)) = shared.as_ref().filter(|(came_at, _)| came_at.elapsed() < PROVIDER_LIST_LIFETIME) {
            return Ok(list.clone());
        }
        let nodes = self.view(self.settings.node_registry, abi::getNodesCall {}, &Priority::Known.into()).await?;
        let entry = |node: abi::Node| ProviderUrls { provider: Address(node.provider.into()), urls: node.urls() };
        Ok(shared.insert((Instant::now(), nodes.into_iter().map(entry).collect())).1.clone())
    }

    /// `None` if the provider is not registered.
    pub(crate) async fn node(&self, provider: Address) -> Result<Option<abi::Node>, Unreachable> {
        let call = abi::getNodeCall { provider: abi::address(provider) };
        let node = self.view(self.settings.node_registry, call, &Priority::Background.into()).await?;
        Ok(Some(node).filter(|node| !node.lastSeen.is_zero()))
    }

    /// The first word that a stranger's contract answers. `None` if it fails, or has no code.
    async fn word(
        &self,
        contract: Address,
        call: impl SolCall,
        at: At,
        queue_key: &QueueKey,
    ) -> Result<Option<H256>, Unreachable> {
        let data =
            self.rpc.view(queue_key, BatchKey { stranger: Some(contract), at }, View::of(contract, &call)).await?;
        Ok(data.and_then(|data| data.first_chunk().copied().map(H256)))
    }

    /// Several views that must see one block: in one call if that can be, and otherwise one by one at the head's number.
    async fn views_at_one_block(&self, views: Vec<View>, queue_key: &QueueKey) -> Result<Answers, Unreachable> {
        let asked_at = Instant::now();
        if let Some(answers) = self.rpc.views_together(queue_key, views.clone()).await? {
            return Ok(answers);
        }
        let block = self.head_since(asked_at).await?;
        let key = BatchKey { stranger: None, at: At::Block(block) };
        let one = |view| self.view_once_caught_up(queue_key, key, view);
        Ok(Answers { block, results: futures::future::try_join_all(views.into_iter().map(one)).await? })
    }

    async fn view_once_caught_up(
        &self,
        queue_key: &QueueKey,
        key: BatchKey,
        view: View,
    ) -> Result<Option<Bytes>, Failure> {
        let attempt = || self.rpc.view(queue_key, key, view.clone()).boxed();
        attempt.retry(RETRY_UNTIL_CAUGHT_UP).when(is_refusal).await
    }

    /// A head that was asked for no earlier than `since`.
    async fn head_since(&self, since: Instant) -> Result<u64, Unreachable> {
        let mut shared = self.shared_head.lock().await;
        if let Some((_, block)) = shared.filter(|(asked_at, _)| *asked_at >= since) {
            return Ok(block);
        }
        let asked_at = Instant::now();
        let block = self.rpc.head(Priority::Known).await?.number;
        *shared = Some((asked_at, block));
        Ok(block)
    }

    async fn list_from(&self, subgraph: &Subgraph) -> Result<Listing, Unreachable> {
        let answer = subgraph.streams_of(self.provider).await?;
        let knows_provider = answer.streams.is_some();
        let block = self.check_subgraph(subgraph, answer.block, knows_provider).await?;
        let streams = answer.streams.unwrap_or_default().iter().filter_map(|id| id.parse().ok()).collect();
        Ok(Listing { streams, block, knows_provider })
    }

    /// Guards against a subgraph of another chain or another deployment, whose empty list would hide every stream.
    async fn check_subgraph(&self, subgraph: &Subgraph, block: u64, knows_provider: bool) -> Result<u64, Unreachable> {
        let head = self.rpc.head(Priority::Background).await?.number;
        if block > head.saturating_add(SUBGRAPH_LEAD_BLOCKS_MAX) {
            return Err(
                subgraph.fault(&format!("it is at block {block} and the chain at {head}, so it is another chain's"))
            );
        }
        let block = block.min(head);
        if !knows_provider
            && let Some(node) = self.node(self.provider).await?
            && seconds(node.lastSeen) < self.block_time(block).await?
        {
            return Err(subgraph.fault("it does not know this provider, which is registered"));
        }
        Ok(block)
    }
}

#[async_trait]
impl Registry for Contracts {
    fn first_block(&self) -> u64 {
        self.settings.from_block
    }

    fn outage(&self) -> Option<Unreachable> {
        self.rpc.outage()
    }

    async fn head(&self) -> Result<Head, Unreachable> {
        Ok(self.rpc.head(Priority::Head).await?)
    }

    async fn time(&self) -> Option<ChainTime> {
        self.settings.max_head_age?;
        time::observe(&self.rpc).await
    }

    async fn events(&self, query: LogQuery) -> Result<EventPage, Unreachable> {
        Ok(self.logs.read(query).await?)
    }

    async fn listing(&self) -> Option<Result<Listing, Unreachable>> {
        let subgraph = self.subgraph.as_ref()?;
        Some(self.list_from(subgraph).await)
    }

    async fn is_registered(&self) -> Result<bool, Unreachable> {
        Ok(self.node(self.provider).await?.is_some())
    }

    /// The registry forgets a provider that leaves, but keeps its assignments. So its word "new" is not enough.
    async fn is_first_registration(&self, block: u64, transaction: [u8; 32]) -> Result<bool, Unreachable> {
        let queue_key = Priority::Background.into();
        let params = json!([H256(transaction)]);
        let sent = self.rpc.request::<Option<Transaction>>(
            &queue_key,
            "eth_getTransactionByHash",
            &params,
            Refusal::IsExpected,
        );
        if let Ok(Some(Transaction { from, nonce })) = sent.await
            && from.0 == self.provider.0
            && nonce.as_u64() <= FIRST_REGISTRATION_NONCE_MAX
        {
            return Ok(true);
        }
        // A key with other uses. No provider runs without its assignments stream, so that stream's first creation will do.
        let stream = assignments_stream(self.provider);
        let creations = abi::streamIdToVersionCall { id: stream.to_string() };
        if self.view(self.settings.stream_registry, creations, &queue_key).await? != 1 {
            return Ok(false);
        }
        let mut range = BlockRange { first: block.saturating_sub(REGISTRATION_BLOCKS), last: block };
        loop {
            let Ok(page) = self.logs.read(LogQuery::Streams(range)).await else { return Ok(false) };
            let is_created = page.events.iter().any(|event| event.subject == Subject::Existence(stream.clone()));
            if is_created || page.first == range.first {
                return Ok(is_created);
            }
            range.last = page.first - 1;
        }
    }

    async fn is_assigned(&self, stream: &StreamId, priority: Priority) -> Result<bool, Unreachable> {
        self.is_stored_by(stream, self.provider, &priority.about(stream)).await
    }

    async fn other_providers(&self, stream: &StreamId, priority: Priority) -> Result<Vec<ProviderUrls>, Unreachable> {
        self.providers_of(stream, Some(self.provider), priority).await
    }

    async fn stream(&self, stream: &StreamId, priority: Priority) -> Result<StreamReading, Unreachable> {
        let Settings { stream_registry, storage_registry, .. } = self.settings;
        let id = || stream.to_string();
        let views = vec![
            View::of(stream_registry, &abi::getDirectPermissionsForUserIdCall { id: id(), user: abi::PUBLIC.into() }),
            View::of(stream_registry, &abi::getStreamMetadataCall { id: id() }),
            View::of(storage_registry, &abi::isStorageNodeOfCall { id: id(), provider: abi::address(self.provider) }),
        ];
        let queue_key = priority.about(stream);
        let Answers { block, results } = self.views_at_one_block(views, &queue_key).await?;
        let [Some(public), metadata, assigned] = &results[..] else {
            // Some RPCs report their own faults as reverts, and a deletion costs a stream its rows. So it is asked apart.
            let exists = self.view(stream_registry, abi::existsCall { id: id() }, &queue_key).await?;
            let changed = || Unreachable(format!("the RPC's answers about {:?} disagree", stream.as_str()));
            return (!exists).then_some(StreamReading { block, state: None }).ok_or_else(changed);
        };
        let public = abi::decode::<abi::getDirectPermissionsForUserIdCall>(public)?;
        let state = StreamState {
            metadata: metadata.as_deref().map(abi::decode::<abi::getStreamMetadataCall>).transpose()?,
            assigned: abi::decode::<abi::isStorageNodeOfCall>(assigned.as_deref().unwrap_or_default())?,
            public_publish_until: seconds(public.publishExpiration),
            public_subscribe_until: seconds(public.subscribeExpiration),
        };
        Ok(StreamReading { block, state: Some(state) })
    }

    async fn block_time(&self, block: u64) -> Result<u64, Unreachable> {
        let queue_key = Priority::Background.into();
        let params = json!([U64::from(block), false]);
        let fetch = || async {
            let header: Option<Header> =
                self.rpc.request(&queue_key, "eth_getBlockByNumber", &params, Refusal::IsExpected).await?;
            header.ok_or_else(|| Failure::Refused(format!("the RPC does not have block {block}")))
        };
        Ok(fetch.retry(RETRY_ON_ANOTHER_NODE).when(is_refusal).await?.timestamp.as_u64())
    }

    async fn has_state(&self, block: u64) -> Result<bool, Unreachable> {
        let view = View::of(self.settings.node_registry, &abi::getNodeCall { provider: abi::address(self.provider) });
        let queue_key = Priority::Background.into();
        let key = BatchKey { stranger: None, at: At::Block(block) };
        match (|| self.rpc.view(&queue_key, key, view.clone())).retry(RETRY_ON_ANOTHER_NODE).when(is_refusal).await {
            // A pruned node may answer as if the contract had no code.
            Ok(answer) => Ok(answer.is_some_and(|data| !data.is_empty())),
            Err(Failure::Refused(_)) => Ok(false),
            Err(failure) => Err(failure.into()),
        }
    }

    async fn ask(&self, question: &Question, at: At, queue_key: &QueueKey) -> Result<Until, Unreachable> {
        let registry = self.settings.stream_registry;
        // The registry reverts only for a stream that has been deleted.
        let own_permissions = async |stream: &StreamId, user: &Address| {
            let call = abi::getDirectPermissionsForUserIdCall { id: stream.to_string(), user: user.0.into() };
            Ok::<_, Unreachable>(self.try_view(registry, call, at, queue_key).await?.unwrap_or_default())
        };
        let is_true = |word: Option<H256>| forever_if(word == Some(H256::from_low_u64_be(1)));
        Ok(match question {
            Question::Publish { stream, user } => {
                let call = abi::getPermissionsForUserIdCall { id: stream.to_string(), user: Bytes::clone(user).into() };
                seconds(self.try_view(registry, call, at, queue_key).await?.unwrap_or_default().publishExpiration)
            }
            Question::Subscribe { stream, user } => seconds(own_permissions(stream, user).await?.subscribeExpiration),
            Question::Delete { stream, user } => forever_if(own_permissions(stream, user).await?.canDelete),
            &Question::Access { gate, user } => {
                is_true(self.word(gate, abi::checkAccessCall { user: abi::address(user) }, at, queue_key).await?)
            }
            &Question::Moderator { gate, user } => {
                is_true(self.word(gate, abi::moderatorsCall { user: abi::address(user) }, at, queue_key).await?)
            }
            &Question::Banned { gate, user } => {
                is_true(self.word(gate, abi::bannedCall { user: abi::address(user) }, at, queue_key).await?)
            }
            Question::Signature { check, signature } => {
                let call = abi::isValidSignatureCall { hash: check.hash.into(), signature: signature.clone().into() };
                // ERC-1271's "yes" is the function's own selector, padded.
                let yes = [&abi::isValidSignatureCall::SELECTOR[..], &[0; 28]].concat();
                forever_if(
                    self.word(check.contract, call, at, queue_key).await?.is_some_and(|word| word.as_bytes() == yes),
                )
            }
        })
    }

    async fn gate(&self, gate: Address, queue_key: &QueueKey) -> Result<Option<Gate>, Unreachable> {
        let views = tokio::try_join!(
            self.word(gate, abi::ownerCall {}, At::Latest, queue_key),
            self.word(gate, abi::readOnlyCall {}, At::Latest, queue_key),
            self.word(gate, abi::wireIdentityCall {}, At::Latest, queue_key),
        );
        Ok(match views? {
            (Some(owner), Some(read_only), Some(identity)) => Some(Gate {
                owner: Address(H160::from(owner).0),
                read_only: !read_only.is_zero(),
                sealed: !identity.is_zero(),
            }),
            _ => None,
        })
    }
}
