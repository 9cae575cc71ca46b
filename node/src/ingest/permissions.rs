//! Asks the chain about a publisher, through caches in which concurrent askers share one call.

use std::{
    hash::Hash,
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use moka::{Expiry, future::Cache};
use pombal_proto::{Address, Message, keccak256, signature::ContractCheck};
use tokio::sync::Semaphore;

use crate::{
    chain::{Registry, Unreachable},
    clock,
    policy::{
        in_force,
        ingest::{self, Candidate, ChainAnswer, Verdict},
    },
    streams::Streams,
};

const YES_LIFETIME: Duration = Duration::from_secs(60);
/// Shorter than the wait before a no is asked again, so that the second asking reaches the chain.
pub const NO_LIFETIME: Duration = Duration::from_secs(2);
/// Keys and values have fixed sizes, so this bounds each cache to a few MiB.
const CACHE_ENTRIES_MAX: u64 = 20_000;
const CALLS_AT_ONCE: usize = 32;
/// After a call has gone unanswered, none is made for this long. Otherwise, in an outage, a backlog would drain at the
/// pace of time-outs.
const OUTAGE_PAUSE: Duration = Duration::from_secs(2);

/// The second at which the permission ends, or zero.
type Until = u64;

struct ByAnswer;

impl<K> Expiry<K, Until> for ByAnswer {
    fn expire_after_create(&self, _: &K, until: &Until, _: Instant) -> Option<Duration> {
        Some(if in_force(*until, clock::now_seconds()) { YES_LIFETIME } else { NO_LIFETIME })
    }
}

fn cache<K: Hash + Eq + Send + Sync + 'static>() -> Cache<K, Until> {
    Cache::builder().max_capacity(CACHE_ENTRIES_MAX).expire_after(ByAnswer).build()
}

pub struct Permissions {
    registry: Arc<dyn Registry>,
    streams: Streams,
    /// By a hash of stream and publisher, and the block of the stream's facts: a permission event empties it in effect.
    publishers: Cache<([u8; 32], u64), Until>,
    /// By contract and signer.
    signers: Cache<(Address, Address), Until>,
    calls: Semaphore,
    last_outage: parking_lot::Mutex<Option<(Instant, Unreachable)>>,
}

impl Permissions {
    pub fn new(registry: Arc<dyn Registry>, streams: Streams) -> Permissions {
        let calls = Semaphore::new(CALLS_AT_ONCE);
        Permissions { registry, streams, publishers: cache(), signers: cache(), calls, last_outage: Default::default() }
    }

    /// PUBLISH comes first, so that we run no contract's code unless the stream's owner has let it in.
    pub async fn judge(&self, candidate: &Candidate) -> Verdict {
        let publish = self.may_publish(&candidate.message).await;
        let contract = match &candidate.signed.contract_check {
            Some(check) if publish != ChainAnswer::No => {
                self.contract_accepts(check, &candidate.message.signature).await
            }
            _ => ChainAnswer::Yes,
        };
        ingest::judge(publish, contract)
    }

    async fn may_publish(&self, message: &Message) -> ChainAnswer {
        let stream = &message.part.stream;
        let facts = self.streams.facts(stream.as_str()).unwrap_or_default();
        // First, so that a throwaway key costs no call.
        if in_force(facts.public_publish_until, clock::now_seconds()) {
            return ChainAnswer::Yes;
        }
        let key = keccak256(&[&keccak256(stream.as_str().as_bytes())[..], &message.publisher].concat());
        let ask = self.call(self.registry.publish_until(stream, &message.publisher));
        answer(self.publishers.try_get_with((key, facts.block), ask).await.ok())
    }

    async fn contract_accepts(&self, check: &ContractCheck, signature: &Bytes) -> ChainAnswer {
        let ask = async {
            let accepts = self.call(self.registry.accepts_signature(check, signature)).await?;
            Ok::<_, Unreachable>(if accepts { Until::MAX } else { 0 })
        };
        // Anyone can make the high-s twin of a member's signature. Its refusal must not silence the member, nor the
        // member's acceptance admit it.
        answer(match check.canonical {
            true => self.signers.try_get_with((check.contract, check.signer), ask).await.ok(),
            false => ask.await.ok(),
        })
    }

    /// Waiting for a turn is back-pressure, and does not count towards a call's time limit.
    async fn call<T>(&self, call: impl Future<Output = Result<T, Unreachable>>) -> Result<T, Unreachable> {
        let _turn = self.calls.acquire().await;
        if let Some((_, cause)) = self.last_outage.lock().clone().filter(|(at, _)| at.elapsed() < OUTAGE_PAUSE) {
            return Err(cause);
        }
        let outcome = call.await;
        // One failed call is no outage: the contract that was called may have caused it.
        if outcome.is_err()
            && let Err(cause) = self.registry.head().await
        {
            *self.last_outage.lock() = Some((Instant::now(), cause));
        }
        outcome
    }
}

fn answer(until: Option<Until>) -> ChainAnswer {
    match until {
        Some(until) if in_force(until, clock::now_seconds()) => ChainAnswer::Yes,
        Some(_) => ChainAnswer::No,
        None => ChainAnswer::Unreachable,
    }
}
