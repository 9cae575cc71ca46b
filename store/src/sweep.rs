//! Frees the parts of segments that neither the log nor a row names. Everything here blocks.

use std::{io, ops::Range};

use pombal_proto::archive::Place;
use prost::Message;
use rocksdb::WriteBatch;

use crate::{
    database::Database,
    families::DEFAULT,
    payload_keys::{self as keys, EXTENT, REMOVAL, SWEPT},
    rocks::to_io,
    segments::range_of,
    view::View,
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sweep {
    /// It leaves alone the segments that the log still names, and so visits most of them once.
    Routine,
    /// For a scrub.
    Thorough,
}

/// What is left of `0..bytes` without `used`.
fn gaps(mut used: Vec<Range<u64>>, bytes: u64) -> Vec<Range<u64>> {
    used.sort_by_key(|range| range.start);
    let mut gaps = Vec::new();
    let mut next = 0;
    for range in used.into_iter().filter(|range| range.start < bytes).chain(std::iter::once(bytes..bytes)) {
        gaps.extend((next < range.start).then_some(next..range.start));
        next = next.max(range.end);
    }
    gaps
}

/// Returns false if the segment has to wait for a view or a checkpoint, of which `oldest_view` gives the lowest log index.
pub fn sweep(
    database: &std::sync::Arc<Database>,
    number: u64,
    how: Sweep,
    oldest_view: impl Fn() -> u64,
) -> io::Result<bool> {
    let (removal_key, swept_key) = (keys::numbered(REMOVAL, number), keys::numbered(SWEPT, number));
    if database.get::<u64>(DEFAULT, &swept_key)? == Some(database.get(DEFAULT, &removal_key)?.unwrap_or(0)) {
        return Ok(true);
    }
    // A row names its payload before the log lets go of it. So looking at the log first, and then at the rows, misses none.
    let segments = database.segments()?;
    let segment = segments.look_at(number)?;
    if how == Sweep::Routine && !segment.logged.is_empty() {
        return Ok(true);
    }
    let view = View::of(database.clone());
    let removal = view.get::<u64>(DEFAULT, &removal_key)?.unwrap_or(0);
    let places: Vec<(_, Place)> = view.extents(&keys::numbered(EXTENT, number))?;
    let is_settled = segment.logged.is_empty() && !segment.is_open;
    let used: Vec<_> = places.iter().map(|(_, place)| range_of(place)).chain(segment.logged).collect();
    let is_wanted = !used.is_empty() || segment.is_newest;
    let gaps = gaps(used, segment.bytes);
    if !gaps.is_empty() {
        // Copies of the rows that a snapshot has replaced are older than the opening.
        if oldest_view() < removal.max(database.opened_at) {
            return Ok(false);
        }
        database.flush_up_to(removal)?;
    }

    let mut batch = WriteBatch::default();
    if !is_wanted {
        segments.remove(number)?;
        [removal_key, swept_key].iter().for_each(|key| batch.delete(key));
    } else {
        if !gaps.is_empty() {
            segments.free(number, &gaps)?;
        }
        if is_settled && !segment.is_newest {
            batch.put(swept_key, removal.encode_to_vec());
        }
    }
    database.db.write_without_wal(batch).map_err(to_io)?;
    Ok(true)
}

#[test]
fn gaps_are_all_that_is_not_used() {
    assert_eq!(gaps(vec![30..40, 0..10, 30..40, 50..60, 70..80], 65), [10..30, 40..50, 60..65]);
    assert_eq!(gaps(vec![5..10, 10..20], 15), std::slice::from_ref(&(0..5)));
    assert_eq!(gaps(Vec::new(), 0), []);
}
