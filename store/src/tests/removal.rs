use pombal_proto::archive::{
    Blank, Expire, ForgetNonces, Judge, Nonce, Purge, PurgeOutcome, Resolve, RowVerdict, Ruling, SpendNonces, Target,
    purge::Right,
};
use rand::{Rng, SeedableRng, rngs::StdRng};

use super::*;
use crate::limits::REMOVALS_PER_COMMAND_MAX;

pub fn by(signer: u8, timestamp: u64) -> NewRow {
    let mut row = row(timestamp, 0, ContentKind::Opaque, "ten bytes.");
    row.digest = vec![signer; 16].into();
    row.index.as_mut().unwrap().signer = vec![signer; 20].into();
    row
}

pub fn author(signer: u8) -> Option<Right> {
    Some(Right::SignedBy(vec![signer; 20].into()))
}

fn nonce(digest: u64, issued_at: u64, attempt: u64) -> Nonce {
    Nonce { digest: digest.to_be_bytes().to_vec().into(), issued_at, attempt }
}

pub fn purge_command(right: Option<Right>, timestamps: &[u64]) -> Purge {
    let targets = timestamps.iter().map(|&timestamp| Target { timestamp, sequence: 0 }).collect();
    let nonce = Some(nonce(rand::random(), 0, 0));
    Purge { stream_id: "a/b".into(), partition: 1, targets, nonce, right, unmatched_max: 2, ..Purge::default() }
}

pub fn purge(database: &Database, right: Option<Right>, timestamps: &[u64]) -> Vec<PurgeOutcome> {
    run(database, Kind::Purge(purge_command(right, timestamps))).targets().collect()
}

fn expire(database: &Database, before: u64) -> bool {
    run(database, Kind::Expire(Expire { stream_id: "a/b".into(), before, now: 1_000_000 })).has_more
}

/// Each row's timestamp and signer. Checks the totals on the way.
pub fn held(database: &Arc<Database>) -> Vec<(u64, u8)> {
    let rows = drain(scan(database, Selection::Last { count: usize::MAX, to: Position::LAST }));
    let summary = summarize(database.clone(), key::partition(1, 1)).unwrap();
    assert_eq!((summary.rows, summary.bytes), (rows.len() as u64, 10 * rows.len() as u64));
    rows.iter().map(|row| (row.position.timestamp, row.index.signer[0])).collect()
}

#[test]
fn a_few_expired_rows_are_deleted_one_by_one_and_many_as_a_range() {
    let (_dir, database) = newest_database();
    append(&database, (0..2000).map(|timestamp| by(1, timestamp)).collect());
    let index = database.family(crate::families::INDEX);
    let single_deletions = || database.db.property_int_value_cf(index, "rocksdb.num-deletes-active-mem-table").unwrap();
    for (before, left) in [(3, 1997), (1999, 1)] {
        expire(&database, before);
        assert_eq!((held(&database).len(), single_deletions()), (left, Some(3)));
    }
}

#[test]
fn tombstones_of_either_format_keep_their_rows_out_after_a_restart() {
    let (dir, database) = database();
    let of_stream = |id: &str, timestamp| NewRow { stream_id: id.into(), ..by(1, timestamp) };
    let streams = ["a/old", "a/none", "a/new"];
    append(&database, streams.map(|id| of_stream(id, 1)).into());
    let erase = |id: &str| Kind::Purge(Purge { stream_id: id.into(), ..purge_command(author(1), &[2]) });
    for command in [erase("a/old"), Kind::Open(pb::Open { format: pb::FORMAT }), erase("a/new")] {
        run(&database, command);
    }
    database.flush().unwrap();
    drop(database);
    let database = Database::open(dir.path(), Memory::MIN, Headroom::default(), FaultReporter::default()).unwrap();
    let outcomes = append(&database, streams.map(|id| of_stream(id, 2)).into());
    assert_eq!(outcomes, [RowOutcome::Erased, RowOutcome::Stored, RowOutcome::Erased]);
}

