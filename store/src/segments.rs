//! The files that hold a member's large payloads. Everything here blocks.
//!
//! The log appends a payload here once, and both the log and the rows then point at it. A segment is nothing but payloads,
//! one after another: their lengths and checksums are in the pointers. Nothing is ever moved. Space is freed by punching
//! holes, and a file goes once it is all holes. [`crate::sweep`] decides when.
//!
//! ```text
//! <number>.seg   a segment; only the one with the highest number grows
//! synced         how far they are known to be on disk. It is never synced itself, so it can be behind, but not ahead
//! ```

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io,
    mem::take,
    num::NonZero,
    ops::Range,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use bytes::Bytes;
use parking_lot::Mutex;
use pombal_proto::archive::Place;
use rustix::{
    buffer::spare_capacity,
    fs::{Advice, FallocateFlags},
    io::Errno,
};

use crate::{
    error::damaged,
    files::sync_folder,
    recent_writes::{Mark, RecentWrites},
};

const EXTENSION: &str = "seg";
const SYNCED: &str = "synced";

pub struct Segments {
    folder: PathBuf,
    /// A segment is closed once it has this many bytes.
    segment_bytes: u64,
    writer: Mutex<Writer>,
    /// Held during a sync.
    note: Mutex<File>,
    synced: Mutex<Mark>,
    recent: Mutex<RecentWrites>,
    /// Counts the events after which there may be space to free.
    changes: AtomicU64,
}

#[derive(Default)]
struct Writer {
    end: Mark,
    /// `None` if the next payload begins a segment.
    open: Option<Arc<File>>,
    unsynced: Vec<Arc<File>>,
    unsynced_bytes: u64,
    has_unsynced_names: bool,
    /// What the log names, by the index of the entry.
    logged: BTreeMap<u64, Vec<Place>>,
}

/// One segment at one moment.
pub(crate) struct Segment {
    pub bytes: u64,
    pub logged: Vec<Range<u64>>,
    /// It stays even if it is empty, so that no number is used twice.
    pub is_newest: bool,
    pub is_open: bool,
}

pub(crate) fn range_of(place: &Place) -> Range<u64> {
    place.offset..place.offset + u64::from(place.bytes)
}

fn encode_note((segment, offset): Mark) -> Vec<u8> {
    let body = [segment.to_be_bytes(), offset.to_be_bytes()].concat();
    [&body[..], &crc32fast::hash(&body).to_be_bytes()].concat()
}

fn read_note(file: &File) -> Option<Mark> {
    let mut note = [0; 20];
    file.read_exact_at(&mut note, 0).ok()?;
    let number = |at: usize| u64::from_be_bytes(std::array::from_fn(|i| note[at + i]));
    Some((number(0), number(8))).filter(|&mark| encode_note(mark) == note)
}

impl Segments {
    pub fn open(folder: &Path, segment_bytes: u64) -> io::Result<Segments> {
        fs::create_dir_all(folder)?;
        let note = File::options().read(true).write(true).create(true).truncate(false).open(folder.join(SYNCED))?;
        let synced = read_note(&note).unwrap_or_default();
        let segments = Segments {
            folder: folder.to_owned(),
            segment_bytes,
            writer: Mutex::default(),
            note: note.into(),
            synced: synced.into(),
            recent: Mutex::default(),
            changes: AtomicU64::new(1),
        };
        // The process that wrote these may have been killed before it synced them.
        let mut writer = Writer { end: synced, has_unsynced_names: true, ..Writer::default() };
        for number in segments.numbers()?.into_iter().filter(|&number| number >= synced.0) {
            let file = File::open(segments.path(number))?;
            file.sync_data()?;
            writer.end = writer.end.max((number, file.metadata()?.len()));
        }
        sync_folder(folder)?;
        *segments.writer.lock() = writer;
        Ok(segments)
    }

    fn path(&self, segment: u64) -> PathBuf {
        self.folder.join(format!("{segment:08}.{EXTENSION}"))
    }

    /// In ascending order.
    pub(crate) fn numbers(&self) -> io::Result<Vec<u64>> {
        let mut numbers = Vec::new();
        for entry in fs::read_dir(&self.folder)? {
            let name = entry?.file_name();
            numbers.extend(
                name.to_str().and_then(|it| it.strip_suffix(EXTENSION)?.strip_suffix('.')?.parse::<u64>().ok()),
            );
        }
        numbers.sort_unstable();
        Ok(numbers)
    }

    /// For the log entry at `index`. It is readable at once, and durable after the next [`Segments::sync`].
    pub fn append(&self, index: u64, payload: &[u8]) -> io::Result<Place> {
        let crc32 = crc32fast::hash(payload);
        let mut writer = self.writer.lock();
        let file = match writer.open.clone().filter(|_| writer.end.1 < self.segment_bytes) {
            Some(file) => file,
            None => {
                let number = writer.end.0 + 1;
                let file = Arc::new(File::create_new(self.path(number))?);
                (writer.end, writer.open, writer.has_unsynced_names) = ((number, 0), Some(file.clone()), true);
                file
            }
        };
        let (segment, offset) = writer.end;
        file.write_all_at(payload, offset)?;
        writer.end.1 += payload.len() as u64;
        writer.unsynced_bytes += payload.len() as u64;
        if !writer.unsynced.last().is_some_and(|last| Arc::ptr_eq(last, &file)) {
            writer.unsynced.push(file);
        }
        let place = Place { segment, offset, bytes: payload.len() as u32, crc32 };
        writer.logged.entry(index).or_default().push(place);
        Ok(place)
    }

