//! The framing of an export. The reader and the writer work on whatever they are given, and open nothing.
//!
//! ```text
//! | "pombal-export\n" | version: 4 | then for each record: | length: 4 | ExportRecord | checksum: 4 |
//! ```
//!
//! Numbers are big-endian. Each checksum is the CRC-32 of all that came before it but the checksums, so a record that
//! is missing or out of place is noticed too.

use std::io::{self, Read, Write};

use bytes::Bytes;
use crc32fast::Hasher;
use prost::Message;

use crate::{
    archive::{Blank, ExportRecord, ExportedRow, TombstoneRecord, export_record::Kind},
    limits::MESSAGE_BYTES_MAX,
};

const MAGIC: &[u8; 14] = b"pombal-export\n";
const VERSION: u32 = 2;
const RECORD_BYTES_MAX: usize = MESSAGE_BYTES_MAX + 1024;

#[derive(Clone, Debug, PartialEq)]
pub enum Record {
    Row(ExportedRow),
    Tombstone(TombstoneRecord),
    /// The subject of a block.
    Blocked(String),
    /// The export has every erasure and block from before this time, in milliseconds since the epoch.
    CompleteAt(u64),
}

#[derive(Debug, thiserror::Error)]
pub enum Unreadable {
    #[error("it is not a Pombal export")]
    Foreign,
    #[error("it has version {0} and this release knows {VERSION}; run a newer release")]
    Version(u32),
    #[error("it is cut short in record {record}, which starts at byte {offset}")]
    Truncated { record: u64, offset: u64 },
    #[error("it is damaged in record {record}, which starts at byte {offset}")]
    Damaged { record: u64, offset: u64 },
    #[error("it goes on after its end, at byte {0}")]
    Trailing(u64),
    #[error(transparent)]
    Io(#[from] io::Error),
}

pub struct Writer<W> {
    out: W,
    checksum: Hasher,
}

fn header(version: u32) -> (Vec<u8>, Hasher) {
    let bytes = [&MAGIC[..], &version.to_be_bytes()].concat();
    let mut checksum = Hasher::new();
    checksum.update(&bytes);
    (bytes, checksum)
}

impl<W: Write> Writer<W> {
    pub fn new(mut out: W) -> io::Result<Writer<W>> {
        let (bytes, checksum) = header(VERSION);
        out.write_all(&bytes)?;
        Ok(Writer { out, checksum })
    }

    pub fn write(&mut self, record: Record) -> io::Result<()> {
        self.frame(match record {
            Record::Row(row) => Kind::Row(row),
            Record::Tombstone(tombstone) => Kind::Tombstone(tombstone),
            Record::Blocked(subject) => Kind::Blocked(subject),
            Record::CompleteAt(time) => Kind::CompleteAt(time),
        })
    }

    /// Without this, a reader takes the export for one that was cut short.
    pub fn finish(mut self) -> io::Result<W> {
        self.frame(Kind::End(Blank {}))?;
        self.out.flush()?;
        Ok(self.out)
    }

    fn frame(&mut self, kind: Kind) -> io::Result<()> {
        let body = ExportRecord { kind: Some(kind) }.encode_to_vec();
        for piece in [&(body.len() as u32).to_be_bytes()[..], &body] {
            self.checksum.update(piece);
            self.out.write_all(piece)?;
        }
        self.out.write_all(&self.checksum.clone().finalize().to_be_bytes())
    }
}

pub struct Reader<R> {
    input: R,
    checksum: Hasher,
    records: u64,
    offset: u64,
}

impl<R: Read> Reader<R> {
    pub fn new(mut input: R) -> Result<Reader<R>, Unreadable> {
        let (expected, _) = header(VERSION);
        let mut found = Vec::new();
        input.by_ref().take(expected.len() as u64).read_to_end(&mut found)?;
        match found.strip_prefix(MAGIC).and_then(<[u8]>::first_chunk).copied().map(u32::from_be_bytes) {
            Some(version @ 1..=VERSION) => {
                Ok(Reader { input, checksum: header(version).1, records: 0, offset: found.len() as u64 })
            }
            Some(version) => Err(Unreadable::Version(version)),
            None if expected.starts_with(&found) => Err(Unreadable::Truncated { record: 0, offset: 0 }),
            None => Err(Unreadable::Foreign),
        }
    }

    /// The bytes read so far.
    pub fn offset(&self) -> u64 {
        self.offset
    }

