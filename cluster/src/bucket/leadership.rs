//! What one leadership knows of the backup that it is writing.

use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use pombal_proto::archive::{BucketCheckpoint, Claim};
use tokio::time::Instant;

use crate::raft::Vote;

pub struct Leadership {
    pub vote: Vote,
    pub claim: Claim,
    pub began_at: SystemTime,
    pub backup: Mutex<BackupProgress>,
    /// Held while a checkpoint is written, since its files would meanwhile look like leftovers.
    pub writing_checkpoint: tokio::sync::Mutex<()>,
    /// When the bucket last showed that the claim still holds.
    pub confirmed_at: Mutex<Option<Instant>>,
    pub next_survey: Mutex<Instant>,
}

impl Leadership {
    pub fn survey_within(&self, time: Duration) {
        let mut next = self.next_survey.lock();
        *next = (Instant::now() + time).min(*next);
    }
}

/// A checkpoint, and the changes that follow it without a gap. The numbers are log indexes.
#[derive(Clone, Default)]
pub struct BackupProgress {
    /// How often this leadership has begun the backup afresh. Work that began earlier does not count.
    pub number: u64,
    /// `None` until one has been written. Until then a restore finds an older backup, or none.
    pub checkpoint: Option<BucketCheckpoint>,
    /// Where the newest object of changes ends.
    pub written: u64,
    /// The entries from there up to here are such as a restore can do without.
    pub read: u64,
    /// A restore would have the rows up to here.
    pub whole: u64,
    /// The objects of changes since the checkpoint, and their size.
    pub count: usize,
    pub bytes: u64,
    /// When the first of them that expired rows was written.
    pub expiry_at: Option<Instant>,
    /// The bucket has parts of older or unfinished backups.
    pub has_leftovers: bool,
    /// No object holds what was erased up to here.
    pub objects_scrubbed: u64,
}

impl BackupProgress {
    pub fn starting_at(index: u64) -> BackupProgress {
        BackupProgress { written: index, read: index, ..BackupProgress::default() }
    }

    pub fn restarted_at(&self, index: u64) -> BackupProgress {
        BackupProgress { number: self.number + 1, ..BackupProgress::starting_at(index) }
    }

    /// A restore would see every change up to here.
    pub fn restorable(&self) -> u64 {
        if self.checkpoint.is_some() { self.whole } else { 0 }
    }

    /// Nothing in the bucket holds what was erased up to here.
    pub fn scrubbed(&self) -> u64 {
        let checkpoint = self.checkpoint.as_ref().filter(|_| !self.has_leftovers);
        checkpoint.map_or(0, |it| it.scrubbed).min(self.objects_scrubbed)
    }
}
