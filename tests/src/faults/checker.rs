//! Judges what clients saw against the model: each row is absent, then present, then perhaps erased for good, and every
//! answer shows the state at some moment between its request and its end.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

/// Since the run began, on the harness's own clock.
pub type Time = Duration;

/// For a stream's change to be known everywhere although no event tells of it: `chain.access_ttl`, a lagging node, and a
/// member that is frozen or busy meanwhile.
const RESTRICTION_GRACE: Duration = Duration::from_secs(15);

/// The number of a partition in the workload, and a timestamp. No two messages share one, unless the first was erased.
pub type RowId = (usize, u64);

#[derive(Clone, Debug, Default)]
pub struct History {
    pub published: BTreeMap<RowId, Time>,
    /// The timestamps of the published messages that are large enough for a segment or an object.
    pub large: BTreeSet<u64>,
    pub answers: Vec<Answer>,
    pub purges: Vec<Purge>,
    /// While more than one member was lost at once. A message published then may be gone, unless someone saw it.
    pub lossy: Vec<(Time, Time)>,
    /// While a majority may have forgotten entries, which nothing can tell it. Answers may then be out of date, and a message
    /// may get a receipt time on each side of the fork. But once the fork is over, nothing that anyone saw may be missing.
    pub forks: Vec<(Time, Time)>,
    /// The rows of which a relay's altered copy came first, or alone, when they were last read.
    pub displaced: BTreeSet<RowId>,
    /// Rows that one answer gave with several `storedAt`s, each with that answer's start and end.
    pub doubled: Vec<(RowId, Time, Time)>,
    /// Every member's rows and their `storedAt`, once all is quiet.
    pub replicas: Vec<BTreeMap<RowId, u64>>,
    /// Published by someone who may not. An outage lets them in, but only for a while.
    pub forbidden: BTreeSet<RowId>,
    /// When the stream that was public at first became private.
    pub restricted_at: Option<Time>,
    /// While the RPC failed. A stream that was public then stays so.
    pub outages: Vec<(Time, Time)>,
    pub attempts: Vec<Attempt>,
}

/// A read by a stranger, which got a 200 or was refused.
#[derive(Clone, Copy, Debug)]
pub struct Attempt {
    pub member: usize,
    pub start: Time,
    /// Otherwise its stream has always been private.
    pub was_once_public: bool,
    pub is_served: bool,
}

/// A 200 that arrived whole.
#[derive(Clone, Debug)]
pub struct Answer {
    pub member: usize,
    pub start: Time,
    pub end: Time,
    /// The rows that were asked about, both ends included.
    pub span: (RowId, RowId),
    /// As they came, with their `storedAt` if the answer gives it.
    pub rows: Vec<(RowId, Option<u64>)>,
}

#[derive(Clone, Debug)]
pub struct Purge {
    pub row: RowId,
    pub start: Time,
    /// `None` if it got no 200, and so may take effect at any later time, or never.
    pub end: Option<Time>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Anomaly {
    /// Served or called present, and missing at the end.
    Lost,
    /// A 200 lacked a row that an earlier answer had shown.
    ShortOrStale,
    /// Served after its erasure.
    Resurrected,
    TwoStoredAts,
    /// Never published, out of order, or not asked for.
    Phantom,
    /// Published while a majority lived, and never stored.
    Dropped,
    ReplicasDiffer,
    ServedToSomeoneWhoMayNotRead,
    ForbiddenRowStillServed,
    /// An altered copy is served in place of the original, or ahead of it.
    Displaced,
}

impl History {
    /// The rows that were published before `time` and must be stored, but that nobody has seen or purged.
    pub fn unseen(&self, time: Time) -> Vec<RowId> {
        let seen = self.answers.iter().flat_map(|answer| &answer.rows).map(|&(row, _)| row);
        let stored = self.replicas.iter().flat_map(BTreeMap::keys).copied();
        let settled: BTreeSet<RowId> = seen.chain(stored).chain(self.purges.iter().map(|purge| purge.row)).collect();
        let is_owed = |at: Time| at < time && !overlaps(&self.lossy, at, at);
        self.published.iter().filter(|&(row, &at)| is_owed(at) && !settled.contains(row)).map(|(&row, _)| row).collect()
    }

    /// From when the stream that was made private must be refused to strangers.
    pub fn private_from(&self) -> Option<Time> {
        let restricted_at = self.restricted_at?;
        let later = |from: Time, &(start, end): &(Time, Time)| match start < from && end > restricted_at {
            true => from.max(end + RESTRICTION_GRACE),
            false => from,
        };
        Some(self.outages.iter().fold(restricted_at + RESTRICTION_GRACE, later))
    }

