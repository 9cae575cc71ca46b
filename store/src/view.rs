//! The rows as of one moment. A view keeps erased rows on disk, so one that may be held for long can be taken away.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use pombal_proto::archive::{DigestResponse, LargePayload, Place, RowIndex};
use prost::Message;
use rocksdb::{DBRawIterator, IteratorMode, ReadOptions, Snapshot};

use crate::{
    database::{Database, Pair},
    error::damaged,
    families::DEFAULT,
    key::{self, RowKey},
    limits::LARGE_BYTES,
    location::{Found, Location, Remote},
    messages::MessageCursor,
    open_views::Closable,
    payload_keys::{self as keys, CONTENTS, PAYLOAD, PLACE},
    rocks::{decode, to_io},
};

self_cell::self_cell!(
    pub struct View {
        owner: Arc<Database>,
        #[covariant]
        dependent: Snapshot,
    }
);

impl View {
    pub fn of(database: Arc<Database>) -> View {
        View::new(database, |database| database.db.snapshot())
    }

    pub fn database(&self) -> &Database {
        self.borrow_owner()
    }

    pub fn get<T: Message + Default>(&self, family: &str, key: &[u8]) -> io::Result<Option<T>> {
        decode(self.borrow_dependent().get_cf(self.borrow_owner().family(family), key))
    }

    pub fn cursor(&self, family: &str, (first, last): (RowKey, RowKey), fill_cache: bool) -> DBRawIterator<'_> {
        let mut options = ReadOptions::default();
        options.set_iterate_lower_bound(first);
        options.set_iterate_upper_bound(key::after(&last));
        options.fill_cache(fill_cache);
        self.borrow_dependent().raw_iterator_cf_opt(self.borrow_owner().family(family), options)
    }

    /// At `start`, and good up to but excluding `end`. It leaves the cache alone.
    pub fn cursor_from(&self, family: &str, start: &[u8], end: &[u8]) -> DBRawIterator<'_> {
        let mut options = ReadOptions::default();
        options.set_iterate_upper_bound(end);
        options.fill_cache(false);
        let mut cursor = self.borrow_dependent().raw_iterator_cf_opt(self.borrow_owner().family(family), options);
        cursor.seek(start);
        cursor
    }

    /// For rows from `start` up to but excluding `end`.
    pub fn messages(&self, start: &[u8], end: &[u8], fill_cache: bool) -> MessageCursor<'_> {
        self.borrow_owner().messages().cursor(self.borrow_dependent(), start, end, fill_cache)
    }

    /// The keys of the default family from `start` up to but excluding `end`, with their values.
    pub fn walk(&self, start: &[u8], end: &[u8]) -> impl Iterator<Item = io::Result<Pair>> + use<'_> {
        let mut options = ReadOptions::default();
        options.set_iterate_range(start..end);
        self.borrow_dependent().iterator_opt(IteratorMode::Start, options).map(|pair| pair.map_err(to_io))
    }

    pub fn large_payload(&self, key: &RowKey) -> io::Result<Option<LargePayload>> {
        self.get(DEFAULT, &keys::of_row(PAYLOAD, key))
    }

    /// `None` if the row has no large payload.
    pub fn locate(&self, key: &RowKey) -> io::Result<Option<Location>> {
        if let Some(place) = self.get(DEFAULT, &keys::of_row(PLACE, key))? {
            return Ok(Some(Location::Local(place)));
        }
        match self.large_payload(key)? {
            Some(payload) if payload.object == 0 => Err(damaged("a large message is in no segment and in no object")),
            payload => Ok(payload.map(|payload| Location::Cold(Remote::from(&payload)))),
        }
    }

    /// Of a row that is in the index. `inline` is from [`View::payloads`], and rows must come in ascending order.
    pub fn message(&self, key: &RowKey, index: &RowIndex, inline: &mut MessageCursor<'_>) -> io::Result<Found> {
        let location = if (index.message_bytes as usize) < LARGE_BYTES { None } else { self.locate(key)? };
        Ok(match location {
            Some(Location::Local(place)) => Found::Bytes(self.database().segments()?.read(&place)?),
            Some(Location::Cold(remote)) => Found::Cold(remote),
            None => Found::Bytes(inline.read(key)?),
        })
    }

    /// The rows whose payloads lie in one segment, in the order of their offsets.
    pub fn extents(&self, prefix: &[u8]) -> io::Result<Vec<(RowKey, Place)>> {
        let place = |pair: io::Result<Pair>| {
            let key = key::parse(&Vec::<u8>::decode(&*pair?.1).map_err(damaged)?)?;
            Ok((key, self.get(DEFAULT, &keys::of_row(PLACE, &key))?.ok_or_else(|| damaged("an extent has no place"))?))
        };
        self.walk(prefix, &keys::end_of(prefix)).map(place).collect()
    }

    /// The same for one object.
    pub fn contents(&self, object: u64) -> io::Result<Vec<(RowKey, LargePayload)>> {
        let payload = |pair: io::Result<Pair>| {
            let key = keys::row_in(&pair?.0)?;
            Ok((key, self.large_payload(&key)?.ok_or_else(|| damaged("an object lists a row that has no payload"))?))
        };
        let prefix = keys::numbered(CONTENTS, object);
        let mut rows = self.walk(&prefix, &keys::end_of(&prefix)).map(payload).collect::<io::Result<Vec<_>>>()?;
        rows.sort_by_key(|(_, payload)| payload.offset);
        Ok(rows)
    }
}

/// A view that lasts until it is dropped, or closed for a scrub.
pub struct ClosableView {
    /// It shows at least this much of the log.
    pub index: u64,
    pub opened_at: Instant,
    view: Mutex<Option<View>>,
    is_closed: AtomicBool,
}

impl ClosableView {
    pub(crate) fn of(database: Arc<Database>) -> Arc<ClosableView> {
        let index = database.log_index();
        let lease =
            Arc::new(ClosableView { index, opened_at: Instant::now(), view: None.into(), is_closed: false.into() });
        // Listed before it is filled, so that no sweep frees a payload which it shows.
        let mut view = lease.view.lock();
        database.views.add(Arc::<ClosableView>::downgrade(&lease));
        // The sweeps go by the views of the database that has replaced it, so its payloads may be gone.
        *view = (!database.is_retired()).then(|| View::of(database));
        drop(view);
        lease
    }

    /// A hash of everything that is the same on all members. This blocks.
    pub fn digest(&self) -> io::Result<DigestResponse> {
        self.read(View::digest)
    }

    /// This blocks. Damage that `read` finds stops the member.
    pub(crate) fn read<T>(&self, read: impl FnOnce(&View) -> io::Result<T>) -> io::Result<T> {
        let view = self.view.lock();
        let view = view.as_ref().ok_or_else(|| io::Error::other("the read has outlived the rows that it began on"))?;
        view.borrow_owner().faults.check(read(view))
    }
}

impl Closable for ClosableView {
    fn log_index(&self) -> u64 {
        self.index
    }

    fn is_open(&self) -> bool {
        !self.is_closed.load(Ordering::Acquire)
    }

    fn age(&self) -> Duration {
        self.opened_at.elapsed()
    }

    fn close(&self) {
        *self.view.lock() = None;
        self.is_closed.store(true, Ordering::Release);
    }
}
