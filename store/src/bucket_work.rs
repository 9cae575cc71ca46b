//! What the leader asks of the rows to keep the bucket in order. Everything here blocks.

use std::{
    collections::{HashMap, HashSet, hash_map::Entry},
    io,
    sync::Arc,
};

use pombal_proto::archive::{BucketObject, ContentKind, LargePayload, NewRow, Progress, RowIndex};
use prost::Message;

use crate::{
    database::Database,
    error::damaged,
    families::{DEFAULT, INDEX, PROGRESS},
    key::{self, PartitionKey, Position, RowKey},
    location::Location,
    payload_keys::{self as keys, ATTENTION, OBJECT, PAYLOAD, UNPACKED, UNSHIPPED},
    payload_reader::{Holder, PayloadReader},
    scan::start_of_newest,
    view::{ClosableView, View},
};

/// One batch of rows has at most this many, and is closed once it has this many bytes.
const BATCH_ROWS_MAX: usize = 512;
pub const BATCH_BYTES: u64 = 64 << 20;
const KEYS_EXAMINED_MAX: usize = 65_536;
/// In one page of objects.
pub const OBJECTS_MAX: usize = 64;

#[derive(Clone, Debug)]
pub struct LargeRow {
    pub key: RowKey,
    pub payload: LargePayload,
    pub location: Location,
}

impl LargeRow {
    pub fn bytes(&self) -> u64 {
        self.payload.bytes().into()
    }
}

/// For a stream id and a partition, among how many of its newest rows no JSON message goes cold.
pub type NewestRows = fn(&str, u32) -> usize;

/// Some rows, and the key from which the search for more goes on. That is `None` at the end.
pub type Batch = (Vec<LargeRow>, Option<RowKey>);

/// The large payloads and the objects as of one moment. Local payloads stay readable while it lasts.
#[derive(Clone)]
pub struct PayloadView(Arc<ClosableView>);

fn large_row(view: &View, key: RowKey) -> io::Result<LargeRow> {
    let found = view.large_payload(&key)?.zip(view.locate(&key)?);
    let (payload, location) = found.ok_or_else(|| damaged("a payload is listed, but has no record"))?;
    Ok(LargeRow { key, payload, location })
}

impl PayloadView {
    pub fn of(database: Arc<Database>) -> PayloadView {
        PayloadView(ClosableView::of(database))
    }

    /// It shows at least this much of the log. This does not block.
    pub fn log_index(&self) -> u64 {
        self.0.index
    }

    /// The progress, and the index up to which every appended payload is in an object.
    pub fn shipping_progress(&self) -> io::Result<(Progress, u64)> {
        self.0.read(|view| {
            let progress: Progress = view.get(DEFAULT, PROGRESS)?.unwrap_or_default();
            let applied = progress.log_index();
            if progress.payloads.is_none_or(|totals| totals.unshipped_bytes == 0) {
                return Ok((progress, applied));
            }
            let oldest = view.walk(UNSHIPPED, &keys::end_of(UNSHIPPED)).next().transpose()?;
            let oldest = oldest.map(|(key, _)| keys::number_in(UNSHIPPED, &key)).transpose()?;
            Ok((progress, oldest.map_or(applied, |index| index.saturating_sub(1))))
        })
    }

    fn batch(&self, prefix: &[u8], start: &[u8], is_wanted: impl Fn(&[u8]) -> io::Result<bool>) -> io::Result<Batch> {
        self.0.read(|view| {
            let mut rows = Vec::new();
            let mut bytes = 0;
            for (examined, pair) in view.walk(&[prefix, start].concat(), &keys::end_of(prefix)).enumerate() {
                let (key, value) = pair?;
                let key = keys::row_in(&key)?;
                if rows.len() == BATCH_ROWS_MAX || bytes >= BATCH_BYTES || examined == KEYS_EXAMINED_MAX {
                    return Ok((rows, Some(key)));
                }
                if is_wanted(&value)? {
                    let row = large_row(view, key)?;
                    bytes += row.bytes();
                    rows.push(row);
                }
            }
            Ok((rows, None))
        })
    }

    /// The oldest rows that are in no object.
    pub fn unshipped(&self) -> io::Result<Batch> {
        self.batch(UNSHIPPED, &[], |_| Ok(true))
    }

    /// Rows in objects that mix partitions.
    pub fn unpacked(&self, start: &RowKey, received_before: u64) -> io::Result<Batch> {
        self.batch(UNPACKED, start, |value| Ok(u64::decode(value).map_err(damaged)? < received_before))
    }

