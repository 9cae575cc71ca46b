//! One stream's questions to one source. Each waits for its turn, is repeated a few times, and is paid for.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use pombal_client::history::{Failure, OVERLAP_MILLIS, Page, Pager, Place, Summary, Wanted, after};
use pombal_proto::{Address, StreamPart};
use tokio::time::{Instant, sleep};

use super::{allowance::Allowance, context::Context, provider::Provider};
use crate::fair_shares::Reservation;

const ATTEMPTS_MAX: u32 = 6;
const FIRST_RETRY_PAUSE: Duration = Duration::from_millis(50);
/// Readers are waiting. So once attempts have taken this long, another is made only to try another URL.
const RETRY_TIME_MAX: Duration = Duration::from_secs(8);
const URLS_TRIED_MAX: usize = 3;
/// From this attempt on, broken answers may move on by less than the overlap.
const FIRST_LENIENT_ATTEMPT: u32 = 3;
const MEMORY_POLL: Duration = Duration::from_millis(10);
/// For a page's lines, and for those of its rows that are being checked.
const PAGE_OVERHEAD_BYTES: usize = 1 << 20;

pub struct Questions {
    pub context: Arc<Context>,
    pub provider: Arc<Provider>,
    pub allowance: Mutex<Allowance>,
}

/// A page, and the memory that it takes.
pub type PaidPage = (Page, Reservation<Address>);

impl Questions {
    /// As for the least orderly kind of node, unless the URL in use is known to be better.
    pub async fn overlap_millis(&self) -> u64 {
        self.provider.pager_in_use().await.map_or(OVERLAP_MILLIS, |pager| pager.overlap_millis()).cast_unsigned()
    }

    /// Whether the source has given enough to earn a new allowance.
    pub fn was_renewed(&self) -> bool {
        self.allowance.lock().was_renewed
    }

    /// Until it has shown otherwise.
    pub async fn has_metadata(&self) -> bool {
        self.provider.pager_in_use().await.is_none_or(|pager| pager.has_metadata())
    }

    pub async fn summary(&self, part: &StreamPart) -> anyhow::Result<Option<Summary>> {
        self.ask(|pager, _| async move {
            let start = Instant::now();
            let summary = pager.source.summary(part).await;
            self.pay(0, start);
            summary
        })
        .await
    }

    /// Rows that share one place, and are more than a page holds, are passed over.
    pub async fn page(&self, part: &StreamPart, span: (Place, i64), wanted: Wanted) -> anyhow::Result<PaidPage> {
        // Both answers to a question may be as large as is allowed.
        let bytes_max = 2 * self.context.limits.bytes;
        self.ask(|pager, attempt| async move {
            let memory = self.reserve(bytes_max + PAGE_OVERHEAD_BYTES).await;
            let start = Instant::now();
            let page = pager.page(part, span, wanted, attempt >= FIRST_LENIENT_ATTEMPT).await;
            self.pay(page.as_ref().map_or(bytes_max / 8, |page| page.bytes), start);
            match page {
                Err(Failure::Crowded(place)) => {
                    metrics::counter!("pombal_backfill_crowded_places_total").increment(1);
                    self.allowance.lock().spend(bytes_max, Duration::ZERO);
                    Ok((Page { next: Some(after(place)), ..Page::default() }, memory))
                }
                page => Ok((page?, memory)),
            }
        })
        .await
    }

    fn pay(&self, bytes: usize, start: Instant) {
        self.allowance.lock().spend(bytes, start.elapsed());
    }

    async fn reserve(&self, bytes: usize) -> Reservation<Address> {
        loop {
            match self.context.memory.reserve(self.provider.address(), bytes as u64) {
                Some(reservation) => return reservation,
                None => sleep(MEMORY_POLL).await,
            }
        }
    }

    /// `question` is given the number of the attempt, from 1.
    async fn ask<T, F>(&self, question: impl Fn(Arc<Pager>, u32) -> F) -> anyhow::Result<T>
    where
        F: Future<Output = Result<T, Failure>>,
    {
        let provider = &self.provider;
        let mut first_asked_at = None;
        let mut attempt = 1;
        loop {
            self.allowance.lock().check()?;
            let turn = provider.turn().await;
            let asked_at = *first_asked_at.get_or_insert_with(Instant::now);
            let failure = match provider.pager(&self.context).await {
                Ok(pager) => match question(pager.clone(), attempt).await {
                    Ok(answer) => {
                        provider.note_answer();
                        return Ok(answer);
                    }
                    Err(failure) => {
                        provider.move_on_from(&pager).await;
                        failure
                    }
                },
                Err(failure) => failure,
            };
            // A retired URL may refuse what the others serve.
            let has_untried_url = (attempt as usize) < provider.url_count().min(URLS_TRIED_MAX);
            let may_pass = failure.is_transient() && attempt < ATTEMPTS_MAX && asked_at.elapsed() < RETRY_TIME_MAX;
            if provider.pause().is_some() || !(has_untried_url || may_pass) {
                if failure.is_transient() {
                    provider.note_no_answer(asked_at, &failure);
                }
                return Err(failure.into());
            }
            drop(turn);
            sleep(FIRST_RETRY_PAUSE * 2u32.pow(attempt - 1)).await;
            attempt += 1;
        }
    }
}
