//! Group commit: one thread syncs the log, and each sync answers everyone who was waiting when it began. It syncs
//! the segments first, since the entries point into them.
//!
//! RocksDB takes some damage near the end of a file for a write that was cut short, and drops it silently. So after each
//! sync its sequence number is noted in a small file, and a log that opens with less has lost acknowledged writes. That
//! file is never synced itself: it can be behind or unreadable, but not ahead.

use std::{
    fs::File,
    io,
    os::unix::fs::FileExt,
    path::Path,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use pombal_store::{FaultReporter, Segments, damaged, rocks::to_io};
use rocksdb::DB;
use tokio::sync::{mpsc, oneshot};

const WAITERS_MAX: usize = 1024;
/// A disk that takes this long over one sync is not just slow.
const STUCK_AFTER: Duration = Duration::from_secs(60);

type Waiter = Box<dyn FnOnce(io::Result<()>) + Send>;

pub struct Syncer {
    waiters: Option<mpsc::Sender<Waiter>>,
    thread: Option<thread::JoinHandle<()>>,
    busy_since: Arc<Mutex<Option<Instant>>>,
}

/// The number and its complement, which no tear or flipped bit leaves matching.
fn encode_note(sequence: u64) -> [u8; 16] {
    (u128::from(sequence) << 64 | u128::from(!sequence)).to_be_bytes()
}

fn read_note(file: &File) -> Option<u64> {
    let mut note = [0; 16];
    file.read_exact_at(&mut note, 0).ok()?;
    Some((u128::from_be_bytes(note) >> 64) as u64).filter(|&sequence| encode_note(sequence) == note)
}

impl Syncer {
    pub fn start(db: Arc<DB>, segments: Arc<Segments>, note: &Path, faults: FaultReporter) -> io::Result<Syncer> {
        let note = File::options().read(true).write(true).create(true).truncate(false).open(note)?;
        if read_note(&note) > Some(db.latest_sequence_number()) {
            return Err(damaged("the log has lost writes that had been synced"));
        }
        let (waiters, mut queue) = mpsc::channel::<Waiter>(WAITERS_MAX);
        let busy_since = Arc::<Mutex<Option<Instant>>>::default();
        let busy = busy_since.clone();
        let thread = thread::Builder::new().name("log-sync".into()).spawn(move || {
            let mut group = Vec::new();
            while queue.blocking_recv_many(&mut group, WAITERS_MAX) > 0 {
                let sequence = db.latest_sequence_number();
                *busy.lock() = Some(Instant::now());
                let result = faults.check(segments.sync().and_then(|()| db.flush_wal(true).map_err(to_io)));
                *busy.lock() = None;
                if result.is_ok() {
                    let _ = note.write_all_at(&encode_note(sequence), 0);
                }
                let copy = || result.as_ref().copied().map_err(|error| io::Error::new(error.kind(), error.to_string()));
                group.drain(..).for_each(|waiter| waiter(copy()));
            }
        })?;
        Ok(Syncer { waiters: Some(waiters), thread: Some(thread), busy_since })
    }

    pub fn is_stuck(&self) -> bool {
        self.busy_since.lock().is_some_and(|since| since.elapsed() > STUCK_AFTER)
    }

    /// Calls `waiter` once everything written so far is on disk. Waiters are called in order.
    pub async fn after_sync(&self, waiter: impl FnOnce(io::Result<()>) + Send + 'static) -> io::Result<()> {
        let waiters = self.waiters.as_ref().ok_or_else(stopped)?;
        waiters.send(Box::new(waiter)).await.map_err(|_| stopped())
    }

    pub async fn sync(&self) -> io::Result<()> {
        let (done, result) = oneshot::channel();
        self.after_sync(|result| drop(done.send(result))).await?;
        result.await.map_err(|_| stopped())?
    }
}

impl Drop for Syncer {
    /// Waits for the thread, so that the database is closed when its last user is gone.
    fn drop(&mut self) {
        self.waiters = None;
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

fn stopped() -> io::Error {
    io::Error::other("the log's sync thread has stopped")
}
