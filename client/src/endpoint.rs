//! One URL of a provider, and the requests that a client makes of it.

use std::{
    io::{Seek, Write},
    time::Duration,
};

use bytes::Bytes;
use http::{Request, Response, StatusCode, header};
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use pombal_proto::{
    SigningKey, StreamPart,
    request::{Envelope, HEADERS, Subject},
};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::json;
use tokio::time::timeout;

use crate::{clock, config::BaseUrl, tls::HttpClient};

const PROBE_TIMEOUT: Duration = Duration::from_secs(8);
/// For the headers, and then for each piece of the body. A provider may take 25 s over a purge.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(30);
const SMALL_BODY_BYTES_MAX: usize = 1 << 20;

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    /// This endpoint, or another, may yet answer.
    #[error("{0}")]
    Passing(String),
    /// This endpoint cannot do it, but another may.
    #[error("it does not support {0}")]
    Lacks(&'static str),
    /// Every endpoint would say the same.
    #[error("{0}")]
    Final(String),
}

fn passing(cause: impl Into<anyhow::Error>) -> Failure {
    Failure::Passing(cause.into().root_cause().to_string())
}

pub struct Read {
    pub part: StreamPart,
    /// `last`, `from` or `range`.
    pub kind: &'static str,
    pub query: Vec<(String, String)>,
    /// What `/capabilities` must list.
    pub needs: Vec<&'static str>,
}

pub struct Endpoint {
    pub url: BaseUrl,
    http: HttpClient,
    features: Option<Vec<String>>,
}

impl Endpoint {
    pub fn new(url: BaseUrl, http: HttpClient) -> Endpoint {
        Endpoint { url, http, features: None }
    }

