//! Pombal's wire and disk formats, and the pure code that defines their bytes. Nothing here does I/O.

mod account;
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
pub use message::{Draft, Malformed, Message};
pub use stream::{InvalidStream, StreamId, StreamPart};

/// The Streamr Network's stream message, as encoded.
pub mod wire {
    include!(concat!(env!("OUT_DIR"), "/streamr.message.rs"));
}

/// What members store and say to each other.
pub mod archive {
    /// The newest format that this release writes and understands.
    pub const FORMAT: u32 = 1;

    include!(concat!(env!("OUT_DIR"), "/pombal.rs"));
}
