//! When a stream's history is fetched from its other providers, and which reads wait for that.
//!
//! Each *round* reads what every source has gained since it was last read. So the first fetch, the one after a time without
//! listeners and the rare comparison are the same work, and differ only in when they are due.

use std::time::Duration;

use pombal_proto::archive::{Backfill, StreamFacts};

use super::read::{Access, access};

/// An old node shows a message up to two seconds after it came.
const SETTLING_MILLIS: u64 = 3000;
/// How long after an assignment reads may be refused. A source that is slower than this must not close the stream.
pub const HOLD_MAX: Duration = Duration::from_secs(300);

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    pub is_enabled: bool,
    pub compare_interval: Duration,
}

/// Whether other providers serve the stream without a signature. We have no key that could give one.
pub fn is_fetchable(stream: &str, facts: &StreamFacts, now_millis: u64) -> bool {
    access(stream, facts, true, now_millis / 1000) == Access::Anyone
}

/// When a round is due because the last one may have missed something. `listening_since` is when the members' last time
/// without listeners ended.
pub fn catching_up_at(backfill: &Backfill, partitions: u32, listening_since: u64) -> Option<u64> {
    let settled = listening_since.saturating_add(SETTLING_MILLIS);
    match backfill.round_at {
        0 => Some(0),
        _ if partitions > backfill.partitions => Some(0),
        round_at if backfill.is_provisional => Some(round_at.saturating_add(SETTLING_MILLIS)),
        round_at => (round_at < settled).then_some(settled),
    }
}

pub fn next_round_at(backfill: &Backfill, partitions: u32, listening_since: u64, settings: &Settings) -> u64 {
    let interval = settings.compare_interval.as_millis().try_into().unwrap_or(u64::MAX);
    catching_up_at(backfill, partitions, listening_since).unwrap_or(backfill.round_at.saturating_add(interval))
}

/// How much of an assigned stream's history is here.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum History {
    /// All that its other providers had.
    Complete,
    Fetching,
    /// The fetch is held up, for this reason.
    Incomplete(String),
    /// What has come since it was assigned, at this time if that is known.
    Private(Option<u64>),
}

impl History {
    pub const LABELS: [&str; 4] = ["complete", "fetching", "incomplete", "private"];

    /// `listening_since` is zero while some partition may have no listener.
    pub fn of(stream: &str, facts: &StreamFacts, backfill: &Backfill, listening_since: u64, now: u64) -> History {
        if !is_fetchable(stream, facts, now) {
            return History::Private(Some(backfill.assigned_at).filter(|&at| at != 0));
        }
        if !backfill.obstacle.is_empty() {
            return History::Incomplete(backfill.obstacle.clone());
        }
        let listening_since = if listening_since == 0 { u64::MAX } else { listening_since };
        match backfill.unread().min_by_key(|source| !source.failure.is_empty()) {
            Some(source) if !source.failure.is_empty() => {
                History::Incomplete(format!("provider 0x{}: {}", hex::encode(&source.provider), source.failure))
            }
            None if catching_up_at(backfill, 0, listening_since).is_none() => History::Complete,
            _ => History::Fetching,
        }
    }

    pub fn label(&self) -> &'static str {
        History::LABELS[match self {
            History::Complete => 0,
            History::Fetching => 1,
            History::Incomplete(_) => 2,
            History::Private(_) => 3,
        }]
    }
}

/// Which reads of one partition may be answered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Coverage {
    /// Those that need no row dated before this. Zero is all of them.
    From(u64),
    /// It is not known yet whether the stream has another provider.
    Unknown,
}

/// Only a stream's first fetch keeps reads waiting, and only for the sources that answer.
pub fn coverage(backfill: &Backfill, partition: u32, now: u64) -> Coverage {
    let has_waited_enough =
        backfill.assigned_at != 0 && Duration::from_millis(now.saturating_sub(backfill.assigned_at)) > HOLD_MAX;
    if backfill.assigned_in == 0 || has_waited_enough || !backfill.obstacle.is_empty() {
        return Coverage::From(0);
    }
    if backfill.round_at == 0 {
        return Coverage::Unknown;
    }
    let awaited = backfill.sources.iter().filter(|source| source.fetched_at == 0 && source.failure.is_empty());
    let cursors = awaited.map(|source| source.cursors.get(partition as usize).copied().unwrap_or(u64::MAX));
    Coverage::From(cursors.max().filter(|_| partition < backfill.partitions).unwrap_or(0))
}

