//! How long rows are kept. A row's age goes by its publisher's timestamp.

use std::time::Duration;

use pombal_proto::archive::CatalogEntry;

use super::model::Role;

const DAY_MILLIS: f64 = 86_400_000.0;
/// The owner renews an admin stream's artifacts on this assumption.
const ADMIN_DEFAULT_DAYS: f64 = 365.0;

#[derive(Clone, Copy, Debug)]
pub struct Retention {
    pub default_days: u32,
    pub max_days: u32,
    /// How long a stream's rows outlive its deletion.
    pub deleted_grace: Duration,
}

impl Retention {
    /// An admin stream has no cap, since its owner times renewals by its own value.
    pub fn days(&self, stream: &str, storage_days: Option<f64>) -> f64 {
        let days = match Role::of(stream) {
            Some(Role::Admin) => storage_days.unwrap_or(ADMIN_DEFAULT_DAYS),
            _ => storage_days.unwrap_or(self.default_days.into()).min(self.max_days.into()),
        };
        days.max(1.0)
    }

    /// Rows dated before this have expired.
    pub fn cutoff(&self, stream: &str, storage_days: Option<f64>, now_millis: u64) -> u64 {
        now_millis.saturating_sub((self.days(stream, storage_days) * DAY_MILLIS).ceil() as u64)
    }

    pub fn has_grace_ended(&self, missing_since: u64, now_millis: u64) -> bool {
        Duration::from_millis(now_millis.saturating_sub(missing_since)) >= self.deleted_grace
    }
}

pub fn seems_deleted(entry: &CatalogEntry) -> bool {
    entry.missing_since != 0 || entry.facts.as_ref().is_some_and(|facts| !facts.exists)
}

/// How many streams that seem deleted are kept until the operator confirms it: all of them, or none. When so many go at
/// once, a wrong RPC or registry is likelier than that their owners meant it. Give each stream with its number of rows.
pub fn held_streams<'a>(streams: impl Iterator<Item = (&'a CatalogEntry, u64)>) -> usize {
    let with_rows = streams.filter(|(_, rows)| *rows > 0);
    let (all, deleted) =
        with_rows.fold((0, 0), |(all, deleted), (entry, _)| (all + 1, deleted + usize::from(seems_deleted(entry))));
    let is_suspect = (deleted >= 2 && deleted * 2 > all) || (deleted >= 20 && deleted * 10 > all);
    if is_suspect { deleted } else { 0 }
}

/// "Now", for removing things: a clock that runs ahead, ours or the chain's, cannot wipe history on its own.
pub fn cautious_now(clock_millis: u64, head_seconds: u64) -> u64 {
    clock_millis.min(head_seconds.saturating_mul(1000))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn many_deletions_at_once_are_held() {
        let [there, gone] = [0, 1].map(|missing_since| CatalogEntry { missing_since, ..CatalogEntry::default() });
        for (deleted, all, expected) in [(1, 1, 0), (2, 4, 0), (3, 4, 3), (19, 100, 0), (20, 200, 0), (21, 200, 21)] {
            let streams = (0..all).map(|number| (if number < deleted { &gone } else { &there }, 5));
            // Streams without rows count on neither side.
            let empty = [(&gone, 0), (&there, 0), (&there, 0), (&there, 0)];
            assert_eq!(held_streams(streams.chain(empty)), expected, "{deleted} of {all}");
        }
    }

    #[test]
    fn periods() {
        let retention = Retention { default_days: 180, max_days: 365, deleted_grace: Duration::from_secs(7) };
        let now = 20_000 * DAY_MILLIS as u64;
        for (stream, storage_days, days) in [
            ("a/b-1", None, 180.0),
            ("a/b-1", Some(30.0), 30.0),
            ("a/b-1", Some(1.5), 1.5),
            ("a/b-1", Some(0.0), 1.0),
            ("a/b-1", Some(-5.0), 1.0),
            ("a/b-1", Some(3650.0), 365.0),
            ("a/b-1", Some(f64::MAX), 365.0),
            ("a/b-3", Some(f64::MAX), 20_000.0),
            ("a/b-3", None, 365.0),
            ("a/b-3", Some(3650.0), 3650.0),
            ("a/b-3", Some(0.0), 1.0),
            ("a/b-3", Some(1e300), 20_000.0),
        ] {
            assert_eq!(
                (now - retention.cutoff(stream, storage_days, now)) as f64 / DAY_MILLIS,
                days,
                "{stream} {storage_days:?}"
            );
        }
        assert_eq!([0, 7999, 8000].map(|now| retention.has_grace_ended(1000, now)), [false, false, true]);
        assert_eq!([cautious_now(5000, 9), cautious_now(9000, 5)], [5000, 5000]);
    }
}
