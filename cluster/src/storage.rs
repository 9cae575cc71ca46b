//! Opens what a member keeps on disk.

use std::{
    io,
    path::{Path, PathBuf},
    sync::Arc,
};

use pombal_proto::{Address, memory::Memory};
use pombal_store::Store;

use crate::{
    error::{Fault, FaultLatch},
    folder::{Folder, LOG},
    log::Log,
};

pub struct Storage {
    pub folder: Arc<Folder>,
    pub log: Log,
    pub store: Arc<Store>,
}

impl Storage {
    pub async fn open(path: &Path, provider: Address, memory: Memory, latch: &FaultLatch) -> Result<Storage, Fault> {
        let path: PathBuf = path.into();
        let faults = latch.reporter();
        let open = move || {
            let failed = |cause: io::Error| Fault::at_start(&path, &cause);
            let folder = Folder::open(&path, provider)?;
            if folder.cluster_id().is_some() && Store::generations(&path).map_err(failed)?.is_empty() {
                return Err(Fault::Incomplete { folder: path, part: "rows" });
            }
            let log = Log::open(&path.join(LOG), memory, faults.clone()).map_err(failed)?;
            let store = Store::open(&path, memory, faults).map_err(failed)?;
            Ok(Storage { folder: Arc::new(folder), log, store: Arc::new(store) })
        };
        tokio::task::spawn_blocking(open).await.map_err(|error| Fault::Stopped(error.to_string()))?
    }
}
