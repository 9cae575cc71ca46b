//! The newest rows of a span of time, kept in bounded memory however long the answer is.

use std::collections::{BTreeMap, HashMap};

use bytes::{Bytes, BytesMut};
use pombal_proto::{StreamPart, frame, limits::MESSAGE_BYTES_MAX};

use crate::answer::{Answer, Line, Place};

const KEPT_BYTES_MAX: usize = 16 << 20;

/// Both ends are timestamps, and are included.
#[derive(Clone)]
pub struct Window {
    pub part: StreamPart,
    pub from: i64,
    pub to: Option<i64>,
    pub count: usize,
}

#[derive(Default)]
pub struct Newest {
    /// Oldest first.
    pub lines: Vec<Line>,
    pub may_have_older: bool,
}

#[derive(Debug, thiserror::Error)]
#[error("its answer is not a list of messages")]
pub struct Garbled;

/// Takes a `raw` answer piece by piece.
pub struct Collector<'a> {
    window: &'a Window,
    unread: BytesMut,
    /// Old nodes do not always answer in order. The second number tells rows of one place apart.
    kept: BTreeMap<(Place, usize), Line>,
    kept_bytes: usize,
    received: usize,
}

impl Collector<'_> {
    pub fn new(window: &Window) -> Collector<'_> {
        Collector { window, unread: BytesMut::new(), kept: BTreeMap::new(), kept_bytes: 0, received: 0 }
    }

    pub fn push(&mut self, piece: &[u8]) -> Result<(), Garbled> {
        self.unread.extend_from_slice(piece);
        while let Some(length) = self.unread.first_chunk().map(|header| frame::message_length(*header)) {
            if length > MESSAGE_BYTES_MAX {
                return Err(Garbled);
            }
            if self.unread.len() < frame::HEADER_BYTES + length {
                break;
            }
            // Copied, so that a small row does not keep a large buffer.
            let frame = Bytes::copy_from_slice(&self.unread.split_to(frame::HEADER_BYTES + length));
            Answer::from_raw(frame, true).lines.into_iter().for_each(|line| self.keep(line));
        }
        Ok(())
    }

    fn keep(&mut self, line: Line) {
        let &Window { from, to, count, .. } = self.window;
        if !(from..=to.unwrap_or(i64::MAX)).contains(&line.place.0) {
            return;
        }
        self.received += 1;
        self.kept_bytes += line.message.len();
        self.kept.insert((line.place, self.received), line);
        while self.kept.len() > count || self.kept_bytes > KEPT_BYTES_MAX {
            self.kept_bytes -= self.kept.pop_first().map_or(0, |(_, oldest)| oldest.message.len());
        }
    }

    pub fn end_answer(&self) -> Result<(), Garbled> {
        self.unread.is_empty().then_some(()).ok_or(Garbled)
    }

    /// Whether older rows would be dropped.
    pub fn is_full(&self) -> bool {
        self.received >= self.window.count || self.received > self.kept.len()
    }

    pub fn finish(self) -> Newest {
        Newest { may_have_older: self.is_full(), lines: self.kept.into_values().collect() }
    }
}

/// Cuts a time into spans, newest first, each eight times as long as the last. A node that cannot page back sends all of
/// a span, so this keeps a page from costing the whole partition.
pub fn widening_spans(from: i64, to: i64) -> impl Iterator<Item = (i64, i64)> {
    const FIRST_MILLIS: i64 = 3_600_000;
    let ends = std::iter::successors(Some((to, FIRST_MILLIS)), |&(end, length)| {
        Some((end.checked_sub(length)?, length.saturating_mul(8)))
    });
    ends.take_while(move |&(end, _)| end >= from)
        .map(move |(end, length)| (from.max(end.saturating_sub(length - 1)), end))
}

impl Newest {
    /// Takes the receipt times from the same rows in the `metadata` format.
    pub fn stamp(&mut self, listing: Vec<Line>) {
        let times: HashMap<_, _> = listing.into_iter().map(|it| ((it.place, it.publisher), it.stored_at)).collect();
        for line in &mut self.lines {
            line.stored_at = times.get(&(line.place, line.publisher.clone())).copied().flatten();
        }
    }
}

#[cfg(test)]
mod tests {
    use pombal_proto::Draft;
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::*;
    use crate::format::proof::new_key;

    #[test]
    fn spans_cover_a_time_once() {
        assert_eq!(Vec::from_iter(widening_spans(5, 5)), [(5, 5)]);
        for to in [0, 3_600_000, 1_789_000_000_000, i64::MAX] {
            let spans = Vec::from_iter(widening_spans(0, to));
            assert!(spans.len() < 20 && spans[0].1 == to && spans[spans.len() - 1].0 == 0);
            assert!(spans.windows(2).all(|pair| pair[0].0 == pair[1].1 + 1), "{spans:?}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn the_newest_rows_are_kept_in_whatever_order_and_pieces_they_come(mut times in vec(0..20u64, 1..12), size in 1..400usize) {
            let window = Window { part: "a/b#0".parse().unwrap(), from: 0, to: Some(15), count: 4 };
            let mut body = Vec::new();
            for &time in &times {
                frame::write(&mut body, &Draft::json(window.part.clone(), time, [0; 10], "1".into()).sign(&new_key()));
            }
            let collect = |body: &[u8]| {
                let mut collector = Collector::new(&window);
                body.chunks(size).try_for_each(|piece| collector.push(piece)).and(collector.end_answer()).map(|()| collector.finish())
            };
            let Newest { lines, may_have_older } = collect(&body).unwrap();
            times.retain(|&time| time <= 15);
            times.sort();
            prop_assert_eq!(may_have_older, times.len() >= 4);
            prop_assert_eq!(lines.iter().map(|it| it.place.0 as u64).collect::<Vec<_>>(), &times[times.len().saturating_sub(4)..]);
            prop_assert!(collect(&body[..body.len() - 1]).is_err() && collect(&[0xff; 4]).is_err());
        }
    }
}