    /// `None` only at the proper end.
    pub fn read(&mut self) -> Result<Option<Record>, Unreadable> {
        self.records += 1;
        let record = self.records;
        let offset = self.offset;
        let mut fill = |buffer: &mut [u8]| {
            self.input.read_exact(buffer).map_err(|error| match error.kind() {
                io::ErrorKind::UnexpectedEof => Unreadable::Truncated { record, offset },
                _ => error.into(),
            })
        };
        let mut length = [0; 4];
        let mut checksum = [0; 4];
        fill(&mut length)?;
        let size = Some(u32::from_be_bytes(length) as usize).filter(|&size| size <= RECORD_BYTES_MAX);
        let mut body = vec![0; size.ok_or(Unreadable::Damaged { record, offset })?];
        fill(&mut body)?;
        fill(&mut checksum)?;
        self.checksum.update(&length);
        self.checksum.update(&body);
        self.offset += 8 + body.len() as u64;

        let is_sound = self.checksum.clone().finalize().to_be_bytes() == checksum;
        match ExportRecord::decode(Bytes::from(body)).ok().filter(|_| is_sound).and_then(|record| record.kind) {
            Some(Kind::Row(row)) => Ok(Some(Record::Row(row))),
            Some(Kind::Tombstone(tombstone)) => Ok(Some(Record::Tombstone(tombstone))),
            Some(Kind::Blocked(subject)) => Ok(Some(Record::Blocked(subject))),
            Some(Kind::CompleteAt(time)) => Ok(Some(Record::CompleteAt(time))),
            Some(Kind::End(_)) if self.input.read(&mut [0])? == 0 => Ok(None),
            Some(Kind::End(_)) => Err(Unreadable::Trailing(self.offset)),
            None => Err(Unreadable::Damaged { record, offset }),
        }
    }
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

    fn read_all(bytes: &[u8]) -> Result<Vec<Record>, Unreadable> {
        let mut reader = Reader::new(bytes)?;
        std::iter::from_fn(|| reader.read().transpose()).collect()
    }

    fn record() -> impl Strategy<Value = Record> {
        let tombstone = any::<u64>()
            .prop_map(|timestamp| Record::Tombstone(TombstoneRecord { timestamp, ..TombstoneRecord::default() }));
        let row =
            (vec(any::<u8>(), 0..40), any::<i64>(), any::<bool>()).prop_map(|(message, stored_at, unverified)| {
                Record::Row(ExportedRow { message: message.into(), stored_at: Some(stored_at), unverified })
            });
        prop_oneof![tombstone, row]
    }

    #[test]
    fn whole_exports_read_back_and_no_cut_flip_or_gap_goes_unnoticed() {
        let config = Config {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            max_shrink_iters: 1000,
            ..Config::with_cases(4)
        };
        proptest!(config, |(records in vec(record(), 1..16), first_bit in 0..8usize, gap in any::<Index>())| {
            let mut writer = Writer::new(Vec::new()).unwrap();
            let mut starts = Vec::new();
            for record in &records {
                starts.push(writer.out.len());
                writer.write(record.clone()).unwrap();
            }
            starts.push(writer.out.len());
            let bytes = writer.finish().unwrap();
            prop_assert_eq!(&read_all(&bytes).unwrap(), &records);

            for at in 0..bytes.len() {
                let start = starts.iter().rfind(|&&start| start <= at).map_or(0, |&start| start as u64);
                let cut = read_all(&bytes[..at]);
                let is_located = matches!(cut, Err(Unreadable::Truncated { offset, .. }) if offset == start);
                prop_assert!(is_located, "{at}: {cut:?}");
                let mut flipped = bytes.clone();
                flipped[at] ^= 1 << ((first_bit + at) % 8);
                match read_all(&flipped) {
                    Err(Unreadable::Damaged { offset, .. } | Unreadable::Truncated { offset, .. }) => {
                        prop_assert_eq!(offset, start)
                    }
                    other => prop_assert!(other.is_err() && start == 0, "{at}: {other:?}"),
                }
            }
            let gap = gap.index(records.len());
            let gapped = read_all(&[&bytes[..starts[gap]], &bytes[starts[gap + 1]..]].concat());
            prop_assert!(matches!(gapped, Err(Unreadable::Damaged { .. })), "{gapped:?}");
            prop_assert!(matches!(read_all(&[&bytes[..], &bytes].concat()), Err(Unreadable::Trailing(_))));
        });
    }
}
