//! The user's side, as a library: finding a stream's providers, reading from them, and erasing at them.
//!
//! A stream may have several providers, and a provider several URLs. [`providers::of`] lists them from the chain, and
//! [`usable`] keeps those that a browser could use. A [`Rotation`] then takes them in turn, and drops one that keeps failing.
//!
//! A read gives the whole answer of one URL, or an error. It is never part of an answer, and never a mix of several. It is
//! signed only if the provider asks for that. The rows are passed on as they came: checking their signatures is up to the
//! caller.
//!
//! [`history`] copies a whole partition from one node, for an import or a backfill.
//!
//! The crate knows nothing of RocksDB, Raft or the command line.

mod endpoint;
mod error;
pub mod history;
mod rotation;
pub mod tls;
mod urls;

pub use pombal_chain::{http_client, providers};

pub use self::{
    endpoint::{Read, partition_path},
    error::{Error, root_cause},
    rotation::{Rotation, usable},
    urls::{BaseUrl, HttpUrl, InvalidUrl},
};
