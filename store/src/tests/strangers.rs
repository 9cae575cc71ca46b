//! What anyone can make the store do is bounded.

use pombal_proto::archive::{Blank, Purge, PurgeOutcome, purge::Right};

use super::{removal::*, *};
use crate::limits::ROWS_EXAMINED_PER_COMMAND_MAX;

fn admin() -> Option<Right> {
    Some(Right::Everything(Blank {}))
}

#[test]
fn the_catalog_keeps_no_part_of_the_buffer_that_a_command_came_in() {
    let (_dir, database) = newest_database();
    let buffer = Bytes::from(vec![7; 1 << 20]);
    let facts = StreamFacts { assigned: true, gate: buffer.slice(..20), ..StreamFacts::default() };
    let streams = vec![StreamUpdate { stream_id: "a/b".into(), facts: Some(facts) }];
    run(&database, Kind::CatalogUpdate(CatalogUpdate { streams, ..CatalogUpdate::default() }));
    assert_eq!(database.catalog.read().facts("a/b").unwrap().gate, [7; 20][..]);
    assert!(buffer.is_unique());
}

#[test]
fn one_command_looks_at_few_rows_however_crowded_its_targets_are() {
    let (_dir, database) = newest_database();
    let crowd = 2 * ROWS_EXAMINED_PER_COMMAND_MAX + 10;
    let stranger = |number: usize| NewRow { digest: (number as u128).to_le_bytes().to_vec().into(), ..by(1, 5) };
    append(&database, (0..crowd).map(stranger).collect());
    assert_eq!(append(&database, vec![by(2, 5)]), [RowOutcome::Stored], "a crowd keeps no honest row out");

    let repeated = run(&database, Kind::Purge(purge_command(author(3), &[5; 100])));
    assert!(repeated.go_on_at.iter().all(|digest| !digest.is_empty()), "it walked the whole position");

    let mut purge = purge_command(author(1), &[5]);
    let mut removed = Vec::new();
    while purge.start_at.first().is_none_or(|digest| !digest.is_empty()) {
        let outcome = run(&database, Kind::Purge(purge.clone()));
        removed.push(outcome.removed_rows as usize);
        purge.start_at = outcome.go_on_at;
    }
    assert!(removed.len() == 3 && removed.iter().all(|&rows| rows <= ROWS_EXAMINED_PER_COMMAND_MAX), "{removed:?}");
    assert_eq!(held(&database), [(5, 2)]);
}

#[test]
fn an_admins_unmatched_tombstones_are_capped_counted_and_never_far_ahead() {
    use RowOutcome::*;
    let (_dir, database) = newest_database();
    let used = || database.catalog.read().totals("a/b").used_bytes() / pombal_proto::limits::TOMBSTONE_BYTES;
    purge(&database, admin(), &[1, 2, 3]);
    assert_eq!(used(), 2);
    // An author cannot push them out.
    purge(&database, author(9), &[11, 12, 13]);
    assert_eq!(used(), 4);

    append(&database, vec![by(1, 101)]);
    let ahead = Purge { latest: Some(100), ..purge_command(admin(), &[101, 102]) };
    assert!(run(&database, Kind::Purge(ahead)).targets().eq([PurgeOutcome::Deleted, PurgeOutcome::NotFound]));
    assert_eq!(used(), 5);
    let rows = [1, 2, 3, 101, 102].map(|timestamp| by(1, timestamp));
    assert_eq!(append(&database, rows.into()), [Stored, Erased, Erased, Erased, Stored]);
}