    async fn require(&mut self, needs: &[&'static str]) -> Result<(), Failure> {
        #[derive(Deserialize)]
        struct Capabilities {
            features: Vec<String>,
        }
        if self.features.is_none() {
            let request = Request::get(format!("{}/capabilities", self.url.as_str()));
            let response = timeout(PROBE_TIMEOUT, self.send(request, Bytes::new())).await.map_err(passing)??;
            self.features = Some(match response.status() {
                // A plain Streamr node.
                StatusCode::NOT_FOUND => Vec::new(),
                StatusCode::OK => small_json::<Capabilities>(response).await?.features,
                status => return Err(Failure::Passing(format!("/capabilities answers {status}"))),
            });
        }
        let has = |feature| self.features.iter().flatten().any(|listed| listed == feature);
        needs.iter().find(|feature| !has(**feature)).map_or(Ok(()), |feature| Err(Failure::Lacks(feature)))
    }

    /// The whole body, in a temporary file: nothing of a transfer that breaks reaches the caller.
    ///
    /// It signs only when asked to, so that a provider learns who reads no more often than it must.
    pub async fn read(&mut self, read: &Read, key: Option<&SigningKey>) -> Result<std::fs::File, Failure> {
        self.require(&read.needs).await?;
        let query = form_urlencoded::Serializer::new(String::new()).extend_pairs(&read.query).finish();
        let url = format!("{}?{query}", self.route(&read.part, read.kind));
        let mut response = self.send(Request::get(&url), Bytes::new()).await?;
        if response.status() == StatusCode::UNAUTHORIZED {
            let key = key.ok_or_else(|| Failure::Final("the stream is private; sign with --key-file".into()))?;
            let subject =
                Subject::read(read.part.stream.as_str(), read.part.partition.into(), read.kind, read.query.clone());
            let Envelope { user, issued_at, nonce, signature } = sign(&subject, key);
            let headers = HEADERS.into_iter().zip([user, issued_at.to_string(), nonce, signature]);
            let request = headers.fold(Request::get(&url), |request, (name, value)| request.header(name, value));
            response = self.send(request, Bytes::new()).await?;
        }
        let mut body = successful(response).await?.into_body();
        let no_room = |cause| Failure::Final(format!("cannot write a temporary file: {cause}; check TMPDIR"));
        let mut file = tempfile::tempfile().map_err(no_room)?;
        while let Some(frame) = timeout(SILENCE_TIMEOUT, body.frame()).await.map_err(passing)? {
            let data = frame.map_err(passing)?.into_data().unwrap_or_default();
            tokio::task::block_in_place(|| file.write_all(&data)).map_err(no_room)?;
        }
        file.rewind().map_err(no_room)?;
        Ok(file)
    }

    /// The result for each target.
    pub async fn purge(
        &mut self,
        part: &StreamPart,
        targets: &[(i64, i64)],
        key: &SigningKey,
    ) -> Result<Vec<String>, Failure> {
        #[derive(Deserialize)]
        struct Answer {
            results: Vec<Outcome>,
        }
        #[derive(Deserialize)]
        struct Outcome {
            result: String,
        }
        self.require(&["purge"]).await?;
        let subject = Subject::targets("purge", part.stream.as_str(), part.partition.into(), targets);
        let Envelope { user, issued_at, nonce, signature } = sign(&subject, key);
        let list: Vec<_> =
            targets.iter().map(|(at, sequence)| json!({ "timestamp": at, "sequenceNumber": sequence })).collect();
        let body = json!({ "user": user, "issuedAt": issued_at as u64, "nonce": nonce, "signature": signature, "targets": list });
        let request = Request::post(self.route(part, "purge")).header(header::CONTENT_TYPE, "application/json");
        let Answer { results } =
            small_json(successful(self.send(request, body.to_string().into()).await?).await?).await?;
        if results.len() != targets.len() {
            return Err(Failure::Passing(format!("it gave {} results for {} targets", results.len(), targets.len())));
        }
        Ok(results.into_iter().map(|outcome| outcome.result).collect())
    }

    fn route(&self, part: &StreamPart, last_segment: &str) -> String {
        format!("{}{}/{last_segment}", self.url.as_str(), partition_path(part, "data"))
    }

    async fn send(&self, request: http::request::Builder, body: Bytes) -> Result<Response<Incoming>, Failure> {
        let request = request.body(Full::new(body)).map_err(passing)?;
        timeout(SILENCE_TIMEOUT, self.http.request(request)).await.map_err(passing)?.map_err(passing)
    }
}

/// Where a storage node serves a partition. `section` is `data` or `metadata`.
pub fn partition_path(part: &StreamPart, section: &str) -> String {
    let stream = utf8_percent_encode(part.stream.as_str(), NON_ALPHANUMERIC);
    format!("/streams/{stream}/{section}/partitions/{}", part.partition)
}

/// Every attempt has a nonce of its own.
fn sign(subject: &Subject<'_>, key: &SigningKey) -> Envelope {
    Envelope::sign(subject, key, clock::now_millis(), hex::encode(rand::random::<[u8; 16]>()))
}

async fn small_json<T: DeserializeOwned>(response: Response<Incoming>) -> Result<T, Failure> {
    let body = timeout(SILENCE_TIMEOUT, Limited::new(response.into_body(), SMALL_BODY_BYTES_MAX).collect()).await;
    let body = body.map_err(passing)?.map_err(|cause| Failure::Passing(cause.to_string()))?;
    serde_json::from_slice(&body.to_bytes()).map_err(|_| Failure::Passing("its answer is not the JSON expected".into()))
}

/// A 4xx is final only if a provider said so in the API's own shape. Otherwise it is some proxy's, or a retired URL's.
async fn successful(response: Response<Incoming>) -> Result<Response<Incoming>, Failure> {
    #[derive(Deserialize)]
    struct Refusal {
        error: String,
    }
    let status = response.status();
    if status == StatusCode::OK {
        return Ok(response);
    }
    let reason = small_json::<Refusal>(response).await.ok().map(|it| it.error.chars().take(300).collect::<String>());
    Err(match reason {
        Some(reason) if status.is_client_error() && status != StatusCode::TOO_MANY_REQUESTS => {
            Failure::Final(format!("{status}: {reason:?}"))
        }
        Some(reason) => Failure::Passing(format!("{status}: {reason:?}")),
        None => Failure::Passing(status.to_string()),
    })
}
