//! The life of an object in the bucket, as all members record it.
//!
//! ```text
//! stage ─▶ Staged ─ fill ─▶ Live ─ its last row goes ─▶ Dead ─ forget ─▶
//!             └───────────────── abandon ────────────────┘
//! ```
//!
//! An object is staged before it is written, and forgotten only after it has been deleted. So whichever step a leader
//! dies in, the next one finds the object here. A command for an object in another state does nothing.

use std::io;

use pombal_proto::archive::{
    Blank, BucketObject, LargePayload, ObjectChange, Place, RowIndex,
    bucket_object::State,
    object_change::{Fill, Kind, Slot},
};

use super::Changes;
use crate::{
    families::{DEFAULT, INDEX},
    key::{self, RowKey},
    limits::READINGS_MAX,
    payload_keys::{self as keys, ATTENTION, CONTENTS, OBJECT, UNSHIPPED},
};

type Found = (RowKey, LargePayload, Option<Place>);

/// Rewriting at half keeps both the waste and the rewritten bytes below what is stored.
pub fn is_sparse(object: &BucketObject) -> bool {
    2 * object.live_bytes < object.bytes
}

fn needs_attention(object: &BucketObject) -> bool {
    object.state() != State::Live
        || object.stale_since > 0
        || is_sparse(object)
        || (object.is_packed && !object.is_released)
}

