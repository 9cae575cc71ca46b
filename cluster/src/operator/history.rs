//! The operator's ways of moving history in and out, and of taking it down.

use std::io::Write;

use pombal_proto::{
    Address,
    archive::{
        self as pb, Append, Audit, AuditRecord, BackupManifest, Block, CatalogUpdate, DumpPage, DumpRequest, Expire,
        Judge, NewRow, RowOutcome, RowVerdict, Ruling, StreamListing, StreamUpdate, TenantChange, Tenants,
        TombstoneRecord, backup_part::Part, command::Kind,
    },
};
use pombal_store::{BackupDir, Catalog, Position, key, limits::PAGE_ROWS_MAX};
use prost::Message;
use tokio::task::block_in_place;
use tonic::Streaming;

use super::connection::{Operator, route};
use crate::{
    error::OperatorError,
    limits::{PROPOSAL_BYTES, ROW_BYTES_MAX},
    tombstones,
};

/// The catalog, as a dump begins with it.
#[derive(Default)]
pub struct Inventory {
    /// Sorted by id.
    pub streams: Vec<StreamListing>,
    pub blocked: Vec<String>,
    pub tenants: Tenants,
}

/// The rest of a dump.
pub struct Pages {
    first: Option<DumpPage>,
    rest: Option<Streaming<DumpPage>>,
}

/// A backup that has been made.
pub struct BackupReport {
    pub manifest: BackupManifest,
    pub bytes_copied: u64,
}

fn broken() -> OperatorError {
    OperatorError::Unreachable("the member broke off its answer; see its log, and run this again".into())
}

impl Pages {
    /// `None` only once everything has come.
    pub async fn next(&mut self) -> Result<Option<DumpPage>, OperatorError> {
        let page = match (self.first.take(), &mut self.rest) {
            (Some(page), _) => page,
            (None, Some(rest)) => rest.message().await?.ok_or_else(broken)?,
            (None, None) => return Ok(None),
        };
        self.rest.take_if(|_| page.is_last);
        Ok(Some(page))
    }
}

async fn next_part(parts: &mut Streaming<pb::BackupPart>) -> Result<Part, OperatorError> {
    parts.message().await?.and_then(|part| part.part).ok_or_else(broken)
}

/// Without a description, an empty block ends it.
async fn receive_file(
    parts: &mut Streaming<pb::BackupPart>,
    backups: &BackupDir,
    name: &str,
    description: Option<&pb::BackupFile>,
) -> Result<pb::BackupFile, OperatorError> {
    let mut draft = backups.new_draft()?;
    for _ in 0..description.map_or(usize::MAX, |file| file.blocks.len()) {
        match next_part(parts).await? {
            Part::Block(block) if block.is_empty() => break,
            Part::Block(block) => block_in_place(|| draft.write_all(&block)).map_err(|cause| backups.failed(cause))?,
            _ => return Err(broken()),
        }
    }
    Ok(pb::BackupFile { name: name.to_owned(), ..block_in_place(|| backups.keep_draft(draft, description))? })
}

/// Cuts `items` into runs that each fit a command.
fn batches<T: Message>(items: Vec<T>) -> impl Iterator<Item = Vec<T>> {
    let mut items = items.into_iter().peekable();
    std::iter::from_fn(move || {
        let mut batch = Vec::new();
        let mut bytes = 0;
        while let Some(item) = items.next_if(|_| bytes < PROPOSAL_BYTES && batch.len() < PAGE_ROWS_MAX) {
            bytes += item.encoded_len() + 8;
            batch.push(item);
        }
        Some(batch).filter(|batch| !batch.is_empty())
    })
}

impl Operator {
    async fn commit(&self, kind: Kind) -> Result<pb::Outcome, OperatorError> {
        let propose = async |address: &str, route: pb::Route| {
            let outcome = self.dialler.propose(address, Some(route.clone()), kind.clone()).await?;
            *self.leader.lock() = Some((address.to_owned(), route));
            Ok(outcome)
        };
        let known = self.leader.lock().clone();
        if let Some((address, route)) = known
            && let Ok(outcome) = propose(&address, route).await
        {
            return Ok(outcome);
        }
        Ok(self.ask_leader(propose).await?.1)
    }

