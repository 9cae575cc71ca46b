//! An RPC URL and a subgraph in front of the testbed's chain, which behave and fail in the ways that public ones do.
//!
//! [`Manners`] last, and a [`Fault`] comes and goes. Whatever is left to chance is drawn from a seed.

mod manners;
mod node;

use std::{
    ops::RangeInclusive,
    sync::{Arc, Mutex, MutexGuard},
    time::{Duration, Instant},
};

use anyhow::bail;
use bytes::Bytes;
use http::{HeaderMap, Request, Response, StatusCode, header};
use http_body_util::{BodyExt, Full};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use rand::{Rng, SeedableRng, rngs::StdRng};
use serde_json::Value;
use tokio::{
    net::TcpListener,
    task::{JoinHandle, JoinSet},
};

pub use self::manners::{Lag, Manners, OldLogs, OverLimit, WideRange};
use self::node::{Answer, Node, Upstream};
use crate::{Testbed, free_port};

/// Far longer than a member waits for an answer.
const SLOWNESS: Duration = Duration::from_secs(30);
const SUBGRAPH_PATH: &str = "/api/secret-graph-key/subgraph";
/// The password is `p@ss word`, escaped for a URL, and then as basic authentication has it.
const CREDENTIALS: (&str, &str) = ("pombal:p%40ss%20word@", "Basic cG9tYmFsOnBAc3Mgd29yZA==");

/// Each makes the RPC useless while it lasts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// Hangs up on every request.
    Down,
    Slow,
    /// Gives an error for every `eth_call`, while blocks and logs work.
    NoCalls,
    /// Answers as of the block that was the newest when the fault began.
    Stale,
    /// Takes every request to be over its limit.
    RateLimit(OverLimit),
}

pub struct RpcProxy {
    /// With the password, if it wants one.
    pub url: String,
    pub graph_url: String,
    /// As `IP:port`.
    pub address: String,
    relay: Arc<Relay>,
    server: JoinHandle<()>,
}

struct Relay {
    chain: Upstream,
    subgraph: Upstream,
    state: Mutex<State>,
}

struct State {
    manners: Manners,
    /// With the newest block when it began.
    fault: Option<(Fault, u64)>,
    hidden: Vec<RangeInclusive<u64>>,
    rng: StdRng,
    /// When the current second began, and the calls in it.
    second: (Instant, u32),
    calls: u64,
    contract_calls: u64,
    spoiled: u64,
}

impl RpcProxy {
    /// With no manners and no fault.
    pub async fn start(testbed: &Testbed) -> RpcProxy {
        RpcProxy::start_with(testbed, Manners::default(), 0).await
    }

    pub async fn start_with(testbed: &Testbed, manners: Manners, seed: u64) -> RpcProxy {
        let address = format!("127.0.0.1:{}", free_port());
        let listener = TcpListener::bind(&address).await.expect("cannot listen");
        let url = format!("http://{}{address}", if manners.needs_password { CREDENTIALS.0 } else { "" });
        let (rng, second) = (StdRng::seed_from_u64(seed), (Instant::now(), 0));
        let relay = Arc::new(Relay {
            chain: Upstream::new(&testbed.rpc_url),
            subgraph: Upstream::new(&testbed.graph_url),
            state: Mutex::new(State {
                manners,
                fault: None,
                hidden: Vec::new(),
                rng,
                second,
                calls: 0,
                contract_calls: 0,
                spoiled: 0,
            }),
        });
        let graph_url = format!("http://{address}{SUBGRAPH_PATH}");
        RpcProxy { url, graph_url, address, server: tokio::spawn(serve(listener, relay.clone())), relay }
    }

    pub fn change_manners(&self, change: impl FnOnce(&mut Manners)) {
        change(&mut self.relay.state().manners);
    }

    pub async fn fail(&self, fault: Fault) {
        let head = self.head().await;
        let mut state = self.relay.state();
        (state.fault, state.spoiled) = (Some((fault, head)), 0);
    }

    pub fn recover(&self) {
        self.relay.state().fault = None;
    }

    /// Leaves the events of the blocks that are made during `work` out of every answer, with no error, until
    /// [`RpcProxy::show_all_logs`].
    pub async fn hiding_logs<T>(&self, work: impl Future<Output = T>) -> T {
        let first = self.head().await + 1;
        self.relay.state().hidden.push(first..=u64::MAX);
        let outcome = work.await;
        let last = self.head().await;
        self.relay.state().hidden.iter_mut().filter(|it| *it.start() == first).for_each(|it| *it = first..=last);
        outcome
    }

