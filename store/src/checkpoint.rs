//! A copy of the rows on its way to or from another member. Everything here blocks.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use pombal_proto::memory::Memory;
use rocksdb::{DB, ReadOptions};
use tokio_util::sync::CancellationToken;

use super::{
    Snapshot, Source,
    database::{Database, FAMILIES, base_options, family, read_progress},
};
use crate::{Id, raft};

/// A folder under `scratch/`, removed on drop.
pub struct Checkpoint {
    pub path: PathBuf,
}

impl Checkpoint {
    pub(super) fn within(scratch: &Path) -> Checkpoint {
        Checkpoint { path: scratch.join(Id::random().to_string()) }
    }

    /// Flushes, and links the table files.
    pub(super) fn fill(self, database: &Database) -> io::Result<Checkpoint> {
        database.flush()?;
        rocksdb::checkpoint::Checkpoint::new(&database.db)
            .and_then(|maker| maker.create_checkpoint(&self.path))
            .map_err(io::Error::other)?;
        Ok(self)
    }

    /// Changes nothing in it.
    fn open(&self) -> io::Result<DB> {
        DB::open_cf_for_read_only(&base_options(Memory::MIN)?, &self.path, FAMILIES, false).map_err(io::Error::other)
    }

    pub fn log_index(&self) -> io::Result<u64> {
        Ok(read_progress(&self.open()?)?.applied.map_or(0, |id| id.index))
    }

    pub fn into_snapshot(self) -> io::Result<Snapshot> {
        let meta = raft::snapshot_meta(&read_progress(&self.open()?)?)?;
        Ok(Snapshot { meta, snapshot: Source::Received(self) })
    }

    /// Reads every block against its checksum. Files are sent as they are, so this is what keeps damage from spreading.
    pub fn check(&self, cancelled: &CancellationToken) -> io::Result<()> {
        let db = self.open()?;
        for name in FAMILIES {
            let mut options = ReadOptions::default();
            options.fill_cache(false);
            #[expect(deprecated, reason = "the receiver's compactions will read expired rows too")]
            options.set_ignore_range_deletions(true);
            let mut cursor = db.raw_iterator_cf_opt(family(&db, name), options);
            cursor.seek_to_first();
            while cursor.valid() {
                if cancelled.is_cancelled() {
                    return Err(io::ErrorKind::Interrupted.into());
                }
                cursor.next();
            }
            cursor.status().map_err(io::Error::other)?;
        }
        Ok(())
    }
}

impl Drop for Checkpoint {
    fn drop(&mut self) {
        let path = std::mem::take(&mut self.path);
        // Whatever is left goes at the next start.
        let remove = move || drop(fs::remove_dir_all(path));
        match tokio::runtime::Handle::try_current() {
            Ok(runtime) => drop(runtime.spawn_blocking(remove)),
            Err(_) => remove(),
        }
    }
}
