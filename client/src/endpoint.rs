//! One URL of a provider, and the requests that a client makes of it.

use std::{
    io::{Seek, Write},
    time::Duration,
};

use bytes::Bytes;
use http::StatusCode;
use http_body_util::{BodyExt, Limited};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use pombal_proto::{
    SigningKey, StreamPart,
    request::{Envelope, HEADERS, Subject},
};
use reqwest::{Client, RequestBuilder, Response};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::json;
use tokio::time::timeout;

use crate::{
    BaseUrl, Error,
    answer::Answer,
    clock::now_millis,
    root_cause,
    window::{Collector, Newest, Window, widening_spans},
};

const PROBE_TIMEOUT: Duration = Duration::from_secs(8);
/// For the headers, and then for each piece of the body. A provider may take 25 s over a purge.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(30);
/// For an answer of which only the newest rows are kept, and which could otherwise go on for ever.
const WINDOW_TIMEOUT: Duration = Duration::from_secs(120);
const SMALL_BODY_BYTES_MAX: usize = 4 << 20;

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    /// This endpoint, or another, may yet answer.
    #[error("{0}")]
    Transient(String),
    /// This endpoint cannot do it, but another may.
    #[error("it does not support {0}")]
    Unsupported(&'static str),
    /// This provider turns it down, but another may not.
    #[error(transparent)]
    Declined(Error),
    /// Every endpoint would say the same.
    #[error(transparent)]
    Final(Error),
}

fn transient(cause: impl std::error::Error + 'static) -> Failure {
    Failure::Transient(root_cause(&cause))
}

pub struct Read {
    pub part: StreamPart,
    /// `last`, `from` or `range`.
    pub kind: &'static str,
    pub query: Vec<(String, String)>,
    /// What `/capabilities` must list.
    pub needs: Vec<&'static str>,
}

/// A plain Streamr node has neither a name nor features.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Capabilities {
    pub name: String,
    pub features: Vec<String>,
}

pub struct Endpoint {
    pub url: BaseUrl,
    http: Client,
    features: Option<Vec<String>>,
}

impl Endpoint {
    pub fn new(url: BaseUrl, http: Client) -> Endpoint {
        Endpoint { url, http, features: None }
    }

    /// What `/capabilities` lists. It is asked once.
    pub async fn features(&mut self) -> Result<&[String], Failure> {
        if self.features.is_none() {
            let request = self.http.get(format!("{}/capabilities", self.url.as_str()));
            let response = timeout(PROBE_TIMEOUT, send(request)).await.map_err(transient)??;
            self.features = Some(match response.status() {
                // A plain Streamr node.
                StatusCode::NOT_FOUND => Vec::new(),
                StatusCode::OK => small_json::<Capabilities>(response).await?.features,
                status => return Err(Failure::Transient(format!("/capabilities answers {status}"))),
            });
        }
        Ok(self.features.as_deref().unwrap_or_default())
    }

    async fn has(&mut self, feature: &str) -> Result<bool, Failure> {
        Ok(self.features().await?.iter().any(|listed| listed == feature))
    }

