//! Reads one partition from one source, a window of time after another, the newest first.
//!
//! A node gives rows oldest first, so a window is sized to hold a few pages. Where we have rows already, the source's listing
//! is compared with our index, and messages are fetched only for the part of the window that differs.

use std::collections::HashMap;

use pombal_client::history::{Line, Place, Summary, Wanted};
use pombal_cluster::Position;
use pombal_proto::{
    StreamPart,
    archive::{ContentKind, RowIndex},
};

use super::{admit::admit, questions::Questions};

const WINDOW_MILLIS_MIN: u64 = 1000;
/// Each window also reads the overlap before it, which must stay a small part of it.
const OVERLAPS_PER_WINDOW_MIN: u64 = 6;
/// For a source that does not say how much it has.
const UNKNOWN_WINDOW_MILLIS: u64 = 86_400_000;
/// About what a row takes in a listing.
const LISTED_ROW_BYTES: usize = 128;

pub struct Partition {
    part: StreamPart,
    /// All that is dated at or after this has been read. Zero once there is no more.
    pub cursor: u64,
    /// Nothing that is dated before this is wanted.
    floor: u64,
    /// `None` until the source has been asked what it has.
    plan: Option<Plan>,
}

#[derive(Clone, Copy)]
struct Plan {
    window_millis: u64,
    overlap_millis: u64,
    /// The timestamp of our oldest row, before this fetch. Listings of earlier times would only show that we lack all.
    own_first: u64,
}

/// Both ends are included.
type Span = (i64, i64);

impl Partition {
    pub fn new(part: StreamPart, cursor: u64, floor: u64) -> Partition {
        Partition { part, cursor, floor, plan: None }
    }

    pub fn number(&self) -> usize {
        self.part.partition as usize
    }

    pub async fn read_window(&mut self, questions: &Questions) -> anyhow::Result<()> {
        let plan = match self.plan {
            Some(plan) => plan,
            None => self.survey(questions).await?,
        };
        if self.cursor > self.floor {
            let start = self.cursor.saturating_sub(plan.window_millis).max(self.floor);
            let window = (start.cast_signed(), self.cursor.cast_signed() - 1);
            let mut valid_bytes = 0;
            let lacking = match self.cursor > plan.own_first {
                true => self.find_lacking(questions, window, plan, &mut valid_bytes).await?,
                false => Some(window),
            };
            if let Some(span) = lacking {
                self.copy(questions, span, plan, &mut valid_bytes).await?;
            }
            // By valid rows alone, or a source could make the windows ever smaller with junk.
            let page_bytes = questions.context.limits.bytes;
            let window_millis = match valid_bytes {
                bytes if bytes < page_bytes => plan.window_millis.saturating_mul(4),
                bytes if bytes > 8 * page_bytes => plan.window_millis / 4,
                _ => plan.window_millis,
            };
            self.plan = Some(plan.with_window(window_millis));
            self.cursor = start;
        }
        if self.cursor <= self.floor {
            self.cursor = 0;
        }
        Ok(())
    }

    /// Narrows the work to the time in which the source has rows, and to nothing if it has just what we have.
    async fn survey(&mut self, questions: &Questions) -> anyhow::Result<Plan> {
        let theirs = questions.summary(&self.part).await?;
        let reader = questions.context.cluster.stale_reader(self.part.stream.as_str());
        let own = reader.summary(self.part.partition).await?;
        let overlap_millis = questions.overlap_millis().await;
        let own_first = if own.rows == 0 { u64::MAX } else { own.first_timestamp };
        let plan = Plan { window_millis: UNKNOWN_WINDOW_MILLIS, overlap_millis, own_first };
        let Some(Summary { total_bytes, total_messages, first_message, last_message }) = theirs else {
            return Ok(plan);
        };

        let is_same = (total_bytes, total_messages, first_message, last_message)
            == (own.bytes, own.rows, own.first_timestamp, own.last_timestamp);
        // An old node may take a row from a clock that ran ahead for older than it is.
        let end = if is_same || last_message == 0 { 0 } else { last_message.saturating_add(overlap_millis + 1) };
        self.cursor = self.cursor.min(end);
        self.floor = self.floor.max(first_message.saturating_sub(overlap_millis));
        let windows = total_bytes.div_ceil(2 * questions.context.limits.bytes as u64).max(1);
        Ok(plan.with_window(end.saturating_sub(first_message.saturating_sub(overlap_millis)) / windows))
    }

