//! A copy of the rows on its way to or from another member. Everything here blocks.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use pombal_proto::{archive::Progress, memory::Memory};
use rocksdb::{DB, ReadOptions};
use tokio_util::sync::CancellationToken;

use crate::{
    database::Database,
    families::{FAMILIES, read_progress},
    rocks::{base_options, family, to_io},
};

/// A folder under `scratch/`, removed on drop. While it lasts, the large payloads that its rows name stay in their segments.
pub struct Checkpoint {
    pub path: PathBuf,
    /// Cancelled when it has kept erased rows on disk for too long. Whoever is sending it must then drop it.
    pub recalled: CancellationToken,
    /// Cancelled once the folder is gone.
    removed: CancellationToken,
    /// Cancelled once it no longer keeps large payloads.
    payloads_freed: CancellationToken,
}

/// A checkpoint that someone else holds.
#[derive(Clone)]
pub struct CheckpointHandle {
    log_index: u64,
    payloads_freed: CancellationToken,
    recalled: CancellationToken,
    removed: CancellationToken,
}

impl CheckpointHandle {
    pub fn recall(&self) {
        self.recalled.cancel();
    }

    /// It shows at least this much of the log. `None` if it needs no large payloads.
    pub(crate) fn keeps_payloads_from(&self) -> Option<u64> {
        (!self.payloads_freed.is_cancelled()).then_some(self.log_index)
    }

    pub fn is_removed(&self) -> bool {
        self.removed.is_cancelled()
    }
}

impl Checkpoint {
    pub(crate) fn within(scratch: &Path) -> Checkpoint {
        let path = scratch.join(format!("{:016x}", rand::random::<u64>()));
        let [recalled, removed, payloads_freed] = [(); 3].map(|()| CancellationToken::new());
        Checkpoint { path, recalled, removed, payloads_freed }
    }

    pub(crate) fn outstanding(&self, log_index: u64) -> CheckpointHandle {
        CheckpointHandle {
            log_index,
            payloads_freed: self.payloads_freed.clone(),
            recalled: self.recalled.clone(),
            removed: self.removed.clone(),
        }
    }

    /// For a copy of the index alone.
    pub fn let_payloads_go(&self) {
        self.payloads_freed.cancel();
    }

    /// Fails once it has been recalled.
    pub fn check_wanted(&self) -> io::Result<()> {
        match self.recalled.is_cancelled() {
            true => Err(io::Error::other("it held erased messages on the disk for too long")),
            false => Ok(()),
        }
    }

    /// Flushes, and links the table files.
    pub(crate) fn fill(self, database: &Database) -> io::Result<Checkpoint> {
        database.flush()?;
        rocksdb::checkpoint::Checkpoint::new(&database.db)
            .and_then(|maker| maker.create_checkpoint(&self.path))
            .map_err(to_io)?;
        Ok(self)
    }

    /// Changes nothing in it.
    fn open(&self) -> io::Result<DB> {
        DB::open_cf_for_read_only(&base_options(Memory::MIN)?, &self.path, FAMILIES, false).map_err(to_io)
    }

    /// How far its rows had got.
    pub fn progress(&self) -> io::Result<Progress> {
        read_progress(&self.open()?)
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
                self.check_wanted()?;
                cursor.next();
            }
            cursor.status().map_err(to_io)?;
        }
        Ok(())
    }
}

impl Drop for Checkpoint {
    fn drop(&mut self) {
        let path = std::mem::take(&mut self.path);
        // Whatever is left goes at the next start.
        let removed = self.removed.clone().drop_guard();
        let remove = move || drop((fs::remove_dir_all(path), removed));
        match tokio::runtime::Handle::try_current() {
            Ok(runtime) => drop(runtime.spawn_blocking(remove)),
            Err(_) => remove(),
        }
    }
}
