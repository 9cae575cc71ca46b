//! A snapshot that is too large for one message travels as a *run*: chunks of its JSON text, and then a manifest.

use std::collections::{BTreeMap, HashMap};

use serde::Deserialize;
use serde_json::{Value, json, value::RawValue};

use super::json;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// An account's state, to itself.
    Sync,
    /// A channel's moderation.
    Admin,
}

#[derive(Clone, Copy)]
pub struct Limit {
    /// The app's own measure.
    pub utf16_units: usize,
    /// Of a row's text. Other scripts than Latin, and escapes, take several for each unit.
    pub bytes: usize,
}

/// What a chunk's other fields take.
const CHUNK_OVERHEAD_BYTES: usize = 256;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Row<'a> {
    #[serde(rename = "type")]
    kind: String,
    v: u64,
    ts: u64,
    rev: Option<u64>,
    #[serde(alias = "syncId")]
    run_id: Option<String>,
    chunk_index: Option<usize>,
    chunk_count: Option<usize>,
    /// Not decoded yet: older apps cut a surrogate pair in two, and only the joined text has it whole.
    #[serde(borrow)]
    data: Option<&'a RawValue>,
}

impl Kind {
    /// The `type` of a whole snapshot, a chunk and a manifest, and the name of the run's id.
    fn names(self) -> [&'static str; 4] {
        match self {
            Kind::Sync => ["sync", "sync_chunk", "sync_manifest", "syncId"],
            Kind::Admin => ["ADMIN_STATE", "admin_chunk", "admin_manifest", "runId"],
        }
    }

    fn chunks_read_max(self) -> usize {
        if self == Kind::Admin { 64 } else { usize::MAX }
    }
}

/// The texts of the rows for a snapshot's text. There is one, the text itself, if that fits.
pub fn split(kind: Kind, text: &str, run_id: &str, limit: Limit) -> Vec<String> {
    let head = serde_json::from_str::<Row>(text).ok();
    let fits = text.len() <= limit.bytes && text.encode_utf16().count() <= limit.utf16_units;
    let Some(Row { ts, rev, .. }) = head.filter(|_| !fits) else { return vec![text.to_owned()] };
    let mut pieces = Vec::new();
    let (mut start, mut units, mut bytes) = (0, 0, CHUNK_OVERHEAD_BYTES);
    for (at, character) in text.char_indices() {
        let escaped = character.len_utf8() + usize::from(matches!(character, '"' | '\\'));
        if units + character.len_utf16() > limit.utf16_units || bytes + escaped > limit.bytes {
            pieces.push(&text[start..at]);
            (start, units, bytes) = (at, 0, CHUNK_OVERHEAD_BYTES);
        }
        units += character.len_utf16();
        bytes += escaped;
    }
    pieces.push(&text[start..]);

    let [_, chunk, manifest, id_name] = kind.names();
    let row = |kind: &str, piece: Option<(usize, &str)>| {
        let mut row = json!({ "type": kind, "v": 1, "ts": ts, id_name: run_id, "chunkCount": pieces.len() });
        rev.into_iter().for_each(|rev| row["rev"] = rev.into());
        if let Some((index, data)) = piece {
            (row["chunkIndex"], row["data"]) = (index.into(), data.into());
        }
        row.to_string()
    };
    let chunks = pieces.iter().copied().enumerate().map(|piece| row(chunk, Some(piece)));
    chunks.chain([row(manifest, None)]).collect()
}

/// What some rows' texts hold.
#[derive(Default)]
pub struct Joined {
    pub snapshots: Vec<Value>,
    /// The `ts` of each run that has its manifest, and lacks a chunk.
    pub unfinished: Vec<u64>,
}

/// The rows may come in any order, and more than once.
pub fn join<'a>(kind: Kind, texts: impl IntoIterator<Item = &'a str>) -> Joined {
    let [whole, chunk, manifest, _] = kind.names();
    let mut joined = Joined::default();
    let mut chunks = HashMap::<_, BTreeMap<_, _>>::new();
    let mut manifests = BTreeMap::new();
    for text in texts {
        let Some(row) = serde_json::from_str::<Row>(text).ok().filter(|row| row.v == 1) else { continue };
        let literal = row.data.and_then(|data| data.get().strip_prefix('"')?.strip_suffix('"'));
        match (row.run_id, row.chunk_index.zip(literal), row.chunk_count) {
            _ if row.kind == whole => joined.snapshots.extend(json::parse(text)),
            (Some(id), Some((index, data)), _) if row.kind == chunk => {
                _ = chunks.entry(id).or_default().insert(index, data)
            }
            (Some(id), _, Some(count)) if row.kind == manifest && count <= kind.chunks_read_max() => {
                manifests.insert(id, (count, row.ts, row.rev));
            }
            _ => {}
        }
    }
    for (id, (count, ts, rev)) in manifests {
        let pieces = chunks.remove(&id).unwrap_or_default();
        let Some(literal) = (0..count).map(|index| pieces.get(&index).copied()).collect::<Option<String>>() else {
            joined.unfinished.push(ts);
            continue;
        };
        let snapshot = json::parse::<String>(&format!("\"{literal}\"")).and_then(|text| json::parse::<Value>(&text));
        let is_it = |it: &Value| it["type"] == whole && it["v"] == 1 && it["ts"] == ts && it["rev"].as_u64() == rev;
        joined.snapshots.extend(snapshot.filter(is_it));
    }
    joined
}

pub fn new_run_id() -> String {
    hex::encode(rand::random::<[u8; 8]>())
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn a_run_fits_its_limit_and_is_whole_only_with_every_row(name in r#"[a"\\\né鳩🕊]{0,400}"#, bytes in 300..900usize) {
            let snapshot = json!({ "type": "sync", "v": 1, "ts": 5, "data": { "username": name } });
            let rows = split(Kind::Sync, &snapshot.to_string(), "run", Limit { utf16_units: 200, bytes });
            prop_assert!(rows.iter().all(|row| row.len() <= bytes));
            prop_assert_eq!(join(Kind::Sync, rows.iter().rev().map(String::as_str)).snapshots, [snapshot]);
            prop_assert!(join(Kind::Sync, rows[1..].iter().map(String::as_str)).snapshots.is_empty());
        }
    }
}
