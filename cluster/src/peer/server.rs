//! Listens for other members and for the operator.

use std::time::Duration;

use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;
use tonic::transport::{Server, ServerTlsConfig, server::TcpIncoming};

use super::{
    grpc::{operator_server::OperatorServer, peer_server::PeerServer},
    operator_service::OperatorService,
    peer_service::PeerService,
};
use crate::{error::Fault, limits::PEER_MESSAGE_BYTES_MAX};

const FRAME_BYTES: u32 = 256 << 10;

/// Serves until `stop`, and until the calls under way have been answered.
pub async fn serve(
    peers: PeerService,
    operator: OperatorService,
    listener: TcpListener,
    tls: ServerTlsConfig,
    stop: CancellationToken,
) -> Result<(), Fault> {
    // HTTP/2's usual window would hold a distant member to a few megabytes a second.
    let window = peers.dialler.window_bytes() as u32;
    Server::builder()
        .tls_config(tls.timeout(Duration::from_secs(10)))
        .map_err(|error| Fault::Tls(error.to_string()))?
        .http2_keepalive_interval(Some(Duration::from_secs(10)))
        .initial_stream_window_size(window)
        .initial_connection_window_size(window)
        .max_frame_size(FRAME_BYTES)
        .add_service(PeerServer::new(peers).max_decoding_message_size(PEER_MESSAGE_BYTES_MAX))
        .add_service(OperatorServer::new(operator))
        .serve_with_incoming_shutdown(TcpIncoming::from(listener).with_nodelay(Some(true)), stop.cancelled())
        .await
        .map_err(|error| Fault::Stopped(error.to_string()))
}
