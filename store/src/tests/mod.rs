mod members;
mod payloads;
mod readings;
mod removal;
mod strangers;

use std::{collections::BTreeMap, sync::Arc};

use bytes::Bytes;
use pombal_proto::archive::{
    self as pb, Append, CatalogUpdate, ChainCursor, ContentKind, NewRow, RowIndex, RowOutcome, StreamFacts,
    StreamUpdate, command::Kind,
};
use pombal_proto::memory::Memory;
use proptest::{
    collection::vec,
    option,
    prelude::*,
    test_runner::{Config, RngSeed},
};
use tempfile::TempDir;

use crate::{apply::apply, scan::summarize, *};

/// In format 1.
fn database() -> (TempDir, Arc<Database>) {
    let dir = tempfile::tempdir().unwrap();
    let database =
        Arc::new(Database::open(dir.path(), Memory::DEFAULT, Headroom::default(), FaultReporter::default()).unwrap());
    (dir, database)
}

fn newest_database() -> (TempDir, Arc<Database>) {
    let (dir, database) = database();
    run(&database, Kind::Open(pb::Open { format: pb::FORMAT }));
    (dir, database)
}

fn run(database: &Database, kind: Kind) -> pb::Outcome {
    apply(database, vec![entry(kind)]).unwrap().remove(0)
}

fn entry(kind: Kind) -> pb::LogEntry {
    let payload = Some(pb::log_entry::Payload::Command(pb::Command { kind: Some(kind) }));
    pb::LogEntry { id: Some(pb::LogId::default()), payload, ..Default::default() }
}

fn append(database: &Database, rows: Vec<NewRow>) -> Vec<RowOutcome> {
    run(database, Kind::Append(Append { rows })).rows().collect()
}

fn row(timestamp: u64, stored_at: i64, kind: ContentKind, message: impl Into<Bytes>) -> NewRow {
    let message: Bytes = message.into();
    let index = RowIndex {
        stored_at: Some(stored_at),
        message_bytes: message.len() as u32,
        content_kind: kind as i32,
        ..Default::default()
    };
    let digest = vec![0; 16].into();
    NewRow {
        stream_id: "a/b".into(),
        partition: 1,
        timestamp,
        sequence: 0,
        digest,
        index: Some(index),
        message,
        ..NewRow::default()
    }
}

fn scan(database: &Arc<Database>, selection: Selection) -> Scan {
    Scan::new(database.clone(), key::partition(1, 1), Query { selection, with_messages: true })
}

fn drain(mut scan: Scan) -> Vec<Row> {
    let mut rows = Vec::new();
    while !scan.is_finished() {
        rows.extend(scan.blocking_next_page().unwrap());
    }
    rows
}

#[test]
fn in_format_1_the_first_copy_fixes_the_receipt_time_and_only_plain_json_replaces_its_bytes() {
    use {ContentKind::*, RowOutcome::*};
    let (_dir, database) = database();
    let copies = vec![row(5, 100, Opaque, "flipped flags"), row(5, 90, Opaque, "again")];
    assert_eq!(append(&database, copies), [Stored, Duplicate]);
    let copies = vec![row(5, 200, Json, "true"), row(5, 300, Json, "later"), row(5, 400, Opaque, "flipped")];
    assert_eq!(append(&database, copies), [Replaced, Duplicate, Duplicate]);

    let [row] = &drain(scan(&database, Selection::Last { count: 9, to: Position::LAST }))[..] else {
        panic!("expected one row")
    };
    assert_eq!((row.index.stored_at, &row.message[..]), (Some(100), &b"true"[..]));
    let summary = summarize(database, key::partition(1, 1)).unwrap();
    assert_eq!(summary, Summary { rows: 1, bytes: 4, first_timestamp: 5, last_timestamp: 5 });
}

#[test]
fn in_format_1_the_last_digit_of_a_message_cannot_take_its_place() {
    let (_dir, database) = database();
    let cut = |kind, chain_id: &str, content: &'static str| {
        let mut row = row(5, 0, kind, content);
        let index = row.index.as_mut().unwrap();
        (index.chain_id, index.content_bytes) = (chain_id.into(), content.len() as u32);
        index.is_bare_json = content.parse::<u32>().is_ok();
        row
    };
    let (real, shifted) = (cut(ContentKind::Opaque, "c", "t=21"), cut(ContentKind::Json, "ct=", "21"));
    assert_eq!(append(&database, vec![real, shifted]), [RowOutcome::Stored, RowOutcome::Duplicate]);
}

