//! The handle on a member's rows.
//!
//! The rows are one database at a time, in a folder `rows-<generation>`. Installing a checkpoint opens it as the next
//! generation, and reads that began on the old one are broken. Large payloads are in `segments/`, which the log shares.

use std::{
    fs, io,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use parking_lot::{Mutex, RwLock};
use pombal_proto::{
    archive::{Command, LogEntry, Outcome, Progress, command::Kind, log_entry::Payload},
    memory::Memory,
};
use tokio::sync::watch;

use crate::{
    apply::{apply, command_of},
    bucket::Bucket,
    bucket_work::PayloadView,
    catalog::Catalog,
    checkpoint::{Checkpoint, CheckpointHandle},
    database::Database,
    error::FaultReporter,
    files::{blocking, space, sync_folder},
    headroom::Headroom,
    payload_files::{self, PayloadFiles},
    reader::Reader,
    segments::Segments,
    sweep::{Sweep, sweep},
    view::ClosableView,
};

const GENERATION_PREFIX: &str = "rows-";
const UNCLAIMED_VIEW_LIFE: Duration = Duration::from_secs(60);
const SCRATCH: &str = "scratch";
const SEGMENTS: &str = "segments";
/// While the disk is short of space, a read may keep freed payloads on it for this long.
const VIEW_AGE_MAX_WHEN_SHORT: Duration = Duration::from_secs(60);

pub struct Store {
    folder: PathBuf,
    memory: Memory,
    headroom: Headroom,
    faults: FaultReporter,
    segments: Arc<Segments>,
    bucket: Option<Arc<Bucket>>,
    /// A sweep would take the segments of a checkpoint that is being installed for unused.
    sweep_or_install: Mutex<()>,
    current: RwLock<(u64, Arc<Database>)>,
    applied: watch::Sender<Applied>,
    /// The rows as of the last verify command, until they are asked for or too old.
    to_verify: Mutex<Option<Arc<ClosableView>>>,
    checkpoints: Mutex<Vec<CheckpointHandle>>,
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
    /// The last entry that a backup must not miss.
    pub changed_at: u64,
}

impl From<&Catalog> for Applied {
    fn from(catalog: &Catalog) -> Applied {
        let Progress { active_format: format, erased_at, changed_at, .. } = catalog.progress;
        Applied { index: catalog.log_index(), format, facts_version: catalog.facts_version, erased_at, changed_at }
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
        generations
            .chain([SCRATCH, SEGMENTS].map(|name| folder.join(name)))
            .filter(|path| path.exists())
            .try_for_each(fs::remove_dir_all)
    }

    pub fn open(
        folder: &Path,
        memory: Memory,
        headroom: Headroom,
        faults: FaultReporter,
        bucket: Option<Arc<Bucket>>,
    ) -> io::Result<Store> {
        let mut generations = Store::generations(folder)?;
        let newest = generations.pop().unwrap_or(1);
        let database = Database::open(&generation_path(folder, newest), memory, headroom, faults.clone())?;
        let segments = Arc::new(Segments::open(&folder.join(SEGMENTS), headroom.file_bytes())?);
        let database = database.with_payloads(segments.clone(), bucket.clone());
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
            segments,
            bucket,
            sweep_or_install: Mutex::default(),
            current,
            applied,
            to_verify: Mutex::default(),
            checkpoints: Mutex::default(),
        })
    }

    /// Applies the entries in order, and returns the outcome of each. This blocks.
    ///
    /// A row that has a fingerprint must have a place too, unless this member is to hold no copy of its bytes.
    ///
    /// If the last is a verify command, the rows are kept as they then are, so that members can compare them at one index.
    pub fn apply(&self, entries: Vec<LogEntry>) -> io::Result<Vec<Outcome>> {
        let is_verify = matches!(entries.last().and_then(command_of), Some(Kind::Verify(_)));
        self.sync_payloads(&entries)?;
        let outcomes = self.faults.check(apply(&self.database(), entries))?;
        if is_verify {
            *self.to_verify.lock() = Some(ClosableView::of(self.database()));
        }
        self.announce();
        Ok(outcomes)
    }

    /// Others can commit an entry before this member has synced it, and its rows may be flushed at any time. This blocks.
    pub fn sync_payloads(&self, entries: &[LogEntry]) -> io::Result<()> {
        let rows = entries.iter().filter_map(command_of).flat_map(|command| match command {
            Kind::Append(append) => &append.rows[..],
            _ => &[],
        });
        let is_synced = rows.filter_map(|row| row.place.as_ref()).all(|place| self.segments.is_synced(place));
        if is_synced { Ok(()) } else { self.faults.check(self.segments.sync()) }
    }

    /// Applies a command as part of the last entry, to rows that are in no cluster yet. This blocks.
    pub fn apply_outside_log(&self, kind: Kind) -> io::Result<Outcome> {
        let id = self.progress(|progress| progress.applied);
        let payload = Some(Payload::Command(Command { kind: Some(kind) }));
        Ok(self.apply(vec![LogEntry { id, payload, ..LogEntry::default() }])?.remove(0))
    }

    pub fn segments(&self) -> &Arc<Segments> {
        &self.segments
    }

    pub fn bucket(&self) -> Option<&Arc<Bucket>> {
        self.bucket.as_ref()
    }

    pub async fn wait_until_applied(&self, index: u64) {
        // It cannot fail, since this store holds the sender.
        let _ = self.applied().wait_for(|applied| applied.index >= index).await;
    }

    pub fn payload_view(&self) -> PayloadView {
        PayloadView::of(self.database())
    }

    /// The lowest log index that a read or a checkpoint under way may show. `u64::MAX` if there is none.
    pub fn oldest_view(&self) -> u64 {
        let checkpoints = self.checkpoints().into_iter().filter_map(|checkpoint| checkpoint.keeps_payloads_from());
        checkpoints.fold(self.database().views.oldest(), u64::min)
    }

    /// Frees the payloads that nothing names, in these segments or in all. Returns the segments that have to wait for a
    /// read or a checkpoint. This blocks.
    pub fn sweep(&self, how: Sweep, segments: Option<Vec<u64>>) -> io::Result<Vec<u64>> {
        let mut waiting = Vec::new();
        for segment in segments.map_or_else(|| self.segments.numbers(), Ok)? {
            let _alone = self.sweep_or_install.lock();
            match sweep(&self.database(), segment, how, || self.oldest_view()) {
                // Another sweep has removed it.
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                outcome => waiting.extend((!self.faults.check(outcome)?).then_some(segment)),
            }
        }
        if !waiting.is_empty() && self.is_short_of_space()? {
            self.close_views_older_than(VIEW_AGE_MAX_WHEN_SHORT);
        }
        Ok(waiting)
    }

    /// Breaks those reads. This blocks.
    pub fn close_views_older_than(&self, age: Duration) {
        self.database().views.close_older_than(age);
    }

    /// Whether less is free than twice the reserve. This blocks.
    pub fn is_short_of_space(&self) -> io::Result<bool> {
        Ok(self.free_bytes()? / 4 < self.headroom.bytes())
    }

    /// `None` if the kept view is of another index, or has been given up.
    pub fn take_view_to_verify(&self, index: u64) -> Option<Arc<ClosableView>> {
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
        let log_index = self.database().log_index();
        let mut checkpoints = self.checkpoints.lock();
        checkpoints.retain(|it| !it.is_removed());
        checkpoints.push(checkpoint.outstanding(log_index));
        drop(checkpoints);
        self.with_database_blocking(|database| checkpoint.fill(database))
    }

    /// The large payloads of one of this store's checkpoints, which the caller must hold while it reads them. This blocks.
    pub fn payload_files(&self, checkpoint: &Checkpoint, with_cold: bool) -> io::Result<PayloadFiles> {
        let rows = Database::open_to_read(&checkpoint.path)?;
        Ok(PayloadFiles::new(rows, self.segments.clone(), self.bucket.clone(), with_cold))
    }

    /// A place for a checkpoint. The folder itself is not made.
    pub fn empty_checkpoint(&self) -> Checkpoint {
        Checkpoint::within(&self.folder.join(SCRATCH))
    }

    /// The copies of these rows that are on disk now. Each keeps the table files that it began with.
    pub fn checkpoints(&self) -> Vec<CheckpointHandle> {
        self.checkpoints.lock().iter().filter(|it| !it.is_removed()).cloned().collect()
    }

    /// For a checkpoint that has come with its payload files.
    pub fn install(&self, checkpoint: &Checkpoint) -> io::Result<()> {
        self.install_with(checkpoint, |rows| payload_files::adopt(rows, &checkpoint.path, &self.segments))
    }

    /// For one that has not. This member then holds no copy of any large payload.
    pub(crate) fn install_without_payloads(&self, checkpoint: &Checkpoint) -> io::Result<()> {
        self.install_with(checkpoint, |rows| payload_files::forget_places(&rows).and_then(|()| rows.flush()))
    }

    /// The rename is the one step that counts: a crash before it leaves the old rows, and after it the new.
    fn install_with(
        &self,
        checkpoint: &Checkpoint,
        make_own: impl FnOnce(Arc<Database>) -> io::Result<()>,
    ) -> io::Result<()> {
        let _alone = self.sweep_or_install.lock();
        let open = |path: &Path| Database::open(path, self.memory, self.headroom, self.faults.clone());
        make_own(Arc::new(open(&checkpoint.path)?))?;
        let generation = self.current.read().0 + 1;
        let path = generation_path(&self.folder, generation);
        sync_folder(&checkpoint.path)?;
        fs::rename(&checkpoint.path, &path)?;
        sync_folder(&self.folder)?;
        let database = Arc::new(open(&path)?.with_payloads(self.segments.clone(), self.bucket.clone()));
        let (_, old) = std::mem::replace(&mut *self.current.write(), (generation, database));
        old.retire();
        self.segments.note_change();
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
