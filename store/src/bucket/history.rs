//! The continuous backup: a checkpoint of the rows without their large payloads, and the log's entries from there on.

use std::{collections::BTreeSet, io, path::Path, time::UNIX_EPOCH};

use futures::TryStreamExt;
use pombal_proto::archive::{BucketChanges, BucketCheckpoint, FORMAT, Lineage, LogEntry, bucket_checkpoint::File};
use prost::Message;

use super::{
    client::Bucket,
    error::BucketError,
    parts::{file_of_part, parts_of},
};

const FOLDER: &str = "history";

/// An object of changes. Entries that a restore can do without may be left out of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ChangesName {
    /// It has the entries after this index, up to and including `last`.
    pub after: u64,
    pub last: u64,
    /// By `last`, the payloads of all rows that were appended up to this index are in objects. A restore shows that moment.
    pub whole: u64,
}

/// What a listing shows, by generation.
#[derive(Default)]
pub struct History {
    checkpoints: BTreeSet<(u64, u64)>,
    changes: BTreeSet<(u64, ChangesName)>,
    parts: BTreeSet<String>,
}

/// The newest state that can be restored.
#[derive(Clone)]
pub struct Backup {
    pub generation: u64,
    pub checkpoint: BucketCheckpoint,
    /// Each goes on where the one before ends.
    pub changes: Vec<ChangesName>,
    /// Later ones, before which some are missing.
    pub stranded: Vec<ChangesName>,
    /// As of its last entry.
    pub lineage: Lineage,
    /// Milliseconds since the epoch.
    pub written_at: u64,
}

fn checkpoint_name(generation: u64, index: u64) -> String {
    format!("{FOLDER}/{generation:x}/checkpoints/{index:x}")
}

fn changes_name(generation: u64, ChangesName { after, last, whole }: ChangesName) -> String {
    format!("{FOLDER}/{generation:x}/changes/{after:x}-{last:x}-{whole:x}")
}

pub(super) fn file_name(generation: u64, id: u64) -> String {
    format!("{FOLDER}/{generation:x}/files/{id:016x}")
}

fn now_millis() -> u64 {
    UNIX_EPOCH.elapsed().map_or(0, |time| time.as_millis() as u64)
}

impl Backup {
    pub fn last(&self) -> u64 {
        self.changes.last().map_or(self.checkpoint.log_index, |changes| changes.last)
    }

    pub fn whole(&self) -> u64 {
        self.changes.iter().map(|changes| changes.whole).fold(self.checkpoint.log_index, u64::max)
    }
}

impl History {
    fn add(&mut self, name: &str) -> Option<()> {
        let number = |text| u64::from_str_radix(text, 16).ok();
        let [_, generation, kind, rest] = name.split('/').collect::<Vec<_>>()[..] else { return None };
        let generation = number(generation)?;
        match (kind, &rest.split('-').map(number).collect::<Vec<_>>()[..]) {
            ("checkpoints", &[index]) => _ = self.checkpoints.insert((generation, index?)),
            ("changes", &[after, last, whole]) => {
                self.changes.insert((generation, ChangesName { after: after?, last: last?, whole: whole? }));
            }
            ("files", _) => _ = self.parts.insert(name.to_owned()),
            _ => {}
        }
        Some(())
    }

    /// Two leaders may have written overlapping changes. They are of one log, so any that covers the next entry will do.
    fn changes_after(&self, generation: u64, mut index: u64) -> Vec<ChangesName> {
        let mut chain = Vec::new();
        for &(_, changes) in self.changes.iter().filter(|(theirs, _)| *theirs == generation) {
            if changes.after <= index && index < changes.last {
                index = changes.last;
                chain.push(changes);
            }
        }
        chain
    }

    /// Whether it has the whole checkpoint, and the changes from there up to `last`.
    pub fn holds(&self, generation: u64, checkpoint: &BucketCheckpoint, last: u64) -> bool {
        let index = checkpoint.log_index;
        let has_file =
            |file: &File| parts_of(&file_name(generation, file.id), file.bytes).all(|it| self.parts.contains(&it));
        self.checkpoints.contains(&(generation, index))
            && checkpoint.files.iter().all(has_file)
            && self.changes_after(generation, index).last().map_or(index, |changes| changes.last) >= last
    }

    pub fn has_generation(&self, generation: u64) -> bool {
        self.checkpoints.iter().map(|it| it.0).chain(self.changes.iter().map(|it| it.0)).any(|it| it == generation)
    }

