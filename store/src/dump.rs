//! Whole streams as of one moment, a page at a time, for the operator's tools.
//!
//! Everything here blocks, and where rows are cold it must be on a blocking thread of a Tokio runtime.

use std::{
    collections::{HashSet, VecDeque},
    io,
    sync::Arc,
};

use bytes::Bytes;
use pombal_proto::{
    archive::{
        AuditRecord, DumpPage, DumpRequest, NewRow, RowIndex, StreamListing, Target, Tenants, Tombstone,
        TombstoneRecord, dump_request::Rows,
    },
    limits::PARTITIONS_MAX,
};
use prost::Message;
use rocksdb::DBRawIterator;
use tokio::runtime::Handle;

use crate::{
    cold_rows::ColdRows,
    database::Database,
    error::damaged,
    families::{AUDIT, INDEX, TOMBSTONES, UNVERIFIED},
    key::{self, Position},
    limits::{PAGE_BYTES, PAGE_ROWS_MAX, PAGE_STREAMS_MAX},
    location::Found,
    payload_keys::end_of,
    rocks::to_io,
    view::{ClosableView, View},
};

pub struct Dump {
    lease: Arc<ClosableView>,
    listings: Vec<StreamListing>,
    blocked: Vec<String>,
    tenants: Option<Tenants>,
    /// The key at which the audit records go on.
    audit_start: Option<Vec<u8>>,
    walks: VecDeque<Walk>,
    with_messages: bool,
}

/// What is left of one stream in one family.
struct Walk {
    stream_id: String,
    family: &'static str,
    start: Vec<u8>,
    end: Vec<u8>,
    cold: ColdRows,
}

impl Dump {
    pub fn new(database: Arc<Database>, request: &DumpRequest) -> Dump {
        let wanted: HashSet<_> = request.stream_ids.iter().collect();
        // First, so that the catalog has every stream that the view has.
        let lease = ClosableView::of(database.clone());
        let catalog = database.catalog.read();
        let is_wanted = |it: &StreamListing| wanted.is_empty() || wanted.contains(&it.stream_id);
        let mut listings: Vec<_> = catalog.listings().filter(is_wanted).collect();
        listings.sort_by(|one, other| one.stream_id.cmp(&other.stream_id));

        let rows = match request.rows() {
            Rows::None => None,
            Rows::WithoutMessages | Rows::Whole => Some(INDEX),
            Rows::Unverified => Some(UNVERIFIED),
        };
        let mut walks = VecDeque::new();
        for StreamListing { stream_id, entry, .. } in &listings {
            let number = entry.as_ref().map_or(0, |entry| entry.number);
            for family in request.tombstones.then_some(TOMBSTONES).into_iter().chain(rows) {
                let walk =
                    |(start, end)| Walk { stream_id: stream_id.clone(), family, start, end, cold: ColdRows::default() };
                walks.extend(key_ranges(number, request.at).into_iter().map(walk));
            }
        }
        let blocked = catalog.blocked().iter().cloned().collect();
        let with_messages = request.rows() != Rows::WithoutMessages;
        let tenants = Some(Tenants::clone(catalog.tenants())).filter(|it| *it != Tenants::default());
        let audit_start = request.audit.then(|| AUDIT.to_vec());
        Dump { lease, listings, blocked, tenants, audit_start, walks, with_messages }
    }

    pub fn next_page(&mut self) -> io::Result<DumpPage> {
        let mut page = DumpPage::default();
        if self.listings.is_empty() && self.blocked.is_empty() && self.tenants.is_none() {
            if let Some(start) = &self.audit_start {
                self.audit_start = self.lease.read(|view| fill_audit(view, start, &mut page))?;
            }
            while page == DumpPage::default()
                && let Some(walk) = self.walks.front_mut()
            {
                if walk.cold.is_awaited() {
                    Handle::current().block_on(walk.cold.fetch())?;
                }
                if !self.lease.read(|view| walk.fill(view, &mut page, self.with_messages))? {
                    self.walks.pop_front();
                }
            }
            page.is_last = self.walks.is_empty() && self.audit_start.is_none();
        } else {
            page.tenants = self.tenants.take();
            page.streams = self.listings.drain(..self.listings.len().min(PAGE_STREAMS_MAX)).collect();
            page.blocked = self.blocked.drain(..self.blocked.len().min(PAGE_STREAMS_MAX)).collect();
        }
        Ok(page)
    }
}

