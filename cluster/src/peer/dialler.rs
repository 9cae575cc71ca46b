//! Connections to other members.

use std::{collections::HashMap, time::Duration};

use parking_lot::Mutex;
use pombal_proto::{
    archive::{Command, HelloRequest, HelloResponse, Member, Outcome, ProposeRequest, Route, command::Kind},
    memory::{Memory, Share},
};
use tonic::{
    Status,
    transport::{Channel, ClientTlsConfig, Endpoint},
};

use super::{
    call::within,
    grpc::{self, operator_client::OperatorClient},
    trace,
};
use crate::limits::{BULK_CALL_TIMEOUT, CONTROL_CALL_TIMEOUT, PEER_MESSAGE_BYTES_MAX};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);

pub type Client = grpc::peer_client::PeerClient<Channel>;

/// Each kind has a connection of its own, so that a heartbeat never queues behind rows.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Traffic {
    Control,
    Bulk,
}

pub struct Dialler {
    tls: ClientTlsConfig,
    memory: Memory,
    /// `None` for the operator.
    caller: Option<Member>,
    channels: Mutex<HashMap<(String, Traffic), Channel>>,
}

impl Dialler {
    pub fn new(tls: ClientTlsConfig, memory: Memory, caller: Option<Member>) -> Dialler {
        Dialler { tls, memory, caller, channels: Mutex::default() }
    }

    /// Connects on first use, and again whenever the connection is lost.
    fn channel(&self, address: &str, traffic: Traffic) -> Result<Channel, Status> {
        let key = (address.to_owned(), traffic);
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

    pub fn client(&self, address: &str, traffic: Traffic) -> Result<Client, Status> {
        Ok(Client::new(self.channel(address, traffic)?).max_decoding_message_size(PEER_MESSAGE_BYTES_MAX))
    }

    pub fn operator(&self, address: &str) -> Result<OperatorClient<Channel>, Status> {
        Ok(OperatorClient::new(self.channel(address, Traffic::Control)?)
            .max_decoding_message_size(PEER_MESSAGE_BYTES_MAX))
    }

    /// Has the leader at `address` commit a command. After an error it may or may not have been committed.
    pub async fn propose(&self, address: &str, route: Option<Route>, command: Kind) -> Result<Outcome, Status> {
        let request = ProposeRequest { route, command: Some(Command { kind: Some(command) }) };
        within(BULK_CALL_TIMEOUT, self.client(address, Traffic::Bulk)?.propose(trace::carrying(request))).await
    }

    /// Members may move any number of times.
    pub fn forget_others_than(&self, is_in_use: impl Fn(&str) -> bool) {
        self.channels.lock().retain(|(address, _), _| is_in_use(address));
    }

    /// How much may be on its way to one member.
    pub fn window_bytes(&self) -> usize {
        self.memory.of(Share::Window)
    }

    /// `None` unless that very member answers. Another may have taken its address.
    pub async fn hello_from(&self, member_id: u64, address: &str) -> Option<HelloResponse> {
        let hello = self.hello(address).await.ok()?;
        (hello.identity.as_ref()?.member_id == member_id).then_some(hello)
    }

    pub async fn hello(&self, address: &str) -> Result<HelloResponse, Status> {
        within(
            CONTROL_CALL_TIMEOUT,
            self.client(address, Traffic::Control)?.hello(HelloRequest { caller: self.caller.clone() }),
        )
        .await
    }
}