    /// From the first to the last of the window's rows that the source lists, and that we do not have.
    async fn find_lacking(
        &self,
        questions: &Questions,
        window: Span,
        plan: Plan,
        valid_bytes: &mut usize,
    ) -> anyhow::Result<Option<Span>> {
        let mut lacking: Option<Span> = None;
        let mut progress = Progress::default();
        let mut next = Some(plan.start_for(window));
        while let Some(from) = next {
            if !questions.has_metadata().await {
                return Ok(Some(window));
            }
            let (page, _memory) = questions.page(&self.part, (from, window.1), Wanted::Listing).await?;
            let are_held = self.are_held(questions, &page.rows).await?;
            for (Line { place: (at, _), .. }, _) in page.rows.iter().zip(&are_held).filter(|(_, is_held)| !**is_held) {
                if (window.0..=window.1).contains(at) {
                    lacking = Some(lacking.map_or((*at, *at), |(first, last)| (first.min(*at), last.max(*at))));
                }
            }
            *valid_bytes += progress.earn(questions, &page.rows, &are_held, |_| LISTED_ROW_BYTES);
            next = page.next;
        }
        Ok(lacking)
    }

    /// A listing has no digest. So a row counts as held if we have as many at its place with its publisher and its size.
    async fn are_held(&self, questions: &Questions, rows: &[Line]) -> anyhow::Result<Vec<bool>> {
        let mut alike = HashMap::new();
        let item = |Line { place: (timestamp, sequence), publisher, size, .. }: &Line| {
            let count = alike.entry((*timestamp, *sequence, publisher.clone(), *size)).or_insert(0);
            *count += 1;
            let sequence = (*sequence).try_into().unwrap_or(u32::MAX);
            (Position { timestamp: timestamp.cast_unsigned(), sequence }, *count, (publisher.clone(), *size))
        };
        let matches = |(publisher, size): &(Vec<u8>, Option<u64>), own: &RowIndex| {
            let own_size = (own.content_kind() == ContentKind::Opaque).then_some(own.content_bytes.into());
            own.publisher == *publisher && own_size == *size
        };
        let items = rows.iter().map(item).collect();
        let reader = questions.context.cluster.stale_reader(self.part.stream.as_str());
        Ok(reader.has_each(self.part.partition, items, matches).await?)
    }

    async fn copy(&self, questions: &Questions, span: Span, plan: Plan, valid_bytes: &mut usize) -> anyhow::Result<()> {
        let mut progress = Progress::default();
        let mut next = Some(plan.start_for(span));
        while let Some(from) = next {
            let (page, _memory) = questions.page(&self.part, (from, span.1), Wanted::Messages).await?;
            let start = tokio::time::Instant::now();
            let are_valid = admit(&questions.context, &self.part, &page.rows).await?;
            // A row by a stranger's key costs a call to the chain.
            questions.allowance.lock().spend(0, start.elapsed());
            *valid_bytes += progress.earn(questions, &page.rows, &are_valid, |row| row.message.len());
            next = page.next;
        }
        Ok(())
    }
}

impl Plan {
    fn with_window(self, millis: u64) -> Plan {
        Plan { window_millis: millis.max(WINDOW_MILLIS_MIN).max(OVERLAPS_PER_WINDOW_MIN * self.overlap_millis), ..self }
    }

    fn start_for(self, (first, _): Span) -> Place {
        (first.saturating_sub_unsigned(self.overlap_millis).max(0), 0)
    }
}

/// The furthest place that a valid row has had. A row that comes again earns the source nothing.
#[derive(Default)]
struct Progress(Place);

impl Progress {
    /// Returns the bytes that the rows have earned.
    fn earn(&mut self, questions: &Questions, rows: &[Line], are_valid: &[bool], bytes: fn(&Line) -> usize) -> usize {
        let mut earned = 0;
        for (row, _) in rows.iter().zip(are_valid).filter(|(_, is_valid)| **is_valid) {
            if row.place > self.0 {
                self.0 = row.place;
                earned += bytes(row);
            }
        }
        questions.allowance.lock().earn(earned);
        earned
    }
}
