//! Turning what people have published into what a reader sees, in a channel or between two accounts. It does no I/O.

mod entry;
mod fold;
mod live;

pub use self::{entry::Message, fold::Page, live::Event};
pub(crate) use self::{
    entry::{Entry, Rules},
    fold::Timeline,
    live::Live,
};
