//! Rows that are here, and that the node of an import does not have.
//!
//! An old node keeps no record of a purge. So this is the only trace of one that reached it alone during a migration.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    hash::{BuildHasher, RandomState},
    ops::Range,
};

use pombal_client::history::Place;
use pombal_proto::{
    StreamPart,
    archive::{DumpRequest, NewRow, TombstoneRecord, dump_request::Rows},
};

use super::Importer;

/// Over all partitions. They take about 70 MiB at the most.
const SEEN_ROWS_MAX: usize = 3_500_000;
/// A run finds no more than these. A later one finds the next, once they are erased.
const MISSING_ROWS_MAX: usize = 100_000;

/// What the node has shown in this run.
#[derive(Default)]
pub struct Seen {
    hasher: RandomState,
    rows: HashSet<u64>,
    /// The partitions that were read to their end, with the timestamps that this covered.
    spans: HashMap<StreamPart, Range<u64>>,
    pub is_overfull: bool,
}

impl Seen {
    /// By publisher, since an author's purge leaves others' rows at the same place.
    pub fn add(&mut self, part: &StreamPart, place: Place, publisher: &[u8]) {
        self.is_overfull |= self.rows.len() >= SEEN_ROWS_MAX;
        if !self.is_overfull {
            self.rows.insert(self.hasher.hash_one((part, place, publisher)));
        }
    }

    pub fn finish(&mut self, part: &StreamPart, span: Range<u64>) {
        if !self.is_overfull {
            self.spans.insert(part.clone(), span);
        }
    }

    fn lacks(&self, row: &NewRow) -> bool {
        let (Ok(stream), Some(index)) = (row.stream_id.parse(), &row.index) else { return false };
        let part = StreamPart { stream, partition: row.partition };
        let place: Place = (row.timestamp.cast_signed(), row.sequence.into());
        self.spans.get(&part).is_some_and(|span| {
            // A message can be dated long before it is sent, and the node may not have had it yet when it was asked.
            let was_here = index.stored_at.is_none_or(|stored_at| stored_at < span.end.cast_signed());
            was_here
                && span.contains(&row.timestamp)
                && !self.rows.contains(&self.hasher.hash_one((&part, place, &index.publisher[..])))
        })
    }

    /// The tombstones that would erase them.
    pub async fn missing(&self, importer: &Importer) -> anyhow::Result<Vec<TombstoneRecord>> {
        let streams = HashSet::<_>::from_iter(self.spans.keys().map(|part| part.stream.to_string()));
        let mut missing = Vec::new();
        if streams.is_empty() {
            return Ok(missing);
        }
        let stream_ids = streams.into_iter().collect();
        let request = DumpRequest { stream_ids, rows: Rows::WithoutMessages.into(), ..DumpRequest::default() };
        let (_, mut pages) = importer.operator.dump(request).await?;
        while let Some(page) = pages.next().await? {
            let tombstone = |NewRow { stream_id, partition, timestamp, sequence, index, .. }| {
                let author = index.unwrap_or_default().publisher;
                TombstoneRecord { stream_id, partition, timestamp, sequence, author, is_unmatched: false }
            };
            missing.extend(page.rows.into_iter().filter(|row| self.lacks(row)).map(tombstone));
            if missing.len() >= MISSING_ROWS_MAX {
                break;
            }
        }
        Ok(missing)
    }
}

pub fn count_by_stream(missing: &[TombstoneRecord]) -> BTreeMap<&str, usize> {
    let mut counts = BTreeMap::new();
    missing.iter().for_each(|row| *counts.entry(row.stream_id.as_str()).or_default() += 1);
    counts
}
