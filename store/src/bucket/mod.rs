//! The provider's object storage: cold payloads, and a continuous backup of everything else.
//!
//! ```text
//! owners/<generation>-<claim>                         whose the prefix is; the highest generation counts
//! objects/<digit>/<id>                                large payloads
//! history/<generation>/checkpoints/<index>            a checkpoint of the rows, without large payloads
//! history/<generation>/files/<id>.<part>              its files
//! history/<generation>/changes/<after>-<last>-<whole> the log from there on
//! ```
//!
//! All of it is encrypted, and no name says anything of a stream. This module knows how each is written and read. When
//! that happens is for the leader to decide.

mod client;
mod cold_reader;
mod connect;
mod error;
mod history;
mod load;
mod objects;
mod owners;
mod parts;
mod probe;
mod seal;

pub use self::{
    client::Bucket,
    cold_reader::ColdReader,
    connect::{BucketSettings, BucketUrl},
    error::BucketError,
    history::{Backup, ChangesName, History},
    load::load,
    objects::{ObjectDraft, SHARDS, shard_of, shard_start},
    owners::Owners,
    parts::{PartsReader, file_of_part},
};
