//! An HTTP client that speaks exactly the protocol asked for, on a new connection each time.

use std::sync::Arc;

use anyhow::{Context, ensure};
use bytes::Bytes;
use http::{HeaderMap, Request, Response, StatusCode, Uri, header::HOST};
use http_body_util::{BodyExt, Empty};
use hyper::{
    body::Incoming,
    client::conn::{http1, http2},
};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustls::ClientConfig;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
};
use tokio_rustls::TlsConnector;

use crate::PATIENCE;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    Http1,
    Http2,
}

impl Protocol {
    pub const BOTH: [Protocol; 2] = [Protocol::Http1, Protocol::Http2];

    fn alpn(self) -> &'static [u8] {
        match self {
            Protocol::Http1 => b"http/1.1",
            Protocol::Http2 => b"h2",
        }
    }
}

#[derive(Clone)]
pub struct Http {
    tls: ClientConfig,
}

/// A complete response.
#[derive(Debug)]
pub struct Reply {
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: Bytes,
}

impl Reply {
    /// The body of a 200.
    pub fn ok(self) -> anyhow::Result<Bytes> {
        ensure!(self.status == StatusCode::OK, "{}: {}", self.status, String::from_utf8_lossy(&self.body));
        Ok(self.body)
    }
}

impl Http {
    pub fn new(tls: ClientConfig) -> Http {
        Http { tls }
    }

    pub async fn get(&self, protocol: Protocol, url: &str) -> anyhow::Result<Reply> {
        let exchange = async {
            let (head, body) = self.open(protocol, url).await?.into_parts();
            anyhow::Ok(Reply { status: head.status, headers: head.headers, body: body.collect().await?.to_bytes() })
        };
        tokio::time::timeout(PATIENCE, exchange).await?.with_context(|| format!("GET {url}"))
    }

    /// Returns once the headers are in. The body arrives as fast as the caller reads it.
    pub async fn open(&self, protocol: Protocol, url: &str) -> anyhow::Result<Response<Incoming>> {
        let uri: Uri = url.parse()?;
        let authority = uri.authority().context("the URL has no host")?;
        let tcp = TcpStream::connect(authority.as_str()).await?;
        tcp.set_nodelay(true)?;
        if uri.scheme_str() == Some("http") {
            return send(protocol, &uri, tcp).await;
        }
        let mut config = self.tls.clone();
        config.alpn_protocols = vec![protocol.alpn().to_vec()];
        let tls = TlsConnector::from(Arc::new(config)).connect(authority.host().to_owned().try_into()?, tcp).await?;
        ensure!(tls.get_ref().1.alpn_protocol() == Some(protocol.alpn()), "the server did not agree to {protocol:?}");
        send(protocol, &uri, tls).await
    }
}

async fn send(
    protocol: Protocol,
    uri: &Uri,
    io: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
) -> anyhow::Result<Response<Incoming>> {
    let (io, body) = (TokioIo::new(io), Empty::<Bytes>::new());
    match protocol {
        Protocol::Http1 => {
            let (mut sender, connection) = http1::handshake(io).await?;
            tokio::spawn(connection);
            let target = uri.path_and_query().context("the URL has no path")?.as_str();
            let host = uri.authority().context("the URL has no host")?.as_str();
            Ok(sender.send_request(Request::get(target).header(HOST, host).body(body)?).await?)
        }
        Protocol::Http2 => {
            let (mut sender, connection) = http2::handshake(TokioExecutor::new(), io).await?;
            tokio::spawn(connection);
            Ok(sender.send_request(Request::get(uri).body(body)?).await?)
        }
    }
}
