//! Row keys. Every field is big-endian and of fixed width, so byte order is reading order.
//!
//! ```text
//! | stream number: 8 | partition: 4 | timestamp: 8 | sequence: 4 | digest: 16 |
//! ```
//!
//! The readings of one signature lie side by side: each has their digest plus its number among them.
//!
//! A tombstone's key has the signer or publisher that it covers, or nothing if it covers all, in place of the digest.

use std::io;

use pombal_proto::archive::RowIndex;

use crate::error::damaged;

pub type PartitionKey = [u8; 12];
pub type RowKey = [u8; 40];
pub type Digest = [u8; 16];

/// A place in a partition's history. Several rows can share one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Position {
    pub timestamp: u64,
    pub sequence: u32,
}

impl Position {
    pub const FIRST: Position = Position { timestamp: 0, sequence: 0 };
    pub const LAST: Position = Position { timestamp: u64::MAX, sequence: u32::MAX };

    pub(crate) fn of(key: &RowKey) -> Position {
        Position {
            timestamp: u64::from_be_bytes(std::array::from_fn(|i| key[12 + i])),
            sequence: u32::from_be_bytes(std::array::from_fn(|i| key[20 + i])),
        }
    }
}

pub fn partition(stream_number: u64, partition: u32) -> PartitionKey {
    let mut key = [0; 12];
    key[..8].copy_from_slice(&stream_number.to_be_bytes());
    key[8..].copy_from_slice(&partition.to_be_bytes());
    key
}

/// The stream number and the partition with which a key starts.
pub fn parse_partition(key: &[u8]) -> io::Result<(u64, u32)> {
    let (number, rest) = key.split_first_chunk().ok_or_else(|| damaged("a key is too short"))?;
    let partition = rest.first_chunk().ok_or_else(|| damaged("a key is too short"))?;
    Ok((u64::from_be_bytes(*number), u32::from_be_bytes(*partition)))
}

/// The position of a row or a tombstone, and its digest or author.
pub fn parse_place(key: &[u8]) -> io::Result<(Position, &[u8])> {
    let sequence = key.get(20..24).unwrap_or_default().try_into().map_err(damaged)?;
    Ok((Position { timestamp: timestamp_of(key)?, sequence: u32::from_be_bytes(sequence) }, &key[24..]))
}

pub fn row(partition: PartitionKey, position: Position, digest: Digest) -> RowKey {
    let mut key = [0; 40];
    key[..12].copy_from_slice(&partition);
    key[12..20].copy_from_slice(&position.timestamp.to_be_bytes());
    key[20..24].copy_from_slice(&position.sequence.to_be_bytes());
    key[24..].copy_from_slice(&digest);
    key
}

/// The key of the reading that lies `steps` after this one, or before it.
pub fn beside(key: &RowKey, steps: i64) -> RowKey {
    let digest = u128::from_be_bytes(digest_of(key)).wrapping_add_signed(steps.into());
    row(partition_of(key), Position::of(key), digest.to_be_bytes())
}

pub fn digest_of(key: &RowKey) -> Digest {
    std::array::from_fn(|i| key[24 + i])
}

/// The lowest and highest keys that rows from `from` to `to` can have.
pub fn span(partition: PartitionKey, from: Position, to: Position) -> (RowKey, RowKey) {
    (row(partition, from, [0; 16]), row(partition, to, [0xff; 16]))
}

pub fn tombstone(partition: PartitionKey, position: Position, signer: &[u8]) -> Vec<u8> {
    [&moment(partition, position.timestamp)[..], &position.sequence.to_be_bytes(), signer].concat()
}

/// The keys of the tombstones that would keep a row out.
pub fn tombstones_for(partition: PartitionKey, position: Position, index: &RowIndex) -> impl Iterator<Item = Vec<u8>> {
    let publisher = Some(&index.publisher[..]).filter(|publisher| *publisher != index.signer);
    [&[][..], &index.signer].into_iter().chain(publisher).map(move |author| tombstone(partition, position, author))
}

/// Whether a tombstone with this author, which is empty for everyone, covers the row.
pub fn covers(author: &[u8], index: &RowIndex) -> bool {
    author.is_empty() || author == index.signer || author == index.publisher
}

/// Notes that the entry at `index` erased a row.
pub fn erased(row: &RowKey, index: u64) -> Vec<u8> {
    [&row[..], &index.to_be_bytes()].concat()
}

pub fn parse_erased(key: &[u8]) -> io::Result<(RowKey, u64)> {
    let (row, index) = key.split_last_chunk().ok_or_else(|| damaged("the note of an erased row is too short"))?;
    Ok((parse(row)?, u64::from_be_bytes(*index)))
}

/// Sorts after every row and tombstone of the partition that is dated before `timestamp`, and before all others.
pub fn moment(partition: PartitionKey, timestamp: u64) -> Vec<u8> {
    [&partition[..], &timestamp.to_be_bytes()].concat()
}

/// The lowest key above `key`, to make a range include it.
pub fn after(key: &[u8]) -> Vec<u8> {
    [key, &[0]].concat()
}

pub fn parse(key: &[u8]) -> io::Result<RowKey> {
    key.try_into().map_err(damaged)
}

pub fn partition_of(key: &RowKey) -> PartitionKey {
    std::array::from_fn(|i| key[i])
}

/// Of a row or a tombstone.
pub fn timestamp_of(key: &[u8]) -> io::Result<u64> {
    Ok(u64::from_be_bytes(key.get(12..20).unwrap_or_default().try_into().map_err(damaged)?))
}

#[cfg(test)]
mod tests {
    use proptest::{
        prelude::*,
        test_runner::{Config, RngSeed},
    };

    use super::*;

    /// Numbers of every magnitude, with many ties, so that each field gets to decide.
    fn number() -> impl Strategy<Value = u64> {
        (any::<u64>(), 0..128u32).prop_map(|(bits, shift)| bits.unbounded_shr(shift))
    }

    fn fields() -> impl Strategy<Value = (u64, u32, Position, [u8; 16])> {
        prop::array::uniform5(number()).prop_map(|[stream, part, timestamp, sequence, digest]| {
            (stream, part as u32, Position { timestamp, sequence: sequence as u32 }, u128::from(digest).to_le_bytes())
        })
    }

    #[test]
    fn keys_sort_as_their_fields_do() {
        let config = Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::with_cases(5000) };
        proptest!(config, |(a in fields(), b in fields())| {
            let [key_a, key_b] = [a, b].map(|(stream, part, at, digest)| row(partition(stream, part), at, digest));
            prop_assert_eq!(key_a.cmp(&key_b), a.cmp(&b));
            prop_assert_eq!(Position::of(&key_a), a.2);
        });
    }

    #[test]
    fn the_layout_is_fixed() {
        let key = row(partition(1, 2), Position { timestamp: 3, sequence: 4 }, [5; 16]);
        assert_eq!(key[..25], [0, 0, 0, 0, 0, 0, 0, 1, 0, 0, 0, 2, 0, 0, 0, 0, 0, 0, 0, 3, 0, 0, 0, 4, 5]);
    }
}