    pub fn cold(&self, start: &RowKey) -> io::Result<Batch> {
        self.batch(PAYLOAD, start, |value| Ok(LargePayload::decode(value).map_err(damaged)?.is_cold))
    }

    /// Takes out of `rows` the JSON ones that are among the newest of their partition, and returns them.
    pub fn take_recent_text(&self, rows: &mut Vec<LargeRow>, newest: NewestRows) -> io::Result<Vec<LargeRow>> {
        self.0.read(|view| {
            let numbers: HashSet<_> =
                rows.iter().flat_map(|row| key::parse_partition(&row.key)).map(|it| it.0).collect();
            let ids = view.database().catalog.read().ids_of(&numbers);
            // By partition, the key of the oldest of its newest rows.
            let mut bounds: HashMap<PartitionKey, RowKey> = HashMap::new();
            let mut recent = Vec::new();
            for row in std::mem::take(rows) {
                let (number, partition) = key::parse_partition(&row.key)?;
                let count = ids.get(&number).map_or(0, |id| newest(id.as_str(), partition));
                let is_text = |index: RowIndex| index.content_kind() == ContentKind::Json;
                let is_recent = count > 0 && view.get(INDEX, &row.key)?.is_some_and(is_text) && {
                    let bound = match bounds.entry(key::partition_of(&row.key)) {
                        Entry::Occupied(known) => *known.get(),
                        Entry::Vacant(unknown) => {
                            *unknown.insert(start_of_newest(view, key::partition_of(&row.key), count)?)
                        }
                    };
                    row.key >= bound
                };
                if is_recent { &mut recent } else { &mut *rows }.push(row);
            }
            Ok(recent)
        })
    }

    /// In the order of their offsets.
    pub fn contents(&self, object: u64) -> io::Result<Vec<LargeRow>> {
        self.0.read(|view| view.contents(object)?.into_iter().map(|(key, _)| large_row(view, key)).collect())
    }

    fn page(&self, prefix: &[u8], after: u64) -> io::Result<Vec<(u64, BucketObject)>> {
        self.0.read(|view| {
            let pairs = view.walk(&key::after(&keys::numbered(prefix, after)), &keys::end_of(prefix));
            let object = |pair: io::Result<(Box<[u8]>, _)>| {
                let id = keys::number_in(prefix, &pair?.0)?;
                let object = view.get(DEFAULT, &keys::numbered(OBJECT, id))?;
                Ok((id, object.ok_or_else(|| damaged("an object is listed, but has no record"))?))
            };
            pairs.take(OBJECTS_MAX).map(object).collect()
        })
    }

    /// The next few by id. Zero is the id of none.
    pub fn objects(&self, after: u64) -> io::Result<Vec<(u64, BucketObject)>> {
        self.page(OBJECT, after)
    }

    /// The same, without those that are settled.
    pub fn objects_needing_attention(&self, after: u64) -> io::Result<Vec<(u64, BucketObject)>> {
        self.page(ATTENTION, after)
    }

    /// This does not block.
    pub fn reader(&self, bucket: Option<Arc<crate::Bucket>>, rows: &[LargeRow]) -> PayloadReader {
        PayloadReader::new(Holder::View(self.0.clone()), bucket, rows.iter().map(|row| row.location.clone()).collect())
    }

    /// The row as it would be appended again, but for its message.
    pub fn new_row(&self, row: &LargeRow) -> io::Result<NewRow> {
        self.0.read(|view| {
            let (number, partition) = key::parse_partition(&row.key)?;
            let stream_id =
                view.database().catalog.read().ids_of(&[number].into()).remove(&number).map(|id| id.to_string());
            let found = stream_id.zip(view.get::<RowIndex>(INDEX, &row.key)?);
            let (stream_id, index) = found.ok_or_else(|| damaged("a payload has no row"))?;
            let Position { timestamp, sequence } = Position::of(&row.key);
            Ok(NewRow {
                stream_id,
                partition,
                timestamp,
                sequence,
                digest: key::digest_of(&key::beside(&row.key, -i64::from(index.reading))).to_vec().into(),
                index: Some(index),
                fingerprint: row.payload.fingerprint.clone(),
                ..NewRow::default()
            })
        })
    }
}

impl Database {
    pub fn object(&self, id: u64) -> io::Result<Option<BucketObject>> {
        self.get(DEFAULT, &keys::numbered(OBJECT, id))
    }
}
