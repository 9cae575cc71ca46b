//! A spool file: rows, one after another, each as
//!
//! ```text
//! | length: 4 | CRC-32 of the length: 4 | CRC-32 of the row: 4 | a `NewRow` |
//! ```
//!
//! Numbers are big-endian. A file is named `<number>.<format>.spool`, and only ever grows.

use std::{fs, io, path::Path};

use bytes::Bytes;
use pombal_proto::archive::{FIRST_FORMAT, NewRow};
use prost::Message;

use crate::limits::ROW_BYTES_MAX;

const HEADER_BYTES: usize = 12;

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
    HEADER_BYTES + row.encoded_len()
}

pub fn encode(row: &NewRow) -> Vec<u8> {
    let body = row.encode_to_vec();
    let length = (body.len() as u32).to_be_bytes();
    let [of_length, of_body] = [&length[..], &body].map(|bytes| crc32fast::hash(bytes).to_be_bytes());
    [&length[..], &of_length, &of_body, &body].concat()
}

#[derive(Debug, Default, PartialEq)]
struct Contents {
    rows: Vec<NewRow>,
    /// Records that could not be read. After one whose header is beyond repair, the rest count as that one.
    lost: usize,
    /// Records whose header was damaged, and whose row was not.
    repaired: usize,
}

/// A last write that was cut short is not damage.
///
/// A header that is beyond repair ends the file. A message's content can imitate a record, so searching for the next one
/// could let in a row that was never checked.
fn decode(file: &Bytes) -> Contents {
    let mut contents = Contents::default();
    let mut at = 0;
    while let Some(header) = file.get(at..at + HEADER_BYTES) {
        let [mut length, of_length, of_row] =
            [0, 4, 8].map(|field| u32::from_be_bytes(std::array::from_fn(|byte| header[field + byte])));
        let rest = file.slice(at + HEADER_BYTES..);
        let is_row = |length: u32| rest.get(..length as usize).is_some_and(|bytes| crc32fast::hash(bytes) == of_row);
        let fits_checksum = |length: &u32| crc32fast::hash(&length.to_be_bytes()) == of_length;
        if !fits_checksum(&length) {
            // No two lengths have the same checksum. So either field gives the length, and the row shows which is right.
            let candidates = [length].into_iter().chain((1..=ROW_BYTES_MAX as u32).filter(fits_checksum));
            // A header of zeros would pass for that of an empty row.
            let Some(right) = candidates.filter(|&length| length > 0).find(|&length| is_row(length)) else {
                contents.lost += 1;
                break;
            };
            length = right;
            contents.repaired += 1;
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

/// This blocks.
pub fn read_rows(path: &Path) -> io::Result<Vec<NewRow>> {
    let Contents { rows, lost, repaired } = decode(&fs::read(path)?.into());
    if lost > 0 {
        tracing::error!("{path:?} is damaged, and some of its messages are lost to this member; check its disk");
        count_drained("damaged", lost);
    } else if repaired > 0 {
        tracing::warn!("{path:?} is damaged, though all of its messages could be read; check its disk");
    }
    Ok(rows)
}

pub fn count_drained(outcome: &'static str, rows: usize) {
    metrics::counter!("pombal_spool_drained_total", "outcome" => outcome).increment(rows as u64);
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

    #[test]
    fn a_cut_loses_only_what_follows_it_and_a_flipped_bit_only_its_own_row() {
        let config = Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::with_cases(500) };
        proptest!(config, |(messages in vec(vec(any::<u8>(), 0..100), 1..8), at in any::<Index>(), bit in 0..8u8)| {
            let row = |(timestamp, message)| NewRow { timestamp, message: Bytes::from(message), ..NewRow::default() };
            let rows: Vec<NewRow> = (1..).zip(messages).map(row).collect();
            let mut file: Vec<u8> = rows.iter().flat_map(encode).collect();
            prop_assert_eq!(file.len(), rows.iter().map(record_bytes).sum::<usize>());
            prop_assert_eq!(decode(&file.clone().into()), Contents { rows: rows.clone(), ..Contents::default() });

            let at = at.index(file.len());
            let starts = rows.iter().scan(0, |end, row| Some(std::mem::replace(end, *end + record_bytes(row))));
            let (whole, start) = starts.enumerate().take_while(|&(_, start)| start <= at).last().unwrap();
            let cut = decode(&Bytes::copy_from_slice(&file[..at]));
            prop_assert_eq!(cut, Contents { rows: rows[..whole].to_vec(), ..Contents::default() });

            file[at] ^= 1 << bit;
            let expected = match at - start {
                ..8 => Contents { rows, lost: 0, repaired: 1 },
                _ => Contents { rows: [&rows[..whole], &rows[whole + 1..]].concat(), lost: 1, repaired: 0 },
            };
            prop_assert_eq!(decode(&file.into()), expected);
        });
    }

    #[test]
    fn a_record_inside_a_message_is_never_taken_for_a_row() {
        let forged = NewRow { timestamp: 666, ..NewRow::default() };
        let mut file = encode(&NewRow { timestamp: 1, message: encode(&forged).into(), ..NewRow::default() });
        file[..HEADER_BYTES].fill(0);
        assert_eq!(decode(&file.into()), Contents { lost: 1, ..Contents::default() });
    }
}
