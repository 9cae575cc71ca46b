//! Copying a partition's history from a storage node: Pombal, a Pombo node or a plain Streamr node.
//!
//! A [`Source`] asks single questions, each of bounded size and time. Old nodes may end an answer early as if it were
//! whole, so a [`Pager`] puts each question twice, and gives only the rows on which both answers agree. Nothing here checks
//! a signature.

mod pager;
mod pairing;
mod source;
mod strangers;

pub use self::{
    pager::{Page, Pager, Wanted},
    pairing::{OVERLAP_MILLIS, after},
    source::{Failure, Format, Limits, Source, Summary},
    strangers::{BACKFILL_HEADER, Forbidden, Strangers},
};
pub use crate::{
    answer::{Line, Place},
    endpoint::Capabilities,
};
