//! Open, protected and read-only channels. [`Channel`] is defined in `handle`, and each other file gives it one kind of work.

mod artifacts;
mod create;
mod export;
mod follow;
mod handle;
mod history;
mod membership;
mod moderate;
mod renew;
mod search;
mod send;
mod storage;

pub(crate) use self::send::text_payload;
pub use self::{
    create::NewChannel,
    export::{AllMessages, AllRows},
    follow::ChannelEvents,
    handle::Channel,
    membership::{Kind, Membership},
    moderate::Erasure,
    renew::{Outcome, Renewal},
    send::Sent,
    storage::{ProviderReport, Storage},
};
