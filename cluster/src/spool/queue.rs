//! The spool's files, and the way of a row into them.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use parking_lot::Mutex;
use pombal_proto::archive::{NewRow, RowOutcome};
use pombal_store::{
    FaultReporter, check_format,
    files::{blocking, sync_folder},
};
use tokio::{
    sync::{mpsc, oneshot, watch},
    time::timeout,
};

use super::{
    damage::{DamageCheck, RowCount},
    file::{self, Mark},
    held::HeldRows,
};
use crate::{
    error::Unavailable,
    limits::{COMMIT_TIMEOUT, SPOOL_FILE_BYTES},
    writer::Writer,
};

/// Held rows get this fraction of the spool's limit, on top of it, so that they cannot crowd out checked ones.
const HELD_SHARE: u64 = 4;

/// What became of a row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Appended {
    /// It is synced on a majority, or was refused by rule.
    Committed(RowOutcome),
    /// It is synced on this member, which will commit it when it can.
    Spooled,
    /// It is dropped.
    SpoolFull,
}

type Request = (NewRow, oneshot::Sender<Appended>);

pub struct Spool {
    pub held: Arc<HeldRows>,
    /// Each row's bytes are counted by its caller, who waits for the answer.
    requests: mpsc::UnboundedSender<Request>,
    files: Arc<Files>,
    /// The last row timed out, or there is no leader. Until one is heard of again, no row waits in memory.
    is_stalled: watch::Sender<bool>,
    /// See [`super::let_others_drain_first`].
    is_yielding: AtomicBool,
}

/// Writes the rows that a [`Spool`] is given, many with one sync.
pub struct SpoolWriter {
    requests: mpsc::UnboundedReceiver<Request>,
    files: Arc<Files>,
}

/// Its methods block.
struct Files {
    folder: PathBuf,
    bytes_max: u64,
    /// The size of each file, by its number.
    sizes: watch::Sender<BTreeMap<u64, u64>>,
    writing: Mutex<Writing>,
    damage: DamageCheck,
}

struct Writing {
    number: u64,
    /// Opened for the first row. A file from before a restart is never added to, since its end may be torn.
    file: Option<(File, RowCount)>,
}

impl Spool {
    pub fn open(
        folder: &Path,
        bytes_max: u64,
        secret: &[u8],
        faults: FaultReporter,
    ) -> io::Result<(Arc<Spool>, SpoolWriter)> {
        fs::create_dir_all(folder)?;
        let mut sizes = BTreeMap::new();
        for entry in fs::read_dir(folder)? {
            let entry = entry?;
            if let Some((number, format)) = entry.file_name().to_str().and_then(file::parse_name) {
                check_format("a spool file", format)?;
                sizes.insert(number, entry.metadata()?.len());
            }
        }
        let writing = Mutex::new(Writing { number: sizes.keys().last().map_or(0, |last| last + 1), file: None });
        let damage = DamageCheck { mark: Mark::new(secret), folder: folder.join("damaged") };
        let held = Arc::new(HeldRows::open(folder.join("held"), bytes_max / HELD_SHARE, damage.clone(), faults)?);
        let files =
            Arc::new(Files { folder: folder.to_owned(), bytes_max, sizes: watch::Sender::new(sizes), writing, damage });
        files.report();
        let (requests, queue) = mpsc::unbounded_channel();
        // Publishers repeat their last messages to a member that has restarted. These must queue behind the first copies.
        let is_stalled = watch::Sender::new(files.bytes() > 0);
        let is_yielding = AtomicBool::new(files.bytes() == 0);
        let writer = SpoolWriter { requests: queue, files: files.clone() };
        Ok((Arc::new(Spool { held, requests, files, is_stalled, is_yielding }), writer))
    }

    pub fn bytes(&self) -> u64 {
        self.files.bytes()
    }

    /// Fails only if the member has stopped.
    pub async fn commit_or_keep(&self, writer: &Writer<NewRow>, row: NewRow) -> Result<Appended, Unavailable> {
        if !*self.is_stalled.borrow() {
            tokio::select! {
                biased;
                outcome = timeout(COMMIT_TIMEOUT, writer.write(row.clone())) => match outcome {
                    Ok(outcome) => return outcome.map(Appended::Committed),
                    Err(_) => self.note_no_quorum(),
                },
                () = self.stalled() => {}
            }
        }
        let (answer, answered) = oneshot::channel();
        self.requests.send((row, answer)).map_err(|_| Unavailable)?;
        answered.await.map_err(|_| Unavailable)
    }

    /// Resolves once every row that is here now, held or not, has left.
    pub async fn emptied(&self) {
        self.held.released().await;
        self.drained().await;
    }

