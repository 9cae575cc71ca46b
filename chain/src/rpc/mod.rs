//! JSON-RPC requests that wait for their turn, slow down when told to, and fail fast during an outage.

mod endpoint;
mod endpoints;
mod failure;
pub mod http;
mod multicall;
mod pace;
mod queue;
mod scheduler;
#[cfg(test)]
mod tests;

use std::{fmt, sync::Arc, time::Duration};

use async_trait::async_trait;
use bytes::Bytes;
use ethers_core::types::Bytes as HexBytes;
use ethers_providers::JsonRpcClient;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};
use tokio::{
    sync::Notify,
    time::{Instant, sleep},
};
use tokio_util::task::AbortOnDropHandle;

use self::{
    endpoint::Health,
    endpoints::{Endpoints, time_left},
    scheduler::{Batchable, Grant, Scheduler, Turn},
};
pub use self::{
    endpoint::{Endpoint, SeenHead, Service},
    endpoints::{CALL_TIMEOUT, Refusal},
    failure::Failure,
    multicall::{Answers, BatchKey, MULTICALL, View},
};
use crate::{At, Head, Priority, QueueKey, Settings, Unreachable};

const OUTAGE_PROBE_INTERVAL: Duration = Duration::from_secs(1);
/// A request that fails within this time is made once more: behind a balancer, the next node may well answer.
const QUICK_FAILURE: Duration = Duration::from_secs(1);

/// Clones share one pace and one queue.
#[derive(Clone)]
pub struct Rpc {
    scheduler: Arc<Scheduler>,
    /// Told of each request that no URL has answered.
    suspicion: Arc<Notify>,
    _tasks: Arc<[AbortOnDropHandle<()>; 2]>,
}

impl Rpc {
    /// It needs a Tokio runtime.
    pub fn new(settings: &Settings, client: &reqwest::Client, now_millis: fn() -> u64) -> Rpc {
        let scheduler = Arc::new(Scheduler::new(Endpoints::new(settings, client, now_millis)));
        let suspicion = Arc::new(Notify::new());
        let tasks = [
            tokio::spawn(scheduler.clone().run()),
            tokio::spawn(watch_for_outages(scheduler.clone(), suspicion.clone())),
        ];
        Rpc { scheduler, suspicion, _tasks: Arc::new(tasks.map(AbortOnDropHandle::new)) }
    }

    pub fn endpoints(&self) -> &Endpoints {
        &self.scheduler.endpoints
    }

    pub fn outage(&self) -> Option<Unreachable> {
        self.scheduler.outage()
    }

    pub async fn head(&self, priority: Priority) -> Result<Head, Failure> {
        self.in_turn(&priority.into(), None, Refusal::IsAFault, || self.endpoints().head()).await
    }

    pub async fn request<R: DeserializeOwned>(
        &self,
        queue_key: &QueueKey,
        method: &str,
        params: &Value,
        refusal: Refusal,
    ) -> Result<R, Failure> {
        self.in_turn(queue_key, None, refusal, || self.endpoints().request(method, params, refusal)).await
    }

    /// `None` is a revert.
    pub async fn view(&self, queue_key: &QueueKey, key: BatchKey, view: View) -> Result<Option<Bytes>, Failure> {
        let turn = match self.try_batch(queue_key, Batchable { key, views: vec![view.clone()] }).await? {
            Batched::Answers(mut answers) => return Ok(answers.results.pop().flatten()),
            Batched::No(turn) => turn,
        };
        let refusal = if key.at == At::Latest { Refusal::IsAFault } else { Refusal::IsExpected };
        let params = key.call_params(&view, 1);
        let call = || self.endpoints().request::<HexBytes>("eth_call", &params, refusal);
        match self.in_turn(queue_key, turn, refusal, call).await {
            Ok(data) => Ok(Some(data.0)),
            Err(Failure::Reverted(_)) => Ok(None),
            Err(failure) => Err(failure),
        }
    }

    /// Several of the registries' views in one call, at the newest block. `None` if they have to be made one by one.
    pub async fn views_together(&self, queue_key: &QueueKey, views: Vec<View>) -> Result<Option<Answers>, Failure> {
        Ok(
            match self
                .try_batch(queue_key, Batchable { key: BatchKey { stranger: None, at: At::Latest }, views })
                .await?
            {
                Batched::Answers(answers) => Some(answers),
                Batched::No(_) => None,
            },
        )
    }

