//! Reading all of a channel: as the messages that a reader sees, or as the rows that providers hold.

use std::{
    collections::{BTreeSet, HashMap, VecDeque},
    hash::{BuildHasher, RandomState},
    sync::Arc,
};

use anyhow::ensure;
use pombal_proto::{Address, limits::PARTITIONS_MAX};

use super::handle::Channel;
use crate::{
    Message, Row,
    network::{Forwards, Stream},
    timeline::{Rules, Timeline},
};

/// A first pass keeps the edits and the reactions in memory, and whose each id is.
const CHANGES_BYTES_MAX: usize = 256 << 20;
/// What one takes besides its text.
const CHANGE_BYTES: usize = 400;
const ID_BYTES: usize = 64;

/// Oldest first.
pub struct AllMessages {
    channel: Channel,
    rows: AllRows,
    changes: Timeline,
    rules: Rules,
    hasher: RandomState,
    /// By the hash of each id that is yet to be given: when it first arrived, and from whom.
    firsts: HashMap<u64, ((u64, u64), Address)>,
}

/// A partition after another.
pub struct AllRows {
    channel: Channel,
    partitions: VecDeque<(Arc<Stream>, u32)>,
    current: Option<Forwards>,
    silent: BTreeSet<Address>,
}

impl Channel {
    fn rows_of(&self, partitions: impl IntoIterator<Item = (Arc<Stream>, u32)>) -> AllRows {
        AllRows {
            channel: self.clone(),
            partitions: partitions.into_iter().collect(),
            current: None,
            silent: BTreeSet::new(),
        }
    }

    async fn ensure_stored(&self) -> anyhow::Result<()> {
        ensure!(self.client.network.endpoints(self.id()).await?.is_some(), "no provider stores {}", self.id());
        Ok(())
    }

    /// Every row of every stored stream, files too, as it was signed. It needs no password.
    pub async fn all_rows(&self) -> anyhow::Result<AllRows> {
        if self.is_gated() {
            self.password()?;
        }
        self.ensure_stored().await?;
        let streams = [&self.conversation].into_iter().chain(&self.admin).chain(&self.interactions);
        let partitions = |stream: &Arc<Stream>| -> Vec<_> {
            (0..stream.metadata.partitions().min(PARTITIONS_MAX)).map(|partition| (stream.clone(), partition)).collect()
        };
        Ok(self.rows_of(streams.flat_map(partitions).collect::<Vec<_>>()))
    }

    /// Every message that [`Channel::history`] would show.
    pub async fn all_messages(&self) -> anyhow::Result<AllMessages> {
        self.password()?;
        self.ensure_stored().await?;
        let mut partitions = Vec::from_iter((0..=self.overrides_partition()).map(|it| (self.conversation.clone(), it)));
        partitions.extend(self.interactions.iter().map(|stream| (stream.clone(), 0)));
        let (mut rows, mut changes, mut bytes) = (self.rows_of(partitions), Timeline::default(), 0);
        let (hasher, mut firsts) = (RandomState::new(), HashMap::new());
        while let Some(rows) = rows.next().await? {
            for entry in self.entries(rows).await? {
                if entry.is_message() {
                    let copy = (entry.arrival(), entry.author);
                    firsts
                        .entry(hasher.hash_one(entry.subject()))
                        .and_modify(|first| *first = copy.min(*first))
                        .or_insert(copy);
                    bytes += ID_BYTES;
                } else {
                    bytes += CHANGE_BYTES + entry.payload.to_json().len();
                    changes.add(entry);
                }
            }
            ensure!(
                bytes <= CHANGES_BYTES_MAX,
                "the channel's ids, edits and reactions take over 256 MiB; export its rows instead"
            );
        }
        rows.partitions.push_back((self.conversation.clone(), 0));
        Ok(AllMessages { channel: self.clone(), rows, changes, rules: self.rules().await?, hasher, firsts })
    }
}

impl AllRows {
    /// Call it at the end. It fails if a provider did not answer, which may have rows that the others lack.
    pub fn ensure_whole(&self) -> anyhow::Result<()> {
        ensure!(
            self.silent.is_empty(),
            "the providers {:?} did not answer, and may have more than was exported",
            self.silent
        );
        Ok(())
    }

    /// Some more, or perhaps none. `None` at the end.
    pub async fn next(&mut self) -> anyhow::Result<Option<Vec<Row>>> {
        loop {
            if let Some(reader) = &mut self.current
                && let Some(rows) = reader.next().await?
            {
                return Ok(Some(rows));
            }
            let Some((stream, partition)) = self.partitions.pop_front() else { return Ok(None) };
            let network = &self.channel.client.network;
            let providers = network.providers(&stream.id).await?;
            self.current = match providers.is_empty() {
                true => None,
                false => Some(
                    Forwards::open(&providers, network.verifier(&stream), stream.id.part(partition), &mut self.silent)
                        .await?,
                ),
            };
        }
    }
}

impl AllMessages {
    /// As [`AllRows::ensure_whole`].
    pub fn ensure_whole(&self) -> anyhow::Result<()> {
        self.rows.ensure_whole()
    }

    /// Some more, or perhaps none. `None` at the end.
    pub async fn next(&mut self) -> anyhow::Result<Option<Vec<Message>>> {
        let Some(rows) = self.rows.next().await? else { return Ok(None) };
        let mut entries = self.channel.entries(rows).await?;
        entries.sort_by_key(|entry| entry.place);
        entries.retain(|entry| {
            let id = self.hasher.hash_one(entry.subject());
            let is_first =
                entry.is_message() && self.firsts.get(&id).is_some_and(|(_, author)| *author == entry.author);
            is_first && self.firsts.remove(&id).is_some()
        });
        Ok(Some(entries.iter().filter_map(|entry| self.changes.show(entry, &self.rules)).collect()))
    }
}
