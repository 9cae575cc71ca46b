//! Gives the cluster what a member that has left it knows.
//!
//! A member leaves when its history is no longer the cluster's. It may be the only holder of rows that were served, or of
//! erasures that were promised. Rows, tombstones and blocks only ever add up, so it sends them to the leader as an import
//! would. Only when all of that is committed does it give up its own copy, and stop so as to join afresh.
//!
//! Nothing here changes the data folder before the end. After a restart the member finds again that it has to leave.

use std::{collections::VecDeque, io, sync::Arc, time::Duration};

use futures::future::join_all;
use pombal_proto::archive::{
    self as pb, Append, Audit, AuditRecord, Block, CatalogUpdate, DumpPage, DumpRequest, NewRow, RowOutcome,
    StreamListing, StreamUpdate, command::Kind, dump_request::Rows,
};
use pombal_store::{BucketError, Database, Dump, Store, files::blocking};
use prost::Message;
use tokio::time::sleep;

use crate::{
    error::{Fault, FaultLatch},
    folder::Folder,
    id::Id,
    limits::{BULK_CALL_TIMEOUT, PROPOSAL_BYTES},
    log::Log,
    peer::{
        call::{cause, within},
        dialler::Dialler,
    },
    raft,
    raft_node::RaftNode,
    tombstones::{self, tombstones_in},
    worker::{WorkError, Worked, Worker},
};

const RETRY_PAUSE: Duration = Duration::from_millis(500);

/// The parts of a member that [`MergeHistory`] uses.
pub struct Merging {
    /// `cluster.peers`.
    pub listed_peers: Vec<String>,
    pub node: RaftNode,
    pub dialler: Arc<Dialler>,
    pub folder: Arc<Folder>,
    pub store: Arc<Store>,
    pub log: Log,
    pub latch: FaultLatch,
}

/// Each may be taken twice.
#[derive(Clone)]
enum Step {
    /// The entries from this index on, which this member has not applied. Some may have been committed.
    ReadLog(u64),
    BeginDump(DumpRequest),
    ReadDump,
    /// Rows without their messages.
    Compare(Vec<NewRow>),
    Send(Vec<NewRow>),
    Commit(Kind),
}

pub struct MergeHistory {
    parts: Merging,
    /// `None` until the member has left.
    steps: Option<VecDeque<Step>>,
    dump: Option<Dump>,
    /// They go last, since a block would keep the stream's rows out.
    blocks: Vec<String>,
    leader: Option<(String, pb::Route)>,
    added_rows: usize,
    /// Those of a stream that is blocked in the cluster, or has expired further there.
    refused_rows: usize,
    erased_rows: u64,
}

impl MergeHistory {
    pub fn new(parts: Merging) -> MergeHistory {
        MergeHistory {
            parts,
            steps: None,
            dump: None,
            blocks: Vec::new(),
            leader: None,
            added_rows: 0,
            refused_rows: 0,
            erased_rows: 0,
        }
    }

    /// Erasures first, since the cluster is serving those rows meanwhile.
    fn first_steps(&self) -> VecDeque<Step> {
        let tombstones = DumpRequest { tombstones: true, audit: true, ..DumpRequest::default() };
        let rows = DumpRequest { rows: Rows::WithoutMessages.into(), ..DumpRequest::default() };
        let applied = self.parts.store.applied().borrow().index;
        [Step::BeginDump(tombstones), Step::ReadLog(applied + 1), Step::BeginDump(rows)].into()
    }

    /// The destination's leader. The route has no lineage, as the operator's has none.
    async fn find_leader(&mut self) -> Result<(String, pb::Route), WorkError> {
        if let Some(leader) = self.leader.take() {
            return Ok(leader);
        }
        let Merging { listed_peers, node, dialler, .. } = &self.parts;
        let Id(destination) = node.standing.left().await;
        let ask = async |address: String| {
            let hello = dialler.hello(&address).await.ok()?;
            // The destination may itself have been recovered since.
            let cluster_id = hello.identity?.cluster_id;
            if cluster_id != destination && !hello.predecessors.contains(&destination) {
                return None;
            }
            let leader = hello.membership?.members.into_iter().find(|member| member.id == hello.leader)?;
            let route = pb::Route { format: hello.active_format, cluster_id, member_id: leader.id, lineage: None };
            Some((leader.address, route)).filter(|_| leader.id != node.id)
        };
        let addresses = node.others().into_iter().map(|(_, address)| address).chain(listed_peers.iter().cloned());
        let leaders: Vec<_> = join_all(addresses.map(ask).collect::<Vec<_>>()).await.into_iter().flatten().collect();
        // Members can disagree for a while, so each try may follow another.
        let chosen = leaders.get(rand::random_range(0..leaders.len().max(1))).cloned();
        Ok(chosen
            .ok_or_else(|| format!("cluster {} has no leader; start a majority of its voters", Id(destination)))?)
    }