#[test]
fn the_catalog_never_moves_back_and_its_search_skips_no_block() {
    let (_dir, database) = database();
    let update = |block, first, last| {
        let facts = Some(StreamFacts { block, ..Default::default() });
        let streams = vec![StreamUpdate { stream_id: "a/b".into(), facts }];
        let search = Some(pb::ChainSearch { searched: vec![pb::BlockRange { first, last }], first_registration: None });
        let cursor = Some(ChainCursor { oldest: first, newest: last });
        run(&database, Kind::CatalogUpdate(CatalogUpdate { streams, cursor, search }));
        let catalog = database.catalog.read();
        let ranges: Vec<_> = catalog.search().unwrap().searched.iter().map(|it| (it.first, it.last)).collect();
        // Format 1's cursor must still move as it did, or replicas of two releases would differ.
        let cursor = catalog.progress.cursor.unwrap();
        assert_eq!((cursor.oldest, cursor.newest), ranges[0]);
        (catalog.facts("a/b").unwrap().block, ranges)
    };
    assert_eq!(update(20, 10, 20), (20, vec![(10, 20)]));
    assert_eq!(update(15, 5, 15), (20, vec![(5, 20)]));
    assert_eq!(update(30, 22, 30), (30, vec![(5, 20), (22, 30)]));
    assert_eq!(update(31, 21, 31), (31, vec![(5, 31)]));
}

#[test]
fn a_scan_does_not_see_later_writes() {
    let (_dir, database) = database();
    let rows =
        |timestamps: std::ops::Range<u64>| timestamps.map(|at| row(at, 0, ContentKind::Opaque, vec![0; 100_000]));
    append(&database, rows(0..10).collect());
    let mut scan =
        scan(&database, Selection::Range { from: Position::FIRST, to: Position::LAST, filter: Filter::default() });
    let first_page = scan.blocking_next_page().unwrap().len();
    assert_eq!(first_page, 2);
    append(&database, rows(10..20).collect());
    assert_eq!(first_page + drain(scan).len(), 10);
}

/// Describes a row briefly, so that a failing case is readable.
#[derive(Clone, Copy, Debug)]
struct RowSpec {
    partition: u32,
    at: Position,
    digest: u8,
    publisher: u8,
    fill: u8,
    is_large: bool,
}

impl RowSpec {
    fn build(self) -> NewRow {
        let message = vec![self.fill; if self.is_large { 100_000 } else { 8 }];
        let mut row = row(self.at.timestamp, 0, ContentKind::Opaque, message);
        row.index.as_mut().unwrap().publisher = vec![self.publisher].into();
        NewRow { partition: self.partition, sequence: self.at.sequence, digest: vec![self.digest; 16].into(), ..row }
    }
}

fn position() -> impl Strategy<Value = Position> {
    (0..300u64, 0..4u32).prop_map(|(timestamp, sequence)| Position { timestamp, sequence })
}

fn row_spec() -> impl Strategy<Value = RowSpec> {
    (0..3u32, position(), 0..8u8, 0..3u8, any::<u8>(), prop::bool::weighted(0.005)).prop_map(
        |(partition, at, digest, publisher, fill, is_large)| RowSpec {
            partition,
            at,
            digest,
            publisher,
            fill,
            is_large,
        },
    )
}

#[test]
fn scans_agree_with_a_sorted_list() {
    // Every case ends with these, so that its scans span pages however far it shrinks.
    let filler = Vec::from_iter((0..=crate::limits::PAGE_ROWS_MAX).map(|n| {
        let at = Position { timestamp: n as u64 % 300, sequence: n as u32 / 300 % 4 };
        RowSpec { partition: 1, at, digest: (4 + n / 1200) as u8, publisher: 0, fill: 0, is_large: false }
    }));
    let batches = vec(vec(row_spec(), 0..400), 0..30);
    let ranges = vec((position(), position(), option::of(0..4u8)), 1..40);
    let config = Config {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        max_shrink_iters: 1000,
        ..Config::with_cases(2)
    };
    proptest!(config, |(batches in batches, ranges in ranges)| {
        let (_dir, database) = database();
        let mut model = BTreeMap::new();
        for (number, batch) in batches.iter().chain([&filler]).enumerate() {
            for spec in batch.iter().filter(|spec| spec.partition == 1) {
                let NewRow { index, message, .. } = spec.build();
                let row = Row { position: spec.at, index: index.unwrap(), message };
                model.entry((spec.at, spec.digest)).or_insert(row);
            }
            append(&database, batch.iter().map(|spec| spec.build()).collect());
            if number == batches.len() / 2 {
                database.flush().unwrap();
            }
        }
        let all: Vec<Row> = model.into_values().collect();
        prop_assert!(all.len() > crate::limits::PAGE_ROWS_MAX);
        for count in [0, 1, 2, 50, all.len() - 1, all.len(), all.len() + 1] {
            let found = drain(scan(&database, Selection::Last { count, to: Position::LAST }));
            prop_assert!(found == all[all.len().saturating_sub(count)..], "the last {count}");
        }
        for (from, to, publisher) in ranges {
            let publisher = publisher.map(|id| vec![id]);
            let wanted = |row: &&Row| {
                (from..=to).contains(&row.position) && publisher.as_ref().is_none_or(|id| *id == row.index.publisher)
            };
            let expected: Vec<Row> = all.iter().filter(wanted).cloned().collect();
            let filter = Filter { publisher, chain_id: None };
            let found = drain(scan(&database, Selection::Range { from, to, filter }));
            prop_assert!(found == expected, "{from:?} to {to:?}");
        }
    });
}
