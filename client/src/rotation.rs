//! Takes a stream's URLs in turn, as Pombo's apps do, and drops those that keep failing.

use std::{collections::VecDeque, time::Duration};

use futures::{FutureExt, TryFutureExt, future::BoxFuture};
use pombal_proto::{SigningKey, StreamPart, request::TARGETS_MAX};
use rand::seq::SliceRandom;

use crate::{
    BaseUrl, Error,
    endpoint::{Endpoint, Failure, Read},
    window::{Newest, Window},
};

/// An endpoint that fails this many times in a row leaves the rotation.
const FAILURES_MAX: u32 = 3;
/// Before an endpoint is tried again, times its failures. Enough in all to outlast an election.
const RETRY_PAUSE: Duration = Duration::from_secs(1);
/// A provider may list any number.
const URLS_PER_PROVIDER_MAX: usize = 32;

/// The URLs that a client may use: those that a browser could, and loopback if it is allowed.
pub fn usable(urls: &[String], allow_loopback: bool) -> Vec<BaseUrl> {
    let urls = urls.iter().filter_map(|url| url.parse::<BaseUrl>().ok());
    let urls = urls.filter(|url| url.is_https_on_a_real_hostname() || (allow_loopback && url.is_loopback()));
    urls.take(URLS_PER_PROVIDER_MAX).collect()
}

/// Endpoints that take turns.
pub struct Rotation {
    /// Each with its failures in a row.
    endpoints: VecDeque<(Endpoint, u32)>,
    /// Why each of those that have left did so.
    dropped: Vec<String>,
}

impl Rotation {
    /// Starts at a random one, which spreads the load of many clients.
    pub fn new(mut urls: Vec<BaseUrl>, http: &reqwest::Client) -> Rotation {
        urls.shuffle(&mut rand::rng());
        Rotation {
            endpoints: urls.into_iter().map(|url| (Endpoint::new(url, http.clone()), 0)).collect(),
            dropped: Vec::new(),
        }
    }

    /// Whether every endpoint has been dropped.
    pub fn is_empty(&self) -> bool {
        self.endpoints.is_empty()
    }

    /// The whole answer of one endpoint. Answers are never merged.
    pub async fn read(&mut self, read: &Read, key: Option<&SigningKey>) -> Result<std::fs::File, Error> {
        self.attempt(&(read, key), |endpoint, (read, key)| endpoint.read(read, *key).boxed()).await
    }

    /// The endpoints may be of several providers, so one's refusal does not end it.
    pub(crate) async fn newest(&mut self, window: &Window, key: Option<&SigningKey>) -> Result<Newest, Error> {
        let only_here = |failure| if let Failure::Final(error) = failure { Failure::Declined(error) } else { failure };
        self.attempt(&(window, key), |endpoint, (window, key)| endpoint.newest(window, *key).map_err(only_here).boxed())
            .await
    }

    pub(crate) async fn features(&mut self) -> Result<Vec<String>, Error> {
        self.attempt(&(), |endpoint, ()| endpoint.features().map(|it| it.map(Vec::from)).boxed()).await
    }

    /// The result for each target. A provider's endpoints are one archive, so one of them is enough.
    pub async fn purge(
        &mut self,
        part: &StreamPart,
        targets: &[(i64, i64)],
        key: &SigningKey,
    ) -> Result<Vec<String>, Error> {
        self.post_targets("purge", part, targets, key).await
    }

    pub(crate) async fn post_targets(
        &mut self,
        route: &'static str,
        part: &StreamPart,
        targets: &[(i64, i64)],
        key: &SigningKey,
    ) -> Result<Vec<String>, Error> {
        let mut results = Vec::new();
        for batch in targets.chunks(TARGETS_MAX) {
            let request = (part, batch, key);
            let answer = self.attempt(&request, |endpoint, (part, batch, key)| {
                endpoint.post_targets(route, part, batch, key).boxed()
            });
            results.extend(answer.await?);
        }
        Ok(results)
    }