    /// The attempts that had to be refused.
    pub fn intrusions(&self) -> impl Iterator<Item = &Attempt> {
        let from = self.private_from().unwrap_or(Time::MAX);
        self.attempts.iter().filter(move |attempt| !attempt.was_once_public || attempt.start > from)
    }

    /// One example of each kind of anomaly, with the count.
    pub fn check(&self) -> BTreeMap<Anomaly, (usize, String)> {
        let mut found = BTreeMap::new();
        let mut report = |anomaly, example: String| found.entry(anomaly).or_insert((0, example)).0 += 1;

        // The final state counts as one last answer from each member.
        let last = |(member, rows): (usize, &BTreeMap<RowId, u64>)| Answer {
            member,
            start: Time::MAX,
            end: Time::MAX,
            span: ((0, 0), (usize::MAX, u64::MAX)),
            rows: rows.iter().map(|(&row, &stored_at)| (row, Some(stored_at))).collect(),
        };
        let last: Vec<Answer> = self.replicas.iter().enumerate().map(last).collect();
        let mut sightings = BTreeMap::<RowId, Vec<(&Answer, Option<Option<u64>>)>>::new();
        for answer in self.answers.iter().chain(&last) {
            let asked = answer.span.0..=answer.span.1;
            let is_real = |(row, _): &(RowId, _)| {
                let is_published = self.published.get(row).is_some_and(|&at| at < answer.end);
                asked.contains(row) && (is_published || self.forbidden.contains(row))
            };
            if !answer.rows.iter().all(is_real) || !answer.rows.is_sorted_by(|a, b| a.0 < b.0) {
                report(Anomaly::Phantom, describe(answer));
            }
            let shown: BTreeMap<_, _> = answer.rows.iter().copied().collect();
            let is_in_fork = overlaps(&self.forks, answer.start, answer.end);
            for (row, _) in self.published.range(asked).filter(|(row, _)| !is_in_fork || shown.contains_key(row)) {
                sightings.entry(*row).or_default().push((answer, shown.get(row).copied()));
            }
        }
        for (&row, sightings) in &sightings {
            if let Some((anomaly, example)) = self.check_row(row, sightings) {
                report(anomaly, format!("row {row:?}: {example}"));
            }
        }
        for &(row, start, end) in &self.doubled {
            // Another message is sent in an erased one's place. A majority that has forgotten the purge holds both.
            let is_purged = self.purges.iter().any(|purge| purge.row == row && purge.end.is_some_and(|at| at < end));
            if !is_purged || !overlaps(&self.forks, start, end) {
                report(Anomaly::TwoStoredAts, format!("row {row:?}, in one answer at {end:.3?}"));
            }
        }
        if !self.replicas.is_empty() {
            for row in self.unseen(Time::MAX) {
                report(Anomaly::Dropped, format!("row {row:?}, published at {:.3?}", self.published[&row]));
            }
        }
        for Attempt { member, start, .. } in self.intrusions().filter(|attempt| attempt.is_served) {
            report(Anomaly::ServedToSomeoneWhoMayNotRead, format!("by member {member} at {start:.3?}"));
        }
        for row in self.replicas.iter().flat_map(BTreeMap::keys).filter(|row| self.forbidden.contains(row)) {
            report(Anomaly::ForbiddenRowStillServed, format!("row {row:?}"));
        }
        for row in self.replicas.iter().take(1).flat_map(BTreeMap::keys).filter(|row| self.displaced.contains(row)) {
            if self.published.get(row).is_some_and(|&at| !overlaps(&self.lossy, at, at)) {
                report(Anomaly::Displaced, format!("row {row:?}"));
            }
        }
        if self.replicas.windows(2).any(|pair| pair[0] != pair[1]) {
            report(
                Anomaly::ReplicasDiffer,
                format!("{:?} rows", Vec::from_iter(self.replicas.iter().map(BTreeMap::len))),
            );
        }
        found
    }

