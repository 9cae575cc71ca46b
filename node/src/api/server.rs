//! Accepts connections, and speaks TLS, HTTP/1.1 and HTTP/2 on them. Clients' addresses are never looked at.

use std::{convert::Infallible, pin::pin, sync::Arc, time::Duration};

use http::Version;
use hyper::service::service_fn;
use hyper_util::{
    rt::{TokioExecutor, TokioIo, TokioTimer},
    server::conn::auto::Builder,
};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpListener,
    sync::Semaphore,
    time::{sleep, timeout},
};
use tokio_rustls::TlsAcceptor;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::{
    Api,
    limits::{CONNECTION_AGE_MAX, CONNECTIONS_MAX, HANDSHAKE_TIMEOUT, HEADER_BUFFER_BYTES, STREAMS_PER_CONNECTION_MAX},
    socket::{ConnectionState, Socket},
};

/// Serves until `stop`, and returns when the responses under way have been sent.
pub async fn serve(listener: TcpListener, tls: Option<TlsAcceptor>, api: Arc<Api>, stop: CancellationToken) {
    let places = Arc::new(Semaphore::new(CONNECTIONS_MAX));
    let connections = TaskTracker::new();
    let accept = async || (places.clone().acquire_owned().await, listener.accept().await);
    while let Some((Ok(place), accepted)) = stop.run_until_cancelled(accept()).await {
        let (socket, state) = match accepted {
            Ok((stream, _)) => Socket::new(stream, place),
            Err(cause) => {
                tracing::warn!("cannot accept a connection: {cause}");
                sleep(Duration::from_millis(500)).await;
                continue;
            }
        };
        let tls = tls.clone();
        let api = api.clone();
        let stop = stop.clone();
        connections.spawn(async move {
            let Some(tls) = tls else { return converse(socket, state, api, stop).await };
            if let Some(Ok(Ok(stream))) = stop.run_until_cancelled(timeout(HANDSHAKE_TIMEOUT, tls.accept(socket))).await
                && stream.get_ref().1.alpn_protocol() != Some(crate::tls::ACME_PROTOCOL)
            {
                converse(stream, state, api, stop).await;
            }
        });
    }
    drop(listener);
    connections.close();
    connections.wait().await;
}

async fn converse<S>(stream: S, state: Arc<ConnectionState>, api: Arc<Api>, stop: CancellationToken)
where
    S: AsyncRead + AsyncWrite + Unpin + Send + 'static,
{
    let mut builder = Builder::new(TokioExecutor::new());
    builder.http1().timer(TokioTimer::new()).max_buf_size(HEADER_BUFFER_BYTES);
    builder.http2().timer(TokioTimer::new()).max_concurrent_streams(STREAMS_PER_CONNECTION_MAX);
    builder.http2().max_header_list_size(HEADER_BUFFER_BYTES as u32);
    let service = service_fn(|mut request: http::Request<_>| {
        request.extensions_mut().insert(state.clone());
        if request.version() == Version::HTTP_10 {
            state.reset_unless_completed();
        }
        let api = api.clone();
        async move { Ok::<_, Infallible>(api.answer(request).await) }
    });
    let stalled = || state.stalled(|| api.budget.is_scarce());
    let mut connection = pin!(builder.serve_connection_with_upgrades(TokioIo::new(stream), service));
    tokio::select! {
        _ = &mut connection => return,
        () = stalled() => return,
        _ = timeout(CONNECTION_AGE_MAX, stop.cancelled()) => connection.as_mut().graceful_shutdown(),
    }
    tokio::select! {
        _ = connection => {}
        _ = timeout(CONNECTION_AGE_MAX, stalled()) => {}
    }
}
