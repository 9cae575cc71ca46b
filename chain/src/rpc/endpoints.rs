//! Chooses among the RPC URLs.
//!
//! A request goes to the first URL in the operator's order that is not resting after a failure, and on to the next if
//! that one does not answer. So requests return to the preferred URL as soon as it works again.

use std::time::Duration;

use futures::future::join_all;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::time::Instant;

use super::{
    Failure,
    endpoint::{Endpoint, Health, Service},
    http::Server,
    pace::Pace,
};
use crate::{Head, Settings};

/// The time for one request, over all URLs.
pub const CALL_TIMEOUT: Duration = Duration::from_secs(4);

pub struct Endpoints {
    list: Vec<Endpoint>,
    pub pace: Pace,
    chain_id: u64,
    max_head_age: Option<Duration>,
    /// Milliseconds since the epoch, as well as this member knows them.
    now_millis: fn() -> u64,
}

/// What a refusal says about the URL.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Refusal {
    /// Any sound RPC answers this request.
    IsAFault,
    /// It names a block that a sound RPC may lack, or it is a transaction.
    IsExpected,
}

impl Endpoints {
    pub fn new(settings: &Settings, client: &reqwest::Client, now_millis: fn() -> u64) -> Endpoints {
        let endpoint = |url: &url::Url| Endpoint::new(Server::new(client.clone(), url.clone()));
        Endpoints {
            list: settings.rpc_urls.iter().map(endpoint).collect(),
            pace: Pace::new(settings.calls_per_second),
            chain_id: settings.chain_id,
            max_head_age: settings.max_head_age,
            now_millis,
        }
    }

    pub fn all(&self) -> &[Endpoint] {
        &self.list
    }

    /// The places of all URLs in [`Endpoints::all`], the healthiest first. Among equals, the one at `start` leads.
    pub fn ranked(&self, service: Service, start: usize) -> Vec<usize> {
        let count = self.list.len();
        let mut places: Vec<usize> = (0..count).map(|step| (start % count + step) % count).collect();
        places.sort_by_cached_key(|&place| self.list[place].health(service));
        places
    }

    /// The caller has paid the pace for one request.
    pub async fn request<R: DeserializeOwned>(
        &self,
        method: &str,
        params: &Value,
        refusal: Refusal,
    ) -> Result<R, Failure> {
        let attempt = |place: usize, deadline| async move {
            self.check(&self.list[place], deadline).await?;
            self.list[place].post(method, params, time_left(deadline)).await
        };
        self.first_answer(Service::of(method), refusal, attempt).await
    }

    /// The caller has paid the pace for one request.
    pub async fn head(&self) -> Result<Head, Failure> {
        let attempt = |place: usize, deadline| async move {
            self.check_chain(&self.list[place], deadline).await?;
            self.fresh_head(&self.list[place], deadline).await
        };
        self.first_answer(Service::Other, Refusal::IsAFault, attempt).await
    }

    async fn first_answer<T, F: Future<Output = Result<T, Failure>>>(
        &self,
        service: Service,
        refusal: Refusal,
        attempt: impl Fn(usize, Instant) -> F,
    ) -> Result<T, Failure> {
        let deadline = Instant::now() + CALL_TIMEOUT;
        let places = self.ranked(service, 0);
        let mut failures: Vec<Failure> = Vec::new();
        for (tried, &place) in places.iter().enumerate() {
            let endpoint = &self.list[place];
            let is_alive = |failure: &Failure| match failure {
                Failure::Refused(_) => refusal == Refusal::IsExpected,
                other => matches!(other, Failure::RateLimited(_)),
            };
            // A URL that is resting is a last resort. It is not worth waiting for while another is alive.
            if endpoint.health(service) != Health::Well && failures.iter().any(is_alive) {
                break;
            }
            if tried > 0 {
                self.pace.charge();
            }
            // Half of the time that is left, so that one silent URL cannot use up the others' turn.
            let limit = if tried + 1 == places.len() { deadline } else { deadline - time_left(deadline) / 2 };
            endpoint.begin_attempt(service);
            let outcome = attempt(place, limit).await;
            match &outcome {
                Err(failure) if !is_alive(failure) && !matches!(failure, Failure::Reverted(_)) => {
                    endpoint.note_failure(service);
                }
                _ => endpoint.note_success(service),
            }
            match outcome {
                Ok(_) | Err(Failure::Reverted(_)) => {
                    self.pace.note_answer();
                    return outcome;
                }
                Err(failure) => failures.push(failure),
            }
        }
        Err(self.sum_up(&failures))
    }

    /// One URL that only wants us to slow down makes the whole request worth repeating.
    fn sum_up(&self, failures: &[Failure]) -> Failure {
        let text = failures.iter().map(Failure::to_string).collect::<Vec<_>>().join("; ");
        if failures.iter().any(|failure| matches!(failure, Failure::RateLimited(_))) {
            self.pace.note_rate_limit();
            Failure::RateLimited(text)
        } else if failures.iter().any(|failure| matches!(failure, Failure::Refused(_))) {
            Failure::Refused(text)
        } else {
            Failure::NoAnswer(text)
        }
    }

    /// Fails unless the URL is on our chain, and has shown a recent block. One that has fallen behind would answer for a
    /// past in which a banned reader was still a member.
    pub async fn check(&self, endpoint: &Endpoint, deadline: Instant) -> Result<(), Failure> {
        self.check_chain(endpoint, deadline).await?;
        let is_unproven = endpoint.seen_head().is_none_or(|seen| self.staleness(endpoint, seen.head).is_some());
        if self.max_head_age.is_some() && is_unproven {
            self.pace.charge();
            self.fresh_head(endpoint, deadline).await?;
        }
        Ok(())
    }

    pub async fn check_chain(&self, endpoint: &Endpoint, deadline: Instant) -> Result<(), Failure> {
        if endpoint.chain_id() != Some(self.chain_id) {
            self.pace.charge();
            let theirs = endpoint.fetch_chain_id(time_left(deadline)).await?;
            if theirs != self.chain_id {
                return Err(Failure::WrongChain { host: endpoint.host().to_owned(), theirs, ours: self.chain_id });
            }
        }
        Ok(())
    }

    /// The first URL that says it is on another chain. Silent ones are checked when they first answer.
    pub async fn wrong_chain(&self, deadline: Instant) -> Option<Failure> {
        let checks = join_all(self.list.iter().map(|endpoint| self.check_chain(endpoint, deadline))).await;
        checks.into_iter().filter_map(Result::err).find(|failure| matches!(failure, Failure::WrongChain { .. }))
    }

    async fn fresh_head(&self, endpoint: &Endpoint, deadline: Instant) -> Result<Head, Failure> {
        let head = endpoint.fetch_head(time_left(deadline)).await?;
        match self.staleness(endpoint, head) {
            Some(fault) => Err(Failure::NoAnswer(format!("{}: its newest block {fault}", endpoint.host()))),
            None => Ok(head),
        }
    }

    /// What is wrong with a head that the URL has shown, if anything.
    fn staleness(&self, endpoint: &Endpoint, head: Head) -> Option<&'static str> {
        let limit = self.max_head_age?;
        if endpoint.seen_head().is_some_and(|seen| seen.first_seen.elapsed() > limit) {
            return Some("has not changed for chain.max_head_age");
        }
        let age = Duration::from_millis((self.now_millis)().saturating_sub(head.timestamp.saturating_mul(1000)));
        (age > limit).then_some("is older than chain.max_head_age")
    }
}

pub fn time_left(deadline: Instant) -> Duration {
    deadline.saturating_duration_since(Instant::now())
}
