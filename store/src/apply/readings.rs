//! Adding another copy of a signature that has a row already. [`pombal_proto::reading`] says how copies can differ.
//!
//! Its readings have consecutive keys, the likeliest first. So the first copy of a message, which is nearly always the only
//! reading, costs one lookup.

use std::io;

use bytes::Bytes;
use pombal_proto::{
    Message,
    archive::{RowIndex, RowOutcome},
    reading::Oddness,
};

use super::Changes;
use crate::{
    families::INDEX,
    key::{self, RowKey},
    limits::READINGS_MAX,
};

#[derive(Clone)]
struct Copy {
    index: RowIndex,
    bytes: Bytes,
    /// `None` if it does not parse, which ingest and imports have ruled out.
    message: Option<Message>,
}

impl Copy {
    fn new(index: RowIndex, bytes: Bytes) -> Copy {
        Copy { index, message: Message::parse(bytes.clone()).ok(), bytes }
    }

    fn is_same_reading(&self, other: &Copy) -> bool {
        self.message.as_ref().zip(other.message.as_ref()).is_none_or(|(one, other)| one.is_same_reading(other))
    }

    fn oddness(&self) -> Option<Oddness> {
        Some(self.message.as_ref()?.oddness(self.index.content_kind(), &self.index.signer))
    }

    /// Among the copies of one reading, the lowest is kept. A checked one comes first, since a contract may accept one form
    /// of a signature and refuse another.
    fn flaws(&self) -> (bool, bool, bool, usize) {
        let is_canonical = self.message.as_ref().is_some_and(Message::is_canonical);
        (self.index.unverified, self.index.is_derivable, !is_canonical, self.bytes.len())
    }

    fn is_better_than(&self, other: &Copy) -> bool {
        match self.bytes == other.bytes {
            true => other.index.unverified && !self.index.unverified,
            false => self.flaws() < other.flaws(),
        }
    }
}

impl Changes<'_> {
    /// The rows at `first` and at the keys that follow it without a gap.
    fn readings_from(&self, first: RowKey) -> io::Result<Vec<Copy>> {
        let mut readings = Vec::new();
        for key in (0..READINGS_MAX as i64).map(|steps| key::beside(&first, steps)) {
            let Some(index) = self.get::<RowIndex>(INDEX, &key)? else { break };
            readings.push(Copy::new(index, self.payload(&key)?));
        }
        Ok(readings)
    }

    /// `first` is the key of the likeliest reading so far.
    pub(super) fn add_reading(
        &mut self,
        first: RowKey,
        index: RowIndex,
        message: Bytes,
        is_imported: bool,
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
        let mut copy = Copy::new(RowIndex { stored_at, is_later_reading: true, ..index }, message);

        if let Some(place) = stored.iter().position(|reading| reading.is_same_reading(&copy)) {
            if !copy.is_better_than(&stored[place]) {
                return Ok(RowOutcome::Duplicate);
            }
            copy.index.is_later_reading = stored[place].index.is_later_reading;
            self.put_reading(first, place, copy, &stored);
            return Ok(RowOutcome::Replaced);
        }
        // Of two that are equally likely, the earlier stays ahead.
        let place = stored.iter().take_while(|reading| reading.oddness() <= copy.oddness()).count();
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
            self.put_reading(first, place, reading, &stored);
        }
        Ok(RowOutcome::Stored)
    }

    fn put_reading(&mut self, first: RowKey, place: usize, Copy { index, bytes, .. }: Copy, old: &[Copy]) {
        let index = RowIndex { reading: place as u32, ..index };
        self.put_row(key::beside(&first, place as i64), &index, bytes, old.get(place).map(|old| &old.index));
    }

    /// Removes one reading, and moves the later ones up to close the gap.
    pub(super) fn remove_reading(&mut self, key: &RowKey, index: &RowIndex) -> io::Result<()> {
        let later = if self.is_first_format() { Vec::new() } else { self.readings_from(key::beside(key, 1))? };
        self.remove_row(key, index);
        for (steps, Copy { index, bytes, .. }) in (0..).zip(later) {
            self.take_out(&key::beside(key, steps + 1), &index);
            let index = RowIndex { reading: index.reading.saturating_sub(1), ..index };
            self.put_row(key::beside(key, steps), &index, bytes, None);
        }
        Ok(())
    }
}
