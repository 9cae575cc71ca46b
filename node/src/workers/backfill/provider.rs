//! Another provider, as all the streams that are fetched from it share it: its URLs, its pace and its health.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use pombal_chain::ProviderUrls;
use pombal_client::{
    BaseUrl,
    history::{Failure, Pager},
};
use pombal_proto::Address;
use tokio::{
    sync::{Semaphore, SemaphorePermit},
    time::{Instant, sleep_until},
};

use super::context::Context;

/// A provider may list any number.
const URLS_MAX: usize = 8;
const QUESTIONS_AT_ONCE: usize = 4;
const QUESTION_INTERVAL: Duration = Duration::from_millis(5);
const PAUSE_MIN: Duration = Duration::from_secs(1);
const PAUSE_MAX: Duration = Duration::from_secs(60);

pub struct Provider {
    pub listed: ProviderUrls,
    urls: Vec<BaseUrl>,
    turns: Semaphore,
    /// Held while a URL is asked what it is, so that one question does for all.
    url_in_use: tokio::sync::Mutex<UrlInUse>,
    health: Mutex<Health>,
}

struct UrlInUse {
    index: usize,
    pager: Option<Arc<Pager>>,
}

struct Health {
    next_question_at: Instant,
    answered_at: Option<Instant>,
    pause: Option<Pause>,
}

/// While it lasts, every question fails at once.
struct Pause {
    since: Instant,
    length: Duration,
    cause: Failure,
}

impl Pause {
    fn lasts(&self) -> bool {
        self.since.elapsed() < self.length
    }
}

impl Provider {
    pub fn new(listed: ProviderUrls) -> Provider {
        let urls: Vec<_> = listed.urls.iter().filter_map(|url| url.parse().ok()).take(URLS_MAX).collect();
        Provider {
            listed,
            url_in_use: UrlInUse { index: rand::random_range(0..urls.len().max(1)), pager: None }.into(),
            urls,
            turns: Semaphore::new(QUESTIONS_AT_ONCE),
            health: Health { next_question_at: Instant::now(), answered_at: None, pause: None }.into(),
        }
    }

    pub fn address(&self) -> Address {
        self.listed.provider
    }

    pub fn url_count(&self) -> usize {
        self.urls.len()
    }

    /// Why it is left alone for now, if it is.
    pub fn pause(&self) -> Option<Failure> {
        self.health.lock().pause.as_ref().filter(|pause| pause.lasts()).map(|pause| pause.cause.clone())
    }

    /// Waits until it may be asked one more question.
    pub async fn turn(&self) -> SemaphorePermit<'_> {
        let turn = self.turns.acquire().await.expect("it is never closed");
        let start = {
            let mut health = self.health.lock();
            let start = health.next_question_at.max(Instant::now());
            health.next_question_at = start + QUESTION_INTERVAL;
            start
        };
        sleep_until(start).await;
        turn
    }

    /// For the URL in use. If that does not answer, the next call tries another.
    pub async fn pager(&self, context: &Context) -> Result<Arc<Pager>, Failure> {
        let mut in_use = self.url_in_use.lock().await;
        if let Some(cause) = self.pause() {
            return Err(cause);
        }
        if let Some(pager) = &in_use.pager {
            return Ok(pager.clone());
        }
        in_use.index = (in_use.index + 1) % self.urls.len().max(1);
        let url = self.urls.get(in_use.index).ok_or_else(|| Failure::Transient("it lists no valid URL".into()))?;
        let source = context.strangers.source(url.clone(), context.limits);
        let source = source.map_err(|forbidden| Failure::Transient(forbidden.to_string()))?;
        let capabilities = source.capabilities().await?;
        Ok(in_use.pager.insert(Arc::new(Pager::new(source, capabilities))).clone())
    }

    pub async fn pager_in_use(&self) -> Option<Arc<Pager>> {
        self.url_in_use.lock().await.pager.clone()
    }

    /// Has the next question go to another URL, unless that has happened already.
    pub async fn move_on_from(&self, failed: &Arc<Pager>) {
        if self.urls.len() > 1 {
            self.url_in_use.lock().await.pager.take_if(|pager| Arc::ptr_eq(pager, failed));
        }
    }

    pub fn note_answer(&self) {
        let mut health = self.health.lock();
        health.answered_at = Some(Instant::now());
        health.pause = None;
    }

    /// A question that was first asked at `asked_at` has been given up. If others were answered meanwhile, the fault lies
    /// with its stream, and must not hold up the rest.
    pub fn note_no_answer(&self, asked_at: Instant, cause: &Failure) {
        let mut health = self.health.lock();
        if health.answered_at.is_none_or(|at| at < asked_at) && !health.pause.as_ref().is_some_and(Pause::lasts) {
            let length = health.pause.as_ref().map_or(PAUSE_MIN, |before| (before.length * 2).min(PAUSE_MAX));
            health.pause = Some(Pause { since: Instant::now(), length, cause: cause.clone() });
        }
    }
}
