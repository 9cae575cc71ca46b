//! Adding another copy of a signature that has a row already. [`pombal_proto::reading`] says how copies can differ.
//!
//! Its readings have consecutive keys, the likeliest first. So the first copy of a message, which is nearly always the only
//! reading, costs one lookup.

use std::io;

use pombal_proto::archive::{Fingerprint, RowIndex, RowOutcome};

use super::{Changes, bodies::Body};
use crate::{
    families::INDEX,
    key::{self, RowKey},
    limits::READINGS_MAX,
};

/// What a new row says of how it came.
#[derive(Clone, Copy)]
pub(super) struct Source {
    pub is_imported: bool,
    pub is_recalled: bool,
}

#[derive(Clone)]
struct Reading {
    index: RowIndex,
    body: Body,
    fingerprint: Fingerprint,
}

impl Reading {
    fn new(index: RowIndex, body: Body) -> Reading {
        Reading { fingerprint: body.fingerprint(&index), index, body }
    }

    /// Among the copies of one reading, the lowest is kept. A checked one comes first, since a contract may accept one form
    /// of a signature and refuse another.
    fn flaws(&self) -> (bool, bool, bool, u32) {
        (self.index.unverified, self.index.is_derivable, !self.fingerprint.is_canonical, self.fingerprint.bytes)
    }

    fn is_better_than(&self, other: &Reading) -> bool {
        match self.fingerprint.hash == other.fingerprint.hash {
            true => other.index.unverified && !self.index.unverified,
            false => self.flaws() < other.flaws(),
        }
    }
}

impl Changes<'_> {
    /// The rows at `first` and at the keys that follow it without a gap.
    fn readings_from(&self, first: RowKey) -> io::Result<Vec<Reading>> {
        let mut readings = Vec::new();
        for key in (0..READINGS_MAX as i64).map(|steps| key::beside(&first, steps)) {
            let Some(index) = self.get::<RowIndex>(INDEX, &key)? else { break };
            readings.push(Reading::new(index.clone(), self.body(&key, &index)?));
        }
        Ok(readings)
    }

    /// `first` is the key of the likeliest reading so far.
    pub(super) fn add_reading(
        &mut self,
        first: RowKey,
        index: RowIndex,
        body: Body,
        Source { is_imported, is_recalled }: Source,
    ) -> io::Result<RowOutcome> {
        let mut stored = self.readings_from(first)?;
        for (steps, reading) in (0..).zip(&mut stored) {
            self.lower_stored_at(
                &key::beside(&first, steps),
                &mut reading.index,
                index.stored_at.filter(|_| is_imported),
            );
        }
        let stored_at = stored.first().map_or(index.stored_at, |reading| reading.index.stored_at);
        let mut copy = Reading::new(RowIndex { stored_at, is_later_reading: true, ..index }, body);

        if let Some(place) = stored.iter().position(|reading| reading.fingerprint.is_same_reading(&copy.fingerprint)) {
            let old = &stored[place];
            if !is_recalled && copy.is_better_than(old) {
                copy.index.is_later_reading = old.index.is_later_reading;
                self.put_reading(first, place, copy, &stored)?;
                return Ok(RowOutcome::Replaced);
            }
            if copy.fingerprint.hash == old.fingerprint.hash && self.wants_bytes(&old.body, is_recalled)? {
                // The row stays as it is, undecidable or not.
                let key = key::beside(&first, place as i64);
                self.remove_body(&key, &old.index)?;
                self.put_body(&key, copy.body)?;
            }
            return Ok(RowOutcome::Duplicate);
        }
        if is_recalled {
            return Ok(RowOutcome::Invalid);
        }
        // Of two that are equally likely, the earlier stays ahead.
        let place = stored.iter().take_while(|reading| reading.fingerprint.oddness <= copy.fingerprint.oddness).count();
        let mut readings = stored.clone();
        readings.insert(place, copy);
        if readings.len() > READINGS_MAX {
            // The first to arrive stays however odd it is, so a relay can do nothing without winning a race.
            match readings.iter().rposition(|reading| reading.index.is_later_reading) {
                Some(least_likely) if least_likely > place => drop(readings.remove(least_likely)),
                _ => return Ok(RowOutcome::Duplicate),
            }
        }
        for (place, reading) in readings.into_iter().enumerate().skip(place) {
            self.put_reading(first, place, reading, &stored)?;
        }
        Ok(RowOutcome::Stored)
    }

    /// Whether the members should keep the bytes of a cold row again.
    fn wants_bytes(&self, body: &Body, is_recalled: bool) -> io::Result<bool> {
        let Body::Large(payload, _) = body else { return Ok(false) };
        Ok(payload.is_cold && (is_recalled || self.object(payload.object)?.is_some_and(|object| object.is_missing)))
    }

    fn put_reading(
        &mut self,
        first: RowKey,
        place: usize,
        Reading { index, body, .. }: Reading,
        old: &[Reading],
    ) -> io::Result<()> {
        let index = RowIndex { reading: place as u32, ..index };
        self.put_row(key::beside(&first, place as i64), &index, body, old.get(place).map(|old| &old.index))
    }

    /// Removes one reading, and moves the later ones up to close the gap.
    pub(super) fn remove_reading(&mut self, key: &RowKey, index: &RowIndex) -> io::Result<()> {
        let later = if self.is_first_format() { Vec::new() } else { self.readings_from(key::beside(key, 1))? };
        self.remove_row(key, index)?;
        for (steps, Reading { index, body, .. }) in (0..).zip(later) {
            self.take_out(&key::beside(key, steps + 1), &index)?;
            let index = RowIndex { reading: index.reading.saturating_sub(1), ..index };
            self.put_row(key::beside(key, steps), &index, body, None)?;
        }
        Ok(())
    }
}
