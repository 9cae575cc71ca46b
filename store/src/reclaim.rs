//! Gives back the disk space of expired rows. RocksDB alone would wait for further writes. Everything here blocks.

use std::io;

use crate::{
    database::Database,
    families::INDEX,
    key,
    limits::RECLAIM_BYTES_MIN,
    rocks::{bytes_between, compact},
};

impl Database {
    /// Looks at each stream whose expiry mark has moved, until it finds nothing there that is worth a compaction.
    pub fn reclaim(&self) -> io::Result<()> {
        let mut reclaimed = self.reclaimed.lock();
        let mut marks: Vec<_> = self.catalog.read().streams.values().map(|it| (it.number, it.expired_before)).collect();
        marks.retain(|(number, before)| *before > reclaimed.get(number).copied().unwrap_or(0));
        if !marks.is_empty() {
            // The sizes are of the files alone.
            self.flush()?;
        }
        for (number, before) in marks {
            if !self.compact_expired(number, before)? {
                reclaimed.insert(number, before);
            }
        }
        Ok(())
    }

    /// Returns whether there was anything to compact. A read under way may have kept it in the files.
    fn compact_expired(&self, stream_number: u64, before: u64) -> io::Result<bool> {
        let (index, mut has_found) = (self.family(INDEX), false);
        for partition in self.partitions(stream_number)? {
            let end = key::moment(partition, before);
            if self.messages().disk_bytes_between(&partition, &end) >= RECLAIM_BYTES_MIN {
                self.messages().compact(&partition, &end)?;
                has_found = true;
            }
            if bytes_between(&self.db, index, &partition, &end) >= RECLAIM_BYTES_MIN {
                compact(&self.db, index, &partition, &end)?;
                has_found = true;
            }
        }
        Ok(has_found)
    }
}
