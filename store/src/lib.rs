//! One member's rows: the index, the payloads, the catalog of streams, and their copies in checkpoints and backups.
//!
//! The store is a state machine. In a cluster it changes only by [applying](Store::apply) log entries or installing a
//! checkpoint, and applying reads no clock, chain or setting. So two stores that have applied the same entries hold the
//! same rows, and give the same answers. A command that is turned down, such as a row under a tombstone, is an ordinary
//! outcome, and an `Err` from applying means that this member's disk has failed. A read can also fail because the bucket
//! is away, or because a scrub has closed its view.
//!
//! The store does not make anything durable by itself. It keeps no write-ahead log, because its caller's log is one:
//! after a crash it opens at the last entry that was flushed, and the caller applies the rest again.
//!
//! ```text
//! Store ─▶ Database ─▶ RocksDB        apply     changes rows, one atomic write for many entries
//!   │        ├─ Catalog (in memory)   Reader    one stream, for a client: scans, totals, lookups
//!   │        ├─ Segments              Dump      whole streams, for the operator
//!   │        └─ Bucket                scrub     takes erased bytes out of the table files
//!   └─ Checkpoint ─▶ BackupDir        sweep     frees the unused parts of segments
//! ```
//!
//! A small message lies in the database. A large one is a *payload*: its row names it by a hash, each member keeps it in
//! a segment file, and with a bucket it is in an object too. It is *cold* once only the object holds it. Applying never
//! reads a payload.
//!
//! It knows nothing of Raft, of other members or of the chain.

mod apply;
mod backup;
mod backup_storage;
pub mod bucket;
mod bucket_work;
mod catalog;
mod checkpoint;
mod cold_rows;
mod copies;
mod database;
mod digest;
mod dump;
mod error;
mod families;
pub mod files;
mod headroom;
pub mod key;
pub mod limits;
mod location;
mod messages;
mod open_views;
mod payload_files;
mod payload_keys;
mod payload_reader;
mod reader;
mod recent_writes;
mod reclaim;
pub mod rocks;
mod scan;
mod scrub;
mod segments;
mod store;
mod sweep;
#[cfg(test)]
mod tests;
mod unverified;
mod upkeep;
mod view;

pub use self::{
    apply::{command_weight, is_sparse},
    backup::{BackupDir, BackupError, Held, KeepPolicy, OtherBackups, describe_file, read_block},
    bucket::{Bucket, BucketError, BucketSettings, BucketUrl},
    bucket_work::{BATCH_BYTES, LargeRow, NewestRows, OBJECTS_MAX, PayloadView},
    catalog::{Catalog, UnverifiedCount},
    checkpoint::{Checkpoint, CheckpointHandle},
    database::Database,
    dump::Dump,
    error::{DiskFault, FaultReporter, StorageError, check_format, damaged},
    headroom::Headroom,
    key::Position,
    payload_files::{PayloadFile, PayloadFiles, cold_file_object},
    payload_reader::PayloadReader,
    reader::Reader,
    scan::{Filter, Query, Row, Scan, Selection, Summary},
    segments::Segments,
    store::{Applied, Store},
    sweep::Sweep,
    unverified::UnverifiedPage,
    view::ClosableView,
};
