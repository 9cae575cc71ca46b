//! The Pombo app's formats, as pure functions. Nothing here does I/O or reads a clock.
//!
//! Whatever decodes may be given a stranger's bytes. It returns `None` or an error for them, and never panics.

pub mod artifact;
pub mod backup;
mod cipher;
pub mod invitation;
pub mod json;
pub mod keystore;
pub mod password;
pub mod payload;
pub mod pieces;
pub mod proof;
pub mod seal;
pub mod streams;

pub(crate) use self::cipher::{decrypt, derive_key, encrypt};
