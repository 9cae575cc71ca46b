//! One member's rows: the index, the payloads, the catalog of streams, and their copies in checkpoints and backups.
//!
//! The store is a state machine. It changes only by [applying](Store::apply) log entries, and applying reads no clock,
//! chain or setting. So two stores that have applied the same entries hold the same rows, and give the same answers.
//! A command that is turned down, such as a row under a tombstone, is an ordinary outcome. An `Err` always means that
//! this member's disk has failed.
//!
//! The store does not make anything durable by itself. It keeps no write-ahead log, because its caller's log is one:
//! after a crash it opens at the last entry that was flushed, and the caller applies the rest again.
//!
//! ```text
//! Store ─▶ Database ─▶ RocksDB        apply     changes rows, one atomic write for many entries
//!   │        ├─ Catalog (in memory)   Reader    one stream, for a client: scans, totals, lookups
//!   │        └─ Payloads              Dump      whole streams, for the operator
//!   └─ Checkpoint ─▶ BackupDir        scrub     takes erased bytes out of the files
//! ```
//!
//! It knows nothing of Raft, of other members or of the chain.

mod apply;
mod backup;
mod catalog;
mod checkpoint;
mod copies;
mod database;
mod dump;
mod error;
mod families;
pub mod files;
mod headroom;
pub mod key;
pub mod limits;
mod open_views;
mod payloads;
mod reader;
pub mod rocks;
mod scan;
mod scrub;
mod store;
#[cfg(test)]
mod tests;
mod unverified;
mod upkeep;
mod view;

pub use self::{
    apply::command_weight,
    backup::{BackupDir, BackupError, KeepPolicy, OtherBackups, describe_file, read_block},
    catalog::{Catalog, UnverifiedCount},
    checkpoint::{Checkpoint, Outstanding},
    database::Database,
    dump::Dump,
    error::{DiskFault, FaultReporter, StorageError, check_format, damaged},
    headroom::Headroom,
    key::Position,
    reader::Reader,
    scan::{Filter, Query, Row, Scan, Selection, Summary},
    store::{Applied, Store},
    unverified::UnverifiedPage,
    view::Lease,
};
