//! The keys of the records about large payloads. Numbers are eight big-endian bytes.
//!
//! They are ranges of the `default` family. The release of format 1 refuses a database with a family that it does not
//! know, and an upgrade must be reversible until the format has risen.
//!
//! | Key | Value |
//! |---|---|
//! | `payload/`, row key | `LargePayload` |
//! | `unshipped/`, the index at which it was appended, row key | nothing; the payload is in no object |
//! | `unpacked/`, row key | when it was received; the payload is in an object that mixes partitions |
//! | `object/`, id | `BucketObject` |
//! | `contents/`, object id, row key | nothing |
//! | `attention/`, object id | nothing; the object may need releasing, rewriting or deleting |
//! | `own/place/`, row key | `Place` |
//! | `own/extent/`, segment, offset | the key of the row whose payload lies there |
//! | `own/removal/`, segment | the index of the last entry that removed a payload from it |
//! | `own/swept/`, segment | what that index was when its unused space was last freed |
//!
//! The keys under `own/` differ between members.

use std::io;

use crate::{
    error::damaged,
    key::{self, RowKey},
};

pub const PAYLOAD: &[u8] = b"payload/";
pub const UNSHIPPED: &[u8] = b"unshipped/";
pub const UNPACKED: &[u8] = b"unpacked/";
pub const OBJECT: &[u8] = b"object/";
pub const CONTENTS: &[u8] = b"contents/";
pub const ATTENTION: &[u8] = b"attention/";
pub const OWN: &[u8] = b"own/";
pub const PLACE: &[u8] = b"own/place/";
pub const EXTENT: &[u8] = b"own/extent/";
pub const REMOVAL: &[u8] = b"own/removal/";
pub const SWEPT: &[u8] = b"own/swept/";

pub fn of_row(prefix: &[u8], row: &RowKey) -> Vec<u8> {
    [prefix, row].concat()
}

pub fn numbered(prefix: &[u8], number: u64) -> Vec<u8> {
    [prefix, &number.to_be_bytes()].concat()
}

pub fn numbered_row(prefix: &[u8], number: u64, row: &RowKey) -> Vec<u8> {
    of_row(&numbered(prefix, number), row)
}

pub fn extent(segment: u64, offset: u64) -> Vec<u8> {
    numbered(&numbered(EXTENT, segment), offset)
}

/// Above every key that begins with `prefix`, and below all others that are above `prefix`.
pub fn end_of(prefix: &[u8]) -> Vec<u8> {
    [prefix, &[0xff; 64]].concat()
}

/// The number that follows the prefix.
pub fn number_in(prefix: &[u8], key: &[u8]) -> io::Result<u64> {
    let number = key.get(prefix.len()..).and_then(<[u8]>::first_chunk);
    Ok(u64::from_be_bytes(*number.ok_or_else(|| damaged("a key is too short"))?))
}

/// The row key with which it ends.
pub fn row_in(key: &[u8]) -> io::Result<RowKey> {
    key::parse(&key[key.len().saturating_sub(size_of::<RowKey>())..])
}
