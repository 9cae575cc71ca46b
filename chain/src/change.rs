//! What one transaction changes in the registries.

use std::fmt;

use alloy_primitives::U256;
use alloy_sol_types::SolCall;
use pombal_proto::{Address, StreamId};
use serde_json::{Value, json};

use crate::{Settings, StreamState, abi};

/// What everyone may do in a stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Public {
    pub may_publish: bool,
    pub may_subscribe: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Change {
    /// The stream's id must begin with the sender's address.
    Create {
        stream: StreamId,
        metadata: String,
    },
    SetMetadata {
        stream: StreamId,
        metadata: String,
    },
    /// Leaves what else the public may do as it is.
    LetAnyoneSubscribe(StreamId),
    SetPublic(Vec<(StreamId, Public)>),
    AddProvider {
        stream: StreamId,
        provider: Address,
    },
    RemoveProvider {
        stream: StreamId,
        provider: Address,
    },
    /// Registers the sender as a provider, or changes its URLs.
    PublishUrls(Vec<String>),
}

impl Public {
    pub fn of(state: &StreamState) -> Public {
        Public { may_publish: state.public_publish_until != 0, may_subscribe: state.public_subscribe_until != 0 }
    }

    fn permission(self) -> abi::Permission {
        let until = |may| if may { U256::MAX } else { U256::ZERO };
        abi::Permission {
            publishExpiration: until(self.may_publish),
            subscribeExpiration: until(self.may_subscribe),
            ..abi::Permission::default()
        }
    }
}

pub(crate) fn node_metadata(urls: &[String]) -> Value {
    json!({ "urls": urls })
}

impl Change {
    /// The contract, and the call.
    pub(crate) fn encode(&self, settings: &Settings) -> (Address, Vec<u8>) {
        let &Settings { stream_registry, storage_registry, node_registry, .. } = settings;
        match self.clone() {
            Change::Create { stream, metadata } => {
                let path = stream.as_str()[stream.owner().len()..].to_owned();
                (stream_registry, abi::createStreamCall { path, metadata }.abi_encode())
            }
            Change::SetMetadata { stream, metadata } => {
                (stream_registry, abi::updateStreamMetadataCall { id: stream.to_string(), metadata }.abi_encode())
            }
            Change::LetAnyoneSubscribe(stream) => {
                let call = abi::grantPublicPermissionCall { id: stream.to_string(), permission: abi::SUBSCRIBE };
                (stream_registry, call.abi_encode())
            }
            Change::SetPublic(grants) => {
                let call = abi::setMultipleStreamPermissionsForUserIdsCall {
                    ids: grants.iter().map(|(stream, _)| stream.to_string()).collect(),
                    users: vec![vec![abi::PUBLIC.into()]; grants.len()],
                    permissions: grants.iter().map(|(_, public)| vec![public.permission()]).collect(),
                };
                (stream_registry, call.abi_encode())
            }
            Change::AddProvider { stream, provider } => {
                let call = abi::addStorageNodeCall { id: stream.to_string(), provider: abi::address(provider) };
                (storage_registry, call.abi_encode())
            }
            Change::RemoveProvider { stream, provider } => {
                let call = abi::removeStorageNodeCall { id: stream.to_string(), provider: abi::address(provider) };
                (storage_registry, call.abi_encode())
            }
            Change::PublishUrls(urls) => {
                let call = abi::createOrUpdateNodeSelfCall { metadata: node_metadata(&urls).to_string() };
                (node_registry, call.abi_encode())
            }
        }
    }

    /// Whether it can be made only once a stream exists, which an earlier change of the same plan may see to.
    pub(crate) fn needs_stream(&self) -> bool {
        !matches!(self, Change::Create { .. } | Change::PublishUrls(_))
    }

    /// Stands in for an estimate that fails.
    pub(crate) fn usual_gas(&self) -> u64 {
        /// Storing a word of 32 bytes, and sending it.
        const PER_BYTE: u64 = 750;
        match self {
            Change::Create { metadata, .. } => 420_000 + PER_BYTE * metadata.len() as u64,
            Change::SetMetadata { metadata, .. } => 150_000 + PER_BYTE * metadata.len() as u64,
            Change::SetPublic(grants) => 150_000 * grants.len() as u64,
            _ => 150_000,
        }
    }
}

/// To follow "cannot" or "done:".
impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Change::Create { stream, .. } => write!(f, "create the stream {stream}"),
            Change::SetMetadata { stream, .. } => write!(f, "update the settings of {stream}"),
            Change::LetAnyoneSubscribe(_) => f.write_str("let anyone subscribe to it"),
            Change::SetPublic(grants) => write!(f, "set what the public may do in {} streams", grants.len()),
            Change::AddProvider { stream, provider } => write!(f, "have {provider} store {stream}"),
            Change::RemoveProvider { stream, provider } => write!(f, "stop {provider} storing {stream}"),
            Change::PublishUrls(urls) => write!(f, "publish the URLs {}", urls.join(", ")),
        }
    }
}
