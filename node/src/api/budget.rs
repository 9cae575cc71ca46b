//! What all responses together may hold, and whose page is read next.
//!
//! First pages have turns of their own. While requests for `last` keep arriving, later pages are read a few at a time,
//! each after a rest, so that downloads leave the cores to the people who are opening channels.

use std::{num::NonZero, sync::Arc, time::Duration};

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore, SemaphorePermit},
    time::{Instant, sleep},
};

use super::{
    error::ApiError,
    gzip::Gzip,
    limits::{BUSY_FOR, COLD_PAGE_READS_AT_ONCE, COMPRESSORS_MAX, PAGE_READS_AT_ONCE, RESTED_BYTES_PER_MILLISECOND},
    socket::{Claim, ConnectionState},
};

/// Each kind of page waits only for its own kind.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum PageKind {
    FirstOfLast,
    FirstOfRange,
    Later,
    /// A page that waits for the bucket, which may be slow or away.
    Cold,
}

pub struct Budget {
    /// By [`PageKind`].
    turns: [Arc<Semaphore>; 4],
    /// One for every two cores.
    paced_pages: Semaphore,
    last_request: Mutex<Option<Instant>>,
    /// One permit a byte.
    unsent: Arc<Semaphore>,
    unsent_max: usize,
    compressors: Arc<Semaphore>,
}

/// Bytes that count against the budget until the connection drops them.
struct Page {
    bytes: Bytes,
    _share: OwnedSemaphorePermit,
    _claim: Claim,
}

impl AsRef<[u8]> for Page {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Budget {
    pub fn new(unsent_max: usize) -> Budget {
        let turns = [PAGE_READS_AT_ONCE, PAGE_READS_AT_ONCE, PAGE_READS_AT_ONCE, COLD_PAGE_READS_AT_ONCE]
            .map(|count| Arc::new(Semaphore::new(count)));
        let unsent = Arc::new(Semaphore::new(unsent_max));
        let paced_pages = Semaphore::new(std::thread::available_parallelism().map_or(1, NonZero::get).div_ceil(2));
        let compressors = Arc::new(Semaphore::new(COMPRESSORS_MAX));
        Budget { turns, paced_pages, last_request: None.into(), unsent, unsent_max, compressors }
    }

    /// `None` while too many answers have one. The answer is then sent as it is.
    pub fn compressor(&self) -> Option<Gzip> {
        Gzip::try_new(&self.compressors)
    }

    pub fn is_scarce(&self) -> bool {
        self.unsent.available_permits() < self.unsent_max / 4
    }

    pub fn is_ample(&self) -> bool {
        self.unsent.available_permits() > self.unsent_max / 4 * 3
    }

    pub fn note_request(&self) {
        *self.last_request.lock() = Some(Instant::now());
    }

    fn is_busy(&self) -> bool {
        self.last_request.lock().is_some_and(|at| at.elapsed() < BUSY_FOR)
    }

    /// To be held until the page is paid for, so that pages outside the budget are few.
    pub async fn turn(&self, turn: PageKind) -> Result<OwnedSemaphorePermit, ApiError> {
        self.turns[turn as usize].clone().acquire_owned().await.map_err(|_| ApiError::Overloaded)
    }

    /// To be held while a later page is read. The rest goes by the size of the page that was last read.
    pub async fn give_way(&self, page_bytes: usize) -> Option<SemaphorePermit<'_>> {
        if !self.is_busy() {
            return None;
        }
        let paced_turn = self.paced_pages.acquire().await.ok().filter(|_| self.is_busy())?;
        sleep(Duration::from_millis(page_bytes as u64) / RESTED_BYTES_PER_MILLISECOND).await;
        Some(paced_turn)
    }

    /// `held` is the memory that `bytes` keeps alive.
    pub async fn pay(&self, bytes: Bytes, held: usize, connection: &Arc<ConnectionState>) -> Result<Bytes, ApiError> {
        let share = self.unsent.clone().acquire_many_owned(held as u32).await.map_err(|_| ApiError::Overloaded)?;
        Ok(Bytes::from_owner(Page { bytes, _share: share, _claim: connection.claim() }))
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[test]
    fn only_so_many_answers_hold_a_compressor() {
        let budget = Budget::new(1);
        let mut held: Vec<_> = std::iter::from_fn(|| budget.compressor()).take(COMPRESSORS_MAX + 1).collect();
        assert_eq!(held.len(), COMPRESSORS_MAX);
        held.pop();
        assert!(budget.compressor().is_some());
    }

    #[tokio::test]
    async fn downloads_give_way_only_while_requests_arrive_and_never_take_a_turn_from_last() {
        let budget = Budget::new(1);
        let downloads = [PageKind::FirstOfRange, PageKind::Later].repeat(PAGE_READS_AT_ONCE);
        let _downloads = futures::future::join_all(downloads.into_iter().map(|turn| budget.turn(turn))).await;
        let is_free = |turn| budget.turn(turn).now_or_never().is_some();
        assert_eq!([PageKind::FirstOfLast, PageKind::FirstOfRange, PageKind::Later].map(is_free), [true, false, false]);

        let goes_at_once = || budget.give_way(1 << 20).now_or_never().is_some();
        assert!(goes_at_once());
        // As if they kept arriving.
        *budget.last_request.lock() = Some(Instant::now() + Duration::from_secs(3600));
        assert!(!goes_at_once());
        assert!(budget.give_way(1 << 20).await.is_some());
        budget.note_request();
        sleep(BUSY_FOR).await;
        assert!(goes_at_once());
    }
}