    /// Resolves once every row that waits for a quorum now has been committed.
    pub(super) async fn drained(&self) {
        let mut sizes = self.files.sizes.subscribe();
        let newest = sizes.borrow().keys().last().copied();
        // It cannot fail, since `self` holds the sender.
        let _ = sizes.wait_for(|sizes| sizes.keys().next().is_none_or(|&oldest| Some(oldest) > newest)).await;
    }

    /// Resolves while rows go straight to disk.
    pub(super) async fn stalled(&self) {
        // It cannot fail, since `self` holds the sender.
        let _ = self.is_stalled.subscribe().wait_for(|&is_stalled| is_stalled).await;
    }

    /// The rows that wait in memory go to disk at once, where a crash cannot take them.
    pub fn note_no_quorum(&self) {
        self.is_stalled.send_if_modified(|is_stalled| !std::mem::replace(is_stalled, true));
    }

    pub fn is_yielding(&self) -> bool {
        self.is_yielding.load(Ordering::Relaxed)
    }

    pub(super) fn stop_yielding(&self) {
        self.is_yielding.store(false, Ordering::Relaxed);
    }

    /// This blocks.
    pub fn remove_damaged_files(&self) -> io::Result<()> {
        self.files.damage.remove_kept_files()
    }

    pub(super) fn note_quorum(&self) {
        self.is_stalled.send_replace(false);
    }

    /// Waits until there is a file, and returns its number.
    pub(super) async fn oldest_file(&self) -> u64 {
        let mut sizes = self.files.sizes.subscribe();
        let sizes = sizes.wait_for(|sizes| !sizes.is_empty()).await;
        // It cannot fail, since `self` holds the sender.
        sizes.ok().and_then(|sizes| sizes.keys().next().copied()).unwrap_or_default()
    }

    /// Nothing is added to the file afterwards. This blocks.
    pub(super) fn read_file(&self, number: u64) -> io::Result<Vec<NewRow>> {
        let mut writing = self.files.writing.lock();
        if writing.number == number {
            *writing = Writing { number: number + 1, file: None };
        }
        drop(writing);
        self.files.damage.read_rows(&self.files.folder.join(file::name(number)))
    }

    /// This blocks.
    pub(super) fn remove_file(&self, number: u64) -> io::Result<()> {
        let path = self.files.folder.join(file::name(number));
        fs::remove_file(&path)?;
        RowCount::remove(&path);
        self.files.sizes.send_modify(|sizes| _ = sizes.remove(&number));
        self.files.report();
        Ok(())
    }
}

impl Files {
    fn bytes(&self) -> u64 {
        self.sizes.borrow().values().sum()
    }

    fn report(&self) {
        metrics::gauge!("pombal_spool_bytes").set(self.bytes() as f64);
    }

    fn write(&self, batch: Vec<Request>) -> io::Result<()> {
        let mut writing = self.writing.lock();
        let mut room = self.bytes_max.saturating_sub(self.bytes());
        let mut bytes = Vec::new();
        let mut answers = Vec::new();
        for (row, answer) in batch {
            match room.checked_sub(file::record_bytes(&row) as u64) {
                Some(left) => {
                    room = left;
                    bytes.extend(file::encode(&row, self.damage.mark));
                    answers.push(answer);
                }
                None => drop(answer.send(Appended::SpoolFull)),
            }
        }
        if answers.is_empty() {
            return Ok(());
        }
        let number = writing.number;
        let (file, count) = match &mut writing.file {
            Some(open) => open,
            closed => {
                let path = self.folder.join(file::name(number));
                let open = (File::create_new(&path)?, RowCount::create(&path)?);
                sync_folder(&self.folder)?;
                closed.insert(open)
            }
        };
        file.write_all(&bytes)?;
        file.sync_data()?;
        count.add(answers.len())?;
        let size = file.metadata()?.len();
        self.sizes.send_modify(|sizes| _ = sizes.insert(number, size));
        if size >= SPOOL_FILE_BYTES as u64 {
            *writing = Writing { number: number + 1, file: None };
        }
        self.report();
        answers.into_iter().for_each(|answer| _ = answer.send(Appended::Spooled));
        Ok(())
    }
}

impl SpoolWriter {
    /// Returns once the spool is gone, or if the disk fails.
    pub async fn run(mut self) -> io::Result<()> {
        while let Some(first) = self.requests.recv().await {
            let mut bytes = file::record_bytes(&first.0);
            let mut batch = vec![first];
            while bytes < SPOOL_FILE_BYTES
                && let Ok(next) = self.requests.try_recv()
            {
                bytes += file::record_bytes(&next.0);
                batch.push(next);
            }
            let files = self.files.clone();
            blocking(move || files.write(batch)).await?;
        }
        Ok(())
    }
}