impl Changes<'_> {
    /// Returns whether there is more.
    pub(super) fn change_objects(&mut self, change: ObjectChange) -> io::Result<bool> {
        match change.kind {
            Some(Kind::Stage(stage)) => {
                let staged =
                    BucketObject { stale_since: stage.as_of.max(1), since: self.index(), ..Default::default() };
                for id in stage.ids {
                    if id != 0 && self.object(id)?.is_none() {
                        self.objects.insert(id, Some(staged));
                    }
                }
            }
            Some(Kind::Fill(fill)) => self.fill(fill)?,
            Some(Kind::Release(list)) => list.ids.into_iter().try_for_each(|id| self.release(id))?,
            Some(Kind::Abandon(list)) => {
                for id in list.ids {
                    // With no rows, it dies at the end of this entry.
                    self.change_in(id, State::Staged, |object| object.set_state(State::Live))?;
                }
            }
            Some(Kind::Forget(list)) => {
                for id in list.ids {
                    if self.is_in(id, State::Dead)? {
                        self.objects.insert(id, None);
                    }
                }
            }
            Some(Kind::Lose(list)) => list.ids.into_iter().try_for_each(|id| self.lose(id))?,
            Some(Kind::Find(list)) => {
                for id in list.ids {
                    self.change_in(id, State::Live, |object| object.is_missing = false)?;
                }
            }
            Some(Kind::Claim(claim)) => self.progress.claim = Some(claim),
            Some(Kind::DropUnshipped(count)) => return self.drop_unshipped(count as usize),
            None => {}
        }
        Ok(false)
    }

    pub(super) fn object(&self, id: u64) -> io::Result<Option<BucketObject>> {
        match self.objects.get(&id) {
            Some(changed) => Ok(*changed),
            None if id == 0 => Ok(None),
            None => self.get(DEFAULT, &keys::numbered(OBJECT, id)),
        }
    }

    fn is_in(&self, id: u64, state: State) -> io::Result<bool> {
        Ok(self.object(id)?.is_some_and(|object| object.state() == state))
    }

    pub(super) fn change_object(&mut self, id: u64, change: impl FnOnce(&mut BucketObject)) -> io::Result<()> {
        if let Some(mut object) = self.object(id)? {
            change(&mut object);
            self.objects.insert(id, Some(object));
        }
        Ok(())
    }

    fn change_in(&mut self, id: u64, state: State, change: impl FnOnce(&mut BucketObject)) -> io::Result<()> {
        if self.is_in(id, state)? { self.change_object(id, change) } else { Ok(()) }
    }

    pub(super) fn mark_stale(&mut self, id: u64) -> io::Result<()> {
        let index = self.index().max(1);
        self.change_object(id, |object| {
            if object.stale_since == 0 {
                object.stale_since = index;
            }
        })
    }

    /// At the end of an entry, since a row that moves to another key leaves its object for a moment.
    pub(super) fn settle_objects(&mut self) -> io::Result<()> {
        for (id, mut new) in std::mem::take(&mut self.objects) {
            if let Some(object) = new.as_mut().filter(|it| it.state() == State::Live && it.live_bytes == 0) {
                *object = BucketObject { state: State::Dead.into(), since: self.index(), is_missing: false, ..*object };
            }
            let [record, attention] = [OBJECT, ATTENTION].map(|prefix| keys::numbered(prefix, id));
            let old: Option<BucketObject> = self.get(DEFAULT, &record)?;
            let totals = self.progress.payloads.get_or_insert_default();
            let change = |total: &mut u64, of: fn(BucketObject) -> u64| {
                *total = (*total + new.map_or(0, of)).saturating_sub(old.map_or(0, of));
            };
            change(&mut totals.objects, |_| 1);
            change(&mut totals.object_bytes, |object| object.bytes);
            change(&mut totals.missing_objects, |object| object.is_missing.into());
            match new {
                Some(object) => self.put(DEFAULT, &record, &object),
                None => self.delete(DEFAULT, &record),
            }
            match new.as_ref().is_some_and(needs_attention) {
                true => self.put(DEFAULT, &attention, &Blank {}),
                false => self.delete(DEFAULT, &attention),
            }
        }
        Ok(())
    }

    /// Another reading may have pushed the row a step or two since its key was noted.
    fn find_slot(&self, slot: &Slot) -> io::Result<Option<Found>> {
        let Ok(noted) = key::parse(&slot.row_key) else { return Ok(None) };
        for steps in std::iter::once(0).chain((1..READINGS_MAX as i64).flat_map(|steps| [steps, -steps])) {
            let key = key::beside(&noted, steps);
            if let Some((payload, place)) = self.large_at(&key)?
                && payload.fingerprint.as_ref().is_some_and(|it| it.hash == slot.hash)
            {
                return Ok(Some((key, payload, place)));
            }
        }
        Ok(None)
    }

    fn fill(&mut self, Fill { id, is_packed, slots }: Fill) -> io::Result<()> {
        if !self.is_in(id, State::Staged)? {
            return Ok(());
        }
        let mut is_all_named = true;
        for slot in &slots {
            let Some((key, old, _)) = self.find_slot(slot)? else {
                is_all_named = false;
                continue;
            };
            self.unlink(&key, &old)?;
            self.mark_stale(old.object)?;
            self.link(&key, &LargePayload { object: id, offset: slot.offset, is_packed, ..old })?;
        }
        let since = self.index();
        self.change_object(id, |object| {
            *object = BucketObject {
                state: State::Live.into(),
                bytes: slots.iter().map(|slot| u64::from(slot.bytes)).sum(),
                is_packed,
                stale_since: if is_all_named { 0 } else { object.stale_since },
                since,
                ..*object
            };
        })
    }

    /// They are few, since an object is small and a large payload is not.
    fn contents(&self, id: u64) -> io::Result<Vec<Found>> {
        let prefix = keys::numbered(CONTENTS, id);
        let mut found = Vec::new();
        for pair in self.database.walk(DEFAULT, &prefix, &keys::end_of(&prefix)) {
            let key = keys::row_in(&pair?.0)?;
            let large = self.large_at(&key)?.filter(|(payload, _)| payload.object == id);
            found.extend(large.map(|(payload, place)| (key, payload, place)));
        }
        Ok(found)
    }

    fn release(&mut self, id: u64) -> io::Result<()> {
        if self.object(id)?.is_none_or(|object| object.state() != State::Live || object.is_missing) {
            return Ok(());
        }
        for (key, payload, place) in self.contents(id)?.into_iter().filter(|(_, payload, _)| !payload.is_cold) {
            self.unlink(&key, &payload)?;
            self.link(&key, &LargePayload { is_cold: true, ..payload })?;
            self.remove_place(&key, place);
        }
        self.change_object(id, |object| object.is_released = true)
    }

    /// What the members still hold is uploaded again. The cold rows wait for the object, or for another copy of theirs.
    fn lose(&mut self, id: u64) -> io::Result<()> {
        if !self.is_in(id, State::Live)? {
            return Ok(());
        }
        for (key, payload, _) in self.contents(id)?.into_iter().filter(|(_, payload, _)| !payload.is_cold) {
            self.unlink(&key, &payload)?;
            self.mark_stale(id)?;
            self.link(&key, &LargePayload { object: 0, offset: 0, is_packed: false, ..payload })?;
        }
        self.change_object(id, |object| object.is_missing = true)
    }

    /// Returns whether it found any.
    fn drop_unshipped(&mut self, count: usize) -> io::Result<bool> {
        let database = self.database;
        let mut has_more = false;
        for pair in database.walk(DEFAULT, UNSHIPPED, &keys::end_of(UNSHIPPED)).take(count) {
            let key = keys::row_in(&pair?.0)?;
            has_more = true;
            if self.large_at(&key)?.is_some_and(|(payload, _)| payload.object == 0)
                && let Some(index) = self.get::<RowIndex>(INDEX, &key)?
            {
                self.remove_reading(&key, &index)?;
            }
        }
        Ok(has_more)
    }
}
