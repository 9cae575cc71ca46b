//! What each command does to the rows.
//!
//! Nothing here reads a clock, the chain or a setting, so every replica reaches the same state and the same outcomes.
//! An `Err` means that this disk failed.

use std::{
    collections::{HashMap, hash_map},
    io,
};

use openraft::EntryPayload;
use pombal_proto::{
    StreamId,
    archive::{
        CatalogEntry, CatalogUpdate, ChainCursor, ContentKind, NewRow, Outcome, PartitionTotals, Progress, RowIndex,
        RowOutcome, command::Kind,
    },
};
use prost::Message;
use rocksdb::{WriteBatch, WriteOptions};

use super::{
    database::{CATALOG, Database, INDEX, MESSAGES, PROGRESS, TOTALS},
    key::{self, PartitionKey, Position, RowKey},
};
use crate::raft::{self, Command, Entry};

/// Applies `entries` in one atomic write.
pub fn apply(database: &Database, entries: Vec<Entry>) -> io::Result<Vec<Outcome>> {
    let progress = database.catalog.read().progress.clone();
    let mut changes = Changes {
        database,
        batch: WriteBatch::default(),
        progress,
        streams: HashMap::new(),
        rows: HashMap::new(),
        totals: HashMap::new(),
    };
    let outcomes = entries.into_iter().map(|entry| changes.entry(entry)).collect::<io::Result<_>>()?;
    changes.commit()?;
    Ok(outcomes)
}

/// A write in the making. The maps let later commands see what earlier ones did.
struct Changes<'a> {
    database: &'a Database,
    batch: WriteBatch,
    progress: Progress,
    streams: HashMap<StreamId, CatalogEntry>,
    rows: HashMap<RowKey, RowIndex>,
    totals: HashMap<PartitionKey, PartitionTotals>,
}

impl Changes<'_> {
    fn entry(&mut self, entry: Entry) -> io::Result<Outcome> {
        let mut outcome = Outcome::default();
        self.progress.applied = Some(raft::log_id_to_pb(entry.log_id));
        match entry.payload {
            EntryPayload::Blank => {}
            EntryPayload::Membership(membership) => {
                self.progress.membership_id = self.progress.applied;
                self.progress.membership = Some(raft::membership_to_pb(&membership));
            }
            EntryPayload::Normal(Command(Kind::Open(open))) => {
                raft::check_format("the cluster", open.format)?;
                self.progress.active_format = self.progress.active_format.max(open.format);
            }
            EntryPayload::Normal(Command(Kind::CatalogUpdate(update))) => self.update_catalog(update),
            EntryPayload::Normal(Command(Kind::Append(append))) => {
                for row in append.rows {
                    outcome.push_rows(self.append(row)?);
                }
            }
        }
        Ok(outcome)
    }

    /// The stream's entry, numbered now if it is new. A row may well arrive before the leader has seen its assignment.
    fn stream(&mut self, id: StreamId) -> &mut CatalogEntry {
        self.streams.entry(id).or_insert_with_key(|id| {
            self.database.catalog.read().streams.get(id).cloned().unwrap_or_else(|| {
                self.progress.streams_numbered += 1;
                CatalogEntry { number: self.progress.streams_numbered, facts: None }
            })
        })
    }

    /// Neither facts nor the cursor move back, whatever a new leader with a lagging RPC proposes.
    fn update_catalog(&mut self, update: CatalogUpdate) {
        for stream in update.streams {
            let (Ok(id), Some(facts)) = (stream.stream_id.parse(), stream.facts) else { continue };
            let entry = self.stream(id);
            if entry.facts.as_ref().is_none_or(|known| known.block <= facts.block) {
                entry.facts = Some(facts);
            }
        }
        self.progress.cursor = match (self.progress.cursor, update.cursor) {
            (Some(old), Some(new)) if touch(old, new) => {
                Some(ChainCursor { oldest: old.oldest.min(new.oldest), newest: old.newest.max(new.newest) })
            }
            (old, new) => old.or(new),
        };
    }

    fn append(&mut self, row: NewRow) -> io::Result<RowOutcome> {
        let (Ok(id), Ok(digest), Some(mut index)) = (row.stream_id.parse(), row.digest[..].try_into(), row.index)
        else {
            return Ok(RowOutcome::Invalid);
        };
        let partition = key::partition(self.stream(id).number, row.partition);
        let key = key::row(partition, Position { timestamp: row.timestamp, sequence: row.sequence }, digest);
        let stored = match self.rows.get(&key) {
            Some(stored) => Some(stored.clone()),
            None => self.database.get::<RowIndex>(INDEX, &key)?,
        };
        if stored.as_ref().is_some_and(|stored| !replaces(&index, stored)) {
            return Ok(RowOutcome::Duplicate);
        }

        let totals = match self.totals.entry(partition) {
            hash_map::Entry::Occupied(totals) => totals.into_mut(),
            hash_map::Entry::Vacant(slot) => slot.insert(self.database.get(TOTALS, &partition)?.unwrap_or_default()),
        };
        totals.bytes += u64::from(index.message_bytes);
        let outcome = match stored {
            Some(stored) => {
                totals.bytes -= u64::from(stored.message_bytes);
                index.stored_at = stored.stored_at;
                index.unverified &= stored.unverified;
                RowOutcome::Replaced
            }
            None => {
                totals.rows += 1;
                RowOutcome::Stored
            }
        };
        self.batch.put_cf(self.database.family(INDEX), key, index.encode_to_vec());
        self.batch.put_cf(self.database.family(MESSAGES), key, &row.message);
        self.rows.insert(key, index);
        Ok(outcome)
    }

    fn commit(mut self) -> io::Result<()> {
        let database = self.database;
        {
            let catalog = database.catalog.read();
            self.streams.retain(|id, entry| catalog.streams.get(id) != Some(entry));
        }
        for (id, entry) in &self.streams {
            self.batch.put_cf(database.family(CATALOG), id.as_str(), entry.encode_to_vec());
        }
        for (partition, totals) in &self.totals {
            self.batch.put_cf(database.family(TOTALS), partition, totals.encode_to_vec());
        }
        self.batch.put(PROGRESS, self.progress.encode_to_vec());
        let mut options = WriteOptions::default();
        options.disable_wal(true);
        database.db.write_opt(self.batch, &options).map_err(io::Error::other)?;

        let mut catalog = database.catalog.write();
        catalog.streams.extend(self.streams);
        catalog.progress = self.progress;
        Ok(())
    }
}

/// Whether two runs of blocks form one, with none left out between them.
fn touch(a: ChainCursor, b: ChainCursor) -> bool {
    a.oldest <= b.newest.saturating_add(1) && b.oldest <= a.newest.saturating_add(1)
}

/// The content type is not signed, so a relay could hide a JSON message by racing it with a copy marked as binary.
fn replaces(copy: &RowIndex, stored: &RowIndex) -> bool {
    copy.content_kind() == ContentKind::Json && stored.content_kind() != ContentKind::Json
}
