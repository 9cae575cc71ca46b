//! Reading rows, a page at a time.
//!
//! A scan sees one RocksDB snapshot from start to end. Between pages it holds no iterator and no thread, so a slow
//! reader costs one page of memory and pins no table file.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    sync::Arc,
};

use bytes::Bytes;
use pombal_proto::archive::{PartitionTotals, RowIndex};
use prost::Message;
use rocksdb::DBRawIterator;

use crate::{
    bucket::BucketError,
    cold_rows::ColdRows,
    database::Database,
    error::{StorageError, damaged},
    families::{INDEX, TOTALS},
    key::{self, PartitionKey, Position, RowKey},
    limits::{FIRST_PAGE_BYTES, LARGE_BYTES, NEWEST_PAGE_BYTES, PAGE_BYTES, PAGE_ROWS_MAX},
    location::Found,
    rocks::to_io,
    view::{ClosableView, View},
};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Query {
    pub selection: Selection,
    /// Without messages a scan touches only the small index.
    pub with_messages: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Selection {
    /// The newest rows up to and including `to`, oldest first.
    Last { count: usize, to: Position },
    /// Both ends are included.
    Range { from: Position, to: Position, filter: Filter },
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Filter {
    pub publisher: Option<Vec<u8>>,
    pub chain_id: Option<String>,
}

impl Filter {
    fn accepts(&self, index: &RowIndex) -> bool {
        self.publisher.as_ref().is_none_or(|publisher| *publisher == index.publisher)
            && self.chain_id.as_ref().is_none_or(|chain_id| *chain_id == index.chain_id)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Row {
    pub position: Position,
    pub index: RowIndex,
    /// Empty unless the query asked for messages.
    pub message: Bytes,
}

/// A partition in four numbers, all zero if it is empty.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Summary {
    pub rows: u64,
    pub bytes: u64,
    pub first_timestamp: u64,
    pub last_timestamp: u64,
}

/// The key under the cursor, or `None` at either end. A failed cursor also has no key, and must not pass for the end.
fn key_at(cursor: &DBRawIterator<'_>) -> io::Result<Option<RowKey>> {
    cursor.status().map_err(to_io)?;
    cursor.key().map(key::parse).transpose()
}

pub struct Scan(Option<ScanCursor>, ColdRows);

struct ScanCursor {
    lease: Arc<ClosableView>,
    span: (RowKey, RowKey),
    /// Until the first page has found where the newest rows begin.
    last_count: Option<usize>,
    filter: Filter,
    with_messages: bool,
    /// Only the first page is cached, so that a long download does not push out what everyone else reads.
    is_first: bool,
}

impl Scan {
    pub(crate) fn empty() -> Scan {
        Scan(None, ColdRows::default())
    }

    pub(crate) fn new(database: Arc<Database>, partition: PartitionKey, query: Query) -> Scan {
        let (from, to, filter, last_count) = match query.selection {
            Selection::Last { count, to } => (Position::FIRST, to, Filter::default(), Some(count)),
            Selection::Range { from, to, filter } => (from, to, filter, None),
        };
        if from > to || last_count == Some(0) {
            return Scan::empty();
        }
        let lease = ClosableView::of(database);
        let span = key::span(partition, from, to);
        let cursor = ScanCursor { lease, span, last_count, filter, with_messages: query.with_messages, is_first: true };
        Scan(Some(cursor), ColdRows::default())
    }

    /// True once the last page has been returned.
    pub fn is_finished(&self) -> bool {
        self.0.is_none()
    }

    /// Whether the next page begins with a cold row, and so stays empty until [`Scan::fetch`] has been called.
    pub fn needs_bucket(&self) -> bool {
        self.0.is_some() && self.1.is_awaited()
    }

    pub async fn fetch(&mut self) -> Result<(), BucketError> {
        self.1.fetch().await
    }

    /// The next rows in ascending order: a few hundred KiB of them, or none if a filter passed over all that it examined,
    /// or if the first is cold.
    ///
    /// This reads the disk: call it off the async threads.
    pub fn blocking_next_page(&mut self) -> Result<Vec<Row>, StorageError> {
        let Some(cursor) = &mut self.0 else { return Ok(Vec::new()) };
        let (rows, next) = cursor.lease.read(|view| cursor.page(view, &mut self.1))?;
        match next {
            Some(next) => (cursor.span.0, cursor.last_count, cursor.is_first) = (next, None, false),
            None => self.0 = None,
        }
        Ok(rows)
    }
}

impl ScanCursor {
    /// The rows, and the key at which the next page starts.
    fn page(&self, view: &View, cold: &mut ColdRows) -> io::Result<(Vec<Row>, Option<RowKey>)> {
        let mut index = view.cursor(INDEX, self.span, true);
        match self.last_count {
            Some(count) => match newest_if_one_page(&mut index, count)? {
                Some(newest) => return Ok((self.complete(view, newest)?, None)),
                None => seek_to_newest(&mut index, count)?,
            },
            None => index.seek_to_first(),
        }
        let (first, last) = self.span;
        let mut payloads = self.with_messages.then(|| view.messages(&first, &key::after(&last), self.is_first));
        let mut rows = Vec::new();
        let mut bytes = 0;
        let bytes_max = match self.last_count {
            Some(_) => NEWEST_PAGE_BYTES,
            None if self.is_first => FIRST_PAGE_BYTES,
            None => PAGE_BYTES,
        };
        let mut is_at_cold_row = false;
        for _ in 0..PAGE_ROWS_MAX {
            let Some(key) = key_at(&index)?.filter(|_| bytes < bytes_max) else { break };
            let value = index.value().unwrap_or_default();
            let row_index = RowIndex::decode(value).map_err(damaged)?;
            if self.filter.accepts(&row_index) {
                let message =
                    match payloads.as_mut().map(|inline| view.message(&key, &row_index, inline)).transpose()? {
                        None => Some(Bytes::new()),
                        Some(Found::Bytes(message)) => Some(message),
                        Some(Found::Cold(_)) => cold.take(&key),
                    };
                is_at_cold_row = message.is_none();
                let Some(message) = message else { break };
                bytes += value.len() + message.len();
                rows.push(Row { position: Position::of(&key), index: row_index, message });
            }
            index.next();
        }
        let next = key_at(&index)?;
        if let Some(next) = &next {
            let upcoming = std::iter::from_fn(|| self.step(&mut index).transpose());
            cold.end_page(view, next, is_at_cold_row, upcoming)?;
        }
        Ok((rows, next))
    }

    /// For rows whose messages are all in the database, the newest first.
    fn complete(&self, view: &View, newest: Vec<(RowKey, RowIndex)>) -> io::Result<Vec<Row>> {
        let (first, last) = self.span;
        let mut messages = self.with_messages.then(|| view.messages(&first, &key::after(&last), true));
        let row = |(key, index): (RowKey, RowIndex)| {
            let message = messages.as_mut().map(|messages| messages.read(&key)).transpose()?;
            Ok(Row { position: Position::of(&key), index, message: message.unwrap_or_default() })
        };
        newest.into_iter().rev().map(row).collect()
    }

    /// Moves past one row, and gives its key if it is wanted. The outer `None` is the end.
    fn step(&self, index: &mut DBRawIterator<'_>) -> io::Result<Option<Option<RowKey>>> {
        let Some(key) = key_at(index)? else { return Ok(None) };
        let is_wanted = self.filter.accepts(&RowIndex::decode(index.value().unwrap_or_default()).map_err(damaged)?);
        index.next();
        Ok(Some(is_wanted.then_some(key)))
    }
}

/// The newest `count` rows, the newest first, unless they are more than a page or one of them is large. Most reads ask for
/// just that, and then the index need not be walked back and forth.
fn newest_if_one_page(index: &mut DBRawIterator<'_>, count: usize) -> io::Result<Option<Vec<(RowKey, RowIndex)>>> {
    let mut rows = Vec::with_capacity(count.min(PAGE_ROWS_MAX));
    let mut bytes = 0;
    index.seek_to_last();
    while let Some(key) = key_at(index)?.filter(|_| rows.len() < count) {
        let value = index.value().unwrap_or_default();
        let row = RowIndex::decode(value).map_err(damaged)?;
        bytes += value.len() + row.message_bytes as usize;
        if row.message_bytes as usize >= LARGE_BYTES || bytes > NEWEST_PAGE_BYTES || rows.len() == PAGE_ROWS_MAX {
            return Ok(None);
        }
        rows.push((key, row));
        index.prev();
    }
    Ok(Some(rows))
}

fn seek_to_newest(index: &mut DBRawIterator<'_>, count: usize) -> io::Result<()> {
    index.seek_to_last();
    for _ in 1..count {
        if key_at(index)?.is_none() {
            break;
        }
        index.prev();
    }
    if key_at(index)?.is_none() {
        index.seek_to_first();
    }
    Ok(())
}

/// The key at which the partition's newest `count` rows begin.
pub fn start_of_newest(view: &View, partition: PartitionKey, count: usize) -> io::Result<RowKey> {
    let span = key::span(partition, Position::FIRST, Position::LAST);
    let mut index = view.cursor(INDEX, span, false);
    seek_to_newest(&mut index, count)?;
    Ok(key_at(&index)?.unwrap_or(span.0))
}

/// For each position, whether it has a row that `counts`.
pub fn find(
    database: &Database,
    partition: PartitionKey,
    positions: &[Position],
    counts: impl Fn(&RowIndex) -> bool,
) -> io::Result<Vec<bool>> {
    let has_row = |&position: &Position| {
        let (first, last) = key::span(partition, position, position);
        io::Result::Ok(database.first_row(&first, &last, &counts)?.is_some())
    };
    // A position can have any number of rows, so one that is named twice is searched once.
    let distinct = BTreeSet::from_iter(positions).into_iter().map(|position| Ok((position, has_row(position)?)));
    let answers: BTreeMap<_, _> = distinct.collect::<io::Result<_>>()?;
    Ok(positions.iter().map(|position| answers[position]).collect())
}

pub fn summarize(database: Arc<Database>, partition: PartitionKey) -> io::Result<Summary> {
    let view = View::of(database);
    let PartitionTotals { rows, bytes, .. } = view.get(TOTALS, &partition)?.unwrap_or_default();
    let mut index = view.cursor(INDEX, key::span(partition, Position::FIRST, Position::LAST), true);
    let timestamp =
        |index: &DBRawIterator<'_>| key_at(index).map(|key| key.map_or(0, |key| Position::of(&key).timestamp));
    index.seek_to_first();
    let first_timestamp = timestamp(&index)?;
    index.seek_to_last();
    Ok(Summary { rows, bytes, first_timestamp, last_timestamp: timestamp(&index)? })
}
