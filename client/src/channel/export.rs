//! Reading all of a channel: as the messages that a reader sees, or as the rows that providers hold.

use std::{
    collections::{HashSet, VecDeque},
    hash::{BuildHasher, RandomState},
    sync::Arc,
};

use anyhow::ensure;
use pombal_proto::limits::PARTITIONS_MAX;

use super::handle::{Channel, OVERRIDES};
use crate::{
    Message, Row,
    network::{Forwards, Stream},
    timeline::{Rules, Timeline},
};

/// Edits and reactions are held in memory until their messages come.
const CHANGES_BYTES_MAX: usize = 256 << 20;
/// What one takes besides its text.
const CHANGE_BYTES: usize = 400;

/// Oldest first.
pub struct AllMessages {
    channel: Channel,
    rows: AllRows,
    changes: Timeline,
    rules: Rules,
    hasher: RandomState,
    /// The hashes of the ids that have been given.
    given: HashSet<u64>,
}

/// A partition after another.
pub struct AllRows {
    channel: Channel,
    partitions: VecDeque<(Arc<Stream>, u32)>,
    current: Option<Forwards>,
}

impl Channel {
    fn rows_of(&self, partitions: impl IntoIterator<Item = (Arc<Stream>, u32)>) -> AllRows {
        AllRows { channel: self.clone(), partitions: partitions.into_iter().collect(), current: None }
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
        let mut partitions = vec![(self.conversation.clone(), self.overrides_partition())];
        match &self.interactions {
            Some(stream) if !self.client.network.providers(&stream.id).await?.is_empty() => {
                partitions.push((stream.clone(), 0))
            }
            _ if self.overrides_partition() == OVERRIDES => partitions.push((self.conversation.clone(), 0)),
            _ => {}
        }
        let (mut rows, mut changes, mut bytes) = (self.rows_of(partitions), Timeline::default(), 0);
        while let Some(rows) = rows.next().await? {
            for change in self.entries(rows).await?.into_iter().filter(|entry| !entry.is_message()) {
                bytes += CHANGE_BYTES + change.payload.to_json().len();
                ensure!(
                    bytes <= CHANGES_BYTES_MAX,
                    "the channel's edits and reactions take over 256 MiB; export its rows instead"
                );
                changes.add(change);
            }
        }
        let (rows, rules) = (self.rows_of([(self.conversation.clone(), 0)]), self.rules().await?);
        Ok(AllMessages {
            channel: self.clone(),
            rows,
            changes,
            rules,
            hasher: RandomState::new(),
            given: HashSet::new(),
        })
    }
}

impl AllRows {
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
                false => Some(Forwards::open(&providers, network.verifier(&stream), stream.id.part(partition)).await?),
            };
        }
    }
}

impl AllMessages {
    /// Some more, or perhaps none. `None` at the end.
    pub async fn next(&mut self) -> anyhow::Result<Option<Vec<Message>>> {
        let Some(rows) = self.rows.next().await? else { return Ok(None) };
        let mut entries = self.channel.entries(rows).await?;
        entries.sort_by_key(|entry| entry.place);
        // By its author too, since a copy under an earlier date comes first here, and must not hide the message.
        entries.retain(|it| it.is_message() && self.given.insert(self.hasher.hash_one((it.subject(), it.author))));
        Ok(Some(entries.iter().filter_map(|entry| self.changes.show(entry, &self.rules)).collect()))
    }
}