    /// The names of all that this checkpoint has made needless, older checkpoints first.
    pub fn superseded_by(&self, generation: u64, checkpoint: &BucketCheckpoint) -> [Vec<String>; 2] {
        let moment = (generation, checkpoint.log_index);
        let files: BTreeSet<_> = checkpoint.files.iter().map(|file| file_name(generation, file.id)).collect();
        let is_earlier =
            |part: &str| part.split('/').nth(1).and_then(|it| u64::from_str_radix(it, 16).ok()) <= Some(generation);
        let parts = self.parts.iter().filter(|part| is_earlier(part) && !files.contains(file_of_part(part))).cloned();
        let changes = self.changes.iter().filter(|(theirs, changes)| (*theirs, changes.last) <= moment);
        [
            self.checkpoints.range(..moment).map(|&(generation, index)| checkpoint_name(generation, index)).collect(),
            changes.map(|&(generation, changes)| changes_name(generation, changes)).chain(parts).collect(),
        ]
    }
}

impl Bucket {
    pub async fn history(&self) -> Result<History, BucketError> {
        let mut history = History::default();
        let mut names = self.list(FOLDER);
        while let Some(name) = names.try_next().await? {
            history.add(&name);
        }
        Ok(history)
    }

    pub async fn newest_backup(&self, history: &History) -> Result<Option<Backup>, BucketError> {
        let Some(&(generation, index)) = history.checkpoints.last() else { return Ok(None) };
        let checkpoint: BucketCheckpoint = self.get_message(&checkpoint_name(generation, index)).await?;
        self.check_format(checkpoint.format)?;
        let changes = history.changes_after(generation, index);
        let last = changes.last().map_or(index, |changes| changes.last);
        let later = history.changes.iter().filter(|(theirs, changes)| *theirs == generation && changes.last > last);
        let stranded = later.map(|&(_, changes)| changes).collect();
        let (lineage, written_at) = match changes.last() {
            Some(&last) => self.get_changes(generation, last).await.map(|it| (it.lineage, it.written_at))?,
            None => (checkpoint.lineage.clone(), checkpoint.written_at),
        };
        Ok(Some(Backup { generation, checkpoint, changes, stranded, lineage: lineage.unwrap_or_default(), written_at }))
    }

    pub(super) async fn get_changes(&self, generation: u64, name: ChangesName) -> Result<BucketChanges, BucketError> {
        let changes: BucketChanges = self.get_message(&changes_name(generation, name)).await?;
        self.check_format(changes.format).map(|()| changes)
    }

    /// Returns their size.
    pub async fn put_changes(
        &self,
        generation: u64,
        name: ChangesName,
        entries: Vec<LogEntry>,
        lineage: Lineage,
    ) -> Result<u64, BucketError> {
        let changes = BucketChanges { format: FORMAT, entries, lineage: Some(lineage), written_at: now_millis() };
        let plain = changes.encode_to_vec();
        drop(changes);
        self.put(&changes_name(generation, name), &plain).await.map(|()| plain.len() as u64)
    }

    pub async fn put_checkpoint_file(&self, generation: u64, path: &Path) -> io::Result<File> {
        let id = rand::random();
        let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        Ok(File { name, bytes: self.put_file(&file_name(generation, id), path).await?, id })
    }

    pub async fn put_checkpoint(&self, generation: u64, checkpoint: &BucketCheckpoint) -> Result<(), BucketError> {
        let checkpoint = BucketCheckpoint { format: FORMAT, written_at: now_millis(), ..checkpoint.clone() };
        self.put(&checkpoint_name(generation, checkpoint.log_index), &checkpoint.encode_to_vec()).await
    }
}

#[test]
fn changes_are_followed_through_overlaps_and_up_to_a_gap() {
    let mut history = History::default();
    for (generation, after, last) in
        [(1, 0, 99), (2, 0, 4), (2, 4, 12), (2, 4, 15), (2, 12, 14), (2, 14, 20), (2, 21, 30)]
    {
        history.add(&changes_name(generation, ChangesName { after, last, whole: last }));
    }
    assert!(history.changes_after(2, 10).iter().map(|it| it.last).eq([12, 15, 20]));
    let checkpoint =
        BucketCheckpoint { log_index: 12, files: vec![File { id: 7, ..File::default() }], ..Default::default() };
    let kept = [checkpoint_name(2, 12), format!("{}.0", file_name(2, 7)), format!("{}.0", file_name(3, 8))];
    let needless = [checkpoint_name(1, 50), format!("{}.0", file_name(2, 8))];
    kept.iter().chain(&needless).for_each(|name| history.add(name).unwrap());
    let [checkpoints, rest] = history.superseded_by(2, &checkpoint);
    assert_eq!((&checkpoints[..], rest.len(), &rest[3]), (&needless[..1], 4, &needless[1]));
}
