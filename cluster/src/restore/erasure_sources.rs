//! Where a restore learns of erasures and blocks that its backup lacks. Everything here blocks.

use std::{
    fs::File,
    io::{self, BufReader},
    path::{Path, PathBuf},
    sync::Arc,
};

use pombal_proto::{
    Address,
    archive::{AuditRecord, BackupManifest, DumpRequest, TombstoneRecord, command::Kind},
    export::{Reader, Record},
};
use pombal_store::{BackupDir, Database, Dump, Store};

use crate::{
    folder::{self, LOG},
    log, raft,
    tombstones::tombstones_in,
};

pub enum ErasureSource {
    /// Another backup in the same folder, with its name.
    Backup(Arc<BackupDir>, String, BackupManifest),
    /// An export, or the data folder of a member that is not running.
    Path(PathBuf),
}

/// One thing that a source knows.
pub enum Known {
    Tombstone(TombstoneRecord),
    Blocked(String),
    Audit(Vec<AuditRecord>),
    /// It knows of everything from before this time, in milliseconds since the epoch.
    Until(u64),
}

type Visit<'a> = &'a mut dyn FnMut(Known) -> io::Result<()>;

impl ErasureSource {
    pub fn describe(&self) -> String {
        match self {
            ErasureSource::Backup(_, name, _) => format!("backup {name}"),
            ErasureSource::Path(path) => format!("{path:?}"),
        }
    }

    /// What it has shown before an error is true all the same.
    pub fn read(&self, provider: Address, visit: Visit<'_>) -> io::Result<()> {
        match self {
            ErasureSource::Backup(backups, _, manifest) => {
                let links = tempfile::tempdir()?;
                read_rows(backups.open_to_read(manifest, links.path())?, visit)?;
                visit(Known::Until(manifest.taken_at))
            }
            ErasureSource::Path(path) if path.is_dir() => read_data_folder(path, provider, visit),
            ErasureSource::Path(path) => read_export(path, visit),
        }
    }
}

fn read_rows(database: Database, visit: Visit<'_>) -> io::Result<()> {
    let request = DumpRequest { tombstones: true, audit: true, ..DumpRequest::default() };
    let mut dump = Dump::new(Arc::new(database), &request);
    loop {
        let page = dump.next_page()?;
        if !page.audit.is_empty() {
            visit(Known::Audit(page.audit))?;
        }
        let blocks = page.blocked.into_iter().map(Known::Blocked);
        blocks.chain(page.tombstones.into_iter().map(Known::Tombstone)).try_for_each(&mut *visit)?;
        if page.is_last {
            return Ok(());
        }
    }
}

fn read_export(path: &Path, visit: Visit<'_>) -> io::Result<()> {
    let mut reader = Reader::new(BufReader::new(File::open(path)?)).map_err(io::Error::other)?;
    let mut complete_at = 0;
    while let Some(record) = reader.read().map_err(io::Error::other)? {
        match record {
            Record::Tombstone(tombstone) => visit(Known::Tombstone(tombstone))?,
            Record::Blocked(subject) => visit(Known::Blocked(subject))?,
            Record::CompleteAt(time) => complete_at = time,
            Record::Row(_) => {}
        }
    }
    visit(Known::Until(complete_at))
}

/// The newest erasures are only in its log. Copying changes the files' times, so its last entries tell how recent it is.
fn read_data_folder(path: &Path, provider: Address, visit: Visit<'_>) -> io::Result<()> {
    if folder::read_identity(path, provider).map_err(io::Error::other)?.is_none() {
        return Err(io::Error::other("it is not a member's data folder"));
    }
    let database = Store::open_to_read(path);
    let applied = database.as_ref().map_or(0, Database::log_index);
    let rows = database.and_then(|database| read_rows(database, visit));
    let mut newest = 0;
    // The log is worth reading even if the rows are damaged.
    log::read_stopped(&path.join(LOG), applied, |entry| {
        let Some(command) = raft::command_of(&entry) else { return Ok(()) };
        match command {
            Kind::Block(block) if block.is_blocked => visit(Known::Blocked(block.subject.clone()))?,
            Kind::Audit(audit) => visit(Known::Audit(audit.records.clone()))?,
            Kind::Append(append) => {
                let times = append.rows.iter().filter_map(|row| row.index.as_ref()?.stored_at?.try_into().ok());
                newest = times.fold(newest, u64::max);
            }
            _ => {}
        }
        tombstones_in(command).into_iter().map(Known::Tombstone).try_for_each(&mut *visit)
    })?;
    rows.and_then(|()| visit(Known::Until(newest)))
}
