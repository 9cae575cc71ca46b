//! Keeps the records of a row's bytes in step with the row. [`crate::payload_keys`] lists those of a large payload.

use std::io;

use bytes::Bytes;
use pombal_proto::archive::{Blank, Fingerprint, LargePayload, Place, RowIndex};

use super::Changes;
use crate::{
    error::damaged,
    families::DEFAULT,
    key::{self, RowKey},
    limits::LARGE_BYTES,
    payload_keys::{self as keys, CONTENTS, PAYLOAD, PLACE, REMOVAL, UNPACKED, UNSHIPPED},
};

/// A row's bytes, as far as applying knows them.
#[derive(Clone)]
pub(super) enum Body {
    Inline(Bytes),
    /// Without a place, this member has no copy.
    Large(LargePayload, Option<Place>),
}

impl Body {
    pub(super) fn fingerprint(&self, index: &RowIndex) -> Fingerprint {
        match self {
            Body::Inline(bytes) => Fingerprint::of(bytes, index),
            Body::Large(payload, _) => payload.fingerprint.clone().unwrap_or_default(),
        }
    }
}

/// Why a payload leaves its row.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Leaving {
    Expired,
    /// It is erased, or it may be later. Either way no object may go on holding it.
    Otherwise,
}

impl Changes<'_> {
    /// Of a row that is in the index.
    pub(super) fn body(&self, key: &RowKey, index: &RowIndex) -> io::Result<Body> {
        if let Some((payload, place)) = self.large(key, index)? {
            return Ok(Body::Large(payload, place));
        }
        let message = match self.messages.get(key) {
            Some(pending) => pending.clone(),
            None => self.database.messages().get(key)?,
        };
        message.map(Body::Inline).ok_or_else(|| damaged("a row is in the index, but its message is missing"))
    }

    /// `None` also for a large message that was stored in format 1.
    fn large(&self, key: &RowKey, index: &RowIndex) -> io::Result<Option<(LargePayload, Option<Place>)>> {
        if (index.message_bytes as usize) < LARGE_BYTES { Ok(None) } else { self.large_at(key) }
    }

    pub(super) fn large_at(&self, key: &RowKey) -> io::Result<Option<(LargePayload, Option<Place>)>> {
        let Some(payload) = self.get(DEFAULT, &keys::of_row(PAYLOAD, key))? else { return Ok(None) };
        Ok(Some((payload, self.get(DEFAULT, &keys::of_row(PLACE, key))?)))
    }

    /// The key must have no body.
    pub(super) fn put_body(&mut self, key: &RowKey, body: Body) -> io::Result<()> {
        match body {
            Body::Inline(message) => _ = self.messages.insert(*key, Some(message)),
            Body::Large(payload, place) => {
                self.link(key, &payload)?;
                if let Some(place) = place {
                    self.put(DEFAULT, &keys::of_row(PLACE, key), &place);
                    self.put(DEFAULT, &keys::extent(place.segment, place.offset), &key.to_vec());
                }
            }
        }
        Ok(())
    }

    pub(super) fn remove_body(&mut self, key: &RowKey, index: &RowIndex) -> io::Result<()> {
        if !self.remove_large(key, index, Leaving::Otherwise)? {
            self.messages.insert(*key, None);
        }
        Ok(())
    }

    /// Returns whether the row had a large payload.
    pub(super) fn remove_large(&mut self, key: &RowKey, index: &RowIndex, leaving: Leaving) -> io::Result<bool> {
        let Some((payload, place)) = self.large(key, index)? else { return Ok(false) };
        self.unlink(key, &payload)?;
        if leaving == Leaving::Otherwise {
            self.mark_stale(payload.object)?;
        }
        self.remove_place(key, place);
        Ok(true)
    }

    pub(super) fn remove_place(&mut self, key: &RowKey, place: Option<Place>) {
        let Some(place) = place else { return };
        self.delete(DEFAULT, &keys::of_row(PLACE, key));
        self.delete(DEFAULT, &keys::extent(place.segment, place.offset));
        self.put(DEFAULT, &keys::numbered(REMOVAL, place.segment), &self.index());
        self.has_freed_places = true;
    }

    /// Writes the payload's record, and enters it in every list and total.
    pub(super) fn link(&mut self, key: &RowKey, payload: &LargePayload) -> io::Result<()> {
        self.put(DEFAULT, &keys::of_row(PAYLOAD, key), payload);
        self.put(DEFAULT, &listing_of(key, payload), &Blank {});
        if payload.object != 0 && !payload.is_packed {
            self.put(DEFAULT, &keys::of_row(UNPACKED, key), &payload.received_at);
        }
        self.count(key, payload, 1)
    }

    pub(super) fn unlink(&mut self, key: &RowKey, payload: &LargePayload) -> io::Result<()> {
        self.delete(DEFAULT, &keys::of_row(PAYLOAD, key));
        self.delete(DEFAULT, &listing_of(key, payload));
        if payload.object != 0 && !payload.is_packed {
            self.delete(DEFAULT, &keys::of_row(UNPACKED, key));
        }
        self.count(key, payload, -1)
    }

    fn count(&mut self, key: &RowKey, payload: &LargePayload, sign: i64) -> io::Result<()> {
        let bytes = sign * i64::from(payload.bytes());
        let add = |total: &mut u64| *total = total.saturating_add_signed(bytes);
        let totals = self.progress.payloads.get_or_insert_default();
        add(&mut totals.bytes);
        if payload.object == 0 {
            add(&mut totals.unshipped_bytes);
        }
        if payload.is_cold {
            add(&mut totals.cold_bytes);
            self.growth.entry(key::partition_of(key)).or_default().cold_bytes += bytes;
        }
        self.change_object(payload.object, |object| add(&mut object.live_bytes))
    }
}

fn listing_of(key: &RowKey, payload: &LargePayload) -> Vec<u8> {
    match payload.object {
        0 => keys::numbered_row(UNSHIPPED, payload.appended_at, key),
        object => keys::numbered_row(CONTENTS, object, key),
    }
}
