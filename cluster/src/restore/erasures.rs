//! Gathers the erasures and blocks that a restore's backup lacks, and applies them. Everything here blocks.

use std::{collections::BTreeSet, io, path::PathBuf};

use pombal_proto::{
    Address,
    archive::{Audit, Block, TombstoneRecord, command::Kind},
};
use pombal_store::{Store, limits::PAGE_ROWS_MAX};

use super::erasure_sources::{ErasureSource, Known};
use crate::{error::OperatorError, folder::read_identity, tombstones};

pub struct Erasures {
    /// It can know of no erasure or block after this time, in milliseconds since the epoch.
    pub known_until: u64,
    /// Each source that could not be read to its end, and why. What could be read of it is applied.
    pub damaged: Vec<String>,
    /// The clusters that the sources come from. Their members are to merge into the new one.
    pub(super) predecessors: Vec<u64>,
    /// With whether each could be read to its end.
    sources: Vec<(ErasureSource, bool)>,
    provider: Address,
}

impl Erasures {
    pub(super) fn new(provider: Address, known_until: u64) -> Erasures {
        Erasures { known_until, damaged: Vec::new(), predecessors: Vec::new(), sources: Vec::new(), provider }
    }

    pub(super) fn add_paths(&mut self, paths: &[PathBuf]) -> Result<(), OperatorError> {
        for path in paths {
            self.add(ErasureSource::Path(path.clone()), true)?;
            let identity = read_identity(path, self.provider).ok().flatten();
            self.predecessors.extend(identity.map(|it| it.cluster_id).filter(|&id| id != 0));
        }
        Ok(())
    }

    /// Damage is often the very reason for a restore. But a path that gives nothing at all is more likely a mistake.
    ///
    /// A source that is not `is_related`, such as a cluster that was founded empty, knows nothing of earlier erasures.
    pub(super) fn add(&mut self, source: ErasureSource, is_related: bool) -> Result<(), OperatorError> {
        let mut is_telling = matches!(source, ErasureSource::Backup(..));
        let outcome = source.read(self.provider, &mut |known| {
            is_telling = true;
            if let (Known::Until(time), true) = (known, is_related) {
                self.known_until = self.known_until.max(time);
            }
            Ok(())
        });
        if let Err(cause) = &outcome {
            let problem = format!("cannot read the erasures in {}: {cause}", source.describe());
            if !is_telling {
                return Err(OperatorError::Refused(format!(
                    "{problem}; name an export or a data folder, or leave it out"
                )));
            }
            self.damaged.push(problem);
        }
        self.sources.push((source, outcome.is_ok()));
        Ok(())
    }

    /// To rows that are in no cluster yet. Returns how many were erased, and what has been blocked.
    pub(super) fn apply(&self, store: &Store) -> io::Result<(u64, BTreeSet<String>)> {
        let mut eraser = Eraser { store, waiting: Vec::new(), erased_rows: 0, blocked: BTreeSet::new() };
        for (source, was_whole) in &self.sources {
            let mut written = Ok(());
            let read = source.read(self.provider, &mut |known| {
                written = std::mem::replace(&mut written, Ok(())).and_then(|()| eraser.take(known));
                Ok(())
            });
            written?;
            if *was_whole {
                read?;
            }
        }
        eraser.erase_waiting()?;
        Ok((eraser.erased_rows, eraser.blocked))
    }
}

struct Eraser<'a> {
    store: &'a Store,
    waiting: Vec<TombstoneRecord>,
    erased_rows: u64,
    blocked: BTreeSet<String>,
}

impl Eraser<'_> {
    fn take(&mut self, known: Known) -> io::Result<()> {
        match known {
            Known::Tombstone(tombstone) => self.waiting.push(tombstone),
            Known::Blocked(subject) if !self.store.with_catalog(|catalog| catalog.blocked().contains(&subject)) => {
                self.blocked.insert(subject.clone());
                self.store.apply_outside_log(Kind::Block(Block { subject, is_blocked: true }))?;
            }
            Known::Audit(records) => _ = self.store.apply_outside_log(Kind::Audit(Audit { records }))?,
            Known::Blocked(_) | Known::Until(_) => {}
        }
        if self.waiting.len() < PAGE_ROWS_MAX { Ok(()) } else { self.erase_waiting() }
    }

    fn erase_waiting(&mut self) -> io::Result<()> {
        let mut next = Some(tombstones::erase(std::mem::take(&mut self.waiting)));
        while let Some(erase) = next {
            let outcome = self.store.apply_outside_log(Kind::Erase(erase.clone()))?;
            self.erased_rows += outcome.removed_rows;
            next = tombstones::remainder(erase, outcome);
        }
        Ok(())
    }
}
