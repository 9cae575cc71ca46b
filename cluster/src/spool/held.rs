//! Rows that may not be committed yet, and that have no room in memory.
//!
//! The caller puts each row in a *group*, takes the groups' files back one by one, and decides what becomes of their rows.
//! A group may grow only while it is smaller than the room that is left, so a flood in one never shuts out another.
//!
//! ```text
//! spool/held/<group, in hex>-<number>.<format>.spool
//! ```
//!
//! The files are synced when the member stops, and not before: until then they stand in for memory.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{self, Write},
    path::PathBuf,
    sync::Arc,
};

use parking_lot::Mutex;
use pombal_proto::{archive::NewRow, memory::is_within_fair_share};
use pombal_store::{
    FaultReporter, StorageError, check_format,
    files::{blocking, sync_folder},
};
use tokio::sync::watch;

use super::{damage::DamageCheck, file};

/// A file is closed once it has this many bytes. It is read back whole.
const FILE_BYTES: u64 = 64 << 10;
/// The least that a file takes on disk.
const BLOCK_BYTES: u64 = 4096;

pub struct HeldRows {
    folder: PathBuf,
    bytes_max: u64,
    /// Held while a file is written or read, so that nothing is added to one that has been read.
    writing: Mutex<()>,
    files: watch::Sender<Files>,
    damage: DamageCheck,
    faults: FaultReporter,
}

#[derive(Default)]
struct Files {
    /// By group and number.
    list: BTreeMap<(u64, u64), FileState>,
    bytes_by_group: BTreeMap<u64, u64>,
    bytes: u64,
    next_number: u64,
}

struct FileState {
    bytes: u64,
    /// A file from before a restart is never added to, since its end may be torn.
    is_open: bool,
    is_taken: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HeldFile {
    pub group: u64,
    number: u64,
    pub bytes: u64,
}

impl Files {
    fn of(&self, group: u64) -> impl DoubleEndedIterator<Item = (&(u64, u64), &FileState)> {
        self.list.range((group, 0)..=(group, u64::MAX))
    }

    fn grow(&mut self, group: u64, number: u64, bytes: u64, is_open: bool) {
        let state = self.list.entry((group, number)).or_insert(FileState { bytes: 0, is_open, is_taken: false });
        let added =
            (state.bytes + bytes).max(BLOCK_BYTES) - if state.bytes > 0 { state.bytes.max(BLOCK_BYTES) } else { 0 };
        state.bytes += bytes.max(1);
        state.is_open &= state.bytes < FILE_BYTES;
        *self.bytes_by_group.entry(group).or_default() += added;
        self.bytes += added;
        self.next_number = self.next_number.max(number + 1);
    }

    fn forget(&mut self, HeldFile { group, number, .. }: HeldFile) {
        let freed = self.list.remove(&(group, number)).map_or(0, |state| state.bytes.max(BLOCK_BYTES));
        self.bytes -= freed;
        self.bytes_by_group.entry(group).and_modify(|bytes| *bytes -= freed);
        if self.of(group).next().is_none() {
            self.bytes_by_group.remove(&group);
        }
    }
}

impl HeldRows {
    pub(super) fn open(
        folder: PathBuf,
        bytes_max: u64,
        damage: DamageCheck,
        faults: FaultReporter,
    ) -> io::Result<HeldRows> {
        fs::create_dir_all(&folder)?;
        let mut files = Files::default();
        for entry in fs::read_dir(&folder)? {
            let entry = entry?;
            let name = entry.file_name();
            let Some((group, rest)) = name.to_str().and_then(|name| name.split_once('-')) else { continue };
            if let (Ok(group), Some((number, format))) = (u64::from_str_radix(group, 16), file::parse_name(rest)) {
                check_format("a spool file", format)?;
                files.grow(group, number, entry.metadata()?.len(), false);
            }
        }
        Ok(HeldRows { folder, bytes_max, writing: Mutex::default(), files: watch::Sender::new(files), damage, faults })
    }

    pub fn bytes(&self) -> u64 {
        self.files.borrow().bytes
    }

