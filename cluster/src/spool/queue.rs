//! Rows that could not be committed in time, synced on this member's disk until they can be.
//!
//! The network never repeats a message, so this is all that stands between a lost quorum and a lost message. A row is
//! spooled with its stream's id and its `storedAt`, and is proposed later like any other. A file is removed once all its
//! rows are committed; after a crash some are proposed twice, which does no harm.

mod file;
mod held;

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use futures::future::join_all;
use parking_lot::Mutex;
use pombal_proto::archive::{NewRow, RowOutcome};
use tokio::{
    sync::{mpsc, oneshot, watch},
    time::{sleep, timeout},
};

pub use self::held::{HeldFile, HeldRows};
use crate::{
    Unavailable,
    error::{Alarm, blocking},
    folder::sync_folder,
    limits::{COMMIT_PATIENCE, DRAIN_PRECEDENCE, RETRY_PAUSE, SPOOL_FILE_BYTES},
    member::Member,
    raft::check_format,
    writer::Writer,
};

/// Held rows get this fraction of the spool's limit, on top of it, so that they cannot crowd out checked ones.
const HELD_SHARE: u64 = 4;
const QUORUM_POLL: Duration = Duration::from_millis(200);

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
    /// The last row timed out. Until a leader is heard of again, the next ones do not wait in memory first.
    is_stalled: watch::Sender<bool>,
}

/// The other end of a [`Spool`], for [`run`].
pub struct Requests(mpsc::UnboundedReceiver<Request>);

/// Its methods block.
struct Files {
    folder: PathBuf,
    bytes_max: u64,
    /// The size of each file, by its number.
    sizes: watch::Sender<BTreeMap<u64, u64>>,
    writing: Mutex<Writing>,
}

struct Writing {
    number: u64,
    /// Opened for the first row. A file from before a restart is never added to, since its end may be torn.
    file: Option<File>,
}

impl Spool {
    pub fn open(folder: &Path, bytes_max: u64, alarm: Alarm) -> io::Result<(Spool, Requests)> {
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
        let files = Arc::new(Files { folder: folder.to_owned(), bytes_max, sizes: watch::Sender::new(sizes), writing });
        files.report();
        let (requests, queue) = mpsc::unbounded_channel();
        // Publishers repeat their last messages to a member that has restarted. These must queue behind the first copies.
        let is_stalled = watch::Sender::new(files.bytes() > 0);
        let held = Arc::new(HeldRows::open(folder.join("held"), bytes_max / HELD_SHARE, alarm)?);
        Ok((Spool { held, requests, files, is_stalled }, Requests(queue)))
    }

    pub fn bytes(&self) -> u64 {
        self.files.bytes()
    }

