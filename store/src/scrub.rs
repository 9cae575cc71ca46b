//! Rewrites the table files that hold erased rows. Everything here blocks.

use std::io;

use rocksdb::WriteBatch;

use crate::{
    database::Database,
    families::{ERASED, INDEX},
    key::{self, RowKey},
    limits::PAGE_ROWS_MAX,
    rocks::{compact, to_io},
};

/// About one table file. Erased rows that are closer than this are dealt with together, so no file is rewritten often.
const GAP_BYTES_MAX: u64 = 64 << 20;

impl Database {
    pub fn has_unscrubbed(&self) -> io::Result<bool> {
        Ok(self.erased(u64::MAX).next().transpose()?.is_some())
    }

    /// Whether a read that began before the log reached `index` is still under way.
    pub fn has_views_before(&self, index: u64) -> bool {
        self.views.has_before(index)
    }

    /// Leaves the rows that were erased up to `index` in no table file. It breaks the reads that could still see them.
    pub fn scrub(&self, index: u64) -> io::Result<()> {
        self.views.close_before(index);
        self.flush()?;
        let rewrite = |(first, last): (RowKey, RowKey)| {
            self.payloads().compact(&first, &last)?;
            compact(&self.db, self.family(INDEX), &first, &last)
        };
        let mut span: Option<(RowKey, RowKey)> = None;
        for erased in self.erased(index) {
            let (row, _) = erased?;
            span = match span {
                Some((first, last)) if self.payloads().disk_bytes_between(&last, &row) < GAP_BYTES_MAX => {
                    Some((first, row))
                }
                done => done.map(rewrite).transpose().map(|_| Some((row, row)))?,
            };
        }
        span.map(rewrite).transpose()?;

        let mut batch = WriteBatch::default();
        for erased in self.erased(index) {
            let (row, index) = erased?;
            batch.delete_cf(self.family(ERASED), key::erased(&row, index));
            if batch.len() == PAGE_ROWS_MAX {
                self.db.write_without_wal(std::mem::take(&mut batch)).map_err(to_io)?;
            }
        }
        self.db.write_without_wal(batch).map_err(to_io)?;
        self.flush()
    }

    fn erased(&self, up_to: u64) -> impl Iterator<Item = io::Result<(RowKey, u64)>> {
        let notes = self.walk(ERASED, &[], &[0xff]).map(|item| key::parse_erased(&item?.0));
        notes.filter(move |note| !note.as_ref().is_ok_and(|&(_, index)| index > up_to))
    }
}
