//! The column families of the rows' database.
//!
//! | Column family | Key | Value |
//! |---|---|---|
//! | `index` | row key | `RowIndex` |
//! | `messages` | row key | the message, as received, unless it is a large payload |
//! | `totals` | partition key | `PartitionTotals` |
//! | `tombstones` | tombstone key | `Tombstone` |
//! | `unmatched` | stream number, serial | the key of an unmatched tombstone |
//! | `unverified` | row key | `Unverified` |
//! | `nonces` | nonce digest | the attempt that spent it |
//! | `nonce_ages` | issue time, nonce digest | nothing |
//! | `erased` | row key, log index | nothing |
//! | `catalog` | stream id | `CatalogEntry` |
//! | `default` | `progress` | `Progress` |
//! | `default` | `lineage` | `Lineage`, with its epochs alone |
//! | `default` | `declarations` | `Declarations` |
//! | `default` | `blocked/` and the subject of a `Block` | nothing |
//! | `default` | `tenants` | `Tenants` |
//! | `default` | `audit/`, time, id | `AuditRecord` |
//! | `default` | those of [`crate::payload_keys`] | the records of large payloads and of objects |
//!
//! `erased` lists the rows whose bytes may still be in a file, and each member clears it in its own time. All else is the
//! same on all members, but for the keys that say where a member keeps its large payloads.

use std::io;

use pombal_proto::archive::Progress;
use rocksdb::DB;

use crate::{error::check_format, messages, rocks::decode};

pub const INDEX: &str = "index";
pub const TOTALS: &str = "totals";
pub const CATALOG: &str = "catalog";
pub const DEFAULT: &str = "default";
pub const TOMBSTONES: &str = "tombstones";
pub const UNMATCHED: &str = "unmatched";
pub const UNVERIFIED: &str = "unverified";
pub const NONCES: &str = "nonces";
pub const NONCE_AGES: &str = "nonce_ages";
pub const ERASED: &str = "erased";
/// The order is part of the digest that members of different releases compare.
pub const FAMILIES: [&str; 11] =
    [INDEX, messages::FAMILY, TOTALS, TOMBSTONES, UNMATCHED, UNVERIFIED, NONCES, NONCE_AGES, ERASED, CATALOG, DEFAULT];

/// Keys of the default family.
pub const PROGRESS: &[u8] = b"progress";
pub const LINEAGE: &[u8] = b"lineage";
pub const DECLARATIONS: &[u8] = b"declarations";
pub const BLOCKED: &str = "blocked/";
pub const TENANTS: &[u8] = b"tenants";
pub const AUDIT: &[u8] = b"audit/";

pub fn read_progress(db: &DB) -> io::Result<Progress> {
    let progress: Progress = decode(db.get_pinned(PROGRESS))?.unwrap_or_default();
    check_format("the rows database", progress.active_format)?;
    Ok(progress)
}