    /// Makes everything that has been appended durable.
    pub fn sync(&self) -> io::Result<()> {
        let note = self.note.lock();
        let (files, bytes, has_names, end) = {
            let mut writer = self.writer.lock();
            let Writer { unsynced, unsynced_bytes, has_unsynced_names, end, .. } = &mut *writer;
            (take(unsynced), take(unsynced_bytes), take(has_unsynced_names), *end)
        };
        if files.is_empty() {
            return Ok(());
        }
        files.iter().try_for_each(|file| file.sync_data())?;
        if has_names {
            sync_folder(&self.folder)?;
        }
        *self.synced.lock() = end;
        let _ = note.write_all_at(&encode_note(end), 0);
        for (segment, offset) in self.recent.lock().add(end, bytes) {
            // It may have been removed, and the advice is only advice.
            if let Ok(file) = File::open(self.path(segment)) {
                let _ = rustix::fs::fadvise(file, 0, NonZero::new(offset), Advice::DontNeed);
            }
        }
        Ok(())
    }

    /// Only a yes is sure.
    pub fn is_synced(&self, place: &Place) -> bool {
        (place.segment, range_of(place).end) <= *self.synced.lock()
    }

    /// Checks it against its checksum.
    pub fn read(&self, place: &Place) -> io::Result<Bytes> {
        let path = self.path(place.segment);
        let fault = match File::open(&path).and_then(|file| read_at(&file, place)) {
            Ok(payload) if crc32fast::hash(&payload) == place.crc32 => return Ok(payload.into()),
            Ok(_) => "fails its checksum",
            Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::UnexpectedEof) => {
                "is missing"
            }
            Err(error) => return Err(error),
        };
        Err(damaged(format!("the message at byte {} of {path:?} {fault}", place.offset)))
    }

    /// For what the log named before this process started.
    pub fn note_logged(&self, index: u64, places: Vec<Place>) {
        self.writer.lock().logged.insert(index, places);
    }

    /// The log names nothing outside these entries any more.
    pub fn keep_logged(&self, entries: Range<u64>) {
        let mut writer = self.writer.lock();
        let count = writer.logged.len();
        writer.logged.retain(|index, _| entries.contains(index));
        if writer.logged.len() < count {
            self.note_change();
        }
    }

    pub fn is_logged(&self, index: u64) -> bool {
        self.writer.lock().logged.contains_key(&index)
    }

    pub fn logged_bytes(&self) -> u64 {
        self.writer.lock().logged.values().flatten().map(|place| u64::from(place.bytes)).sum()
    }

    pub(crate) fn note_change(&self) {
        self.changes.fetch_add(1, Ordering::Relaxed);
    }

    /// While this stays the same, no payload has fallen out of use. It does not block.
    pub fn changes(&self) -> u64 {
        self.changes.load(Ordering::Relaxed)
    }

    pub(crate) fn look_at(&self, segment: u64) -> io::Result<Segment> {
        let writer = self.writer.lock();
        let logged = writer.logged.values().flatten().filter(|place| place.segment == segment);
        let is_newest = segment == writer.end.0;
        Ok(Segment {
            bytes: fs::metadata(self.path(segment))?.len(),
            logged: logged.map(range_of).collect(),
            is_newest,
            is_open: is_newest && writer.open.is_some(),
        })
    }

    /// Leaves nothing of what was in these ranges.
    pub(crate) fn free(&self, segment: u64, ranges: &[Range<u64>]) -> io::Result<()> {
        let file = File::options().write(true).open(self.path(segment))?;
        for range in ranges {
            let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            match rustix::fs::fallocate(&file, hole, range.start, range.end - range.start) {
                // On a file system without holes the bytes go all the same, and the space returns with the whole file.
                Err(Errno::OPNOTSUPP) => write_zeros(&file, range.clone())?,
                outcome => outcome?,
            }
        }
        file.sync_all()
    }

    pub(crate) fn remove(&self, segment: u64) -> io::Result<()> {
        fs::remove_file(self.path(segment))?;
        sync_folder(&self.folder)
    }

    /// Makes a synced file on the same disk a segment, and returns its number. [`Segments::sync_names`] must follow.
    pub(crate) fn adopt(&self, file: &Path) -> io::Result<u64> {
        let mut writer = self.writer.lock();
        let number = writer.end.0 + 1;
        fs::rename(file, self.path(number))?;
        (writer.end, writer.open) = ((number, 0), None);
        Ok(number)
    }

    pub(crate) fn sync_names(&self) -> io::Result<()> {
        sync_folder(&self.folder)
    }
}

/// Unlike `read_exact_at`, it needs no buffer that has been cleared first.
fn read_at(file: &File, place: &Place) -> io::Result<Vec<u8>> {
    let mut payload = Vec::with_capacity(place.bytes as usize);
    while payload.len() < place.bytes as usize {
        let offset = place.offset + payload.len() as u64;
        if rustix::io::retry_on_intr(|| rustix::io::pread(file, spare_capacity(&mut payload), offset))? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
    }
    Ok(payload)
}

fn write_zeros(file: &File, range: Range<u64>) -> io::Result<()> {
    let zeros = vec![0; 1 << 20];
    let mut starts = range.clone().step_by(zeros.len());
    starts.try_for_each(|start| file.write_all_at(&zeros[..zeros.len().min((range.end - start) as usize)], start))
}
