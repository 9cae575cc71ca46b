//! Accepts connections, and speaks TLS, HTTP/1.1 and HTTP/2 on them. Clients' addresses are never looked at.

use std::{convert::Infallible, pin::pin, sync::Arc};

use http::Version;
use hyper::service::service_fn;
use hyper_util::{
    rt::{TokioExecutor, TokioIo, TokioTimer},
    server::conn::auto::Builder,
};
use pombal_cluster::listener::Listener;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    time::timeout,
};
use tokio_rustls::TlsAcceptor;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::{
    Api,
    limits::{BODY_BYTES_MAX, CONNECTION_AGE_MAX, HANDSHAKE_TIMEOUT, HEADER_BUFFER_BYTES, STREAMS_PER_CONNECTION_MAX},
    request::head_bytes,
    socket::{ConnectionState, Socket},
};

/// Serves until `stop`, and returns when the responses under way have been sent.
pub async fn serve(listener: Listener, tls: Option<TlsAcceptor>, api: Arc<Api>, stop: CancellationToken) {
    let connections = TaskTracker::new();
    while let Some(connection) = stop.run_until_cancelled(listener.accept()).await {
        let (socket, state) = Socket::new(connection);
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
    // Bodies that nobody has read yet wait in this window.
    builder.http2().initial_connection_window_size(2 * BODY_BYTES_MAX as u32);
    let service = service_fn(|mut request: http::Request<_>| {
        request.extensions_mut().insert(state.clone());
        if request.version() == Version::HTTP_10 {
            state.reset_unless_completed();
        }
        let api = api.clone();
        let under_way = state.begin_request(head_bytes(&request));
        async move {
            let response = api.answer(request).await;
            drop(under_way);
            Ok::<_, Infallible>(response)
        }
    });
    let must_be_cut = || state.must_be_cut(|| api.budget.is_scarce());
    let mut connection = pin!(builder.serve_connection_with_upgrades(TokioIo::new(stream), service));
    tokio::select! {
        _ = &mut connection => return,
        () = must_be_cut() => return,
        _ = timeout(CONNECTION_AGE_MAX, stop.cancelled()) => connection.as_mut().graceful_shutdown(),
    }
    tokio::select! {
        _ = connection => {}
        _ = timeout(CONNECTION_AGE_MAX, must_be_cut()) => {}
    }
}
