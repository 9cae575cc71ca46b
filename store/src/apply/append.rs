//! Adding a row.

use std::io;

use pombal_proto::archive::{ContentKind, LargePayload, NewRow, RowIndex, RowOutcome, Tombstone, Unverified};

use super::{Changes, bodies::Body, readings::Source};
use crate::{
    families::{INDEX, TOMBSTONES, UNVERIFIED},
    key::{self, Position, RowKey},
};

impl Changes<'_> {
    pub(super) fn append(&mut self, row: NewRow) -> io::Result<RowOutcome> {
        let (Ok(id), Ok(digest), Some(index)) = (row.stream_id.parse(), row.digest[..].try_into(), row.index) else {
            return Ok(RowOutcome::Invalid);
        };
        let is_blocked = {
            let catalog = self.database.catalog.read();
            catalog.is_blocked(&id) || (!self.is_first_format() && catalog.is_author_blocked(&index))
        };
        if is_blocked && !row.is_recalled {
            return Ok(RowOutcome::Blocked);
        }
        let entry = self.stream(id);
        if row.timestamp < entry.expired_before {
            return Ok(RowOutcome::Expired);
        }
        let number = entry.number;
        let partition = key::partition(number, row.partition);
        let position = Position { timestamp: row.timestamp, sequence: row.sequence };
        let tombstones = self.may_have_tombstones(number).then(|| key::tombstones_for(partition, position, &index));
        for tombstone in tombstones.into_iter().flatten() {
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
        let keys_hash = if self.is_first_format() { 0 } else { index.keys_hash };
        let index = RowIndex { reading: 0, is_later_reading: false, keys_hash, ..index };
        let body = match row.fingerprint {
            None => Body::Inline(row.message),
            fingerprint => {
                let received_at = index.stored_at.and_then(|time| time.try_into().ok()).unwrap_or(row.timestamp);
                let payload =
                    LargePayload { fingerprint, appended_at: self.index(), received_at, ..Default::default() };
                Body::Large(payload, row.place)
            }
        };
        match self.get::<RowIndex>(INDEX, &key)? {
            // It has been refused since it was read, and must not come back.
            None if row.is_recalled => Ok(RowOutcome::Invalid),
            None => self.put_row(key, &index, body, None).map(|()| RowOutcome::Stored),
            Some(stored) if self.is_first_format() => {
                self.add_copy_in_format_1(key, stored, index, body, row.is_imported)
            }
            Some(_) => self.add_reading(
                key,
                index,
                body,
                Source { is_imported: row.is_imported, is_recalled: row.is_recalled },
            ),
        }
    }

    /// `old` is the row that is at this key now.
    pub(super) fn put_row(
        &mut self,
        key: RowKey,
        index: &RowIndex,
        body: Body,
        old: Option<&RowIndex>,
    ) -> io::Result<()> {
        let old_bytes = old.map_or(0, |old| i64::from(old.message_bytes));
        self.add_to_totals(key::partition_of(&key), old.is_none().into(), i64::from(index.message_bytes) - old_bytes);
        if index.unverified {
            // Other bytes are judged afresh, even if the old ones were undecidable.
            self.put(UNVERIFIED, &key, &Unverified::default());
        } else if old.is_some_and(|old| old.unverified) {
            self.delete(UNVERIFIED, &key);
        }
        self.put(INDEX, &key, index);
        old.map(|old| self.remove_body(&key, old)).transpose()?;
        self.put_body(&key, body)
    }

    /// Only an import may do this.
    pub(super) fn lower_stored_at(&mut self, key: &RowKey, stored: &mut RowIndex, stored_at: Option<i64>) {
        if is_earlier(stored_at, stored.stored_at) {
            stored.stored_at = stored_at;
            self.put(INDEX, key, stored);
            self.add_to_totals(key::partition_of(key), 0, 0);
        }
    }

    /// Format 1 keeps one copy of each signature.
    fn add_copy_in_format_1(
        &mut self,
        key: RowKey,
        mut stored: RowIndex,
        copy: RowIndex,
        body: Body,
        is_imported: bool,
    ) -> io::Result<RowOutcome> {
        self.lower_stored_at(&key, &mut stored, copy.stored_at.filter(|_| is_imported));
        if !replaces(&copy, &stored) {
            return Ok(RowOutcome::Duplicate);
        }
        let index = RowIndex { stored_at: stored.stored_at, unverified: copy.unverified && stored.unverified, ..copy };
        self.put_row(key, &index, body, Some(&stored)).map(|()| RowOutcome::Replaced)
    }
}

/// A known time of receipt counts as earlier than an unknown one.
pub(crate) fn is_earlier(stored_at: Option<i64>, other: Option<i64>) -> bool {
    stored_at.is_some_and(|time| other.is_none_or(|other| time < other))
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
