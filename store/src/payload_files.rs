//! A checkpoint's large payloads, as files that can be sent. Everything here blocks.
//!
//! A segment has holes, and an object has payloads that no row names. So each is sent as the payloads alone that the
//! checkpoint's rows name, one after another, in the order of their offsets. The receiver has the same rows, and can tell
//! from them where each begins.
//!
//! A file is called `<segment>-<hash>.payloads` or `<object>-<hash>.cold`. The hash is of its payloads' hashes, so a file
//! that a backup already has is known by its name.

use std::{
    fs, io,
    path::{Path, PathBuf},
    sync::Arc,
};

use pombal_proto::archive::Place;
use prost::Message;
use rocksdb::WriteBatch;

use crate::{
    bucket::Bucket,
    database::Database,
    error::damaged,
    families::DEFAULT,
    location::{Location, Remote},
    payload_keys::{self as keys, CONTENTS, EXTENT, OWN, PLACE, SWEPT},
    payload_reader::{Holder, PayloadReader},
    rocks::to_io,
    segments::Segments,
    view::View,
};

const LOCAL_EXTENSION: &str = ".payloads";
const COLD_EXTENSION: &str = ".cold";

pub struct PayloadFiles {
    view: View,
    segments: Arc<Segments>,
    bucket: Option<Arc<Bucket>>,
    /// The segment, and then the object, from which the search goes on.
    next_segment: Option<u64>,
    next_object: Option<u64>,
}

pub struct PayloadFile {
    pub name: String,
    pub payloads: PayloadReader,
}

pub fn is_payload_file(name: &str) -> bool {
    name.ends_with(LOCAL_EXTENSION) || name.ends_with(COLD_EXTENSION)
}

/// The object whose cold payloads a file of this name has.
pub fn cold_file_object(name: &str) -> Option<u64> {
    number_in(name, COLD_EXTENSION)
}

fn number_in(name: &str, extension: &str) -> Option<u64> {
    u64::from_str_radix(name.strip_suffix(extension)?.split_once('-')?.0, 16).ok()
}

/// The lowest number from `next` on that has a key under `prefix`. `next` moves past it.
fn advance(view: &View, prefix: &[u8], next: &mut Option<u64>) -> io::Result<Option<u64>> {
    let Some(start) = *next else { return Ok(None) };
    let first = view.walk(&keys::numbered(prefix, start), &keys::end_of(prefix)).next().transpose()?;
    let number = first.map(|(key, _)| keys::number_in(prefix, &key)).transpose()?;
    *next = number.and_then(|number| number.checked_add(1));
    Ok(number)
}

impl PayloadFiles {
    pub(crate) fn new(rows: Database, segments: Arc<Segments>, bucket: Option<Arc<Bucket>>, with_cold: bool) -> Self {
        let view = View::of(Arc::new(rows));
        PayloadFiles { view, segments, bucket, next_segment: Some(0), next_object: with_cold.then_some(0) }
    }

    pub fn next_file(&mut self) -> io::Result<Option<PayloadFile>> {
        let mut hashes = blake3::Hasher::new();
        let mut locations = Vec::new();
        let (number, extension) = loop {
            if let Some(segment) = advance(&self.view, EXTENT, &mut self.next_segment)? {
                for (key, place) in self.view.extents(&keys::numbered(EXTENT, segment))? {
                    let payload = self.view.large_payload(&key)?.ok_or_else(|| damaged("a place has no payload"))?;
                    hashes.update(payload.hash());
                    locations.push(Location::Local(place));
                }
                break (segment, LOCAL_EXTENSION);
            }
            let Some(object) = advance(&self.view, CONTENTS, &mut self.next_object)? else { return Ok(None) };
            for (_, payload) in self.view.contents(object)?.iter().filter(|(_, payload)| payload.is_cold) {
                let remote = Remote::from(payload);
                hashes.update(&remote.hash);
                locations.push(Location::Cold(remote));
            }
            if !locations.is_empty() {
                break (object, COLD_EXTENSION);
            }
        };
        Ok(Some(PayloadFile {
            name: format!("{number:x}-{}{extension}", hex::encode(&hashes.finalize().as_bytes()[..16])),
            payloads: PayloadReader::new(Holder::Checkpoint(self.segments.clone()), self.bucket.clone(), locations),
        }))
    }
}

/// Makes the `.payloads` files in `folder` this member's segments, and points the rows of `database` at them.
pub fn adopt(database: Arc<Database>, folder: &Path, segments: &Segments) -> io::Result<()> {
    let mut files: std::collections::HashMap<u64, PathBuf> = Default::default();
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        files.extend(number_in(&entry.file_name().to_string_lossy(), LOCAL_EXTENSION).map(|it| (it, entry.path())));
    }
    let senders = View::of(database.clone());
    forget_places(&database)?;
    let mut next = Some(0);
    while let Some(theirs) = advance(&senders, EXTENT, &mut next)? {
        let places = senders.extents(&keys::numbered(EXTENT, theirs))?;
        let bytes: u64 = places.iter().map(|(_, place)| u64::from(place.bytes)).sum();
        let file = files.get(&theirs).filter(|file| file.metadata().is_ok_and(|it| it.len() == bytes));
        let file = file.ok_or_else(|| io::Error::other(format!("the copy lacks the payloads of segment {theirs}")))?;
        let segment = segments.adopt(file)?;
        let mut batch = WriteBatch::default();
        let mut offset = 0;
        for (key, place) in places {
            batch.put(keys::of_row(PLACE, &key), Place { segment, offset, ..place }.encode_to_vec());
            batch.put(keys::extent(segment, offset), key.to_vec().encode_to_vec());
            offset += u64::from(place.bytes);
        }
        batch.put(keys::numbered(SWEPT, segment), 0u64.encode_to_vec());
        database.db.write_without_wal(batch).map_err(to_io)?;
    }
    segments.sync_names()?;
    database.flush()
}

/// For rows that come from another member, without its segments.
pub fn forget_places(database: &Database) -> io::Result<()> {
    let mut batch = WriteBatch::default();
    batch.delete_range_cf(database.family(DEFAULT), OWN, &keys::end_of(OWN));
    database.db.write_without_wal(batch).map_err(to_io)
}
