//! The file, answering as the chain would.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use anyhow::Context;
use async_trait::async_trait;
use pombal_chain::{
    At, ChainTime, Change, EventPage, Gate, Head, Listing, LogQuery, Priority, Progress, ProviderUrls, Question,
    QueueKey, Quote, Registry, StreamReading, StreamState, Unreachable, Until, WritableRegistry, forever_if,
};
use pombal_proto::{Address, SigningKey, StreamId};
use tokio::task::spawn_blocking;

use super::contents::{Contents, StreamRecord};
use crate::{clock::now_millis, files, format::json::to_hex};

#[derive(Clone)]
pub struct FileRegistry {
    path: PathBuf,
    /// The provider that is asking.
    own: Address,
}

impl FileRegistry {
    pub fn new(folder: &Path, own: Address) -> FileRegistry {
        FileRegistry { path: folder.join("registry.json"), own }
    }

    /// It blocks.
    pub fn load(&self) -> io::Result<Contents> {
        Ok(serde_json::from_slice(&fs::read(&self.path)?)?)
    }

    /// It blocks. The file is made if there is none.
    pub fn update(&self, change: impl FnOnce(&mut Contents) -> anyhow::Result<()>) -> anyhow::Result<()> {
        let path = &self.path;
        let _lock = files::lock(&path.with_extension("lock"))?;
        let mut contents = match self.load() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Contents::default(),
            contents => contents.with_context(|| format!("cannot read {path:?}"))?,
        };
        change(&mut contents)?;
        files::replace(path, &serde_json::to_vec_pretty(&contents)?).with_context(|| format!("cannot write {path:?}"))
    }

    async fn read(&self) -> Result<Contents, Unreachable> {
        let registry = self.clone();
        let loaded = spawn_blocking(move || registry.load()).await.unwrap_or_else(|panic| Err(panic.into()));
        loaded.map_err(|cause| Unreachable(format!("cannot read {:?}: {cause}", self.path)))
    }
}

#[async_trait]
impl Registry for FileRegistry {
    fn first_block(&self) -> u64 {
        1
    }

    fn outage(&self) -> Option<Unreachable> {
        None
    }

    async fn head(&self) -> Result<Head, Unreachable> {
        Ok(Head { number: self.read().await?.block, timestamp: now_millis() / 1000 })
    }

    async fn time(&self) -> Option<ChainTime> {
        None
    }

    async fn events(&self, query: LogQuery) -> Result<EventPage, Unreachable> {
        let (first, last) = match query {
            LogQuery::Since(first) => (first, u64::MAX),
            // A stream's events move on with each change, so an older range would miss it.
            LogQuery::Assignments(range) => (range.first, u64::MAX),
            LogQuery::Newest(range) | LogQuery::Again { range, .. } | LogQuery::Streams(range) => {
                (range.first, range.last)
            }
        };
        Ok(EventPage { first, events: self.read().await?.events(first, last) })
    }

    async fn listing(&self) -> Option<Result<Listing, Unreachable>> {
        None
    }

    async fn is_registered(&self) -> Result<bool, Unreachable> {
        Ok(true)
    }

    async fn is_first_registration(&self, _: u64, _: [u8; 32]) -> Result<bool, Unreachable> {
        Ok(true)
    }

    async fn is_assigned(&self, stream: &StreamId, _: Priority) -> Result<bool, Unreachable> {
        Ok(self.read().await?.streams.get(stream.as_str()).is_some_and(|record| record.is_stored))
    }

    async fn other_providers(&self, stream: &StreamId, _: Priority) -> Result<Vec<ProviderUrls>, Unreachable> {
        let Contents { provider, urls, streams, .. } = self.read().await?;
        let is_stored = streams.get(stream.as_str()).is_some_and(|record| record.is_stored);
        let other = provider.parse().ok().filter(|&provider| is_stored && provider != self.own);
        Ok(other.map(|provider| ProviderUrls { provider, urls }).into_iter().collect())
    }

    async fn stream(&self, stream: &StreamId, _: Priority) -> Result<StreamReading, Unreachable> {
        let Contents { block, mut streams, .. } = self.read().await?;
        let state = |record: StreamRecord| StreamState {
            metadata: Some(record.metadata),
            assigned: record.is_stored,
            public_publish_until: forever_if(record.anyone_may_publish),
            public_subscribe_until: forever_if(record.anyone_may_subscribe),
        };
        Ok(StreamReading { block, state: streams.remove(stream.as_str()).map(state) })
    }

    async fn block_time(&self, _: u64) -> Result<u64, Unreachable> {
        Ok(0)
    }

    async fn has_state(&self, _: u64) -> Result<bool, Unreachable> {
        Ok(true)
    }

    async fn ask(&self, question: &Question, _: At, _: &QueueKey) -> Result<Until, Unreachable> {
        let contents = self.read().await?;
        Ok(forever_if(match question {
            Question::Publish { stream, user } => contents.streams.get(stream.as_str()).is_some_and(|record| {
                let user = to_hex(user);
                record.anyone_may_publish || user == stream.owner() || record.publishers.contains(&user)
            }),
            Question::Subscribe { stream, user } | Question::Delete { stream, user } => {
                user.to_string() == stream.owner()
            }
            Question::Signature { check, .. } => check.canonical && contents.is_in_gate(check.contract, check.signer),
            &Question::Access { gate, user } => contents.is_in_gate(gate, user),
            Question::Moderator { .. } | Question::Banned { .. } => false,
        }))
    }

    async fn gate(&self, gate: Address, _: &QueueKey) -> Result<Option<Gate>, Unreachable> {
        let owner = self.read().await?.gates.get(&gate.to_string()).and_then(|gate| gate.owner.parse().ok());
        Ok(owner.map(|owner| Gate { owner, read_only: false, sealed: false }))
    }
}

#[async_trait]
impl WritableRegistry for FileRegistry {
    async fn registered_urls(&self, provider: Address) -> Result<Option<Vec<String>>, Unreachable> {
        let contents = self.read().await?;
        Ok((contents.provider == provider.to_string()).then_some(contents.urls))
    }

    async fn quote(&self, _: Address, changes: &[Change]) -> anyhow::Result<Quote> {
        Ok(Quote::free(changes))
    }

    async fn make(
        &self,
        key: &SigningKey,
        changes: &[Change],
        _: &Quote,
        progress: Progress<'_>,
    ) -> anyhow::Result<()> {
        for change in changes {
            let (registry, account, own_change) = (self.clone(), key.address(), change.clone());
            let applied = spawn_blocking(move || registry.update(|contents| contents.apply(account, &own_change)));
            applied.await?.with_context(|| format!("cannot {change}"))?;
            progress(change, None);
        }
        Ok(())
    }
}
