//! The cold payloads that a scan or a dump is about to need.
//!
//! A page is read on a thread that must not wait for the bucket. So it ends at the first cold row, and plans the fetching
//! of those ahead. Its owner then awaits [`ColdRows::fetch`], and reads the next page.

use std::{collections::VecDeque, io, sync::Arc};

use bytes::Bytes;

use crate::{
    bucket::{Bucket, BucketError, ColdReader},
    key::RowKey,
    limits::{FIRST_PAGE_BYTES, PAGE_ROWS_MAX},
    location::{Location, Remote},
    view::View,
};

/// A plan takes about 150 bytes for each, however slowly the client reads.
const PLANNED_MAX: usize = 256;

#[derive(Default)]
pub struct ColdRows {
    /// `None` until there is a plan.
    reader: Option<ColdReader>,
    /// The keys and sizes of what the reader will give.
    planned: VecDeque<(RowKey, u32)>,
    fetched: VecDeque<(RowKey, Bytes)>,
    /// The last page ended at the first of the planned rows.
    is_awaited: bool,
}

impl ColdRows {
    pub fn take(&mut self, key: &RowKey) -> Option<Bytes> {
        self.fetched.pop_front_if(|(fetched, _)| fetched == key).map(|(_, bytes)| bytes)
    }

    /// Ends a page. `upcoming` gives the wanted rows from `next` on, and `None` for each other row that it passes.
    pub fn end_page(
        &mut self,
        view: &View,
        next: &RowKey,
        is_cold: bool,
        upcoming: impl Iterator<Item = io::Result<Option<RowKey>>>,
    ) -> io::Result<()> {
        // Text has filled the page first. What was fetched would wait outside every budget, so it is fetched again.
        if !self.fetched.is_empty() {
            *self = ColdRows::default();
        }
        if is_cold && self.planned.is_empty() {
            let mut plan: Vec<(RowKey, Remote)> = Vec::new();
            for key in upcoming.take(PAGE_ROWS_MAX).filter_map(Result::transpose) {
                let key = key?;
                if let Some(Location::Cold(remote)) = view.locate(&key)? {
                    plan.push((key, remote));
                }
                if plan.len() == PLANNED_MAX {
                    break;
                }
            }
            self.plan(view.database().bucket.clone(), plan);
        }
        self.is_awaited = self.planned.front().is_some_and(|(key, _)| key == next);
        Ok(())
    }

    fn plan(&mut self, bucket: Option<Arc<Bucket>>, plan: Vec<(RowKey, Remote)>) {
        self.planned = plan.iter().map(|(key, remote)| (*key, remote.bytes)).collect();
        self.reader = Some(ColdReader::new(bucket, plan.into_iter().map(|(_, remote)| remote).collect()));
    }

    pub fn is_awaited(&self) -> bool {
        self.is_awaited
    }

    /// Fetches what fits one page, if the next page begins with a cold row.
    pub async fn fetch(&mut self) -> Result<(), BucketError> {
        let Some(reader) = self.reader.as_mut().filter(|_| std::mem::take(&mut self.is_awaited)) else { return Ok(()) };
        let mut total = 0;
        let fits = |total: usize, bytes: u32| total == 0 || total + bytes as usize <= FIRST_PAGE_BYTES / 4 * 3;
        while let Some((key, bytes)) = self.planned.pop_front_if(|(_, bytes)| fits(total, *bytes)) {
            total += bytes as usize;
            self.fetched.extend(reader.next().await?.map(|payload| (key, payload)));
        }
        Ok(())
    }
}
