//! What a member notes for itself beside its log. None of it is synced at once, and its calls block.

use std::{
    io,
    sync::Arc,
    time::{Duration, Instant, UNIX_EPOCH},
};

use parking_lot::Mutex;
use pombal_store::{
    FaultReporter,
    rocks::{decode, to_io},
};
use prost::Message;
use rocksdb::DB;

/// The index of the last entry that is known to be committed.
const COMMITTED: &[u8] = b"committed";
/// The rows' `erased_at`, as of the last scrub of this member's files.
pub const SCRUBBED: &[u8] = b"scrubbed";
/// When the oldest erasure since then was applied, in seconds since the epoch. Zero if there is none.
const UNSCRUBBED_SINCE: &[u8] = b"unscrubbed_since";

pub struct Notes {
    db: Arc<DB>,
    faults: FaultReporter,
    /// The age of that erasure at one instant. The machine's clock is needed only across a restart.
    unscrubbed: Mutex<Option<(Duration, Instant)>>,
}

fn now() -> Duration {
    UNIX_EPOCH.elapsed().unwrap_or_default()
}

impl Notes {
    pub(super) fn open(db: Arc<DB>, faults: FaultReporter) -> io::Result<Notes> {
        let notes = Notes { db, faults, unscrubbed: Mutex::default() };
        let since = notes.get(UNSCRUBBED_SINCE)?;
        *notes.unscrubbed.lock() =
            (since > 0).then(|| (now().saturating_sub(Duration::from_secs(since)), Instant::now()));
        Ok(notes)
    }

    fn get(&self, key: &[u8]) -> io::Result<u64> {
        Ok(self.faults.check(decode(self.db.get_pinned(key)))?.unwrap_or(0))
    }

    fn put(&self, key: &[u8], value: u64) -> io::Result<()> {
        self.faults.check(self.db.put(key, value.encode_to_vec()).map_err(to_io))
    }

    pub fn committed(&self) -> io::Result<u64> {
        self.get(COMMITTED)
    }

    /// It follows those entries in the write-ahead file, so it never outlasts them.
    pub fn set_committed(&self, index: u64) -> io::Result<()> {
        self.put(COMMITTED, index)
    }

    pub fn scrubbed(&self) -> io::Result<u64> {
        self.get(SCRUBBED)
    }

    /// A note that is lost costs one more scrub.
    pub fn set_scrubbed(&self, erased_at: u64) -> io::Result<()> {
        self.put(SCRUBBED, erased_at)
    }

    /// The age of the oldest erasure whose bytes may still be on disk. This one does not block.
    pub fn unscrubbed_for(&self) -> Option<Duration> {
        self.unscrubbed.lock().map(|(age, at)| age + at.elapsed())
    }

    pub fn set_unscrubbed_for(&self, age: Option<Duration>) -> io::Result<()> {
        *self.unscrubbed.lock() = age.map(|age| (age, Instant::now()));
        self.put(UNSCRUBBED_SINCE, age.map_or(0, |age| now().saturating_sub(age).as_secs()))
    }

    pub fn note_erasure(&self) -> io::Result<()> {
        if self.unscrubbed_for().is_none() { self.set_unscrubbed_for(Some(Duration::ZERO)) } else { Ok(()) }
    }
}