    fn check_row(&self, row: RowId, sightings: &[(&Answer, Option<Option<u64>>)]) -> Option<(Anomaly, String)> {
        let with = |is_present| sightings.iter().filter(move |(_, shown)| shown.is_some() == is_present).map(|it| it.0);
        let first = with(true).min_by_key(|answer| answer.end)?;
        let purges = || self.purges.iter().filter(|purge| purge.row == row);
        let purge_began = purges().map(|purge| purge.start).min();

        let missing = || with(false).filter(|answer| answer.start > first.end);
        if let Some(gap) = missing().find(|answer| purge_began.is_none_or(|began| began > answer.end)) {
            let is_back = with(true).any(|answer| answer.start >= gap.end) || purge_began.is_some();
            let anomaly = if is_back { Anomaly::ShortOrStale } else { Anomaly::Lost };
            return Some((anomaly, format!("in {}, but not in {}", describe(first), describe(gap))));
        }
        let erased = missing().map(|answer| answer.end).chain(purges().filter_map(|purge| purge.end)).min();
        let mut current = with(true).filter(|answer| !overlaps(&self.forks, answer.start, answer.end));
        if let Some((erased, late)) = erased.and_then(|at| Some((at, current.find(|answer| answer.start > at)?))) {
            return Some((Anomaly::Resurrected, format!("erased by {erased:.3?}, but in {}", describe(late))));
        }
        let published = self.published[&row];
        let is_settled = |answer: &Answer| {
            !self.forks.iter().any(|&(from, to)| (from..=to).contains(&published) && answer.start <= to)
        };
        let stored_ats: BTreeSet<u64> = sightings
            .iter()
            .filter(|(answer, _)| is_settled(answer))
            .filter_map(|(_, shown)| shown.flatten())
            .collect();
        (stored_ats.len() > 1).then(|| (Anomaly::TwoStoredAts, format!("{stored_ats:?}")))
    }
}

fn overlaps(periods: &[(Time, Time)], start: Time, end: Time) -> bool {
    periods.iter().any(|&(from, to)| start <= to && end >= from)
}

fn describe(Answer { member, start, end, .. }: &Answer) -> String {
    match *start {
        Time::MAX => format!("the final state of member {member}"),
        _ => format!("the answer of member {member} from {start:.3?} to {end:.3?}"),
    }
}

#[cfg(test)]
mod tests {
    use super::{Anomaly::*, *};

    const ROW: RowId = (0, 7);

    /// Reads are a start, an end, and the row's `storedAt` if they had it. A purge ends at 0 if it got no answer.
    fn anomalies(
        reads: &[(u64, u64, Option<u64>)],
        purge: Option<(u64, u64)>,
        replicas: [Option<u64>; 2],
    ) -> Vec<Anomaly> {
        let time = Time::from_secs;
        let answer = |&(start, end, stored_at): &(u64, u64, Option<u64>)| {
            let rows = Vec::from_iter(stored_at.map(|stored_at| (ROW, Some(stored_at))));
            Answer { member: 0, start: time(start), end: time(end), span: (ROW, ROW), rows }
        };
        let purge = purge.map(|(start, end)| Purge { row: ROW, start: time(start), end: (end > 0).then(|| time(end)) });
        let history = History {
            published: [(ROW, time(1))].into(),
            answers: reads.iter().map(answer).collect(),
            purges: Vec::from_iter(purge),
            replicas: replicas.map(|stored_at| BTreeMap::from_iter(stored_at.map(|it| (ROW, it)))).into(),
            ..History::default()
        };
        history.check().into_keys().collect()
    }

    #[test]
    fn each_anomaly_is_found_and_what_concurrency_allows_is_not() {
        let (kept, gone) = ([Some(5); 2], [None; 2]);
        assert_eq!(anomalies(&[(2, 4, Some(5)), (3, 9, None)], None, kept), []);
        assert_eq!(anomalies(&[(2, 3, Some(5)), (4, 6, None), (5, 8, Some(5))], Some((5, 7)), gone), []);
        assert_eq!(anomalies(&[(2, 3, Some(5)), (8, 9, Some(5))], Some((5, 0)), gone), []);
        assert_eq!(anomalies(&[], Some((5, 6)), gone), []);

        assert_eq!(anomalies(&[(2, 3, Some(5))], None, gone), [Lost]);
        assert_eq!(anomalies(&[(2, 3, Some(5)), (4, 5, None)], None, kept), [ShortOrStale]);
        assert_eq!(anomalies(&[(2, 3, Some(5)), (4, 5, None)], Some((6, 7)), gone), [ShortOrStale]);
        assert_eq!(anomalies(&[(8, 9, Some(5))], Some((5, 7)), gone), [Resurrected]);
        assert_eq!(anomalies(&[(2, 3, Some(5)), (6, 7, None)], Some((5, 0)), kept), [Resurrected]);
        assert_eq!(anomalies(&[(2, 3, Some(6))], None, kept), [TwoStoredAts]);
        assert_eq!(anomalies(&[(0, 0, Some(5))], None, kept), [Phantom]);
        assert_eq!(anomalies(&[], None, gone), [Dropped]);
        assert_eq!(anomalies(&[], None, [Some(5), None]), [ReplicasDiffer]);
    }

