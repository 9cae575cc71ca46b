//! Rewrites the table files that hold erased rows, a few at a time. Everything here blocks.

use std::{io, sync::atomic::Ordering};

use rocksdb::WriteBatch;

use crate::{
    database::Database,
    families::{ERASED, INDEX},
    key::{self, RowKey},
    rocks::{compact, to_io},
};

/// Their keys are held in memory.
const ROWS_PER_STEP_MAX: usize = 100_000;

impl Database {
    pub fn has_unscrubbed(&self) -> io::Result<bool> {
        self.has_unscrubbed_up_to(u64::MAX)
    }

    /// A no takes a walk through the notes of all later erasures, so it is remembered.
    pub fn has_unscrubbed_up_to(&self, index: u64) -> io::Result<bool> {
        if index < self.scrubbed_below.load(Ordering::Relaxed) {
            return Ok(false);
        }
        let applied = self.log_index();
        let has_any = self.erased(index).next().transpose()?.is_some();
        if !has_any {
            self.scrubbed_below.fetch_max(index.saturating_add(1).min(applied), Ordering::Relaxed);
        }
        Ok(has_any)
    }

    /// Whether a read that began before the log reached `index` is still under way.
    pub fn has_views_before(&self, index: u64) -> bool {
        self.views.has_before(index)
    }

    /// About the free disk space that [`Database::scrub_step`] needs.
    pub fn scrub_step_bytes(&self) -> io::Result<u64> {
        Ok(self.table_bytes()?.min(2 * self.headroom.step_bytes()))
    }

    /// Breaks the reads that could still see the rows that were erased up to `index`.
    pub fn begin_scrub(&self, index: u64) -> io::Result<()> {
        self.views.close_before(index);
        self.flush()
    }

    /// Takes some of those rows out of the table files, and returns whether it found any.
    pub fn scrub_step(&self, index: u64) -> io::Result<bool> {
        let notes = self.next_to_scrub(index)?;
        let (Some((first, _)), Some((last, _))) = (notes.first(), notes.last()) else {
            return self.flush().map(|()| false);
        };
        self.messages().compact(first, last)?;
        compact(&self.db, self.family(INDEX), first, last)?;
        // Only now, so that a step that fails or is interrupted is taken again.
        let mut batch = WriteBatch::default();
        notes.iter().for_each(|(row, index)| batch.delete_cf(self.family(ERASED), key::erased(row, *index)));
        self.db.write_without_wal(batch).map_err(to_io)?;
        Ok(true)
    }

    /// Rows that lie within a file's size of each other are taken together, so that no file is rewritten often.
    fn next_to_scrub(&self, index: u64) -> io::Result<Vec<(RowKey, u64)>> {
        let mut notes: Vec<(RowKey, u64)> = Vec::new();
        for note in self.erased(index).take(ROWS_PER_STEP_MAX) {
            let note = note?;
            let is_beyond = |from: Option<&(RowKey, u64)>, bytes| {
                from.is_some_and(|(from, _)| self.messages().disk_bytes_between(from, &note.0) >= bytes)
            };
            if is_beyond(notes.last(), self.headroom.file_bytes())
                || is_beyond(notes.first(), self.headroom.step_bytes())
            {
                break;
            }
            notes.push(note);
        }
        Ok(notes)
    }

    fn erased(&self, up_to: u64) -> impl Iterator<Item = io::Result<(RowKey, u64)>> {
        let notes = self.walk(ERASED, &[], &[0xff]).map(|item| key::parse_erased(&item?.0));
        notes.filter(move |note| !note.as_ref().is_ok_and(|&(_, index)| index > up_to))
    }
}