    /// The outcome of each row, in order.
    pub async fn import(&self, mut rows: Vec<NewRow>) -> Result<Vec<RowOutcome>, OperatorError> {
        for row in &mut rows {
            // An empty row is refused as invalid, and keeps its place in the order.
            *row = NewRow {
                is_imported: true,
                ..if row.encoded_len() < ROW_BYTES_MAX { row.clone() } else { NewRow::default() }
            };
        }
        let mut outcomes = Vec::new();
        for rows in batches(rows) {
            outcomes.extend(self.commit(Kind::Append(Append { rows })).await?.rows());
        }
        Ok(outcomes)
    }

    /// Stores the tombstones, and removes the rows that they cover.
    pub async fn erase(&self, tombstones: Vec<TombstoneRecord>) -> Result<(), OperatorError> {
        for batch in batches(tombstones) {
            let mut next = Some(tombstones::erase(batch));
            while let Some(erase) = next {
                let outcome = self.commit(Kind::Erase(erase.clone())).await?;
                next = tombstones::remainder(erase, outcome);
            }
        }
        Ok(())
    }

    /// Removes all rows and tombstones of a stream that has been deleted, and returns how many rows there were.
    pub async fn drop_stream(&self, stream_id: &str, now: u64) -> Result<u64, OperatorError> {
        let mut rows = 0;
        loop {
            let outcome =
                self.commit(Kind::Expire(Expire { stream_id: stream_id.into(), before: u64::MAX, now })).await?;
            rows += outcome.removed_rows;
            if !outcome.has_more {
                return Ok(rows);
            }
        }
    }

    pub async fn add_to_audit(&self, record: AuditRecord) -> Result<(), OperatorError> {
        self.commit(Kind::Audit(Audit { records: vec![record] })).await.map(drop)
    }

    pub async fn change_tenants(&self, change: TenantChange) -> Result<(), OperatorError> {
        self.commit(Kind::TenantChange(change)).await.map(drop)
    }

    /// `subject` is as in a [`Block`].
    pub async fn set_blocked(&self, subject: String, is_blocked: bool) -> Result<(), OperatorError> {
        self.commit(Kind::Block(Block { subject, is_blocked })).await.map(drop)
    }

    /// Settles unverified rows, as a dump showed them.
    pub async fn judge(&self, inventory: &Inventory, rulings: Vec<(NewRow, Ruling)>) -> Result<(), OperatorError> {
        let verdict = |(row, ruling): (NewRow, Ruling)| {
            let number = inventory.stream(&row.stream_id)?.entry.as_ref()?.number;
            let position = Position { timestamp: row.timestamp, sequence: row.sequence };
            let key = key::row(key::partition(number, row.partition), position, row.digest[..].try_into().ok()?);
            Some(RowVerdict { key: key.to_vec().into(), judged: row.index, ruling: ruling.into() })
        };
        for verdicts in batches(rulings.into_iter().filter_map(verdict).collect()) {
            self.commit(Kind::Judge(Judge { verdicts })).await?;
        }
        Ok(())
    }

    /// Adds what the chain says of these streams to the catalog.
    pub async fn update_catalog(&self, streams: Vec<StreamUpdate>) -> Result<(), OperatorError> {
        for streams in batches(streams) {
            self.commit(Kind::CatalogUpdate(CatalogUpdate { streams, ..CatalogUpdate::default() })).await?;
        }
        Ok(())
    }

