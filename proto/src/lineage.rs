//! Whether two members have applied the same log.
//!
//! Raft assumes that no disk ever goes back in time. When an old data folder is put back, a majority can forget entries
//! that were committed, and commit others at the same indexes. The history has then *forked*. To notice that, each member
//! records who wrote each run of the entries that it has applied.

use crate::archive::{Epoch, Lineage, LogEntry, LogId, log_entry::Payload};

/// Part of the format. A member that has been away for longer than this cannot be compared.
const EPOCHS_MAX: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HistoryMatch {
    /// One has applied all that the other has, as far as either remembers.
    Same,
    Forked,
    /// A partial lineage does not reach back far enough. The whole one would tell.
    Unknown,
}

impl Epoch {
    /// Only commands have an origin.
    fn includes(&self, id: LogId, origin: Option<u64>) -> bool {
        (self.term, self.leader) == (id.term, id.leader) && origin.is_none_or(|origin| origin == self.origin)
    }
}

fn origin_of(entry: &LogEntry) -> Option<u64> {
    matches!(entry.payload, Some(Payload::Command(_))).then_some(entry.origin)
}

impl crate::archive::Progress {
    /// Of the last entry that has been applied, or zero.
    pub fn log_index(&self) -> u64 {
        self.applied.map_or(0, |id| id.index)
    }
}

impl Lineage {
    /// The epoch that `entry` begins, if it is applied after one of `last`.
    pub fn epoch_begun_by(last: Option<&Epoch>, entry: &LogEntry) -> Option<Epoch> {
        let id = entry.id?;
        let is_new = last.is_none_or(|last| !last.includes(id, origin_of(entry)));
        is_new.then_some(Epoch { first_index: id.index, term: id.term, leader: id.leader, origin: entry.origin })
    }

    pub fn push(&mut self, epoch: Epoch) {
        self.epochs.push(epoch);
        self.epochs.drain(..self.epochs.len().saturating_sub(EPOCHS_MAX));
    }

    /// With only its newest epochs.
    pub fn newest(&self, count: usize) -> Lineage {
        let skipped = self.epochs.len().saturating_sub(count);
        Lineage { epochs: self.epochs[skipped..].to_vec(), applied: self.applied, is_partial: skipped > 0 }
    }

    fn epoch_at(&self, index: u64) -> Option<&Epoch> {
        self.epochs[..self.epochs.partition_point(|epoch| epoch.first_index <= index)].last()
    }

    pub fn kinship(&self, other: &Lineage) -> HistoryMatch {
        let index = self.applied.min(other.applied);
        match (self.epoch_at(index), other.epoch_at(index)) {
            (Some(ours), Some(theirs)) if ours != theirs => HistoryMatch::Forked,
            (None, Some(_)) if self.is_partial => HistoryMatch::Unknown,
            (Some(_), None) if other.is_partial => HistoryMatch::Unknown,
            _ => HistoryMatch::Same,
        }
    }

    /// Whether another entry has been applied at the index of `id`.
    pub fn contradicts_id(&self, id: LogId) -> bool {
        self.contradicts(id, None)
    }

    pub fn contradicts_entry(&self, entry: &LogEntry) -> bool {
        entry.id.is_some_and(|id| self.contradicts(id, origin_of(entry)))
    }

    fn contradicts(&self, id: LogId, origin: Option<u64>) -> bool {
        id.index <= self.applied && self.epoch_at(id.index).is_some_and(|epoch| !epoch.includes(id, origin))
    }
}

#[cfg(test)]
mod tests {
    use proptest::{
        collection::vec,
        prelude::*,
        test_runner::{Config, RngSeed},
    };

    use super::*;
    use crate::archive::{Blank, Command};

    /// Each leadership is a term, an origin and a number of commands, which follow a blank entry.
    fn log(leaderships: &[(u64, u64, usize)]) -> Vec<LogEntry> {
        let entries = leaderships.iter().flat_map(|&(term, origin, commands)| {
            let command = (term, origin, Payload::Command(Command::default()));
            [(term, 0, Payload::Blank(Blank {}))].into_iter().chain(std::iter::repeat_n(command, commands))
        });
        let entry = |(index, (term, origin, payload))| LogEntry {
            id: Some(LogId { term, leader: 1, index }),
            origin,
            payload: Some(payload),
            format: 2,
        };
        (1..).zip(entries).map(entry).collect()
    }

    fn lineage(entries: &[LogEntry]) -> Lineage {
        let mut lineage = Lineage { applied: entries.len() as u64, ..Lineage::default() };
        for entry in entries {
            Lineage::epoch_begun_by(lineage.epochs.last(), entry).into_iter().for_each(|epoch| lineage.push(epoch));
        }
        lineage
    }

    #[test]
    fn two_logs_have_forked_exactly_if_neither_begins_with_the_other() {
        let config = Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::with_cases(500) };
        proptest!(config, |(shared in vec(0..3usize, 1..6), lost in 0..3usize, ours in vec(0..3usize, 0..4), theirs in vec(0..3usize, 0..4))| {
            // Both sides go on in the same terms under the same leader, as after an old folder was put back.
            let side = |rest: &[usize], process: u64| {
                let origin = |term| if term > shared.len() as u64 { process + term } else { term };
                Vec::from_iter((1..).zip(shared.iter().chain(rest)).map(|(term, &count)| (term, origin(term), count)))
            };
            let mut ours = side(&ours, 100);
            ours[shared.len() - 1].2 += lost;
            let [ours, theirs] = [ours, side(&theirs, 200)].map(|leaderships| log(&leaderships));
            let has_forked = ours.iter().zip(&theirs).any(|(one, other)| one != other);
            let last = ours.len().min(theirs.len()) - 1;
            let [our_lineage, their_lineage] = [&ours, &theirs].map(|entries| lineage(entries));
            prop_assert_eq!(theirs.iter().any(|entry| our_lineage.contradicts_entry(entry)), has_forked);
            // Blank entries can be alike on both sides, so a fork may show only with the next command.
            if !has_forked || ours[last] != theirs[last] {
                let expected = if has_forked { HistoryMatch::Forked } else { HistoryMatch::Same };
                prop_assert_eq!(our_lineage.kinship(&their_lineage), expected);
                prop_assert!([expected, HistoryMatch::Unknown].contains(&our_lineage.kinship(&their_lineage.newest(1))));
            }
        });
    }

    #[test]
    fn a_partial_lineage_says_when_it_cannot_tell() {
        let (short, long) = (lineage(&log(&[(1, 7, 5)])), lineage(&log(&[(1, 7, 2), (2, 8, 9), (3, 9, 1)])));
        assert_eq!(short.kinship(&long.newest(2)), HistoryMatch::Unknown);
        assert_eq!(short.kinship(&long), HistoryMatch::Forked);
        assert_eq!(Lineage::default().kinship(&long.newest(2)), HistoryMatch::Same);
    }
}