    async fn require(&mut self, needs: &[&'static str]) -> Result<(), Failure> {
        for feature in needs {
            if !self.has(feature).await? {
                return Err(Failure::Unsupported(feature));
            }
        }
        Ok(())
    }

    /// It signs only when asked to, so that a provider learns who reads no more often than it must.
    async fn open(&mut self, read: &Read, key: Option<&SigningKey>) -> Result<Response, Failure> {
        self.require(&read.needs).await?;
        let mut response = send(read.request(&self.http, &self.url, None)).await?;
        if response.status() == StatusCode::UNAUTHORIZED {
            let key = key.ok_or_else(|| Failure::Final(Error::Private(self.url.clone())))?;
            response = send(read.request(&self.http, &self.url, Some(key))).await?;
        }
        self.successful(response).await
    }

    /// The whole body, in a temporary file: nothing of a transfer that breaks reaches the caller.
    pub async fn read(&mut self, read: &Read, key: Option<&SigningKey>) -> Result<std::fs::File, Failure> {
        let mut response = self.open(read, key).await?;
        let no_room = |cause| Failure::Final(Error::TemporaryFile(cause));
        let mut file = tempfile::tempfile().map_err(no_room)?;
        while let Some(data) = next_piece(&mut response).await? {
            tokio::task::block_in_place(|| file.write_all(&data)).map_err(no_room)?;
        }
        file.rewind().map_err(no_room)?;
        Ok(file)
    }

    /// The window's newest rows, with their receipt times if this endpoint has those.
    pub async fn newest(&mut self, window: &Window, key: Option<&SigningKey>) -> Result<Newest, Failure> {
        let is_pombal = self.has("lastBefore").await?;
        let mut newest = self.collect(window, is_pombal, key).await?;
        // Other nodes may end an answer early as if it were whole.
        if !is_pombal && !newest.may_have_older {
            let again = self.collect(window, is_pombal, key).await?;
            newest = std::cmp::max_by_key(newest, again, |answer| answer.lines.len());
        }
        if let Some((first, last)) = newest.lines.first().zip(newest.lines.last())
            && self.has("storedAt").await?
        {
            let mut twin = self.open(&Read::range(&window.part, first.place.0, last.place.0, "metadata"), key).await?;
            let mut listing = Vec::new();
            // A crowd in one millisecond costs its rows their receipt times, and must not fail the read.
            let receive = async {
                while listing.len() < SMALL_BODY_BYTES_MAX
                    && let Some(piece) = next_piece(&mut twin).await?
                {
                    listing.extend_from_slice(&piece);
                }
                Ok::<_, Failure>(())
            };
            timeout(WINDOW_TIMEOUT, receive).await.map_err(transient)??;
            newest.stamp(Answer::from_metadata(&listing, true).lines);
        }
        Ok(newest)
    }

    async fn collect(
        &mut self,
        window: &Window,
        can_page_back: bool,
        key: Option<&SigningKey>,
    ) -> Result<Newest, Failure> {
        let reads = match window.to {
            Some(to) if window.from > 0 || !can_page_back => {
                widening_spans(window.from, to).map(|(from, to)| Read::range(&window.part, from, to, "raw")).collect()
            }
            to => vec![Read::last(&window.part, window.count, to)],
        };
        let mut collector = Collector::new(window);
        let receive = async {
            for read in &reads {
                if collector.is_full() {
                    break;
                }
                let mut response = self.open(read, key).await?;
                while let Some(piece) = next_piece(&mut response).await? {
                    collector.push(&piece).map_err(transient)?;
                }
                collector.end_answer().map_err(transient)?;
            }
            Ok::<_, Failure>(())
        };
        timeout(WINDOW_TIMEOUT, receive).await.map_err(transient)??;
        Ok(collector.finish())
    }

    /// The result for each target. `route` is `purge` or `stored`.
    pub async fn post_targets(
        &mut self,
        route: &'static str,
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
        self.require(&[route]).await?;
        let subject = Subject::targets(route, part.stream.as_str(), part.partition.into(), targets);
        let Envelope { user, issued_at, nonce, signature } = sign(&subject, key);
        let list: Vec<_> =
            targets.iter().map(|(at, sequence)| json!({ "timestamp": at, "sequenceNumber": sequence })).collect();
        let body = json!({ "user": user, "issuedAt": issued_at as u64, "nonce": nonce, "signature": signature, "targets": list });
        let response = send(self.http.post(self.route(part, route)).json(&body)).await?;
        let Answer { results } = small_json(self.successful(response).await?).await?;
        if results.len() != targets.len() {
            return Err(Failure::Transient(format!("it gave {} results for {} targets", results.len(), targets.len())));
        }
        Ok(results.into_iter().map(|outcome| outcome.result).collect())
    }

    fn route(&self, part: &StreamPart, last_segment: &str) -> String {
        format!("{}{}/{last_segment}", self.url.as_str(), partition_path(part, "data"))
    }

    /// A 4xx is final only if a provider said so in the API's own shape. Otherwise it is some proxy's, or a retired URL's.
    async fn successful(&self, response: Response) -> Result<Response, Failure> {
        #[derive(Deserialize)]
        struct Refusal {
            error: String,
        }
        let status = response.status();
        if status == StatusCode::OK {
            return Ok(response);
        }
        let reason =
            small_json::<Refusal>(response).await.ok().map(|it| it.error.chars().take(300).collect::<String>());
        Err(match reason {
            Some(reason) if status.is_client_error() && status != StatusCode::TOO_MANY_REQUESTS => {
                Failure::Final(Error::Refused { url: self.url.clone(), status, reason })
            }
            Some(reason) => Failure::Transient(format!("{status}: {reason:?}")),
            None => Failure::Transient(status.to_string()),
        })
    }
}

async fn send(request: RequestBuilder) -> Result<Response, Failure> {
    timeout(SILENCE_TIMEOUT, request.send()).await.map_err(transient)?.map_err(transient)
}

async fn next_piece(response: &mut Response) -> Result<Option<Bytes>, Failure> {
    timeout(SILENCE_TIMEOUT, response.chunk()).await.map_err(transient)?.map_err(transient)
}

/// Where a storage node serves a partition. `section` is `data` or `metadata`.
pub fn partition_path(part: &StreamPart, section: &str) -> String {
    let stream = utf8_percent_encode(part.stream.as_str(), NON_ALPHANUMERIC);
    format!("/streams/{stream}/{section}/partitions/{}", part.partition)
}

impl Read {
    fn of(part: &StreamPart, kind: &'static str, format: &str, numbers: &[(&str, Option<i64>)]) -> Read {
        let numbers = numbers.iter().filter_map(|&(name, value)| Some((name.to_owned(), value?.to_string())));
        let query = numbers.chain([("format".to_owned(), format.to_owned())]).collect();
        Read { part: part.clone(), kind, query, needs: Vec::new() }
    }

