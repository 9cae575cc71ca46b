//! An RPC URL in front of the testbed's chain, which can fail in the ways that public ones do.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use anyhow::{Context, bail};
use bytes::Bytes;
use http::{Request, Response, StatusCode, header::CONTENT_TYPE};
use http_body_util::{BodyExt, Full};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::{TokioExecutor, TokioIo},
};
use serde_json::{Value, json};
use tokio::{
    net::TcpListener,
    sync::RwLock,
    task::{JoinHandle, JoinSet},
};

use crate::{Testbed, free_port};

/// Far longer than a member waits for an answer.
const SLOWNESS: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// Hangs up on every request.
    Down,
    Slow,
    /// Answers as of the block that was the newest when the fault began.
    Stale,
    /// A rate limit as HTTP 429.
    TooManyRequests,
    /// A rate limit as HTTP 200 with a JSON-RPC error, which is also how a revert arrives.
    RateLimitError,
    /// Refuses to search the logs of more than this many blocks at once.
    LogRange(u64),
}

pub struct RpcProxy {
    pub url: String,
    relay: Arc<Relay>,
    server: JoinHandle<()>,
}

struct Relay {
    chain_url: String,
    client: Client<HttpConnector, Full<Bytes>>,
    /// With the newest block when it began.
    fault: RwLock<Option<(Fault, u64)>>,
    spoiled: AtomicU64,
}

impl RpcProxy {
    /// It has no fault at first.
    pub async fn start(testbed: &Testbed) -> RpcProxy {
        let address = format!("127.0.0.1:{}", free_port());
        let listener = TcpListener::bind(&address).await.expect("cannot listen");
        let relay = Arc::new(Relay {
            chain_url: testbed.rpc_url.clone(),
            client: Client::builder(TokioExecutor::new()).build_http(),
            fault: RwLock::default(),
            spoiled: AtomicU64::default(),
        });
        RpcProxy { url: format!("http://{address}"), server: tokio::spawn(serve(listener, relay.clone())), relay }
    }

    pub async fn fail(&self, fault: Fault) {
        let head = self.relay.head().await.expect("the chain does not answer");
        self.relay.spoiled.store(0, Ordering::Relaxed);
        *self.relay.fault.write().await = Some((fault, head));
    }

    pub async fn recover(&self) {
        *self.relay.fault.write().await = None;
    }

    /// How many requests the latest fault has affected.
    pub fn spoiled(&self) -> u64 {
        self.relay.spoiled.load(Ordering::Relaxed)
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
        let service = service_fn(move |request| relay.clone().answer(request));
        connections.spawn(http1::Builder::new().serve_connection(TokioIo::new(socket), service));
        while connections.try_join_next().is_some() {}
    }
}

impl Relay {
    /// An error closes the connection.
    async fn answer(self: Arc<Self>, request: Request<Incoming>) -> anyhow::Result<Response<Full<Bytes>>> {
        let call: Value = serde_json::from_slice(&request.into_body().collect().await?.to_bytes())?;
        let fault = *self.fault.read().await;
        let Some((fault, head)) = fault.filter(|(fault, _)| fault.affects(&call)) else {
            return respond(StatusCode::OK, self.forward(&call).await?);
        };
        self.spoiled.fetch_add(1, Ordering::Relaxed);
        match fault {
            Fault::Down => bail!("down"),
            Fault::Slow => {
                tokio::time::sleep(SLOWNESS).await;
                respond(StatusCode::OK, self.forward(&call).await?)
            }
            Fault::Stale => respond(StatusCode::OK, self.forward_as_of(head, call).await?),
            Fault::TooManyRequests => respond(StatusCode::TOO_MANY_REQUESTS, json!("slow down")),
            Fault::RateLimitError => respond(StatusCode::OK, error(&call, -32005, "request rate exceeded")),
            Fault::LogRange(_) => respond(StatusCode::OK, error(&call, -32602, "the block range is too wide")),
        }
    }

    async fn forward(&self, call: &Value) -> anyhow::Result<Value> {
        let request = Request::post(&self.chain_url).header(CONTENT_TYPE, "application/json");
        let response = self.client.request(request.body(call.to_string().into())?).await?;
        Ok(serde_json::from_slice(&response.into_body().collect().await?.to_bytes())?)
    }

    async fn head(&self) -> anyhow::Result<u64> {
        let reply =
            self.forward(&json!({ "jsonrpc": "2.0", "id": 1, "method": "eth_blockNumber", "params": [] })).await?;
        block_number(&reply["result"]).context("not a block number")
    }

    async fn forward_as_of(&self, head: u64, mut call: Value) -> anyhow::Result<Value> {
        let result = |result: Value| json!({ "jsonrpc": "2.0", "id": call["id"], "result": result });
        let newest = json!(format!("{head:#x}"));
        let (pointer, if_unknown) = match call["method"].as_str() {
            Some("eth_blockNumber") => return Ok(result(newest)),
            Some("eth_getBlockByNumber") => ("/params/0", result(Value::Null)),
            Some("eth_getLogs") => ("/params/0/toBlock", error(&call, -32000, "unknown block")),
            Some("eth_call" | "eth_getCode") => ("/params/1", error(&call, -32000, "header not found")),
            _ => return self.forward(&call).await,
        };
        let block = call.pointer_mut(pointer).context("the call names no block")?;
        match block_number(block) {
            Some(number) if number > head => return Ok(if_unknown),
            Some(_) => {}
            None => *block = newest,
        }
        self.forward(&call).await
    }
}

impl Fault {
    fn affects(self, call: &Value) -> bool {
        let Fault::LogRange(most) = self else { return true };
        let end = |name| block_number(&call["params"][0][name]);
        let is_narrow = end("fromBlock").zip(end("toBlock")).is_some_and(|(from, to)| to < from + most);
        call["method"] == "eth_getLogs" && !is_narrow
    }
}

/// `None` for a tag such as `latest`.
fn block_number(block: &Value) -> Option<u64> {
    u64::from_str_radix(block.as_str()?.strip_prefix("0x")?, 16).ok()
}

fn error(call: &Value, code: i32, message: &str) -> Value {
    json!({ "jsonrpc": "2.0", "id": call["id"], "error": { "code": code, "message": message } })
}

fn respond(status: StatusCode, body: Value) -> anyhow::Result<Response<Full<Bytes>>> {
    Ok(Response::builder().status(status).header(CONTENT_TYPE, "application/json").body(body.to_string().into())?)
}