    /// Cancelling it drops no endpoint. It takes no async closure, with which its callers' futures could not be spawned.
    async fn attempt<R: Sync, T>(
        &mut self,
        request: &R,
        send: impl for<'a> Fn(&'a mut Endpoint, &'a R) -> BoxFuture<'a, Result<T, Failure>>,
    ) -> Result<T, Error> {
        while !self.endpoints.is_empty() {
            self.endpoints.rotate_left(1);
            let Some((endpoint, failures)) = self.endpoints.back_mut() else { break };
            if *failures > 0 {
                tokio::time::sleep(RETRY_PAUSE * *failures).await;
            }
            match send(endpoint, request).await {
                Ok(answer) => {
                    *failures = 0;
                    return Ok(answer);
                }
                Err(Failure::Final(error)) => return Err(error),
                Err(Failure::Transient(_)) if *failures + 1 < FAILURES_MAX => *failures += 1,
                Err(failure) => {
                    self.dropped.push(format!("{}: {failure}", endpoint.url.as_str()));
                    self.endpoints.pop_back();
                }
            }
        }
        Err(if self.dropped.is_empty() { Error::NoUsableUrl } else { Error::NoAnswer(self.dropped.clone()) })
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{
        Arc,
        atomic::{AtomicU32, Ordering},
    };

    use axum::{Router, body::Body, http::StatusCode, routing::get};
    use futures::{FutureExt, StreamExt};

    use super::*;

    #[test]
    fn only_https_on_a_real_hostname_is_used_unless_loopback_is_allowed() {
        for (url, plain, with_loopback) in [
            ("https://a.example.org:8443/prefix/", true, true),
            ("http://a.example.org", false, false),
            ("https://192.0.2.1", false, false),
            ("https://[2001:db8::1]", false, false),
            ("https://localhost", false, true),
            ("https://a.LOCALHOST.", false, true),
            ("http://127.0.0.1:8080", false, true),
            ("https://[::1]", false, true),
            ("wss://a.example.org", false, false),
        ] {
            let is_usable = |allow_loopback| !usable(&[url.to_owned()], allow_loopback).is_empty();
            assert_eq!((is_usable(false), is_usable(true)), (plain, with_loopback), "{url}");
        }
    }

    /// A plain node, which has no `/capabilities`, and the count of reads that it has had.
    async fn node(answer: fn() -> (StatusCode, Body)) -> (BaseUrl, Arc<AtomicU32>) {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (url, reads) = (format!("http://{}", listener.local_addr().unwrap()), Arc::new(AtomicU32::new(0)));
        let counter = reads.clone();
        let read = move || async move {
            counter.fetch_add(1, Ordering::Relaxed);
            answer()
        };
        tokio::spawn(axum::serve(listener, Router::new().route("/streams/{*rest}", get(read))).into_future());
        (url.parse().unwrap(), reads)
    }

    #[tokio::test(flavor = "multi_thread")]
    async fn a_broken_transfer_is_never_passed_on_and_its_endpoint_is_dropped() {
        let (good, _) = node(|| (StatusCode::OK, "whole".into())).await;
        let (broken, attempts) = node(|| {
            let pieces = futures::stream::iter([Ok("half"), Err(std::io::Error::other("disk"))]);
            (
                StatusCode::OK,
                Body::from_stream(
                    pieces.then(async |piece| tokio::time::sleep(Duration::from_millis(20)).map(|()| piece).await),
                ),
            )
        })
        .await;
        let mut rotation = Rotation::new(
            vec![good, broken],
            &crate::http_client(crate::tls::config(rustls::RootCertStore::empty()).unwrap()).unwrap(),
        );
        let mut read = Read { part: "a/b#0".parse().unwrap(), kind: "last", query: Vec::new(), needs: Vec::new() };
        for _ in 0..6 {
            assert_eq!(std::io::read_to_string(rotation.read(&read, None).await.unwrap()).unwrap(), "whole");
        }
        assert_eq!(attempts.load(Ordering::Relaxed), FAILURES_MAX);

        read.needs.push("lastBefore");
        assert!(rotation.read(&read, None).await.unwrap_err().to_string().contains("does not support lastBefore"));
    }
}