    /// Fails only if the member has stopped.
    pub async fn commit_or_keep(&self, writer: &Writer<NewRow>, row: NewRow) -> Result<Appended, Unavailable> {
        if !*self.is_stalled.borrow()
            && let Ok(outcome) = timeout(COMMIT_PATIENCE, writer.write(row.clone())).await
        {
            return outcome.map(Appended::Committed);
        }
        self.is_stalled.send_replace(true);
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
    async fn drained(&self) {
        let mut sizes = self.files.sizes.subscribe();
        let newest = sizes.borrow().keys().last().copied();
        // It cannot fail, since `self` holds the sender.
        let _ = sizes.wait_for(|sizes| sizes.keys().next().is_none_or(|&oldest| Some(oldest) > newest)).await;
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
        let (mut room, mut bytes, mut answers) = (self.bytes_max.saturating_sub(self.bytes()), Vec::new(), Vec::new());
        for (row, answer) in batch {
            match room.checked_sub(file::record_bytes(&row) as u64) {
                Some(left) => {
                    room = left;
                    bytes.extend(file::encode(&row));
                    answers.push(answer);
                }
                None => drop(answer.send(Appended::SpoolFull)),
            }
        }
        if answers.is_empty() {
            return Ok(());
        }
        let number = writing.number;
        let file = match &mut writing.file {
            Some(file) => file,
            closed => {
                let file = File::create_new(self.folder.join(file::name(number)))?;
                sync_folder(&self.folder)?;
                closed.insert(file)
            }
        };
        file.write_all(&bytes)?;
        file.sync_data()?;
        let size = file.metadata()?.len();
        self.sizes.send_modify(|sizes| _ = sizes.insert(number, size));
        if size >= SPOOL_FILE_BYTES as u64 {
            *writing = Writing { number: number + 1, file: None };
        }
        self.report();
        answers.into_iter().for_each(|answer| _ = answer.send(Appended::Spooled));
        Ok(())
    }

    /// Nothing is added to the file afterwards.
    fn read(&self, number: u64) -> io::Result<Vec<NewRow>> {
        let mut writing = self.writing.lock();
        if writing.number == number {
            *writing = Writing { number: number + 1, file: None };
        }
        drop(writing);
        read_rows(&self.folder.join(file::name(number)))
    }

    fn remove(&self, number: u64) -> io::Result<()> {
        fs::remove_file(self.folder.join(file::name(number)))?;
        self.sizes.send_modify(|sizes| _ = sizes.remove(&number));
        self.report();
        Ok(())
    }
}

fn read_rows(path: &Path) -> io::Result<Vec<NewRow>> {
    let (rows, damaged) = file::decode(&fs::read(path)?.into());
    if damaged > 0 {
        tracing::error!("{path:?} is damaged, and some of its messages are lost to this member; check its disk");
        count("damaged", damaged);
    }
    Ok(rows)
}

fn count(outcome: &'static str, rows: usize) {
    metrics::counter!("pombal_spool_drained_total", "outcome" => outcome).increment(rows as u64);
}

/// Publishers send their last few messages again to a member that comes back. Its copies would be stamped late, so it
/// holds them while a member that stayed is draining the same messages with their real times of arrival.
pub async fn let_others_drain_first(member: Arc<Member>) {
    if member.spool.bytes() > 0 {
        return;
    }
    // The leader that it remembers may be long gone.
    until_quorum(&member).await;
    let is_any_draining = async || {
        let members = crate::status::gather(&member.peers.dialler, member.hello()).await.members;
        members.iter().any(|other| other.id.0 != member.id && other.spool_bytes.is_some_and(|bytes| bytes > 0))
    };
    let waiting = async {
        while is_any_draining().await {
            sleep(RETRY_PAUSE).await;
        }
    };
    let _ = timeout(DRAIN_PRECEDENCE, waiting).await;
}

/// Returns if the disk fails.
pub async fn run(member: Arc<Member>, Requests(queue): Requests, writer: Arc<Writer<NewRow>>) {
    let spool = &member.spool;
    if let Err(error) = tokio::try_join!(fill(&spool.files, queue), drain(&member, &writer), watch_quorum(&member)) {
        member.alarm.fail(error);
    }
}

async fn fill(files: &Arc<Files>, mut queue: mpsc::UnboundedReceiver<Request>) -> io::Result<()> {
    while let Some(first) = queue.recv().await {
        let mut bytes = file::record_bytes(&first.0);
        let mut batch = vec![first];
        while bytes < SPOOL_FILE_BYTES
            && let Ok(next) = queue.try_recv()
        {
            bytes += file::record_bytes(&next.0);
            batch.push(next);
        }
        let files = files.clone();
        blocking(move || files.write(batch)).await?;
    }
    Ok(())
}

async fn until_quorum(member: &Member) {
    while member.read_index().await.is_err() {
        sleep(RETRY_PAUSE).await;
    }
}

async fn watch_quorum(member: &Member) -> io::Result<()> {
    if member.spool.bytes() > 0 {
        until_quorum(member).await;
        let _ = timeout(DRAIN_PRECEDENCE, member.spool.drained()).await;
    }
    loop {
        // It cannot fail, since the spool holds the sender.
        let _ = member.spool.is_stalled.subscribe().wait_for(|&is_stalled| is_stalled).await.map(drop);
        sleep(QUORUM_POLL).await;
        if member.read_index().await.is_ok() {
            member.spool.is_stalled.send_replace(false);
        }
    }
}

async fn drain(member: &Member, writer: &Writer<NewRow>) -> io::Result<()> {
    let mut sizes = member.spool.files.sizes.subscribe();
    loop {
        let oldest = sizes.wait_for(|sizes| !sizes.is_empty()).await.ok().and_then(|it| it.keys().next().copied());
        let Some(oldest) = oldest else { return Ok(()) };
        until_quorum(member).await;
        let files = member.spool.files.clone();
        let rows = member.rows.with_database(move |database| {
            let mut rows = files.read(oldest)?;
            count("erased", rows.extract_if(.., |row| database.has_erased(row).unwrap_or(false)).count());
            count("duplicate", rows.extract_if(.., |row| database.holds_row(row).unwrap_or(false)).count());
            Ok(rows)
        });
        for outcome in join_all(rows.await?.into_iter().map(|row| writer.write(row))).await {
            let outcome = match outcome {
                Ok(RowOutcome::Stored | RowOutcome::Replaced) => "stored",
                Ok(RowOutcome::Duplicate) => "duplicate",
                Ok(RowOutcome::Erased) => "erased",
                Ok(RowOutcome::Expired) => "expired",
                Ok(RowOutcome::Blocked) => "blocked",
                Ok(RowOutcome::Invalid) => "damaged",
                Err(Unavailable) => return Ok(()),
            };
            count(outcome, 1);
        }
        let files = member.spool.files.clone();
        blocking(move || files.remove(oldest)).await?;
    }
}
