//! Reads a spool file back, and accounts for what is wrong with it. Everything here blocks.
//!
//! A file that has lost its end looks like one whose last write never finished. So after each sync, the number of its rows
//! is noted in a `.count` file beside it. That is never synced itself: it can be behind or missing, but not ahead.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    time::UNIX_EPOCH,
};

use pombal_proto::archive::NewRow;

use super::file::{self, Contents, Mark};

const COUNT: &str = "count";
/// Damaged files that are kept aside.
const FILES_KEPT_MAX: usize = 16;

#[derive(Clone)]
pub struct DamageCheck {
    pub mark: Mark,
    /// Where damaged files are kept aside.
    pub folder: PathBuf,
}

pub fn count_drained(outcome: &'static str, rows: usize) {
    metrics::counter!("pombal_spool_drained_total", "outcome" => outcome).increment(rows as u64);
}

pub struct RowCount {
    note: File,
    rows: u32,
}

impl RowCount {
    pub fn create(spool_file: &Path) -> io::Result<RowCount> {
        Ok(RowCount { note: File::create(spool_file.with_extension(COUNT))?, rows: 0 })
    }

    /// The number is followed by its complement, which no tear or flipped bit leaves matching.
    pub fn add(&mut self, rows: usize) -> io::Result<()> {
        self.rows += rows as u32;
        self.note.write_all_at(&[self.rows.to_be_bytes(), (!self.rows).to_be_bytes()].concat(), 0)
    }

    fn read(spool_file: &Path) -> Option<usize> {
        let note = u64::from_be_bytes(fs::read(spool_file.with_extension(COUNT)).ok()?.try_into().ok()?);
        let rows = (note >> 32) as u32;
        (!rows == note as u32).then_some(rows as usize)
    }

    pub fn remove(spool_file: &Path) {
        // One that is left is written over, before a file of that name has any row.
        let _ = fs::remove_file(spool_file.with_extension(COUNT));
    }
}

impl DamageCheck {
    pub fn read_rows(&self, path: &Path) -> io::Result<Vec<NewRow>> {
        let Contents { rows, lost, repaired } = file::decode(&fs::read(path)?.into(), self.mark);
        let lost = RowCount::read(path).unwrap_or(0).saturating_sub(rows.len()).max(lost);
        if lost + repaired > 0 {
            let kept = self.keep_aside(path)?;
            tracing::error!(lost, read = rows.len(), "{path:?} is damaged, and is kept as {kept:?}; check its disk");
            count_drained("damaged", lost);
        }
        Ok(rows)
    }

    fn keep_aside(&self, path: &Path) -> io::Result<PathBuf> {
        fs::create_dir_all(&self.folder)?;
        let mut older: Vec<_> = fs::read_dir(&self.folder)?.flatten().map(|entry| entry.path()).collect();
        older.sort();
        older.iter().rev().skip(FILES_KEPT_MAX - 1).try_for_each(fs::remove_file)?;
        let time = UNIX_EPOCH.elapsed().unwrap_or_default().as_millis();
        let kept = self.folder.join(format!("{time}-{}", path.file_name().unwrap_or_default().display()));
        fs::copy(path, &kept)?;
        Ok(kept)
    }

    /// They may hold messages that have been erased since.
    pub fn remove_kept_files(&self) -> io::Result<()> {
        if self.folder.exists() { fs::remove_dir_all(&self.folder) } else { Ok(()) }
    }
}