#[test]
fn an_author_erases_only_their_own_and_an_admin_everything() {
    use {PurgeOutcome::*, RowOutcome::*};
    let (_dir, database) = database();
    append(&database, vec![by(1, 5), by(2, 5), by(2, 6)]);
    assert_eq!(purge(&database, None, &[5, 7]), [Forbidden, NotFound]);
    assert_eq!(purge(&database, author(1), &[5, 5, 6, 7]), [Deleted, NotFound, Forbidden, NotFound]);
    assert_eq!(held(&database), [(5, 2), (6, 2)]);
    assert_eq!(append(&database, vec![by(1, 5), by(1, 7), by(3, 5), by(3, 7)]), [Erased, Erased, Stored, Stored]);

    assert_eq!(purge(&database, Some(Right::Everything(Blank {})), &[5, 8]), [Deleted, NotFound]);
    assert_eq!(append(&database, vec![by(4, 5), by(4, 8)]), [Erased, Erased]);
    assert_eq!(held(&database), [(6, 2), (7, 3)]);
}

#[test]
fn how_entries_are_batched_makes_no_difference() {
    let (_dir, database) = database();
    let append = || entry(Kind::Append(Append { rows: vec![by(1, 5)] }));
    let outcomes =
        apply::apply(&database, vec![append(), entry(Kind::Purge(purge_command(author(1), &[5]))), append()]);
    let [_, purged, again] = &outcomes.unwrap()[..] else { panic!("expected three outcomes") };
    assert!(purged.targets().eq([PurgeOutcome::Deleted]) && again.rows().eq([RowOutcome::Erased]));
}

#[test]
fn only_tombstones_that_never_matched_are_evicted() {
    use RowOutcome::*;
    let (_dir, database) = database();
    append(&database, vec![by(1, 1)]);
    purge(&database, author(1), &[1, 2, 3]);
    assert_eq!(append(&database, vec![by(1, 2)]), [Erased]);
    purge(&database, author(1), &[4, 5, 6]);
    assert_eq!(
        append(&database, (1..=6).map(|at| by(1, at)).collect()),
        [Erased, Erased, Stored, Stored, Erased, Erased]
    );
}

#[test]
fn the_expiry_mark_sits_just_past_what_was_removed() {
    use RowOutcome::*;
    let (_dir, database) = database();
    append(&database, vec![by(1, 10), by(1, 20), by(1, 50)]);
    purge(&database, author(1), &[20, u64::MAX - 1]);
    assert!(
        database.has_older(&"a/b".parse().unwrap(), 11).unwrap()
            && !database.has_older(&"a/b".parse().unwrap(), 10).unwrap()
    );
    assert!(!expire(&database, 50));
    assert!(!database.has_older(&"a/b".parse().unwrap(), 50).unwrap());
    assert_eq!(append(&database, vec![by(1, 10), by(1, 20), by(1, 21)]), [Expired, Expired, Stored]);
    assert_eq!(held(&database), [(21, 1), (50, 1)]);

    purge(&database, author(1), &[60]);
    expire(&database, u64::MAX);
    assert_eq!(append(&database, vec![by(1, 60), by(1, 61)]), [Expired, Stored]);
}

#[test]
fn a_large_expiry_goes_in_steps() {
    let (_dir, database) = database();
    let count = REMOVALS_PER_COMMAND_MAX as u64 + 3;
    append(&database, (0..count).map(|at| by(1, at)).collect());
    assert!(expire(&database, count - 1));
    assert_eq!(held(&database).len(), 3);
    assert!(!expire(&database, count - 1));
    assert_eq!(held(&database), [(count - 1, 1)]);
}

#[test]
fn expired_rows_give_their_space_back() {
    let (_dir, database) = database();
    // Compression would shrink anything more regular.
    let noise = || Bytes::from_iter(StdRng::seed_from_u64(1).random_iter::<u8>().take(1 << 20));
    append(&database, (0..4).map(|at| row(at, 0, ContentKind::Opaque, noise())).collect());
    database.flush().unwrap();
    assert!(database.stored_bytes().unwrap() > 4 << 20);
    expire(&database, 3);
    database.reclaim().unwrap();
    assert_eq!(database.stored_bytes().unwrap() >> 20, 1);
}