#[cfg(test)]
mod tests {
    use pombal_proto::archive::SourceProgress;

    use super::*;

    const NOW: u64 = 1_789_000_000_000;

    fn round(sources: &[SourceProgress]) -> Backfill {
        let sources = sources.to_vec();
        Backfill { assigned_in: 9, assigned_at: NOW, round_at: NOW, partitions: 2, sources, ..Backfill::default() }
    }

    fn source(fetched_at: u64, cursors: &[u64], failure: &str) -> SourceProgress {
        let provider = vec![0xab].into();
        SourceProgress { provider, fetched_at, pass_at: 0, cursors: cursors.into(), failure: failure.into() }
    }

    #[test]
    fn a_round_is_due_at_first_after_a_break_and_otherwise_rarely() {
        let settings = Settings { is_enabled: true, compare_interval: Duration::from_secs(100) };
        for (backfill, partitions, listening_since, expected) in [
            (Backfill::default(), 2, 0, 0),
            (round(&[]), 3, 0, 0),
            (Backfill { is_provisional: true, ..round(&[]) }, 2, 0, NOW + 3000),
            (round(&[]), 2, NOW + 50_000, NOW + 53_000),
            (round(&[]), 2, NOW - 1000, NOW + 2000),
            (round(&[]), 2, NOW - 3000, NOW + 100_000),
        ] {
            assert_eq!(next_round_at(&backfill, partitions, listening_since, &settings), expected, "{backfill:?}");
        }
    }

    #[test]
    fn reads_wait_for_the_slowest_source_that_answers_and_not_for_ever() {
        use Coverage::*;
        let reading = [source(0, &[50, 0], ""), source(0, &[70, 0], ""), source(0, &[], "it stalls")];
        for (backfill, now, expected) in [
            (Backfill { assigned_in: 9, ..Backfill::default() }, NOW, [Unknown; 3]),
            (Backfill::default(), NOW, [From(0); 3]),
            (round(&[]), NOW, [From(0); 3]),
            (round(&[source(0, &[], "")]), NOW, [From(u64::MAX), From(u64::MAX), From(0)]),
            (round(&reading), NOW + 300_000, [From(70), From(0), From(0)]),
            (round(&reading), NOW + 300_001, [From(0); 3]),
            (Backfill { obstacle: "no".into(), ..round(&reading) }, NOW, [From(0); 3]),
            (round(&[source(NOW - 1, &[70, 70], "")]), NOW, [From(0); 3]),
        ] {
            assert_eq!([0, 1, 2].map(|partition| coverage(&backfill, partition, now)), expected, "{backfill:?}");
        }
    }

    #[test]
    fn history_is_complete_only_when_nothing_can_be_missing() {
        use History::*;
        let private = StreamFacts { exists: true, ..StreamFacts::default() };
        let public = StreamFacts { public_subscribe_until: u64::MAX, ..private.clone() };
        let [done, busy, failed] = [source(NOW, &[], ""), source(0, &[5], ""), source(0, &[], "it stalls")];
        for (stream, facts, backfill, listening_since, expected) in [
            ("a/b", &public, round(std::slice::from_ref(&done)), 1, Complete),
            ("a/b", &public, round(&[]), 0, Fetching),
            ("a/b", &public, round(&[]), NOW, Fetching),
            ("a/b", &public, Backfill::default(), 1, Fetching),
            ("a/b", &public, round(&[failed.clone(), busy]), 1, Fetching),
            ("a/b", &public, round(&[done, failed]), 1, Incomplete("provider 0xab: it stalls".into())),
            ("a/b", &private, round(&[]), 1, Private(Some(NOW))),
            ("a/b", &private, Backfill::default(), 1, Private(None)),
            ("a/b-3", &private, round(&[]), 1, Complete),
        ] {
            assert_eq!(History::of(stream, facts, &backfill, listening_since, NOW), expected, "{backfill:?}");
        }
    }
}
