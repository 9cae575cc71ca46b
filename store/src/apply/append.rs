//! Adding a row, or a better copy of one.

use std::io;

use pombal_proto::archive::{ContentKind, NewRow, RowIndex, RowOutcome, Tombstone, Unverified};

use super::Changes;
use crate::{
    families::{INDEX, TOMBSTONES, UNVERIFIED},
    key::{self, Position},
};

impl Changes<'_> {
    pub(super) fn append(&mut self, row: NewRow) -> io::Result<RowOutcome> {
        let (Ok(id), Ok(digest), Some(mut index)) = (row.stream_id.parse(), row.digest[..].try_into(), row.index)
        else {
            return Ok(RowOutcome::Invalid);
        };
        if self.database.catalog.read().is_blocked(&id) {
            return Ok(RowOutcome::Blocked);
        }
        let entry = self.stream(id);
        if row.timestamp < entry.expired_before {
            return Ok(RowOutcome::Expired);
        }
        let partition = key::partition(entry.number, row.partition);
        let position = Position { timestamp: row.timestamp, sequence: row.sequence };
        for tombstone in key::tombstones_for(partition, position, &index) {
            if let Some(Tombstone { unmatched_serial }) = self.get(TOMBSTONES, &tombstone)? {
                if unmatched_serial.is_some() {
                    self.put(TOMBSTONES, &tombstone, &Tombstone::default());
                }
                // The log holds its bytes again.
                self.progress.erased_at = self.index();
                return Ok(RowOutcome::Erased);
            }
        }

        let key = key::row(partition, position, digest);
        let mut stored = self.get::<RowIndex>(INDEX, &key)?;
        if let (true, Some(stored), Some(theirs)) = (row.is_imported, &mut stored, index.stored_at)
            && stored.stored_at.is_none_or(|ours| theirs < ours)
        {
            stored.stored_at = Some(theirs);
            self.put(INDEX, &key, stored);
            self.add_to_totals(partition, 0, 0);
        }
        let outcome = match stored {
            None => {
                self.add_to_totals(partition, 1, index.message_bytes.into());
                RowOutcome::Stored
            }
            Some(stored) if replaces(&index, &stored) => {
                self.add_to_totals(partition, 0, i64::from(index.message_bytes) - i64::from(stored.message_bytes));
                index.stored_at = stored.stored_at;
                index.unverified &= stored.unverified;
                if stored.unverified && !index.unverified {
                    self.delete(UNVERIFIED, &key);
                }
                RowOutcome::Replaced
            }
            Some(_) => return Ok(RowOutcome::Duplicate),
        };
        if index.unverified {
            // Other bytes are judged afresh, even if the old ones were undecidable.
            self.put(UNVERIFIED, &key, &Unverified::default());
        }
        self.put(INDEX, &key, &index);
        self.database.payloads().put(&mut self.batch, &key, &row.message);
        Ok(outcome)
    }
}

/// A relay could hide a message by racing it with a copy whose unsigned fields are flipped: JSON marked as binary or, in
/// an outage, a form of the signature that the chain will later refuse. So the better copy wins.
///
/// Where one field ends and the next begins is not signed either, and a copy must not win by moving content out of sight.
fn replaces(copy: &RowIndex, stored: &RowIndex) -> bool {
    let is_cut_alike = (&copy.chain_id, copy.content_bytes) == (&stored.chain_id, stored.content_bytes);
    match [copy, stored].map(|index| index.content_kind() == ContentKind::Json) {
        [true, false] => is_cut_alike || !copy.is_bare_json,
        [false, true] => false,
        _ => is_cut_alike && stored.unverified && (!copy.unverified || (stored.is_derivable && !copy.is_derivable)),
    }
}
