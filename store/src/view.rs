//! The rows as of one moment. A view keeps erased rows on disk, so one that may be held for long can be taken away.

use std::{io, sync::Arc, time::Instant};

use parking_lot::Mutex;
use pombal_proto::archive::DigestResponse;
use prost::Message;
use ring::digest::{Context, SHA256};
use rocksdb::{DBRawIterator, ReadOptions, Snapshot};

use crate::{
    database::Database,
    families::{ERASED, FAMILIES, INDEX},
    key::{self, RowKey},
    open_views::Closable,
    payloads::PayloadCursor,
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
    pub fn payloads(&self, start: &[u8], end: &[u8], fill_cache: bool) -> PayloadCursor<'_> {
        self.borrow_owner().payloads().cursor(self.borrow_dependent(), start, end, fill_cache)
    }

    /// Reads everything, and so checks every block's checksum too.
    pub fn digest(&self) -> io::Result<DigestResponse> {
        let mut hash = Context::new(&SHA256);
        let mut rows = 0;
        for (number, name) in (0u8..).zip(FAMILIES).filter(|(_, name)| *name != ERASED) {
            let mut options = ReadOptions::default();
            options.fill_cache(false);
            let mut cursor = self.borrow_dependent().raw_iterator_cf_opt(self.borrow_owner().family(name), options);
            cursor.seek_to_first();
            while let Some((key, value)) = cursor.item() {
                let [key_length, value_length] = [key, value].map(|bytes| (bytes.len() as u32).to_be_bytes());
                [&[number][..], &key_length, &value_length, key, value].iter().for_each(|bytes| hash.update(bytes));
                rows += u64::from(name == INDEX);
                cursor.next();
            }
            cursor.status().map_err(to_io)?;
        }
        Ok(DigestResponse { rows, sha256: hash.finish().as_ref().to_vec().into() })
    }
}

/// A view that lasts until it is dropped, or closed for a scrub.
pub struct Lease {
    /// It shows at least this much of the log.
    pub index: u64,
    pub opened_at: Instant,
    view: Mutex<Option<View>>,
}

impl Lease {
    pub(crate) fn of(database: Arc<Database>) -> Arc<Lease> {
        let index = database.catalog.read().progress.applied.map_or(0, |id| id.index);
        let lease = Arc::new(Lease { index, opened_at: Instant::now(), view: Some(View::of(database.clone())).into() });
        database.views.add(Arc::<Lease>::downgrade(&lease));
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

impl Closable for Lease {
    fn log_index(&self) -> u64 {
        self.index
    }

    fn is_open(&self) -> bool {
        self.view.lock().is_some()
    }

    fn close(&self) {
        *self.view.lock() = None;
    }
}
