//! Replicates the store, behind one handle: [`Cluster`].
//!
//! Every member holds every row. A write is a command in a Raft log, synced on a majority before it is applied, so a
//! row that any member shows survives the loss of a minority of disks and a crash of all processes. A read starts with
//! a barrier, after which the local replica holds everything that was committed when the read began.
//!
//! Commands may be applied twice without harm, so a write whose fate is unknown is simply sent again. A refusal is a
//! replicated result. A disk error is not: it stops the member, because carrying on would let the replicas diverge.
//!
//! ```text
//! append ─▶ spool ─▶ writer ─▶ leader ─▶ Raft ─▶ log ─▶ state_machine ─▶ the store
//!             ▲ if no quorum     ▲         └─▶ peer ─▶ other members
//! read ─▶ barrier ───────────────┘
//! ```
//!
//! Raft trusts every disk never to go back in time, and an operator can break that by putting back an old data folder. So
//! each call says which history its caller has. A member that is on the losing side of a fork leaves, and `merge` gives
//! the cluster what only that member knows.
//!
//! With a bucket, the leader also keeps a continuous backup there, and has the members free their old payloads: see `bucket`.
//!
//! `start` builds those parts, and gives each only what it needs of the others. Background jobs are [`worker`]s.
//!
//! The crate knows nothing of the chain, HTTP, the overlay or signatures, and keeps openraft and tonic to itself.

mod addresses;
mod barrier;
mod bucket;
mod cluster;
mod commands;
mod contact;
mod declare;
mod erasure;
mod error;
mod folder;
mod formation;
mod free_payloads;
mod hello;
mod id;
mod leader;
mod limits;
pub mod listener;
mod log;
mod membership;
mod membership_check;
mod merge;
mod operator;
mod participation;
mod peer;
mod presence;
mod purge;
mod raft;
mod raft_node;
mod recovery;
mod removal_log;
mod repropose;
mod restore;
mod spool;
mod start;
mod state_machine;
mod status;
mod storage;
mod succession;
mod tombstones;
mod trim;
mod upgrade;
pub mod worker;
mod writer;

pub use pombal_store::{
    BackupDir, BackupError, Bucket, BucketError, BucketSettings, BucketUrl, Catalog, Filter, Headroom, KeepPolicy,
    Position, Query, Reader, Row, Scan, Selection, StorageError, Summary, UnverifiedCount, UnverifiedPage,
    files::space,
};

pub use self::{
    cluster::Cluster,
    commands::Replayed,
    error::{Fault, OperatorError, Unavailable},
    folder::KNOWN_NODES,
    id::Id,
    limits::CATALOG_UPDATE_STREAMS_MAX,
    operator::{BackupReport, ByMember, Digest, Inventory, Operator, Pages},
    presence::{LivePeer, PeerReport},
    purge::{PurgeRequest, Scope},
    recovery::recover,
    restore::{BucketRestore, Erasures, Restore, RestoreTarget, Restored},
    spool::{Appended, HeldFile, HeldRows},
    start::{Peering, Settings},
    status::{MemberStatus, Role, Status},
    trim::LogKeep,
};
