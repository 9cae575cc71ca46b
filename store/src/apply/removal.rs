//! The three ways in which a row goes: an erasure, expiry, and the chain's late refusal.

use std::io;

use pombal_proto::{
    StreamId,
    archive::{
        Blank, Expire, Judge, Purge, PurgeOutcome, Resolve, RowIndex, Ruling, Target, Tombstone, TombstoneRecord,
        Unverified, purge::Right,
    },
};
use prost::Message;

use super::Changes;
use crate::{
    error::damaged,
    families::{ERASED, INDEX, TOMBSTONES, UNMATCHED, UNVERIFIED},
    key::{self, PartitionKey, Position, RowKey},
    limits::REMOVALS_PER_COMMAND_MAX,
};

impl Changes<'_> {
    fn remove_row(&mut self, key: &RowKey, index: &RowIndex) {
        self.delete(INDEX, key);
        self.database.payloads().remove(&mut self.batch, key);
        self.progress.erased_at = self.index();
        self.put(ERASED, &key::erased(key, self.index()), &Blank {});
        if index.unverified {
            self.delete(UNVERIFIED, key);
        }
        self.add_to_totals(key::partition_of(key), -1, -i64::from(index.message_bytes));
    }

    pub(super) fn purge(&mut self, purge: &Purge, target: &Target) -> io::Result<PurgeOutcome> {
        let scope = match &purge.right {
            Some(Right::Everything(_)) => Some(&[][..]),
            Some(Right::SignedBy(signer)) => Some(&signer[..]).filter(|signer| !signer.is_empty()),
            None => None,
        };
        let position = Position { timestamp: target.timestamp, sequence: target.sequence };
        self.remove_at(&purge.stream_id, purge.partition, position, scope, Some(purge.unmatched_max))
    }

    pub(super) fn erase(&mut self, tombstone: &TombstoneRecord, unmatched_max: u32) -> io::Result<PurgeOutcome> {
        let position = Position { timestamp: tombstone.timestamp, sequence: tombstone.sequence };
        let unmatched_max = tombstone.is_unmatched.then_some(unmatched_max);
        self.remove_at(&tombstone.stream_id, tombstone.partition, position, Some(&tombstone.author), unmatched_max)
    }

    /// `scope` is whose rows go, and is empty for everyone's. Without `unmatched_max` the tombstone is never evicted.
    fn remove_at(
        &mut self,
        stream: &str,
        partition: u32,
        position: Position,
        scope: Option<&[u8]>,
        unmatched_max: Option<u32>,
    ) -> io::Result<PurgeOutcome> {
        let Ok(id) = stream.parse::<StreamId>() else { return Ok(PurgeOutcome::NotFound) };
        let entry = self.stream(id.clone());
        let can_return = position.timestamp >= entry.expired_before;
        let partition = key::partition(entry.number, partition);

        let mut has_erased = false;
        let mut has_others = false;
        let (first, last) = key::span(partition, position, position);
        let database = self.database;
        for item in database.walk(INDEX, &first, &key::after(&last)) {
            let key = key::parse(&item?.0)?;
            // An earlier target of this purge may have taken it.
            let Some(index) = self.get::<RowIndex>(INDEX, &key)? else { continue };
            if scope.is_some_and(|author| author.is_empty() || author == index.signer || author == index.publisher) {
                self.remove_row(&key, &index);
                has_erased = true;
            } else {
                has_others = true;
            }
        }

        // Even if nothing matched: the message may still be on its way.
        let mut had_erased = false;
        if let Some(signer) = scope.filter(|_| can_return) {
            let tombstone = key::tombstone(partition, position, signer);
            let old = self.get::<Tombstone>(TOMBSTONES, &tombstone)?;
            had_erased = old.is_some_and(|old| old.unmatched_serial.is_none());
            match unmatched_max.filter(|_| !has_erased && !signer.is_empty()) {
                None => self.put(TOMBSTONES, &tombstone, &Tombstone::default()),
                Some(max) if old.is_none() => self.add_unmatched(id, tombstone, max.into())?,
                Some(_) => {}
            }
            self.add_to_totals(partition, 0, 0);
        }
        Ok(match (has_erased, has_others && !had_erased) {
            (true, _) => PurgeOutcome::Deleted,
            (false, true) => PurgeOutcome::Forbidden,
            (false, false) => PurgeOutcome::NotFound,
        })
    }

    /// Any key can ask to erase what it never wrote, so these are capped for each stream, oldest out first.
    fn add_unmatched(&mut self, id: StreamId, tombstone: Vec<u8>, max: u64) -> io::Result<()> {
        let entry = self.stream(id);
        let number = entry.number;
        let serial = entry.unmatched_next;
        entry.unmatched_next += 1;
        let evicted = entry.unmatched_first..entry.unmatched_next.saturating_sub(max);
        entry.unmatched_first = evicted.start.max(evicted.end);

        let slot = |serial: u64| [number.to_be_bytes(), serial.to_be_bytes()].concat();
        self.put(TOMBSTONES, &tombstone, &Tombstone { unmatched_serial: Some(serial) });
        self.put(UNMATCHED, &slot(serial), &tombstone);
        for serial in evicted {
            let Some(oldest) = self.get::<Vec<u8>>(UNMATCHED, &slot(serial))? else { continue };
            if self.get(TOMBSTONES, &oldest)? == Some(Tombstone { unmatched_serial: Some(serial) }) {
                self.delete(TOMBSTONES, &oldest);
            }
            self.delete(UNMATCHED, &slot(serial));
        }
        Ok(())
    }

    /// Returns whether there is more.
    pub(super) fn expire(&mut self, expire: &Expire) -> io::Result<bool> {
        let Ok(id) = expire.stream_id.parse::<StreamId>() else { return Ok(false) };
        let number = self.stream(id.clone()).number;
        let mut budget = REMOVALS_PER_COMMAND_MAX;
        let mut mark = 0;
        for partition in self.database.partitions(number)? {
            mark = mark.max(self.expire_partition(partition, expire, &mut budget)?);
        }
        // Just past what was removed, and no further: so nothing removed can come back, and nothing else is shut out.
        let entry = self.stream(id);
        entry.expired_before = entry.expired_before.max(mark);
        Ok(budget == 0)
    }

    /// Returns the timestamp after the newest that was removed, or zero.
    fn expire_partition(&mut self, partition: PartitionKey, expire: &Expire, budget: &mut usize) -> io::Result<u64> {
        let database = self.database;
        let end = key::moment(partition, expire.before);
        let mut rows = 0;
        let mut bytes = 0;
        let mut last = None;
        for item in database.walk(INDEX, &partition, &end).take(*budget) {
            let (key, value) = item?;
            let index = RowIndex::decode(&*value).map_err(damaged)?;
            if index.unverified {
                self.delete(UNVERIFIED, &key);
            }
            (rows, bytes, last) = (rows + 1, bytes + i64::from(index.message_bytes), Some(key));
            *budget -= 1;
        }
        let mut mark = 0;
        if let Some(last) = last {
            let end = key::after(&last);
            self.batch.delete_range_cf(database.family(INDEX), &partition[..], &end);
            database.payloads().remove_range(&mut self.batch, &partition, &end);
            self.add_to_totals(partition, -rows, -bytes);
            mark = key::timestamp_of(&last)? + 1;
        }
        for item in database.walk(TOMBSTONES, &partition, &end).take(*budget) {
            let (key, _) = item?;
            self.delete(TOMBSTONES, &key);
            let timestamp = key::timestamp_of(&key)?;
            if timestamp < expire.now {
                mark = mark.max(timestamp + 1);
            }
            *budget -= 1;
        }
        Ok(mark)
    }

    pub(super) fn judge(&mut self, judge: Judge) -> io::Result<()> {
        for verdict in judge.verdicts {
            let Ok(key) = key::parse(&verdict.key) else { continue };
            // A copy replaces a row only if their indexes differ, so an equal index means the bytes that were judged.
            if let Some(index) = self.get(INDEX, &key)?.filter(|index| Some(index) == verdict.judged.as_ref()) {
                self.settle(&key, index, verdict.ruling());
            }
        }
        Ok(())
    }

    pub(super) fn resolve(&mut self, resolve: &Resolve) -> io::Result<()> {
        for (keys, ruling) in [(&resolve.confirmed, Ruling::Confirmed), (&resolve.refused, Ruling::Refused)] {
            for key in keys.iter().filter_map(|key| key::parse(key).ok()) {
                if let Some(index) = self.get(INDEX, &key)? {
                    self.settle(&key, index, ruling);
                }
            }
        }
        Ok(())
    }

    /// A refused row leaves no tombstone: nobody asked for it to be erased.
    fn settle(&mut self, key: &RowKey, index: RowIndex, ruling: Ruling) {
        match ruling {
            _ if !index.unverified => {}
            Ruling::Confirmed => {
                self.put(INDEX, key, &RowIndex { unverified: false, ..index });
                self.delete(UNVERIFIED, key);
                self.add_to_totals(key::partition_of(key), 0, 0);
            }
            Ruling::Refused => self.remove_row(key, &index),
            Ruling::Undecidable => self.put(UNVERIFIED, key, &Unverified { is_undecidable: true }),
        }
    }
}
