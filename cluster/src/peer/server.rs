//! Listens for other members and for the operator.

use std::{convert::Infallible, time::Duration};

use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;
use tonic::{
    Request, Status,
    service::InterceptorLayer,
    transport::{
        Server, ServerTlsConfig,
        server::{Connected, TlsConnectInfo},
    },
};

use super::{
    grpc::{operator_server::OperatorServer, peer_server::PeerServer},
    operator_service::OperatorService,
    peer_service::PeerService,
};
use crate::{
    error::Fault,
    limits::PEER_MESSAGE_BYTES_MAX,
    listener::{Admission, Connection, Listener},
};

const FRAME_BYTES: u32 = 256 << 10;
/// A backup names each file that it has already, in about 50 bytes. This is room for 10 TB of them.
const OPERATOR_MESSAGE_BYTES_MAX: usize = 64 << 20;
/// Connections that have made no call yet, and so may be anyone's.
const STRANGERS_MAX: usize = 64;

impl Connected for Connection {
    type ConnectInfo = Admission;

    fn connect_info(&self) -> Admission {
        self.admission().clone()
    }
}

/// A call gets this far only over mutual TLS, so its connection need never make way.
fn trust_connection(request: Request<()>) -> Result<Request<()>, Status> {
    if let Some(connection) = request.extensions().get::<TlsConnectInfo<Admission>>() {
        connection.get_ref().release();
    }
    Ok(request)
}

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
    let listener = Listener::new(listener, "cluster", STRANGERS_MAX, usize::MAX);
    let incoming = futures::stream::unfold(listener, |listener| async {
        Some((Ok::<_, Infallible>(listener.accept().await), listener))
    });
    Server::builder()
        .tls_config(tls.timeout(Duration::from_secs(10)))
        .map_err(|error| Fault::Tls(error.to_string()))?
        .http2_keepalive_interval(Some(Duration::from_secs(10)))
        .initial_stream_window_size(window)
        .initial_connection_window_size(window)
        .max_frame_size(FRAME_BYTES)
        .layer(InterceptorLayer::new(trust_connection))
        .add_service(PeerServer::new(peers).max_decoding_message_size(PEER_MESSAGE_BYTES_MAX))
        .add_service(OperatorServer::new(operator).max_decoding_message_size(OPERATOR_MESSAGE_BYTES_MAX))
        .serve_with_incoming_shutdown(incoming, stop.cancelled())
        .await
        .map_err(|error| Fault::Stopped(error.to_string()))
}
