//! The handle on a member's rows.
//!
//! The rows are one database at a time, in a folder `rows-<generation>`. Installing a checkpoint opens it as the next
//! generation, and reads that began on the old one are broken.

use std::{
    fs, io,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use parking_lot::{Mutex, RwLock};
use pombal_proto::{
    archive::{LogEntry, Outcome, Progress, command::Kind},
    memory::Memory,
};
use tokio::sync::watch;

use crate::{
    apply::{apply, command_of},
    catalog::Catalog,
    checkpoint::{Checkpoint, Outstanding},
    database::Database,
    error::FaultReporter,
    files::{blocking, space, sync_folder},
    headroom::Headroom,
    reader::Reader,
    view::Lease,
};

const GENERATION_PREFIX: &str = "rows-";
const UNCLAIMED_VIEW_LIFE: Duration = Duration::from_secs(60);
const SCRATCH: &str = "scratch";

pub struct Store {
    folder: PathBuf,
    memory: Memory,
    headroom: Headroom,
    faults: FaultReporter,
    current: RwLock<(u64, Arc<Database>)>,
    applied: watch::Sender<Applied>,
    /// The rows as of the last verify command, until they are asked for or too old.
    to_verify: Mutex<Option<Arc<Lease>>>,
    checkpoints: Mutex<Vec<Outstanding>>,
}

/// What readers may rely on having been applied.
#[derive(Clone, Copy, Default)]
pub struct Applied {
    pub index: u64,
    /// The cluster's active format. Zero until it opens.
    pub format: u32,
    /// Changes whenever a stream's facts, or the search for assignments, may have.
    pub facts_version: u64,
    pub erased_at: u64,
}

impl From<&Catalog> for Applied {
    fn from(catalog: &Catalog) -> Applied {
        let Progress { active_format: format, erased_at, .. } = catalog.progress;
        Applied { index: catalog.log_index(), format, facts_version: catalog.facts_version, erased_at }
    }
}

impl Store {
    /// The generations in `folder`, oldest first.
    pub fn generations(folder: &Path) -> io::Result<Vec<u64>> {
        let mut found = Vec::new();
        for entry in fs::read_dir(folder)? {
            let name = entry?.file_name();
            found.extend(name.to_str().and_then(|name| name.strip_prefix(GENERATION_PREFIX)?.parse::<u64>().ok()));
        }
        found.sort_unstable();
        Ok(found)
    }

    /// The rows of a member that is not running. This changes nothing in its folder, and it blocks.
    pub fn open_to_read(folder: &Path) -> io::Result<Database> {
        let newest = Store::generations(folder)?.pop().ok_or_else(|| io::Error::other("it holds no rows"))?;
        Database::open_to_read(&generation_path(folder, newest))
    }

    /// Removes all of a store that is not open. This blocks.
    pub fn destroy(folder: &Path) -> io::Result<()> {
        let generations = Store::generations(folder)?.into_iter().map(|generation| generation_path(folder, generation));
        generations.chain([folder.join(SCRATCH)]).filter(|path| path.exists()).try_for_each(fs::remove_dir_all)
    }

    pub fn open(folder: &Path, memory: Memory, headroom: Headroom, faults: FaultReporter) -> io::Result<Store> {
        let mut generations = Store::generations(folder)?;
        let newest = generations.pop().unwrap_or(1);
        let database = Database::open(&generation_path(folder, newest), memory, headroom, faults.clone())?;
        for old in generations {
            fs::remove_dir_all(generation_path(folder, old))?;
        }
        let scratch = folder.join(SCRATCH);
        if scratch.exists() {
            fs::remove_dir_all(&scratch)?;
        }
        fs::create_dir(scratch)?;
        sync_folder(folder)?;
        let applied = watch::Sender::new(Applied::from(&*database.catalog.read()));
        let current = RwLock::new((newest, Arc::new(database)));
        Ok(Store {
            folder: folder.to_owned(),
            memory,
            headroom,
            faults,
            current,
            applied,
            to_verify: Mutex::default(),
            checkpoints: Mutex::default(),
        })
    }

    /// Applies the entries in order, and returns the outcome of each. This blocks.
    ///
    /// If the last is a verify command, the rows are kept as they then are, so that members can compare them at one index.
    pub fn apply(&self, entries: Vec<LogEntry>) -> io::Result<Vec<Outcome>> {
        let is_verify = matches!(entries.last().and_then(command_of), Some(Kind::Verify(_)));
        let outcomes = self.faults.check(apply(&self.database(), entries))?;
        if is_verify {
            *self.to_verify.lock() = Some(Lease::of(self.database()));
        }
        self.announce();
        Ok(outcomes)
    }

    /// `None` if the kept view is of another index, or has been given up.
    pub fn take_view_to_verify(&self, index: u64) -> Option<Arc<Lease>> {
        self.to_verify.lock().take_if(|lease| lease.index == index)
    }

    /// A view that nobody has come for would keep deleted rows on disk. It goes if it is old, or from before `erased_at`.
    pub fn forget_unclaimed_view(&self, erased_at: u64) {
        self.to_verify
            .lock()
            .take_if(|lease| lease.index < erased_at || lease.opened_at.elapsed() > UNCLAIMED_VIEW_LIFE);
    }

    /// One stream as it is now.
    pub fn reader(&self, stream: &str) -> Reader {
        Reader::new(self.database(), stream)
    }

    /// Commands wait while `look` runs, so it must not wait for a lock whose holder may call this.
    pub fn with_catalog<T>(&self, look: impl FnOnce(&Catalog) -> T) -> T {
        look(&self.database().catalog.read())
    }

    /// On the disk that holds the rows. This blocks.
    pub fn free_bytes(&self) -> io::Result<u64> {
        Ok(space(&self.folder)?.free)
    }

    /// Where damage that is found in a checkpoint of these rows is to be reported.
    pub fn faults(&self) -> &FaultReporter {
        &self.faults
    }

    pub fn database(&self) -> Arc<Database> {
        self.current.read().1.clone()
    }

    /// Runs `work` off the async threads. Damage that it finds stops the member.
    pub async fn with_database<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Database) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let database = self.database();
        self.faults.check(blocking(move || work(&database)).await)
    }

    /// The same, for a caller that is off them already.
    pub fn with_database_blocking<T>(&self, work: impl FnOnce(&Database) -> io::Result<T>) -> io::Result<T> {
        self.faults.check(work(&self.database()))
    }

    pub fn progress<T>(&self, look: impl FnOnce(&Progress) -> T) -> T {
        look(&self.database().catalog.read().progress)
    }

    pub fn applied(&self) -> watch::Receiver<Applied> {
        self.applied.subscribe()
    }

    /// A copy of the rows as they are now. This blocks.
    pub fn checkpoint(&self) -> io::Result<Checkpoint> {
        let checkpoint = self.empty_checkpoint();
        // Listed before it is filled, so that no scrub can miss it.
        let mut checkpoints = self.checkpoints.lock();
        checkpoints.retain(|it| !it.is_removed());
        checkpoints.push(checkpoint.outstanding());
        drop(checkpoints);
        self.with_database_blocking(|database| checkpoint.fill(database))
    }

    /// A place for a checkpoint. The folder itself is not made.
    pub fn empty_checkpoint(&self) -> Checkpoint {
        Checkpoint::within(&self.folder.join(SCRATCH))
    }

    /// The copies of these rows that are on disk now. Each keeps the table files that it began with.
    pub fn checkpoints(&self) -> Vec<Outstanding> {
        self.checkpoints.lock().iter().filter(|it| !it.is_removed()).cloned().collect()
    }

    /// The rename is the one step that counts: a crash before it leaves the old rows, and after it the new.
    pub fn install(&self, checkpoint: &Checkpoint) -> io::Result<()> {
        let generation = self.current.read().0 + 1;
        let path = generation_path(&self.folder, generation);
        sync_folder(&checkpoint.path)?;
        fs::rename(&checkpoint.path, &path)?;
        sync_folder(&self.folder)?;
        let database = Arc::new(Database::open(&path, self.memory, self.headroom, self.faults.clone())?);
        let (_, old) = std::mem::replace(&mut *self.current.write(), (generation, database));
        old.retire();
        self.announce();
        Ok(())
    }

    fn announce(&self) {
        let applied = Applied::from(&*self.database().catalog.read());
        self.applied.send_replace(applied);
    }
}

fn generation_path(folder: &Path, generation: u64) -> PathBuf {
    folder.join(format!("{GENERATION_PREFIX}{generation}"))
}
