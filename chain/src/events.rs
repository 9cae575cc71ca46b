//! The registries' events: filters that ask for them, and their decoding.

use alloy_sol_types::SolEvent;
use ethers_core::types::{Filter, H160, H256, Log};
use pombal_proto::{Address, StreamId};

use crate::{Event, Settings, Subject, abi};

pub struct Events {
    stream_registry: H160,
    storage_registry: H160,
    node_registry: H160,
    provider: H256,
}

fn topics<const N: usize>(hashes: [alloy_primitives::B256; N]) -> Vec<H256> {
    hashes.map(|hash| H256(hash.0)).into()
}

fn provider_events() -> Vec<H256> {
    use abi::{Added, NodeRemoved, NodeUpdated, Removed};
    topics([Added::SIGNATURE_HASH, Removed::SIGNATURE_HASH, NodeUpdated::SIGNATURE_HASH, NodeRemoved::SIGNATURE_HASH])
}

fn stream_events() -> Vec<H256> {
    topics([
        abi::StreamCreated::SIGNATURE_HASH,
        abi::StreamUpdated::SIGNATURE_HASH,
        abi::StreamDeleted::SIGNATURE_HASH,
        abi::PermissionUpdated::SIGNATURE_HASH,
        abi::PermissionUpdatedForUserId::SIGNATURE_HASH,
    ])
}

impl Events {
    pub fn new(settings: &Settings, provider: Address) -> Events {
        Events {
            stream_registry: H160(settings.stream_registry.0),
            storage_registry: H160(settings.storage_registry.0),
            node_registry: H160(settings.node_registry.0),
            provider: H160(provider.0).into(),
        }
    }

    /// Every event that [`Events::decode`] knows.
    pub fn everything(&self) -> Filter {
        self.registries().topic0([provider_events(), stream_events()].concat())
    }

    /// The stream registry indexes nothing, so this is every stream's.
    pub fn streams(&self) -> Filter {
        Filter::new().address(self.stream_registry).topic0(stream_events())
    }

    /// Any log at all of the three.
    pub fn registries(&self) -> Filter {
        Filter::new().address(vec![self.stream_registry, self.storage_registry, self.node_registry])
    }

    /// This provider's assignments and registrations.
    pub fn assignments(&self) -> Filter {
        let contracts = vec![self.storage_registry, self.node_registry];
        Filter::new().address(contracts).topic0(provider_events()).topic1(self.provider)
    }

    /// `None` for what does not concern this provider, and for an id that is too long for any client to find.
    pub fn decode(&self, log: &Log) -> Option<Event> {
        fn decode<E: SolEvent>(log: &Log) -> Option<E> {
            let is_it = log.topics.first()?.0 == E::SIGNATURE_HASH.0;
            is_it.then(|| E::decode_raw_log(log.topics.iter().map(|topic| topic.0), &log.data).ok())?
        }
        let id = |text: String| text.parse::<StreamId>().ok();
        let subject = if log.address == self.stream_registry {
            if let Some(event) = decode::<abi::PermissionUpdated>(log) {
                Subject::Permission { stream: id(event.id)?, user: event.user.to_vec().into() }
            } else if let Some(event) = decode::<abi::PermissionUpdatedForUserId>(log) {
                Subject::Permission { stream: id(event.id)?, user: event.user.0 }
            } else if let Some(event) = decode::<abi::StreamUpdated>(log) {
                // To the registry, a stream without metadata does not exist.
                if event.metadata.is_empty() {
                    Subject::Existence(id(event.id)?)
                } else {
                    Subject::Metadata(id(event.id)?)
                }
            } else {
                let created = decode::<abi::StreamCreated>(log).map(|event| event.id);
                Subject::Existence(id(created.or_else(|| Some(decode::<abi::StreamDeleted>(log)?.id))?)?)
            }
        } else if log.topics.get(1) != Some(&self.provider) {
            return None;
        } else if log.address == self.storage_registry {
            let added = decode::<abi::Added>(log).map(|event| event.id);
            Subject::Assignment(id(added.or_else(|| Some(decode::<abi::Removed>(log)?.id))?)?)
        } else if let Some(event) = decode::<abi::NodeUpdated>(log) {
            // A change of URLs changes no assignment.
            (!event.isNew.is_zero()).then_some(Subject::Registered { transaction: log.transaction_hash?.0 })?
        } else {
            decode::<abi::NodeRemoved>(log).map(|_| Subject::Unregistered)?
        };
        Some(Event { block: log.block_number?.as_u64(), block_hash: log.block_hash?.0, subject })
    }
}
