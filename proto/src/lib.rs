//! Pombal's wire and disk formats, and the pure code that defines their bytes. Nothing here does I/O.

mod account;
mod chain_search;
mod draft;
pub mod export;
pub mod frame;
pub mod limits;
pub mod memory;
mod message;
pub mod overlay;
pub mod request;
pub mod signature;
mod stream;

pub use account::{Address, InvalidAddress, InvalidKey, SigningKey, keccak256, personal_hash};
pub use draft::Draft;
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
                command::Kind::Judge(_) | command::Kind::CatalogUpdate(CatalogUpdate { search: Some(_), .. }) => 2,
                command::Kind::Open(open) => open.format,
                _ => FIRST_FORMAT,
            }
        }
    }

    include!(concat!(env!("OUT_DIR"), "/pombal.rs"));
}
