//! A spool file: rows, one after another, each as
//!
//! ```text
//! | length: 4 | CRC-32 of the length: 4 | CRC-32 of the rest: 4 | mark: 9 | a `NewRow` |
//! ```
//!
//! Numbers are big-endian. A file is named `<number>.<format>.spool`, and only ever grows.
//!
//! After damage, the mark shows where the next record begins. A message's content can imitate a record, and so let in a row
//! that was never checked. So the mark comes from the cluster's secret. To a reader that does not look for it, it is an
//! unknown field of the row, and files of the first release lack it.

use bytes::Bytes;
use pombal_proto::archive::{FIRST_FORMAT, NewRow};
use prost::Message;
use ring::hmac;

use crate::limits::ROW_BYTES_MAX;

const HEADER_BYTES: usize = 12;
const MARK_BYTES: usize = 9;
/// Protobuf's tag for field 15, of 8 bytes.
const MARK_TAG: u8 = 15 << 3 | 1;

#[derive(Clone, Copy)]
pub struct Mark([u8; MARK_BYTES]);

impl Mark {
    pub fn new(secret: &[u8]) -> Mark {
        let code = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, secret), b"pombal spool mark");
        Mark(std::array::from_fn(|at| if at == 0 { MARK_TAG } else { code.as_ref()[at] }))
    }
}

/// Rows are written as they have been since the first format.
pub fn name(number: u64) -> String {
    format!("{number:010}.{FIRST_FORMAT}.spool")
}

/// The number and the format.
pub fn parse_name(name: &str) -> Option<(u64, u32)> {
    let (number, format) = name.strip_suffix(".spool")?.split_once('.')?;
    Some((number.parse().ok()?, format.parse().ok()?))
}

pub fn record_bytes(row: &NewRow) -> usize {
    HEADER_BYTES + MARK_BYTES + row.encoded_len()
}

pub fn encode(row: &NewRow, Mark(mark): Mark) -> Vec<u8> {
    let body = [&mark[..], &row.encode_to_vec()].concat();
    let length = (body.len() as u32).to_be_bytes();
    let [of_length, of_body] = [&length[..], &body].map(|bytes| crc32fast::hash(bytes).to_be_bytes());
    [&length[..], &of_length, &of_body, &body].concat()
}

#[derive(Debug, Default, PartialEq)]
pub struct Contents {
    pub rows: Vec<NewRow>,
    /// Records that could not be read. Several in a row may count as one.
    pub lost: usize,
    /// Records whose header was damaged, and whose row was not.
    pub repaired: usize,
}

/// A last write that was cut short is not damage.
pub fn decode(file: &Bytes, Mark(mark): Mark) -> Contents {
    let mut contents = Contents::default();
    let mut at = 0;
    while let Some(header) = file.get(at..at + HEADER_BYTES) {
        let [mut length, of_length, of_row] =
            [0, 4, 8].map(|field| u32::from_be_bytes(std::array::from_fn(|byte| header[field + byte])));
        let rest = file.slice(at + HEADER_BYTES..);
        let is_row = |length: u32| rest.get(..length as usize).is_some_and(|bytes| crc32fast::hash(bytes) == of_row);
        let fits_checksum = |length: &u32| crc32fast::hash(&length.to_be_bytes()) == of_length;
        // A header of ones passes for that of a row of 4 GiB.
        if !fits_checksum(&length) || length as usize > MARK_BYTES + ROW_BYTES_MAX {
            let next = rest.get(1..).and_then(|after| memchr::memmem::find(after, &mark));
            // No two lengths have the same checksum. So either field gives the length, and the row shows which is right.
            let longest = next.unwrap_or(rest.len()).min(MARK_BYTES + ROW_BYTES_MAX) as u32;
            let candidates = [length].into_iter().chain((1..=longest).filter(fits_checksum));
            // A header of zeros would pass for that of an empty row.
            match (candidates.filter(|&length| length > 0).find(|&length| is_row(length)), next) {
                (Some(right), _) => {
                    length = right;
                    contents.repaired += 1;
                }
                (None, next) => {
                    contents.lost += 1;
                    at = next.map_or(file.len(), |next| at + 1 + next);
                    continue;
                }
            }
        }
        if rest.len() < length as usize {
            break;
        }
        match NewRow::decode(rest.slice(..length as usize)) {
            Ok(row) if is_row(length) => contents.rows.push(row),
            _ => contents.lost += 1,
        }
        at += HEADER_BYTES + length as usize;
    }
    contents
}

