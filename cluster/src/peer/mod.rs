//! gRPC between members.
//!
//! Every call but `Hello` names the cluster and the member that it is meant for, so a new member at an old address is
//! never mistaken for its predecessor.

mod network;
pub mod server;
mod snapshot;
pub mod tls;

mod grpc {
    include!(concat!(env!("OUT_DIR"), "/pombal.rs"));
}

use std::{collections::HashMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use pombal_proto::archive::{FORMAT, HelloRequest, HelloResponse, Route};
use tonic::{
    Response, Status,
    transport::{Channel, ClientTlsConfig, Endpoint},
};

pub use self::network::Network;
use crate::{
    folder::Folder,
    limits::{CONTROL_CALL_TIMEOUT, PEER_MESSAGE_BYTES_MAX},
};

pub type Client = grpc::peer_client::PeerClient<Channel>;

/// Each lane is a connection of its own, so that a heartbeat never queues behind rows.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Lane {
    Control,
    Bulk,
}

pub struct Peers {
    folder: Arc<Folder>,
    tls: ClientTlsConfig,
    clients: Mutex<HashMap<(String, Lane), Client>>,
}

impl Peers {
    pub fn new(folder: Arc<Folder>, tls: ClientTlsConfig) -> Peers {
        Peers { folder, tls, clients: Mutex::default() }
    }

    pub fn route(&self, member_id: u64) -> Option<Route> {
        Some(Route { format: FORMAT, cluster_id: self.folder.cluster_id().map_or(0, |id| id.0), member_id })
    }

    /// Connects on first use, and again whenever the connection is lost.
    pub fn client(&self, address: &str, lane: Lane) -> Result<Client, Status> {
        let key = (address.to_owned(), lane);
        if let Some(client) = self.clients.lock().get(&key) {
            return Ok(client.clone());
        }
        let channel = Endpoint::from_shared(format!("https://{address}"))
            .and_then(|endpoint| endpoint.tls_config(self.tls.clone()))
            .map_err(|error| Status::invalid_argument(format!("cannot dial {address:?}: {error}")))?
            .connect_timeout(Duration::from_secs(2))
            .http2_keep_alive_interval(Duration::from_secs(2))
            .keep_alive_timeout(Duration::from_secs(10))
            .connect_lazy();
        let client = Client::new(channel).max_decoding_message_size(PEER_MESSAGE_BYTES_MAX);
        Ok(self.clients.lock().entry(key).or_insert(client).clone())
    }

    pub async fn hello(&self, address: &str) -> Result<HelloResponse, Status> {
        within(CONTROL_CALL_TIMEOUT, self.client(address, Lane::Control)?.hello(HelloRequest {})).await
    }
}

pub async fn within<T>(limit: Duration, call: impl Future<Output = Result<Response<T>, Status>>) -> Result<T, Status> {
    let answer = tokio::time::timeout(limit, call).await;
    answer.map_err(|_| Status::deadline_exceeded(format!("no answer within {limit:?}")))?.map(Response::into_inner)
}

/// The innermost cause, which is the one that tells an operator something.
pub fn cause(status: &Status) -> String {
    let innermost = std::iter::successors(std::error::Error::source(status), |error| error.source()).last();
    innermost.map_or_else(|| status.message().to_owned(), ToString::to_string)
}

fn required<T>(field: Option<T>) -> Result<T, Status> {
    field.ok_or_else(|| Status::invalid_argument("a required field is missing"))
}