    pub fn show_all_logs(&self) {
        self.relay.state().hidden.clear();
    }

    /// Every JSON-RPC request so far, answered or not.
    pub fn calls(&self) -> u64 {
        self.relay.state().calls
    }

    /// Those of them that were `eth_call`.
    pub fn contract_calls(&self) -> u64 {
        self.relay.state().contract_calls
    }

    /// How many requests have been refused, delayed or shortened since the latest fault began, or since the start.
    pub fn spoiled(&self) -> u64 {
        self.relay.state().spoiled
    }

    async fn head(&self) -> u64 {
        self.relay.chain.head().await.expect("the chain does not answer")
    }
}

impl Drop for RpcProxy {
    fn drop(&mut self) {
        self.server.abort();
    }
}

async fn serve(listener: TcpListener, relay: Arc<Relay>) {
    let mut connections = JoinSet::new();
    loop {
        let (socket, _) = listener.accept().await.expect("cannot accept a connection");
        let relay = relay.clone();
        let service = service_fn(move |request| relay.clone().respond(request));
        connections.spawn(http1::Builder::new().serve_connection(TokioIo::new(socket), service));
        while connections.try_join_next().is_some() {}
    }
}

impl State {
    /// The answer of the gateway in front of the nodes, if it does not let the call through.
    fn turn_away(&mut self, headers: &HeaderMap, call: &Value) -> Option<Answer> {
        if self.manners.needs_user_agent && !headers.contains_key(header::USER_AGENT) {
            return Some(Answer::refusal(StatusCode::FORBIDDEN, "who are you?"));
        }
        if self.manners.needs_password && headers.get(header::AUTHORIZATION).is_none_or(|it| it != CREDENTIALS.1) {
            return Some(Answer::refusal(StatusCode::UNAUTHORIZED, "wrong password"));
        }
        if self.second.0.elapsed() >= Duration::from_secs(1) {
            self.second = (Instant::now(), 0);
        }
        self.second.1 += 1;
        let manner = match self.fault {
            Some((Fault::RateLimit(manner), _)) => manner,
            _ => self.manners.calls_per_second.filter(|&(calls, _)| self.second.1 > calls)?.1,
        };
        Some(match manner {
            OverLimit::Http429 => Answer::refusal(StatusCode::TOO_MANY_REQUESTS, "slow down"),
            OverLimit::Error => Answer::error(call, -32005, "request rate exceeded"),
        })
    }
}

impl Relay {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("nothing panics under this lock")
    }

    /// An error closes the connection.
    async fn respond(self: Arc<Self>, request: Request<Incoming>) -> anyhow::Result<Response<Full<Bytes>>> {
        let (head, body) = request.into_parts();
        let call: Value = serde_json::from_slice(&body.collect().await?.to_bytes())?;
        let (status, body) = if head.uri.path() == SUBGRAPH_PATH {
            let query = format!("?behind={}", self.state().manners.subgraph_lag);
            (StatusCode::OK, self.subgraph.post(&query, &call).await?)
        } else {
            let Answer { status, body, is_spoiled } = self.answer(&head.headers, call).await?;
            self.state().spoiled += u64::from(is_spoiled);
            (status, body)
        };
        Ok(Response::builder()
            .status(status)
            .header(header::CONTENT_TYPE, "application/json")
            .body(body.to_string().into())?)
    }

    async fn answer(&self, headers: &HeaderMap, call: Value) -> anyhow::Result<Answer> {
        let (manners, fault, hidden, lag) = {
            let mut state = self.state();
            state.calls += 1;
            state.contract_calls += u64::from(call["method"] == "eth_call");
            if let Some(refusal) = state.turn_away(headers, &call) {
                return Ok(refusal);
            }
            state.spoiled += u64::from(state.fault.is_some());
            let lag = state.manners.lag.filter(|lag| state.rng.random_bool(lag.share));
            (state.manners.clone(), state.fault, state.hidden.clone(), lag.map_or(0, |lag| lag.blocks))
        };
        match fault {
            Some((Fault::Down, _)) => bail!("down"),
            Some((Fault::NoCalls, _)) if call["method"] == "eth_call" => {
                return Ok(Answer::error(&call, -32603, "internal"));
            }
            Some((Fault::Slow, _)) => tokio::time::sleep(SLOWNESS).await,
            _ => {}
        }
        let head = match fault {
            Some((Fault::Stale, head)) => head,
            _ => self.chain.head().await?.saturating_sub(lag),
        };
        Node { chain: &self.chain, manners: &manners, head, hidden: &hidden }.answer(call).await
    }
}
