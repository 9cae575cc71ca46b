//! What each command does to the rows.
//!
//! Nothing here reads a clock, the chain or a setting, so every replica reaches the same state and the same outcomes.
//! An `Err` means that this disk failed.

mod append;
mod bodies;
mod catalog;
mod erasure;
mod members;
mod nonces;
mod objects;
mod operator;
mod readings;
mod removal;

use std::{
    collections::{BTreeMap, HashMap},
    io,
    sync::{Arc, atomic::Ordering},
};

use bytes::Bytes;
use pombal_proto::{
    StreamId,
    archive::{
        Block, BucketObject, CatalogEntry, Declarations, FIRST_FORMAT, Lineage, LogEntry, Outcome, PartitionTotals,
        Progress, Tenants, Tombstone, Unverified, command::Kind, log_entry::Payload,
    },
};
use prost::Message;
use rocksdb::{WriteBatch, WriteOptions};

pub(crate) use self::append::is_earlier;
pub use self::objects::is_sparse;
use crate::{
    catalog::Growth,
    database::Database,
    error::{check_format, damaged},
    families::{CATALOG, DECLARATIONS, LINEAGE, PROGRESS, TENANTS, TOMBSTONES, TOTALS, UNVERIFIED},
    key::{self, PartitionKey, RowKey},
    limits::ROW_OVERHEAD_BYTES,
    rocks::{decode, to_io},
};

/// About the bytes that a log entry with this command, or with none, takes once it is decoded.
pub fn command_weight(command: Option<&Kind>) -> usize {
    let rows = if let Some(Kind::Append(append)) = command { append.rows.len() } else { 0 };
    command.map_or(0, Kind::encoded_len) + (1 + rows) * ROW_OVERHEAD_BYTES
}

pub fn command_of(entry: &LogEntry) -> Option<&Kind> {
    let Some(Payload::Command(command)) = &entry.payload else { return None };
    command.kind.as_ref()
}

/// Applies `entries`. Each write is atomic, and carries the index of its last entry.
pub fn apply(database: &Database, entries: Vec<LogEntry>) -> io::Result<Vec<Outcome>> {
    let mut changes = Changes::new(database);
    // A batch that grows copies all that it holds.
    changes.batch = WriteBatch::with_capacity_bytes(entries.iter().map(command_of).map(command_weight).sum());
    let mut outcomes = Vec::new();
    for entry in entries {
        // These walk or delete ranges of keys, which sees only what has been written. Blocks are read from the catalog.
        let stands_alone = matches!(
            command_of(&entry),
            Some(
                Kind::Purge(_)
                    | Kind::Erase(_)
                    | Kind::Expire(_)
                    | Kind::ForgetNonces(_)
                    | Kind::Block(_)
                    | Kind::Objects(_)
            )
        );
        if stands_alone {
            changes.commit()?;
        }
        outcomes.push(changes.entry(entry)?);
        if stands_alone {
            changes.commit()?;
        }
    }
    changes.commit()?;
    Ok(outcomes)
}

/// A write in the making.
struct Changes<'a> {
    database: &'a Database,
    /// What nothing reads back before the commit: the deletions of expired rows.
    batch: WriteBatch,
    /// Everything else, by family and key, so that later commands see what earlier ones did. `None` deletes.
    pending: HashMap<&'static str, BTreeMap<Vec<u8>, Option<Vec<u8>>>>,
    /// The same for messages.
    messages: BTreeMap<RowKey, Option<Bytes>>,
    /// The objects that the current entry has changed. `None` forgets one.
    objects: BTreeMap<u64, Option<BucketObject>>,
    has_freed_places: bool,
    progress: Progress,
    /// These three are `None` until they change.
    tenants: Option<Tenants>,
    lineage: Option<Lineage>,
    declarations: Option<Declarations>,
    streams: HashMap<StreamId, CatalogEntry>,
    /// It reaches the `totals` family at the commit.
    growth: HashMap<PartitionKey, Growth>,
    /// The rows and bytes that the current entry has taken away.
    removed: (u64, u64),
    block: Option<Block>,
}

