//! A file of any size, as the objects `<name>.<part>`. Each is one encrypted block.

use std::{path::Path, sync::Arc};

use bytes::Bytes;
use tokio::{fs::File, io::AsyncReadExt};

use super::{client::Bucket, error::BucketError};

/// Part of the format.
const PART_BYTES: u64 = 2 << 20;

/// An empty file has one empty part.
fn part_count(bytes: u64) -> u64 {
    bytes.div_ceil(PART_BYTES).max(1)
}

pub(super) fn parts_of(name: &str, bytes: u64) -> impl Iterator<Item = String> {
    (0..part_count(bytes)).map(move |part| format!("{name}.{part}"))
}

/// The name of the file of which this is a part.
pub fn file_of_part(part: &str) -> &str {
    part.rsplit_once('.').map_or(part, |(name, _)| name)
}

pub struct PartsReader {
    bucket: Arc<Bucket>,
    name: String,
    parts: std::ops::Range<u64>,
}

impl PartsReader {
    pub fn new(bucket: Arc<Bucket>, name: String, bytes: u64) -> PartsReader {
        PartsReader { bucket, name, parts: 0..part_count(bytes) }
    }

    /// `None` after the last.
    pub async fn next(&mut self) -> Result<Option<Bytes>, BucketError> {
        let Some(part) = self.parts.next() else { return Ok(None) };
        self.bucket.get(&format!("{}.{part}", self.name)).await.map(Some)
    }
}

impl Bucket {
    /// Returns its size.
    pub async fn put_file(&self, name: &str, path: &Path) -> std::io::Result<u64> {
        let mut file = File::open(path).await?;
        let bytes = file.metadata().await?.len();
        for part in 0..part_count(bytes) {
            // It is held twice: as it is, and encrypted.
            let _memory = self.upload_memory(2 * PART_BYTES.min(bytes) as usize).await;
            let mut plain = Vec::with_capacity(PART_BYTES.min(bytes) as usize);
            (&mut file).take(PART_BYTES).read_to_end(&mut plain).await?;
            self.put(&format!("{name}.{part}"), &plain).await?;
        }
        Ok(bytes)
    }
}