    /// Returns whether the group had room for it.
    pub async fn hold(self: &Arc<Self>, group: u64, row: NewRow) -> Result<bool, StorageError> {
        self.on_disk(move |held| {
            let record = file::encode(&row, held.damage.mark);
            let number = {
                let files = held.files.borrow();
                let own = files.bytes_by_group.get(&group).copied().unwrap_or(0);
                if !is_within_fair_share(own, record.len() as u64, held.bytes_max.saturating_sub(files.bytes)) {
                    return Ok(false);
                }
                let open = files.of(group).next_back().filter(|(_, state)| state.is_open);
                open.map_or(files.next_number, |(&(_, number), _)| number)
            };
            File::options().create(true).append(true).open(held.path(group, number))?.write_all(&record)?;
            held.files.send_modify(|files| files.grow(group, number, record.len() as u64, true));
            Ok(true)
        })
        .await
    }

    /// Waits until there is a file that has not been taken, and returns each group's oldest.
    pub async fn waiting(&self) -> Vec<HeldFile> {
        let oldest = |files: &Files| -> Vec<HeldFile> {
            let firsts = files.bytes_by_group.keys().filter_map(|&group| files.of(group).find(|(_, it)| !it.is_taken));
            firsts.map(|(&(group, number), state)| HeldFile { group, number, bytes: state.bytes }).collect()
        };
        let mut changes = self.files.subscribe();
        // It cannot fail, since `self` holds the sender.
        changes.wait_for(|files| !oldest(files).is_empty()).await.map(|files| oldest(&files)).unwrap_or_default()
    }

    /// The file's rows. It stays on disk until it is released, so that a restart finds it again.
    pub async fn take(self: &Arc<Self>, file: HeldFile) -> Result<Vec<NewRow>, StorageError> {
        self.on_disk(move |held| {
            let rows = held.damage.read_rows(&held.path(file.group, file.number))?;
            held.files.send_modify(|files| {
                if let Some(state) = files.list.get_mut(&(file.group, file.number)) {
                    (state.is_open, state.is_taken) = (false, true);
                }
            });
            Ok(rows)
        })
        .await
    }

    pub async fn release(self: &Arc<Self>, file: HeldFile) -> Result<(), StorageError> {
        self.on_disk(move |held| {
            fs::remove_file(held.path(file.group, file.number))?;
            held.files.send_modify(|files| files.forget(file));
            Ok(())
        })
        .await
    }

    pub async fn sync(self: &Arc<Self>) -> Result<(), StorageError> {
        self.on_disk(|held| {
            let names: Vec<_> = held.files.borrow().list.keys().copied().collect();
            for (group, number) in names {
                File::open(held.path(group, number))?.sync_data()?;
            }
            sync_folder(&held.folder)
        })
        .await
    }

    /// Resolves once every file that is here now has been released.
    pub(super) async fn released(&self) {
        let mut changes = self.files.subscribe();
        let next = changes.borrow().next_number;
        // It cannot fail, since `self` holds the sender.
        let _ = changes.wait_for(|files| files.list.keys().all(|&(_, number)| number >= next)).await;
    }

    fn path(&self, group: u64, number: u64) -> PathBuf {
        self.folder.join(format!("{group:016x}-{}", file::name(number)))
    }

    async fn on_disk<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&HeldRows) -> io::Result<T> + Send + 'static,
    ) -> Result<T, StorageError> {
        let held = self.clone();
        let outcome = blocking(move || {
            let _one_at_a_time = held.writing.lock();
            work(&held)
        });
        Ok(self.faults.check(outcome.await)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn row(timestamp: u64) -> NewRow {
        NewRow { timestamp, message: vec![7; 10_000].into(), ..NewRow::default() }
    }

    #[tokio::test]
    async fn a_flooded_group_leaves_room_for_others_and_a_restart_loses_no_row() {
        let dir = tempfile::tempdir().unwrap();
        let damage = DamageCheck { mark: file::Mark::new(b""), folder: dir.path().join("damaged") };
        let open = || {
            Arc::new(HeldRows::open(dir.path().into(), 1_000_000, damage.clone(), FaultReporter::default()).unwrap())
        };
        let held = open();
        let mut flood = 0;
        while held.hold(1, row(flood)).await.unwrap() {
            flood += 1;
        }
        assert_eq!(flood, 50);
        assert!(held.hold(2, row(1000)).await.unwrap());
        // Taken, but not released before the restart.
        held.take(held.waiting().await[0]).await.unwrap();

        let held = open();
        let mut timestamps = Vec::new();
        while held.bytes() > 0 {
            for file in held.waiting().await {
                timestamps.extend(held.take(file).await.unwrap().iter().map(|row| row.timestamp));
                held.release(file).await.unwrap();
            }
        }
        timestamps.sort_unstable();
        assert_eq!(timestamps, Vec::from_iter((0..flood).chain([1000])));
        assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 0);
    }
}
