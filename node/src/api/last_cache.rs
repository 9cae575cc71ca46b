//! Whole answers to `last`, kept until their stream's rows change. Every app in a channel polls for the same few.
//!
//! This is asked after the read barrier and the access check, and saves only the scan and its encoding.

use bytes::Bytes;
use moka::future::Cache;
use pombal_cluster::{Position, Reader, Selection};

use super::format::Format;

/// What an answer costs beyond its own bytes.
const ENTRY_BYTES: usize = 512;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Request {
    stream_number: u64,
    partition: u32,
    count: usize,
    format: Format,
    may_compress: bool,
}

/// A request whose answer can be kept, and the version of the stream at which it is asked.
#[derive(Clone, Copy)]
pub struct CacheKey(Request, u64);

#[derive(Clone)]
pub struct Answer {
    pub body: Bytes,
    pub is_gzip: bool,
}

pub struct LastCache(Cache<Request, (u64, Answer)>);

impl CacheKey {
    pub fn of(
        reader: &Reader,
        partition: u32,
        selection: &Selection,
        format: Format,
        may_compress: bool,
    ) -> Option<CacheKey> {
        let &Selection::Last { count, to: Position::LAST } = selection else { return None };
        let key = Request { stream_number: reader.entry()?.number, partition, count, format, may_compress };
        Some(CacheKey(key, reader.version()))
    }
}

impl LastCache {
    pub fn new(bytes_max: usize) -> LastCache {
        let cost = |_: &Request, (_, answer): &(u64, Answer)| (answer.body.len() + ENTRY_BYTES) as u32;
        LastCache(Cache::builder().max_capacity(bytes_max as u64).weigher(cost).build())
    }

    pub async fn get(&self, CacheKey(key, version): CacheKey) -> Option<Answer> {
        self.0.get(&key).await.filter(|(kept, _)| *kept == version).map(|(_, answer)| answer)
    }

    pub async fn insert(&self, CacheKey(key, version): CacheKey, body: &[u8], is_gzip: bool) {
        self.0.insert(key, (version, Answer { body: Bytes::copy_from_slice(body), is_gzip })).await;
        // Its upkeep would otherwise wait for dozens of answers, whatever their size.
        self.0.run_pending_tasks().await;
    }
}
