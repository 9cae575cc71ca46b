//! Answers one JSON-RPC call as a node with some [`Manners`] would, by rewriting it for the testbed's chain.

use std::ops::RangeInclusive;

use anyhow::Context;
use bytes::Bytes;
use http::{Request, StatusCode, header::CONTENT_TYPE};
use http_body_util::{BodyExt, Full};
use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::TokioExecutor,
};
use serde_json::{Value, json};

use super::manners::{Manners, OldLogs, WideRange};

const MULTICALL: &str = "0xca11bde05977b3631167028862be2a173976ca11";

pub struct Upstream {
    url: String,
    client: Client<HttpConnector, Full<Bytes>>,
}

pub struct Node<'a> {
    pub chain: &'a Upstream,
    pub manners: &'a Manners,
    /// The newest block that it has.
    pub head: u64,
    /// Blocks whose logs it leaves out without a word.
    pub hidden: &'a [RangeInclusive<u64>],
}

pub struct Answer {
    pub status: StatusCode,
    pub body: Value,
    /// A manner has refused or shortened it.
    pub is_spoiled: bool,
}

impl Upstream {
    pub fn new(url: &str) -> Upstream {
        Upstream { url: url.to_owned(), client: Client::builder(TokioExecutor::new()).build_http() }
    }

    /// `query` is added to the URL.
    pub async fn post(&self, query: &str, body: &Value) -> anyhow::Result<Value> {
        let request = Request::post(format!("{}{query}", self.url)).header(CONTENT_TYPE, "application/json");
        let response = self.client.request(request.body(body.to_string().into())?).await?;
        Ok(serde_json::from_slice(&response.into_body().collect().await?.to_bytes())?)
    }

    pub async fn head(&self) -> anyhow::Result<u64> {
        let reply =
            self.post("", &json!({ "jsonrpc": "2.0", "id": 1, "method": "eth_blockNumber", "params": [] })).await?;
        number(&reply["result"]).context("not a block number")
    }
}

impl Answer {
    fn plain(body: Value) -> Answer {
        Answer { status: StatusCode::OK, body, is_spoiled: false }
    }

    fn result(call: &Value, result: Value) -> Answer {
        Answer::plain(json!({ "jsonrpc": "2.0", "id": call["id"], "result": result }))
    }

    pub fn error(call: &Value, code: i32, message: &str) -> Answer {
        let body = json!({ "jsonrpc": "2.0", "id": call["id"], "error": { "code": code, "message": message } });
        Answer { status: StatusCode::OK, body, is_spoiled: true }
    }

    pub fn refusal(status: StatusCode, reason: &str) -> Answer {
        Answer { status, body: reason.into(), is_spoiled: true }
    }
}

/// `None` for a tag such as `latest`.
fn number(block: &Value) -> Option<u64> {
    u64::from_str_radix(block.as_str()?.strip_prefix("0x")?, 16).ok()
}

fn quantity(number: u64) -> Value {
    format!("{number:#x}").into()
}

impl Node<'_> {
    pub async fn answer(&self, mut call: Value) -> anyhow::Result<Answer> {
        let method = call["method"].as_str().context("the call has no method")?.to_owned();
        match &*method {
            "eth_blockNumber" => Ok(Answer::result(&call, quantity(self.head))),
            "eth_getBlockByNumber" => match number(&call["params"][0]).unwrap_or(self.head) {
                block if block > self.head => Ok(Answer::result(&call, Value::Null)),
                block => {
                    call["params"][0] = quantity(block);
                    self.forward(&call).await
                }
            },
            "eth_getLogs" => self.logs(call).await,
            "eth_call" | "eth_getCode" | "eth_getBalance" => self.with_state(call, self.head).await,
            "eth_estimateGas" | "eth_getTransactionCount" => {
                self.with_state(call, self.head.saturating_sub(self.manners.estimate_lag)).await
            }
            "eth_getTransactionReceipt" | "eth_getTransactionByHash" => {
                let answer = self.forward(&call).await?;
                let is_known = number(&answer.body["result"]["blockNumber"]).is_none_or(|block| block <= self.head);
                Ok(if is_known { answer } else { Answer::result(&call, Value::Null) })
            }
            "eth_sendRawTransaction" => {
                let answer = self.forward(&call).await?;
                Ok(self.manners.rejection.map_or(answer, |words| Answer::error(&call, -32000, words)))
            }
            _ => self.forward(&call).await,
        }
    }

    async fn forward(&self, call: &Value) -> anyhow::Result<Answer> {
        self.chain.post("", call).await.map(Answer::plain)
    }

    /// For a call whose second parameter is a block, for which `latest` stands if it is a tag or missing.
    async fn with_state(&self, mut call: Value, latest: u64) -> anyhow::Result<Answer> {
        let (subject, block) = (call["params"][0].clone(), number(&call["params"][1]).unwrap_or(latest));
        if block > self.head {
            return Ok(Answer::error(&call, -32000, "header not found"));
        }
        if self.manners.state_depth.is_some_and(|depth| self.head - block >= depth) {
            return Ok(Answer::error(&call, -32000, "missing trie node"));
        }
        let contract = subject.as_str().or(subject["to"].as_str()).unwrap_or_default();
        if self.manners.lacks_multicall && contract.eq_ignore_ascii_case(MULTICALL) {
            return Ok(Answer::result(&call, "0x".into()));
        }
        call["params"] = json!([subject, quantity(block)]);
        self.forward(&call).await
    }

    async fn logs(&self, mut call: Value) -> anyhow::Result<Answer> {
        let [asked_first, asked_last] =
            ["fromBlock", "toBlock"].map(|end| number(&call["params"][0][end]).unwrap_or(self.head));
        if self.manners.needs_log_address && call["params"][0]["address"].is_null() {
            return Ok(Answer::error(&call, -32602, "name an address"));
        }
        let mut first = asked_first;
        match self.manners.log_range.filter(|&(blocks, _)| asked_last >= first + blocks) {
            Some((blocks, WideRange::Http400)) => {
                let error = Answer::error(&call, 35, &format!("ranges over {blocks} blocks are not supported"));
                return Ok(Answer { status: StatusCode::BAD_REQUEST, ..error });
            }
            Some((_, WideRange::Error)) => return Ok(Answer::error(&call, -32602, "the block range is too wide")),
            Some((blocks, WideRange::CutShort)) => first = asked_last + 1 - blocks,
            None => {}
        }
        match self.manners.log_depth.filter(|&(blocks, _)| self.head >= first + blocks) {
            Some((_, OldLogs::Error)) => {
                return Ok(Answer::error(&call, -32701, "history has been pruned for this block"));
            }
            Some((blocks, OldLogs::Empty)) => first = self.head + 1 - blocks,
            None => {}
        }
        let last = asked_last.min(self.head);
        if first > last {
            return Ok(Answer { is_spoiled: true, ..Answer::result(&call, json!([])) });
        }
        tokio::time::sleep(self.manners.search_time * (last - first + 1) as u32).await;
        call["params"][0]["fromBlock"] = quantity(first);
        call["params"][0]["toBlock"] = quantity(last);
        let mut answer = self.forward(&call).await?;
        let is_hidden = |log: &mut Value| {
            number(&log["blockNumber"]).is_some_and(|at| self.hidden.iter().any(|it| it.contains(&at)))
        };
        let hidden = answer.body["result"].as_array_mut().map_or(0, |logs| logs.extract_if(.., is_hidden).count());
        Ok(Answer { is_spoiled: hidden > 0 || (first, last) != (asked_first, asked_last), ..answer })
    }
}
