//! JSON-RPC over hyper and rustls, for ethers-providers to sit on.
//!
//! A call goes to the URL that last worked, and on to the next if that one gives no answer. An execution that fails is
//! an answer. Any other error, whatever it says, is not.

use std::{
    fmt,
    sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering},
    time::Duration,
};

use async_trait::async_trait;
use ethers_core::types::U64;
use ethers_providers::{JsonRpcClient, JsonRpcError, ProviderError, RpcError};
use http::{Request, header};
use http_body_util::{BodyExt, Full, Limited};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Value, json};
use tokio::time::{Instant, timeout_at};
use url::Url;

use crate::{
    clock,
    tls::{HttpClient, http_client},
};

/// The time for one call, over all URLs.
const CALL_TIMEOUT: Duration = Duration::from_secs(5);
const RESPONSE_BYTES_MAX: usize = 16 << 20;
const ERROR_CHARACTERS_MAX: usize = 200;

/// What geth, Bor, Erigon and anvil say when the EVM ran the call and the call failed.
const EXECUTION_FAILURES: [&str; 11] = [
    "revert",
    "out of gas",
    "outofgas",
    "evm error",
    "invalid opcode",
    "invalid jump",
    "stack underflow",
    "stack limit reached",
    "write protection",
    "return data out of bounds",
    "gas uint64 overflow",
];

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("{:?}", shortened(&.0.message))]
    Execution(JsonRpcError),
    #[error("{host} serves chain {theirs}, but chain.chain_id is {ours}")]
    WrongChain { host: String, theirs: u64, ours: u64 },
    #[error("{0}")]
    NoAnswer(String),
}

impl RpcError for Failure {
    fn as_error_response(&self) -> Option<&JsonRpcError> {
        match self {
            Failure::Execution(error) => Some(error),
            Failure::WrongChain { .. } | Failure::NoAnswer(_) => None,
        }
    }

    fn as_serde_error(&self) -> Option<&serde_json::Error> {
        None
    }
}

impl From<Failure> for ProviderError {
    fn from(failure: Failure) -> ProviderError {
        ProviderError::JsonRpcClientError(Box::new(failure))
    }
}

fn shortened(text: &str) -> String {
    text.chars().take(ERROR_CHARACTERS_MAX).collect()
}

fn is_execution_failure(error: &JsonRpcError) -> bool {
    let message = error.message.to_lowercase();
    error.code == 3 || EXECUTION_FAILURES.iter().any(|failure| message.contains(failure))
}

pub struct Transport {
    client: HttpClient,
    servers: Vec<Server>,
    preferred: AtomicUsize,
    chain_id: u64,
    max_head_age: Option<Duration>,
}

struct Server {
    /// When the newest block that it has shown us was made, in seconds since the epoch.
    head_time: AtomicU64,
    /// What its last `Date` header said, in seconds since the epoch. Zero if there was none.
    date: AtomicU64,
    url: Url,
    is_on_our_chain: AtomicBool,
}

impl Server {
    /// The rest of the URL may hold an API key.
    fn host(&self) -> &str {
        &self.url[url::Position::BeforeHost..url::Position::AfterPort]
    }

    fn no_answer(&self, cause: impl fmt::Display) -> Failure {
        Failure::NoAnswer(format!("{}: {cause}", self.host()))
    }
}

impl fmt::Debug for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.servers.iter().map(Server::host)).finish()
    }
}

/// What one RPC URL showed, in seconds ahead of our clock.
pub struct Sighting {
    pub head_ahead: i64,
    pub clock_ahead: Option<i64>,
}

#[derive(Deserialize)]
struct Block {
    timestamp: U64,
}

#[derive(Deserialize)]
struct Reply {
    #[serde(default)]
    result: Value,
    error: Option<JsonRpcError>,
}

impl Transport {
    pub fn new(urls: Vec<Url>, chain_id: u64, max_head_age: Option<Duration>, tls: rustls::ClientConfig) -> Transport {
        let client = http_client(tls);
        let servers = urls
            .into_iter()
            .map(|url| Server {
                url,
                head_time: AtomicU64::new(0),
                date: AtomicU64::new(0),
                is_on_our_chain: AtomicBool::new(false),
            })
            .collect();
        Transport { client, servers, preferred: AtomicUsize::new(0), chain_id, max_head_age }
    }

    /// Prefers the next URL, when this one answers but cannot be believed.
    pub fn rotate(&self) {
        self.preferred.fetch_add(1, Ordering::Relaxed);
    }

