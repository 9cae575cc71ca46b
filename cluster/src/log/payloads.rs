//! Keeps large payloads out of the log's database. Everything here blocks.
//!
//! Each goes to a segment, and its entry is stored with a pointer in its stead. The pointers are also listed under
//! `places/<index>`, so that a start need not read every entry to learn what the log names.

use std::io;

use pombal_proto::archive::{LogEntry, NewRow, Place, command::Kind, log_entry::Payload};
use pombal_store::{DiskFault, Segments, damaged, rocks::to_io};
use prost::Message;
use rocksdb::{DB, IteratorMode, ReadOptions, WriteBatch};

const PLACES: &[u8] = b"places/";

pub fn key(index: u64) -> Vec<u8> {
    [PLACES, &index.to_be_bytes()].concat()
}

pub fn large_rows(command: Option<&mut Kind>) -> impl Iterator<Item = &mut NewRow> {
    let rows = if let Some(Kind::Append(append)) = command { &mut append.rows[..] } else { &mut [] };
    rows.iter_mut().filter(|row| row.fingerprint.is_some())
}

pub fn command_of(entry: &mut LogEntry) -> Option<&mut Kind> {
    if let Some(Payload::Command(command)) = &mut entry.payload { command.kind.as_mut() } else { None }
}

/// Gives each large row of the command its place, and returns their size.
pub fn write(segments: &Segments, batch: &mut WriteBatch, index: u64, command: Option<&mut Kind>) -> io::Result<u64> {
    let mut listed = Vec::new();
    let mut bytes = 0;
    for row in large_rows(command) {
        if row.fingerprint.as_ref().is_some_and(|it| it.bytes as usize != row.message.len()) {
            return Err(io::Error::other("a log entry has come without one of its payloads"));
        }
        listed.extend(row.place.insert(segments.append(index, &row.message)?).encode_length_delimited_to_vec());
        bytes += row.message.len() as u64;
    }
    if !listed.is_empty() {
        batch.put(key(index), listed);
    }
    Ok(bytes)
}

/// Gives the rows their messages back, and returns their size.
pub fn read(segments: &Segments, entry: &mut LogEntry) -> io::Result<usize> {
    let mut bytes = 0;
    for row in large_rows(command_of(entry)) {
        row.message = segments.read(&row.place.ok_or_else(|| damaged("a payload in the log has no place"))?)?;
        bytes += row.message.len();
    }
    Ok(bytes)
}

/// Tells the segments what the entries from `first` on name. Returns the index of the first entry that a power cut has
/// left without its payload. Such an entry was never acknowledged, since that waits for the segments' sync.
pub fn recover(db: &DB, segments: &Segments, first: u64, committed: u64) -> io::Result<Option<u64>> {
    let mut options = ReadOptions::default();
    options.set_iterate_range(key(first)..key(u64::MAX));
    for pair in db.iterator_opt(IteratorMode::Start, options) {
        let (key, value) = pair.map_err(to_io)?;
        let index = u64::from_be_bytes(key[PLACES.len()..].try_into().map_err(damaged)?);
        let mut rest = &value[..];
        let mut places = Vec::new();
        while !rest.is_empty() {
            places.push(Place::decode_length_delimited(&mut rest).map_err(damaged)?);
        }
        for place in places.iter().filter(|place| index > committed && !segments.is_synced(place)) {
            match segments.read(place) {
                Err(error) if DiskFault::of(&error).is_some() => return Ok(Some(index)),
                outcome => drop(outcome?),
            }
        }
        segments.note_logged(index, places);
    }
    Ok(None)
}
