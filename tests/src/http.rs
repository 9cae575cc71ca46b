//! An HTTP client that speaks exactly the protocol asked for, on a new connection each time.

use std::sync::Arc;

use anyhow::{Context, ensure};
use bytes::{Buf, Bytes};
use http::{HeaderMap, Request, Response, StatusCode, Uri, header::HOST};
use http_body_util::{BodyExt, Full};
use hyper::{
    body::Incoming,
    client::conn::{http1, http2},
};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustls::ClientConfig;
use serde::de::DeserializeOwned;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
};
use tokio_rustls::TlsConnector;

use crate::TIMEOUT;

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

    /// The body of a 200, parsed.
    pub fn json<T: DeserializeOwned>(self) -> anyhow::Result<T> {
        Ok(serde_json::from_slice(&self.ok()?)?)
    }

    /// The messages of a 200 in the `raw` format. Written apart from Pombal's own framing, so that a fault there cannot
    /// cancel out.
    pub fn messages(self) -> anyhow::Result<Vec<Bytes>> {
        let (mut body, mut messages) = (self.ok()?, Vec::new());
        while !body.is_empty() {
            let length = body.try_get_u32()? as usize;
            ensure!(length <= body.len(), "the body ends inside a frame");
            messages.push(body.split_to(length));
        }
        Ok(messages)
    }
}

impl Http {
    pub fn new(tls: ClientConfig) -> Http {
        Http { tls }
    }

    pub async fn get(&self, protocol: Protocol, url: &str) -> anyhow::Result<Reply> {
        self.send(protocol, Request::get(url).body(Bytes::new())?).await
    }

    pub async fn send(&self, protocol: Protocol, request: Request<Bytes>) -> anyhow::Result<Reply> {
        let line = format!("{} {}", request.method(), request.uri());
        let exchange = async {
            let (head, body) = self.begin(protocol, request).await?.into_parts();
            anyhow::Ok(Reply { status: head.status, headers: head.headers, body: body.collect().await?.to_bytes() })
        };
        tokio::time::timeout(TIMEOUT, exchange).await?.context(line)
    }

    /// Returns once the headers are in. The body arrives as fast as the caller reads it.
    pub async fn open(&self, protocol: Protocol, url: &str) -> anyhow::Result<Response<Incoming>> {
        self.begin(protocol, Request::get(url).body(Bytes::new())?).await
    }

    /// An HTTP/1.1 connection over TLS, for many requests.
    pub async fn connect(&self, url: &str) -> anyhow::Result<http1::SendRequest<Full<Bytes>>> {
        let authority = url.parse::<Uri>()?.into_parts().authority.context("the URL has no host")?;
        let tcp = TcpStream::connect(authority.as_str()).await?;
        tcp.set_nodelay(true)?;
        if url.starts_with("http:") {
            let (sender, connection) = http1::handshake(TokioIo::new(tcp)).await?;
            tokio::spawn(connection);
            return Ok(sender);
        }
        let tls = TlsConnector::from(Arc::new(self.tls.clone()))
            .connect(authority.host().to_owned().try_into()?, tcp)
            .await?;
        let (sender, connection) = http1::handshake(TokioIo::new(tls)).await?;
        tokio::spawn(connection);
        Ok(sender)
    }

    async fn begin(&self, protocol: Protocol, request: Request<Bytes>) -> anyhow::Result<Response<Incoming>> {
        let uri = request.uri().clone();
        let authority = uri.authority().context("the URL has no host")?;
        let tcp = TcpStream::connect(authority.as_str()).await?;
        tcp.set_nodelay(true)?;
        if uri.scheme_str() == Some("http") {
            return send(protocol, request, tcp).await;
        }
        let mut config = self.tls.clone();
        config.alpn_protocols = vec![protocol.alpn().to_vec()];
        let tls = TlsConnector::from(Arc::new(config)).connect(authority.host().to_owned().try_into()?, tcp).await?;
        ensure!(tls.get_ref().1.alpn_protocol() == Some(protocol.alpn()), "the server did not agree to {protocol:?}");
        send(protocol, request, tls).await
    }
}

async fn send(
    protocol: Protocol,
    request: Request<Bytes>,
    io: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
) -> anyhow::Result<Response<Incoming>> {
    let (io, mut request) = (TokioIo::new(io), request.map(Full::new));
    match protocol {
        Protocol::Http1 => {
            let (mut sender, connection) = http1::handshake(io).await?;
            tokio::spawn(connection);
            let uri = std::mem::take(request.uri_mut()).into_parts();
            *request.uri_mut() = Uri::from(uri.path_and_query.context("the URL has no path")?);
            request
                .headers_mut()
                .entry(HOST)
                .or_insert(uri.authority.context("the URL has no host")?.as_str().parse()?);
            Ok(sender.send_request(request).await?)
        }
        Protocol::Http2 => {
            let (mut sender, connection) = http2::handshake(TokioExecutor::new(), io).await?;
            tokio::spawn(connection);
            Ok(sender.send_request(request).await?)
        }
    }
}
