//! What came of an import.

use std::{
    collections::BTreeMap,
    io::{self, Write},
};

use serde::{Deserialize, Serialize};

#[derive(Default, Serialize, Deserialize)]
pub struct Tally {
    pub streams: BTreeMap<String, Counts>,
    /// Those that have yet to be reported. They may be millions, so they are not kept.
    #[serde(skip)]
    skips: Vec<Skip>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Counts {
    pub stored: u64,
    pub stored_bytes: u64,
    /// Rows that were there already.
    pub present: u64,
    pub tombstones: u64,
    pub skipped: BTreeMap<String, u64>,
}

/// A row that was left out.
#[derive(Default)]
pub struct Skip {
    pub stream: String,
    pub partition: u32,
    pub timestamp: u64,
    pub sequence: u32,
    pub reason: &'static str,
}

impl Counts {
    pub fn add_stored(&mut self, bytes: u64) {
        (self.stored, self.stored_bytes) = (self.stored + 1, self.stored_bytes + bytes);
    }
}

impl Tally {
    pub fn stream(&mut self, id: &str) -> &mut Counts {
        self.streams.entry(id.to_owned()).or_default()
    }

    pub fn skip(&mut self, place: Skip, reason: &'static str) {
        *self.stream(&place.stream).skipped.entry(reason.to_owned()).or_default() += 1;
        self.skips.push(Skip { reason, ..place });
    }

    /// Adds `part`, and names each of its skipped rows on standard error.
    pub fn absorb(&mut self, part: Tally) {
        let errors = &mut io::BufWriter::new(io::stderr().lock());
        for Skip { stream, partition, timestamp, sequence, reason } in part.skips {
            let _ =
                writeln!(errors, "skipped {:?} at {timestamp}:{sequence}: {reason}", format!("{stream}#{partition}"));
        }
        for (id, Counts { stored, stored_bytes, present, tombstones, skipped }) in part.streams {
            let counts = self.stream(&id);
            counts.stored += stored;
            counts.stored_bytes += stored_bytes;
            counts.present += present;
            counts.tombstones += tombstones;
            skipped.into_iter().for_each(|(reason, count)| *counts.skipped.entry(reason).or_default() += count);
        }
    }
}