impl Changes<'_> {
    fn new(database: &Database) -> Changes<'_> {
        let progress = database.catalog.read().progress.clone();
        Changes {
            database,
            batch: WriteBatch::default(),
            pending: HashMap::new(),
            messages: BTreeMap::new(),
            objects: BTreeMap::new(),
            has_freed_places: false,
            progress,
            tenants: None,
            lineage: None,
            declarations: None,
            removed: (0, 0),
            streams: HashMap::new(),
            growth: HashMap::new(),
            block: None,
        }
    }

    fn entry(&mut self, entry: LogEntry) -> io::Result<Outcome> {
        self.progress.applied = entry.id;
        self.note_epoch(&entry);
        let mut outcome = Outcome { index: self.index(), ..Outcome::default() };
        let command = match entry.payload {
            Some(Payload::Command(command)) => command.kind,
            Some(Payload::Blank(_)) => return Ok(outcome),
            Some(Payload::Membership(membership)) => {
                self.change_members(membership);
                return Ok(outcome);
            }
            None => None,
        };
        let command = command.ok_or_else(|| damaged("a log entry is of an unknown kind"))?;
        // These come round on an idle provider too, and a restore can do without them.
        if !matches!(command, Kind::CatalogUpdate(_) | Kind::ForgetNonces(_) | Kind::Verify(_) | Kind::Backfill(_)) {
            self.note_change();
        }
        match command {
            Kind::Open(open) => {
                check_format("the cluster", open.format)?;
                self.progress.active_format = self.progress.active_format.max(open.format);
            }
            Kind::CatalogUpdate(update) => self.update_catalog(update),
            Kind::Backfill(notes) => self.note_backfill(notes),
            Kind::NoteMissing(note) => self.note_missing(&note),
            Kind::Append(append) => {
                for row in append.rows {
                    outcome.push_rows(self.append(row)?);
                }
            }
            Kind::SpendNonces(spend) => {
                outcome.fresh = spend.nonces.iter().map(|nonce| self.spend(nonce)).collect::<io::Result<_>>()?;
            }
            Kind::ForgetNonces(forget) => outcome.has_more = self.forget_nonces(forget.issued_before)?,
            Kind::Purge(purge) => {
                outcome.fresh = vec![self.spend(&purge.nonce.clone().unwrap_or_default())?];
                if outcome.fresh[0] {
                    self.purge(&purge, &mut outcome)?;
                }
            }
            Kind::Erase(erase) => self.erase(&erase, &mut outcome)?,
            Kind::Declare(declaration) => self.declare(declaration),
            Kind::Succeed(succeed) => self.succeed(succeed),
            Kind::Block(block) => self.block(block),
            Kind::TenantChange(change) => self.change_tenants(change),
            Kind::Audit(audit) => self.add_to_audit(audit),
            Kind::Expire(expire) => outcome.has_more = self.expire(&expire)?,
            Kind::Resolve(resolve) => self.resolve(&resolve)?,
            Kind::Judge(judge) => self.judge(judge)?,
            Kind::Objects(change) => outcome.has_more = self.change_objects(change)?,
            Kind::Verify(_) => {}
        }
        self.settle_objects()?;
        (outcome.removed_rows, outcome.removed_bytes) = std::mem::take(&mut self.removed);
        Ok(outcome)
    }

    /// While it is, members of the first release apply the same log, and have to reach the same state.
    fn is_first_format(&self) -> bool {
        self.progress.active_format <= FIRST_FORMAT
    }

    /// The current entry is one that a backup must not miss.
    fn note_change(&mut self) {
        if !self.is_first_format() {
            self.progress.changed_at = self.index();
        }
    }

    /// Of the entry that is being applied.
    fn index(&self) -> u64 {
        self.progress.log_index()
    }

    fn get<T: Message + Default>(&self, family: &'static str, key: &[u8]) -> io::Result<Option<T>> {
        match self.pending.get(family).and_then(|keys| keys.get(key)) {
            Some(value) => decode(Ok(value.as_ref())),
            None => self.database.get(family, key),
        }
    }

    fn may_have_tombstones(&self, stream_number: u64) -> bool {
        self.pending.contains_key(TOMBSTONES) || self.database.may_have_tombstones(stream_number)
    }

    fn put(&mut self, family: &'static str, key: &[u8], value: &impl Message) {
        self.pending.entry(family).or_default().insert(key.into(), Some(value.encode_to_vec()));
    }

    fn delete(&mut self, family: &'static str, key: &[u8]) {
        self.pending.entry(family).or_default().insert(key.into(), None);
    }

    /// Called for every change to a row, which gives its stream a new version. A partition keeps its totals once it is
    /// empty, since they are also the list of partitions that have been used.
    fn add_to_totals(&mut self, partition: PartitionKey, rows: i64, bytes: i64) {
        let growth = self.growth.entry(partition).or_default();
        growth.rows += rows;
        growth.bytes += bytes;
    }

    /// The commands that add or remove tombstones are written alone, so the format cannot have changed meanwhile.
    fn count_tombstones(&mut self) -> io::Result<()> {
        for (key, new) in self.pending.get(TOMBSTONES).filter(|_| !self.is_first_format()).into_iter().flatten() {
            let change =
                i64::from(new.is_some()) - i64::from(self.database.get::<Tombstone>(TOMBSTONES, key)?.is_some());
            if change != 0 {
                let (number, partition) = key::parse_partition(key)?;
                self.growth.entry(key::partition(number, partition)).or_default().tombstones += change;
            }
        }
        Ok(())
    }

    /// For each note of an unverified row that comes (1) or goes (-1): its stream's number, and the note.
    fn unverified_changes(&self) -> io::Result<Vec<(u64, Unverified, i64)>> {
        let mut changes = Vec::new();
        for (key, new) in self.pending.get(UNVERIFIED).into_iter().flatten() {
            let (number, _) = key::parse_partition(key)?;
            changes.extend(self.database.get(UNVERIFIED, key)?.map(|old| (number, old, -1)));
            changes.extend(decode(Ok(new.as_ref()))?.map(|new| (number, new, 1)));
        }
        Ok(changes)
    }

    fn commit(&mut self) -> io::Result<()> {
        let database = self.database;
        let mut batch = std::mem::take(&mut self.batch);
        self.count_tombstones()?;
        let mut totals = Vec::new();
        for (partition, growth) in self.growth.drain() {
            let old: PartitionTotals = database.get(TOTALS, &partition)?.unwrap_or_default();
            let new = growth.added_to(old);
            batch.put_cf(database.family(TOTALS), partition, new.encode_to_vec());
            totals.push((key::parse_partition(&partition)?.0, old, new));
        }
        for (key, payload) in std::mem::take(&mut self.messages) {
            match payload {
                Some(message) => database.messages().put(&mut batch, &key, &message),
                None => database.messages().remove(&mut batch, &key),
            }
        }
        let has_new_facts = {
            let catalog = database.catalog.read();
            self.streams.retain(|id, entry| catalog.streams.get(id) != Some(entry));
            self.streams.iter().any(|(id, entry)| catalog.streams.get(id).is_none_or(|old| old.facts != entry.facts))
        };
        for (id, entry) in &mut self.streams {
            let encoded = entry.encode_to_vec();
            // Decoded again, which copies. A field that is a slice of the leader's message would keep all of that in memory.
            *entry = CatalogEntry::decode(&encoded[..]).map_err(damaged)?;
            batch.put_cf(database.family(CATALOG), id.as_str(), encoded);
        }
        let unverified_changes = self.unverified_changes()?;
        for key in self.pending.get(TOMBSTONES).into_iter().flat_map(BTreeMap::keys) {
            database.catalog.write().with_tombstones.insert(key::parse_partition(key)?.0);
        }
        for (family, keys) in self.pending.drain() {
            let family = database.family(family);
            for (key, value) in keys {
                match value {
                    Some(value) => batch.put_cf(family, key, value),
                    None => batch.delete_cf(family, key),
                }
            }
        }
        if let Some(lineage) = &self.lineage {
            batch.put(LINEAGE, lineage.encode_to_vec());
        }
        if let Some(declarations) = &self.declarations {
            batch.put(DECLARATIONS, declarations.encode_to_vec());
        }
        if let Some(tenants) = &self.tenants {
            batch.put(TENANTS, tenants.encode_to_vec());
        }
        batch.put(PROGRESS, self.progress.encode_to_vec());
        let mut options = WriteOptions::default();
        options.disable_wal(true);
        database.db.write_opt(batch, &options).map_err(to_io)?;

        if std::mem::take(&mut self.has_freed_places) {
            database.segments()?.note_change();
        }
        database.has_new_catalog.fetch_or(has_new_facts, Ordering::Relaxed);
        let mut catalog = database.catalog.write();
        if has_new_facts || catalog.progress.search != self.progress.search {
            catalog.facts_version = self.index();
        }
        catalog.streams.extend(self.streams.drain());
        unverified_changes
            .into_iter()
            .for_each(|(number, note, change)| catalog.count_unverified(number, note, change));
        catalog.progress = self.progress.clone();
        totals.into_iter().for_each(|(number, old, new)| catalog.change_totals(number, old, new));
        if let Some(lineage) = self.lineage.take() {
            catalog.lineage = lineage;
        }
        catalog.lineage.applied = self.index();
        if let Some(declarations) = self.declarations.take() {
            catalog.declarations = declarations;
        }
        if let Some(tenants) = self.tenants.take() {
            catalog.tenants = Arc::new(tenants);
        }
        if let Some(block) = self.block.take() {
            catalog.change_block(block);
        }
        Ok(())
    }
}
