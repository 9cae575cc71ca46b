//! One client's way to the chain, the providers and the overlay.

use std::{
    sync::{
        OnceLock,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use anyhow::{Context, ensure};
use futures::future::join_all;
use pombal_chain::{Priority, Public, http_client};
use pombal_proto::{Address, StreamId, StreamPart};
use tokio::time::timeout;

use super::{
    backwards::Backwards,
    peer::{Peer, Subscription},
    providers::{Directory, Endpoints, Provider},
    rows::{Stream, Verifier},
};
use crate::{Settings, clock::now_millis, format::streams::Metadata};

pub const CHAIN_UNREAD: &str = "cannot read the chain";
const NO_USABLE_URL: &str = "has no https URL on a real host name; one on this machine needs --allow-loopback";
pub const JOIN_TIMEOUT: Duration = Duration::from_secs(45);
pub const NO_NEIGHBOR: &str =
    "found no other node in it; check the connection, and that one of its providers is running";

pub struct Network {
    pub settings: Settings,
    directory: Directory,
    /// Started when it is first needed, since reading needs none.
    peer: OnceLock<Peer>,
    last_timestamp: AtomicU64,
}

impl Network {
    pub fn new(settings: Settings) -> anyhow::Result<Network> {
        let directory = Directory::new(http_client(settings.tls.clone())?, settings.allow_loopback);
        Ok(Network { settings, directory, peer: OnceLock::new(), last_timestamp: AtomicU64::new(0) })
    }

    pub(super) fn peer(&self) -> &Peer {
        self.peer.get_or_init(|| Peer::start(self.settings.entry_points.clone(), self.settings.tls.clone()))
    }

    pub async fn close(&self) {
        if let Some(peer) = self.peer.get() {
            peer.shut_down().await;
        }
    }

    /// Now, but never the same twice: quick messages keep their order, and each can be erased by itself.
    pub fn next_timestamp(&self) -> u64 {
        self.last_timestamp.fetch_max(now_millis().saturating_sub(1), Ordering::Relaxed);
        self.last_timestamp.fetch_add(1, Ordering::Relaxed) + 1
    }

    /// `None` if it does not exist.
    pub async fn stream(&self, id: &StreamId) -> anyhow::Result<Option<Stream>> {
        let Some(state) = self.settings.registry.stream(id, Priority::Known).await.context(CHAIN_UNREAD)?.state else {
            return Ok(None);
        };
        let metadata =
            state.metadata.as_deref().with_context(|| format!("the metadata of {id} is too long to read"))?;
        Ok(Some(Stream { id: id.clone(), metadata: Metadata::parse(metadata), public: Public::of(&state) }))
    }

    /// As they were up to ten minutes ago.
    pub async fn providers(&self, stream: &StreamId) -> anyhow::Result<Vec<Provider>> {
        match self.directory.recall(stream) {
            Some(providers) => Ok(providers),
            None => self.providers_now(stream).await,
        }
    }

    pub async fn providers_now(&self, stream: &StreamId) -> anyhow::Result<Vec<Provider>> {
        let listed = self.settings.registry.other_providers(stream, Priority::Known).await.context(CHAIN_UNREAD)?;
        let providers: Vec<_> = listed.iter().map(|it| self.directory.provider(it.provider, &it.urls)).collect();
        self.note_providers(stream, providers.clone());
        Ok(providers)
    }

    /// After a change of our own, which the next RPC may not have seen yet.
    pub fn note_providers(&self, stream: &StreamId, providers: Vec<Provider>) {
        self.directory.remember(stream, providers);
    }

    /// The one that is named, or the network's default. It fails unless apps could read from it.
    pub async fn choose_provider(&self, named: Option<Address>) -> anyhow::Result<Provider> {
        let address =
            named.or(self.settings.default_provider).context("this network has no default provider; name one")?;
        let urls = self.settings.registry.registered_urls(address).await.context(CHAIN_UNREAD)?;
        let provider =
            self.directory.provider(address, &urls.with_context(|| format!("{address} is not a registered provider"))?);
        ensure!(!provider.endpoints.urls.is_empty(), "provider {address} {NO_USABLE_URL}");
        Ok(provider)
    }

    /// Every URL of every provider. `None` if nobody stores the stream.
    pub async fn endpoints(&self, stream: &StreamId) -> anyhow::Result<Option<Endpoints>> {
        let providers = self.providers(stream).await?;
        let urls: Vec<_> = providers.iter().flat_map(|provider| provider.endpoints.urls.iter().cloned()).collect();
        ensure!(providers.is_empty() || !urls.is_empty(), "the provider of {stream} {NO_USABLE_URL}");
        Ok((!urls.is_empty()).then(|| self.directory.endpoints(urls)))
    }

    pub fn verifier(&self, stream: &Stream) -> Verifier {
        Verifier::new(self.settings.registry.clone(), stream)
    }

    pub fn backwards(&self, endpoints: Endpoints, stream: &Stream, partition: u32, rows_max: usize) -> Backwards {
        Backwards::new(endpoints, self.verifier(stream), stream.id.part(partition), rows_max)
    }

    /// Returns once the first partition has a neighbour, and the others have had their chance.
    pub async fn subscribe(&self, parts: Vec<StreamPart>) -> anyhow::Result<Subscription> {
        const OTHERS_TIMEOUT: Duration = Duration::from_secs(3);
        let subscription = self.peer().subscribe(parts.clone());
        if let Some((first, others)) = subscription.joined.split_first() {
            let found = timeout(JOIN_TIMEOUT, first.find_neighbor()).await;
            ensure!(found.is_ok(), "cannot follow {}: {NO_NEIGHBOR}", parts[0].stream);
            let _ = timeout(OTHERS_TIMEOUT, join_all(others.iter().map(|joined| joined.find_neighbor()))).await;
        }
        Ok(subscription)
    }
}
