//! Opens what a member keeps on disk.

use std::{
    io,
    path::{Path, PathBuf},
    sync::Arc,
};

use pombal_proto::{Address, memory::Memory};
use pombal_store::{Bucket, Database, Headroom, Store, damaged, files::blocking};

use crate::{
    error::{Fault, FaultLatch},
    folder::{Folder, LOG},
    log::Log,
    raft::entry_to_pb,
};

pub struct Storage {
    pub folder: Arc<Folder>,
    pub log: Log,
    pub store: Arc<Store>,
}

impl Storage {
    pub async fn open(
        path: &Path,
        provider: Address,
        memory: Memory,
        headroom: Headroom,
        bucket: Option<Arc<Bucket>>,
        latch: &FaultLatch,
    ) -> Result<Storage, Fault> {
        let path: PathBuf = path.into();
        let faults = latch.reporter();
        let open = move || {
            let failed = |cause: io::Error| Fault::at_start(&path, &cause);
            let folder = Folder::open(&path, provider)?;
            if folder.cluster_id().is_some() && Store::generations(&path).map_err(failed)?.is_empty() {
                return Err(Fault::Incomplete { folder: path, part: "rows" });
            }
            let store = Store::open(&path, memory, headroom, faults.clone(), bucket).map_err(failed)?;
            let log = Log::open(&path.join(LOG), memory, store.segments().clone(), faults).map_err(failed)?;
            Ok(Storage { folder: Arc::new(folder), log, store: Arc::new(store) })
        };
        tokio::task::spawn_blocking(open).await.map_err(|error| Fault::Stopped(error.to_string()))?
    }

    /// Applies again what was committed but not flushed before the last stop. openraft would load too much at a time.
    pub async fn apply_committed(&self) -> io::Result<()> {
        let notes = self.log.notes.clone();
        let committed = blocking(move || notes.committed()).await?;
        // Zero stands for no note.
        if committed > 0 { self.apply_log(committed + 1).await } else { Ok(()) }
    }

    /// Applies the log up to but excluding `end`, and flushes.
    pub async fn apply_log(&self, end: u64) -> io::Result<()> {
        loop {
            let next = self.store.progress(|progress| progress.applied.map_or(0, |id| id.index + 1));
            let entries = self.log.batch_to_apply(next, end).await?;
            match entries.first() {
                None => return self.store.with_database(Database::flush).await,
                Some(first) if first.log_id.index != next => return Err(damaged("the rows are older than the log")),
                Some(_) => {}
            }
            let store = self.store.clone();
            blocking(move || store.apply(entries.into_iter().map(entry_to_pb).collect())).await?;
        }
    }
}
