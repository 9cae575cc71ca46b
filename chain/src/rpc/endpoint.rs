//! One RPC URL, and what we have learned of it.

use std::time::{Duration, Instant, SystemTime};

use ethers_core::types::U64;
use ethers_providers::JsonRpcError;
use parking_lot::Mutex;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};

use super::{Failure, http::Server};
use crate::Head;

/// A URL that has failed is passed over for this long, and for twice as long after each further failure.
const FIRST_REST: Duration = Duration::from_secs(2);
const REST_MAX: Duration = Duration::from_secs(30);
/// After a rate limit, other URLs go first for this long.
const RATE_LIMIT_REST: Duration = Duration::from_secs(1);
/// Rate limits that go on for this long, with no answer between them, count as silence.
/// A URL whose head moves this far may lead to another chain now, so that is asked again.
const JUMP_BLOCKS_MIN: u64 = 100_000;
const RATE_LIMIT_STREAK: Duration = Duration::from_secs(5);
const RATE_LIMIT_STREAK_CALLS_MIN: u32 = 5;

/// An RPC may well serve one kind of request and fail another, so each kind is judged by itself.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Service {
    Calls,
    Logs,
    /// Blocks and transactions.
    Other,
}

impl Service {
    pub fn of(method: &str) -> Service {
        match method {
            "eth_call" => Service::Calls,
            "eth_getLogs" => Service::Logs,
            _ => Service::Other,
        }
    }

    fn label(self) -> &'static str {
        match self {
            Service::Calls => "call",
            Service::Logs => "logs",
            Service::Other => "other",
        }
    }
}

/// In the order in which URLs are tried.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Health {
    Well,
    RateLimited,
    Failing,
}

#[derive(Default)]
struct Record {
    /// How long it rests after its last failure, and until when.
    rest: Option<(Duration, Instant)>,
    rate_limits: Option<Streak>,
}

#[derive(Clone, Copy)]
struct Streak {
    first: Instant,
    last: Instant,
    calls: u32,
}

/// The newest block that a URL has shown.
#[derive(Clone, Copy)]
pub struct SeenHead {
    pub head: Head,
    pub first_seen: Instant,
    /// When we last saw an older block at the head. `None` if we never have.
    pub previous_seen: Option<Instant>,
    pub last_seen: Instant,
    /// The server's own clock at `last_seen`.
    pub date: Option<SystemTime>,
}

pub struct Endpoint {
    server: Server,
    records: Mutex<[Record; 3]>,
    head: Mutex<Option<SeenHead>>,
    chain_id: Mutex<Option<u64>>,
}

#[derive(Deserialize)]
struct Envelope {
    #[serde(default)]
    result: Value,
    error: Option<JsonRpcError>,
}

#[derive(Deserialize)]
struct Header {
    number: U64,
    timestamp: U64,
}

impl Endpoint {
    pub fn new(server: Server) -> Endpoint {
        Endpoint { server, records: Mutex::default(), head: Mutex::default(), chain_id: Mutex::default() }
    }

    pub fn host(&self) -> &str {
        self.server.host()
    }

    pub fn health(&self, service: Service) -> Health {
        let record = &self.records.lock()[service as usize];
        if record.rest.is_some_and(|(_, until)| Instant::now() < until) {
            Health::Failing
        } else if record.rate_limits.is_some_and(|streak| streak.last.elapsed() < RATE_LIMIT_REST) {
            Health::RateLimited
        } else {
            Health::Well
        }
    }

    /// Once a rest is over, one request tries the URL again. The others do not wait with it to see whether it still hangs.
    pub fn begin_attempt(&self, service: Service) {
        if let Some((length, until)) = &mut self.records.lock()[service as usize].rest {
            *until = Instant::now() + *length;
        }
    }

    pub fn note_success(&self, service: Service) {
        self.records.lock()[service as usize].rest = None;
    }

    pub fn note_failure(&self, service: Service) {
        let rest = &mut self.records.lock()[service as usize].rest;
        let length = rest.map_or(FIRST_REST, |(length, _)| (length * 2).min(REST_MAX));
        *rest = Some((length, Instant::now() + length));
    }