    #[test]
    fn a_fork_excuses_old_answers_while_it_lasts_and_no_loss_after_it() {
        let time = Time::from_secs;
        let answer = |(start, stored_at): (u64, Option<u64>)| {
            let rows = Vec::from_iter(stored_at.map(|stored_at| (ROW, Some(stored_at))));
            Answer { member: 0, start: time(start), end: time(start), span: (ROW, ROW), rows }
        };
        let anomalies = |reads: &[(u64, Option<u64>)], is_purged: bool, last: Option<u64>| {
            let history = History {
                published: [(ROW, time(1))].into(),
                answers: reads.iter().copied().map(answer).collect(),
                purges: Vec::from_iter(is_purged.then_some(Purge { row: ROW, start: time(3), end: Some(time(3)) })),
                forks: vec![(time(0), time(10))],
                replicas: vec![BTreeMap::from_iter(last.map(|it| (ROW, it)))],
                ..History::default()
            };
            Vec::from_iter(history.check().into_keys())
        };
        assert_eq!(anomalies(&[(2, Some(5)), (4, None), (6, Some(6))], false, Some(5)), []);
        assert_eq!(anomalies(&[(2, Some(5)), (4, Some(5))], true, None), []);
        assert_eq!(anomalies(&[(2, Some(5))], false, None), [Lost]);
        assert_eq!(anomalies(&[(2, Some(5))], true, Some(5)), [Resurrected]);
        assert_eq!(anomalies(&[(11, Some(6))], false, Some(5)), [TwoStoredAts]);
    }

    #[test]
    fn one_answer_may_give_two_stored_ats_only_while_a_fork_has_undone_a_purge() {
        let time = Time::from_secs;
        let anomalies = |is_purged: bool, at| {
            let history = History {
                purges: Vec::from_iter(is_purged.then_some(Purge { row: ROW, start: time(3), end: Some(time(3)) })),
                forks: vec![(time(0), time(10))],
                doubled: vec![(ROW, time(at), time(at))],
                ..History::default()
            };
            Vec::from_iter(history.check().into_keys())
        };
        assert_eq!(anomalies(true, 5), []);
        for (is_purged, at) in [(false, 5), (true, 2), (true, 11)] {
            assert_eq!(anomalies(is_purged, at), [TwoStoredAts]);
        }
    }

    #[test]
    fn an_altered_copy_may_not_end_up_ahead_of_its_original() {
        let (published, replicas) = ([(ROW, Time::ZERO)].into(), vec![[(ROW, 5)].into()]);
        let history = History { published, replicas, displaced: [ROW].into(), ..History::default() };
        assert_eq!(Vec::from_iter(history.check().into_keys()), [Displaced]);
    }

    #[test]
    fn a_stranger_may_read_only_while_the_news_is_on_its_way() {
        let time = Time::from_secs;
        let is_leak = |start, was_once_public, outages: &[(u64, u64)]| {
            let history = History {
                restricted_at: Some(time(100)),
                outages: outages.iter().map(|&(from, to)| (time(from), time(to))).collect(),
                attempts: vec![Attempt { member: 0, start: time(start), was_once_public, is_served: true }],
                ..History::default()
            };
            history.check().contains_key(&ServedToSomeoneWhoMayNotRead)
        };
        assert!(is_leak(1, false, &[]) && !is_leak(110, true, &[]) && is_leak(120, true, &[]));
        assert!(!is_leak(130, true, &[(110, 120)]) && is_leak(140, true, &[(110, 120)]));
        assert!(is_leak(120, true, &[(50, 60), (118, 125)]));
    }

    #[test]
    fn a_forbidden_row_may_be_served_for_a_while_but_not_in_the_end() {
        let time = Time::from_secs;
        let answer = Answer { member: 0, start: time(1), end: time(2), span: (ROW, ROW), rows: vec![(ROW, Some(5))] };
        let mut history = History { forbidden: [ROW].into(), answers: vec![answer], ..History::default() };
        history.replicas = vec![BTreeMap::new()];
        assert!(history.check().is_empty());
        history.replicas[0].insert(ROW, 5);
        assert_eq!(Vec::from_iter(history.check().into_keys()), [ForbiddenRowStillServed]);
    }
}