#[test]
fn a_scrub_whose_compaction_fails_says_so_and_keeps_its_marks() {
    let (dir, database) = newest_database();
    append(&database, vec![by(1, 1), by(1, 2)]);
    database.flush().unwrap();
    purge(&database, author(1), &[1]);
    database.begin_scrub(u64::MAX).unwrap();
    // Whichever number its next file gets, the disk is full for it.
    let names = (1..500).map(|number| dir.path().join(format!("{number:06}.sst")));
    names.for_each(|name| drop(std::os::unix::fs::symlink("/dev/full", name)));
    assert!(database.scrub_step(u64::MAX).is_err());
    assert!(database.has_unscrubbed().unwrap());
}

#[test]
fn a_nonce_is_good_once_until_it_is_forgotten() {
    let (_dir, database) = database();
    let spend = |nonces: &[Nonce]| run(&database, Kind::SpendNonces(SpendNonces { nonces: nonces.into() })).fresh;
    assert_eq!(spend(&[nonce(1, 10, 7), nonce(2, 20, 7), nonce(1, 10, 8)]), [true, true, false]);
    assert_eq!(spend(&[nonce(1, 10, 7), nonce(1, 30, 9)]), [true, false]);

    append(&database, vec![by(1, 5)]);
    let replay = Purge { nonce: Some(nonce(2, 20, 9)), ..purge_command(author(1), &[5]) };
    assert_eq!((run(&database, Kind::Purge(replay)).fresh, held(&database)), (vec![false], vec![(5, 1)]));

    run(&database, Kind::ForgetNonces(ForgetNonces { issued_before: 20 }));
    assert_eq!(spend(&[nonce(1, 10, 9), nonce(2, 20, 9)]), [true, false]);
}

#[test]
fn in_an_outage_the_real_signature_replaces_its_derived_twin() {
    use RowOutcome::*;
    let (_dir, database) = database();
    let copy = |is_derivable| {
        let row = by(1, 5);
        NewRow { index: row.index.clone().map(|index| RowIndex { unverified: true, is_derivable, ..index }), ..row }
    };
    assert_eq!(append(&database, [true, true, false, true].map(copy).into()), [Stored, Duplicate, Replaced, Duplicate]);
}

fn unverified_row(timestamp: u64, is_derivable: bool) -> NewRow {
    let row = by(1, timestamp);
    NewRow { index: row.index.clone().map(|index| RowIndex { unverified: true, is_derivable, ..index }), ..row }
}

#[test]
fn unverified_rows_are_confirmed_removed_or_set_aside_and_counted() {
    use Ruling::*;
    let (dir, database) = database();
    append(&database, (1..=5).map(|timestamp| unverified_row(timestamp, false)).collect());
    let rows = database.unverified("a/b", &[], false).unwrap().rows;
    assert_eq!(database.unverified("a/b", &rows[1].0, false).unwrap().rows, rows[1..]);
    assert_eq!(append(&database, vec![by(1, 3)]), [RowOutcome::Replaced]);

    let verdict = |((key, index), ruling): ((Bytes, RowIndex), Ruling)| RowVerdict {
        key,
        judged: Some(index),
        ruling: ruling.into(),
    };
    let verdicts = rows.iter().cloned().zip([Confirmed, Refused, Refused, Undecidable]).map(verdict).collect();
    run(&database, Kind::Judge(Judge { verdicts }));
    assert_eq!(held(&database), [(1, 1), (3, 1), (4, 1), (5, 1)]);
    assert_eq!(database.unverified("a/b", &[], false).unwrap().rows, rows[4..]);
    assert_eq!(database.unverified("a/b", &[], true).unwrap().rows, rows[3..]);

    let expected = UnverifiedCount { waiting: 1, undecidable: 1 };
    assert_eq!(database.catalog.read().unverified_total(), expected);
    database.flush().unwrap();
    drop(database);
    let database = Database::open(dir.path(), Memory::DEFAULT, Headroom::default(), FaultReporter::default()).unwrap();
    assert_eq!(database.catalog.read().unverified_total(), expected);
    run(&database, Kind::Expire(Expire { stream_id: "a/b".into(), before: 9, now: 9 }));
    assert_eq!(database.catalog.read().unverified().count(), 0);
}

