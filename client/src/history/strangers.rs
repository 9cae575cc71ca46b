//! Requests to URLs that strangers have written. The overlay's [`AddressRule`] says where those may lead.

use std::time::Duration;

use http::{HeaderMap, HeaderName, HeaderValue};
use pombal_overlay::AddressRule;
use reqwest::dns::{Addrs, Name, Resolve, Resolving};

use super::source::{Limits, Source};
use crate::BaseUrl;

/// Marks a provider's request for history that it lacks. Pombal answers it with what it has, even while it is itself
/// still fetching that stream: two new providers would otherwise wait for each other.
pub const BACKFILL_HEADER: HeaderName = HeaderName::from_static("pombal-backfill");
/// What a server may send on one connection before we have read it.
const WINDOW_BYTES: u32 = 1 << 20;
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Forbidden {
    #[error("its URL is plain http")]
    PlainHttp,
    #[error("its host has no address that we may dial")]
    Address,
}

#[derive(Clone)]
pub struct Strangers {
    http: reqwest::Client,
    rule: AddressRule,
}

struct AllowedAddresses(AddressRule);

impl Resolve for AllowedAddresses {
    fn resolve(&self, name: Name) -> Resolving {
        let rule = self.0.clone();
        Box::pin(async move {
            // Port 0 stands for the URL's.
            match rule.resolve(name.as_str(), 0).await? {
                allowed if allowed.is_empty() => Err(Forbidden::Address.into()),
                allowed => Ok(Box::new(allowed.into_iter()) as Addrs),
            }
        })
    }
}

impl Strangers {
    pub fn new(tls: rustls::ClientConfig, rule: AddressRule) -> reqwest::Result<Strangers> {
        let http = pombal_chain::http_builder(tls)
            .dns_resolver(AllowedAddresses(rule.clone()))
            .default_headers(HeaderMap::from_iter([(BACKFILL_HEADER, HeaderValue::from_static("1"))]))
            // Any other crate could switch these on for the whole program.
            .no_gzip()
            .no_brotli()
            .no_zstd()
            .no_deflate()
            .http2_initial_stream_window_size(WINDOW_BYTES)
            .http2_initial_connection_window_size(WINDOW_BYTES)
            .pool_idle_timeout(IDLE_TIMEOUT)
            .build()?;
        Ok(Strangers { http, rule })
    }

    /// This dials nothing. A name is judged each time that it is resolved, and an IP address here, since it never is.
    pub fn source(&self, url: BaseUrl, limits: Limits) -> Result<Source, Forbidden> {
        if !url.is_https() && !self.rule.allows_loopback() {
            return Err(Forbidden::PlainHttp);
        }
        if url.domain().is_none() && !url.host().parse().is_ok_and(|address| self.rule.allows(address)) {
            return Err(Forbidden::Address);
        }
        Ok(Source { url, http: self.http.clone(), key: None, limits })
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use tokio::net::TcpListener;

    use super::*;

    const LIMITS: Limits = Limits { bytes: 1 << 20, silence: Duration::from_secs(60), time: Duration::from_secs(60) };

    fn strangers(entry_point: &str) -> Strangers {
        let rule = AddressRule::default();
        rule.allow_scope_of(entry_point.parse().unwrap());
        Strangers::new(crate::tls::config(rustls::RootCertStore::empty()).unwrap(), rule).unwrap()
    }

    #[test]
    fn a_url_is_judged_by_where_the_entry_points_are() {
        let worlds = ["203.0.113.7", "10.0.0.1", "127.0.0.1"].map(strangers);
        for (url, expected) in [
            ("https://a.example.org/prefix", [true, true, true]),
            ("https://198.51.100.1", [true, true, true]),
            ("http://a.example.org", [false, false, true]),
            ("https://192.168.0.1:8443", [false, true, true]),
            ("https://[::ffff:10.0.0.1]", [false, true, true]),
            ("http://10.0.0.2", [false, false, true]),
            ("https://2130706433", [false, false, true]),
            ("https://0x7f.1", [false, false, true]),
            ("https://[::1]", [false, false, true]),
            ("https://169.254.0.1", [false, false, false]),
        ] {
            assert_eq!(worlds.each_ref().map(|it| it.source(url.parse().unwrap(), LIMITS).is_ok()), expected, "{url}");
        }
    }

    #[tokio::test]
    async fn a_name_is_judged_by_what_it_resolves_to() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url: BaseUrl = format!("https://localhost:{}", listener.local_addr().unwrap().port()).parse().unwrap();

        let failure = strangers("203.0.113.7").source(url.clone(), LIMITS).unwrap().capabilities().await.err();
        assert_eq!(failure.unwrap().to_string(), Forbidden::Address.to_string());
        assert!(listener.accept().now_or_never().is_none());

        let source = strangers("127.0.0.1").source(url, LIMITS).unwrap();
        tokio::select! {
            accepted = listener.accept() => drop(accepted.unwrap()),
            answer = source.capabilities() => panic!("it did not dial: {:?}", answer.err()),
        }
    }
}
