//! How a row goes, and two of the reasons: expiry, and the chain's late refusal.

use std::io;

use pombal_proto::{
    StreamId,
    archive::{Blank, Expire, Judge, Resolve, RowIndex, Ruling, Unverified},
};
use prost::Message;

use super::{Changes, bodies::Leaving};
use crate::{
    error::damaged,
    families::{ERASED, INDEX, TOMBSTONES, UNVERIFIED},
    key::{self, PartitionKey, RowKey},
    limits::REMOVALS_PER_COMMAND_MAX,
};

/// After each deletion of a range, RocksDB sorts all those that it has in memory again. With one for every quiet partition,
/// the time of a retention run would grow with the square of their number. So fewer rows than this go one by one.
const RANGE_DELETION_ROWS_MIN: usize = 1000;

impl Changes<'_> {
    pub(super) fn remove_row(&mut self, key: &RowKey, index: &RowIndex) -> io::Result<()> {
        self.removed.0 += 1;
        self.removed.1 += u64::from(index.message_bytes);
        self.take_out(key, index)
    }

    /// Frees the key, and notes that its bytes have to leave the files.
    pub(super) fn take_out(&mut self, key: &RowKey, index: &RowIndex) -> io::Result<()> {
        self.delete(INDEX, key);
        self.progress.erased_at = self.index();
        self.put(ERASED, &key::erased(key, self.index()), &Blank {});
        if index.unverified {
            self.delete(UNVERIFIED, key);
        }
        self.add_to_totals(key::partition_of(key), -1, -i64::from(index.message_bytes));
        self.remove_body(key, index)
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
        let mut keys = Vec::new();
        let mut bytes = 0i64;
        for item in database.walk(INDEX, &partition, &end).take(*budget) {
            let (key, value) = item?;
            let index = RowIndex::decode(&*value).map_err(damaged)?;
            if index.unverified {
                self.delete(UNVERIFIED, &key);
            }
            let key = key::parse(&key)?;
            self.remove_large(&key, &index, Leaving::Expired)?;
            keys.push(key);
            bytes += i64::from(index.message_bytes);
            *budget -= 1;
        }
        let mut mark = 0;
        if let Some(&last) = keys.last() {
            let rows = keys.len() as i64;
            self.delete_oldest(partition, &keys);
            self.add_to_totals(partition, -rows, -bytes);
            self.removed.0 += rows.cast_unsigned();
            self.removed.1 += bytes.cast_unsigned();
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

    /// `keys` are those of the partition's oldest rows, in order.
    fn delete_oldest(&mut self, partition: PartitionKey, keys: &[RowKey]) {
        let (index, messages) = (self.database.family(INDEX), self.database.messages());
        if let Some(last) = keys.last().filter(|_| keys.len() >= RANGE_DELETION_ROWS_MIN) {
            self.batch.delete_range_cf(index, &partition[..], &key::after(last));
            return messages.remove_range(&mut self.batch, &partition, &key::after(last));
        }
        for key in keys {
            self.batch.delete_cf(index, key);
            messages.remove(&mut self.batch, key);
        }
    }

    pub(super) fn judge(&mut self, judge: Judge) -> io::Result<()> {
        for verdict in judge.verdicts {
            let Ok(key) = key::parse(&verdict.key) else { continue };
            // Copies with equal indexes have one author and one form of signature, and so the same verdict.
            if let Some(index) = self.get(INDEX, &key)?.filter(|index| Some(index) == verdict.judged.as_ref()) {
                self.settle(&key, index, verdict.ruling())?;
            }
        }
        Ok(())
    }

    pub(super) fn resolve(&mut self, resolve: &Resolve) -> io::Result<()> {
        for (keys, ruling) in [(&resolve.confirmed, Ruling::Confirmed), (&resolve.refused, Ruling::Refused)] {
            for key in keys.iter().filter_map(|key| key::parse(key).ok()) {
                if let Some(index) = self.get(INDEX, &key)? {
                    self.settle(&key, index, ruling)?;
                }
            }
        }
        Ok(())
    }

    /// A refused row leaves no tombstone: nobody asked for it to be erased.
    fn settle(&mut self, key: &RowKey, index: RowIndex, ruling: Ruling) -> io::Result<()> {
        match ruling {
            _ if !index.unverified => {}
            Ruling::Confirmed => {
                self.put(INDEX, key, &RowIndex { unverified: false, ..index });
                self.delete(UNVERIFIED, key);
                self.add_to_totals(key::partition_of(key), 0, 0);
            }
            Ruling::Refused => self.remove_reading(key, &index)?,
            Ruling::Undecidable => self.put(UNVERIFIED, key, &Unverified { is_undecidable: true }),
        }
        Ok(())
    }
}
