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

/// The rows that are whole, and how many are damaged. A last write that was cut short is not damage.
///
/// A damaged length ends the file. A message's content can imitate a record, so searching for the next one could let
/// in a row that was never checked.
pub fn decode(file: &Bytes) -> (Vec<NewRow>, usize) {
    let mut rows = Vec::new();
    let mut damaged = 0;
    let mut at = 0;
    while let Some(header) = file.get(at..at + HEADER_BYTES) {
        let number = |field: usize| u32::from_be_bytes(std::array::from_fn(|byte| header[4 * field + byte]));
        if crc32fast::hash(&header[..4]) != number(1) {
            return (rows, damaged + 1);
        }
        let body = at + HEADER_BYTES..at + HEADER_BYTES + number(0) as usize;
        let Some(bytes) = file.get(body.clone()) else { break };
        match NewRow::decode(file.slice(body.clone())) {
            Ok(row) if crc32fast::hash(bytes) == number(2) => rows.push(row),
            _ => damaged += 1,
        }
        at = body.end;
    }
    (rows, damaged)
}

/// This blocks.
pub fn read_rows(path: &Path) -> io::Result<Vec<NewRow>> {
    let (rows, damaged) = decode(&fs::read(path)?.into());
    if damaged > 0 {
        tracing::error!("{path:?} is damaged, and some of its messages are lost to this member; check its disk");
        count_drained("damaged", damaged);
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
    fn a_cut_or_flipped_file_yields_only_rows_that_were_written() {
        let config = Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::with_cases(500) };
        proptest!(config, |(messages in vec(vec(any::<u8>(), 0..100), 1..8), at in any::<Index>(), bit in 0..8u8)| {
            let row = |(timestamp, message)| NewRow { timestamp, message: Bytes::from(message), ..NewRow::default() };
            let rows: Vec<NewRow> = (1..).zip(messages).map(row).collect();
            let mut file: Vec<u8> = rows.iter().flat_map(encode).collect();
            prop_assert_eq!(file.len(), rows.iter().map(record_bytes).sum::<usize>());
            prop_assert_eq!(decode(&file.clone().into()), (rows.clone(), 0));

            let at = at.index(file.len());
            let starts = rows.iter().scan(0, |end, row| Some(std::mem::replace(end, *end + record_bytes(row))));
            let whole = starts.filter(|&start| start <= at).count() - 1;
            prop_assert_eq!(decode(&Bytes::copy_from_slice(&file[..at])), (rows[..whole].to_vec(), 0));

            file[at] ^= 1 << bit;
            let (found, damaged) = decode(&file.into());
            prop_assert_eq!(damaged, 1);
            prop_assert!(found == rows[..whole] || found == [&rows[..whole], &rows[whole + 1..]].concat());
        });
    }
}
