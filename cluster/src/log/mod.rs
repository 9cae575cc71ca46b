//! The Raft log and vote, in a RocksDB database of their own.
//!
//! A write is readable when its call returns and durable when [`sync::Syncer`] says so. All writes share one
//! write-ahead log, so they reach the disk in order, and one sync covers every write before it.
//!
//! Entries are keyed by their index, as eight big-endian bytes. A purge only moves a mark, and files go once they are
//! wholly below it. Deleting the keys would make RocksDB rewrite the live entries too, just when the disk is busiest.

mod notes;
mod overwritten;
mod payloads;
mod sync;
mod tail;

use std::{
    fmt::Debug,
    fs, io,
    ops::{Bound, Range, RangeBounds},
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use bytes::Bytes;
use futures::{Stream, StreamExt, TryStreamExt, stream};
use openraft::{
    LogState, RaftLogReader,
    storage::{IOFlushed, RaftLogStorage},
};
use parking_lot::Mutex;
use pombal_proto::{
    archive as pb,
    memory::{Memory, Share},
};
use pombal_store::{
    FaultReporter, Segments, damaged,
    files::blocking,
    rocks::{self, base_options, decode, to_io},
};
use prost::Message;
use rocksdb::{ColumnFamily, DB, DBCompressionType, DBRecoveryMode, Direction, IteratorMode, ReadOptions, WriteBatch};
use rustix::fs::{Mode, OFlags};

pub use self::{notes::Notes, overwritten::Overwritten};
use self::{notes::SCRUBBED, sync::Syncer, tail::Tail};
use crate::{
    limits::{ENTRIES_BYTES, LOG_TAIL_BYTES},
    raft::{self, Entry, LogId, Types, Vote},
};

const ENTRIES: &str = "entries";
const VOTE: &[u8] = b"vote";
const PURGED: &[u8] = b"purged";

#[derive(Clone)]
pub struct Log {
    pub notes: Arc<Notes>,
    pub overwritten: Arc<Overwritten>,
    db: Arc<DB>,
    segments: Arc<Segments>,
    syncer: Arc<Syncer>,
    tail: Arc<Mutex<Tail>>,
    /// The index after the last that is purged. Entries below it may still be stored, and are never returned.
    first: Arc<AtomicU64>,
    /// What was on disk at start, plus everything appended since.
    bytes_written: Arc<AtomicU64>,
    /// Told here, since openraft passes errors on only as text.
    faults: FaultReporter,
}

impl Log {
    pub fn open(path: &Path, memory: Memory, segments: Arc<Segments>, faults: FaultReporter) -> io::Result<Log> {
        let mut options = base_options(memory)?;
        options.set_compression_type(DBCompressionType::None);
        // Only a follower that is behind reads these files, so they are kept out of the page cache where that is possible.
        options.set_use_direct_io_for_flush_and_compaction(allows_direct_io(path));
        // Its files do not overlap, so a pile of them slows no read.
        options.set_level_zero_slowdown_writes_trigger(64);
        options.set_level_zero_stop_writes_trigger(96);
        // A torn last write was never acknowledged. Damage before it would lose acknowledged entries, and is refused.
        options.set_wal_recovery_mode(DBRecoveryMode::TolerateCorruptedTailRecords);
        // The rarely written vote would otherwise keep old write-ahead files alive.
        options.set_max_total_wal_size(4 * memory.of(Share::Memtable) as u64);
        let db = DB::open_cf_with_opts(&options, path, [(ENTRIES, options.clone())]).map_err(to_io)?;
        let first = decode::<pb::LogId>(db.get_pinned(PURGED))?.map_or(0, |id| id.index + 1);
        let db = Arc::new(db);
        let syncer = Arc::new(Syncer::start(db.clone(), segments.clone(), &path.join("synced"), faults.clone())?);
        let notes = Arc::new(Notes::open(db.clone(), faults.clone())?);
        if let Some(torn) = payloads::recover(&db, &segments, first, notes.committed()?)? {
            let mut batch = WriteBatch::default();
            truncate(&mut batch, entries(&db), torn);
            db.write(batch).and_then(|()| db.flush_wal(true)).map_err(to_io)?;
        }
        let on_disk = rocks::table_bytes(&db, entries(&db))? + segments.logged_bytes();
        let first = Arc::new(first.into());
        let tail = Arc::new(Tail::new(LOG_TAIL_BYTES).into());
        Ok(Log {
            notes,
            overwritten: Arc::default(),
            db,
            segments,
            syncer,
            tail,
            first,
            bytes_written: Arc::new(AtomicU64::new(on_disk)),
            faults,
        })
    }

    pub fn bytes_written(&self) -> u64 {
        self.bytes_written.load(Ordering::Relaxed)
    }

    pub async fn table_bytes(&self) -> io::Result<u64> {
        self.with_db(|db| rocks::table_bytes(db, entries(db))).await
    }

    /// With the payloads that it names.
    pub async fn disk_bytes(&self) -> io::Result<u64> {
        let segments = self.segments.clone();
        self.with_db(move |db| Ok(rocks::table_bytes(db, entries(db))? + segments.logged_bytes())).await
    }

    pub fn is_stuck(&self) -> bool {
        self.syncer.is_stuck()
    }

    /// Leaves purged and truncated entries in no file, the write-ahead files included.
    pub async fn compact(&self) -> io::Result<()> {
        let first = self.first.load(Ordering::Relaxed);
        self.write(move |batch, entries| batch.delete_range_cf(entries, 0u64.to_be_bytes(), first.to_be_bytes()))
            .await?;
        self.with_db(|db| {
            db.flush().map_err(to_io)?;
            db.flush_cf(entries(db)).map_err(to_io)?;
            rocks::compact(db, entries(db), &0u64.to_be_bytes(), &u64::MAX.to_be_bytes())
        })
        .await
    }

    /// Removes the files that hold only purged entries, none of them past `index`. Raft's own call to purge leaves that
    /// out, because all of Raft waits for it.
    pub async fn free_up_to(&self, index: u64) -> io::Result<()> {
        let Some(purged) = self.first.load(Ordering::Relaxed).checked_sub(1) else { return Ok(()) };
        let (first, last) = (0u64.to_be_bytes(), index.min(purged).to_be_bytes());
        self.with_db(move |db| db.delete_file_in_range_cf(entries(db), first, last).map_err(to_io)).await
    }

    async fn keep_logged(&self, entries: Range<u64>) -> io::Result<()> {
        let segments = self.segments.clone();
        Ok(tokio::task::spawn_blocking(move || segments.keep_logged(entries)).await?)
    }

    async fn with_db<T: Send + 'static>(
        &self,
        work: impl FnOnce(&DB) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let db = self.db.clone();
        self.faults.check(blocking(move || work(&db)).await)
    }

    async fn write(&self, fill: impl FnOnce(&mut WriteBatch, &ColumnFamily) + Send + 'static) -> io::Result<()> {
        self.with_db(|db| {
            let mut batch = WriteBatch::default();
            fill(&mut batch, entries(db));
            db.write(batch).map_err(to_io)
        })
        .await
    }

    /// A batch of the entries from `start` up to but excluding `end`. It is empty once there are no more.
    pub async fn batch(&self, start: u64, end: u64) -> io::Result<Vec<Entry>> {
        self.read(start, end, ENTRIES_BYTES, Payloads::Read).await
    }

    /// The same, but large payloads may be left out.
    pub async fn batch_to_apply(&self, start: u64, end: u64) -> io::Result<Vec<Entry>> {
        self.read(start, end, ENTRIES_BYTES, Payloads::Leave).await
    }

    /// Entries from `start` up to but excluding `end`, stopping once they have `bytes` bytes.
    async fn read(&self, start: u64, end: u64, bytes: usize, with: Payloads) -> io::Result<Vec<Entry>> {
        let start = start.max(self.first.load(Ordering::Relaxed));
        if start >= end {
            return Ok(Vec::new());
        }
        if let Some(found) = self.tail.lock().read(start, end, bytes) {
            return Ok(found);
        }
        let segments = (with == Payloads::Read).then(|| self.segments.clone());
        let found = self.with_db(move |db| read_stored(db, segments.as_deref(), start..end, bytes)).await?;
        found.into_iter().map(raft::entry_from_pb).collect()
    }

    /// For a backup: entries from exactly `start` on, without their large payloads. It takes purged ones too while they
    /// are still stored, which under a flood of large payloads is much longer.
    pub async fn read_applied(&self, start: u64, end: u64, bytes: usize) -> io::Result<Vec<pb::LogEntry>> {
        let mut found = self.with_db(move |db| read_stored(db, None, start..end, bytes)).await?;
        let in_order = (start..).zip(&found).take_while(|(index, entry)| entry.id.is_some_and(|id| id.index == *index));
        found.truncate(in_order.count());
        found
            .iter_mut()
            .flat_map(|entry| payloads::large_rows(payloads::command_of(entry)))
            .for_each(|row| row.place = None);
        Ok(found)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Payloads {
    Read,
    Leave,
}

/// With `segments`, their large payloads are read too.
fn read_stored(
    db: &DB,
    segments: Option<&Segments>,
    indexes: Range<u64>,
    bytes: usize,
) -> io::Result<Vec<pb::LogEntry>> {
    let mut options = ReadOptions::default();
    options.set_iterate_upper_bound(indexes.end.to_be_bytes());
    options.fill_cache(false);
    let mut cursor = db.raw_iterator_cf_opt(entries(db), options);
    cursor.seek(indexes.start.to_be_bytes());
    let mut found = Vec::new();
    let mut total = 0;
    while let Some(value) = cursor.value().filter(|_| total < bytes) {
        total += value.len();
        let mut entry = pb::LogEntry::decode(Bytes::copy_from_slice(value)).map_err(damaged)?;
        if let Some(segments) = segments {
            match payloads::read(segments, &mut entry) {
                // It has been purged or overwritten meanwhile.
                Err(_) if !segments.is_logged(entry.id.map_or(0, |id| id.index)) => break,
                read => total += read?,
            }
        }
        found.push(entry);
        cursor.next();
    }
    cursor.status().map_err(to_io)?;
    Ok(found)
}

/// At least the bytes that it takes in the database.
fn stored_weight(entry: &mut Entry) -> usize {
    raft::weight(entry) - payloads::large_rows(raft::command_mut(entry)).map(|row| row.message.len()).sum::<usize>()
}

/// Removes the entries from `first` on.
fn truncate(batch: &mut WriteBatch, entries: &ColumnFamily, first: u64) {
    batch.delete_range_cf(entries, first.to_be_bytes(), u64::MAX.to_be_bytes());
    batch.delete_range(payloads::key(first), payloads::key(u64::MAX));
    // These entries may hold a copy of an erased row, and no apply will ever notice.
    batch.delete(SCRUBBED);
}

/// Shows each entry from `start` on, in the log of a member that is not running. It changes nothing there, and it blocks.
pub fn read_stopped(path: &Path, start: u64, mut visit: impl FnMut(Entry) -> io::Result<()>) -> io::Result<()> {
    let db = DB::open_cf_for_read_only(&base_options(Memory::MIN)?, path, [ENTRIES], false).map_err(to_io)?;
    let start = start.to_be_bytes();
    let mut pairs = db.iterator_cf(entries(&db), IteratorMode::From(&start, Direction::Forward));
    pairs.try_for_each(|pair| visit(decode_entry(&pair.map_err(to_io)?.1)?))
}

fn allows_direct_io(folder: &Path) -> bool {
    let probe = folder.join("probe");
    let _ = fs::create_dir_all(folder);
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::DIRECT | OFlags::CLOEXEC;
    let is_allowed = rustix::fs::open(&probe, flags, Mode::RUSR | Mode::WUSR).is_ok();
    let _ = fs::remove_file(probe);
    is_allowed
}

fn entries(db: &DB) -> &ColumnFamily {
    db.cf_handle(ENTRIES).expect("opened with this column family")
}

fn half_open(range: &impl RangeBounds<u64>) -> (u64, u64) {
    let start = match range.start_bound() {
        Bound::Included(&index) => index,
        Bound::Excluded(&index) => index.saturating_add(1),
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(&index) => index.saturating_add(1),
        Bound::Excluded(&index) => index,
        Bound::Unbounded => u64::MAX,
    };
    (start, end)
}

fn decode_entry(value: &[u8]) -> io::Result<Entry> {
    raft::entry_from_pb(pb::LogEntry::decode(Bytes::copy_from_slice(value)).map_err(damaged)?)
}

impl RaftLogReader<Types> for Log {
    async fn try_get_log_entries<R: RangeBounds<u64> + Clone + Debug + Send>(
        &mut self,
        range: R,
    ) -> io::Result<Vec<Entry>> {
        let (start, end) = half_open(&range);
        // openraft uses this to look for memberships and log ids, and to apply.
        self.read(start, end, usize::MAX, Payloads::Leave).await
    }

    /// The only limit on the size of a replication message.
    async fn limited_get_log_entries(&mut self, start: u64, end: u64) -> io::Result<Vec<Entry>> {
        self.batch(start, end).await
    }

    /// Feeds `apply`. The default would load the whole range at once, which after a restart can be most of the log.
    async fn entries_stream<R: RangeBounds<u64> + Clone + Debug + Send>(
        &mut self,
        range: R,
    ) -> impl Stream<Item = io::Result<Entry>> + Send {
        let (start, end) = half_open(&range);
        let batches = stream::try_unfold((self.clone(), start), move |(log, next)| async move {
            let batch = log.batch_to_apply(next, end).await?;
            let after = batch.last().map(|entry| entry.log_id.index + 1);
            io::Result::Ok(after.map(|after| (stream::iter(batch).map(Ok), (log, after))))
        });
        batches.try_flatten().boxed()
    }

    async fn read_vote(&mut self) -> io::Result<Option<Vote>> {
        Ok(self.with_db(|db| decode(db.get_pinned(VOTE))).await?.map(raft::vote_from_pb))
    }
}

impl RaftLogStorage<Types> for Log {
    type LogReader = Log;

    async fn get_log_state(&mut self) -> io::Result<LogState<Types>> {
        self.with_db(|db| {
            let last_purged_log_id = decode(db.get_pinned(PURGED))?.map(raft::log_id_from_pb);
            let mut cursor = db.raw_iterator_cf(entries(db));
            cursor.seek_to_last();
            cursor.status().map_err(to_io)?;
            let last = cursor.value().map(decode_entry).transpose()?.map(|entry| entry.log_id);
            let last_log_id = last.into_iter().chain(last_purged_log_id).max_by_key(|id| id.index);
            Ok(LogState { last_purged_log_id, last_log_id })
        })
        .await
    }

    async fn get_log_reader(&mut self) -> Log {
        self.clone()
    }

    async fn save_vote(&mut self, vote: &Vote) -> io::Result<()> {
        let value = raft::vote_to_pb(*vote).encode_to_vec();
        self.write(|batch, _| batch.put(VOTE, value)).await?;
        self.syncer.sync().await
    }

    async fn append<I>(&mut self, new: I, flushed: IOFlushed<Types>) -> io::Result<()>
    where
        I: IntoIterator<Item = Entry> + Send,
        I::IntoIter: Send,
    {
        let mut new: Vec<Entry> = new.into_iter().collect();
        let (bytes_written, segments) = (self.bytes_written.clone(), self.segments.clone());
        let write = move |db: &DB| {
            // A batch that grows copies all that it holds.
            let mut batch = WriteBatch::with_capacity_bytes(new.iter_mut().map(stored_weight).sum());
            let mut payload_bytes = 0;
            for entry in &mut new {
                let index = entry.log_id.index;
                payload_bytes += payloads::write(&segments, &mut batch, index, raft::command_mut(entry))?;
                let mut stored = raft::entry_to_pb(entry.clone());
                payloads::large_rows(payloads::command_of(&mut stored)).for_each(|row| row.message = Bytes::new());
                batch.put_cf(entries(db), index.to_be_bytes(), stored.encode_to_vec());
            }
            bytes_written.fetch_add(batch.size_in_bytes() as u64 + payload_bytes, Ordering::Relaxed);
            db.write(batch).map_err(to_io).map(|()| new)
        };
        let kept = self.with_db(write).await?;
        kept.into_iter().for_each(|entry| self.tail.lock().push(entry));
        self.syncer.after_sync(move |result| flushed.io_completed(result)).await
    }

    async fn truncate_after(&mut self, last: Option<LogId>) -> io::Result<()> {
        let first = last.map_or(0, |id| id.index + 1);
        let mut next = Some(first);
        while let Some(start) = next {
            let batch = self.batch(start, u64::MAX).await?;
            let has_room = self.overwritten.keep(batch.iter().filter_map(raft::command_of));
            next = batch.last().filter(|_| has_room).map(|entry| entry.log_id.index + 1);
        }
        self.tail.lock().clear();
        self.write(move |batch, entries| truncate(batch, entries, first)).await?;
        self.syncer.sync().await?;
        self.keep_logged(0..first).await
    }

    async fn purge(&mut self, upto: LogId) -> io::Result<()> {
        self.tail.lock().forget_up_to(upto.index);
        let first = upto.index + 1;
        let purge = move |batch: &mut WriteBatch, _: &ColumnFamily| {
            batch.put(PURGED, raft::log_id_to_pb(upto).encode_to_vec());
            batch.delete_range(payloads::key(0), payloads::key(first));
        };
        self.write(purge).await?;
        self.syncer.sync().await?;
        self.first.store(first, Ordering::Relaxed);
        self.keep_logged(first..u64::MAX).await
    }
}

#[cfg(test)]
mod tests {
    use openraft::{EntryPayload, storage::RaftLogStorageExt};

    use super::*;

    fn open(dir: &tempfile::TempDir) -> Log {
        let segments = Arc::new(Segments::open(&dir.path().join("segments"), 1 << 20).unwrap());
        Log::open(&dir.path().join("log"), Memory::MIN, segments, FaultReporter::default()).unwrap()
    }

    #[tokio::test]
    async fn an_entry_whose_payload_a_power_cut_has_torn_is_dropped_unless_it_was_synced() {
        let dir = tempfile::tempdir().unwrap();
        let entry = |index: u64| {
            let message = Bytes::from(vec![index as u8; 100_000]);
            let fingerprint = Some(pb::Fingerprint::of(&message, &Default::default()));
            let rows = vec![pb::NewRow { message, fingerprint, ..Default::default() }];
            let command = raft::Command { kind: pb::command::Kind::Append(pb::Append { rows }), origin: 1 };
            Entry {
                log_id: raft::log_id_from_pb(pb::LogId { index, ..Default::default() }),
                payload: EntryPayload::Normal(command),
            }
        };
        let (segment, note) = (dir.path().join("segments/00000001.seg"), dir.path().join("segments/synced"));
        let mut log = open(&dir);
        log.blocking_append([entry(1)]).await.unwrap();
        let synced_after_first = fs::read(&note).unwrap();
        log.blocking_append([entry(2), entry(3)]).await.unwrap();
        assert!(log.table_bytes().await.unwrap() == 0 && log.disk_bytes().await.unwrap() == 300_000);
        drop(log);

        fs::File::options().write(true).open(&segment).unwrap().set_len(250_000).unwrap();
        let error = open(&dir).batch(1, 9).await.unwrap_err();
        assert!(pombal_store::DiskFault::of(&error).is_some(), "{error}");
        fs::write(note, synced_after_first).unwrap();
        let mut kept = open(&dir).batch(1, 9).await.unwrap();
        let rows = kept.iter_mut().flat_map(|entry| payloads::large_rows(raft::command_mut(entry)));
        assert!(rows.map(|row| &row.message).eq(&[vec![1; 100_000], vec![2; 100_000]]));
    }

    #[tokio::test]
    async fn overwritten_rows_and_erasures_are_kept_to_be_proposed_again() {
        use pb::command::Kind;
        let dir = tempfile::tempdir().unwrap();
        let id = |index| raft::log_id_from_pb(pb::LogId { index, ..Default::default() });
        let [append, erase] = [Kind::Append(pb::Append::default()), Kind::Erase(pb::Erase::default())];
        let commands = [erase.clone(), append.clone(), Kind::Expire(pb::Expire::default()), erase.clone()];
        let entry = |(index, kind)| Entry {
            log_id: id(index),
            payload: EntryPayload::Normal(raft::Command { kind, origin: 1 }),
        };
        let mut log = open(&dir);
        log.blocking_append((0..).zip(commands).map(entry)).await.unwrap();
        log.truncate_after(Some(id(0))).await.unwrap();
        for expected in [append, erase] {
            assert_eq!(log.overwritten.oldest().await, Some(expected));
            log.overwritten.remove_oldest();
        }
        assert!(futures::FutureExt::now_or_never(log.overwritten.oldest()).is_none());
    }

    #[tokio::test]
    async fn a_purge_hides_entries_for_good_and_deletes_no_key() {
        let dir = tempfile::tempdir().unwrap();
        let id = |index| raft::log_id_from_pb(pb::LogId { index, ..Default::default() });
        let stored = |log: &Log| log.db.iterator_cf(entries(&log.db), IteratorMode::Start).count();
        let mut log = open(&dir);
        log.blocking_append((0..5).map(|index| Entry { log_id: id(index), payload: EntryPayload::Blank }))
            .await
            .unwrap();
        log.purge(id(2)).await.unwrap();
        drop(log);

        let mut log = open(&dir);
        assert!(log.try_get_log_entries(..).await.unwrap().iter().map(|entry| entry.log_id).eq([id(3), id(4)]));
        assert_eq!(stored(&log), 5);
        log.compact().await.unwrap();
        assert_eq!(stored(&log), 2);
        // As after a snapshot.
        log.purge(id(9)).await.unwrap();
        assert_eq!(log.get_log_state().await.unwrap().last_log_id, Some(id(9)));
    }
}
