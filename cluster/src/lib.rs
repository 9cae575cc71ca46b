//! The replicated archive, behind one handle: [`Cluster`].
//!
//! Every member holds every row. A write is a command in a Raft log, synced on a majority before it is applied, so a
//! row that any member shows survives the loss of a minority of disks and a crash of all processes. A read starts with
//! a barrier, after which the local replica holds everything that was committed when the read began.
//!
//! Commands may be applied twice without harm, so a write whose fate is unknown is simply sent again. A refusal is a
//! replicated result. A disk error is not: it stops the member, because carrying on would let the replicas diverge.
//!
//! The crate knows nothing of the chain, HTTP, the overlay or signatures, and keeps RocksDB, openraft and tonic to itself.

mod backup;
mod barrier;
mod cluster;
mod commands;
mod erasure;
mod error;
mod folder;
mod formation;
mod limits;
mod log;
mod member;
mod membership;
mod operator;
mod peer;
mod presence;
mod raft;
mod reader;
mod recovery;
mod rows;
mod spool;
mod status;
mod upgrade;
mod writer;

pub use backup::{Shelf, restore};
pub use cluster::{Cluster, Peering, Settings};
pub use commands::{Replayed, Scope};
pub use error::{Fault, StorageError, Unavailable};
pub use folder::Id;
pub use limits::CATALOG_UPDATE_STREAMS_MAX;
pub use log::trim::LogKeep;
pub use operator::{ByMember, Digest, Inventory, Operator, Pages, Refused, Taken};
pub use presence::{Fellow, PeerReport};
pub use reader::Reader;
pub use recovery::recover;
pub use rows::{Catalog, Filter, Position, Query, Row, Scan, Selection, Summary, UnverifiedCount, UnverifiedPage};
pub use spool::{Appended, HeldFile, HeldRows};
pub use status::{MemberStatus, Role, Status};