#[cfg(test)]
mod tests {
    use proptest::{
        collection::vec,
        prelude::*,
        sample::Index,
        test_runner::{Config, RngSeed},
    };

    use super::*;

    fn config() -> Config {
        Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::with_cases(500) }
    }

    fn mark() -> Mark {
        Mark::new(b"secret")
    }

    fn rows() -> impl Strategy<Value = Vec<NewRow>> {
        let row = |(timestamp, message)| NewRow { timestamp, message: Bytes::from(message), ..NewRow::default() };
        vec(vec(any::<u8>(), 0..100), 1..8).prop_map(move |messages| (1..).zip(messages).map(row).collect())
    }

    fn file_of(rows: &[NewRow]) -> Vec<u8> {
        rows.iter().flat_map(|row| encode(row, mark())).collect()
    }

    fn starts(rows: &[NewRow]) -> impl Iterator<Item = usize> {
        rows.iter().scan(0, |end, row| Some(std::mem::replace(end, *end + record_bytes(row))))
    }

    #[test]
    fn a_cut_loses_only_what_follows_it_and_a_flipped_bit_only_its_own_row() {
        proptest!(config(), |(rows in rows(), at in any::<Index>(), bit in 0..8u8)| {
            let mut file = file_of(&rows);
            prop_assert_eq!(file.len(), rows.iter().map(record_bytes).sum::<usize>());
            prop_assert_eq!(decode(&file.clone().into(), mark()), Contents { rows: rows.clone(), ..Contents::default() });

            let at = at.index(file.len());
            let (whole, start) = starts(&rows).enumerate().take_while(|&(_, start)| start <= at).last().unwrap();
            let cut = decode(&Bytes::copy_from_slice(&file[..at]), mark());
            prop_assert_eq!(cut, Contents { rows: rows[..whole].to_vec(), ..Contents::default() });

            file[at] ^= 1 << bit;
            let expected = match at - start {
                ..8 => Contents { rows, lost: 0, repaired: 1 },
                _ => Contents { rows: [&rows[..whole], &rows[whole + 1..]].concat(), lost: 1, repaired: 0 },
            };
            prop_assert_eq!(decode(&file.into(), mark()), expected);
        });
    }

    #[test]
    fn a_stretch_that_is_written_over_loses_only_the_rows_that_it_touches() {
        let fill = prop_oneof![Just(0), Just(0xff), any::<u8>()];
        proptest!(config(), |(rows in rows(), at in any::<Index>(), length in 1..200usize, fill in fill)| {
            let mut file = file_of(&rows);
            let from = at.index(file.len());
            let to = file.len().min(from + length);
            file[from..to].fill(fill);
            let found = decode(&file.into(), mark());
            for (row, start) in rows.iter().zip(starts(&rows)) {
                prop_assert!(found.rows.contains(row) || (start < to && from < start + record_bytes(row)));
            }
            prop_assert!(found.rows.iter().all(|row| rows.contains(row)));
            prop_assert!(found.lost > 0 || found.rows == rows);
        });
    }

    #[test]
    fn a_record_inside_a_message_is_never_taken_for_a_row() {
        let forged = encode(&NewRow { timestamp: 666, ..NewRow::default() }, Mark::new(b"a guess"));
        let rows = [NewRow { timestamp: 1, message: forged.into(), ..NewRow::default() }, NewRow::default()];
        let mut file = file_of(&rows);
        file[..HEADER_BYTES].fill(0);
        assert_eq!(decode(&file.into(), mark()), Contents { rows: rows[1..].to_vec(), lost: 1, repaired: 0 });
    }
}
