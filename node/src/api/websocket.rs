//! Hands Streamr peers, which share the API's port, to the overlay.

use std::sync::Arc;

use axum::response::{IntoResponse, Response};
use http::{Request, StatusCode, header};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use pombal_overlay::Overlay;
use tokio_tungstenite::tungstenite::handshake::derive_accept_key;

use super::{
    error::{ApiError, bad},
    socket::ConnectionState,
};

pub fn is_wanted(request: &Request<Incoming>) -> bool {
    request
        .headers()
        .get(header::UPGRADE)
        .is_some_and(|protocol| protocol.as_bytes().eq_ignore_ascii_case(b"websocket"))
}

pub fn accept(request: Request<Incoming>, overlay: Overlay) -> Result<Response, ApiError> {
    let headers = request.headers();
    let is_version_13 = headers.get(header::SEC_WEBSOCKET_VERSION).is_some_and(|version| version == "13");
    let Some(key) = headers.get(header::SEC_WEBSOCKET_KEY).filter(|_| is_version_13) else {
        return Err(bad("A WebSocket needs Sec-WebSocket-Key, and Sec-WebSocket-Version 13"));
    };
    let proof = [(header::SEC_WEBSOCKET_ACCEPT, derive_accept_key(key.as_bytes()))];
    let query = request.uri().query().map(str::to_owned);
    let connection = request.extensions().get::<Arc<ConnectionState>>().cloned();
    tokio::spawn(async move {
        if let Ok(upgraded) = hyper::upgrade::on(request).await {
            connection.inspect(|connection| connection.leave_budget());
            overlay.accept(TokioIo::new(upgraded), query.as_deref()).await;
        }
    });
    let upgrade = [(header::CONNECTION, "Upgrade"), (header::UPGRADE, "websocket")];
    Ok((StatusCode::SWITCHING_PROTOCOLS, upgrade, proof, ()).into_response())
}
