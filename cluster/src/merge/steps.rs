//! A merge, in small steps. One that fails can be tried again.

use std::{collections::VecDeque, io, sync::Arc};

use pombal_proto::archive::{
    self as pb, Append, Audit, AuditRecord, Block, CatalogUpdate, DumpPage, DumpRequest, NewRow, RowOutcome,
    StreamListing, StreamUpdate, command::Kind, dump_request::Rows,
};
use pombal_store::{BucketError, Database, Dump, Store, files::blocking};
use prost::Message;

use crate::{
    limits::PROPOSAL_BYTES,
    log::Log,
    raft,
    tombstones::{self, tombstones_in},
    worker::WorkError,
};

/// The cluster that takes the history.
pub trait Destination: Send {
    /// For each row, which comes without its message, whether importing it might change anything.
    fn wants(&mut self, rows: Vec<NewRow>) -> impl Future<Output = Result<Vec<bool>, WorkError>> + Send;

    fn commit(&mut self, command: Kind) -> impl Future<Output = Result<pb::Outcome, WorkError>> + Send;
}

/// What a merge has changed in the destination.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Merged {
    pub added_rows: usize,
    /// Those of a stream that is blocked in the cluster, or has expired further there.
    pub refused_rows: usize,
    pub erased_rows: u64,
}

/// Each may be taken twice.
#[derive(Clone)]
enum Step {
    /// The entries from this index on, which the store has not applied. Some may have been committed.
    ReadLog(u64),
    BeginDump(DumpRequest),
    ReadDump,
    /// Rows without their messages.
    Compare(Vec<NewRow>),
    Send(Vec<NewRow>),
    Commit(Kind),
}

pub struct Merge {
    store: Arc<Store>,
    log: Option<Log>,
    steps: VecDeque<Step>,
    dump: Option<Dump>,
    /// They go last, since a block would keep the stream's rows out.
    blocks: Vec<String>,
    merged: Merged,
}

impl Merge {
    /// Of the rows in `store`, and of the entries in `log` that follow them. Neither may change meanwhile.
    pub fn new(store: Arc<Store>, log: Option<Log>) -> Merge {
        let mut merge =
            Merge { store, log, steps: VecDeque::new(), dump: None, blocks: Vec::new(), merged: Merged::default() };
        merge.begin();
        merge
    }

    /// Erasures first, since the cluster is serving those rows meanwhile.
    fn begin(&mut self) {
        let tombstones = DumpRequest { tombstones: true, audit: true, ..DumpRequest::default() };
        let rows = DumpRequest { rows: Rows::WithoutMessages.into(), ..DumpRequest::default() };
        let applied = self.store.applied().borrow().index;
        self.steps = [Step::BeginDump(tombstones), Step::ReadLog(applied + 1), Step::BeginDump(rows)].into();
    }

    /// Takes the next step. Returns `Some` once none is left.
    pub async fn step(&mut self, destination: &mut impl Destination) -> Result<Option<Merged>, WorkError> {
        if self.steps.is_empty() {
            self.blocks.sort();
            self.blocks.dedup();
            let block = |subject| Step::Commit(Kind::Block(Block { subject, is_blocked: true }));
            self.steps.extend(self.blocks.drain(..).map(block));
        }
        let Some(step) = self.steps.front().cloned() else { return Ok(Some(self.merged)) };
        let first = self.take(step, destination).await?;
        self.steps.pop_front();
        first.into_iter().rev().for_each(|step| self.steps.push_front(step));
        Ok(None)
    }

    /// Returns the steps that come before the others.
    async fn take(&mut self, step: Step, destination: &mut impl Destination) -> Result<Vec<Step>, WorkError> {
        Ok(match step {
            Step::ReadLog(index) => self.read_log(index).await?,
            Step::BeginDump(request) => {
                let database = self.store.database();
                self.dump = Some(blocking(move || Ok(Dump::new(database, &request))).await?);
                vec![Step::ReadDump]
            }
            Step::ReadDump => {
                let mut dump = self.dump.take().ok_or("the dump was lost")?;
                let (page, dump) = blocking(move || Ok((dump.next_page(), dump))).await?;
                self.dump = Some(dump);
                // A scrub or a sweep may have closed its view. Each step can be taken twice, so all begin again.
                let page = page.inspect_err(|_| self.begin())?;
                self.steps_for(page)
            }
            Step::Compare(rows) => {
                let is_wanted = destination.wants(rows.clone()).await?;
                vec![Step::Send(rows.into_iter().zip(is_wanted).filter(|it| it.1).map(|it| it.0).collect())]
            }
            Step::Send(rows) if rows.is_empty() => Vec::new(),
            Step::Send(rows) => {
                let database = self.store.database();
                let (append, rest) = blocking(move || next_append(&database, rows)).await?;
                vec![Step::Commit(Kind::Append(append)), Step::Send(rest)]
            }
            Step::Commit(command) => self.commit(command, destination).await?,
        })
    }