    /// Returns the steps that come before the others.
    async fn take(&mut self, step: Step) -> Result<Vec<Step>, WorkError> {
        Ok(match step {
            Step::ReadLog(index) => self.read_log(index).await?,
            Step::BeginDump(request) => {
                let database = self.parts.store.database();
                self.dump = Some(blocking(move || Ok(Dump::new(database, &request))).await?);
                vec![Step::ReadDump]
            }
            Step::ReadDump => {
                let mut dump = self.dump.take().ok_or("the dump was lost")?;
                let (page, dump) = blocking(move || Ok((dump.next_page(), dump))).await?;
                self.dump = Some(dump);
                // A scrub or a sweep may have closed its view. Each step can be taken twice, so all begin again.
                let page = page.inspect_err(|_| self.steps = Some(self.first_steps()))?;
                self.steps_for(page)
            }
            Step::Compare(rows) => self.compare(rows).await?,
            Step::Send(rows) if rows.is_empty() => Vec::new(),
            Step::Send(rows) => {
                let database = self.parts.store.database();
                let (append, rest) = blocking(move || next_append(&database, rows)).await?;
                vec![Step::Commit(Kind::Append(append)), Step::Send(rest)]
            }
            Step::Commit(command) => self.commit(command).await?,
        })
    }

    async fn read_log(&mut self, index: u64) -> io::Result<Vec<Step>> {
        let entries = self.parts.log.batch(index, u64::MAX).await?;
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

    async fn compare(&mut self, rows: Vec<NewRow>) -> Result<Vec<Step>, WorkError> {
        let (address, route) = self.find_leader().await?;
        let request = pb::CompareRequest { route: Some(route.clone()), rows: rows.clone() };
        let mut client = self.parts.dialler.operator(&address)?;
        let answer = within(BULK_CALL_TIMEOUT, client.compare(request)).await.map_err(|status| cause(&status))?;
        self.leader = Some((address, route));
        Ok(vec![Step::Send(rows.into_iter().zip(answer.is_wanted).filter(|it| it.1).map(|it| it.0).collect())])
    }

    async fn commit(&mut self, kind: Kind) -> Result<Vec<Step>, WorkError> {
        let (address, route) = self.find_leader().await?;
        let proposal = self.parts.dialler.propose(&address, Some(route.clone()), kind.clone());
        let outcome = proposal.await.map_err(|status| cause(&status))?;
        self.leader = Some((address, route));
        self.added_rows += outcome.rows().filter(|row| *row == RowOutcome::Stored).count();
        self.refused_rows +=
            outcome.rows().filter(|row| matches!(row, RowOutcome::Blocked | RowOutcome::Expired)).count();
        self.erased_rows += outcome.removed_rows;
        let Kind::Erase(erase) = kind else { return Ok(Vec::new()) };
        Ok(Vec::from_iter(tombstones::remainder(erase, outcome).map(|rest| Step::Commit(Kind::Erase(rest)))))
    }

    async fn finish(&mut self) -> Result<Worked, WorkError> {
        // Even with nothing left to send, the cluster must be there before this copy goes.
        self.commit(Kind::Append(Append::default())).await?;
        let Merging { folder, latch, .. } = &self.parts;
        let marked = folder.clone();
        blocking(move || marked.mark_merged()).await.inspect_err(|error| latch.fail(error))?;
        let MergeHistory { added_rows, refused_rows, erased_rows, .. } = *self;
        tracing::info!(added_rows, refused_rows, erased_rows, "merged what this member knew into the cluster");
        latch.raise(Fault::Merged(folder.path.clone()));
        Ok(Worked::Done)
    }
}

fn erasing(tombstones: Vec<pb::TombstoneRecord>) -> Option<Step> {
    (!tombstones.is_empty()).then(|| Step::Commit(Kind::Erase(tombstones::erase(tombstones))))
}

pub fn recording(records: Vec<AuditRecord>) -> Option<Kind> {
    (!records.is_empty()).then_some(Kind::Audit(Audit { records }))
}

/// The command that passes on what the listings say of the chain, if they say anything.
pub fn facts_of(listings: Vec<StreamListing>) -> Option<Kind> {
    let facts = |it: StreamListing| Some(StreamUpdate { facts: Some(it.entry?.facts?), stream_id: it.stream_id });
    let streams: Vec<_> = listings.into_iter().filter_map(facts).collect();
    (!streams.is_empty()).then(|| Kind::CatalogUpdate(CatalogUpdate { streams, ..Default::default() }))
}

/// Loads as many of the rows' messages as fit one command, and returns the other rows too. As imports, they keep the
/// earlier of two receipt times. This blocks.
pub fn next_append(database: &Arc<Database>, rows: Vec<NewRow>) -> io::Result<(Append, Vec<NewRow>)> {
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

impl Worker for MergeHistory {
    const NAME: &'static str = "merge history";

    async fn wait(&mut self) {
        self.parts.node.standing.left().await;
        if self.parts.latch.is_raised() {
            return std::future::pending().await;
        }
        if self.steps.is_some() {
            sleep(RETRY_PAUSE).await;
        }
    }

    async fn work(&mut self) -> Result<Worked, WorkError> {
        if self.steps.is_none() {
            let _ = self.parts.node.raft.shutdown().await;
            self.steps = Some(self.first_steps());
        }
        let steps = self.steps.get_or_insert_default();
        if steps.is_empty() {
            self.blocks.sort();
            self.blocks.dedup();
            steps.extend(
                self.blocks.drain(..).map(|subject| Step::Commit(Kind::Block(Block { subject, is_blocked: true }))),
            );
        }
        let Some(step) = steps.front().cloned() else { return self.finish().await };
        let first = self.take(step).await?;
        let steps = self.steps.get_or_insert_default();
        steps.pop_front();
        first.into_iter().rev().for_each(|step| steps.push_front(step));
        Ok(Worked::More)
    }
}
