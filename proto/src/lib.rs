//! Pombal's wire and disk formats, and the pure code that defines their bytes. Nothing here does I/O.
//!
//! There are two kinds of format. Streamr's are fixed by its clients: a [`Message`] and its [`signature`], the [`frame`]s
//! of a raw answer, and the [`overlay`]'s calls. So is Pombo's signed [`request`]. We keep a message's bytes as they came,
//! unless it is [padded](Message::unpadded).
//!
//! Our own are in [`archive`] and [`export`]. They are protobuf from `schema/`, and carry a format number. Every later
//! release has to read them, so a field's number is never reused.
//!
//! [`memory`] and [`connection_budget`] are no formats. They are here because the overlay and the cluster both need them.
//!
//! Anything that parses here may be given a stranger's bytes. It returns an error for them, and never panics.

mod account;
mod backfill;
mod chain_search;
pub mod connection_budget;
mod draft;
pub mod export;
mod fingerprint;
pub mod frame;
pub mod limits;
mod lineage;
pub mod memory;
mod message;
pub mod overlay;
pub mod reading;
pub mod request;
pub mod signature;
mod stream;
mod tenants;

pub use account::{Address, InvalidAddress, InvalidKey, SigningKey, keccak256, personal_hash};
pub use draft::Draft;
pub use lineage::HistoryMatch;
pub use message::{Malformed, Message};
pub use stream::{InvalidStream, StreamId, StreamPart};

/// The Streamr Network's stream message, as encoded.
pub mod wire {
    include!(concat!(env!("OUT_DIR"), "/streamr.message.rs"));
}

/// What members store and say to each other.
pub mod archive {
    /// The newest format that this release understands. A cluster uses it only once all of its members do.
    pub const FORMAT: u32 = 2;
    /// The format that every release understands.
    pub const FIRST_FORMAT: u32 = 1;

    impl command::Kind {
        /// The oldest format that has this command, with the fields that it uses.
        pub fn format(&self) -> u32 {
            match self {
                command::Kind::Judge(_)
                | command::Kind::Declare(_)
                | command::Kind::Succeed(_)
                | command::Kind::Objects(_)
                | command::Kind::Audit(_)
                | command::Kind::TenantChange(_)
                | command::Kind::Backfill(_)
                | command::Kind::CatalogUpdate(CatalogUpdate { search: Some(_), .. }) => 2,
                command::Kind::Append(append) if append.rows.iter().any(|row| row.fingerprint.is_some()) => 2,
                command::Kind::Block(block) if Block::publisher_in(&block.subject).is_some() => 2,
                command::Kind::Open(open) => open.format,
                _ => FIRST_FORMAT,
            }
        }
    }

    include!(concat!(env!("OUT_DIR"), "/pombal.rs"));
}