    async fn read_log(&mut self, index: u64) -> io::Result<Vec<Step>> {
        let Some(log) = &self.log else { return Ok(Vec::new()) };
        let entries = log.batch(index, u64::MAX).await?;
        let mut steps = Vec::new();
        for command in entries.iter().filter_map(raft::command_of) {
            match command {
                Kind::Append(_) | Kind::Audit(_) => steps.push(Step::Commit(command.clone())),
                Kind::Block(Block { subject, is_blocked: true }) => self.blocks.push(subject.clone()),
                _ => steps.extend(erasing(tombstones_in(command))),
            }
        }
        steps.extend(entries.last().map(|entry| Step::ReadLog(entry.log_id.index + 1)));
        Ok(steps)
    }

    fn steps_for(&mut self, page: DumpPage) -> Vec<Step> {
        let DumpPage { streams, blocked, tombstones, rows, audit, is_last, .. } = page;
        self.blocks.extend(blocked);
        let catalog = facts_of(streams);
        let rows = (!rows.is_empty()).then_some(Step::Compare(rows));
        let [catalog, audit] = [catalog, recording(audit)].map(|command| command.map(Step::Commit));
        let steps = [catalog, audit, erasing(tombstones), rows, (!is_last).then_some(Step::ReadDump)];
        steps.into_iter().flatten().collect()
    }

    async fn commit(&mut self, command: Kind, destination: &mut impl Destination) -> Result<Vec<Step>, WorkError> {
        let outcome = destination.commit(command.clone()).await?;
        self.merged.added_rows += outcome.rows().filter(|row| *row == RowOutcome::Stored).count();
        self.merged.refused_rows +=
            outcome.rows().filter(|row| matches!(row, RowOutcome::Blocked | RowOutcome::Expired)).count();
        self.merged.erased_rows += outcome.removed_rows;
        let Kind::Erase(erase) = command else { return Ok(Vec::new()) };
        Ok(Vec::from_iter(tombstones::remainder(erase, outcome).map(|rest| Step::Commit(Kind::Erase(rest)))))
    }
}

fn erasing(tombstones: Vec<pb::TombstoneRecord>) -> Option<Step> {
    (!tombstones.is_empty()).then(|| Step::Commit(Kind::Erase(tombstones::erase(tombstones))))
}

fn recording(records: Vec<AuditRecord>) -> Option<Kind> {
    (!records.is_empty()).then_some(Kind::Audit(Audit { records }))
}

/// The command that passes on what the listings say of the chain, if they say anything.
fn facts_of(listings: Vec<StreamListing>) -> Option<Kind> {
    let facts = |it: StreamListing| Some(StreamUpdate { facts: Some(it.entry?.facts?), stream_id: it.stream_id });
    let streams: Vec<_> = listings.into_iter().filter_map(facts).collect();
    (!streams.is_empty()).then(|| Kind::CatalogUpdate(CatalogUpdate { streams, ..Default::default() }))
}

/// Loads as many of the rows' messages as fit one command, and returns the other rows too. As imports, they keep the
/// earlier of two receipt times. This blocks.
fn next_append(database: &Arc<Database>, rows: Vec<NewRow>) -> io::Result<(Append, Vec<NewRow>)> {
    let mut waiting = rows.into_iter();
    let mut rows = Vec::new();
    let mut bytes = 0;
    while bytes < PROPOSAL_BYTES
        && let Some(row) = waiting.next()
    {
        let row = match database.complete(NewRow { is_imported: true, ..row }) {
            // A row goes cold only once the bucket's backup has it, and that is merged before any object is deleted.
            Err(error) if matches!(BucketError::of(&error), Some(BucketError::Missing { .. })) => None,
            row => row?,
        };
        bytes += row.as_ref().map_or(0, |row| row.encoded_len() + 8);
        rows.extend(row);
    }
    Ok((Append { rows }, waiting.collect()))
}