    fn last(part: &StreamPart, count: usize, to: Option<i64>) -> Read {
        Read::of(part, "last", "raw", &[("count", Some(count as i64)), ("toTimestamp", to)])
    }

    fn range(part: &StreamPart, from: i64, to: i64, format: &str) -> Read {
        Read::of(part, "range", format, &[("fromTimestamp", Some(from)), ("toTimestamp", Some(to))])
    }

    /// One that is signed can be sent only once.
    pub fn request(&self, http: &Client, url: &BaseUrl, key: Option<&SigningKey>) -> RequestBuilder {
        let Read { part, kind, query, .. } = self;
        let pairs = form_urlencoded::Serializer::new(String::new()).extend_pairs(query).finish();
        let request = http.get(format!("{}{}/{kind}?{pairs}", url.as_str(), partition_path(part, "data")));
        let Some(key) = key else { return request };
        let subject = Subject::read(part.stream.as_str(), part.partition.into(), kind, query.clone());
        let Envelope { user, issued_at, nonce, signature } = sign(&subject, key);
        let headers = HEADERS.into_iter().zip([user, issued_at.to_string(), nonce, signature]);
        headers.fold(request, |request, (name, value)| request.header(name, value))
    }
}

/// Every attempt has a nonce of its own.
fn sign(subject: &Subject<'_>, key: &SigningKey) -> Envelope {
    Envelope::sign(subject, key, now_millis(), hex::encode(rand::random::<[u8; 16]>()))
}

async fn small_json<T: DeserializeOwned>(response: Response) -> Result<T, Failure> {
    let body =
        timeout(SILENCE_TIMEOUT, Limited::new(reqwest::Body::from(response), SMALL_BODY_BYTES_MAX).collect()).await;
    let body = body.map_err(transient)?.map_err(|cause| Failure::Transient(cause.to_string()))?;
    serde_json::from_slice(&body.to_bytes())
        .map_err(|_| Failure::Transient("its answer is not the JSON expected".into()))
}
