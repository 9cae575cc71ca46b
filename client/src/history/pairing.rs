//! Compares two answers to one question, and says which rows can be taken.
//!
//! An old node may cut an answer short and still end it properly. So only rows on which both answers agree are taken,
//! and the next question starts where they end. A window is done only when both answers are empty.
//!
//! Nor are its rows always in order. It answers bucket by bucket, starting with the one in which the question starts,
//! and a row from a clock that runs ahead lies in the bucket before its time. So questions overlap.

use crate::answer::{Answer, Line, Place};

/// How far ahead a publisher's clock may have been.
pub const OVERLAP_MILLIS: i64 = 600_000;

#[derive(Debug, PartialEq)]
pub enum PageAgreement {
    /// Take these rows, some of which may have come before, and ask again from `next`.
    Rows {
        rows: Vec<Line>,
        next: Place,
    },
    /// There is nothing from the start of the question to the end of the window.
    Nothing,
    Unsure,
}

/// Old nodes fail on a sequence number that has more than 32 bits.
pub fn after((timestamp, sequence): Place) -> Place {
    if sequence < i32::MAX.into() { (timestamp, sequence + 1) } else { (timestamp.saturating_add(1), 0) }
}

/// `twin` answers the same question, which starts at `from`. Its format is `metadata`, or else that of `raw`.
///
/// With `is_lenient`, broken answers may move the start by less than the overlap, or dense history would never pass.
pub fn compare(from: Place, raw: &Answer, twin: &Answer, is_lenient: bool) -> PageAgreement {
    let agrees = |(one, other): &(&Line, &Line)| {
        let is_alike = one.publisher.is_empty() || (one.place, &one.publisher) == (other.place, &other.publisher);
        is_alike && (other.message.is_empty() || one.message == other.message)
    };
    let agreed: Vec<_> = raw.lines.iter().zip(&twin.lines).take_while(agrees).collect();
    let rests = [raw, twin].map(|answer| (&answer.lines[agreed.len()..], answer.seems_whole));
    let Some(last) = agreed.last().map(|(_, twin)| twin.place) else {
        let is_empty = rests.iter().all(|&(rest, seems_whole)| seems_whole && rest.is_empty());
        return if is_empty { PageAgreement::Nothing } else { PageAgreement::Unsure };
    };
    let unsettled =
        rests.iter().flat_map(|(rest, _)| *rest).map(|line| line.place).filter(|&place| place >= from).min();
    let reached = unsettled.map_or(last, |place| place.min(last));
    let may_creep = is_lenient || rests.iter().all(|&(_, seems_whole)| seems_whole);
    // Rows that share a place may have been cut apart.
    let has_passed =
        unsettled.is_none_or(|place| place > last) && rests.iter().all(|(rest, whole)| *whole || !rest.is_empty());
    let next = match (reached.0.saturating_sub(OVERLAP_MILLIS), 0) {
        overlapping if overlapping > from => overlapping,
        _ if may_creep && reached > from => reached,
        _ if may_creep && has_passed => after(from),
        _ => return PageAgreement::Unsure,
    };
    let row = |(raw, twin): (&Line, &Line)| Line { message: raw.message.clone(), ..twin.clone() };
    PageAgreement::Rows { rows: agreed.into_iter().map(row).collect(), next }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::{collection::vec, option, prelude::*, sample::Index, test_runner::RngSeed};

    use super::*;

    /// Where each of two answers is cut, if it is, and which of them then lies about its end. So if both are cut, at least
    /// one transfer breaks.
    fn cuts() -> impl Strategy<Value = ([Option<Index>; 2], usize)> {
        ([option::of(any::<Index>()), option::of(any::<Index>())], 0..2usize)
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 500, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn answers_that_are_cut_at_random_still_give_every_row_with_its_own_stamp(
            rows in vec(((0..8i64, 0..2i64), 0..2u8), 30),
            cuts in vec(cuts(), 60),
        ) {
            let line = |(number, (place, publisher)): (u8, (Place, u8))| {
                Line { place, publisher: vec![publisher], message: vec![number].into(), stored_at: Some(number.into()), size: None }
            };
            let mut lines: Vec<Line> = (0..).zip(rows).map(line).collect();
            lines.sort_by_key(|line| line.place);
            let mut taken = BTreeSet::new();
            let mut from = (0, 0);
            for (cuts, liar) in cuts.into_iter().chain(std::iter::repeat(([None; 2], 0))) {
                let rest: Vec<Line> = lines.iter().filter(|line| line.place >= from).cloned().collect();
                let answer = |which: usize| match cuts[which] {
                    Some(cut) => Answer { lines: rest[..cut.index(rest.len() + 1)].to_vec(), seems_whole: which == liar, bytes: 0 },
                    None => Answer { lines: rest.clone(), seems_whole: true, bytes: 0 },
                };
                match compare(from, &answer(0), &answer(1), true) {
                    PageAgreement::Rows { rows, next } => {
                        taken.extend(rows.into_iter().map(|row| (row.message, row.stored_at)));
                        from = next;
                    }
                    PageAgreement::Nothing => break,
                    PageAgreement::Unsure => {}
                }
            }
            prop_assert_eq!(taken, lines.into_iter().map(|it| (it.message, it.stored_at)).collect::<BTreeSet<_>>());
        }
    }

    #[test]
    fn no_stamp_is_shifted_and_no_row_is_passed_over() {
        let line = |at| Line { place: (at, 0), publisher: vec![1], stored_at: Some(at), ..Line::default() };
        let answer =
            |places: &[i64]| Answer { lines: places.iter().copied().map(line).collect(), seems_whole: true, bytes: 0 };
        let far = 2 * OVERLAP_MILLIS;
        for (raw, twin, expected) in [
            (&[1, 2, 4][..], &[1, 2, 3, 4][..], Some((&[1, 2][..], 2))),
            (&[4], &[3, 4], None),
            (&[1, 5, 3, 4], &[1, 5, 3, 4], Some((&[1, 5, 3, 4], 4))),
            (&[1, 5], &[1, 5, 3, 4], Some((&[1, 5], 3))),
            (&[1, far], &[1, far], Some((&[1, far], OVERLAP_MILLIS))),
        ] {
            let found = match compare((0, 0), &answer(raw), &answer(twin), false) {
                PageAgreement::Rows { rows, next } => {
                    Some((rows.iter().flat_map(|row| row.stored_at).collect(), next.0))
                }
                _ => None,
            };
            assert_eq!(found, expected.map(|(stamps, next)| (stamps.to_vec(), next)), "{raw:?} {twin:?}");
        }
        assert_eq!([after((5, 1)), after((5, i32::MAX.into()))], [(5, 2), (6, 0)]);
    }
}