/// Of a stream's rows or tombstones. The ends are excluded.
fn key_ranges(stream_number: u64, at: Option<Target>) -> Vec<(Vec<u8>, Vec<u8>)> {
    let Some(Target { timestamp, sequence }) = at else {
        return vec![(stream_number.to_be_bytes().into(), (stream_number + 1).to_be_bytes().into())];
    };
    let range = |partition| {
        let partition = key::partition(stream_number, partition);
        let start = key::tombstone(partition, Position { timestamp, sequence }, &[]);
        let end = match sequence.checked_add(1) {
            Some(sequence) => key::tombstone(partition, Position { timestamp, sequence }, &[]),
            None => key::moment(partition, timestamp.saturating_add(1)),
        };
        (start, end)
    };
    (0..PARTITIONS_MAX).map(range).collect()
}

/// Returns where the next page starts, if there is more.
fn fill_audit(view: &View, start: &[u8], page: &mut DumpPage) -> io::Result<Option<Vec<u8>>> {
    let mut bytes = 0;
    for pair in view.walk(start, &end_of(AUDIT)) {
        let (key, value) = pair?;
        if bytes >= PAGE_BYTES || page.audit.len() >= PAGE_ROWS_MAX {
            return Ok(Some(key.into()));
        }
        bytes += value.len();
        page.audit.push(AuditRecord::decode(&*value).map_err(damaged)?);
    }
    Ok(None)
}

impl Walk {
    /// Returns whether there is more.
    fn fill(&mut self, view: &View, page: &mut DumpPage, with_messages: bool) -> io::Result<bool> {
        let mut cursor = view.cursor_from(self.family, &self.start, &self.end);
        let mut payloads = None;
        let mut bytes = 0;
        while let Some((key, value)) = cursor.item() {
            if bytes >= PAGE_BYTES || page.rows.len() + page.tombstones.len() >= PAGE_ROWS_MAX {
                return self.stop(view, cursor, false);
            }
            let stream_id = self.stream_id.clone();
            let (_, partition) = key::parse_partition(key)?;
            let (position, suffix) = key::parse_place(key)?;
            let timestamp = position.timestamp;
            let sequence = position.sequence;
            let suffix = Bytes::copy_from_slice(suffix);
            bytes += stream_id.len() + key.len() + value.len();
            if self.family == TOMBSTONES {
                let is_unmatched = Tombstone::decode(value).map_err(damaged)?.unmatched_serial.is_some();
                page.tombstones.push(TombstoneRecord {
                    stream_id,
                    partition,
                    timestamp,
                    sequence,
                    author: suffix,
                    is_unmatched,
                });
            } else {
                let index = match self.family {
                    INDEX => Some(RowIndex::decode(value).map_err(damaged)?),
                    _ => view.get(INDEX, key)?,
                };
                let mut row =
                    NewRow { stream_id, partition, timestamp, sequence, digest: suffix, index, ..NewRow::default() };
                if with_messages {
                    let payloads = payloads.get_or_insert_with(|| view.messages(&self.start, &self.end, false));
                    let key = key::parse(key)?;
                    let index = row.index.as_ref().ok_or_else(|| damaged("an unverified row is not in the index"))?;
                    let message = match view.message(&key, index, payloads)? {
                        Found::Bytes(message) => Some(message),
                        Found::Cold(_) => self.cold.take(&key),
                    };
                    let Some(message) = message else { return self.stop(view, cursor, true) };
                    row.message = message;
                    bytes += row.message.len();
                }
                page.rows.push(row);
            }
            cursor.next();
        }
        cursor.status().map_err(to_io)?;
        Ok(false)
    }

    /// The next page starts at the cursor.
    fn stop(&mut self, view: &View, mut cursor: DBRawIterator<'_>, is_at_cold_row: bool) -> io::Result<bool> {
        self.start = cursor.key().unwrap_or_default().to_vec();
        if self.family != TOMBSTONES {
            let upcoming = std::iter::from_fn(|| {
                let key = key::parse(cursor.key()?).map(Some);
                cursor.next();
                Some(key)
            });
            self.cold.end_page(view, &key::parse(&self.start)?, is_at_cold_row, upcoming)?;
        }
        Ok(true)
    }
}
