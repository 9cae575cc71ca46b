//! The rows as of one moment. A view keeps erased rows on disk, so one that may be held for long can be taken away.

use std::{
    io,
    sync::{Arc, Weak},
    time::Instant,
};

use parking_lot::Mutex;
use pombal_proto::archive::DigestResponse;
use prost::Message;
use ring::digest::{Context, SHA256};
use rocksdb::{DBRawIterator, ReadOptions, Snapshot};

use super::{
    database::{Database, ERASED, FAMILIES, INDEX, decode},
    key::{self, RowKey},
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

    /// Reads everything, and so checks every block's checksum too.
    pub fn digest(&self) -> io::Result<DigestResponse> {
        let (mut hash, mut rows) = (Context::new(&SHA256), 0);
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
            cursor.status().map_err(io::Error::other)?;
        }
        Ok(DigestResponse { rows, sha256: hash.finish().as_ref().to_vec().into() })
    }
}

/// A view that lasts until it is dropped, or closed by [`Views::close_before`].
pub struct Lease {
    /// It shows at least this much of the log.
    pub index: u64,
    pub opened_at: Instant,
    view: Mutex<Option<View>>,
}

impl Lease {
    pub fn of(database: Arc<Database>) -> Arc<Lease> {
        let index = database.catalog.read().progress.applied.map_or(0, |id| id.index);
        let lease = Arc::new(Lease { index, opened_at: Instant::now(), view: Some(View::of(database.clone())).into() });
        let mut leases = database.views.0.lock();
        if leases.len() == leases.capacity() {
            leases.retain(|lease| lease.strong_count() > 0);
            let live = leases.len();
            leases.reserve(live);
        }
        leases.push(Arc::downgrade(&lease));
        lease
    }

    /// This blocks. Damage that `read` finds stops the member.
    pub fn read<T>(&self, read: impl FnOnce(&View) -> io::Result<T>) -> io::Result<T> {
        let view = self.view.lock();
        let view = view.as_ref().ok_or_else(|| io::Error::other("the read has outlived the rows that it began on"))?;
        view.borrow_owner().alarm.check(read(view))
    }
}

/// One database's leases. These calls block, for as long as a lease is being read.
#[derive(Default)]
pub struct Views(Mutex<Vec<Weak<Lease>>>);

impl Views {
    fn before(&self, index: u64) -> Vec<Arc<Lease>> {
        let leases: Vec<_> = self.0.lock().iter().filter_map(Weak::upgrade).collect();
        leases.into_iter().filter(|lease| lease.index < index).collect()
    }

    pub fn has_before(&self, index: u64) -> bool {
        self.before(index).iter().any(|lease| lease.view.lock().is_some())
    }

    pub fn close_before(&self, index: u64) {
        self.before(index).iter().for_each(|lease| *lease.view.lock() = None);
    }
}