    /// Asks one URL, whatever its health. A rate limit is waited out, unless another URL could take the request.
    pub async fn request_from<R: DeserializeOwned>(
        &self,
        endpoint: &Endpoint,
        priority: Priority,
        (method, params): (&str, &Value),
        timeout: Duration,
    ) -> Result<R, Failure> {
        let endpoints = self.endpoints();
        loop {
            let _turn = self.turn(&priority.into()).await?;
            let deadline = Instant::now() + timeout;
            let outcome = match endpoints.check(endpoint, deadline).await {
                Ok(()) => endpoint.post(method, params, time_left(deadline)).await,
                Err(failure) => Err(failure),
            };
            let is_free = |other: &Endpoint| other.health(Service::of(method)) == Health::Well;
            let has_alternative = || endpoints.all().iter().any(|it| !std::ptr::eq(it, endpoint) && is_free(it));
            match outcome {
                Err(Failure::RateLimited(_)) if !has_alternative() => endpoints.pace.note_rate_limit(),
                outcome => return outcome.inspect(|_| endpoints.pace.note_answer()),
            }
        }
    }

    async fn try_batch(&self, queue_key: &QueueKey, batchable: Batchable) -> Result<Batched, Failure> {
        let mut may_retry = true;
        while self.scheduler.may_batch() {
            let started = Instant::now();
            match self.scheduler.queue(queue_key, Some(batchable.clone())).await {
                Grant::Answers(answers) => return Ok(Batched::Answers(answers)),
                Grant::Turn(turn) => return Ok(Batched::No(Some(turn))),
                Grant::Again => {}
                Grant::Alone => break,
                Grant::Failed(_) if may_retry && started.elapsed() < QUICK_FAILURE => may_retry = false,
                Grant::Failed(failure) => return Err(self.unanswered(failure)),
            }
        }
        Ok(Batched::No(None))
    }

    async fn turn(&self, queue_key: &QueueKey) -> Result<Turn, Failure> {
        loop {
            match self.scheduler.queue(queue_key, None).await {
                Grant::Turn(turn) => return Ok(turn),
                Grant::Failed(failure) => return Err(failure),
                _ => {}
            }
        }
    }

    /// Each attempt waits for a turn, but for the first if the caller has one already.
    async fn in_turn<T, F: Future<Output = Result<T, Failure>>>(
        &self,
        queue_key: &QueueKey,
        mut granted: Option<Turn>,
        refusal: Refusal,
        attempt: impl Fn() -> F,
    ) -> Result<T, Failure> {
        let mut may_retry = true;
        loop {
            let _turn = match granted.take() {
                Some(turn) => turn,
                None => self.turn(queue_key).await?,
            };
            let started = Instant::now();
            match attempt().await {
                Err(Failure::RateLimited(_)) => {}
                outcome @ (Ok(_) | Err(Failure::Reverted(_))) => return outcome,
                outcome @ Err(Failure::Refused(_)) if refusal == Refusal::IsExpected => return outcome,
                Err(_) if may_retry && started.elapsed() < QUICK_FAILURE => may_retry = false,
                Err(failure) => return Err(self.unanswered(failure)),
            }
        }
    }

    fn unanswered(&self, failure: Failure) -> Failure {
        metrics::counter!("pombal_chain_unanswered_calls_total").increment(1);
        if self.outage().is_none() {
            self.suspicion.notify_one();
        }
        failure
    }
}

enum Batched {
    Answers(Answers),
    /// With the caller's turn, if that has come.
    No(Option<Turn>),
}

/// One failed request is no outage, since the contract that was called may have caused it. A head that fails is one.
async fn watch_for_outages(scheduler: Arc<Scheduler>, suspicion: Arc<Notify>) {
    loop {
        suspicion.notified().await;
        loop {
            scheduler.endpoints.pace.charge();
            match scheduler.endpoints.head().await {
                Ok(_) => break,
                Err(Failure::RateLimited(_)) => {}
                Err(failure) => scheduler.set_outage(Some(failure.into())),
            }
            sleep(OUTAGE_PROBE_INTERVAL).await;
        }
        scheduler.set_outage(None);
        sleep(OUTAGE_PROBE_INTERVAL).await;
    }
}

impl fmt::Debug for Rpc {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.endpoints().all().iter().map(Endpoint::host)).finish()
    }
}

/// For ethers-providers to sit on.
#[async_trait]
impl JsonRpcClient for Rpc {
    type Error = Failure;

    async fn request<T, R>(&self, method: &str, params: T) -> Result<R, Failure>
    where
        T: fmt::Debug + Serialize + Send + Sync,
        R: DeserializeOwned + Send,
    {
        let params = match serde_json::to_value(params).map_err(|error| Failure::NoAnswer(error.to_string()))? {
            Value::Null => json!([]),
            params => params,
        };
        Rpc::request(self, &Priority::Background.into(), method, &params, Refusal::IsExpected).await
    }
}