#[test]
fn a_verdict_does_not_reach_a_copy_that_has_replaced_the_one_judged() {
    let (_dir, database) = database();
    append(&database, vec![unverified_row(1, true)]);
    let (key, judged) = database.unverified("a/b", &[], false).unwrap().rows.remove(0);
    assert_eq!(append(&database, vec![unverified_row(1, false)]), [RowOutcome::Replaced]);
    let verdicts = vec![RowVerdict { key, judged: Some(judged), ruling: Ruling::Refused.into() }];
    run(&database, Kind::Judge(Judge { verdicts }));
    assert_eq!(held(&database), [(1, 1)]);
    assert_eq!(database.catalog.read().unverified_total().waiting, 1);
}

#[test]
fn every_change_to_a_streams_rows_gives_it_a_new_version_and_nothing_else_does() {
    let (_dir, database) = database();
    let appending = |row| Kind::Append(Append { rows: vec![row] });
    let altered = |mut row: NewRow, alter: fn(&mut RowIndex)| {
        alter(row.index.as_mut().unwrap());
        row
    };
    let key = |timestamp| key::row(key::partition(1, 1), Position { timestamp, sequence: 0 }, [1; 16]).to_vec().into();
    let commands = [
        appending(by(1, 1)),
        appending(by(1, 1)),
        appending(altered(by(1, 1), |index| index.set_content_kind(ContentKind::Json))),
        appending(NewRow { is_imported: true, ..altered(by(1, 1), |index| index.stored_at = Some(-1)) }),
        appending(NewRow { stream_id: "another/stream".into(), ..by(1, 1) }),
        appending(altered(by(1, 2), |index| index.unverified = true)),
        appending(altered(by(1, 3), |index| index.unverified = true)),
        Kind::Resolve(Resolve { confirmed: vec![key(2)], refused: Vec::new() }),
        Kind::Resolve(Resolve { confirmed: Vec::new(), refused: vec![key(3)] }),
        Kind::SpendNonces(SpendNonces { nonces: vec![nonce(1, 0, 0)] }),
        Kind::Purge(purge_command(author(1), &[2])),
        Kind::Expire(Expire { stream_id: "a/b".into(), before: 9, now: 9 }),
    ];
    let look = || {
        let rows = drain(scan(&database, Selection::Last { count: 9, to: Position::LAST }));
        (rows, crate::Reader::new(database.clone(), "a/b").version())
    };
    let mut changes = 0;
    for (index, command) in (1..).zip(commands) {
        let before = look();
        let id = Some(pb::LogId { index, ..Default::default() });
        apply(&database, vec![pb::LogEntry { id, ..entry(command) }]).unwrap();
        let after = look();
        assert_eq!(before.0 != after.0, before.1 != after.1, "at command {index}");
        changes += usize::from(before.0 != after.0);
    }
    assert_eq!(changes, 9);
}

#[test]
fn a_spooled_row_is_passed_over_only_if_proposing_it_would_change_nothing() {
    let (_dir, database) = database();
    let mut unverified = by(1, 2);
    unverified.index.as_mut().unwrap().unverified = true;
    append(&database, vec![by(1, 1), unverified]);
    let rows = [by(1, 1), NewRow { message: "other bytes".into(), ..by(1, 1) }, by(2, 1), by(1, 2)];
    assert_eq!(rows.map(|row| database.holds_row(&row).unwrap()), [true, false, false, false]);
}
