//! gRPC between members.
//!
//! Every call but `Hello` names the cluster and the member that it is meant for, so a new member at an old address is
//! never mistaken for its predecessor.

mod backup;
mod network;
mod operator;
mod replication;
pub mod server;
mod snapshot;
pub mod tls;
pub mod trace;
mod transfers;

mod grpc {
    include!(concat!(env!("OUT_DIR"), "/pombal.rs"));
}

use std::{collections::HashMap, fmt::Display, sync::Arc, time::Duration};

use parking_lot::Mutex;
use pombal_proto::{
    archive::{HelloRequest, HelloResponse, Route},
    memory::{Memory, Share},
};
use tonic::{
    Response, Status,
    transport::{Channel, ClientTlsConfig, Endpoint},
};

pub use self::network::Network;
use self::{grpc::operator_client::OperatorClient, transfers::Transfers};
use crate::{
    folder::Folder,
    limits::{CONTROL_CALL_TIMEOUT, PEER_MESSAGE_BYTES_MAX},
    raft::{LogId, Vote},
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);

pub type Client = grpc::peer_client::PeerClient<Channel>;

/// Each lane is a connection of its own, so that a heartbeat never queues behind rows.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Lane {
    Control,
    Bulk,
}

/// This member's dealings with the others.
pub struct Peers {
    pub dialler: Dialler,
    pub transfers: Transfers,
    /// The newest entry that each follower has acknowledged, and to which of our leaderships.
    acknowledged: Mutex<HashMap<u64, (Vote, LogId)>>,
    folder: Arc<Folder>,
}

pub struct Dialler {
    tls: ClientTlsConfig,
    memory: Memory,
    channels: Mutex<HashMap<(String, Lane), Channel>>,
}

impl Peers {
    pub fn new(folder: Arc<Folder>, dialler: Dialler) -> Peers {
        Peers { dialler, transfers: Transfers::default(), acknowledged: Mutex::default(), folder }
    }

    pub fn route(&self, member_id: u64) -> Option<Route> {
        let identity = self.folder.identity();
        Some(Route { format: identity.format, cluster_id: identity.cluster_id, member_id })
    }
}

impl Dialler {
    pub fn new(tls: ClientTlsConfig, memory: Memory) -> Dialler {
        Dialler { tls, memory, channels: Mutex::default() }
    }

    /// Connects on first use, and again whenever the connection is lost.
    fn channel(&self, address: &str, lane: Lane) -> Result<Channel, Status> {
        let key = (address.to_owned(), lane);
        if let Some(channel) = self.channels.lock().get(&key) {
            return Ok(channel.clone());
        }
        let channel = Endpoint::from_shared(format!("https://{address}"))
            .and_then(|endpoint| endpoint.tls_config(self.tls.clone().timeout(CONNECT_TIMEOUT)))
            .map_err(|error| Status::invalid_argument(format!("cannot dial {address:?}: {error}")))?
            .connect_timeout(CONNECT_TIMEOUT)
            .http2_keep_alive_interval(Duration::from_secs(2))
            .keep_alive_timeout(Duration::from_secs(10))
            .connect_lazy();
        Ok(self.channels.lock().entry(key).or_insert(channel).clone())
    }

    pub fn client(&self, address: &str, lane: Lane) -> Result<Client, Status> {
        Ok(Client::new(self.channel(address, lane)?).max_decoding_message_size(PEER_MESSAGE_BYTES_MAX))
    }

    pub fn operator(&self, address: &str) -> Result<OperatorClient<Channel>, Status> {
        Ok(OperatorClient::new(self.channel(address, Lane::Control)?).max_decoding_message_size(PEER_MESSAGE_BYTES_MAX))
    }

    fn window_bytes(&self) -> usize {
        self.memory.of(Share::Window)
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

pub fn unavailable(error: impl Display) -> Status {
    Status::unavailable(error.to_string())
}

fn required<T>(field: Option<T>) -> Result<T, Status> {
    field.ok_or_else(|| Status::invalid_argument("a required field is missing"))
}
