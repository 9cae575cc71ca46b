//! Reads a span of time a page after another, asking as often as it takes to be sure of each.

use std::sync::atomic::{AtomicBool, Ordering};

use http::StatusCode;
use pombal_proto::StreamPart;

use super::{
    pairing::{OVERLAP_MILLIS, PageAgreement, compare},
    source::{Failure, Format, Source},
};
use crate::{
    answer::{Answer, Line, Place},
    endpoint::Capabilities,
};

pub struct Pager {
    pub source: Source,
    /// It answers in order, and never ends an answer early without breaking the transfer.
    is_exact: bool,
    /// A plain Streamr node does, and so has no receipt times.
    lacks_metadata: AtomicBool,
    /// From then on, a refusal of that format is a failure, and no reason to do without it.
    has_shown_metadata: AtomicBool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wanted {
    /// Which rows there are. A node without the `metadata` format gives their messages all the same.
    Listing,
    Messages,
    /// With their receipt times, where the node has those.
    StampedMessages,
}

#[derive(Default)]
pub struct Page {
    /// Some may have come in the page before.
    pub rows: Vec<Line>,
    /// Where the next page starts. `None` if there is no other.
    pub next: Option<Place>,
    /// How many were received for it.
    pub bytes: usize,
}

impl Pager {
    pub fn new(source: Source, Capabilities { name, features }: Capabilities) -> Pager {
        let has_shown_metadata = features.iter().any(|feature| feature == "metadata").into();
        Pager { source, is_exact: name == "pombal", lacks_metadata: false.into(), has_shown_metadata }
    }

    /// As far as is known so far.
    pub fn has_metadata(&self) -> bool {
        !self.lacks_metadata.load(Ordering::Relaxed)
    }

    /// How long before a row's time a question has to start, to be sure of getting it.
    pub fn overlap_millis(&self) -> i64 {
        if self.is_exact { 0 } else { OVERLAP_MILLIS }
    }

    /// The first page of the rows from `from` to the end of the millisecond `to`. Set `is_lenient` once it has failed a
    /// few times: broken answers may then move the start by less than the overlap.
    pub async fn page(
        &self,
        part: &StreamPart,
        (from, to): (Place, i64),
        wanted: Wanted,
        is_lenient: bool,
    ) -> Result<Page, Failure> {
        if from.0 > to {
            return Ok(Page::default());
        }
        let ask = |to, is_listing| self.ask(part, from, to, is_listing);
        let first = ask(to, wanted == Wanted::Listing).await?;
        let is_full = first.bytes > self.source.limits.bytes / 2;
        let unsure = |first: &Answer| match first.lines.last() {
            Some(_) if is_full && first.lines.iter().all(|line| line.place == from) => Failure::Crowded(from),
            None if !first.seems_whole && !is_full => Failure::Transient("its answers stall or break off".into()),
            _ => Failure::Transient(format!("its answers from {}:{} on do not add up", from.0, from.1)),
        };
        if self.is_exact && wanted != Wanted::StampedMessages {
            // The rows that share the last place may have been cut apart, so they are asked for again.
            let next = match first.lines.last() {
                _ if first.seems_whole => None,
                Some(last) if last.place > from => Some(last.place),
                _ => return Err(unsure(&first)),
            };
            return Ok(Page { rows: first.lines, next, bytes: first.bytes });
        }

        let to = first.lines.iter().map(|line| line.place.0.max(from.0)).max().unwrap_or(to);
        let twin = ask(to, true).await?;
        let bytes = first.bytes + twin.bytes;
        match compare(from, &first, &twin, is_lenient || is_full) {
            PageAgreement::Rows { rows, next } => Ok(Page { rows, next: Some(next), bytes }),
            PageAgreement::Unsure => Err(unsure(&first)),
            // Once more, since two answers that were both cut to nothing would look the same.
            PageAgreement::Nothing => match ask(to, wanted == Wanted::Listing).await? {
                again if again.seems_whole && again.lines.is_empty() => {
                    Ok(Page { bytes: bytes + again.bytes, ..Page::default() })
                }
                _ => Err(Failure::cut_short()),
            },
        }
    }

    /// A listing is in the `metadata` format, if the node has that.
    async fn ask(&self, part: &StreamPart, from: Place, to: i64, is_listing: bool) -> Result<Answer, Failure> {
        if is_listing && self.has_metadata() {
            match self.source.range(part, from, to, Format::Metadata).await {
                Err(Failure::Refused(StatusCode::BAD_REQUEST)) if !self.has_shown_metadata.load(Ordering::Relaxed) => {
                    self.lacks_metadata.store(true, Ordering::Relaxed)
                }
                answer => return answer.inspect(|_| self.has_shown_metadata.store(true, Ordering::Relaxed)),
            }
        }
        self.source.range(part, from, to, Format::Raw).await
    }
}
