//! Posts JSON to a URL that holds a secret.

use std::time::{Duration, SystemTime};

use bytes::Bytes;
use http::{StatusCode, header};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use serde_json::Value;
use url::{Position, Url};

use super::Failure;

const RESPONSE_BYTES_MAX: usize = 16 << 20;
const QUOTE_CHARACTERS_MAX: usize = 200;
/// A shorter piece of a URL, such as `v2`, is no key.
const SECRET_BYTES_MIN: usize = 6;

/// It follows no redirect, and uses no proxy.
///
/// Some RPCs refuse a request without a `User-Agent`. A URL's `user:password@` becomes basic authentication.
pub fn client(tls: rustls::ClientConfig) -> reqwest::Result<reqwest::Client> {
    builder(tls).build()
}

/// For a client that is like [`client`] in all that it does not change.
pub fn builder(mut tls: rustls::ClientConfig) -> reqwest::ClientBuilder {
    tls.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    reqwest::Client::builder()
        .tls_backend_preconfigured(tls)
        .user_agent(concat!("pombal/", env!("CARGO_PKG_VERSION")))
        .redirect(reqwest::redirect::Policy::none())
        .no_proxy()
        // One connection carries all calls, so a dead one must be noticed.
        .http2_keep_alive_interval(Duration::from_secs(5))
        .http2_keep_alive_timeout(Duration::from_secs(5))
}

pub struct Server {
    client: reqwest::Client,
    url: Url,
}

pub struct Reply {
    pub status: StatusCode,
    /// The server's clock.
    pub date: Option<SystemTime>,
    pub body: Bytes,
}

impl Server {
    pub fn new(client: reqwest::Client, url: Url) -> Server {
        Server { client, url }
    }

    /// The only part of the URL that may be shown.
    pub fn host(&self) -> &str {
        &self.url[Position::BeforeHost..Position::AfterPort]
    }

    pub async fn post(&self, body: &Value, timeout: Duration) -> Result<Reply, Failure> {
        let no_answer = |cause: anyhow::Error| {
            Failure::NoAnswer(format!("{}: {}", self.host(), self.redact(&cause.root_cause().to_string())))
        };
        let exchange = async {
            let sent = self.client.post(self.url.clone()).json(body).send().await;
            let response = http::Response::from(sent.map_err(|error| no_answer(error.without_url().into()))?);
            let (head, body) = response.into_parts();
            let body = match Limited::new(body, RESPONSE_BYTES_MAX).collect().await {
                Ok(body) => body.to_bytes(),
                Err(error) if error.is::<LengthLimitError>() => {
                    return Err(Failure::Refused(format!("{}: the answer is too large", self.host())));
                }
                Err(error) => return Err(no_answer(anyhow::Error::from_boxed(error))),
            };
            let date = head.headers.get(header::DATE).and_then(|it| httpdate::parse_http_date(it.to_str().ok()?).ok());
            Ok(Reply { status: head.status, date, body })
        };
        let outcome = tokio::time::timeout(timeout, exchange).await;
        outcome.unwrap_or_else(|_| Err(Failure::NoAnswer(format!("{}: no answer in time", self.host()))))
    }

    /// The server's own words, made fit for a log: short, quoted, and without the key that they may repeat.
    pub fn quote(&self, text: &str) -> String {
        format!("{:?}", self.redact(text.trim()).chars().take(QUOTE_CHARACTERS_MAX).collect::<String>())
    }

    fn redact(&self, text: &str) -> String {
        let pieces = self.url[Position::BeforePath..].split(['/', '?', '&', '=']);
        let secrets = pieces.filter(|piece| piece.len() >= SECRET_BYTES_MIN).chain(self.url.password());
        secrets.fold(text.to_owned(), |text, secret| text.replace(secret, "…"))
    }
}