    /// Asks the first listed member that can answer. It is mostly the same one, whose files an earlier backup has.
    async fn ask_any<T>(
        &self,
        ask: impl AsyncFn(&str, pb::Route) -> Result<tonic::Response<T>, tonic::Status>,
    ) -> Result<T, OperatorError> {
        let status = self.confirmed_status().await?;
        let mut members: Vec<_> = status.members.iter().filter(|member| member.applied.is_some()).collect();
        members.sort_by_key(|member| self.addresses.iter().position(|it| *it == member.address).unwrap_or(usize::MAX));
        let mut failure = OperatorError::Unreachable("no member answers".into());
        for member in members {
            match ask(&member.address, route(&status, member.id)).await {
                Ok(answer) => return Ok(answer.into_inner()),
                Err(cause) => failure = cause.into(),
            }
        }
        Err(failure)
    }

    pub async fn dump(&self, request: DumpRequest) -> Result<(Inventory, Pages), OperatorError> {
        let ask = async |address: &str, route| {
            self.dialler.operator(address)?.dump(DumpRequest { route: Some(route), ..request.clone() }).await
        };
        let mut pages = Pages { first: None, rest: Some(self.ask_any(ask).await?) };
        let mut inventory = Inventory::default();
        while let Some(page) = pages.next().await? {
            if page.streams.is_empty() && page.blocked.is_empty() && page.tenants.is_none() {
                pages.first = Some(page);
                break;
            }
            inventory.streams.extend(page.streams);
            inventory.blocked.extend(page.blocked);
            inventory.tenants = page.tenants.unwrap_or(inventory.tenants);
        }
        Ok((inventory, pages))
    }

    pub async fn inventory(&self) -> Result<Inventory, OperatorError> {
        Ok(self.dump(DumpRequest::default()).await?.0)
    }

    /// Adds a backup called `name` to the folder. It needs a runtime with several threads.
    pub async fn back_up(
        &self,
        backups: &BackupDir,
        name: &str,
        provider: Address,
        taken_at: u64,
    ) -> Result<BackupReport, OperatorError> {
        let held = block_in_place(|| backups.held())?;
        let ask = async |address: &str, route| {
            let held_payloads = held.payload_files.keys().cloned().collect();
            let request = pb::BackupRequest { route: Some(route), held: held.hashes.clone(), held_payloads };
            self.dialler.operator(address)?.backup(request).await
        };
        let mut parts = self.ask_any(ask).await?;
        let mut files = Vec::new();
        let mut bytes_copied = 0;
        let log_index = loop {
            let (file, is_new) = match next_part(&mut parts).await? {
                Part::File(file) if held.hashes.contains(&file.sha256) => (file, false),
                Part::File(file) => (receive_file(&mut parts, backups, &file.name, Some(&file)).await?, true),
                Part::PayloadFile(name) => match held.payload_files.get(&name) {
                    Some(file) => (file.clone(), false),
                    None => (receive_file(&mut parts, backups, &name, None).await?, true),
                },
                Part::End(log_index) => break log_index,
                Part::Block(_) => return Err(broken()),
            };
            bytes_copied += if is_new { file.bytes } else { 0 };
            files.push(file);
        };
        // Asked last, so that the format is no older than that of the files.
        let status = self.status().await?;
        let cluster_id = status.cluster_id.map_or(0, |id| id.0);
        let manifest = BackupManifest {
            format: status.format,
            provider: provider.0.to_vec().into(),
            taken_at,
            log_index,
            files,
            cluster_id,
            predecessors: status.predecessors,
            first_taken_at: 0,
        };
        block_in_place(|| backups.add(name, &manifest))?;
        Ok(BackupReport { manifest, bytes_copied })
    }
}

impl Inventory {
    pub fn of(catalog: &Catalog) -> Inventory {
        let mut streams: Vec<_> = catalog.listings().collect();
        streams.sort_unstable_by(|one, other| one.stream_id.cmp(&other.stream_id));
        let blocked = catalog.blocked().iter().cloned().collect();
        Inventory { streams, blocked, tenants: Tenants::clone(catalog.tenants()) }
    }

    pub fn stream(&self, id: &str) -> Option<&StreamListing> {
        self.streams.binary_search_by(|stream| stream.stream_id.as_str().cmp(id)).ok().map(|at| &self.streams[at])
    }
}
