//! What may be believed of two answers to one question.
//!
//! An old node may cut an answer short and still end it properly. So only rows on which both answers agree are taken,
//! and the next question starts where they end. A window is done only when both answers are empty.

use pombal_proto::archive::ExportedRow;

use super::answer::{Answer, Line, Place};

#[derive(Debug, PartialEq)]
pub enum Belief {
    /// Take these rows, and ask again from `next`.
    Rows {
        rows: Vec<ExportedRow>,
        next: Place,
    },
    /// There is nothing from the start of the question to the end of the window.
    Nothing,
    Unsure,
}

/// `twin` is the same question in the `metadata` format, or in `raw` again. Both leave out what is before the question.
pub fn believe(raw: &Answer, twin: &Answer) -> Belief {
    let agrees = |(one, other): &(&Line, &Line)| {
        let is_alike = one.publisher.is_empty() || (one.place, &one.publisher) == (other.place, &other.publisher);
        is_alike && (other.message.is_empty() || one.message == other.message)
    };
    let agreed: Vec<_> = raw.lines.iter().zip(&twin.lines).take_while(agrees).collect();
    let is_whole = [raw, twin].iter().all(|it| it.seems_whole && it.lines.len() == agreed.len());
    if !agreed.is_sorted_by_key(|(_, twin)| twin.place) {
        return Belief::Unsure;
    }
    let Some(last) = agreed.last().map(|(_, twin)| twin.place) else {
        return if is_whole { Belief::Nothing } else { Belief::Unsure };
    };
    // Rows that share the last place may have been cut apart, so they wait until they are first in an answer.
    let earlier = agreed.iter().take_while(|(_, twin)| twin.place < last).count();
    let has_passed = |it: &Answer| it.lines.get(agreed.len()).map_or(it.seems_whole, |next| next.place > last);
    let (count, next) = match earlier {
        0 if has_passed(raw) && has_passed(twin) => (agreed.len(), (last.0, last.1 + 1)),
        0 => return Belief::Unsure,
        _ => (earlier, last),
    };
    let row = |(raw, twin): &(&Line, &Line)| ExportedRow {
        message: raw.message.clone(),
        stored_at: twin.stored_at,
        unverified: false,
    };
    Belief::Rows { rows: agreed[..count].iter().map(row).collect(), next }
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng, rngs::StdRng};

    use super::*;

    #[test]
    fn answers_that_are_cut_at_random_still_give_every_row_once_with_its_own_stamp() {
        let seed = std::env::var("SEED").map_or(1, |seed| seed.parse().unwrap());
        println!("SEED={seed}");
        let mut rng = StdRng::seed_from_u64(seed);
        for _ in 0..500 {
            let mut line = |number: u8| {
                let (place, publisher) =
                    ((rng.random_range(0..8), rng.random_range(0..2)), vec![rng.random_range(0..2)]);
                Line { place, publisher, message: vec![number].into(), stored_at: Some(number.into()) }
            };
            let mut lines: Vec<Line> = (0..30).map(&mut line).collect();
            lines.sort_by_key(|line| line.place);
            let (mut taken, mut from) = (Vec::new(), (0, 0));
            loop {
                let rest: Vec<Line> = lines.iter().filter(|line| line.place >= from).cloned().collect();
                let mut answers = [(); 2].map(|()| Answer { lines: rest.clone(), seems_whole: true });
                // One may lie about its end. If both are cut, at least one transfer breaks.
                let liar = rng.random_range(0..2);
                for (index, answer) in answers.iter_mut().enumerate() {
                    if rng.random() {
                        answer.lines.truncate(rng.random_range(0..=rest.len()));
                        answer.seems_whole = index == liar;
                    }
                }
                match believe(&answers[0], &answers[1]) {
                    Belief::Rows { rows, next } => {
                        taken.extend(rows);
                        from = next;
                    }
                    Belief::Nothing => break,
                    Belief::Unsure => {}
                }
            }
            let expected = lines.iter().map(|it| (&it.message, it.stored_at));
            assert!(taken.iter().map(|row| (&row.message, row.stored_at)).eq(expected));
        }
    }

    #[test]
    fn a_row_that_one_answer_lacks_shifts_no_stamp() {
        let line = |at| Line { place: (at, 0), publisher: vec![1], stored_at: Some(at), ..Line::default() };
        let answer = |places: &[i64]| Answer { lines: places.iter().copied().map(line).collect(), seems_whole: true };
        let first = ExportedRow { stored_at: Some(1), ..Default::default() };
        assert_eq!(
            believe(&answer(&[1, 2, 4]), &answer(&[1, 2, 3, 4])),
            Belief::Rows { rows: vec![first], next: (2, 0) }
        );
        assert_eq!(believe(&answer(&[4]), &answer(&[3, 4])), Belief::Unsure);
    }
}