    /// The first URL that says it is on another chain. Silent ones are checked when they first answer.
    pub async fn wrong_chain(&self, deadline: Instant) -> Option<Failure> {
        let checks = self.servers.iter().map(|server| timeout_at(deadline, self.check_chain(server)));
        let failures = futures::future::join_all(checks).await.into_iter().filter_map(|check| check.ok()?.err());
        failures.into_iter().find(|failure| matches!(failure, Failure::WrongChain { .. }))
    }

    /// Each URL's host, and what came of asking it alone.
    pub async fn probe(&self) -> Vec<(String, Result<Sighting, Failure>)> {
        let look = async |server: &Server| {
            self.check_chain(server).await?;
            let head_time = self.head_time(server).await?;
            let ahead = |seconds: u64| seconds.cast_signed().saturating_sub(clock::now_seconds().cast_signed());
            let date = Some(server.date.load(Ordering::Relaxed)).filter(|&date| date > 0);
            Ok(Sighting { head_ahead: ahead(head_time), clock_ahead: date.map(ahead) })
        };
        let deadline = Instant::now() + CALL_TIMEOUT;
        let one = async |server: &Server| {
            let outcome = timeout_at(deadline, look(server)).await;
            (server.host().to_owned(), outcome.unwrap_or_else(|_| Err(server.no_answer("no answer in time"))))
        };
        futures::future::join_all(self.servers.iter().map(one)).await
    }

    async fn check_chain(&self, server: &Server) -> Result<(), Failure> {
        if !server.is_on_our_chain.load(Ordering::Relaxed) {
            let theirs = self.post::<U64>(server, "eth_chainId", &json!([])).await?.as_u64();
            if theirs != self.chain_id {
                return Err(Failure::WrongChain { host: server.host().to_owned(), theirs, ours: self.chain_id });
            }
            server.is_on_our_chain.store(true, Ordering::Relaxed);
        }
        Ok(())
    }

    pub fn is_too_old(&self, head_time: u64) -> bool {
        self.max_head_age
            .is_some_and(|limit| Duration::from_secs(clock::now_seconds().saturating_sub(head_time)) > limit)
    }

    /// Makes every URL show a recent block before it is believed again.
    pub fn doubt_heads(&self) {
        self.servers.iter().for_each(|server| server.head_time.store(0, Ordering::Relaxed));
    }

    /// A URL that has fallen behind would answer for a past in which a banned reader was still a member.
    async fn check_head(&self, server: &Server) -> Result<(), Failure> {
        if self.is_too_old(server.head_time.load(Ordering::Relaxed)) {
            let head_time = self.head_time(server).await?;
            if self.is_too_old(head_time) {
                return Err(server.no_answer("its newest block is older than chain.max_head_age"));
            }
            server.head_time.store(head_time, Ordering::Relaxed);
        }
        Ok(())
    }

    /// When the server's newest block was made, in seconds since the epoch.
    async fn head_time(&self, server: &Server) -> Result<u64, Failure> {
        let Block { timestamp } = self.post(server, "eth_getBlockByNumber", &json!(["latest", false])).await?;
        Ok(timestamp.as_u64())
    }

    async fn post<R: DeserializeOwned>(&self, server: &Server, method: &str, params: &Value) -> Result<R, Failure> {
        let body = json!({ "jsonrpc": "2.0", "id": 1, "method": method, "params": params }).to_string();
        let request = Request::post(server.url.as_str()).header(header::CONTENT_TYPE, "application/json");
        let request = request.body(Full::from(body)).map_err(|error| server.no_answer(error))?;
        let response = self.client.request(request).await;
        let response = response.map_err(|error| server.no_answer(anyhow::Error::new(error).root_cause()))?;
        if !response.status().is_success() {
            return Err(server.no_answer(format!("HTTP {}", response.status())));
        }
        let date =
            response.headers().get(header::DATE).and_then(|date| httpdate::parse_http_date(date.to_str().ok()?).ok());
        server.date.store(date.map_or(0, |date| clock::millis(date) / 1000), Ordering::Relaxed);
        let body = Limited::new(response.into_body(), RESPONSE_BYTES_MAX).collect().await;
        let body = body.map_err(|error| server.no_answer(error))?.to_bytes();
        let reply: Reply = serde_json::from_slice(&body).map_err(|_| server.no_answer("the answer is not JSON-RPC"))?;
        match reply.error {
            Some(error) if is_execution_failure(&error) => Err(Failure::Execution(error)),
            Some(error) => Err(server.no_answer(format!("error {} {:?}", error.code, shortened(&error.message)))),
            None => R::deserialize(reply.result).map_err(|_| server.no_answer(format!("a bad answer to {method}"))),
        }
    }
}

