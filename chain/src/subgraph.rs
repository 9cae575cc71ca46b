//! Lists a provider's streams from Streamr's subgraph. No contract can do that.

use std::time::Duration;

use pombal_proto::Address;
use serde::Deserialize;
use serde_json::json;

use crate::{Unreachable, rpc::http::Server};

const TIMEOUT: Duration = Duration::from_secs(30);
/// The most that The Graph gives at once.
const PAGE_STREAMS: usize = 1000;
/// Several hundred thousand streams, which is far more than a provider can listen to.
const LISTING_BYTES_MAX: usize = 32 << 20;
const QUERY: &str = "query ($provider: ID!, $after: ID!, $count: Int!) { \
    node(id: $provider) { storedStreams(first: $count, orderBy: id, where: { id_gt: $after }) { id } } \
    _meta { block { number } } }";

pub struct Subgraph(pub Server);

pub struct Answer {
    /// `None` if it does not know the provider.
    pub streams: Option<Vec<String>>,
    /// The oldest block that any page stood at.
    pub block: u64,
}

#[derive(Deserialize)]
struct Reply {
    data: Option<Page>,
    #[serde(default)]
    errors: Vec<Complaint>,
}

#[derive(Deserialize)]
struct Complaint {
    message: String,
}

#[derive(Deserialize)]
struct Page {
    node: Option<Node>,
    #[serde(rename = "_meta")]
    meta: Meta,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Node {
    stored_streams: Vec<Stream>,
}

#[derive(Deserialize)]
struct Stream {
    id: String,
}

#[derive(Deserialize)]
struct Meta {
    block: Block,
}

#[derive(Deserialize)]
struct Block {
    number: u64,
}

impl Subgraph {
    pub async fn streams_of(&self, provider: Address) -> Result<Answer, Unreachable> {
        let mut answer = Answer { streams: None, block: u64::MAX };
        let mut bytes = 0;
        loop {
            let after = answer.streams.as_ref().and_then(|streams| streams.last()).cloned().unwrap_or_default();
            let page = self.page(provider, &after).await?;
            answer.block = answer.block.min(page.meta.block.number);
            let Some(Node { stored_streams }) = page.node else {
                // A node that is gone after the first page leaves the list short.
                return answer.streams.is_none().then_some(answer).ok_or_else(|| self.fault("its pages disagree"));
            };
            bytes += stored_streams.iter().map(|stream| stream.id.len() + size_of::<String>()).sum::<usize>();
            if bytes > LISTING_BYTES_MAX {
                return Err(self.fault("its list does not end"));
            }
            let is_last = stored_streams.len() < PAGE_STREAMS;
            answer.streams.get_or_insert_default().extend(stored_streams.into_iter().map(|stream| stream.id));
            if is_last {
                return Ok(answer);
            }
        }
    }

    async fn page(&self, provider: Address, after: &str) -> Result<Page, Unreachable> {
        let variables = json!({ "provider": provider.to_string(), "after": after, "count": PAGE_STREAMS });
        let reply = self.0.post(&json!({ "query": QUERY, "variables": variables }), TIMEOUT).await;
        let reply = reply.map_err(|failure| Unreachable(format!("the subgraph at {failure}")))?;
        match serde_json::from_slice(&reply.body) {
            Ok(Reply { errors, .. }) if !errors.is_empty() => Err(self.fault(&self.0.quote(&errors[0].message))),
            Ok(Reply { data: Some(page), .. }) => Ok(page),
            _ => {
                let text = self.0.quote(&String::from_utf8_lossy(&reply.body));
                Err(self.fault(&format!("HTTP {} with no list, but {text}", reply.status)))
            }
        }
    }

    pub fn fault(&self, what: &str) -> Unreachable {
        Unreachable(format!("the subgraph at {}: {what}", self.0.host()))
    }
}