    pub fn seen_head(&self) -> Option<SeenHead> {
        *self.head.lock()
    }

    /// `None` until it has been fetched.
    pub fn chain_id(&self) -> Option<u64> {
        *self.chain_id.lock()
    }

    pub async fn fetch_chain_id(&self, timeout: Duration) -> Result<u64, Failure> {
        let id = self.post::<U64>("eth_chainId", &json!([]), timeout).await?.as_u64();
        *self.chain_id.lock() = Some(id);
        Ok(id)
    }

    pub async fn fetch_head(&self, timeout: Duration) -> Result<Head, Failure> {
        let (header, date) =
            self.exchange::<Header>("eth_getBlockByNumber", &json!(["latest", false]), timeout).await?;
        let head = Head { number: header.number.as_u64(), timestamp: header.timestamp.as_u64() };
        let now = Instant::now();
        let mut seen = self.head.lock();
        if seen.is_some_and(|old| old.head.number.abs_diff(head.number) > JUMP_BLOCKS_MIN) {
            *self.chain_id.lock() = None;
        }
        *seen = Some(match *seen {
            // A lower block that is newer shows that the higher one was wrong.
            Some(old) if old.head.number >= head.number && old.head.timestamp >= head.timestamp => {
                SeenHead { last_seen: now, date, ..old }
            }
            old => {
                SeenHead { head, first_seen: now, previous_seen: old.map(|old| old.last_seen), last_seen: now, date }
            }
        });
        Ok(head)
    }

    pub async fn post<R: DeserializeOwned>(
        &self,
        method: &str,
        params: &Value,
        timeout: Duration,
    ) -> Result<R, Failure> {
        Ok(self.exchange(method, params, timeout).await?.0)
    }

    async fn exchange<R: DeserializeOwned>(
        &self,
        method: &str,
        params: &Value,
        timeout: Duration,
    ) -> Result<(R, Option<SystemTime>), Failure> {
        let service = Service::of(method);
        metrics::counter!("pombal_chain_calls_total", "kind" => service.label()).increment(1);
        let request = json!({ "jsonrpc": "2.0", "id": 1, "method": method, "params": params });
        let reply = self.server.post(&request, timeout).await?;
        let host = self.host();
        let status = reply.status;
        let outcome = match serde_json::from_slice::<Envelope>(&reply.body) {
            Ok(Envelope { error: Some(error), .. }) => {
                let text = format!("{host}: error {} {}", error.code, self.server.quote(&error.message));
                Err(Failure::kind_of(status, Some(&error))(text))
            }
            Ok(Envelope { result, .. }) if status.is_success() => {
                R::deserialize(result).map_err(|_| Failure::NoAnswer(format!("{host}: a bad answer to {method}")))
            }
            Err(_) if status.is_success() => Err(Failure::NoAnswer(format!("{host}: the answer is not JSON-RPC"))),
            _ => {
                let reason = self.server.quote(&String::from_utf8_lossy(&reply.body));
                Err(Failure::kind_of(status, None)(format!("{host}: HTTP {status} {reason}")))
            }
        };
        match outcome {
            Err(Failure::RateLimited(text)) => Err(self.note_rate_limit(service, text)),
            outcome => {
                self.records.lock()[service as usize].rate_limits = None;
                outcome.map(|result| (result, reply.date))
            }
        }
    }

    fn note_rate_limit(&self, service: Service, text: String) -> Failure {
        metrics::counter!("pombal_chain_rate_limited_calls_total").increment(1);
        let now = Instant::now();
        let streak = &mut self.records.lock()[service as usize].rate_limits;
        let ongoing = streak.filter(|streak| now - streak.last < RATE_LIMIT_STREAK);
        let (first, calls) = ongoing.map_or((now, 1), |streak| (streak.first, streak.calls.saturating_add(1)));
        *streak = Some(Streak { first, last: now, calls });
        if now - first >= RATE_LIMIT_STREAK && calls >= RATE_LIMIT_STREAK_CALLS_MIN {
            return Failure::NoAnswer(format!("{text}, however slowly we ask"));
        }
        Failure::RateLimited(text)
    }
}
