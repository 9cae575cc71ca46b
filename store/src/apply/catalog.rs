//! Changes to what is known of streams.

use pombal_proto::{
    StreamId,
    archive::{Backfill, BackfillNotes, CatalogEntry, CatalogUpdate, ChainCursor, NoteMissing, StreamFacts},
};

use super::Changes;

impl Changes<'_> {
    /// The stream's entry, numbered now if it is new. A row may well arrive before the leader has seen its assignment.
    pub(super) fn stream(&mut self, id: StreamId) -> &mut CatalogEntry {
        self.streams.entry(id).or_insert_with_key(|id| {
            self.database.catalog.read().streams.get(id).cloned().unwrap_or_else(|| {
                self.progress.streams_numbered += 1;
                CatalogEntry { number: self.progress.streams_numbered, ..CatalogEntry::default() }
            })
        })
    }

    /// Neither facts nor the search move back, whatever a new leader with a lagging RPC proposes.
    pub(super) fn update_catalog(&mut self, update: CatalogUpdate) {
        for stream in update.streams {
            let (Ok(id), Some(facts)) = (stream.stream_id.parse(), stream.facts) else { continue };
            let fresh =
                (!self.is_first_format()).then(|| Backfill { assigned_in: self.index(), ..Backfill::default() });
            let entry = self.stream(id);
            if entry.facts.as_ref().is_none_or(|known| known.block <= facts.block) {
                // In the same write, so that no replica knows the stream as assigned and takes it for complete.
                if facts.assigned != entry.facts.as_ref().is_some_and(|known| known.assigned) {
                    entry.backfill = fresh.filter(|_| facts.assigned);
                }
                if facts.exists {
                    entry.missing_since = 0;
                }
                let is_news =
                    entry.facts.take().is_none_or(|known| StreamFacts { block: facts.block, ..known } != facts);
                entry.facts = Some(facts);
                if is_news {
                    self.note_change();
                }
            }
        }
        if let Some(search) = &update.search {
            self.progress.search.get_or_insert_default().merge(search);
        }
        self.progress.cursor = match (self.progress.cursor, update.cursor) {
            (Some(old), Some(new)) if touch(old, new) => {
                Some(ChainCursor { oldest: old.oldest.min(new.oldest), newest: old.newest.max(new.newest) })
            }
            (old, new) => old.or(new),
        };
    }

    pub(super) fn note_backfill(&mut self, BackfillNotes { notes }: BackfillNotes) {
        for note in notes {
            let Ok(id) = note.stream_id.parse() else { continue };
            let entry = self.stream(id);
            if entry.facts.as_ref().is_some_and(|facts| facts.assigned) {
                entry.backfill.get_or_insert_default().apply(note);
            }
        }
    }

    /// Only if the catalog agrees that the stream is gone, so that its return is sure to clear the note.
    pub(super) fn note_missing(&mut self, note: &NoteMissing) {
        let Ok(id) = note.stream_id.parse() else { return };
        let entry = self.stream(id);
        if entry.missing_since == 0 && entry.facts.as_ref().is_none_or(|facts| !facts.exists) {
            entry.missing_since = note.since;
        }
    }
}

/// Whether two runs of blocks form one, with none left out between them.
fn touch(a: ChainCursor, b: ChainCursor) -> bool {
    a.oldest <= b.newest.saturating_add(1) && b.oldest <= a.newest.saturating_add(1)
}