#[async_trait]
impl JsonRpcClient for Transport {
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
        let deadline = Instant::now() + CALL_TIMEOUT;
        let (first, count) = (self.preferred.load(Ordering::Relaxed), self.servers.len());
        let mut causes = Vec::new();
        for tried in 0..count {
            let at = (first + tried) % count;
            let server = &self.servers[at];
            // Half of the time that is left, so that one silent URL cannot use up the others' turn.
            let now = Instant::now();
            let limit = if tried + 1 == count { deadline } else { now + deadline.saturating_duration_since(now) / 2 };
            let attempt = async {
                self.check_chain(server).await?;
                self.check_head(server).await?;
                self.post(server, method, &params).await
            };
            match timeout_at(limit, attempt).await.unwrap_or_else(|_| Err(server.no_answer("no answer in time"))) {
                answer @ (Ok(_) | Err(Failure::Execution(_))) => {
                    if tried > 0 {
                        self.preferred.store(at, Ordering::Relaxed);
                    }
                    return answer;
                }
                Err(failure) => causes.push(failure.to_string()),
            }
        }
        metrics::counter!("pombal_chain_unanswered_calls_total").increment(1);
        Err(Failure::NoAnswer(causes.join("; ")))
    }
}

#[cfg(test)]
mod tests {
    use axum::{Json, Router, http::StatusCode};

    use super::*;

    async fn server(chain_id: u64, status: StatusCode, reply: Value) -> Url {
        server_at(clock::now_seconds(), chain_id, status, reply).await
    }

    /// A server on `chain_id`, whose head is from `head_time`, that gives `reply` to every other call.
    async fn server_at(head_time: u64, chain_id: u64, status: StatusCode, reply: Value) -> Url {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}/secret-key", listener.local_addr().unwrap()).parse().unwrap();
        let answer = move |Json(call): Json<Value>| async move {
            match call["method"].as_str() {
                Some("eth_chainId") => (StatusCode::OK, Json(json!({ "result": U64::from(chain_id) }))),
                Some("eth_getBlockByNumber") => {
                    (StatusCode::OK, Json(json!({ "result": { "timestamp": U64::from(head_time) } })))
                }
                _ => (status, Json(reply)),
            }
        };
        tokio::spawn(axum::serve(listener, Router::new().fallback(answer)).into_future());
        url
    }

    async fn call(urls: &[&Url]) -> Result<String, Failure> {
        let urls = urls.iter().map(|&url| url.clone()).collect();
        Transport::new(urls, 1, Some(Duration::from_secs(600)), crate::tls::client(None).unwrap())
            .request("eth_call", ())
            .await
    }

    #[tokio::test]
    async fn only_a_result_or_a_failed_execution_is_an_answer() {
        let error = |code: i32, message: &str| json!({ "error": { "code": code, "message": message } });
        let good = server(1, StatusCode::OK, json!({ "result": "good" })).await;
        for (chain_id, status, reply) in [
            (1, StatusCode::TOO_MANY_REQUESTS, json!({ "result": "bad" })),
            (1, StatusCode::OK, error(-32005, "rate limit exceeded")),
            (1, StatusCode::OK, error(-32000, "header not found")),
            (1, StatusCode::OK, json!({ "result": null })),
            (2, StatusCode::OK, json!({ "result": "bad" })),
        ] {
            let bad = server(chain_id, status, reply).await;
            assert!(matches!(call(&[&bad]).await, Err(Failure::NoAnswer(cause)) if !cause.contains("secret-key")));
            assert_eq!(call(&[&bad, &good]).await.unwrap(), "good");
        }
        let stale = server_at(clock::now_seconds() - 700, 1, StatusCode::OK, json!({ "result": "bad" })).await;
        assert_eq!(call(&[&stale, &good]).await.unwrap(), "good");
        for reply in [error(3, "execution reverted"), error(-32000, "out of gas"), error(-32603, "EVM error OutOfGas")]
        {
            let failing = server(1, StatusCode::OK, reply).await;
            assert!(matches!(call(&[&failing, &good]).await, Err(Failure::Execution(_))));
        }
    }
}
